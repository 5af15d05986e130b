"""Replaces a model's float layers with quantized ones."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from narrows._hf._experts import ExpertStack, build_experts, expert_stacks, float_bias, rejoin_experts
from narrows._hf._fused_group import shared_layers
from narrows._hf._fusion import fuse_projections
from narrows._hf._mixin import mix_in, original_class
from narrows._hf._model_methods import ModelMethods, is_pretrained_model
from narrows._hf._replaceable import CALL_HOOKS, has_call_hooks
from narrows._hf._select import Selection, find_head, float_weight, is_linear, select_layers
from narrows._hf._skip import parse_skip
from narrows._hf._ties import untie_head
from narrows._ops.quant_config import QuantConfig
from narrows._ops.schemes import SCHEMES
from narrows._ops.weight import QuantizedWeight
from narrows.nn._experts import SeparateExperts
from narrows.nn._linear import Linear

_Model = TypeVar("_Model", bound=nn.Module)


def quantize_model(
    model: _Model,
    scheme: str,
    *,
    group_size: int | None = 128,
    zero_points: bool = False,
    skip: Iterable[str] = (),
    quantize_head: bool = False,
    calibration: str | os.PathLike[str] | Tensor | Sequence[Sequence[int]] | None = None,
    calibration_tokens: int | None = None,
    calibration_device: torch.device | str | int | None = None,
    tokenizer: Any = None,
) -> _Model:
    """Replaces the linear layers and experts of a model's decoder blocks in place, and returns the model.

    They become `narrows.nn.Linear` and `narrows.nn.Experts`, and keep their hooks. Embeddings and MoE routers
    stay float. A module that is not a transformers model counts as one block. Each float weight is released
    as soon as its layer is done. In transformers' models, q, k and v then share one GEMM, and so do gate and up.

    Args:
        model: On the CPU or CUDA devices, where it stays.
        scheme: As for `quantize_weight`, or with `calibration` also "w8a8_static".
        group_size: For "w4a8_dynamic", "w4a16" and "w8a16". A layer whose K is no multiple of it takes the largest
            smaller group that divides K, or else one scale an output channel, which None asks for everywhere. In a
            scheme with one group size, such a layer stays float, with a warning.
        zero_points: For "w4a16" and "w8a16": gives each group a zero point.
        skip: Glob patterns for the names of layers or modules to leave float, such as "*.down_proj" or "*.experts".
        quantize_head: Also quantizes `lm_head`. If it is tied to the embeddings, it gets a weight of its own, and the
            config's `tie_word_embeddings` becomes False.
        calibration: Text on whose activations the weights are fitted, for the integer schemes: the path of a UTF-8
            file, which is plain text or `.jsonl` with "text" or "messages" on each line; or rows of token ids.
        calibration_tokens: How many of its first tokens to use. None means 32 times the hidden size.
        calibration_device: Where each block is calibrated in turn. None means a GPU, if there is one.
        tokenizer: For the calibration file. None loads the one that came with the model.
    """
    calibrator = None
    if calibration is not None:
        from narrows._hf.calibration._in_memory import Calibrator

        calibrator = Calibrator(
            model,
            scheme,
            group_size,
            calibration,
            tokenizer,
            calibration_tokens,
            calibration_device,
            zero_points=zero_points,
        )
        scheme = calibrator.dynamic_scheme
    elif any(option is not None for option in (calibration_tokens, calibration_device, tokenizer)):
        raise ValueError("calibration_tokens, calibration_device and tokenizer need a calibration")
    config, patterns = QuantConfig(scheme, group_size, zero_points=zero_points), parse_skip(skip)
    with without_device_hooks(model):
        names = _stored_names(model) if patterns else lambda _key: ()
        selection = select_layers(model, patterns, names, with_head=quantize_head, scheme=config.scheme)
        _check_weights(model, selection)
        groups, replace = sharing_weights(model, selection), partial(_quantize_group, model, selection)
        if calibrator is None:
            for group in groups:
                replace(group, config)
        else:
            calibrator.run(selection, groups, replace)
        _rejoin_experts(model, selection)
        if quantize_head and (head := find_head(model)) in selection:
            untie_head(model, head)
        fuse_projections(model)
    return model


def replace_module(model: nn.Module, name: str, new: nn.Module) -> None:
    """Puts a quantized module in the place of a float one, whose mode and hooks it takes."""
    old = model.get_submodule(name)
    for hooks in (*CALL_HOOKS, "_is_full_backward_hook"):
        # The same dicts, so that the hooks' handles still remove them.
        setattr(new, hooks, getattr(old, hooks))
    model.set_submodule(name, new.train(old.training))
    while name:
        name = name.rpartition(".")[0]
        if is_pretrained_model(owner := model.get_submodule(name)):
            mix_in(owner, ModelMethods)


def replace_head(model: nn.Module, name: str, config: QuantConfig) -> QuantizedWeight:
    """Gives the output head of a loaded model a quantized weight of its own."""
    head: Any = model.get_submodule(name)
    weight = config.quantize(name, float_weight(head))
    replace_module(model, name, Linear(weight, head.bias))
    untie_head(model, name)
    return weight


def add_bias(module: nn.Module, bias: Tensor) -> None:
    """Gives a bias to a module for which `takes_bias` holds."""
    if isinstance(module, nn.Linear | nn.LayerNorm):
        bias = bias.to(module.weight.dtype)
    else:
        module.register_forward_hook(_add_bias, prepend=True)
    vars(module).pop("bias", None)
    module.register_parameter("bias", nn.Parameter(bias, requires_grad=False))


def float_layer(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """A layer of an expert that stays float. It copies `weight`, which may be a view of all the experts."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.clone(memory_format=torch.contiguous_format))
    if bias is not None:
        add_bias(layer, bias)
    return layer


