"""`save_pretrained` for a model that has quantized layers."""

import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.hub import convert_file_size_to_int

from narrows._hf._mixin import original_class
from narrows._hf.loading._load_plan import LoadPlan
from narrows._hf.loading._meta_model import MetaModel
from narrows._ops.weight import QuantizedWeight, pack_weight
from narrows.checkpoint._entries import Contents, Entries, Latest, LazyTensor, LazyWeight
from narrows.checkpoint._files import GENERATION_CONFIG
from narrows.checkpoint._read import raise_first
from narrows.checkpoint._write import SHARD_BYTES, find_writer, updated_folder, write_checkpoint
from narrows.nn._experts import PROJECTIONS, Experts, expert_layers
from narrows.nn._linear import Linear


def save_model(model: Any, path: str | os.PathLike[str], format_name: str, max_shard_size: int | str | None) -> None:
    writer = find_writer(format_name)
    shard_bytes = SHARD_BYTES if max_shard_size is None else convert_file_size_to_int(max_shard_size)
    architecture = MetaModel(original_class(model), model.config, model.dtype)
    placement = LoadPlan(architecture, Contents(_entries(model, architecture)))
    raise_first(f"the saved model would not load: {problem}" for problem in placement.problems)
    config = architecture.model.config
    config.architectures = [type(model).__name__]
    with updated_folder(Path(path).expanduser()) as folder:
        if model.can_generate():
            model.generation_config.to_json_file(folder / GENERATION_CONFIG)
        write_checkpoint(
            folder, placement.draft(json.loads(config.to_json_string())), writer, model.device, shard_bytes
        )


def _entries(model: nn.Module, architecture: MetaModel) -> Entries:
    """Under the names of the architecture's own checkpoints, and without the tensors that a tie fills."""
    held: dict[str, Any] = dict(_held(model, architecture))
    for target, source in architecture.ties.items():
        if held.get(target) is held.get(source):
            held.pop(target, None)
    entries: Entries = {}
    converted = {}
    for slot, value in held.items():
        name = architecture.stored_name(slot)
        if isinstance(value, Tensor) and name is None and slot in architecture.tensors:
            converted[slot] = value.detach()
        else:
            entries[name or slot] = _lazy(value)
    return entries | {name: LazyTensor.of(tensor) for name, tensor in architecture.stored_forms(converted).items()}


def _lazy(value: Tensor | QuantizedWeight | LazyWeight) -> LazyTensor | LazyWeight:
    if isinstance(value, QuantizedWeight):
        return LazyWeight(value.shape, value.scheme, lambda _device: value)
    return LazyTensor.of(value) if isinstance(value, Tensor) else value


def _held(model: nn.Module, architecture: MetaModel) -> Iterator[tuple[str, Tensor | QuantizedWeight | LazyWeight]]:
    """What is in each slot. `state_dict()` would unpack all the weights at once."""
    yield from model.named_parameters(remove_duplicate=False)
    yield from (item for item in model.named_buffers(remove_duplicate=False) if item[0] in architecture.tensors)
    unpacked: Latest[dict[str, Any]] = Latest()
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Linear) and module._rows is not None:
            shape = (module.out_features, module.in_features)
            yield f"{name}.weight", LazyWeight(shape, module._scheme, partial(_own_weight, module))
        elif isinstance(module, Linear):
            yield f"{name}.weight", module.weight
        elif isinstance(module, Experts):
            for layer, parameter, expert, part in expert_layers(module.num_experts, f"{name}."):
                weight, parts = getattr(module, parameter), len(PROJECTIONS[parameter])
                read = partial(_cut, unpacked, weight, expert, part, parts)
                yield f"{layer}.weight", LazyWeight((weight.shape[1] // parts, weight.shape[2]), weight.scheme, read)


def _own_weight(layer: Linear, _device: torch.device) -> QuantizedWeight:
    return layer.weight


def _cut(
    unpacked: Latest[dict[str, Any]], weight: QuantizedWeight, expert: int, part: int, parts: int, _device: torch.device
) -> QuantizedWeight:
    """One of the `parts` layers that an expert's matrix joins."""
    whole = unpacked.get(weight, weight.unpack)
    matrix = pack_weight(
        **{key: value if key in ("scheme", "columns") else value[expert] for key, value in whole.items()}
    )
    return matrix if parts == 1 else matrix.shard("column", part, parts)
