"""Rows and keys, found from a call's length tensors as the docs define them, in Python's integers."""

import itertools
import math
from typing import NamedTuple

import torch

from support.operators.common import specified_if


def check_starts(starts, total):
    """Each sequence's first row and the row after its last."""
    starts = starts.tolist()
    specified_if(starts[0] == 0 and starts == sorted(starts) and starts[-1] <= total)
    return list(itertools.pairwise(starts))


class Row(NamedTuple):
    sequence: int
    later: int  # The used rows that follow it in its sequence.


def query_rows(q, cu_seqlens_q, q_lens):
    """A Row for each row of `q`, or None for padding."""
    rows = [None] * math.prod(q.shape[:-2])
    if cu_seqlens_q is None:
        spans = [(b * q.shape[1], (b + 1) * q.shape[1]) for b in range(len(q))]
    else:
        spans = check_starts(cu_seqlens_q, len(q))
    for sequence, (first, end) in enumerate(spans):
        used = end - first if q_lens is None else int(q_lens[sequence])
        specified_if(0 <= used <= end - first)
        rows[first : first + used] = [Row(sequence, later) for later in reversed(range(used))]
    return rows


def key_slots(cache, block_table, starts):
    """For each sequence, where its keys may lie among the cache's flattened rows. A bad page gives negative slots."""
    if starts is not None:
        return [torch.arange(*span) for span in check_starts(starts, len(cache))]
    pages = torch.arange(len(cache))[:, None] if block_table is None else block_table.cpu().long()
    pages = pages.where(pages < len(cache), -1)
    return list((pages[..., None] * cache.shape[1] + torch.arange(cache.shape[1])).flatten(1))


def length_of(lengths, sequence, default):
    length = default if lengths is None else int(lengths[sequence])
    specified_if(length >= 0)
    return length
