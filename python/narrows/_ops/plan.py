"""What the plans of the indexer and of sparse attention share."""

import functools
from collections.abc import Sequence

import torch
import tvm_ffi
from torch import Tensor


class Plan:
    """Device memory, and the numbers that describe the call that it was made for."""

    def __init__(self, _storage: Tensor, _made_for: tuple[int, ...]) -> None:
        self._storage = _storage
        self._made_for = _made_for

    @functools.cached_property
    def _native_made_for(self) -> Sequence[int]:
        """As in QuantizedWeight, torch.compile gets the plain tuple, and eager calls what the library reads at once."""
        return tvm_ffi.Shape(self._made_for)


def plan_arguments(name: str, plan: object, kind: type[Plan]) -> tuple[Tensor | None, Sequence[int] | None]:
    """How a traceable operator takes an optional plan."""
    if plan is None:
        return None, None
    if not isinstance(plan, kind):
        article = "an" if kind.__name__[0] in "AEIOU" else "a"
        raise ValueError(f"{name}: plan must be {article} {kind.__name__}, got {type(plan).__name__}")
    return plan._storage, plan._made_for if torch.compiler.is_compiling() else plan._native_made_for
