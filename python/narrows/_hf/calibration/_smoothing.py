"""Divides a layer's input channels by factors that its weight takes up, as in SmoothQuant (Xiao et al.)."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from narrows._hf.calibration._moments import Moments
from narrows._hf.calibration._static import rounding_noise
from narrows._ops.schemes import SCHEMES
from narrows._ops.weight import pack_weight
from narrows.nn._linear import Linear

# Relative to the median. A channel that is quiet in the calibration text may not be so in another.
_SMALLEST, _LARGEST = 1 / 8, 32
# After error feedback, the error is about Σ (unexplained input rms / factor)² · Σ (column rms · factor)². The power 0.5
# would make that least, but a group's scale follows its largest weights, and a lower one does better.
_STRENGTH = 0.38
# For a static scale, which the largest input sets.
_STATIC_STRENGTHS = (0.0, 0.25, 0.5, 0.65, 0.8)
# Where a checkpoint holds a narrow scale times any power of two: the normal numbers of its type.
_FLOAT16_RANGE = (2.0**-14, 2.0**15)
_SCALE_RANGES = {"nvfp4": (2.0**-6, 448.0), **dict.fromkeys(["mxfp4", "mxfp4_fp8"], (2.0**-126, 2.0**127))}


class Source(ABC):
    """What produces a layer's input."""

    def share(self, factors: Tensor) -> Tensor:
        """The nearest factors that are equal wherever one of the source's channels reaches several of the layer's."""
        return factors

    @abstractmethod
    def divide(self, factors: Tensor) -> Tensor:
        """Divides the output by factors from `share`, as nearly as the checkpoint can hold. Returns those applied."""


class NormSource(Source):
    """A norm that multiplies by `offset + weight`, whose weight is stored as `dtype`."""

    def __init__(self, norm: nn.Module, offset: float, dtype: torch.dtype) -> None:
        self._weight, self._offset, self._dtype = norm.get_parameter("weight"), offset, dtype

    def divide(self, factors: Tensor) -> Tensor:
        gain = self._weight.float() + self._offset
        stored = (gain / factors - self._offset).to(self._dtype)
        applied = gain / (stored.float() + self._offset)
        is_usable = applied.isfinite() & (applied > 0)
        self._weight.copy_(torch.where(is_usable, stored, self._weight))
        return torch.where(is_usable, applied, 1)


class LinearSource(Source):
    """The last rows of a quantized layer, whose scales take the factors with no new rounding of its codes.

    Scales that a checkpoint holds in a narrow type take only powers of two.

    In grouped-query attention, each run of `head_dim` rows reaches `repeats` heads.
    """

    def __init__(self, layer: Linear, repeats: int = 1, head_dim: int = 1) -> None:
        self._layer, self._heads = layer, (-1, repeats, head_dim)

    def share(self, factors: Tensor) -> Tensor:
        by_head = factors.view(self._heads)
        return by_head.log().mean(1, keepdim=True).exp().expand_as(by_head).flatten()

    def divide(self, factors: Tensor) -> Tensor:
        by_row = factors.view(self._heads)[:, 0].flatten()
        parts: dict[str, Any] = self._layer.weight.unpack()
        if SCHEMES[parts["scheme"]].activation_type == "int8":
            parts["scale"][-len(by_row) :] /= by_row
        else:
            scales = parts.get("group_scale", parts["scale"][:, None])[-len(by_row) :]
            by_row = _exact_divisors(by_row, scales, _SCALE_RANGES.get(parts["scheme"], _FLOAT16_RANGE))
            scales /= by_row[:, None]
        self._layer.weight = pack_weight(**parts)
        if self._layer.bias is not None:
            self._layer.bias[-len(by_row) :] /= by_row
        return by_row.view(-1, 1, self._heads[2]).expand(self._heads).flatten()


def _exact_divisors(factors: Tensor, scales: Tensor, limits: tuple[float, float]) -> Tensor:
    """The powers of two nearest to the `factors` that take no row of `scales` out of the limits, or further out."""
    # frexp's exponent is the logarithm rounded down, plus one.
    most = ((scales.amin(1) / limits[0]).clamp(1, _LARGEST * 2).frexp().exponent - 1).float()
    least = (1 - (limits[1] / scales.amax(1)).clamp(1, 2 / _SMALLEST).frexp().exponent).float()
    exponents = factors.log2().round().clamp(least, most).int()
    return ((exponents + 127) << 23).view(torch.float32)


def smooth(source: Source, w: Tensor, moments: Moments, *, is_static: bool) -> None:
    """Changes the source, the float32 `[N, K]` weight and its inputs' moments, and leaves their product as it is."""
    if is_static:
        inputs, columns = moments.partial_amax, w.abs().amax(0)
        candidates = (
            source.share(_bounded(inputs**strength / columns ** (1 - strength))) for strength in _STATIC_STRENGTHS
        )
        factors = min(candidates, key=lambda each: rounding_noise(w, moments, each))
    else:
        order, factor = moments.factorize()
        unexplained = factor.diagonal()[order.argsort()]
        factors = source.share(_bounded((unexplained / w.norm(dim=0)) ** _STRENGTH))
    applied = source.divide(factors)
    w.mul_(applied)
    moments.divide(applied)


def _bounded(factors: Tensor) -> Tensor:
    return (factors / factors.nanmedian()).nan_to_num(1.0).clamp(_SMALLEST, _LARGEST)
