"""What a checkpoint holds, in a form that hides its format and reads nothing until asked."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from narrows._ops.quant_config import QuantConfig
from narrows._ops.weight import QuantizedWeight

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_LISTED_NAMES = 4
_Value = TypeVar("_Value")


@dataclass(frozen=True, eq=False)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    # Reading it would download a file.
    remote: bool = False
    # Reads a range of the first axis alone, if the source can.
    read_rows: Callable[[int, int], Tensor] | None = None
    # Gives a view of the file, which must not be written to, if the source is one.
    memory_map: Callable[[], Tensor] | None = None

    @staticmethod
    def of(tensor: Tensor) -> LazyTensor:
        return LazyTensor(tuple(tensor.shape), tensor.dtype, tensor.detach)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, start: int, stop: int) -> Tensor:
        """`read()[start:stop]`, for which a tensor in a file reads no more."""
        return self.read()[start:stop].clone() if self.read_rows is None else self.read_rows(start, stop)

    def viewed_as(self, dtype: torch.dtype) -> LazyTensor:
        """The same bits, in a type of the same size."""
        return LazyTensor(self.shape, dtype, lambda: self.read().view(dtype), self.remote)


@dataclass(frozen=True, eq=False)
class LazyWeight:
    """A quantized `[N, K]` weight. `nbytes` is known only for one that is in a file."""

    shape: tuple[int, ...]
    scheme: str
    read: Callable[[torch.device], QuantizedWeight]
    group_size: int | None = None
    nbytes: int = 0
    has_zero_points: bool = False
    has_group_index: bool = False

    @classmethod
    def quantized_by(
        cls, config: QuantConfig, shape: tuple[int, ...], read: Callable[[torch.device], QuantizedWeight]
    ) -> LazyWeight:
        """One that `read` will quantize as `config` says."""
        columns = shape[1]
        return cls(
            shape, config.scheme, read, config.group_size_for(columns), has_zero_points=config.has_zero_points(columns)
        )


# By tensor name, as `load_weights` returns them: a quantized layer L is "L.weight" and perhaps "L.bias".
Entries = dict[str, LazyTensor | LazyWeight]


@dataclass
class Unapplied:
    """Calibration that narrows does not run with, such as the KV cache's scales, but that a save must keep."""

    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    # The format that they come from, and what its JSON says about them.
    format: str = ""
    settings: dict[str, Any] = field(default_factory=dict)

    def in_memory(self) -> Unapplied:
        """A copy that needs no file, and can be pickled."""
        return replace(self, tensors={name: LazyTensor.of(tensor.read()) for name, tensor in self.tensors.items()})


@dataclass
class Contents:
    entries: Entries = field(default_factory=dict)
    # Why a layer cannot be loaded, by the layer's name.
    faults: dict[str, str] = field(default_factory=dict)
    unapplied: Unapplied = field(default_factory=Unapplied)


class Latest(Generic[_Value]):
    """Keeps the one large value that was last asked for, while entries that are pieces of it are read in turn."""

    def __init__(self) -> None:
        self._kept: dict[object, _Value] = {}

    def get(self, key: object, read: Callable[[], _Value]) -> _Value:
        if key not in self._kept:
            self._kept.clear()
            self._kept[key] = read()
        return self._kept[key]


def schemes_of(entries: Entries) -> list[str]:
    return sorted({entry.scheme for entry in entries.values() if isinstance(entry, LazyWeight)})


def layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def natural_key(name: str) -> list[tuple[int, str]]:
    """Sorts the numbers in names by their values, however many digits they have."""
    return [(len(run) if place % 2 else 0, run) for place, run in enumerate(re.split("([0-9]+)", name))]


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def some(names: Iterable[str]) -> str:
    """The first few names, for a message."""
    ordered = sorted(names)
    more = f" and {len(ordered) - _LISTED_NAMES} more" if len(ordered) > _LISTED_NAMES else ""
    return ", ".join(ordered[:_LISTED_NAMES]) + more
