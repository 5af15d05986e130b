"""Where a layer's weight comes from: a quantized checkpoint or a float tensor, and the user's options."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from narrows._ops.quant_config import QuantConfig
from narrows._ops.requantize import requantize
from narrows._ops.schemes import SCHEMES
from narrows._ops.weight import QuantizedWeight
from narrows.checkpoint._entries import LazyTensor, LazyWeight

METHOD = "narrows"
_HOST = torch.device("cpu")
_DEFAULTS: dict[str, Any] = {
    "scheme": "w8a8_dynamic",
    "group_size": 128,
    "zero_points": False,
    "skip": [],
    "lm_head": None,
    "sparse_attention": True,
}


class Options:
    """The section "narrows" of vLLM's --additional-config. `recipe` and `skip` are for the layers in the blocks."""

    @staticmethod
    def of(vllm_config: Any, **defaults: Any) -> Options:
        extras = vllm_config.additional_config
        return Options(extras.get(METHOD, {}) if isinstance(extras, dict) else {}, **defaults)

    def __init__(self, given: object, **defaults: Any) -> None:
        if not isinstance(given, dict) or given.keys() - _DEFAULTS.keys():
            raise ValueError(f"{METHOD} in --additional-config takes only {', '.join(_DEFAULTS)}, got {given!r}")
        options = _DEFAULTS | defaults | given
        self.are_for_blocks = bool(given.keys() - {"lm_head", "sparse_attention"})
        self.names_a_scheme = "scheme" in given
        for name in ("zero_points", "sparse_attention"):
            if not isinstance(options[name], bool):
                raise ValueError(f"{name} in --additional-config must be true or false, got {options[name]!r}")
        self.sparse_attention: bool = options["sparse_attention"]
        if not isinstance(head := options["lm_head"], str | None):
            raise ValueError(f"lm_head in --additional-config must name a scheme, got {head!r}")
        self.head = None if head is None else QuantConfig(head, options["group_size"])
        self.recipe = QuantConfig(options["scheme"], options["group_size"], zero_points=options["zero_points"])
        self.skip = [options["skip"]] if isinstance(options["skip"], str) else options["skip"]
        if not isinstance(self.skip, list) or not all(isinstance(pattern, str) for pattern in self.skip):
            raise ValueError(f"skip in --additional-config must be a list of glob patterns, got {self.skip!r}")

    def skips(self, names: Iterable[str]) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in self.skip)


class StoredWeight(Tensor):
    """A quantized layer of a checkpoint, posing as its float weight while a vLLM model routes it to its place.

    It holds no data. Our layers read the codes behind it, and to all other code it gives the real values.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    layer: str
    entry: LazyWeight
    bias: LazyTensor | None
    # Collects the layers that were used as floats.
    dequantized: set[str]

    def __new__(
        cls, layer: str, entry: LazyWeight, bias: LazyTensor | None, dtype: torch.dtype, dequantized: set[str]
    ) -> StoredWeight:
        self: StoredWeight = Tensor._make_wrapper_subclass(cls, entry.shape, dtype=dtype, device=_HOST)
        self.layer, self.entry, self.bias, self.dequantized = layer, entry, bias, dequantized
        return self

    def detach(self) -> StoredWeight:
        return StoredWeight(self.layer, self.entry, self.bias, self.dtype, self.dequantized)

    def unsqueeze(self, dim: int) -> Any:
        """vLLM makes each expert's weight a stack of one, only to unbind it."""
        return _StackOfOne(self) if dim == 0 else super().unsqueeze(dim)

    def values_as_floats(self) -> Tensor:
        self.dequantized.add(self.layer)
        return self.entry.read(self.device).dequantize().to(self.dtype).view(self.shape)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(StoredWeight, StoredWeight.values_as_floats, (args, kwargs or {}))
        return function(*args, **kwargs)


class _StackOfOne(StoredWeight):
    only: StoredWeight

    def __new__(cls, only: StoredWeight) -> _StackOfOne:
        self: _StackOfOne = Tensor._make_wrapper_subclass(cls, (1, *only.shape), dtype=only.dtype, device=_HOST)
        self.only, self.layer, self.entry, self.dequantized = only, only.layer, only.entry, only.dequantized
        return self

    def unbind(self, dim: Any = 0) -> tuple[Tensor, ...]:
        return (self.only,) if dim == 0 else super().unbind(dim)


def receive(
    name: str, loaded: Tensor, recipe: QuantConfig | None, device: torch.device
) -> tuple[QuantizedWeight | Tensor, Tensor | None]:
    """The whole weight that vLLM hands to the layer `name`, and its bias if it needs one.

    It is quantized before it is cut, so that its codes do not depend on the number of ranks.
    """
    if isinstance(loaded, StoredWeight):
        bias = None if loaded.bias is None else loaded.bias.read().to(device)
        # A static layer's bias is often zero, and a reload may bring one that is not.
        is_needed = bias is not None and (SCHEMES[loaded.entry.scheme].is_static or bias.any())
        weight = loaded.entry.read(device)
        return weight if recipe is None else requantize(weight, recipe, name), bias if is_needed else None
    return (loaded if recipe is None else recipe.quantize(name, loaded.to(device))), None
