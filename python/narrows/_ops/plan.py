"""What the plans of the indexer and of sparse attention share."""

import functools
from collections.abc import Sequence

import torch
import tvm_ffi
from torch import Tensor

from narrows._native import library


class Plan:
    """Device memory, and the numbers that describe the call that it was made for."""

    def __init__(self, _storage: Tensor, _made_for: tuple[int, ...]) -> None:
        self._storage = _storage
        self._made_for = _made_for

    @functools.cached_property
    def _native_made_for(self) -> Sequence[int]:
        """As in QuantizedWeight, torch.compile gets the plain tuple, and eager calls what the library reads at once."""
        is_symbolic = any(type(size) is not int for size in self._made_for)
        return self._made_for if is_symbolic else tvm_ffi.Shape(self._made_for)

    def __getstate__(self) -> tuple[str, Tensor, tuple[int, ...]]:
        return str(library.version()), self._storage, self._made_for

    def __setstate__(self, state: tuple[str, Tensor, tuple[int, ...]]) -> None:
        version, self._storage, self._made_for = state
        if version != library.version():
            raise ValueError(f"this {type(self).__name__} is in the layout of narrows {version}: make it again")


def plan_arguments(name: str, plan: object, kind: type[Plan]) -> tuple[Tensor | None, Sequence[int] | None]:
    """How a traceable operator takes an optional plan."""
    if plan is None:
        return None, None
    if not isinstance(plan, kind):
        article = "an" if kind.__name__[0] in "AEIOU" else "a"
        raise ValueError(f"{name}: plan must be {article} {kind.__name__}, got {type(plan).__name__}")
    return plan._storage, plan._made_for if torch.compiler.is_dynamo_compiling() else plan._native_made_for
