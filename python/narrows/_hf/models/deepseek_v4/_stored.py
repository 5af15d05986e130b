"""Matches a checkpoint in DeepSeek's layout with what its config calls for, from names and shapes alone."""

import re
from collections.abc import Iterator

import torch

from narrows._hf.models.deepseek_v4._architecture import Architecture
from narrows._hf.models.deepseek_v4._layout import TABLE_GROUP, Expected, Kind, expected_tensors, expert_names
from narrows._ops.schemes import SCHEMES
from narrows.checkpoint._entries import FLOATS, Entries, LazyTensor, LazyWeight, layer_of, some, type_name
from narrows.checkpoint._files import CONFIG
from narrows.checkpoint._read import Checkpoint

# The draft layers, and what only images need.
_UNUSED = re.compile(r"(mtp|vision|aligner)\..*|image_\w+|layers\.\d+\.ffn\.gate\.bias_vl")
_TABLE_PART = re.compile(r"(model\.)?layers\.\d+\.engram\.embed\.\w+")
_SCALE_TYPES = (torch.float8_e8m0fnu, torch.uint8, torch.float32)


class StoredModel:
    """A checkpoint's entries under DeepSeek's names, and in `problems`, whatever would stop it from loading."""

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture, tensors: dict[str, LazyTensor]) -> None:
        self.expected = expected_tensors(architecture)
        # A table looks like a linear layer, and is far too large to be checked or packed as one.
        tables = {name: tensor for name, tensor in tensors.items() if _TABLE_PART.fullmatch(name)}
        others = {_format_name(checkpoint, name): tensor for name, tensor in tensors.items() if name not in tables}
        contents = checkpoint.decode(others)
        self.entries: Entries = {_own_name(name): entry for name, entry in (contents.entries | tables).items()}
        faults = {_own_name(layer): fault for layer, fault in contents.faults.items()}
        self.problems = [fault for layer, fault in faults.items() if not is_unused(f"{layer}.weight")]

        present = {name: expected for name, expected in self.expected.items() if name in self.entries}
        self.problems += (problem for item in present.items() for problem in self._mismatches(*item))
        if missing := [name for name in self.expected.keys() - present.keys() if layer_of(name) not in faults]:
            self.problems.append(f"the checkpoint lacks {some(missing)}")
        scales = {table_scales(name) for name, expected in present.items() if expected.kind is Kind.TABLE}
        if surplus := [name for name in self.entries.keys() - present.keys() - scales if not is_unused(name)]:
            self.problems.append(f"the checkpoint holds {some(surplus)}, which the model in its {CONFIG} does not use")
        if not self.problems:
            self.problems += self._unstackable(architecture)

    def _mismatches(self, name: str, expected: Expected) -> Iterator[str]:
        entry, kind = self.entries[name], expected.kind
        if entry.shape != expected.shape:
            yield f"{name} has shape {entry.shape}, and the model in its {CONFIG} needs {expected.shape}"
        elif kind is Kind.EXPERT and (isinstance(entry, LazyTensor) or SCHEMES[entry.scheme].is_static):
            yield f"{name} is float or has a static scheme; routed experts must be quantized as the published ones are"
        elif isinstance(entry, LazyTensor):
            types = {Kind.EXPERT_IDS: (torch.int64, torch.int32), Kind.TABLE: (torch.float8_e4m3fn, torch.bfloat16)}
            if entry.dtype not in (allowed := types.get(kind, FLOATS)):
                yield f"{name} has the type {type_name(entry.dtype)}, not {type_name(allowed[0])}"
            elif kind is Kind.TABLE:
                yield from self._table_mismatches(name, entry)

    def _table_mismatches(self, name: str, table: LazyTensor) -> Iterator[str]:
        scales, shape = self.entries.get(table_scales(name)), (table.shape[0], table.shape[1] // TABLE_GROUP)
        if table.shape[1] % TABLE_GROUP:
            yield f"the rows of {name} must be a multiple of {TABLE_GROUP} wide, got {table.shape[1]}"
        elif table.dtype == torch.bfloat16:
            if scales is not None:
                yield f"the checkpoint holds {table_scales(name)}, but its table is not quantized"
        elif not isinstance(scales, LazyTensor) or scales.shape != shape or scales.dtype not in _SCALE_TYPES:
            yield f"{name} needs {table_scales(name)}, with E8M0 or float32 scales of the shape {shape}"

    def _unstackable(self, architecture: Architecture) -> Iterator[str]:
        for layer in range(architecture.layers):
            names = [expert_names(layer, expert) for expert in range(architecture.experts)]
            for stack in ([name for each in names for name in each[:2]], [each[2] for each in names]):
                weights = (entry for name in stack if isinstance(entry := self.entries[name], LazyWeight))
                if len({(weight.scheme, weight.group_size) for weight in weights}) > 1:
                    yield f"the routed experts of layer {layer} differ in their schemes or group sizes"


def is_unused(name: str) -> bool:
    return bool(_UNUSED.fullmatch(_own_name(name)))


def table_scales(name: str) -> str:
    return f"{layer_of(name)}.scale"


def _own_name(name: str) -> str:
    return name.removeprefix("model.")


def _format_name(checkpoint: Checkpoint, name: str) -> str:
    """An msmodelslim copy may have kept DeepSeek's name for a weight's scales."""
    is_scale = checkpoint.format == "msmodelslim" and name.endswith(".scale")
    return f"{layer_of(name)}.weight_scale" if is_scale else name
