"""Writes each step's metadata into tensors that keep their addresses, so that a CUDA graph sees every new step."""

import itertools

import torch
from torch import Tensor

from narrows.nn._deepseek_v41._config import DeepseekV41Config, frequencies
from narrows.nn._deepseek_v41._metadata import AttentionMetadata
from narrows.nn._deepseek_v41._page_table import PageTable


class MetadataBuilder:
    def __init__(self, config: DeepseekV41Config, max_rows: int, pages: PageTable, window_pages: PageTable) -> None:
        self._pages, self._window_pages = pages, window_pages
        sequences, device = len(pages.table), pages.table.device
        # Each of these two reaches the device in one copy.
        self._lengths = torch.zeros(3 * sequences + 1, dtype=torch.int32, device=device)
        self._by_row = torch.full((3, max_rows + 1), -1, dtype=torch.int64, device=device)
        starts, seq_lens, cu_seqlens = self._lengths.split([sequences, sequences, sequences + 1])
        positions, window_slots, self._slots = self._by_row
        ratios = sorted(set(config.compress_ratios))
        self._frequencies = {ratio: frequencies(config, ratio).to(device) for ratio in ratios}
        angles = torch.zeros(max_rows + 1, 2, config.rope_head_dim // 2, dtype=torch.float32, device=device)
        self.metadata = AttentionMetadata(
            *(starts, seq_lens, cu_seqlens, positions, window_slots),
            angles={ratio: angles.clone() for ratio in ratios},
            group_slots={ratio: self._slots.clone() for ratio in ratios if ratio},
            group_angles={ratio: angles.clone() for ratio in ratios if ratio},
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
        slots = (table.slots(owners, positions) for table in (self._window_pages, self._pages))

        metadata = self.metadata
        self._lengths.copy_(lengths, non_blocking=True)
        self._by_row[:, :rows].copy_(torch.stack([positions, *slots]), non_blocking=True)
        self._by_row[:, rows:] = -1
        for ratio, angles in metadata.angles.items():
            self._write_angles(metadata.positions[:rows], ratio, angles)
        for ratio, angles in metadata.group_angles.items():
            self._write_angles(metadata.positions[:rows] + (1 - ratio), ratio, angles)
            torch.floor_divide(self._slots, ratio, out=metadata.group_slots[ratio])

    def _write_angles(self, positions: Tensor, ratio: int, angles: Tensor) -> None:
        phases = positions[:, None] * self._frequencies[ratio]
        torch.stack([phases.cos(), phases.sin()], 1, out=angles[: len(positions)])
