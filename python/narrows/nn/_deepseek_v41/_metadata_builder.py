"""Writes each step's metadata into tensors that keep their addresses, so that a CUDA graph sees every new step."""

import itertools

import numpy as np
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
        """All but the angles, for the tokens from `starts` to `ends` of each sequence, whose pages must be held.

        The GPU waits meanwhile. NumPy's small operations are quicker than torch's, and wake no threads.
        """
        counts = [end - start for start, end in zip(starts, ends, strict=True)]
        offsets = [0, *itertools.accumulate(counts)]
        owners, rows = np.repeat(np.arange(len(counts)), counts), offsets[-1]
        positions = np.arange(rows) + np.subtract(starts, offsets[:-1])[owners]
        by_row = np.full((*self._by_row.shape[:2], rows), -1, dtype=np.int64)
        by_row[:, 0] = positions, self._window_pages.slots(owners, positions)
        slots = self._pages.slots(owners, positions)
        for index, ratio in enumerate(self._group_ratios, 1):
            (lasts,) = (positions % ratio == ratio - 1).nonzero()
            by_row[:, index, : len(lasts)] = positions[lasts] + (1 - ratio), slots[lasts] // ratio

        self._lengths.copy_(torch.from_numpy(np.array(starts + ends + offsets, dtype=np.int32)), non_blocking=True)
        self._by_row[..., :rows].copy_(torch.from_numpy(by_row), non_blocking=True)
        if rows < self._rows:
            self._by_row[..., rows : self._rows] = -1
        self._rows = rows

    def write_angles(self, rows: int) -> None:
        """From the positions on the device, so that a CUDA graph can hold it."""
        phases = self._by_row[0, :, :rows, None] * self._frequencies
        self._angles[:, :, :rows] = torch.stack([phases.cos(), phases.sin()], -2)
