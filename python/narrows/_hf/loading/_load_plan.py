"""Matches what a checkpoint holds with what a model needs, from names and shapes alone."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from transformers.core_model_loading import dot_natural_key

from narrows._hf.loading._meta_model import MetaModel
from narrows.checkpoint._entries import FLOATS, Contents, LazyTensor, LazyWeight, layer_of, schemes_of, some, type_name
from narrows.checkpoint._files import CONFIG
from narrows.checkpoint._format import Draft
from narrows.nn._experts import PROJECTIONS


class LoadPlan:
    """Where each entry of a checkpoint goes, and in `problems`, whatever would stop it from loading."""

    def __init__(self, architecture: MetaModel, contents: Contents) -> None:
        self.architecture = architecture
        self.entries = contents.entries
        # What fills each slot, and the names of the entries that it comes from: one, unless transformers converts them.
        self.slots: dict[str, LazyTensor | LazyWeight] = {}
        self.sources: dict[str, list[str]] = {}
        self.problems: list[str] = []
        # Slots that a problem already accounts for.
        self._faulty: set[str] = set()

        for layer, fault in contents.faults.items():
            slot, _ = architecture.locate(f"{layer}.weight")
            if slot in architecture.shapes or architecture.without_excused(unused=[slot]):
                self.problems.append(fault)
                self._faulty |= {slot, f"{layer_of(slot)}.bias"}
        unused = self._place_all()
        if missing := architecture.without_excused(missing=self._missing()):
            self.problems.append(f"the checkpoint lacks {some(architecture.stored_name(s) or s for s in missing)}")
        if surplus := [unused[slot] for slot in architecture.without_excused(unused=unused)]:
            self.problems.append(f"the checkpoint holds {some(surplus)}, which the model in its {CONFIG} does not use")

    def has_separate(self, experts: str) -> bool:
        """Whether the checkpoint stores a block's experts one by one, and not stacked."""
        weights = (f"{layer}.weight" for layer, *_ in self.architecture.experts[experts])
        return any(slot in self.slots or slot in self._faulty for slot in weights)

    def draft(self, config: dict[str, object]) -> Draft:
        names = {slot: sources[0] for slot, sources in self.sources.items()}
        layers = {
            name: layer_of(names.get(f"{name}.weight", f"{name}.weight"))
            for name, module in self.architecture.model.named_modules()
            if isinstance(module, torch.nn.Linear)
        }
        return Draft(
            config, self.entries, layers, {names[slot] for slot in names.keys() & self.architecture.added_biases}
        )

    def _place_all(self) -> dict[str, str]:
        """Returns the entries that have no slot, by the model's names for them."""
        unused = {}
        conversions: dict[str, dict[str, str]] = {}
        is_quantized = bool(schemes_of(self.entries))
        for name in sorted(self.entries, key=dot_natural_key):
            slot, pattern = self.architecture.locate(name)
            if slot not in self.architecture.shapes or (slot in self.architecture.added_biases and not is_quantized):
                unused[slot] = name
            elif pattern is not None:
                conversions.setdefault(slot, {})[name] = pattern
            else:
                self._place(slot, self.entries[name], [name])
        for slot, patterns in conversions.items():
            self._place_converted(slot, patterns)
        for experts in filter(self.has_separate, self.architecture.experts):
            stacked = (f"{experts}.{parameter}" for parameter in PROJECTIONS)
            unused |= {slot: self.sources[slot][0] for slot in stacked if slot in self.sources}
        return unused

    def _place(self, slot: str, entry: LazyTensor | LazyWeight, sources: list[str]) -> None:
        name = sources[0] if len(sources) == 1 else f"{slot}, made of {some(sources)},"
        own = self.architecture.tensors.get(slot)
        is_weight = isinstance(entry, LazyWeight)
        shape = self.architecture.quantized_shape(slot) if is_weight else self.architecture.shapes[slot]
        if slot in self.slots:
            self.problems.append(f"the checkpoint holds both {name} and {self.sources[slot][0]}, which are one tensor")
        elif entry.shape != shape:
            self.problems.append(f"{name} has shape {entry.shape}, but the config calls for {shape}")
        elif isinstance(entry, LazyTensor) and entry.dtype not in FLOATS and (own is None or own.is_floating_point()):
            self.problems.append(f"{name} has the type {type_name(entry.dtype)}, but the model calls for floats")
        self.slots[slot], self.sources[slot] = entry, sources

    def _place_converted(self, slot: str, patterns: dict[str, str]) -> None:
        """For entries that transformers splits or joins. A trial on the meta device shows what comes of them."""
        tensors = {name: entry for name in patterns if isinstance(entry := self.entries[name], LazyTensor)}
        if quantized := patterns.keys() - tensors.keys():
            self._refuse(slot, f"narrows cannot run {some(quantized)} quantized, as part of the model's {slot}")
            return
        first = next(iter(patterns.values()))
        template = next(converter for converter in self.architecture.converters if first in converter.source_patterns)

        def convert(read: Callable[[LazyTensor], Tensor]) -> dict[str, Tensor]:
            converter, model = copy.deepcopy(template), self.architecture.model
            for name, pattern in patterns.items():
                converter.add_tensor(slot, name, pattern, partial(read, tensors[name]))  # type: ignore[arg-type]
            results: dict[str, Tensor] = converter.convert(slot, model=model, config=model.config)
            return results

        def read_one(target: str) -> Tensor:
            return convert(lambda tensor: tensor.read())[target]

        try:
            trial = convert(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        except (RuntimeError, ValueError, IndexError):
            self._refuse(slot, f"{slot} has missing or misshapen parts among {some(patterns)}")
            return
        for target, tensor in trial.items():
            self._place(
                target, LazyTensor(tuple(tensor.shape), tensor.dtype, partial(read_one, target)), list(patterns)
            )

    def _refuse(self, slot: str, problem: str) -> None:
        self.problems.append(problem)
        self._faulty.add(slot)

    def _missing(self) -> Iterator[str]:
        needed = set(self.architecture.tensors)
        for experts, layers in self.architecture.experts.items():
            if self.has_separate(experts):
                needed -= {f"{experts}.{parameter}" for parameter in PROJECTIONS}
                needed |= {f"{layer}.weight" for layer, *_ in layers}
        # Any one of the tensors that are tied together fills the others.
        ties = self.architecture.ties
        filled = {ties.get(slot, slot) for slot in self.slots.keys() | self._faulty}
        return (slot for slot in needed if ties.get(slot, slot) not in filled)
