"""Matches what a checkpoint holds with what a model needs, from names and shapes alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from narrows._hf._experts import ExpertStack
from narrows._hf._select import as_rows, find_head
from narrows._hf._ties import untied_settings
from narrows._hf.loading._config import model_classes, parse_config, read_generation_config, refuse_adapter
from narrows._hf.loading._meta_model import MetaModel
from narrows.checkpoint._entries import (
    FLOATS,
    Contents,
    Entries,
    Latest,
    LazyTensor,
    LazyWeight,
    layer_of,
    natural_key,
    schemes_of,
    some,
    type_name,
)
from narrows.checkpoint._files import CONFIG
from narrows.checkpoint._format import Draft
from narrows.checkpoint._read import Checkpoint


def plan_load(checkpoint: Checkpoint, contents: Contents, dtype: torch.dtype | None = None) -> LoadPlan:
    """The plan for a checkpoint. Raises ValueError if one of its JSON files is at fault."""
    refuse_adapter(checkpoint.files)
    read_generation_config(checkpoint)
    return plan_for_config(checkpoint.config, checkpoint.files.name, contents, dtype)


def plan_for_config(
    settings: Mapping[str, Any], name: str, contents: Contents, dtype: torch.dtype | None = None
) -> LoadPlan:
    """The plan for the model that a config describes. Raises ValueError if the config itself is at fault.

    Args:
        settings: What config.json holds, without its quantization settings.
        name: The checkpoint's, for messages.
        dtype: None means the config's.
    """
    config: Any = parse_config(settings, name)
    dtype = dtype or config.dtype or config.get_text_config().dtype or torch.float32
    stored = len(contents.entries) + len(contents.faults)

    def plans() -> Iterator[LoadPlan]:
        try:
            for model_class, part in model_classes(config):
                yield LoadPlan(MetaModel.build(model_class, part, dtype, stored), contents)
        except Exception as error:
            reason = f"transformers knows no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{CONFIG} of {name} is not valid: {reason}") from error

    candidates = plans()
    whole = next(candidates)
    # A checkpoint of the text part alone may still have the config of the multimodal model.
    if whole.missing and (text := next(candidates, None)) and not text.problems:
        return text if text.unused.keys() <= whole.unused.keys() else whole
    return whole


class LoadPlan:
    """Where each entry of a checkpoint goes, and in `problems`, whatever would stop it from loading."""

    def __init__(self, meta: MetaModel, contents: Contents) -> None:
        self.meta = meta
        self.contents = contents
        # What fills each key, and the names of the entries that it comes from: one, unless transformers converts them.
        self.placed: Entries = {}
        self.sources: dict[str, list[str]] = {}
        # The parameters of experts that the checkpoint holds with their last two axes swapped.
        self.transposed: set[str] = set()
        # What the model does not run, such as prediction heads, and why some such layers cannot be read.
        self.unused: Entries = {}
        self.unused_faults: list[str] = []
        # The problems: entries that cannot fill their keys, keys without an entry, and entries without a key.
        self.mismatches: list[str] = []
        self.missing: list[str] = []
        self.surplus: list[str] = []
        # Keys that a problem already accounts for.
        self._faulty: set[str] = set()
        self._latest: Latest[Tensor] = Latest()
        self._biases: Latest[Tensor] = Latest()

        faults = {layer: meta.locate(f"{layer}.weight")[0] for layer in contents.faults}
        self._faulty |= {*faults.values(), *(f"{layer_of(key)}.bias" for key in faults.values())}
        unused = self._place_all()
        unexplained = meta.unexplained({*unused.values(), *(key for key in faults.values() if key not in meta.shapes)})
        needed = {layer for layer, key in faults.items() if key in meta.shapes or key in unexplained}
        self.mismatches[:0] = [fault for layer, fault in contents.faults.items() if layer in needed]
        self.unused_faults = [fault for layer, fault in contents.faults.items() if layer not in needed]
        self.unused = {name: contents.entries[name] for name in unused}
        if missing := meta.required(self._missing_keys()):
            # Finding the stored names takes long for a model that is far larger than its checkpoint.
            if len(meta.shapes) < 4 * len(contents.entries) + 10_000:
                missing = {meta.stored_name(key) or key for key in missing}
            self.missing.append(f"the checkpoint lacks {some(missing)}")
        if surplus := [name for name, key in unused.items() if key in unexplained]:
            self.surplus.append(f"the checkpoint holds {some(surplus)}, which the model in its {CONFIG} does not use")

    @property
    def problems(self) -> list[str]:
        return [*self.mismatches, *self.missing, *self.surplus]

    def stored_names(self, key: str) -> list[str]:
        return self.sources.get(key, [])

    def direct_names(self) -> dict[str, str]:
        """The names of the entries that fill a key without being split or joined."""
        entries = self.contents.entries
        firsts = {key: sources[0] for key, sources in self.sources.items()}
        return {
            key: name for key, name in firsts.items() if key in self.transposed or self.placed[key] is entries[name]
        }

    def expert_weight(self, stack: ExpertStack, layer: str) -> LazyTensor | LazyWeight:
        """The `[N, K]` weight of one expert's layer, however the checkpoint holds it."""
        if stack.key not in self.placed:
            return self.placed[f"{layer}.weight"]
        whole = cast(LazyTensor, self.placed[stack.key])
        # safetensors would read all of a tensor for each slice of it.
        return LazyTensor(
            stack.layer_shape, whole.dtype, lambda: stack.view(self._latest.get(whole, whole.read), layer)
        )

    def expert_bias(self, stack: ExpertStack, layer: str) -> LazyTensor | None:
        """The bias of one expert's layer, likewise."""
        if stack.bias_key not in self.placed:
            return cast("LazyTensor | None", self.placed.get(f"{layer}.bias"))
        whole = cast(LazyTensor, self.placed[stack.bias_key])
        return LazyTensor(
            stack.layer_shape[:1], whole.dtype, lambda: stack.view(self._biases.get(whole, whole.read), layer).clone()
        )

    def stacked(self, key: str) -> LazyTensor:
        """A parameter of float experts, however the checkpoint holds it."""
        if key in self.placed:
            return cast(LazyTensor, self.placed[key])
        stack = self.meta.stacks[key]
        layers = {layer: cast(LazyTensor, self.placed[f"{layer}.weight"]) for layer in stack.layers}

        def read() -> Tensor:
            whole = torch.empty(stack.shape, dtype=self.meta.dtype, device="cpu")
            for layer, weight in layers.items():
                stack.view(whole, layer).copy_(weight.read())
            return whole

        return LazyTensor(stack.shape, self.meta.dtype, read)

    def as_float(self, key: str) -> LazyTensor:
        """What fills a key that has to be a plain tensor in the model. A quantized weight is dequantized."""
        entry = self.stacked(key) if key in self.meta.stacks else self.placed[key]
        if isinstance(entry, LazyTensor):
            return entry

        def read() -> Tensor:
            weight, layer = entry.read(torch.device("cpu")).dequantize(), self.meta.linear_layers.get(layer_of(key))
            return (weight if layer is None else as_rows(layer, weight).contiguous()).to(dtype)

        dtype = self.meta.tensors[key].dtype
        return LazyTensor(self.meta.shapes[key], dtype, read)

    def draft(self, config: dict[str, Any]) -> Draft:
        names = {key: sources[0] for key, sources in self.sources.items()}
        layers = {
            name: layer_of(names.get(f"{name}.weight", f"{name}.weight"))
            for name, module in self.meta.model.named_modules()
            if isinstance(module, torch.nn.Linear)
        }
        if len(model_classes(self.meta.model.config)) > 1:  # `AutoModelForCausalLM` builds the text part alone.
            layers |= {name.replace("language_model.", "", 1): stored for name, stored in layers.items()}
        added_biases = {names[key] for key in names.keys() & self.meta.added_biases}
        head = find_head(self.meta.model)
        if isinstance(self.placed.get(f"{head}.weight"), LazyWeight) and not self.meta.ties:
            config = untied_settings(config)
        return Draft(
            config, self.contents.entries, layers, added_biases, self.contents.unapplied, layers.get(head or "")
        )

    def _place_all(self) -> dict[str, str]:
        """Returns the keys that the model lacks, by the names of their entries."""
        meta, entries = self.meta, self.contents.entries
        unused = {}
        direct: list[tuple[str, str]] = []
        conversions: dict[str, dict[str, str]] = {}
        is_quantized = bool(schemes_of(entries))
        for name in sorted(entries, key=natural_key):
            key, pattern = meta.locate(name)
            if key not in meta.shapes or (key in meta.added_biases and not is_quantized):
                unused[name] = key
            elif pattern is not None:
                conversions.setdefault(key, {})[name] = pattern
            else:
                direct.append((key, name))
        self.transposed = self._find_transposed(
            {key: entries[name].shape for key, name in direct if key in meta.stacks}
        )
        for key, name in direct:
            self._place(key, _transpose(entries[name]) if key in self.transposed else entries[name], [name])
        for key, patterns in conversions.items():
            self._place_converted(key, patterns)
        for key, stack in meta.stacks.items():
            for whole, part in ((key, "weight"), (stack.bias_key, "bias")):
                if whole in self.placed and self._has_separate(stack, part):
                    self.mismatches.append(f"the checkpoint holds {self.sources[whole][0]} both stacked and one by one")
        return unused

    def _find_transposed(self, shapes: dict[str, tuple[int, ...]]) -> set[str]:
        """A square parameter does not show its order, so it takes that of its module's other parameter."""
        swapped = {key for key, shape in shapes.items() if _swap(shape) == self.meta.shapes[key]}
        modules = {layer_of(key) for key in swapped if shapes[key] != self.meta.shapes[key]}
        return {key for key in swapped if layer_of(key) in modules}

    def _place(self, key: str, entry: LazyTensor | LazyWeight, sources: list[str]) -> None:
        name = sources[0] if len(sources) == 1 else f"{key}, made of {some(sources)},"
        own = self.meta.tensors.get(key)
        shape = self.meta.quantized_shape(key) if isinstance(entry, LazyWeight) else self.meta.shapes[key]
        if key in self.placed:
            self.mismatches.append(f"the checkpoint holds both {name} and {self.sources[key][0]}, which are one tensor")
        elif entry.shape != shape:
            self.mismatches.append(f"{name} has shape {entry.shape}, but the config calls for {shape}")
        elif isinstance(entry, LazyTensor) and entry.dtype not in FLOATS and (own is None or own.is_floating_point()):
            self.mismatches.append(f"{name} has the type {type_name(entry.dtype)}, but the model calls for floats")
        self.placed[key], self.sources[key] = entry, sources

    def _place_converted(self, key: str, patterns: dict[str, str]) -> None:
        """For entries that transformers splits or joins. A trial on the meta device shows what comes of them."""
        tensors = {name: entry for name in patterns if isinstance(entry := self.contents.entries[name], LazyTensor)}
        if quantized := patterns.keys() - tensors.keys():
            self._refuse(key, f"narrows cannot run {some(quantized)} quantized, as part of the model's {key}")
            return

        def convert(read: Callable[[LazyTensor], Tensor]) -> dict[str, Tensor]:
            sources = ((name, pattern, partial(read, tensors[name])) for name, pattern in patterns.items())
            return self.meta.conversions.convert(key, sources)

        def read_one(target: str) -> Tensor:
            return convert(lambda tensor: tensor.read())[target]

        try:
            trial = convert(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        except (RuntimeError, ValueError, IndexError):
            self._refuse(key, f"{key} has missing or misshapen parts among {some(patterns)}")
            return
        for target, tensor in trial.items():
            entry = LazyTensor(tuple(tensor.shape), tensor.dtype, partial(read_one, target))
            self._place(target, entry, list(patterns))

    def _refuse(self, key: str, problem: str) -> None:
        self.mismatches.append(problem)
        self._faulty.add(key)

    def _has_separate(self, stack: ExpertStack, part: str = "weight") -> bool:
        return any(f"{layer}.{part}" in self.placed or f"{layer}.{part}" in self._faulty for layer in stack.layers)

    def _missing_keys(self) -> list[str]:
        needed = set(self.meta.tensors)
        for key, stack in self.meta.stacks.items():
            if key not in self.placed and self._has_separate(stack):
                needed.remove(key)
                needed.update(f"{layer}.weight" for layer in stack.layers)
            if stack.has_bias and stack.bias_key not in self.placed and self._has_separate(stack, "bias"):
                needed.remove(stack.bias_key)
                needed.update(f"{layer}.bias" for layer in stack.layers)
        # Any one of the tensors that are tied together fills the others.
        ties = self.meta.ties
        filled = {ties.get(key, key) for key in self.placed.keys() | self._faulty}
        return [key for key in needed if ties.get(key, key) not in filled]


def expert_layer_name(stack: ExpertStack, layer: str, stored_stack: str | None) -> str:
    """What to call an expert's layer that comes out of the stacked tensor `stored_stack`, in the same naming."""
    if stored_stack is None or not stored_stack.endswith(f".{stack.parameter}"):
        return layer
    return layer_of(stored_stack) + layer.removeprefix(stack.experts)


def _swap(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:1], *shape[:0:-1])


def _transpose(entry: LazyTensor | LazyWeight) -> LazyTensor:
    tensor = cast(LazyTensor, entry)
    return LazyTensor(_swap(tensor.shape), tensor.dtype, lambda: tensor.read().mT.contiguous())
