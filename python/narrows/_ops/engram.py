"""Engram, the n-gram memory of DeepSeek V4.1: hashing, table lookup and the gate."""

from typing import Any

import torch
from torch import Tensor

from narrows._native import integer, library, real
from narrows._ops.dispatch import traceable


def _empty_hashes(token_ids: Tensor, _cu_seqlens_q: Tensor, _multipliers: Tensor, sizes: Tensor, *_: Any) -> Tensor:
    layers, lengths, heads = sizes.shape if sizes.ndim == 3 else (0, 0, 0)
    return token_ids.new_empty(token_ids.numel(), layers, lengths * heads, dtype=torch.int32)


@traceable(
    "engram_hash(Tensor token_ids, Tensor cu_seqlens_q, Tensor multipliers, Tensor bucket_sizes, Tensor? history, "
    "int pad_id) -> Tensor",
    _empty_hashes,
)
def _engram_hash(*arguments: Any) -> Tensor:
    out = _empty_hashes(*arguments)
    library.engram_hash(*arguments, out)
    return out


def engram_hash(
    token_ids: Tensor,
    cu_seqlens_q: Tensor,
    multipliers: Tensor,
    bucket_sizes: Tensor,
    history: Tensor | None = None,
    *,
    pad_id: int,
) -> Tensor:
    """Returns the table rows of the n-grams that end at each token, int32 `[T, L, (N-1)·K]`.

    Args:
        token_ids: int32 or int64 `[T]`, after the model's token map. A negative id hides itself and all older ones.
        cu_seqlens_q: int32 `[B+1]`, the requests' boundaries. Tokens outside them get -1.
        multipliers: int64 `[L, N]`, for each layer and distance, with N from 2 to 8.
        bucket_sizes: int32 `[L, N-1, K]`, a positive modulus for each layer, n-gram length and head.
        history: `[B, N-1]` like `token_ids`: the ids just before this call, oldest first, and -1 before a sequence.
        pad_id: Stands in for hidden ids.
    """
    return _engram_hash(token_ids, cu_seqlens_q, multipliers, bucket_sizes, history, integer("pad_id", pad_id))


def _empty_rows(ids: Tensor, table: Tensor, *_: Any) -> Tensor:
    return ids.new_empty(*ids.shape, table.shape[1] if table.ndim == 2 else 0, dtype=torch.bfloat16)


@traceable("engram_lookup(Tensor ids, Tensor table, Tensor? scales) -> Tensor", _empty_rows)
def _engram_lookup(ids: Tensor, table: Tensor, scales: Tensor | None) -> Tensor:
    out = _empty_rows(ids, table)
    library.engram_lookup(ids, table, scales, out)
    if ids.is_cuda:
        for part in (table, scales):
            if part is not None and part.is_cpu:
                _hold_until_read(part, ids.device)
    return out


def _hold_until_read(pinned: Tensor, device: torch.device) -> None:
    """Keeps torch from reusing pinned memory that is freed before the stream has run.

    Its allocator learns of a use only through an asynchronous copy. The inputs of a CUDA graph outlive it anyway.
    """
    with torch.cuda.device(device):
        if not torch.cuda.is_current_stream_capturing():
            pinned[:1, :1].to(device, non_blocking=True)


def engram_lookup(ids: Tensor, table: Tensor, scales: Tensor | None = None) -> Tensor:
    """Returns the decoded rows at `ids`, bfloat16 `[..., D]` on the device of `ids`.

    The table is read in place. With `ids` on a GPU it may be in pinned host memory, and must then stay unchanged
    until the kernel has run. On the CPU it may be a mapped file.

    Args:
        ids: int32 or int64 of any shape. One outside the table gives zeros.
        table: int8, float8_e4m3fn or bfloat16 `[R, D]`, with D a multiple of 32.
        scales: For the 8-bit types, `[R, D/32]`: float32, or E8M0 as uint8 or float8_e8m0fnu.
    """
    return _engram_lookup(ids, table, scales)


def _empty_residual(residual: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(residual, memory_format=torch.contiguous_format)


@traceable(
    "engram_gate(Tensor residual, Tensor key, Tensor value, Tensor weight, Tensor? token_mask, float eps) -> Tensor",
    _empty_residual,
)
def _engram_gate(residual: Tensor, *rest: Any) -> Tensor:
    out = _empty_residual(residual)
    library.engram_gate(residual, *rest, out)
    return out


def engram_gate(
    residual: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor,
    token_mask: Tensor | None = None,
    *,
    eps: float = 1e-20,
) -> Tensor:
    """Returns `residual` with `value` added to each stream, through a gate on that stream's likeness to its key.

    Args:
        residual: A float `[T, M, H]`, with M from 1 to 8 and H a multiple of 8.
        key: The same shape and type.
        value: `[T, H]` of that type.
        weight: float32 `[M, H]`, the product of the weights of the two norms.
        token_mask: bool `[T]`. A token with False is copied.
        eps: Added to the mean squares of a stream and of its key.
    """
    return _engram_gate(residual, key, value, weight, token_mask, real("eps", eps))
