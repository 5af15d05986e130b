"""Writes each step's metadata into tensors that keep their addresses, so that a CUDA graph sees every new step."""

import itertools

import torch

from narrows.nn._deepseek_v41._config import DeepseekV41Config, frequencies
from narrows.nn._deepseek_v41._metadata import AttentionMetadata
from narrows.nn._deepseek_v41._page_table import PageTable


class MetadataBuilder:
    def __init__(self, config: DeepseekV41Config, max_rows: int, pages: PageTable, window_pages: PageTable) -> None:
        self._pages, self._window_pages = pages, window_pages
        sequences, device = len(pages.table), pages.table.device
        # This and `_by_row` each reach the device in one copy.
        self._lengths = torch.zeros(3 * sequences + 1, dtype=torch.int32, device=device)
        starts, seq_lens, cu_seqlens = self._lengths.split([sequences, sequences, sequences + 1])
        ratios = sorted(set(config.compress_ratios))
        self._group_ratios = groups = [ratio for ratio in ratios if ratio]
        # The tokens and then each ratio's groups have a row of positions and a row of slots.
        self._by_row = torch.full((2, 1 + len(groups), max_rows), -1, dtype=torch.int64, device=device)
        self._rows = 0
        positions, slots = self._by_row
        # Each row of positions has the angles of both kinds of layer: with a window alone, and with a ratio.
        self._frequencies = torch.stack([frequencies(config, ratio) for ratio in (0, 1)]).to(device)[:, None, None]
        shape = (2, 1 + len(groups), max_rows, 2, config.rope_head_dim // 2)
        self._angles = torch.zeros(shape, dtype=torch.float32, device=device)
        self.metadata = AttentionMetadata(
            *(starts, seq_lens, cu_seqlens, positions[0], slots[0]),
            angles={ratio: self._angles[min(ratio, 1), 0] for ratio in ratios},
            group_slots=dict(zip(groups, slots[1:], strict=True)),
            group_angles=dict(zip(groups, self._angles[1, 1:], strict=True)),
            block_table=pages.table,
            window_block_table=window_pages.table,
            state_block_table=torch.arange(sequences, dtype=torch.int32, device=device)[:, None],
            head_rows=torch.arange(max_rows * config.n_heads, device=device),
        )

    def build(self, starts: list[int], ends: list[int]) -> None:
        """For the tokens from `starts` to `ends` of each sequence, whose pages must be held."""
        counts = [end - start for start, end in zip(starts, ends, strict=True)]
        offsets = [0, *itertools.accumulate(counts)]
        lengths = torch.tensor(starts + ends + offsets, dtype=torch.int32, device="cpu")
        owners = torch.repeat_interleave(torch.tensor(counts, device="cpu"))
        rows = len(owners)
        positions = torch.arange(rows, device="cpu") + (lengths[: len(starts)] - lengths[-len(offsets) : -1])[owners]
        by_row = torch.full((*self._by_row.shape[:2], rows), -1, dtype=torch.int64, device="cpu")
        by_row[0, 0], by_row[1, 0] = positions, self._window_pages.slots(owners, positions)
        slots = self._pages.slots(owners, positions)
        for index, ratio in enumerate(self._group_ratios, 1):
            if len(lasts := (positions % ratio == ratio - 1).nonzero()[:, 0]):
                by_row[:, index, : len(lasts)] = torch.stack([positions[lasts] + (1 - ratio), slots[lasts] // ratio])

        self._lengths.copy_(lengths, non_blocking=True)
        self._by_row[..., :rows].copy_(by_row, non_blocking=True)
        if rows < self._rows:
            self._by_row[..., rows : self._rows] = -1
        self._rows = rows
        phases = self._by_row[0, :, :rows, None] * self._frequencies
        self._angles[:, :, :rows] = torch.stack([phases.cos(), phases.sin()], -2)
