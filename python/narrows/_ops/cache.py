"""Rotary embedding, and the writing and reading of paged caches."""

import torch
from torch import Tensor

from narrows._native import flag, library, optional_name, real
from narrows._ops.dispatch import check_traceable_targets, traceable


def _empty_rotated(x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


@traceable("rope(Tensor x, Tensor cos, Tensor sin, bool interleaved, bool inverse) -> Tensor", _empty_rotated)
def _rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, inverse: bool) -> Tensor:
    out = _empty_rotated(x)
    library.rope(x, cos, sin, interleaved, inverse, out)
    return out


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = True, inverse: bool = False) -> Tensor:
    """Returns `x` with its last R channels rotated in pairs, in float32 and rounded once.

    Args:
        x: A float `[T, D]` or `[T, H, D]`.
        cos: float32 `[T, R/2]`, already looked up by position.
        sin: The same.
        interleaved: Pair i is the channels (2i, 2i + 1) of those R, or else (i, R/2 + i). It stays in its place.
        inverse: Turns the other way.
    """
    return _rope(x, cos, sin, flag("interleaved", interleaved), flag("inverse", inverse))


def _as_bytes(cache: Tensor) -> Tensor:
    return cache.view(torch.uint8) if cache.dtype == torch.float4_e2m1fn_x2 else cache


@traceable(
    "write_cache(Tensor x, Tensor(a!) cache, Tensor slot_mapping, Tensor(b!)? scale_cache, str? format, "
    "Tensor? norm_weight, float eps, Tensor? cos, Tensor? sin, bool interleaved) -> ()",
    lambda _x, cache, _slots, scale_cache, *_: check_traceable_targets("cache", cache, "scale_cache", scale_cache),
)
def _write_cache(x: Tensor, cache: Tensor, *others: object) -> None:
    library.write_cache(x, _as_bytes(cache), *others)


def write_cache(
    x: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    scale_cache: Tensor | None = None,
    *,
    format: str | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = True,
) -> None:
    """Normalizes, rotates, encodes and stores each row of `x` in one pass. No other byte of the cache changes.

    Args:
        x: A float `[T, D]`. The norm and the rotation are each rounded to its type.
        cache: `[blocks, P, W]`. Pages are contiguous, and may lie any distance apart.
        slot_mapping: int32 or int64 `[T]`. Slot s is `cache[s // P, s % P]`, and one outside the cache writes nothing.
        scale_cache: For index keys: float16 or float32 `[blocks, P]`, or E8M0 `[blocks, P, D/32]` for the MX formats.
        format: None for a float cache. For a uint8 attention cache: "v32_fp8", "v4_fp8_split", "v41_fp8",
            "v41_fp8_split", "v41_fp4" or "v41_fp4_split". For index keys: "int8", "fp8", "hifloat8", "mxfp8" or
            "mxfp4".
        norm_weight: A float `[D]`, to apply an RMS norm first.
        eps: Added to that norm's mean square.
        cos: As for `rope`, to rotate after the norm.
        sin: The same.
        interleaved: The same.
    """
    eps = real("eps", eps)
    _write_cache(
        x,
        cache,
        slot_mapping,
        scale_cache,
        optional_name("format", format),
        norm_weight,
        eps,
        cos,
        sin,
        flag("interleaved", interleaved),
    )


def _empty_rows(cache: Tensor, slots: Tensor, _scale_cache: Tensor | None, format: str | None) -> Tensor:
    size = library.cache_row_size(format, int(cache.shape[-1]) if cache.ndim else 0)
    return cache.new_empty(*slots.shape, size, dtype=cache.dtype if format is None else torch.bfloat16)


@traceable("read_cache(Tensor cache, Tensor slots, Tensor? scale_cache, str? format) -> Tensor", _empty_rows)
def _read_cache(cache: Tensor, slots: Tensor, scale_cache: Tensor | None, format: str | None) -> Tensor:
    out = _empty_rows(cache, slots, scale_cache, format)
    library.read_cache(_as_bytes(cache), slots, scale_cache, format, out)
    return out


def read_cache(cache: Tensor, slots: Tensor, scale_cache: Tensor | None = None, *, format: str | None = None) -> Tensor:
    """Returns the decoded rows at `slots`, `[..., D]`, as bfloat16 or in the type of a float cache.

    `slots` is int32 or int64 of any shape, and one outside the cache gives zeros. The rest is as for `write_cache`.
    """
    return _read_cache(cache, slots, scale_cache, optional_name("format", format))
