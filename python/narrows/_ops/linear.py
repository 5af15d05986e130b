"""GEMMs of low-bit operands."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrows._native import flag, float_type, library
from narrows._ops.dispatch import traceable
from narrows._ops.quantize import Quantized
from narrows._ops.weight import QuantizedWeight, weight_arguments


def _empty_result(
    a: Tensor, b: Tensor, _a_scale: Tensor, _b_scale: Tensor, _bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    return a.new_empty((*a.shape[:1], *b.shape[:1]), dtype=out_dtype)


@traceable(
    "scaled_mm(Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Tensor? bias, ScalarType out_dtype) -> Tensor",
    _empty_result,
)
def _scaled_mm(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    out = _empty_result(a, b, a_scale, b_scale, bias, out_dtype)
    library.scaled_mm(a, b, a_scale, b_scale, bias, out)
    return out


def scaled_mm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | str = "bfloat16",
) -> Tensor:
    """Returns (a · bᵀ) · b_scale · a_scale + bias, `[M, N]`, rounded once. The int8 sum is exact.

    Args:
        a: int8 or float8_e4m3fn `[M, K]`. For int8, K is at most 131071.
        b: `[N, K]` of the same type.
        a_scale: float32 `[M]` or one element; or, for FP8 in blocks, `[M, ceil(K/128)]`.
        b_scale: float32 `[N]` or one element; or, for FP8 in blocks, `[ceil(N/128), ceil(K/128)]`.
        bias: A float `[N]`.
        out_dtype: float32, bfloat16 or float16.
    """
    return _scaled_mm(a, b, a_scale, b_scale, bias, float_type("out_dtype", out_dtype))


def gemm_operands(
    op: str, x: Tensor | Quantized, out: Tensor | None, out_dtype: torch.dtype | str | None
) -> tuple[Tensor, Tensor | None, torch.dtype | None]:
    """The floats or codes of `x`, its scale if it has one, and the result's type if the caller chose one."""
    dtype = None if out_dtype is None else float_type("out_dtype", out_dtype)
    if dtype is not None and isinstance(out, Tensor) and out.dtype != dtype:
        raise ValueError(f"{op}: out must have the type out_dtype, {dtype}, got {out.dtype}")
    if not isinstance(x, Quantized):
        return x, None, dtype
    if out is None and dtype is None:
        raise ValueError(f"{op}: a quantized x needs out or out_dtype")
    if x.scale is None:
        raise ValueError(f"{op}: x.scale must be a tensor, got None")
    return x.values, x.scale, dtype


_OPERANDS = "Tensor x, Tensor? x_scale, Tensor storage, SymInt[] descriptor, Tensor? bias, bool batch_invariant"


@traceable(
    f"linear({_OPERANDS}, SymInt out_features, ScalarType? out_dtype) -> Tensor",
    lambda x, *rest: x.new_empty(*x.shape[:-1], rest[-2], dtype=rest[-1]),
    internal=["storage"],
)
def _linear(
    x: Tensor,
    x_scale: Tensor | None,
    storage: Tensor,
    descriptor: Sequence[int],
    bias: Tensor | None,
    batch_invariant: bool,
    out_features: int,
    out_dtype: torch.dtype | None,
) -> Tensor:
    out = x.new_empty(*x.shape[:-1], out_features, dtype=out_dtype)
    library.linear(x, x_scale, storage, descriptor, bias, batch_invariant, out)
    return out


@traceable(f"linear_out({_OPERANDS}, Tensor(a!) out) -> ()", lambda *_: None, internal=["storage"])
def _linear_out(*arguments: Any) -> None:
    library.linear(*arguments)


def linear(
    x: Tensor | Quantized,
    weight: QuantizedWeight,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | str | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """Quantizes `x` as the weight's scheme says, and returns x · Wᵀ + bias, `[..., N]`.

    A row's result never depends on the values in other rows.

    Args:
        x: A float `[..., K]`, or the `Quantized` that the scheme would make of one.
        weight: `[N, K]`.
        bias: A float `[N]`.
        out: A contiguous float tensor to write and return.
        out_dtype: float32, bfloat16 or float16. By default, the type of `out`, or else of a float `x`.
        batch_invariant: Gives a row the same bits alone and in any batch.
    """
    values, scale, dtype = gemm_operands("linear", x, out, out_dtype)
    storage, descriptor = weight_arguments("linear: weight", weight)
    invariant = flag("batch_invariant", batch_invariant)
    if out is None:
        return _linear(values, scale, storage, descriptor, bias, invariant, weight._shape[-2], dtype)
    _linear_out(values, scale, storage, descriptor, bias, invariant, out)
    return out


def accepts_quantized(weight: QuantizedWeight) -> bool:
    """Whether `linear` takes a `Quantized` for this weight."""
    return weight._accepts_quantized
