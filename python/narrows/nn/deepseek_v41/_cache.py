"""What DeepSeek V4.1's attention layers keep between steps, and what they share within one."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrows._native import integer, integers
from narrows._ops.sparse_mla import SparseMlaPlan
from narrows.nn.deepseek_v41._config import HEAD_DIM, INDEX_HEAD_DIM, PAGE_TOKENS, DeepseekV41Config, frequencies
from narrows.nn.deepseek_v41._page_table import PageTable

WINDOW_FORMAT, WINDOW_BYTES = "v41_fp8", 528
COMPRESSED_FORMAT, _COMPRESSED_BYTES = "v41_fp4", 288
INDEX_FORMAT, _KEY_BYTES, _KEY_SCALES = "mxfp4", INDEX_HEAD_DIM // 2, INDEX_HEAD_DIM // 32
# More than a group, so that a short step can run twice, as in the warm-up of a graph.
_LEAST_RING = 32


class SourceCaches(NamedTuple):
    """What one KV source writes. `state` is None for a ratio of 1."""

    compressed: Tensor
    keys: Tensor
    key_scales: Tensor
    state: Tensor | None


class Selection(NamedTuple):
    """What one index source hands to later layers."""

    indices: Tensor
    candidates: Tensor | None
    plan: SparseMlaPlan


class Step:
    """The rows of the present step. Its tensors keep their addresses, so a CUDA graph sees each new step.

    Angles are `[rows, 2, pairs]`, cosines and then sines. A group's angles and slot stand at the row of its last token.
    Padding rows have the slot -1, and so has one more row at the end, which the index -1 reads.
    """

    def __init__(self, config: DeepseekV41Config, sequences: int, max_rows: int, device: torch.device) -> None:
        self.rows: int | None = None
        self.selections: dict[int, Selection] = {}
        self._lengths = torch.zeros(3 * sequences + 1, dtype=torch.int32, device=device)
        self.starts, self.seq_lens, self.cu_seqlens = self._lengths.split([sequences, sequences, sequences + 1])
        self._places = torch.full((3, max_rows + 1), -1, dtype=torch.int64, device=device)
        self.positions, self.window_slots, self._slots = self._places
        ratios = sorted(set(config.compress_ratios))
        self._frequencies = {ratio: frequencies(config, ratio).to(device) for ratio in ratios}
        shape = (max_rows + 1, 2, config.rope_head_dim // 2)
        self.angles = {ratio: torch.zeros(shape, dtype=torch.float32, device=device) for ratio in ratios}
        self.group_angles = {ratio: self.angles[ratio].clone() for ratio in ratios if ratio}
        self.group_slots = {ratio: self._slots.clone() for ratio in ratios if ratio}
        self.head_rows = torch.arange(max_rows * config.n_heads, device=device)

    def begin(self, starts: list[int], ends: list[int], window_pages: PageTable, pages: PageTable) -> None:
        counts = [end - start for start, end in zip(starts, ends, strict=True)]
        offsets = [0, *itertools.accumulate(counts)]
        lengths = torch.tensor(starts + ends + offsets, dtype=torch.int32, device="cpu")
        owners = torch.repeat_interleave(torch.tensor(counts, device="cpu"))
        positions = (
            torch.arange(len(owners), device="cpu") + (lengths[: len(starts)] - lengths[-len(offsets) : -1])[owners]
        )
        places = torch.stack([positions, window_pages.slots(owners, positions), pages.slots(owners, positions)])

        rows = self.rows = len(owners)
        self.selections.clear()
        self._lengths.copy_(lengths, non_blocking=True)
        self._places[:, :rows].copy_(places, non_blocking=True)
        self._places[:, rows:] = -1
        for ratio, angles in self.angles.items():
            self._turn(self.positions[:rows], ratio, angles)
        for ratio, angles in self.group_angles.items():
            self._turn(self.positions[:rows] + (1 - ratio), ratio, angles)
            torch.floor_divide(self._slots, ratio, out=self.group_slots[ratio])

    def _turn(self, positions: Tensor, ratio: int, angles: Tensor) -> None:
        phases = positions[:, None] * self._frequencies[ratio]
        torch.stack([phases.cos(), phases.sin()], 1, out=angles[: len(positions)])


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
        # Normal tensors, which begin_step can change both inside and outside of inference mode.
        with torch.inference_mode(False):
            self._rings = torch.arange(sequences, dtype=torch.int32, device=device)[:, None]
            self._device = self._rings.device
            pages = sequences * _pages(max_length) if max_tokens is None else _pages(_size("max_tokens", max_tokens))
            self._pages = PageTable(sequences, max_length, pages, PAGE_TOKENS, self._device)
            # A window and the step's tokens after it may start and end inside a page.
            window_pages = min(pages, sequences * (_pages(config.window_size - 1) + 2) + _pages(max_step_rows))
            self._window_pages = PageTable(sequences, max_length, window_pages, PAGE_TOKENS, self._device)
            self._windows = [self._bytes(window_pages, PAGE_TOKENS, WINDOW_BYTES) for _ in config.compress_ratios]
            self._sources = {layer: self._source(config.compress_ratios[layer]) for layer in config.kv_source_layers}
            self._step = Step(config, sequences, max_step_rows, self._device)

    def _bytes(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self._device)

    def _source(self, ratio: int) -> SourceCaches:
        compressed, keys, key_scales = (
            self._bytes(self._pages.pages, PAGE_TOKENS // ratio, width)
            for width in (_COMPRESSED_BYTES, _KEY_BYTES, _KEY_SCALES)
        )
        ring = (len(self._lengths), max(2 * ratio, _LEAST_RING), 2 * HEAD_DIM)
        state = torch.empty(ring, dtype=torch.float32, device=self._device) if ratio > 1 else None
        return SourceCaches(compressed, keys, key_scales, state)

    @property
    def lengths(self) -> tuple[int, ...]:
        """The tokens of each sequence, those of the present step included."""
        return tuple(self._lengths)

    @property
    def bytes_per_token(self) -> float:
        """What one more token of context takes, in all layers. Windows do not grow."""
        entries = sum(1 / self._config.compress_ratios[layer] for layer in self._sources)
        return entries * (_COMPRESSED_BYTES + _KEY_BYTES + _KEY_SCALES)

    def begin_step(self, new_tokens: Sequence[int]) -> None:
        """Makes room for so many more tokens of each sequence, which every layer must then be given, in order.

        Call it outside of a CUDA graph. A step that is refused changes nothing.
        """
        counts, starts = integers("new_tokens", new_tokens), self._lengths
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
        behind = self._config.window_size - 1
        self._window_pages.hold([range(max(start - behind, 0), end) for start, end in zip(starts, ends, strict=True)])
        self._step.begin(starts, ends, self._window_pages, self._pages)
        self._lengths = ends

    def release(self, sequence: int) -> None:
        """Empties a sequence between steps, and frees its pages."""
        if not 0 <= integer("sequence", sequence) < len(self._lengths):
            raise ValueError(f"release: sequence must be 0 to {len(self._lengths) - 1}, got {sequence}")
        self._pages.release(sequence)
        self._window_pages.release(sequence)
        self._lengths[sequence] = 0

    def selection(self, layer: int) -> Tensor:
        """The groups that an index source chose in this step: int32 `[rows, index_topk]`, rising and then -1."""
        return self._selected(layer).indices

    def _selected(self, layer: int) -> Selection:
        if layer not in self._step.selections:
            raise ValueError(f"layer {layer} must be an index source that has run in this step")
        return self._step.selections[layer]


def _size(name: str, argument: int) -> int:
    if not 0 < (size := integer(name, argument)) < 2**31:
        raise ValueError(f"DeepseekV41Cache: {name} must be positive and below 2^31, got {size}")
    return size


def _pages(tokens: int) -> int:
    return math.ceil(tokens / PAGE_TOKENS)
