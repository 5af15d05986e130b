"""The weights that cases are timed on, and what their GEMMs make of the activations.

Those of the formats that people download are rounded to nearest, with scales of the types that such files hold.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from narrows._ops.linear import accepts_quantized
from narrows._ops.quantize import quantize
from narrows._ops.schemes import SCHEMES
from narrows._ops.weight import QuantizedWeight, pack_weight, quantize_weight
from narrows.bench._formulas import Formula
from narrows.bench._machine import roofline_us

_GROUP, _NVFP4_GROUP = 128, 16
_E2M1_MAX, _E4M3_MAX = 6, 448


def make_weight(w: Tensor, variant: str) -> QuantizedWeight:
    """`variant` is a scheme, or "w4a8_float_groups", whose group scales do not factor into integers."""
    return _MAKERS.get(variant, quantize_weight)(w, variant)


def activation_type(weight: QuantizedWeight) -> str | None:
    """None where the activations stay floats."""
    return SCHEMES[weight.scheme].activation_type if accepts_quantized(weight) else None


def reference_product(x: Tensor, weight: QuantizedWeight) -> Tensor:
    """In float64, of activations that are rounded as `linear` rounds them."""
    if accepts_quantized(weight):
        formula = Formula.for_inputs(weight.scheme, x.device)
        x = formula.dequantize(*formula.quantize(x))
    return x.double() @ weight.dequantize().double().T


def weight_roofline_us(weight: QuantizedWeight, nbytes: int, operations: int) -> float:
    by_width = (operations, 0) if accepts_quantized(weight) else (0, operations)
    return roofline_us(weight.device, nbytes, *by_width)


def _ones(w: Tensor) -> Tensor:
    return w.new_ones(w.shape[:-1], dtype=torch.float32)


def _float_groups(w: Tensor, _variant: str) -> QuantizedWeight:
    values, scale = quantize(w, "int4", granularity=_GROUP)
    return pack_weight(values, _ones(w), "w4a8_dynamic", group_scale=scale.bfloat16())


def _with_zero_points(w: Tensor, scheme: str) -> QuantizedWeight:
    groups = w.unflatten(-1, (-1, _GROUP))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scale = ((high - low) / 15).bfloat16()
    zero_point = (-8 - (low / scale).round()).clamp(-8, 7)
    values = (groups / scale).round_().add_(zero_point).clamp_(-8, 7).flatten(-2).to(torch.int8)
    return pack_weight(
        values, _ones(w), scheme, group_scale=scale[..., 0], zero_point=zero_point[..., 0].to(torch.int8)
    )


def _nvfp4(w: Tensor, scheme: str) -> QuantizedWeight:
    groups = w.float().unflatten(-1, (-1, _NVFP4_GROUP))
    peaks = groups.abs().amax(-1, keepdim=True)
    global_scale = peaks.max() / (_E2M1_MAX * _E4M3_MAX)
    scale = (peaks / (_E2M1_MAX * global_scale)).to(torch.float8_e4m3fn)
    scaled = (groups / (scale.float() * global_scale)).view(-1, w.shape[-1])
    values = Formula("mxfp4", None, w.device).encode(scaled).view(*w.shape[:-1], -1)
    return pack_weight(values, _ones(w) * global_scale, scheme, group_scale=scale[..., 0])


def _mx(w: Tensor, scheme: str) -> QuantizedWeight:
    values, scale = quantize(w, f"mxfp{SCHEMES[scheme].weight_bits}")
    return pack_weight(values, _ones(w), scheme, group_scale=scale.view(torch.float8_e8m0fnu))


_MAKERS: dict[str, Callable[[Tensor, str], QuantizedWeight]] = {
    "w4a8_float_groups": _float_groups,
    "w4a16": _with_zero_points,
    "nvfp4": _nvfp4,
    **dict.fromkeys(("mxfp4", "mxfp4_fp8", "fp8_block32"), _mx),
}
