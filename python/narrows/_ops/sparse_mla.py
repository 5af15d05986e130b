"""Sparse multi-head latent attention over one or two caches, for prefill and decode."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._native import flag, integer, library, optional_name, real
from narrows._ops.dispatch import traceable
from narrows._ops.plan import Plan, plan_arguments

_VALUE_DIMS = 512
# Tracing cannot call the library with a symbolic number of rows.
_PLAN_BYTES_PER_ROW: int = library.sparse_mla_plan_bytes(1)
_MASK = (
    "Tensor? seq_lens, Tensor? cu_seqlens_q, Tensor? q_lens, Tensor? compressed_seq_lens, "
    "int window_left, int window_right"
)


class SparseMlaResult(NamedTuple):
    """`[R, H, 512]` in the dtype of `q`; float32 `[R, H]`."""

    out: Tensor
    lse: Tensor


class SparseMlaPlan(Plan):
    """The opaque result of `sparse_mla_plan`."""


def _window(window: Sequence[int]) -> tuple[int, int]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise ValueError(f"window must be a pair of integers, got {window!r}")
    return integer("each of window", window[0]), integer("each of window", window[1])


def _lse_shape(q: Tensor) -> tuple[int, ...]:
    # The library refuses queries of another size, whose results must not be allocated first.
    shape = tuple(q.shape)
    return shape[:-1] if len(shape) > 1 and shape[-1] >= _VALUE_DIMS else (0,)


def _empty_lse(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*_lse_shape(q), dtype=torch.float32)


def _empty_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    heads = _lse_shape(q)
    return q.new_empty(*heads, _VALUE_DIMS), q.new_empty(*heads, dtype=torch.float32)


_OPERANDS = (
    f"Tensor q, Tensor kv, float softmax_scale, Tensor? sinks, {_MASK}, int compress_ratio, "
    "bool compressed_causal, bool batch_invariant, Tensor? indices, Tensor? block_table, Tensor? cu_seqlens_kv, "
    "str? kv_format, Tensor? compressed_kv, Tensor? compressed_indices, Tensor? compressed_block_table, "
    "Tensor? cu_seqlens_compressed, str? compressed_format, Tensor? q_rope, bool kv_slot_mode, "
    "bool compressed_slot_mode, Tensor? plan, SymInt[]? made_for"
)


@traceable(f"sparse_mla({_OPERANDS}) -> (Tensor, Tensor)", _empty_results)
def _sparse_mla(*arguments: Any) -> tuple[Tensor, Tensor]:
    results = _empty_results(arguments[0])
    library.sparse_mla(*arguments + results)
    return results


@traceable(f"sparse_mla_out({_OPERANDS}, Tensor(a!) out) -> Tensor", _empty_lse)
def _sparse_mla_out(*arguments: Any) -> Tensor:
    lse = _empty_lse(arguments[0])
    library.sparse_mla(*arguments, lse)
    return lse


def sparse_mla(
    q: Tensor,
    kv: Tensor,
    *,
    softmax_scale: float,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    q_lens: Tensor | None = None,
    seq_lens: Tensor | None = None,
    indices: Tensor | None = None,
    window: Sequence[int] = (-1, 0),
    block_table: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    kv_format: str | None = None,
    compressed_kv: Tensor | None = None,
    compressed_indices: Tensor | None = None,
    compress_ratio: int = 1,
    compressed_causal: bool = True,
    compressed_block_table: Tensor | None = None,
    cu_seqlens_compressed: Tensor | None = None,
    compressed_seq_lens: Tensor | None = None,
    compressed_format: str | None = None,
    batch_invariant: bool = False,
    plan: SparseMlaPlan | None = None,
    q_rope: Tensor | None = None,
    kv_slot_mode: bool = False,
    compressed_slot_mode: bool = False,
    out: Tensor | None = None,
) -> SparseMlaResult:
    """Attends to the chosen entries of both caches under one softmax. An entry's value is its first 512 dimensions.

    R stands for `[T]` or `[B, S]`. With `[T]` and no `cu_seqlens_q`, the call is in slot mode: indices are physical
    slots, and no mask applies. Index and length tensors are int32. A row that attends to nothing gives zeros.

    Args:
        q: bfloat16 or float16 `[R, H, D]`. H is 1 to 128, and D is 512 or 576.
        kv: `[blocks, P, W]` (paged), `[entries, W]` (packed) or `[B, Sk, W]` (batched). Axis 0 may have any stride.
        softmax_scale: Multiplies each q · entry. Positive.
        sinks: float32 `[H]`, the logit of one more softmax term, whose value is zero. `lse` includes it.
        cu_seqlens_q: `[B + 1]`, each sequence's first row. For packed queries only.
        q_lens: `[B]`, the rows that each sequence uses. By default, all.
        seq_lens: `[B]`, tokens in `kv`, this call's included. A paged `kv` needs it.
        indices: `[R, K]`, K up to 8192. Those that are not visible, such as -1, are skipped. By default, all entries.
        window: How far before and after its own position a row sees `kv`. -1 means no limit.
        block_table: `[B, M]`, the pages of each sequence. It means that `kv` is paged.
        cu_seqlens_kv: `[B + 1]`, each sequence's first entry. It means that `kv` is packed.
        kv_format: For a uint8 cache: "v32_fp8", "v4_fp8_split", "v41_fp8", "v41_fp4", or either of the last two with
            "_split". Without it, the cache has the dtype of `q` and W = D.
        compressed_kv: A second cache, with an entry for every `compress_ratio` tokens.
        compressed_indices: As `indices`.
        compress_ratio: 1 to 128.
        compressed_causal: Whether a row sees only the compressed entries that are complete at its position.
        compressed_block_table: As `block_table`.
        cu_seqlens_compressed: As `cu_seqlens_kv`.
        compressed_seq_lens: `[B]`, the tokens, before compression, that `compressed_kv` covers. By default, `seq_lens`.
        compressed_format: As `kv_format`.
        batch_invariant: Gives a row the same bits alone and in any batch.
        plan: From `sparse_mla_plan` with the same shapes and options. It does not change the result.
        q_rope: `[R, H, 64]`, the last dimensions of a query with D = 576. `q` then holds the first 512.
        kv_slot_mode: In a call with sequences, makes `indices` physical slots of `kv`, to which no mask applies.
        compressed_slot_mode: The same for `compressed_indices`.
        out: A contiguous `[R, H, 512]` to write and return. It must not overlap an argument.
    """
    window_left, window_right = _window(window)
    plan_storage, made_for = plan_arguments("sparse_mla", plan, SparseMlaPlan)
    operands = (
        q, kv, real("softmax_scale", softmax_scale), sinks, seq_lens, cu_seqlens_q, q_lens, compressed_seq_lens,
        window_left, window_right, integer("compress_ratio", compress_ratio),
        flag("compressed_causal", compressed_causal), flag("batch_invariant", batch_invariant),
        indices, block_table, cu_seqlens_kv, optional_name("kv_format", kv_format),
        compressed_kv, compressed_indices, compressed_block_table, cu_seqlens_compressed,
        optional_name("compressed_format", compressed_format), q_rope, flag("kv_slot_mode", kv_slot_mode),
        flag("compressed_slot_mode", compressed_slot_mode), plan_storage, made_for,
    )  # fmt: skip
    if out is None:
        return SparseMlaResult(*_sparse_mla(*operands))
    return SparseMlaResult(out, _sparse_mla_out(*operands, out))


def sparse_mla_scratch_bytes(heads: int, device: torch.device | str) -> int:
    """The most memory that a `sparse_mla` call takes from torch's allocator, beside its results.

    An engine that measures its peak memory in a run without attention can allocate this much there. Copies of
    arguments whose strides call for one come on top.
    """
    place = torch.device(device)
    gpu = -1 if place.type != "cuda" else torch.cuda.current_device() if place.index is None else place.index
    return int(library.sparse_mla_scratch_bytes(integer("heads", heads), gpu))


def _empty_plan(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(math.prod(q.shape[:-2]) * _PLAN_BYTES_PER_ROW, dtype=torch.uint8)


@traceable(
    f"sparse_mla_plan(Tensor q, {_MASK}, int? compress_ratio, bool compressed_causal, bool batch_invariant, "
    "SymInt? topk, SymInt? compressed_topk) -> Tensor",
    _empty_plan,
)
def _sparse_mla_plan(q: Tensor, *rest: Any) -> Tensor:
    storage = _empty_plan(q)
    library.sparse_mla_plan(q, *rest, storage)
    return storage


def _optional_integer(name: str, argument: int | None) -> int | None:
    return None if argument is None else integer(name, argument)


def sparse_mla_plan(
    q: Tensor,
    seq_lens: Tensor | None = None,
    *,
    cu_seqlens_q: Tensor | None = None,
    q_lens: Tensor | None = None,
    window: Sequence[int] = (-1, 0),
    topk: int | None = None,
    compress_ratio: int | None = None,
    compressed_topk: int | None = None,
    compressed_causal: bool = True,
    compressed_seq_lens: Tensor | None = None,
    batch_invariant: bool = False,
) -> SparseMlaPlan:
    """Finds each row's sequence, once for all the `sparse_mla` calls that share these lengths.

    Of `q`, only the shape and the device are read. The arguments are those of `sparse_mla`, except for these:

    Args:
        seq_lens: Needed, except in slot mode.
        topk: The last axis of `indices`, if the calls have them.
        compress_ratio: None if the calls have no `compressed_kv`. In slot mode, 1 if they do.
        compressed_topk: The last axis of `compressed_indices`, if the calls have them.
    """
    options = (
        *(*_window(window), _optional_integer("compress_ratio", compress_ratio)),
        *(flag("compressed_causal", compressed_causal), flag("batch_invariant", batch_invariant)),
        *(_optional_integer("topk", topk), _optional_integer("compressed_topk", compressed_topk)),
    )
    storage = _sparse_mla_plan(q, seq_lens, cu_seqlens_q, q_lens, compressed_seq_lens, *options)
    fields = [-1 if option is None else int(option) for option in options]
    return SparseMlaPlan(storage, (*fields, -1 if seq_lens is None else seq_lens.numel(), *q.shape))
