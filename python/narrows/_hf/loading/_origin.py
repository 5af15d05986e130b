"""What a loaded model remembers of its checkpoint, so that saving it loses nothing."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from narrows._hf.loading._load_plan import LoadPlan
from narrows._ops.weight import QuantizedWeight
from narrows.checkpoint._entries import LazyWeight, Unapplied
from narrows.checkpoint._files import HubOptions

_ATTRIBUTE = "_narrows_origin"


@dataclass(frozen=True)
class Origin:
    format: str | None = None
    # What config.json held.
    config: Mapping[str, Any] = field(default_factory=dict)
    # The checkpoint's name for each key, and the keys of experts that it held transposed.
    names: Mapping[str, str] = field(default_factory=dict)
    transposed: Collection[str] = ()
    # What the model does not run, by name. It waits in host memory, since the files may be gone or replaced by then.
    unused: Mapping[str, Tensor | QuantizedWeight] = field(default_factory=dict)
    # Why other such layers could not be read.
    faults: Collection[str] = ()
    unapplied: Unapplied = field(default_factory=Unapplied)
    # How to find the checkpoint's other files again.
    hub: HubOptions | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Origin:
        return self


def record_origin(
    model: nn.Module, plan: LoadPlan, format_name: str, config: Mapping[str, Any], hub: HubOptions | None = None
) -> None:
    unused: dict[str, Tensor | QuantizedWeight] = {}
    faults = list(plan.unused_faults)
    for name, entry in plan.unused.items():
        try:
            unused[name] = entry.read(torch.device("cpu")) if isinstance(entry, LazyWeight) else entry.read()
        except ValueError as error:
            faults.append(str(error))
    names, unapplied = plan.direct_names(), plan.contents.unapplied.in_memory()
    vars(model)[_ATTRIBUTE] = Origin(format_name, config, names, plan.transposed, unused, faults, unapplied, hub)


def origin_of(model: nn.Module) -> Origin:
    """Empty for a model that narrows did not load."""
    origin: Origin = vars(model).get(_ATTRIBUTE, Origin())
    return origin
