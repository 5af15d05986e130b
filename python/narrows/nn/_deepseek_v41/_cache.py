"""The cache manager of DeepSeek V4 and V4.1: it owns the pages, and says which belong to each step."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrows._native import integer, integers
from narrows.nn._deepseek_v41._config import (
    HEAD_DIM,
    INDEX_HEAD_DIM,
    PAGE_TOKENS,
    DeepseekV41Config,
    is_v4,
    latest,
    overlaps,
)
from narrows.nn._deepseek_v41._metadata import (
    ENTRY_BYTES,
    KEY_BYTES,
    KEY_SCALES,
    AttentionMetadata,
    IndexKeys,
    LayerCaches,
    Selection,
    SourceCaches,
    compressed_format,
    window_format,
)
from narrows.nn._deepseek_v41._metadata_builder import MetadataBuilder
from narrows.nn._deepseek_v41._page_table import PageTable

# Windows and compressors' states keep so many more tokens than the next step reads. A sequence can then go back by as
# many, and a short step can run twice, as in the warm-up of a graph.
_SPARE_TOKENS = 64
# The attention kernel's widest loads need it.
_PAGE_ALIGNMENT = 16


class SavedSequence(NamedTuple):
    """A copy of all that a cache holds of one sequence."""

    length: int
    shortest: int
    parts: list[Tensor]


class DeepseekV41Cache:
    """The paged caches of all the `DeepseekV41Attention` layers of one model, for a fixed number of sequences.

    Args:
        config: That of the layers.
        sequences: How many sequences it can hold at once. They are numbered from 0, and start empty.
        max_length: The most tokens of one sequence.
        max_step_rows: The most rows of one step, over all sequences. A longer prompt goes in chunks.
        max_tokens: The room that all sequences share, each in pages of 128 tokens. By default all can be full.
        device: Where the layers are. By default, torch's default device.
    """

    def __init__(
        self,
        config: DeepseekV41Config,
        sequences: int,
        max_length: int,
        *,
        max_step_rows: int = 4096,
        max_tokens: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        sequences, self._max_length = _size("sequences", sequences), _size("max_length", max_length)
        self._max_step_rows = _size("max_step_rows", max_step_rows)
        self._config = config
        self._lengths = [0] * sequences
        # The least length to which each sequence can go back.
        self._shortest = [0] * sequences
        # Normal tensors, which begin_step can change both inside and outside of inference mode.
        with torch.inference_mode(False):
            self._device = torch.empty(0, device=device).device
            pages = sequences * _pages(max_length) if max_tokens is None else _pages(_size("max_tokens", max_tokens))
            self._pages = PageTable(sequences, max_length, pages, PAGE_TOKENS, self._device)
            # A window and the step's tokens after it may start and end inside a page.
            behind = _pages(config.window_size - 1 + _SPARE_TOKENS)
            window_pages = min(pages, sequences * (behind + 2) + _pages(max_step_rows))
            self._window_pages = PageTable(sequences, max_length, window_pages, PAGE_TOKENS, self._device)
            width = ENTRY_BYTES[window_format(config)]
            self._windows = [self._pool(window_pages, PAGE_TOKENS, width) for _ in config.compress_ratios]
            self._sources = {layer: self._source(layer) for layer in config.kv_source_layers}
            self._builder = MetadataBuilder(config, max_step_rows, self._pages, self._window_pages)
        # Of the present step: each sequence's new tokens, the layers that have yet to run, and the selections so far.
        self._counts: Sequence[int] | None = None
        self._waiting: set[int] = set()
        self._selections: dict[int, Selection] = {}
        # By layer, the sequences of which it missed tokens. A graph's replays go unseen, so a capture ends the count.
        self._gaps: dict[int, set[int]] = {}
        self._is_captured = False

    def _pool(self, pages: int, entries: int, width: int) -> Tensor:
        size = entries * width
        padded = torch.empty(pages, size + -size % _PAGE_ALIGNMENT, dtype=torch.uint8, device=self._device)
        return padded[:, :size].view(pages, entries, width)

    def _state(self, ratio: int, channels: int) -> Tensor:
        parts = 2 if overlaps(self._config, ratio) else 1
        shape = (len(self._lengths), parts * ratio + _SPARE_TOKENS, 2 * parts * channels)
        return torch.empty(shape, dtype=torch.float32, device=self._device)

    def _source(self, layer: int) -> SourceCaches:
        config, keys = self._config, None
        ratio = config.compress_ratios[layer]
        size = (self._pages.pages, PAGE_TOKENS // ratio)
        if layer in config.index_source_layers:
            state = self._state(ratio, INDEX_HEAD_DIM) if is_v4(config) else None
            keys = IndexKeys(self._pool(*size, KEY_BYTES), self._pool(*size, KEY_SCALES), state)
        compressed = self._pool(*size, ENTRY_BYTES[compressed_format(config)])
        return SourceCaches(compressed, self._state(ratio, HEAD_DIM) if ratio > 1 else None, keys)

    @property
    def lengths(self) -> tuple[int, ...]:
        """The tokens of each sequence, those of the present step included."""
        return tuple(self._lengths)

    @property
    def bytes_per_token(self) -> float:
        """What one more token of context takes, in all layers. Windows do not grow."""
        return sum(pool[0].nbytes for pool in self._paged()) / PAGE_TOKENS

    def begin_step(self, new_tokens: Sequence[int]) -> None:
        """Makes room for so many more tokens of each sequence, which every layer must then be given, in order.

        Call it outside of a CUDA graph. A step that is refused changes nothing.
        """
        counts, starts = integers("new_tokens", new_tokens), self._lengths
        self._begin_pass(counts)
        self._builder.write_angles(sum(counts))
        self._note_gaps(starts)
        self._counts, self._waiting = counts, set(range(len(self._windows)))
        self._selections.clear()

    def _begin_pass(self, counts: Sequence[int]) -> None:
        """The host's part of a step. It is enough for a whole model, whose graph also writes the angles."""
        starts = self._lengths
        if len(counts) != len(starts) or min(counts) < 0:
            raise ValueError(f"begin_step: new_tokens must be {len(starts)} counts that are not negative, got {counts}")
        if sum(counts) > self._max_step_rows:
            raise ValueError(f"begin_step: max_step_rows is {self._max_step_rows}, got {sum(counts)} new tokens")
        ends = [start + count for start, count in zip(starts, counts, strict=True)]
        if max(ends) > self._max_length:
            raise ValueError(f"begin_step: max_length is {self._max_length}, got a sequence of {max(ends)} tokens")
        runs = [range(end) for end in ends]
        if (needed := self._pages.needed(runs)) > self._pages.pages:
            raise ValueError(f"begin_step: max_tokens gives {self._pages.pages} pages, but the sequences need {needed}")
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("begin_step: call it before the capture of a CUDA graph, and before each replay")

        self._pages.hold(runs)
        self._shortest = [max(old, end - _SPARE_TOKENS) for old, end in zip(self._shortest, ends, strict=True)]
        spans = zip(starts, self._shortest, ends, strict=True)
        self._window_pages.hold([self._window_run(min(start, shortest), end) for start, shortest, end in spans])
        self._builder.build(starts, ends)
        self._lengths = ends

    def _window_run(self, first: int, end: int) -> range:
        """The tokens in the windows of those from `first` to `end`."""
        return range(max(first - self._config.window_size + 1, 0), end)

    def _note_gaps(self, starts: Sequence[int]) -> None:
        if self._counts is not None and self._waiting and not self._is_captured:
            missed = {sequence for sequence, count in enumerate(self._counts) if count and starts[sequence]}
            for layer in self._waiting:
                self._gaps.setdefault(layer, set()).update(missed)

    def release(self, sequence: int) -> None:
        """Empties a sequence between steps, and frees its pages."""
        sequence = self._checked("release", sequence)
        self._pages.release(sequence)
        self._window_pages.release(sequence)
        self._lengths[sequence] = self._shortest[sequence] = 0
        for gaps in self._gaps.values():
            gaps.discard(sequence)

    def truncate(self, sequence: int, length: int) -> None:
        """Takes a sequence's newest tokens back between steps, to at most 64 below the greatest length that it had."""
        sequence, length = self._checked("truncate", sequence), integer("length", length)
        least, most = self._shortest[sequence], self._lengths[sequence]
        if not least <= length <= most:
            raise ValueError(f"truncate: length must be {least} to {most} for sequence {sequence}, got {length}")
        self._pages.truncate(sequence, length)
        self._window_pages.truncate(sequence, length)
        self._lengths[sequence] = length

    def _checked(self, method: str, argument: int) -> int:
        if not 0 <= (sequence := integer("sequence", argument)) < len(self._lengths):
            raise ValueError(f"{method}: sequence must be 0 to {len(self._lengths) - 1}, got {sequence}")
        return sequence

    def _save(self, sequence: int) -> SavedSequence:
        parts = [pool[rows] for pool, rows in self._places(sequence)]
        return SavedSequence(self._lengths[sequence], self._shortest[sequence], parts)

    def _restore(self, sequence: int, saved: SavedSequence) -> None:
        """Replaces a sequence between steps. `saved` may come from any cache of this config, and must fit."""
        self.release(sequence)
        self._lengths[sequence], self._shortest[sequence] = saved.length, saved.shortest
        self._pages.extend(sequence, range(saved.length))
        self._window_pages.extend(sequence, self._window_run(saved.shortest, saved.length))
        for (pool, rows), part in zip(self._places(sequence), saved.parts, strict=True):
            pool[rows] = part

    def _places(self, sequence: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor that holds a part of a sequence, and that part's indices along its first axis."""
        length = self._lengths[sequence]
        pages = self._pages.pages_of(sequence, range(length))
        yield from ((pool, pages) for pool in self._paged())
        window_pages = self._window_pages.pages_of(sequence, self._window_run(self._shortest[sequence], length))
        yield from ((window, window_pages) for window in self._windows)
        own = self._builder.metadata.state_block_table[sequence].long()
        for source in self._sources.values():
            states = (source.state, None if source.keys is None else source.keys.state)
            yield from ((state, own) for state in states if state is not None)

    def _paged(self) -> Iterator[Tensor]:
        """The pools that grow with the context."""
        for source in self._sources.values():
            yield source.compressed
            if source.keys is not None:
                yield from (source.keys.codes, source.keys.scales)

    def selection(self, layer: int) -> Tensor:
        """The groups that an index source chose in this step: int32 `[rows, index_topk]`, rising and then -1."""
        return self._selected(layer).indices

    def _selected(self, layer: int) -> Selection:
        if layer not in self._selections:
            raise ValueError(f"layer {layer} must be an index source that has run in this step")
        return self._selections[layer]

    def _begin_layer(
        self, config: DeepseekV41Config, layer: int, x: Tensor
    ) -> tuple[LayerCaches, AttentionMetadata, Selection | None]:
        """Checks a layer's call against the step. Returns what `attention` takes besides the input and the weights."""
        if config != self._config:
            raise ValueError("DeepseekV41Attention: cache must be a DeepseekV41Cache with the layer's config")
        if self._counts is None:
            raise ValueError("DeepseekV41Attention: cache.begin_step must be called first")
        least, most = sum(self._counts), self._max_step_rows
        if x.dtype != torch.bfloat16 or x.shape[1:] != (config.dim,) or not least <= len(x) <= most:
            raise ValueError(
                f"DeepseekV41Attention: x must be bfloat16 [rows, {config.dim}] with {least} to {most} rows in this "
                f"step, got {x.dtype} {list(x.shape)}"
            )
        if x.device != self._device:
            raise ValueError(
                f"DeepseekV41Attention: x and the cache must be on one device, got {x.device} and {self._device}"
            )
        if broken := [sequence for sequence in self._gaps.get(layer, ()) if self._counts[sequence]]:
            raise ValueError(
                f"DeepseekV41Attention: layer {layer} was left out of an earlier step, so its cache lacks tokens of "
                f"sequence {min(broken)}; release that sequence and start it again"
            )
        return self._layer_caches(layer), self._builder.metadata, self._earlier_selection(layer)

    def _layer_caches(self, layer: int) -> LayerCaches:
        config = self._config
        source = self._sources[latest(config.kv_source_layers, layer)] if config.compress_ratios[layer] else None
        return LayerCaches(self._windows[layer], source)

    def _earlier_selection(self, layer: int) -> Selection | None:
        config = self._config
        if not config.compress_ratios[layer] or layer in config.kv_source_layers:
            return None
        if layer not in config.index_source_layers:
            return self._selected(latest(config.index_source_layers, layer))
        # A layer that selects anew needs its KV source to have run, even if it takes no candidates from it.
        has_candidates = 0 <= config.candidate_source_layer < layer
        return self._selected(
            config.candidate_source_layer if has_candidates else latest(config.kv_source_layers, layer)
        )

    def _end_layer(self, layer: int, selection: Selection | None) -> None:
        if selection is not None and layer in self._config.index_source_layers:
            self._selections[layer] = selection
        self._waiting.discard(layer)
        if torch.compiler.is_compiling() or (self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            self._is_captured = True


def _size(name: str, argument: int) -> int:
    if not 0 < (size := integer(name, argument)) < 2**31:
        raise ValueError(f"DeepseekV41Cache: {name} must be positive and below 2^31, got {size}")
    return size


def _pages(tokens: int) -> int:
    return math.ceil(tokens / PAGE_TOKENS)
