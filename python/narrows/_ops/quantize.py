"""Conversion between floats and low-bit codes with scales."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._native import flag, float_type, library
from narrows._ops.dispatch import traceable
from narrows._ops.pickling import to_bytes

Granularity = str | int | tuple[int, int] | None

# Granularity::Kind of the C++ API.
_UNSET, _ROW, _TENSOR, _GROUP, _TILE = range(-1, 4)
_MX_BLOCK = 32
_MX_TYPES = ("mxfp8", "mxfp4")
_FOUR_BIT_TYPES = ("int4", "mxfp4")
_VALUE_TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "mxfp8": torch.float8_e4m3fn}
_FORMAT = "str dtype, int kind, int rows, int columns"


class Quantized(NamedTuple):
    """Codes and the scales that multiply them."""

    values: Tensor
    scale: Tensor

    def __reduce__(self) -> tuple[Callable[..., "Quantized"], tuple[Any, ...]]:
        if all(to_bytes(tensor)[0] is tensor for tensor in self):
            return Quantized, tuple(self)
        return _from_bytes, (*to_bytes(self.values), *to_bytes(self.scale))


def _from_bytes(values: Tensor, values_dtype: torch.dtype, scale: Tensor, scale_dtype: torch.dtype) -> Quantized:
    """Pickles refer to this function by name."""
    return Quantized(values.view(values_dtype), scale.view(scale_dtype))


def _unit(granularity: Granularity) -> tuple[int, int, int]:
    if granularity is None:
        return _UNSET, 1, 1
    if granularity in ("row", "tensor"):
        return _ROW if granularity == "row" else _TENSOR, 1, 1
    if type(granularity) is int and granularity > 0:
        return _GROUP, 1, granularity
    if isinstance(granularity, tuple | list) and len(granularity) == 2:
        rows, columns = granularity
        if type(rows) is int and type(columns) is int and rows > 0 and columns > 0:
            return _TILE, rows, columns
    raise ValueError(f"granularity must be 'row', 'tensor', a positive int or a pair of them, got {granularity!r}")


def _empty_values(x: Tensor, dtype: str) -> Tensor:
    shape = (*x.shape[:-1], x.shape[-1] // 2) if dtype in _FOUR_BIT_TYPES and x.ndim else x.shape
    return x.new_empty(shape, dtype=_VALUE_TYPES.get(dtype, torch.uint8))


def _empty_quantized(
    x: Tensor, scale_dtype: torch.dtype, _round_up: bool, dtype: str, kind: int, rows: int, columns: int
) -> tuple[Tensor, Tensor]:
    if dtype in _MX_TYPES:
        kind, columns = _GROUP, _MX_BLOCK
    shape = list(x.shape)
    if kind == _TENSOR or not shape:
        shape = []
    elif kind <= _ROW:
        shape.pop()
    else:
        shape[-1] = (shape[-1] + columns - 1) // columns
        if kind == _TILE and len(shape) > 1:
            shape[-2] = (shape[-2] + rows - 1) // rows
    return _empty_values(x, dtype), x.new_empty(shape, dtype=scale_dtype)


@traceable(
    f"quantize(Tensor x, ScalarType scale_dtype, bool round_up, {_FORMAT}) -> (Tensor, Tensor)", _empty_quantized
)
def _quantize(
    x: Tensor, scale_dtype: torch.dtype, round_up: bool, dtype: str, kind: int, rows: int, columns: int
) -> tuple[Tensor, Tensor]:
    values, scale = _empty_quantized(x, scale_dtype, round_up, dtype, kind, rows, columns)
    library.quantize(x, values, scale, round_up, dtype, kind, rows, columns)
    return values, scale


@traceable(
    f"quantize_with_scale(Tensor x, Tensor scale, Tensor? zero_point, {_FORMAT}) -> Tensor",
    lambda x, _scale, _zero_point, dtype, *_unit: _empty_values(x, dtype),
)
def _quantize_with_scale(x: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: str, *unit: int) -> Tensor:
    values = _empty_values(x, dtype)
    library.quantize_with_scale(x, values, scale, zero_point, dtype, *unit)
    return values


def _empty_floats(values: Tensor, out_dtype: torch.dtype, dtype: str) -> Tensor:
    shape = (*values.shape[:-1], values.shape[-1] * 2) if dtype in _FOUR_BIT_TYPES and values.ndim else values.shape
    return values.new_empty(shape, dtype=out_dtype)


@traceable(
    f"dequantize(Tensor values, Tensor scale, Tensor? zero_point, ScalarType out_dtype, {_FORMAT}) -> Tensor",
    lambda values, _scale, _zero_point, out_dtype, dtype, *_unit: _empty_floats(values, out_dtype, dtype),
)
def _dequantize(
    values: Tensor, scale: Tensor, zero_point: Tensor | None, out_dtype: torch.dtype, dtype: str, *unit: int
) -> Tensor:
    out = _empty_floats(values, out_dtype, dtype)
    library.dequantize(values, out, scale, zero_point, dtype, *unit)
    return out


def quantize(
    x: Tensor,
    dtype: str,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    *,
    granularity: Granularity = None,
    scale_dtype: torch.dtype | str | None = None,
    round_scale_up: bool = False,
) -> Quantized:
    """Turns floats into codes and scales, so that x ≈ code · scale.

    Args:
        x: float32, bfloat16 or float16 `[..., K]`.
        dtype: "int8", "int4", "fp8", "hifloat8", "mxfp8" or "mxfp4". Four-bit codes come two to a byte.
        scale: A positive scale for each unit. By default, the unit's largest magnitude maps to the largest code.
        zero_point: Added after dividing by a given `scale`, whose shape it has. int8 only.
        granularity: The unit that shares a scale: "row" (the default), "tensor", a group size along the last axis, or
            a `(rows, columns)` tile of the last two. The MX types always use groups of 32.
        scale_dtype: float32 (the default) or float16, for a derived scale. MX scales are E8M0 bytes.
        round_scale_up: Raises each derived scale to a power of two that saturates nothing.

    A unit that holds a NaN or an infinity gets a NaN derived scale and zero codes.
    """
    unit, round_scale_up = _unit(granularity), flag("round_scale_up", round_scale_up)
    if scale is not None:
        if scale_dtype is not None or round_scale_up:
            raise ValueError("quantize: scale_dtype and round_scale_up must keep their defaults when scale is given")
        return Quantized(_quantize_with_scale(x, scale, zero_point, _code_type(dtype), *unit), scale)
    if zero_point is not None:
        raise ValueError("quantize: zero_point needs a given scale")
    if scale_dtype is None:
        scale_dtype = torch.uint8 if dtype in _MX_TYPES else torch.float32
    elif dtype in _MX_TYPES:
        raise ValueError(f"quantize: scale_dtype must be None for {dtype}, whose scales are E8M0, got {scale_dtype}")
    return Quantized(*_quantize(x, float_type("scale_dtype", scale_dtype), round_scale_up, _code_type(dtype), *unit))


def dequantize(
    values: Tensor,
    scale: Tensor,
    dtype: str,
    zero_point: Tensor | None = None,
    *,
    granularity: Granularity = None,
    out_dtype: torch.dtype | str = "float32",
) -> Tensor:
    """Returns (code - zero_point) · scale, evaluated in float32, in the shape of the original tensor.

    `dtype` and `granularity` must be the ones that were given to `quantize`.
    """
    out_dtype = float_type("out_dtype", out_dtype)
    return _dequantize(values, scale, zero_point, out_dtype, _code_type(dtype), *_unit(granularity))


def _code_type(dtype: str) -> str:
    """The library checks the name. A torch dtype in its place gets the same message."""
    return dtype if isinstance(dtype, str) else str(dtype)
