"""`save_pretrained` for a model that narrows has loaded or quantized."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from narrows._hf._compat import convert_file_size_to_int, undo_rescaling
from narrows._hf._experts import ExpertStack, fused_options
from narrows._hf._mixin import original_class
from narrows._hf._ties import untied_config, untied_settings
from narrows._hf.loading._config import parse_generation_config, refuse_adapter
from narrows._hf.loading._load_plan import LoadPlan, expert_layer_name, plan_for_config
from narrows._hf.loading._meta_model import MetaModel
from narrows._hf.loading._origin import Origin, origin_of
from narrows._ops.weight import QuantizedWeight, pack_weight
from narrows.checkpoint._entries import Contents, Entries, Latest, LazyTensor, LazyWeight, layer_of, schemes_of
from narrows.checkpoint._files import CONFIG, GENERATION_CONFIG, Files
from narrows.checkpoint._format import FloatWriter
from narrows.checkpoint._read import raise_first
from narrows.checkpoint._write import SHARD_BYTES, find_writer, updated_folder, write_checkpoint
from narrows.nn._experts import PROJECTIONS, Experts, expert_layers
from narrows.nn._linear import Linear

_Held = dict[str, Tensor | LazyWeight]


def save_model(
    model: Any,
    path: str | os.PathLike[str],
    format_name: str | None,
    max_shard_size: int | str | None,
    state_dict: Mapping[str, Tensor] | None,
) -> None:
    origin, folder = origin_of(model), Path(path).expanduser()
    writer = None if format_name is None else find_writer(format_name)
    shard_bytes = SHARD_BYTES if max_shard_size is None else convert_file_size_to_int(max_shard_size)
    raise_first(f"saving would lose a layer that the model does not run: {fault}" for fault in origin.faults)
    if any(hasattr(type(module), "adapter_layer_names") for module in model.modules()):
        raise ValueError("a checkpoint cannot hold PEFT adapters; merge them into the float model before quantizing")
    undo_rescaling(model)
    try:
        config, plan = _plan_save(model, origin, state_dict)
        if model.can_generate():
            parse_generation_config(model.generation_config.to_diff_dict(), "its generation_config")
        if folder.is_dir():
            refuse_adapter(Files(folder))
    except ValueError as error:
        raise ValueError(f"the saved model would not load: {error}") from error
    if writer is None and (schemes_of(plan.contents.entries) or origin.unapplied.tensors):
        writer = find_writer("msmodelslim")
        if origin.format != writer.name or not set(schemes_of(plan.contents.entries)) <= set(writer.schemes):
            writer = find_writer("compressed-tensors")
    with updated_folder(folder) as staging:
        if model.can_generate():
            model.generation_config.to_json_file(staging / GENERATION_CONFIG)
        draft, replaces = plan.draft(config), (folder / CONFIG).exists()
        write_checkpoint(staging, draft, writer or FloatWriter, model.device, shard_bytes, replaces=replaces)


def _plan_save(model: Any, origin: Origin, state_dict: Mapping[str, Tensor] | None) -> tuple[dict[str, Any], LoadPlan]:
    """The config to write, and the plan by which `load_model` would read the result."""
    meta = MetaModel.build(original_class(model), model.config, model.dtype)
    held = dict(_held(model, meta))
    if (tie := meta.head_tie) and held.get(tie[0]) is not held.get(tie[1]):
        meta = MetaModel.build(original_class(model), untied_config(model.config), model.dtype)
    config = json.loads(meta.model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    config.pop("quantization_config", None)
    # The model is the text part of the checkpoint, whose other parts are among the unused tensors.
    if "text_config" in origin.config and "text_config" not in config:
        config = {**origin.config, "text_config": config, "dtype": config["dtype"]}
        config = config if meta.ties else untied_settings(config)
    held = _without_ties(held, meta, origin)
    if state_dict is not None:
        if any(isinstance(value, LazyWeight) for value in held.values()):
            raise ValueError("state_dict cannot stand for quantized weights; call load_state_dict first")
        held = {key: state_dict.get(key, tensor) for key, tensor in held.items()}
    entries = _named(held, meta, origin) | {name: _lazy(value) for name, value in origin.unused.items()}
    plan = plan_for_config(config, f"this {type(model).__name__}", Contents(entries, unapplied=origin.unapplied))
    raise_first(plan.problems)
    return config, plan


def _held(model: nn.Module, meta: MetaModel) -> Iterator[tuple[str, Tensor | LazyWeight]]:
    """What the model holds for each key. `state_dict()` would unpack all the weights at once."""
    stacked = {name for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, Experts)}
    yield from (item for item in model.named_parameters(remove_duplicate=False) if layer_of(item[0]) not in stacked)
    yield from (item for item in model.named_buffers(remove_duplicate=False) if item[0] in meta.tensors)
    unpacked: Latest[dict[str, Any]] = Latest()
    # Tied layers get the same entry.
    whole: dict[QuantizedWeight, LazyWeight] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Linear):
            shape, stored = (module.out_features, module.in_features), module._stored("weight")
            entry = LazyWeight(shape, module._scheme_of("weight"), partial(_own_weight, module))
            yield f"{name}.weight", whole.setdefault(stored, entry) if stored.shape == shape else entry
        elif isinstance(module, Experts):
            if f"{name}.down_proj" in meta.stacks:
                _check_options(name, module, meta.model.get_submodule(name))
            for layer, parameter, expert, part in expert_layers(module.num_experts, f"{name}."):
                weight, parts = getattr(module, parameter), len(PROJECTIONS[parameter])
                read = partial(_cut, unpacked, weight, expert, part, parts)
                yield f"{layer}.weight", LazyWeight((weight.shape[1] // parts, weight.shape[2]), weight.scheme, read)
                if (bias := getattr(module, parameter.replace("_proj", "_bias"))) is not None:
                    yield f"{layer}.bias", bias[expert].chunk(parts)[part]


def _check_options(name: str, experts: Experts, original: nn.Module) -> None:
    """A checkpoint does not hold them, so a load takes them from the config."""
    for option, value in fused_options(original).items():
        if getattr(experts, option) != value:
            raise ValueError(f"{name} has the {option} {getattr(experts, option)}, which is not its config's")


def _without_ties(held: _Held, meta: MetaModel, origin: Origin) -> _Held:
    """Leaves out the tensors that a tie fills, unless the model's checkpoint had them too."""
    tied = {target for target, source in meta.ties.items() if held.get(target) is held.get(source)}
    return {key: value for key, value in held.items() if key not in tied or key in origin.names}


