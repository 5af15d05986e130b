"""The lightning indexer of DeepSeek sparse attention: the best keys of each query."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._native import check_tensors, flag, integer, library
from narrows._ops.dispatch import traceable
from narrows._ops.plan import Plan, plan_arguments

_FP4 = torch.float4_e2m1fn_x2
_FP4_HEAD_BYTES = 64
_MAX_RESULTS = 8192
_PLAN_BYTES_PER_ROW = 16
_LENGTHS = "Tensor? seq_lens, Tensor? cu_seqlens_q, Tensor? q_lens, bool causal, int compress_ratio"
_ARGUMENTS = (
    f"Tensor q, Tensor k, int topk, int num_candidates, Tensor weights, Tensor? q_scale, Tensor k_scale, {_LENGTHS}, "
    "Tensor? block_table, Tensor? cu_seqlens_k, Tensor? candidates, int candidate_size, Tensor? index_offset, "
    "Tensor? plan, SymInt[]? made_for, bool batch_invariant"
)


class IndexerResult(NamedTuple):
    """int32 `[R, topk]`; float32 `[R, topk]` or None; int32 `[R, num_candidates]` or None."""

    indices: Tensor
    scores: Tensor | None
    candidates: Tensor | None


class IndexerPlan(Plan):
    """The opaque result of `indexer_plan`."""


def _as_bytes(name: str, codes: Tensor) -> Tensor:
    if codes.dtype is not _FP4:
        return codes
    if codes.shape[-1:] != (_FP4_HEAD_BYTES,):
        raise ValueError(f"indexer_topk: {name} must have a last axis of 64 for MXFP4, got {list(codes.shape)}")
    return codes.view(torch.uint8)


def _empty_rows(q: Tensor, width: int, dtype: torch.dtype = torch.int32) -> Tensor:
    """The library refuses a width that is out of range, which must not be allocated first."""
    return q.new_empty(*tuple(q.shape)[:-2], width if 0 <= width <= _MAX_RESULTS else 0, dtype=dtype)


def _empty_results(return_scores: bool, q: Tensor, _k: Tensor, topk: int, num_candidates: int, *_: Any) -> list[Tensor]:
    """The indices, and then the scores and the candidates if they are wanted."""
    results = [_empty_rows(q, topk)]
    if return_scores:
        results.append(_empty_rows(q, topk, torch.float32))
    if num_candidates:
        results.append(_empty_rows(q, num_candidates))
    return results


def _run(q: Tensor, k: Tensor, *rest: Any) -> None:
    if q.dtype is _FP4 or k.dtype is _FP4:
        q, k = _as_bytes("q", q), _as_bytes("k", k)
    library.indexer_topk(q, k, *rest)


@traceable(f"indexer_topk(bool return_scores, {_ARGUMENTS}) -> Tensor[]", _empty_results)
def _indexer_topk(
    return_scores: bool, q: Tensor, k: Tensor, topk: int, num_candidates: int, *rest: Any
) -> list[Tensor]:
    results = _empty_results(return_scores, q, k, topk, num_candidates)
    out = results[0], results[1] if return_scores else None, results[-1] if num_candidates else None
    _run(q, k, topk, num_candidates, *rest + out)
    return results


_indexer_topk_out = traceable(
    f"indexer_topk_out({_ARGUMENTS}, Tensor(a!) out, Tensor(b!)? scores, Tensor(c!)? out_candidates) -> ()",
    lambda *_: None,
)(_run)


def indexer_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor,
    *,
    topk: int,
    cu_seqlens_q: Tensor | None = None,
    q_lens: Tensor | None = None,
    seq_lens: Tensor | None = None,
    block_table: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    causal: bool = True,
    compress_ratio: int = 1,
    candidates: Tensor | None = None,
    num_candidates: int = 0,
    candidate_size: int = 8,
    index_offset: Tensor | None = None,
    return_scores: bool = False,
    plan: IndexerPlan | None = None,
    out: Tensor | None = None,
    out_candidates: Tensor | None = None,
    batch_invariant: bool = False,
) -> IndexerResult:
    """Ranks each row's keys by Σ_h weights[h] · max(0, q[h] · k), and keeps the best `topk`.

    The selection is exact: ties go to the lower index, and NaN ranks last. A row with too few keys ends in -1.
    R stands for `[T]` (packed) or `[B, S]` (batched). Index and length tensors are int32.

    Args:
        q: INT8, FP8, HiFloat8, MXFP8 or MXFP4 codes of `[R, H, 128]`, as `quantize` makes them. H is 1 to 64.
        k: Codes of `[blocks, P, 128]` (paged), `[keys, 128]` (packed) or `[B, Sk, 128]` (batched).
        weights: Floats `[R, H]`.
        q_scale: float16 or float32 `[R, H]`, one element, or None for 1; or, for the MX types, E8M0 `[R, H, 4]`.
        k_scale: The same for `k`, but not None.
        topk: 1 to 8192.
        cu_seqlens_q: `[B + 1]`, each sequence's first row. For packed queries only, which need it.
        q_lens: `[B]`, the rows that each sequence uses. By default, all.
        seq_lens: `[B]`, tokens before compression, this call's included. Paged keys need it.
        block_table: `[B, M]`, the pages of each sequence. It means that keys are paged.
        cu_seqlens_k: `[B + 1]`, each sequence's first key. It means that keys are packed.
        causal: Whether a row sees only the keys that are complete at its position.
        compress_ratio: Tokens per key, 1 to 128.
        candidates: `[R, C]`, the runs of keys that each row searches. C is 1 to 2048.
        num_candidates: How many such runs to choose for later layers, up to 2048.
        candidate_size: Keys per run: a power of two, 1 to 64.
        index_offset: `[R]`, added to each valid index.
        return_scores: Also returns the scores, and puts each row in rank order. Otherwise the order is unspecified.
        plan: From `indexer_plan`: the lengths of a call without `seq_lens`. Otherwise the call's own are used.
        out: int32 `[R, topk]`, to write and return as the indices. Its rows may lie any one distance apart.
        out_candidates: The same for the chosen candidates, `[R, num_candidates]`.
        batch_invariant: Gives a row the same bits alone and in any batch.
    """
    topk, num_candidates = integer("topk", topk), integer("num_candidates", num_candidates)
    plan_storage, made_for = plan_arguments("indexer_topk", plan, IndexerPlan)
    return_scores = flag("return_scores", return_scores)
    arguments = (
        q, k, topk, num_candidates, weights, q_scale, k_scale,
        seq_lens, cu_seqlens_q, q_lens, flag("causal", causal), integer("compress_ratio", compress_ratio),
        block_table, cu_seqlens_k, candidates, integer("candidate_size", candidate_size), index_offset,
        plan_storage, made_for, flag("batch_invariant", batch_invariant),
    )  # fmt: skip
    if out is None and out_candidates is None:
        results = _indexer_topk(return_scores, *arguments)
        return IndexerResult(results[0], results[1] if return_scores else None, results[-1] if num_candidates else None)
    if not isinstance(q, Tensor):
        check_tensors(q=q)
    result = IndexerResult(
        _empty_rows(q, topk) if out is None else out,
        _empty_rows(q, topk, torch.float32) if return_scores else None,
        _empty_rows(q, num_candidates) if out_candidates is None and num_candidates else out_candidates,
    )
    _indexer_topk_out(*arguments, *result)
    return result


def indexer_scratch_bytes(rows: int, keys: int) -> int:
    """The most scratch memory that `indexer_topk` takes on a GPU, if no argument has to be copied.

    That is for calls of up to `rows` rows, whose sequences have a capacity of up to `keys` keys.
    """
    return int(library.indexer_scratch_bytes(integer("rows", rows), integer("keys", keys)))


def _empty_plan(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(math.prod(q.shape[:-2]) * _PLAN_BYTES_PER_ROW, dtype=torch.uint8)


@traceable(f"indexer_plan(Tensor q, {_LENGTHS}) -> Tensor", _empty_plan)
def _indexer_plan(q: Tensor, *lengths: Any) -> Tensor:
    storage = _empty_plan(q)
    library.indexer_plan(q, *lengths, storage)
    return storage


def indexer_plan(
    q: Tensor,
    seq_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    q_lens: Tensor | None = None,
    causal: bool = True,
    compress_ratio: int = 1,
) -> IndexerPlan:
    """Records how many keys each row sees, for calls of `indexer_topk` that are given no `seq_lens`.

    The arguments are those of `indexer_topk`. Of `q`, only the row axes, the head count and the device are read.
    """
    compress_ratio = integer("compress_ratio", compress_ratio)
    storage = _indexer_plan(q, seq_lens, cu_seqlens_q, q_lens, flag("causal", causal), compress_ratio)
    return IndexerPlan(storage, (seq_lens.numel(), 1 if causal else 0, compress_ratio, *q.shape[:-1]))


def _empty_indices(indices: Tensor, *_: Any) -> Tensor:
    return indices.new_empty(indices.shape)


@traceable("prepare_indices(Tensor indices, Tensor positions, int compress_ratio) -> Tensor", _empty_indices)
def _prepare_indices(indices: Tensor, positions: Tensor, compress_ratio: int) -> Tensor:
    out = _empty_indices(indices)
    library.prepare_indices(indices, positions, compress_ratio, out)
    return out


def prepare_indices(indices: Tensor, positions: Tensor, *, compress_ratio: int = 1) -> Tensor:
    """Returns each row's entries x with 0 ≤ x < (position + 1) // compress_ratio in rising order, and then -1.

    `indices` is int32 `[R, K]` with K up to 8192, and `positions` is int32 or int64 `[R]`.
    """
    return _prepare_indices(indices, positions, integer("compress_ratio", compress_ratio))
