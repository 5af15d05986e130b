"""The pages of a pool, and which sequence holds them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class PageTable:
    """Each sequence holds pages for one run of its tokens. `table` is on the device, and is changed in place."""

    def __init__(self, sequences: int, max_length: int, pages: int, page_tokens: int, device: torch.device) -> None:
        self.pages = pages
        self._page_tokens = page_tokens
        self._on_host = torch.full(
            (sequences, math.ceil(max_length / page_tokens)), -1, dtype=torch.int32, device="cpu"
        )
        self.table = self._on_host.to(device, copy=True)
        self._held = [range(0)] * sequences
        self._free = list(reversed(range(pages)))

    def _entries(self, tokens: range) -> range:
        return range(tokens.start // self._page_tokens, math.ceil(tokens.stop / self._page_tokens))

    def needed(self, runs: Sequence[range]) -> int:
        return sum(len(self._entries(tokens)) for tokens in runs)

    def hold(self, runs: Sequence[range]) -> None:
        """Gives each sequence the pages of its run and no others. Runs move only forward, and must fit the pool."""
        for sequence, tokens in enumerate(runs):
            self.release(sequence, self._entries(tokens).start)
        for sequence, tokens in enumerate(runs):
            self.extend(sequence, tokens)

    def extend(self, sequence: int, tokens: range) -> None:
        """As `hold`, for one sequence that has no page before the run."""
        entries = self._entries(tokens)
        first = max(self._held[sequence].stop, entries.start)
        if pages := [self._free.pop() for _ in range(first, entries.stop)]:
            new = torch.tensor(pages, dtype=torch.int32, device="cpu")
            self._on_host[sequence, first : entries.stop] = new
            self.table[sequence, first : entries.stop].copy_(new, non_blocking=True)
        self._held[sequence] = entries

    def release(self, sequence: int, end: int | None = None) -> None:
        """Frees the pages before the table's entry `end`, or all. Their entries stay, since nothing reads them."""
        held = self._held[sequence]
        stop = held.stop if end is None else min(end, held.stop)
        if stop > held.start:
            self._free += self._on_host[sequence, held.start : stop].tolist()
        self._held[sequence] = range(0) if end is None else range(stop, held.stop)

    def truncate(self, sequence: int, length: int) -> None:
        """Frees the pages past the first `length` tokens, the last of which must be held."""
        held, stop = self._held[sequence], math.ceil(length / self._page_tokens)
        self._free += self._on_host[sequence, stop : held.stop].tolist()
        self._held[sequence] = range(held.start, stop)

    def pages_of(self, sequence: int, tokens: range) -> Tensor:
        """Of tokens that are held, on the device."""
        entries = self._entries(tokens)
        return self.table[sequence, entries.start : entries.stop].long()

    def slots(self, sequences: NDArray[np.int64] | int, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Of tokens that are held."""
        pages = self._on_host.numpy()[sequences, positions // self._page_tokens].astype(np.int64)
        slots: NDArray[np.int64] = pages * self._page_tokens + positions % self._page_tokens
        return slots
