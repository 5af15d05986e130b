"""The values that a weight's elements can take once its scales and zero points are chosen."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrows._ops.schemes import E2M1_MAGNITUDES


class Grid(ABC):
    """Of the weight whose `unpack` gave `parts`. Its tensors are transposed, so that columns are contiguous."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        # What a code of 1 stands for, `[groups, N]`.
        self.steps: Tensor = parts["scale"][None]
        if "group_scale" in parts:
            self.steps = (self.steps * parts["group_scale"].T).contiguous()

    @abstractmethod
    def round_(self, column: Tensor, group: int) -> Tensor:
        """Rounds a column of that group, in steps, to the nearest values that codes have."""

    @abstractmethod
    def encode(self, rounded: Tensor) -> Tensor:
        """The int8 codes of `[K, N]` results of `round_`."""


class _Integers(Grid):
    def __init__(self, lowest: int, highest: int, parts: Mapping[str, Any]) -> None:
        super().__init__(parts)
        self._zero_points = parts["zero_point"].T.float().contiguous() if "zero_point" in parts else None
        self._lowest, self._highest = lowest, highest

    def round_(self, column: Tensor, group: int) -> Tensor:
        if self._zero_points is None:
            return column.round_().clamp_(self._lowest, self._highest)
        zero_points: Tensor = self._zero_points[group]
        return column.round_().add_(zero_points).clamp_(-self._highest - 1, self._highest).sub_(zero_points)

    def encode(self, rounded: Tensor) -> Tensor:
        if self._zero_points is not None:
            rounded = (rounded.unflatten(0, (len(self.steps), -1)) + self._zero_points[:, None]).flatten(0, 1)
        return rounded.to(torch.int8)


class _Fp4(Grid):
    def __init__(self, parts: Mapping[str, Any]) -> None:
        super().__init__(parts)
        self._values = self.steps.new_tensor([-value for value in E2M1_MAGNITUDES[:0:-1]] + list(E2M1_MAGNITUDES))
        self._midpoints = (self._values[1:] + self._values[:-1]) / 2

    def round_(self, column: Tensor, group: int) -> Tensor:
        return torch.index_select(self._values, 0, torch.bucketize(column, self._midpoints), out=column)

    def encode(self, rounded: Tensor) -> Tensor:
        places = torch.bucketize(rounded.contiguous(), self._midpoints, out_int32=True).to(torch.int8) - 7
        return torch.where(places < 0, 8 - places, places)


# By a scheme's weight type.
GRIDS: dict[str, Callable[[Mapping[str, Any]], Grid]] = {
    "int4": partial(_Integers, -8, 7),
    "int8": partial(_Integers, -127, 127),
    "mxfp4": _Fp4,
}
