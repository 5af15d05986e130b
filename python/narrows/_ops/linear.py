"""GEMMs of low-bit operands."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrows._native import float_type, library
from narrows._ops.dispatch import traceable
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


def _empty_output(x: Tensor, out_features: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], out_features)


@traceable(
    "linear(Tensor x, Tensor storage, SymInt[] descriptor, SymInt out_features, Tensor? bias) -> Tensor",
    lambda x, _storage, _descriptor, out_features, _bias: _empty_output(x, out_features),
    internal=["storage"],
)
def _linear(x: Tensor, storage: Tensor, descriptor: Sequence[int], out_features: int, bias: Tensor | None) -> Tensor:
    out = _empty_output(x, out_features)
    library.linear(x, storage, descriptor, bias, out)
    return out


def linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """Quantizes `x` as the weight's scheme says, and returns x · Wᵀ + bias.

    `x` is a float `[..., K]`, and the result is `[..., N]` of the same type. A row's result never depends on the
    values in other rows.
    """
    return _linear(x, *weight_arguments("linear: weight", weight), weight._shape[-2], bias)


@traceable(
    "swiglu_linear(Tensor x, Tensor storage, SymInt[] descriptor, SymInt out_features, Tensor? bias) -> Tensor",
    lambda x, _storage, _descriptor, out_features, _bias: _empty_output(x, out_features),
    internal=["storage"],
)
def _swiglu_linear(
    x: Tensor, storage: Tensor, descriptor: Sequence[int], out_features: int, bias: Tensor | None
) -> Tensor:
    out = _empty_output(x, out_features)
    library.swiglu_linear(x, storage, descriptor, bias, out)
    return out


def swiglu_linear(gate_up: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    """`linear` of silu(gate) · up, from `[..., 2K]`, in a dynamic scheme. Fast only for 16-bit floats on a GPU."""
    return _swiglu_linear(gate_up, *weight_arguments("linear: weight", weight), weight._shape[-2], bias)
