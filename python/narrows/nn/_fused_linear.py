"""Linear layers that can share one GEMM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_SHARED_OUTPUT = "_narrows_shared_output"


class Rows(NamedTuple):
    start: int
    stop: int


class Projection(nn.Module):
    """A linear layer whose weight is `_matrix`, or once it is fused, the `_rows` of a matrix that others share."""

    bias: Tensor | None
    _matrix: Any
    _rows: Rows | None = None

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """The GEMM with all of `_matrix`."""
        raise NotImplementedError

    @staticmethod
    def _join(layers: Sequence[Any]) -> Any:
        """One matrix with the rows of all the layers. Raises ValueError if there can be none."""
        raise NotImplementedError

    @property
    def in_features(self) -> int:
        return int(self._matrix.shape[1])

    @property
    def out_features(self) -> int:
        return int(self._matrix.shape[0]) if self._rows is None else self._rows.stop - self._rows.start

    def forward(self, x: Tensor) -> Tensor:
        if self._rows is None:
            return self._multiply(x, self.bias)
        start, stop = self._rows
        if (shared := carried_output(x, self)) is not None:
            return shared[..., start:stop]
        bias = None if self.bias is None else nn.functional.pad(self.bias, (start, self._matrix.shape[0] - stop))
        return self._multiply(x, bias)[..., start:stop].contiguous()


def fuse(layers: Sequence[Projection]) -> None:
    """Gives the layers one matrix. Raises ValueError, and changes nothing, if their weights cannot be joined."""
    matrix, start = layers[0]._join(layers), 0
    for layer in layers:
        layer._rows, layer._matrix = Rows(start, start + layer.out_features), matrix
        start = layer._rows.stop


def are_fused(layers: Sequence[Any]) -> bool:
    """Whether the layers have all of one matrix between them, in this order, and a bias each or none."""
    start = 0
    for layer in layers:
        if not isinstance(layer, Projection) or layer._rows is None or layer._rows.start != start:
            return False
        if layer._matrix is not layers[0]._matrix or (layer.bias is None) != (layers[0].bias is None):
            return False
        start = layer._rows.stop
    return True


def fused_bias(layers: Sequence[Any]) -> Tensor | None:
    return None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])


def fused_output(x: Tensor, layers: Sequence[Any]) -> Tensor:
    """The outputs of fused layers, side by side."""
    first: Projection = layers[0]
    return first._multiply(x, fused_bias(layers))


def attach_output(x: Tensor, layers: Sequence[Any], output: Tensor) -> Tensor:
    """A new view of `x` that carries the output of fused layers, for each to take its part when it is called on it.

    The layers keep no state, so threads cannot mix their outputs up, and any other tensor gets its own.
    """
    view = x.view_as(x)
    setattr(view, _SHARED_OUTPUT, (layers[0]._matrix, output))
    return view


def carried_output(x: Tensor, layer: Projection) -> Tensor | None:
    """The output of the layers that `layer` is fused with, if `x` carries it."""
    carried: tuple[Any, Tensor] | None = getattr(x, _SHARED_OUTPUT, None)
    return carried[1] if carried is not None and carried[0] is layer._matrix else None


def detach_output(view: Tensor) -> None:
    """A hook may have kept the view, and may yet write to it."""
    setattr(view, _SHARED_OUTPUT, None)
