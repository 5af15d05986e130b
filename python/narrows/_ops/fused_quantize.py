"""The step before a linear layer, fused with the quantization of its result."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._native import flag, library, real
from narrows._ops.dispatch import traceable
from narrows._ops.quantize import Quantized
from narrows._ops.schemes import SCHEMES, canonical_scheme
from narrows._ops.weight import QuantizedWeight, weight_arguments

_TARGET = "str scheme, Tensor? prefetch, SymInt[] descriptor"
# The GEMM reads a block's scales in multiples of 16 bytes.
_SCALE_ALIGNMENT = 4


class NormResult(NamedTuple):
    """`residual` is None if none was given, and `normalized` unless it was asked for."""

    quantized: Quantized
    residual: Tensor | None
    normalized: Tensor | None


def _empty_quantized(x: Tensor, columns: int, scheme: str) -> tuple[Tensor, Tensor]:
    descriptor, leading = SCHEMES.get(scheme) or SCHEMES[canonical_scheme(scheme)], x.shape[:-1]
    values = x.new_empty(
        *leading, columns, dtype=torch.float8_e4m3fn if descriptor.activation_type == "fp8" else torch.int8
    )
    if not descriptor.has_blocks:
        return values, x.new_empty(leading, dtype=torch.float32)
    # Block scales have the tokens innermost, as the GEMM reads them.
    rows, blocks = math.prod(leading), (columns + descriptor.block_columns - 1) // descriptor.block_columns
    padded = (rows + _SCALE_ALIGNMENT - 1) // _SCALE_ALIGNMENT * _SCALE_ALIGNMENT
    strides = [math.prod(leading[axis + 1 :]) for axis in range(len(leading))]
    return values, x.new_empty(blocks * padded, dtype=torch.float32).as_strided((*leading, blocks), (*strides, padded))


def _prefetch_arguments(op: str, weight: QuantizedWeight | None) -> tuple[Tensor | None, Sequence[int]]:
    return (None, ()) if weight is None else weight_arguments(f"{op}: prefetch", weight)


def _empty_norm_results(
    x: Tensor, _weight: Tensor, residual: Tensor | None, keep: bool, _eps: float, _offset: float, scheme: str, *_: Any
) -> list[Tensor]:
    """The codes, the scales, and then the residual and the normalized floats if there are any."""
    floats = (x.new_empty(x.shape) for _ in range((residual is not None) + keep))
    return [*_empty_quantized(x, x.shape[-1] if x.ndim else 0, scheme), *floats]


@traceable(
    "rms_norm_quantize(Tensor x, Tensor weight, Tensor? residual, bool keep_normalized, float eps, "
    f"float weight_offset, {_TARGET}) -> Tensor[]",
    _empty_norm_results,
    internal=["prefetch"],
)
def _rms_norm_quantize(x: Tensor, weight: Tensor, residual: Tensor | None, keep: bool, *rest: Any) -> list[Tensor]:
    results = _empty_norm_results(x, weight, residual, keep, *rest)
    floats = (None if residual is None else results[2], results[-1] if keep else None)
    library.rms_norm_quantize(x, weight, residual, *rest, results[0], results[1], *floats)
    return results


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    scheme: str,
    residual: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    keep_normalized: bool = False,
    prefetch: QuantizedWeight | None = None,
) -> NormResult:
    """Adds the residual, applies RMSNorm, and quantizes the result for `linear` or `fused_moe`.

    With s = x + residual, the result is y = s / sqrt(mean(s²) + eps) · (weight + weight_offset). Each of s and y is
    evaluated in float32, and rounded to the type of `x`. A row has the same bits in any batch.

    Args:
        x: A float `[..., K]`.
        weight: A float `[K]`.
        scheme: That of the layer that follows. Any but "w8a8_static".
        residual: Like `x`. It is not changed, and s is returned as the next one.
        eps: At least 0.
        weight_offset: 1 for Gemma's norms.
        keep_normalized: Whether to return y too, as a router needs it.
        prefetch: A hint: the weight of the `linear` that follows. On a GPU, its first bytes start to load into L2.
    """
    keep = flag("keep_normalized", keep_normalized)
    options = (real("eps", eps), real("weight_offset", weight_offset), str(scheme))
    results = _rms_norm_quantize(
        x, weight, residual, keep, *options, *_prefetch_arguments("rms_norm_quantize", prefetch)
    )
    quantized = Quantized(results[0], results[1])
    return NormResult(quantized, None if residual is None else results[2], results[-1] if keep else None)


def _empty_gated(gate_up: Tensor, _activation: str, _limit: float, scheme: str, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_quantized(gate_up, gate_up.shape[-1] // 2 if gate_up.ndim else 0, scheme)


@traceable(
    f"gated_quantize(Tensor gate_up, str activation, float limit, {_TARGET}) -> (Tensor, Tensor)",
    _empty_gated,
    internal=["prefetch"],
)
def _gated_quantize(*arguments: Any) -> tuple[Tensor, Tensor]:
    results = _empty_gated(*arguments)
    library.gated_quantize(*arguments, *results)
    return results


def gated_quantize(
    gate_up: Tensor,
    scheme: str,
    *,
    activation: str = "silu",
    limit: float | None = None,
    prefetch: QuantizedWeight | None = None,
) -> Quantized:
    """Quantizes activation(gate) · up for `linear`. That is evaluated in float32, and rounded to the type of `gate_up`.

    Args:
        gate_up: A float `[..., 2K]`: K gates, and then K up projections.
        scheme: That of the layer that follows. Any but "w8a8_static".
        activation: "silu", "gelu", "gelu_tanh", or gpt-oss's "swiglu_oai".
        limit: A positive L: the gate is at most L, and the up projection within ±L.
        prefetch: As for `rms_norm_quantize`.
    """
    options = (str(activation), math.inf if limit is None else real("limit", limit), str(scheme))
    return Quantized(*_gated_quantize(gate_up, *options, *_prefetch_arguments("gated_quantize", prefetch)))
