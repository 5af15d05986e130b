"""The sequences of a batch with their caches, and the running of their new tokens in chunks."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from narrows._hf.models.deepseek_v4._decoder import Decoder
from narrows._hf.models.deepseek_v4._graph import DecodeGraph, can_capture
from narrows.nn._deepseek_v41._cache import DeepseekV41Cache

# The rows of one step. Experts in host memory are read once for each, which favours many on a GPU.
CHUNK_ROWS = {"cuda": 8192, "cpu": 1024}
# The room for each sequence starts here, and doubles. Each size has its own graph.
_FIRST_ROOM = 1024


class Batch:
    """The tokens are the truth, and the cache holds a prefix of each sequence. `run` computes whatever it lacks.

    So a sequence can go back further than its cache can, at the cost of running it again.
    """

    def __init__(self, size: int, *, captures: bool = True) -> None:
        self.tokens: list[list[int]] = [[] for _ in range(size)]
        self.cache: DeepseekV41Cache | None = None
        self._captures = captures
        self._graph: DecodeGraph | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_graph": None}

    def run(self, decoder: Decoder, new_tokens: Sequence[Sequence[int]], wanted: Sequence[int]) -> Tensor:
        """Appends tokens, and returns the head's input for the last `wanted` of each sequence, one after another."""
        before = [len(tokens) for tokens in self.tokens]
        lengths = [length + len(new) for length, new in zip(before, new_tokens, strict=True)]
        if max(lengths) > (context := decoder.architecture.context):
            raise ValueError(f"a sequence has {max(lengths)} tokens, and this model takes at most {context}")
        with torch.inference_mode(), torch.cuda.device(decoder.device if decoder.device.type == "cuda" else -1):
            cache = self.reserve(decoder, max(lengths))
            try:
                for tokens, new in zip(self.tokens, new_tokens, strict=True):
                    tokens.extend(new)
                firsts = [length - count for length, count in zip(lengths, wanted, strict=True)]
                parts = [part for runs in self._chunks(cache) for part in self._step(decoder, cache, runs, firsts)]
                return torch.cat(parts or [decoder.norm.new_empty(0, len(decoder.norm))])
            except BaseException:
                # Some layers have this step's tokens, and others do not.
                self.cache = self._graph = None
                for tokens, length in zip(self.tokens, before, strict=True):
                    del tokens[length:]
                raise

    def reserve(self, decoder: Decoder, length: int) -> DeepseekV41Cache:
        """The cache, with room for `length` tokens of every sequence."""
        old, config, device = self.cache, decoder.architecture.attention, decoder.device
        if old is not None and old._config != config:
            raise ValueError("the cache was filled by another model")
        if old is not None and old._device == device and length <= old._max_length:
            return old
        room = min(max(1 << (length - 1).bit_length(), _FIRST_ROOM), decoder.architecture.context)
        size = len(self.tokens)
        rows = min(CHUNK_ROWS[device.type], size * room)
        cache = DeepseekV41Cache(config, size, room, max_step_rows=rows, device=device)
        if old is not None and old._device == device:
            for sequence in range(size):
                cache._restore(sequence, old._save(sequence))
        self.cache, self._graph = cache, None
        return cache

    def _chunks(self, cache: DeepseekV41Cache) -> Iterator[list[range]]:
        """Each step's run of every sequence. Sequences finish in order."""
        while True:
            room, runs = cache._max_step_rows, []
            for start, tokens in zip(cache.lengths, self.tokens, strict=True):
                runs.append(range(start, min(len(tokens), start + room)))
                room -= len(runs[-1])
            if not any(runs):
                return
            yield runs

    def _step(self, decoder: Decoder, cache: DeepseekV41Cache, runs: list[range], firsts: list[int]) -> list[Tensor]:
        """The results for each sequence's tokens from `firsts` on."""
        counts, inputs = [len(run) for run in runs], decoder.host_inputs(self.tokens, runs)
        cache._begin_pass(counts)
        hidden = self._replay(decoder, cache, inputs) if self._captures and set(counts) == {1} else None
        if hidden is None:
            if self._graph is not None and self._graph.is_outdated():
                self._graph = None
            hidden = decoder(cache, *(tensor.to(decoder.device, non_blocking=True) for tensor in inputs))
        kept = [min(max(run.stop - first, 0), len(run)) for run, first in zip(runs, firsts, strict=True)]
        # Copies, since a view would keep the whole chunk, or be overwritten by the next replay.
        if kept == counts:
            return [hidden.clone()]
        ends = itertools.accumulate(counts)
        return [hidden[end - count : end].clone() for end, count in zip(ends, kept, strict=True) if count]

    def _replay(self, decoder: Decoder, cache: DeepseekV41Cache, inputs: list[Tensor]) -> Tensor | None:
        """None if the step has to run outside of a graph."""
        if self._graph is None or self._graph.decoder is not decoder:
            self._graph = DecodeGraph(decoder, cache, inputs) if can_capture(decoder) else None
        if self._graph is None:
            return None
        hidden = self._graph(inputs)
        # The search takes a millisecond, so it goes on while the GPU works. A step may run again.
        if self._graph.misses_hooks():
            self._graph = None
            return None
        return hidden

    def truncate(self, sequence: int, length: int) -> None:
        del self.tokens[sequence][length:]
        if (cache := self.cache) is None or length >= cache.lengths[sequence]:
            return
        if length >= cache._shortest[sequence]:
            cache.truncate(sequence, length)
        else:
            cache.release(sequence)

    @torch.inference_mode()
    def select(self, sources: Sequence[int]) -> None:
        """Makes sequence i a copy of the one that was `sources[i]`."""
        old, is_resized = self.cache, len(sources) != len(self.tokens)
        self.tokens = [list(self.tokens[source]) for source in sources]
        if old is None:
            return
        moves = {target: source for target, source in enumerate(sources) if is_resized or target != source}
        saved = {source: old._save(source) for source in set(moves.values())}
        self.cache, cache = None, old
        if is_resized:
            self._graph, rows = None, old._max_step_rows
            cache = DeepseekV41Cache(old._config, len(sources), old._max_length, max_step_rows=rows, device=old._device)
        for target in moves:
            cache.release(target)
        for target, source in moves.items():
            cache._restore(target, saved[source])
        self.cache = cache
