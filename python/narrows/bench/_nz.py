"""Cases of `to_nz` and `from_nz`."""

from functools import partial

import torch
from torch import Tensor

from narrows._ops.nz import from_nz, to_nz
from narrows.bench._memory_bound import MemoryBoundCases, Work

# A tile of two-byte elements is square.
_TILE = 16


def _tile(x: Tensor) -> Tensor:
    rows, columns = x.shape
    if rows % _TILE:
        x = torch.nn.functional.pad(x, (0, 0, 0, -rows % _TILE))
    return x.view(-1, _TILE, columns // _TILE, _TILE).permute(2, 0, 1, 3).contiguous()


def _to_nz(x: Tensor) -> Work:
    return Work(to_nz, _tile, [x], x.nbytes)


def _from_nz(x: Tensor) -> Work:
    rows = len(x)
    return Work(
        partial(from_nz, shape=tuple(x.shape)),
        lambda tiles: tiles.flatten(1, 2)[:, :rows].transpose(0, 1).reshape(rows, -1),
        [_tile(x)],
        x.nbytes,
    )


CASES = MemoryBoundCases({"to_nz/bfloat16": _to_nz, "from_nz/bfloat16": _from_nz})