def quantize_stack(
    config: QuantConfig, stack: ExpertStack, stacked: Tensor, bias_of: Callable[[str], Tensor | None], chosen: set[str]
) -> dict[str, nn.Module]:
    """A module for each layer of the experts in one parameter. Those that are not `chosen` stay float."""
    read = partial(stack.view, stacked.detach())
    return {
        layer: Linear(quantize_expert(config, stack, layer, read, chosen), bias_of(layer))
        if layer in chosen
        else float_layer(read(layer), bias_of(layer))
        for layer in stack.layers
    }


def quantize_expert(
    config: QuantConfig, stack: ExpertStack, layer: str, read: Callable[[str], Tensor], chosen: set[str]
) -> QuantizedWeight:
    """Quantizes one layer of one expert. Checkpoints store gate and up apart, so they share only a per-tensor scale."""
    joined = stack.joined_with(layer)
    if not SCHEMES[config.scheme].is_per_tensor or len(joined) == 1 or not chosen.issuperset(joined):
        return config.quantize(layer, read(layer))
    both = config.quantize(layer, torch.cat([read(name) for name in joined]))
    return both.shard("column", joined.index(layer), len(joined))


def experts_from(original: nn.Module, name: str, layers: Mapping[str, nn.Module]) -> nn.Module:
    """As `build_experts`, from layers under their full names."""
    return build_experts(original, {layer.removeprefix(f"{name}."): module for layer, module in layers.items()})


def sharing_weights(model: nn.Module, names: Iterable[str]) -> list[list[str]]:
    """Groups the modules that have one weight between them, which they go on sharing once it is quantized."""
    groups: dict[int, list[str]] = {}
    for name in names:
        module = model.get_submodule(name)
        groups.setdefault(id(module.weight if is_linear(module) else module), []).append(name)
    return list(groups.values())


