"""Turns a float checkpoint into a quantized one whose layers are each read and quantized when they are asked for."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from narrows._hf._select import as_rows, select_layers
from narrows._hf.loading._load_plan import LoadPlan
from narrows._ops.quant_config import QuantConfig
from narrows._ops.weight import QuantizedWeight
from narrows.checkpoint._entries import Contents, Entries, Latest, LazyTensor, LazyWeight, layer_of
from narrows.nn._experts import PROJECTIONS


def quantize_lazily(placement: LoadPlan, recipe: QuantConfig, skip: Sequence[str] = ()) -> LoadPlan:
    """The same layers and the same bits as `quantize_model` gives for the model in the architecture's dtype."""
    quantizer = _Quantizer(placement, recipe)
    for name in select_layers(placement.architecture.model, skip):
        if name in placement.architecture.experts:
            quantizer.add_experts(name)
        elif f"{name}.weight" in placement.slots:  # Otherwise it is tied to one that is.
            quantizer.add_linear(name)
    return LoadPlan(placement.architecture, Contents(quantizer.entries))


class _Quantizer:
    def __init__(self, placement: LoadPlan, recipe: QuantConfig) -> None:
        self.entries: Entries = dict(placement.entries)
        self._placement = placement
        self._recipe = recipe
        self._stacked: Latest[Tensor] = Latest()

    def add_linear(self, layer: str) -> None:
        slot = f"{layer}.weight"
        module, stored = self._placement.architecture.linear_layers[layer], self._float(slot)
        shape = self._placement.architecture.quantized_shape(slot)
        self._add(self._detach(slot), LazyTensor(shape, stored.dtype, lambda: as_rows(module, stored.read())))

    def add_experts(self, experts: str) -> None:
        floats = self._separate(experts) if self._placement.has_separate(experts) else self._unstacked(experts)
        for (parameter, expert, part), (name, weight) in floats.items():
            other_half = floats.get((parameter, expert, 1 - part))
            self._add(name, weight, other_half[1] if other_half and self._recipe.scheme == "fp8_per_tensor" else None)

    def _separate(self, experts: str) -> dict[tuple[str, int, int], tuple[str, LazyTensor]]:
        """The name and the weight of each layer, by its place in transformers' parameters."""
        return {
            (parameter, expert, part): (self._detach(f"{layer}.weight"), self._float(f"{layer}.weight"))
            for layer, parameter, expert, part in self._placement.architecture.experts[experts]
        }

    def _unstacked(self, experts: str) -> dict[tuple[str, int, int], tuple[str, LazyTensor]]:
        """As `_separate`, for a checkpoint that holds transformers' parameters as they are."""
        names = [self._detach(f"{experts}.{parameter}") for parameter in PROJECTIONS]
        stored = layer_of(names[0]) if names[0].endswith("gate_up_proj") else experts
        floats = {}
        for layer, parameter, expert, part in self._placement.architecture.experts[experts]:
            whole = self._float(f"{experts}.{parameter}")
            shape = self._placement.architecture.shapes[f"{layer}.weight"]
            weight = LazyTensor(shape, whole.dtype, partial(_cut, self._stacked, whole, expert, part, shape[0]))
            floats[parameter, expert, part] = f"{stored}{layer.removeprefix(experts)}.weight", weight
        return floats

    def _float(self, slot: str) -> LazyTensor:
        entry = self._placement.slots[slot]
        assert isinstance(entry, LazyTensor)
        return entry

    def _detach(self, slot: str) -> str:
        """Takes a slot's float entry out, and returns the name for what replaces it."""
        placement, sources = self._placement, self._placement.sources[slot]
        if placement.slots[slot] is placement.entries[sources[0]]:
            del self.entries[sources[0]]
            return sources[0]
        # Quantized pieces cannot pass transformers' conversion, so its results take the place of its sources.
        if sources[0] in self.entries:
            self.entries = {name: entry for name, entry in self.entries.items() if name not in sources}
            self.entries |= {s: placement.slots[s] for s in placement.slots if placement.sources[s] == sources}
        del self.entries[slot]
        return slot

    def _add(self, name: str, weight: LazyTensor, sharing_scale: LazyTensor | None = None) -> None:
        recipe, dtype = self._recipe, self._placement.architecture.dtype

        def read(device: torch.device) -> QuantizedWeight:
            if sharing_scale is None:
                return recipe.quantize(layer_of(name), weight.read().to(device).to(dtype))
            both = torch.cat([part.read().to(device).to(dtype) for part in (weight, sharing_scale)])
            return recipe.quantize(layer_of(name), both).shard("column", 0, 2)

        self.entries[name] = LazyWeight(weight.shape, recipe.scheme, read)


def _cut(latest: Latest[Tensor], whole: LazyTensor, expert: int, part: int, rows: int) -> Tensor:
    """safetensors would read all of a tensor for each slice of it."""
    return latest.get(whole, whole.read)[expert].narrow(0, part * rows, rows)
