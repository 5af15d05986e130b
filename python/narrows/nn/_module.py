"""Makes quantized weights follow their module through `.to()`, `state_dict()` and `load_state_dict()`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from narrows._native import check_optional_tensors
from narrows._ops.host_weight import HostWeight
from narrows._ops.schemes import SCHEMES
from narrows._ops.weight import QuantizedWeight, pack_weight

# What `unpack()` holds for some weights, besides the scheme's usual parts.
_OPTIONAL_PARTS = ("columns", "zero_point", "group_index")


class QuantizedModule(nn.Module):
    # Each attribute that holds a QuantizedWeight, and the prefix of its tensors in the state.
    _WEIGHTS: ClassVar[dict[str, str]]

    def _stored(self, name: str) -> QuantizedWeight:
        """The weight whose memory holds the one of this name."""
        weight: QuantizedWeight = getattr(self, name)
        return weight

    def _register_bias(self, owner: str, name: str, bias: Tensor | None, weight: QuantizedWeight) -> None:
        check_optional_tensors(**{name: bias})
        shape = weight.shape[:-1]
        if bias is not None and (bias.shape != shape or bias.device != weight.device or not bias.is_floating_point()):
            raise ValueError(
                f"{owner}: {name} must be a float {shape} on {weight.device}, "
                f"got {bias.dtype} {tuple(bias.shape)} on {bias.device}"
            )
        self.register_parameter(name, None if bias is None else nn.Parameter(bias.detach(), False))

    def _scheme_of(self, name: str) -> str:
        return self._stored(name).scheme

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantizedModule:
        # Behind .to(), .cuda() and .half(). `fn` never sees the packed bytes: it only shows where they should go.
        for name in self._WEIGHTS:
            source = self._stored(name).device
            target = fn(torch.empty(0, dtype=torch.uint8, device=source)).device
            if target != source:
                setattr(self, name, getattr(self, name).to(target))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, start in self._WEIGHTS.items():
            destination.update({prefix + start + key: part for key, part in _tensors(getattr(self, name)).items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # torch hands each module a copy of the dict, and leaves what remains in it to the base class.
        for name, start in self._WEIGHTS.items():
            try:
                setattr(self, name, _loaded(getattr(self, name), state_dict, prefix + start, missing_keys))
            except ValueError as error:
                error_msgs.append(f"cannot load the quantized weight {prefix}{start}values: {error}")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _tensors(weight: QuantizedWeight) -> dict[str, Tensor]:
    return {name: part for name, part in weight.unpack().items() if isinstance(part, Tensor)}


def _loaded(old: QuantizedWeight, state: dict[str, Any], prefix: str, missing: list[str]) -> QuantizedWeight:
    """Takes a weight's tensors out of `state`. The old weight is unpacked only to fill in for absent ones."""
    usual = SCHEMES[old.scheme].parts
    parts = {name: state.pop(prefix + name) for name in (*usual, *_OPTIONAL_PARTS) if prefix + name in state}
    if not parts.keys() >= set(usual):
        kept = {name: part for name, part in _tensors(old).items() if name not in parts}
        missing.extend(prefix + name for name in kept)
        if not parts:
            return old
        parts |= kept
    weight = pack_weight(scheme=old.scheme, **{name: part.to(old.device) for name, part in parts.items()})
    if weight.shape != old.shape:
        raise ValueError(f"values must have shape {old.shape}, got {weight.shape}")
    return weight


def weight_places(model: nn.Module) -> list[tuple[QuantizedModule, str]]:
    holders = (module for module in model.modules() if isinstance(module, QuantizedModule))
    return [(module, name) for module in holders for name in module._WEIGHTS]


def quantized_weights(model: nn.Module) -> set[QuantizedWeight]:
    return {module._stored(name) for module, name in weight_places(model)}


def schemes_in(model: nn.Module) -> list[str]:
    return sorted({module._scheme_of(name) for module, name in weight_places(model)})


def weight_bytes(model: nn.Module) -> int:
    """The memory of a model's parameters and quantized weights, counting shared ones once."""
    return sum(weight.nbytes for weight in quantized_weights(model)) + sum(p.nbytes for p in model.parameters())


def host_bytes(model: nn.Module) -> int:
    """The part of `weight_bytes` that a model on a GPU has in host memory."""
    return sum(weight.nbytes for weight in quantized_weights(model) if isinstance(weight, HostWeight))
