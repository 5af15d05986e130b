"""FRACTAL_NZ, the tiled matrix layout of Ascend NPUs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrows._native import check_tensors, integers, library
from narrows._ops.dispatch import traceable

_TILE_ROWS = 16
_TILE_BYTES = 32


def _empty_tiled(x: Tensor) -> Tensor:
    *leading, rows, columns = x.shape if x.ndim >= 2 else (0, 0)
    width = _TILE_BYTES // x.element_size()
    return x.new_empty(
        *leading, (columns + width - 1) // width, (rows + _TILE_ROWS - 1) // _TILE_ROWS, _TILE_ROWS, width
    )


@traceable("to_nz(Tensor x) -> Tensor", _empty_tiled)
def _to_nz(x: Tensor) -> Tensor:
    out = _empty_tiled(x)
    library.to_nz(x, out)
    return out


def _empty_plain(x: Tensor, rows: int, columns: int) -> Tensor:
    return x.new_empty(*x.shape[:-4], rows, columns)


@traceable("from_nz(Tensor x, SymInt rows, SymInt columns) -> Tensor", _empty_plain)
def _from_nz(x: Tensor, rows: int, columns: int) -> Tensor:
    out = _empty_plain(x, rows, columns)
    library.from_nz(x, out)
    return out


def _is_symbolic(shape: Sequence[int]) -> bool:
    """Whether a tracer follows these sizes, which must then not be turned into constants."""
    if torch.compiler.is_dynamo_compiling() or torch.jit.is_tracing():
        return True
    return isinstance(shape, tuple | list) and any(isinstance(size, torch.SymInt) for size in shape)


def to_nz(x: Tensor) -> Tensor:
    """Copies matrices `[..., R, C]` into tiles `[..., ceil(C/c0), ceil(R/16), 16, c0]`, padded with zero bytes.

    Elements are one or two bytes, and `c0` of them fill 32 bytes. No value is converted.
    """
    return _to_nz(x)


def from_nz(x: Tensor, *, shape: Sequence[int]) -> Tensor:
    """The inverse of `to_nz`. `shape` is the `(R, C)` of the matrices."""
    if not isinstance(x, Tensor):
        check_tensors(x=x)
    if not _is_symbolic(shape):
        shape = integers("shape", shape)
    if len(shape) != 2 or shape[0] < 0 or shape[1] < 0 or shape[0] * shape[1] > x.numel() > 0:
        raise ValueError(f"from_nz: shape must be the (R, C) of the matrices in x, {tuple(x.shape)}, got {shape}")
    return _from_nz(x, shape[0], shape[1])