def _named(held: _Held, meta: MetaModel, origin: Origin) -> Entries:
    """Under the names of the checkpoint that the model came from, or else of the architecture's checkpoints."""

    def name_of(key: str) -> str | None:
        return origin.names.get(key) or meta.stored_name(key)

    entries: Entries = {}
    for stack in meta.stacks.values():
        entries |= _take_experts(held, stack, origin, name_of)
    unnamed = {key: value for key, value in held.items() if name_of(key) is None}
    entries |= {name_of(key) or key: _lazy(value) for key, value in held.items() if key not in unnamed}
    # The architecture's checkpoints hold these split or joined, which cannot be done to quantized weights.
    floats = {
        key: value.detach() for key, value in unnamed.items() if isinstance(value, Tensor) and key in meta.tensors
    }
    named = meta.conversions.revert(floats) if len(floats) == len(unnamed) else unnamed
    return entries | {name: _lazy(value) for name, value in named.items()}


def _take_experts(held: _Held, stack: ExpertStack, origin: Origin, name_of: Callable[[str], str | None]) -> Entries:
    """Takes one parameter of experts out of `held`. Only float experts that were stored stacked are stacked again."""
    first, stacked = f"{stack.layers[0]}.weight", held.get(stack.key)
    if isinstance(stacked, Tensor) and stacked.shape == stack.shape:
        if stack.key not in origin.names and name_of(first):
            del held[stack.key]
            held |= {f"{layer}.weight": stack.view(stacked, layer) for layer in stack.layers}
        elif stack.key in origin.transposed:
            held[stack.key] = stacked.mT
    entries: Entries = {}
    for layer in stack.layers:
        name = None if stack.key in origin.names else name_of(f"{layer}.weight")
        stored = layer_of(name) if name else expert_layer_name(stack, layer, name_of(stack.key))
        entries |= {
            f"{stored}.{part}": _lazy(held.pop(f"{layer}.{part}"))
            for part in ("weight", "bias")
            if f"{layer}.{part}" in held
        }
    return entries


def _lazy(value: Tensor | QuantizedWeight | LazyWeight) -> LazyTensor | LazyWeight:
    if isinstance(value, QuantizedWeight):
        return LazyWeight(value.shape, value.scheme, lambda _device: value)
    return LazyTensor.of(value) if isinstance(value, Tensor) else value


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