@contextlib.contextmanager
def without_device_hooks(model: nn.Module) -> Iterator[None]:
    """Takes off the hooks by which accelerate runs a model on several devices, and puts them back by module name.

    They wrap each module's `forward`, and would otherwise be lost with a layer or keep it from being replaced.
    """
    modules: dict[str, Any] = dict(model.named_modules())
    # A `forward` that the user has wrapped around accelerate's is a patch, and stays.
    hooks = {
        name: module._hf_hook
        for name, module in modules.items()
        if getattr(getattr(vars(module).get("forward"), "func", None), "__module__", None) == "accelerate.hooks"
    }
    if any(getattr(hook, "offload", False) for hook in hooks.values()):
        raise ValueError("narrows cannot quantize a model whose weights are offloaded to the CPU or the disk")
    if hooks:
        from accelerate.hooks import add_hook_to_module, remove_hook_from_module
    for name in hooks:
        module = modules[name]
        remove_hook_from_module(module)
        if getattr(module.forward, "__func__", None) is type(module).forward:
            del module.forward
    # The float modules must be freed as they are replaced.
    modules = module = None  # type: ignore[assignment]
    try:
        yield
    finally:
        # A hook would keep fused layers from sharing their GEMM, and their parent's has already moved the input.
        covered = {
            layer: getattr(hook, "execution_device", None)
            for name, hook in hooks.items()
            for layer in shared_layers(model.get_submodule(name))
        }
        for name, hook in hooks.items():
            layer = model.get_submodule(name)
            if covered.get(layer) is None or covered[layer] != getattr(hook, "execution_device", None):
                add_hook_to_module(layer, hook)


def _stored_names(model: nn.Module) -> Callable[[str], Iterable[str]]:
    """What the architecture's checkpoints call each tensor, which `narrows inspect` prints."""
    if not is_pretrained_model(model) or not type(model).__module__.startswith("transformers."):
        return lambda _key: ()
    from narrows._hf.loading._meta_model import MetaModel
    from narrows._hf.loading._origin import origin_of

    meta, origin = MetaModel.build(original_class(model), model.config, torch.float32), origin_of(model)
    return lambda key: [name for name in (origin.names.get(key), meta.stored_name(key)) if name]


def _check_weights(model: nn.Module, selection: Selection) -> None:
    """A fault that showed only halfway would leave the model partly quantized."""
    for name in selection:
        for key, weight in model.get_submodule(name).named_parameters(name, recurse=False):
            if weight.device.type not in ("cpu", "cuda"):
                raise ValueError(f"cannot quantize {key}: it is on the {weight.device.type} device")
            if weight.ndim > 1 and weight.numel() and not torch.stack(weight.detach().aminmax()).isfinite().all():
                raise ValueError(f"cannot quantize {key}: it must be finite, and has a NaN or an infinity")


def _quantize_group(model: nn.Module, selection: Selection, group: list[str], config: QuantConfig) -> None:
    first = model.get_submodule(group[0])
    if is_linear(first):
        weight = config.quantize(group[0], float_weight(first))
        for name in group:
            replace_module(model, name, Linear(weight, model.get_submodule(name)._parameters.get("bias")))
        return
    layers: dict[str, nn.Module] = {}
    for stack in expert_stacks(group[0], first):
        stacked, bias_of = first.get_parameter(stack.parameter), partial(float_bias, first, stack)
        layers |= quantize_stack(config, stack, stacked, bias_of, set(selection[group[0]]))
    experts = experts_from(first, group[0], layers)
    for name in group:
        replace_module(model, name, experts)


def _rejoin_experts(model: nn.Module, selection: Selection) -> None:
    """An earlier call may have left some layers of the experts float, which this one has quantized."""
    for name in {layer.rsplit(".", 2)[0] for layer in selection if layer.count(".") >= 2}:
        experts = model.get_submodule(name)
        if isinstance(experts, SeparateExperts):
            inner = [module for module in experts.modules() if module is not experts]
            if not any(has_call_hooks(module) or "forward" in vars(module) for module in inner):
                replace_module(model, name, rejoin_experts(experts))


def _add_bias(norm: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    """The bias may be float32 in a 16-bit model. Pickles refer to this function by name."""
    return (output + norm.get_parameter("bias")).to(output.dtype)
