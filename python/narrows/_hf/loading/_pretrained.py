"""Fills a model from a checkpoint: the float tensors through transformers' loader, and then the quantized layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from narrows._hf._convert import sharing_weights
from narrows._hf._fusion import fuse_projections
from narrows._hf._quantizer import Receiver, ReceiverConfig
from narrows._hf._replace import add_bias, replace_module
from narrows._hf._select import quantizable_layers, swiglu_limit
from narrows._hf.loading._load_plan import LoadPlan
from narrows._hf.loading._meta_model import OWN_KERNELS, MetaModel
from narrows._hf.loading._quantize_on_load import quantize_lazily
from narrows._hf.models import adapt_model
from narrows._ops.quant_config import QuantConfig
from narrows.checkpoint._entries import LazyTensor, LazyWeight, layer_of, some
from narrows.checkpoint._files import GENERATION_CONFIG
from narrows.checkpoint._progress import progress
from narrows.checkpoint._read import Checkpoint, raise_first
from narrows.nn._experts import PROJECTIONS, join_experts
from narrows.nn._linear import Linear


def load_pretrained(
    checkpoint: Checkpoint, recipe: QuantConfig | None, dtype: torch.dtype | None, device: torch.device
) -> PreTrainedModel:
    if recipe is not None:
        checkpoint.require_float()
    placement = LoadPlan(MetaModel.of(checkpoint, dtype), checkpoint.contents())
    raise_first(placement.problems)
    if recipe is not None:
        placement = quantize_lazily(placement, recipe)
    model = _Loader(placement, device).load(_read_generation_config(checkpoint))
    model.name_or_path = model.config.name_or_path = checkpoint.files.name
    if checkpoint.format == "msmodelslim":
        model._checkpoint_format = checkpoint.format
    adapt_model(model)
    return cast(PreTrainedModel, model)


def _read_generation_config(checkpoint: Checkpoint) -> GenerationConfig:
    if checkpoint.files.find(GENERATION_CONFIG):
        return GenerationConfig.from_dict(checkpoint.files.read_json(GENERATION_CONFIG))
    return GenerationConfig.from_model_config(dict(checkpoint.config))


@dataclass
class _Slice:
    """Stands for a safetensors slice, which transformers reads as `slice[...]`."""

    read: Callable[[], Tensor]

    def __getitem__(self, _index: object) -> Tensor:
        return self.read()


class _Loader:
    def __init__(self, placement: LoadPlan, device: torch.device) -> None:
        self._placement = placement
        self._architecture = architecture = placement.architecture
        self._device = device
        self._linear = [name for name in quantizable_layers(architecture.model) if self._is_quantized(name)]
        self._experts = [name for name in architecture.experts if self._builds(name)]

    def load(self, generation_config: GenerationConfig) -> Any:
        model = self._load_floats(generation_config)
        tied = {name: group for group in sharing_weights(model, quantizable_layers(model)) for name in group}
        for name in progress([*self._linear, *self._experts], "Loading quantized layers"):
            if name in self._architecture.experts:
                replace_module(model, name, self._build_experts(name, model.get_submodule(name)))
            else:
                self._replace_linear(model, name, [n for n in tied[name] if f"{n}.weight" not in self._placement.slots])
        for slot in self._placement.slots.keys() & self._architecture.added_biases:
            if f"{layer_of(slot)}.weight" in self._architecture.tensors and layer_of(slot) not in self._linear:
                add_bias(model.get_submodule(layer_of(slot)), self._read_float(slot))
        fuse_projections(model)
        # Buffers such as rotary frequencies were computed on the CPU.
        return model.to(self._device)

    def _load_floats(self, generation_config: GenerationConfig) -> Any:
        """transformers knows each architecture's ties, buffers and types, and how it converts its tensors."""
        architecture = self._architecture
        reserved = {f"{name}.weight" for name in self._linear}
        reserved |= {f"{name}.{parameter}" for name in self._experts for parameter in PROJECTIONS}
        slots = (self._placement.slots.keys() & architecture.tensors.keys()) - reserved
        for name in architecture.experts.keys() - self._experts:
            slots |= {f"{layer}.weight" for layer, *_ in architecture.experts[name]} & self._placement.slots.keys()
        # transformers ties a missing tensor to a present one, so only the source of a tie may count as present.
        sources = {architecture.ties.get(slot, slot) for slot in reserved}
        receiver = Receiver(
            self._device, {s for s in sources if s in reserved or layer_of(s) in architecture.linear_layers}
        )
        try:
            model, report = type(architecture.model).from_pretrained(
                None,
                config=architecture.model.config,
                state_dict={name: part for slot in slots for name, part in self._slices(slot).items()},
                generation_config=generation_config,
                quantization_config=ReceiverConfig(receiver),
                dtype=architecture.dtype,
                output_loading_info=True,
                **OWN_KERNELS,
            )
        finally:
            receiver.raise_failure()
        if unplaced := report["missing_keys"] | report["unexpected_keys"]:
            raise ValueError(f"transformers could not load {some(unplaced)}")
        return model

    def _slices(self, slot: str) -> dict[str, _Slice]:
        """A quantized weight that the model reads as a plain matrix, such as MLA's kv_b_proj, is dequantized."""

        def read(name: str) -> Tensor:
            entry = self._placement.entries[name]
            return entry.read(self._device).dequantize() if isinstance(entry, LazyWeight) else entry.read()

        return {name: _Slice(partial(read, name)) for name in self._placement.sources[slot]}

    def _replace_linear(self, model: nn.Module, name: str, tied: list[str]) -> None:
        layer = self._build_quantized(name)
        if layer.bias is None:  # A tie may have filled it.
            layer.bias = model.get_submodule(name)._parameters.get("bias")
        replace_module(model, name, layer)
        for other in tied:
            replace_module(model, other, Linear(layer.weight, model.get_submodule(other)._parameters.get("bias")))

    def _build_experts(self, name: str, original: nn.Module) -> nn.Module:
        layers = {}
        for layer, *_ in self._architecture.experts[name]:
            build = self._build_quantized if self._is_quantized(layer) else self._build_float
            layers[layer.removeprefix(f"{name}.")] = build(layer)
        return join_experts(layers, swiglu_limit(original))

    def _build_quantized(self, layer: str) -> Linear:
        weight = cast(LazyWeight, self._placement.slots[f"{layer}.weight"]).read(self._device)
        if f"{layer}.bias" not in self._placement.slots:
            return Linear(weight)
        # A static layer's bias stands for an int32 term of its sum, which 16 bits cannot hold.
        dtype = torch.float32 if weight.scheme == "w8a8_static" else self._architecture.dtype
        return Linear(weight, self._read_float(f"{layer}.bias").to(dtype))

    def _build_float(self, layer: str) -> nn.Linear:
        weight = self._read_float(f"{layer}.weight").to(self._architecture.dtype)
        module = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        module.weight = nn.Parameter(weight)
        if f"{layer}.bias" in self._placement.slots:
            add_bias(module, self._read_float(f"{layer}.bias"))
        return module

    def _builds(self, experts: str) -> bool:
        """Whether a block of experts has more to it than the float weights that transformers' module holds."""
        layers = self._architecture.experts[experts]
        return any(self._is_quantized(layer) or f"{layer}.bias" in self._placement.slots for layer, *_ in layers)

    def _is_quantized(self, layer: str) -> bool:
        return isinstance(self._placement.slots.get(f"{layer}.weight"), LazyWeight)

    def _read_float(self, slot: str) -> Tensor:
        return cast(LazyTensor, self._placement.slots[slot]).read().to(self._device)
