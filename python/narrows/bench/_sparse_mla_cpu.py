"""Rows of `sparse_mla` on the CPU: each query attends to sorted random slots of one cache."""

from collections.abc import Collection, Iterator
from functools import partial

import torch
from torch import Tensor

from narrows.bench import _shapes, _timer
from narrows.bench._row import Outcome, Peer, Row
from narrows.ops.cache import read_cache, write_cache
from narrows.ops.sparse_mla import sparse_mla

_AT_ONCE = Peer(
    "torch_float32", "gather, matmul, softmax and matmul in eager torch, on a cache that is already float32"
)
_BY_ROW = Peer("torch_float32_by_row", "the same a row at a time, so that the gathered entries stay in the cache")
_DIMS = 512
_PAGE = 64
_SCALE = _DIMS**-0.5
_ERROR_LIMIT = 5e-3
# The format and the last axis of each kind of cache.
_CACHES = {"bf16": (None, _DIMS), "v41_fp8": ("v41_fp8", 528), "v41_fp4": ("v41_fp4", 288)}


def _cases(device: torch.device) -> dict[str, tuple[str, int]]:
    heads, topk, _, row_counts = _shapes.SPARSE_MLA_CPU
    return {
        f"sparse_mla/{kind}/H{heads}_D{_DIMS}_top{topk}_Q{rows}": (kind, rows)
        for kind in (_CACHES if device.type == "cpu" else ())
        for rows in row_counts
    }


def row_ids(device: torch.device) -> list[str]:
    return list(_cases(device))


def measure(wanted: Collection[str], device: torch.device) -> Iterator[Row]:
    return (_measure(row_id, *case, device) for row_id, case in _cases(device).items() if row_id in wanted)


def _attend(q: Tensor, entries: Tensor, indices: Tensor) -> Tensor:
    chosen = entries.index_select(0, indices.flatten()).view(*indices.shape, -1)
    return (q @ chosen.mT).mul_(_SCALE).softmax(-1) @ chosen


def _attend_by_row(q: Tensor, entries: Tensor, indices: Tensor) -> Tensor:
    return torch.stack([_attend(query, entries, listed) for query, listed in zip(q, indices, strict=True)])


def _measure(row_id: str, kind: str, rows: int, device: torch.device) -> Row:
    heads, topk, slots, _ = _shapes.SPARSE_MLA_CPU
    name, width = _CACHES[kind]
    q = torch.randn(rows, heads, _DIMS, dtype=torch.bfloat16)
    cache = torch.empty(slots // _PAGE, _PAGE, width, dtype=torch.uint8 if name else q.dtype)
    write_cache(torch.randn(slots, _DIMS), cache, torch.arange(slots), format=name)
    wide_q, entries = q.float(), read_cache(cache, torch.arange(slots), format=name).float()
    indices = torch.stack([torch.randperm(slots, dtype=torch.int32)[:topk].sort().values for _ in range(rows)])

    ours = partial(sparse_mla, q, softmax_scale=_SCALE, indices=indices, kv_format=name)
    wide_copies = _timer.cold_copies(entries.clone, entries.nbytes)
    calls: dict[Peer | None, list[_timer.Call]] = {
        None: [partial(ours, copy) for copy in _timer.cold_copies(cache.clone, cache.nbytes)],
        _AT_ONCE: [partial(_attend, wide_q, copy, indices) for copy in wide_copies],
    }
    if rows > 1:
        calls[_BY_ROW] = [partial(_attend_by_row, wide_q, copy, indices) for copy in wide_copies]
    timings = _timer.time_each(calls, device, evict=True)
    want = _attend_by_row(q.double(), entries.double(), indices)
    error = float((timings[None].output.out - want).norm() / want.norm())
    peers = {peer: timing.us for peer, timing in timings.items() if peer is not None}
    return Row(row_id, Outcome.checked(timings[None].us, error, _ERROR_LIMIT), peers)
