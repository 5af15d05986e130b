"""Turns a checkpoint into one in a given scheme, whose layers are each read and quantized when they are asked for."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from narrows._hf._convert import quantize_expert
from narrows._hf._experts import ExpertStack
from narrows._hf._select import as_rows, column_multiple, find_head, quantizable_layers, select_layers
from narrows._hf._skip import skipped_layers
from narrows._hf._ties import untied_config
from narrows._hf.loading._load_plan import LoadPlan, expert_layer_name
from narrows._hf.loading._meta_model import MetaModel
from narrows._ops.quant_config import QuantConfig
from narrows._ops.weight import QuantizedWeight
from narrows.checkpoint._entries import Entries, LazyTensor, LazyWeight, layer_of, schemes_of
from narrows.checkpoint._requantize import requantized, without_input_scales


def quantize_lazily(
    plan: LoadPlan,
    config: QuantConfig,
    skip: Sequence[str] = (),
    *,
    quantize_head: bool = False,
    must_change: Callable[[LazyWeight], bool] = lambda _entry: False,
) -> LoadPlan:
    """The same layers and the same bits as `quantize_model` gives for the model in the plan's dtype.

    Of a quantized checkpoint, those layers are requantized, and the float ones stay float, but for a chosen head.
    One that `must_change` is quantized from its real values, even if the scheme could hold it as it is.
    """
    selection = select_layers(plan.meta.model, skip, plan.stored_names, with_head=quantize_head, scheme=config.scheme)
    if find_head(plan.meta.model) in selection and plan.meta.head_tie:
        plan = _untied(plan)
    quantizer = _Quantizer(plan, config, {layer for layers in selection.values() for layer in layers})
    if schemes_of(plan.placed):
        quantizer.requantize(must_change)
        head = find_head(plan.meta.model)
        selection = (
            {head: [head]} if head in selection and isinstance(plan.placed[f"{head}.weight"], LazyTensor) else {}
        )
    for name in selection:
        if f"{name}.weight" in plan.placed:  # Otherwise these are experts, or it is tied to a layer that is there.
            quantizer.add_linear(name)
    for stack in plan.meta.stacks.values():
        if stack.experts in selection:
            quantizer.add_experts(stack)
    return LoadPlan(
        plan.meta, dataclasses.replace(plan.contents, entries=quantizer.entries, unapplied=quantizer.unapplied)
    )


def convert_other_layers(
    plan: LoadPlan,
    config: QuantConfig | None = None,
    skip: Sequence[str] = (),
    *,
    must_change: Callable[[LazyWeight], bool] = lambda _entry: False,
) -> LoadPlan:
    """For a quantized checkpoint that is to be written, what `quantize_lazily` leaves as it is stored.

    A router becomes float, since other programs take none quantized. With a `config`, so does each layer that narrows
    runs dequantized, and those that the model leaves out, such as a prediction head's, are requantized,
    but for those in `skip`.
    """
    meta, names = plan.meta, plan.direct_names()
    kept = {layer for stack in meta.stacks.values() for layer in stack.layers}
    kept.update(meta.linear_layers if config is None else quantizable_layers(meta.model))
    aliases = {layer: [layer, layer_of(names.get(f"{layer}.weight", ""))] for layer in meta.linear_layers}
    kept |= skipped_layers(skip, aliases | {layer: [layer] for layer in map(layer_of, plan.unused)}, warns=False)
    changed: Entries = {
        names[key]: plan.as_float(key)
        for key, entry in plan.placed.items()
        if isinstance(entry, LazyWeight) and layer_of(key) not in kept
    }
    for name, entry in plan.unused.items():
        if config is None or not isinstance(entry, LazyWeight) or layer_of(name) in kept:
            continue
        if entry.shape[1] % column_multiple(config.scheme) == 0:
            changed[name] = requantized(entry, config, layer_of(name), from_values=must_change(entry))
    entries, unapplied = plan.contents.entries, plan.contents.unapplied
    if not (layers := {layer_of(name) for name in changed if changed[name] is not entries[name]}):
        return plan
    unapplied = without_input_scales(unapplied, layers)
    return LoadPlan(meta, dataclasses.replace(plan.contents, entries=entries | changed, unapplied=unapplied))


def _untied(plan: LoadPlan) -> LoadPlan:
    """The same model under a config that ties nothing, so each tensor that a tie filled becomes an entry."""
    model, ties = plan.meta.model, plan.meta.ties
    meta = MetaModel.build(type(model), untied_config(model.config), plan.meta.dtype)
    shared = {ties.get(key, key): entry for key, entry in plan.placed.items()}
    absent = sorted({*ties, *ties.values()} - plan.placed.keys())
    copies = {meta.stored_name(key) or key: shared[ties.get(key, key)] for key in absent}
    return LoadPlan(meta, dataclasses.replace(plan.contents, entries=plan.contents.entries | copies))


class _Quantizer:
    def __init__(self, plan: LoadPlan, config: QuantConfig, chosen: set[str]) -> None:
        self.entries: Entries = dict(plan.contents.entries)
        self.unapplied = plan.contents.unapplied
        self._plan = plan
        self._config = config
        self._chosen = chosen
        self._names = plan.direct_names()

    def requantize(self, must_change: Callable[[LazyWeight], bool]) -> None:
        changed = set()
        for key, entry in self._plan.placed.items():
            if isinstance(entry, LazyWeight) and layer_of(key) in self._chosen:
                name = self._names[key]
                self.entries[name] = requantized(entry, self._config, layer_of(name), from_values=must_change(entry))
                if self.entries[name] is not entry:
                    changed.add(layer_of(name))
        self.unapplied = without_input_scales(self.unapplied, changed)

    def add_linear(self, layer: str) -> None:
        meta, key = self._plan.meta, f"{layer}.weight"
        name = self._take(key)

        def read(device: torch.device) -> QuantizedWeight:
            weight = as_rows(meta.linear_layers[layer], self._read(self._plan.placed[key], device))
            return self._config.quantize(layer_of(name), weight)

        self.entries[name] = LazyWeight.quantized_by(self._config, meta.quantized_shape(key), read)

    def add_experts(self, stack: ExpertStack) -> None:
        """Quantized experts are stored one by one."""
        stacked = self._take(stack.key) if stack.key in self._plan.placed else None
        if has_stacked_bias := stack.bias_key in self._plan.placed:
            self._take(stack.bias_key)
        for layer in stack.layers:
            name = f"{expert_layer_name(stack, layer, stacked)}.weight" if stacked else self._take(f"{layer}.weight")
            if has_stacked_bias and (bias := self._plan.expert_bias(stack, layer)):
                self.entries[f"{layer_of(name)}.bias"] = bias
            if layer in self._chosen:
                read = partial(self._quantize_expert, stack, layer)
                self.entries[name] = LazyWeight.quantized_by(self._config, stack.layer_shape, read)
            else:
                self.entries[name] = self._plan.expert_weight(stack, layer)

    def _quantize_expert(self, stack: ExpertStack, layer: str, device: torch.device) -> QuantizedWeight:
        def read(name: str) -> Tensor:
            return self._read(self._plan.expert_weight(stack, name), device)

        return quantize_expert(self._config, stack, layer, read, self._chosen)

    def _read(self, entry: LazyTensor | LazyWeight, device: torch.device) -> Tensor:
        return cast(LazyTensor, entry).read().to(device).to(self._plan.meta.dtype)

    def _take(self, key: str) -> str:
        """Takes a key's float entry out, and returns the name for what replaces it."""
        plan, sources = self._plan, self._plan.sources[key]
        # Quantized pieces cannot pass transformers' conversion, so its results take the place of its sources.
        if key not in self._names and sources[0] in self.entries:
            self.entries = {name: entry for name, entry in self.entries.items() if name not in sources}
            self.entries |= {other: plan.placed[other] for other in plan.placed if plan.sources[other] == sources}
        name = self._names.get(key, key)
        del self.entries[name]
        return name
