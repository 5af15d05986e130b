"""Formulas in plain torch: the check on our results and, compiled, their baseline. Inputs are finite and not zero."""

import torch
from torch import Tensor
from torch.nn import functional

from narrows._ops.quantize import Granularity
from narrows._ops.schemes import SCHEMES

_LARGEST = {"int8": 127, "int4": 7, "fp8": 448, "hifloat8": 32768, "mxfp8": 448, "mxfp4": 6}
_MX_TOP_EXPONENT = {"mxfp8": 8, "mxfp4": 2}
_MX_BLOCK = 32
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Formula:
    """One type and granularity, for matrices that the units divide evenly. Scales are `[units down, units across]`."""

    def __init__(self, dtype: str, granularity: Granularity, device: torch.device) -> None:
        self.dtype = dtype
        self._granularity = _MX_BLOCK if dtype in _MX_TOP_EXPONENT else granularity
        self._e2m1_values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=device)
        magnitudes, codes = zip(*sorted(_hifloat8_magnitudes()), strict=True)
        ascending = torch.tensor(magnitudes, device=device)
        self._hifloat8_midpoints = (ascending[:-1] + ascending[1:]) / 2
        self._hifloat8_codes = torch.tensor(codes, dtype=torch.int32, device=device)

    @classmethod
    def for_inputs(cls, scheme: str, device: torch.device) -> "Formula":
        """How a dynamic scheme quantizes its activations."""
        descriptor = SCHEMES[scheme]
        return cls(str(descriptor.activation_type), descriptor.block_columns or "row", device)

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Codes and derived scales."""
        units = self._by_unit(x.float())
        peak = units.abs().amax((1, 3), keepdim=True)
        if self.dtype in _MX_TOP_EXPONENT:
            exponent = (peak.view(torch.int32) >> 23) - _MX_TOP_EXPONENT[self.dtype]
            scale, scaled = exponent.to(torch.uint8), units * _power_of_two(254 - exponent)
        else:
            # On a GPU, torch would multiply by the reciprocal of a Python number, which rounds differently.
            scale = peak / torch.full_like(peak, _LARGEST[self.dtype])
            scaled = units / scale
        largest = _LARGEST[self.dtype]
        return self.encode(scaled.clamp(-largest, largest).view(x.shape)), scale[:, 0, :, 0]

    def dequantize(self, values: Tensor, scale: Tensor) -> Tensor:
        """The float32 values of int8, FP8 or MX codes."""
        if self.dtype == "mxfp4":
            values = self._e2m1_values[torch.stack((values & 15, values >> 4), -1).flatten(1).int()]
        if self.dtype in _MX_TOP_EXPONENT:
            scale = _power_of_two(scale.int())
        units = self._by_unit(values.float())
        return (units * scale.view(units.shape[0], 1, -1, 1)).view(values.shape)

    def _by_unit(self, x: Tensor) -> Tensor:
        """`x` as `[units down, rows of a unit, units across, columns of a unit]`."""
        rows, columns = x.shape
        if isinstance(self._granularity, tuple):
            height, width = min(self._granularity[0], rows), self._granularity[1]
        elif isinstance(self._granularity, int):
            height, width = 1, self._granularity
        else:
            height, width = rows if self._granularity == "tensor" else 1, columns
        return x.view(rows // height, height, columns // width, width)

    def encode(self, scaled: Tensor) -> Tensor:
        """The codes of values that are already divided by their scales."""
        if self.dtype == "int8":
            return scaled.round().to(torch.int8)
        if self.dtype == "int4":
            return _pack_nibbles(scaled.round().int() & 15)
        if self.dtype == "mxfp4":
            return _pack_nibbles(_e2m1_index(scaled.abs()) | (scaled.view(torch.int32) >> 28) & 8)
        if self.dtype == "hifloat8":
            low = self._hifloat8_codes[torch.bucketize(scaled.abs(), self._hifloat8_midpoints, right=True)]
            return torch.where((scaled < 0) & (low != 0), low + 128, low).to(torch.uint8)
        return scaled.to(torch.float8_e4m3fn)


def relative_error(got: Tensor, expected: Tensor) -> float:
    """In the L2 norm."""
    expected = expected.double()
    return float((got.double() - expected).norm() / expected.norm())


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def quantize_with_scale(x: Tensor, scale: Tensor) -> Tensor:
    """int8 codes for one given scale, of shape `[1]`."""
    return (x.float() / scale).round().clamp(-128, 127).to(torch.int8)


def normalize(x: Tensor, weight: Tensor) -> Tensor:
    """The RMS norm in float32, with the default eps."""
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = True) -> Tensor:
    """The formula of `rope`."""
    plain = x.shape[-1] - 2 * cos.shape[1]
    turned = x[..., plain:].float()
    a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    if x.ndim == 3:
        cos, sin = cos[:, None], sin[:, None]
    pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).flatten(-2).to(x.dtype)
    return torch.cat([x[..., :plain], pairs], -1) if plain else pairs


def _power_of_two(biased_exponent: Tensor) -> Tensor:
    return (biased_exponent << 23).view(torch.float32)


def _pack_nibbles(codes: Tensor) -> Tensor:
    return (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8)


def _e2m1_index(magnitude: Tensor) -> Tensor:
    """Counts the midpoints passed. A tie goes to the even index."""
    index = torch.zeros_like(magnitude, dtype=torch.int32)
    for below in range(len(_E2M1) - 1):
        midpoint = (_E2M1[below] + _E2M1[below + 1]) / 2
        index = index + (magnitude >= midpoint if below % 2 else magnitude > midpoint)
    return index


def _hifloat8_magnitudes() -> list[tuple[float, int]]:
    """(value, code) from zero to 32768."""
    pairs = [(0.0, 0), *((2.0 ** (code - 23), code) for code in range(1, 8))]
    pairs += [(1 + fraction / 8, 8 + fraction) for fraction in range(8)]
    for first_code, least_exponent, steps in ((0x10, 1, 8), (0x20, 2, 8), (0x40, 4, 4), (0x60, 8, 2)):
        sizes = range(least_exponent, 2 * least_exponent)
        values = [2.0 ** (sign * size) * (1 + f / steps) for sign in (1, -1) for size in sizes for f in range(steps)]
        pairs += [(value, code) for code, value in enumerate(values, first_code) if value <= _LARGEST["hifloat8"]]
    return pairs
