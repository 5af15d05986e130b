"""Hands the entries of a load plan to transformers' `from_pretrained`, which knows each model's ties and buffers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.quantizers import register_quantizer

from narrows._hf._compat import DEFAULT_KERNELS, QuantizationConfigMixin, reset_conversions
from narrows._hf._convert import add_bias, float_layer
from narrows._hf._quantizer import LayerQuantizer, element_size
from narrows._hf._select import quantizable_layers, without_float_ties
from narrows._hf.loading._load_plan import LoadPlan
from narrows._hf.loading._placement import Placement, Sizes, packed_bytes
from narrows._ops.schemes import SCHEMES
from narrows.checkpoint._entries import LazyTensor, LazyWeight, layer_of, some
from narrows.checkpoint._heap import release_freed_memory
from narrows.nn._linear import Linear

_METHOD = "narrows_load_plan"


def load_from_plan(
    plan: LoadPlan, name: str, device: torch.device | None, max_gpu_memory: int | None, **options: Any
) -> Any:
    """`options` go to `from_pretrained`. They have a `device_map` if `device` is None. `name` is for messages."""
    meta = plan.meta
    sizes, placement = _quantized_keys(plan), None
    if device is not None:
        placement = Placement(name, _model_sizes(plan, sizes.keys()), device, max_gpu_memory)
        # With one device, transformers uses these only to allocate ahead, which must not take more than is needed.
        sizes = {
            key: 0 if placement.offloaded else _key_bytes(plan, key) / math.prod(meta.shapes[key]) for key in sizes
        }
    keys = (plan.placed.keys() & meta.tensors.keys()) | meta.stacks.keys()
    # For a quantized key, an empty tensor passes through the loader, and so shows its device.
    state = {key: torch.empty(0, device="cpu") if key in sizes else _Slice(plan.as_float(key).read) for key in keys}
    # Biases that are stored one by one go to the modules that narrows builds.
    for key in {stack.bias_key for stack in meta.stacks.values() if stack.has_bias} - keys:
        state[key] = torch.zeros((), dtype=meta.dtype, device="cpu").expand(meta.shapes[key])
    model, report = type(meta.model).from_pretrained(
        None,
        config=meta.model.config,
        state_dict=state,
        quantization_config=_PlanConfig(plan, sizes, device, placement, options.get("attn_implementation") is None),
        dtype=meta.dtype,
        output_loading_info=True,
        use_kernels=False,
        **DEFAULT_KERNELS | options,
    )
    if unplaced := report["missing_keys"] | report["unexpected_keys"]:
        raise ValueError(f"transformers could not load {some(unplaced)}")
    return model


def _quantized_keys(plan: LoadPlan) -> dict[str, float]:
    """The keys whose modules narrows builds, with the bytes that each of their elements takes."""
    meta = plan.meta

    def size(layer: str) -> float:
        entry = plan.placed.get(f"{layer}.weight")
        return element_size(entry.scheme) if isinstance(entry, LazyWeight) else meta.dtype.itemsize

    def is_quantized(layer: str) -> bool:
        return isinstance(plan.placed.get(f"{layer}.weight"), LazyWeight)

    linear = without_float_ties(meta.model, quantizable_layers(meta.model), plan.placed)
    sizes = {f"{layer}.weight": size(layer) for layer in linear if is_quantized(layer)}
    # transformers' module of experts has no place for one layer's bias.
    built = {
        stack.experts
        for stack in meta.stacks.values()
        if any(is_quantized(layer) or f"{layer}.bias" in plan.placed for layer in stack.layers)
    }
    return sizes | {key: max(map(size, stack.layers)) for key, stack in meta.stacks.items() if stack.experts in built}


def _model_sizes(plan: LoadPlan, quantized: Collection[str]) -> Sizes:
    meta, fixed, experts = plan.meta, 0, Counter[str]()
    # Tensors that are tied count once, under a name that the checkpoint has.
    tied = {meta.ties.get(key, key): key for key in plan.placed.keys() & meta.tensors.keys() - set(quantized)}
    for key in {*tied.values(), *meta.stacks, *quantized}:
        if key not in quantized:
            fixed += meta.tensors[key].nbytes
        elif key in meta.stacks:
            experts[layer_of(key)] += _key_bytes(plan, key, with_floats=False)
            fixed += _key_bytes(plan, key) - _key_bytes(plan, key, with_floats=False)
        else:
            fixed += _key_bytes(plan, key)
    return Sizes(fixed, list(experts.values()), sum(entry.nbytes for entry in plan.unused.values()))


def _key_bytes(plan: LoadPlan, key: str, *, with_floats: bool = True) -> int:
    """Of a key whose module narrows builds."""
    stack, float_size = plan.meta.stacks.get(key), plan.meta.dtype.itemsize if with_floats else 0
    entries = [plan.placed[key]] if stack is None else [plan.expert_weight(stack, layer) for layer in stack.layers]
    return sum(packed_bytes(x) if isinstance(x, LazyWeight) else math.prod(x.shape) * float_size for x in entries)


def _linear_bias(plan: LoadPlan, layer: str) -> LazyTensor | LazyWeight | None:
    """AutoGPTQ stored zeros for the layers that have none."""
    bias, weight = plan.placed.get(f"{layer}.bias"), plan.placed[f"{layer}.weight"]
    is_weight_only = isinstance(weight, LazyWeight) and SCHEMES[weight.scheme].activation_type is None
    if is_weight_only and isinstance(bias, LazyTensor) and f"{layer}.bias" in plan.meta.added_biases:
        return bias if bias.read().any() else None
    return bias


@dataclass
class _Slice:
    """Stands for a safetensors slice, which transformers reads as `slice[...]`."""

    read: Callable[[], Tensor]

    def __getitem__(self, _index: object) -> Tensor:
        return self.read()


class _PlanConfig(QuantizationConfigMixin):
    """Carries the plan to the quantizer, which transformers makes."""

    def __init__(
        self,
        plan: LoadPlan,
        sizes: dict[str, float],
        device: torch.device | None,
        placement: Placement | None,
        adapts: bool,
    ) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.plan, self.sizes, self.device, self.placement, self.adapts = plan, sizes, device, placement, adapts

    def __deepcopy__(self, memo: dict[int, Any]) -> _PlanConfig:
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _PlanQuantizer(LayerQuantizer):
    """Builds layers from the plan's quantized entries, and leaves no trace of itself in the model."""

    quantization_config: _PlanConfig

    def update_device_map(self, device_map: Any) -> Any:
        """A map that comes from here, and names one device, does not need accelerate."""
        device = self.quantization_config.device
        return device_map if device is None else {"": device}

    def update_weight_conversions(self, *_arguments: Any, **_options: Any) -> list[Any]:
        """The plan has applied them."""
        return []

    def _process_model_before_weight_loading(self, model: Any, **_options: Any) -> None:
        self._plan, self._element_sizes = self.quantization_config.plan, self.quantization_config.sizes
        # A head that is stored quantized beside its float embedding has a weight of its own.
        for target, source in list(model.all_tied_weights_keys.items()):
            if target in self._element_sizes and source in self._plan.placed:
                del model.all_tied_weights_keys[target]

    def build_layers(self, key: str, tensor: Tensor) -> dict[str, nn.Module]:
        plan, stack = self._plan, self._plan.meta.stacks.get(key)
        if stack is None:
            entries = {layer_of(key): (plan.placed[key], _linear_bias(plan, layer_of(key)))}
        else:
            entries = {x: (plan.expert_weight(stack, x), plan.expert_bias(stack, x)) for x in stack.layers}
        release_freed_memory()
        return {layer: self._build_layer(*pair, tensor.device) for layer, pair in entries.items()}

    def _build_layer(
        self, weight: LazyTensor | LazyWeight, stored: LazyTensor | LazyWeight | None, device: torch.device
    ) -> nn.Module:
        dtype = self._plan.meta.dtype
        bias = cast(LazyTensor, stored).read().to(device) if stored else None
        if isinstance(weight, LazyWeight):
            # A static layer's bias stands for an int32 term of its sum, which 16 bits cannot hold.
            dtype = torch.float32 if SCHEMES[weight.scheme].is_static else dtype
            return Linear(weight.read(device), None if bias is None else bias.to(dtype))
        return float_layer(weight.read().to(device, dtype), bias)

    def place_experts(self, experts: nn.Module) -> None:
        if (placement := self.quantization_config.placement) is not None:
            placement.place(experts)

    def finish(self, model: Any, plan: LoadPlan) -> None:
        for key in plan.placed.keys() & plan.meta.added_biases:
            weight = f"{layer_of(key)}.weight"
            if weight in plan.meta.tensors and not isinstance(module := model.get_submodule(layer_of(key)), Linear):
                add_bias(module, cast(LazyTensor, plan.placed[key]).read().to(model.get_parameter(weight).device))

    def adapts_model(self, model: Any) -> bool:
        """An adapter may bring its own attention."""
        return self.quantization_config.adapts

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        reset_conversions(model)
        return self._process_model_after_weight_loading(model, **options)
