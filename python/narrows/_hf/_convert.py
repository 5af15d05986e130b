"""Replaces a model's float layers with quantized ones."""

from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from narrows._hf._fusion import fuse_projections
from narrows._hf._replace import replace_module
from narrows._hf._select import float_weight, is_linear, select_layers, swiglu_limit
from narrows._ops.quant_config import QuantConfig
from narrows.nn._experts import Experts, join_rows
from narrows.nn._linear import Linear

_Model = TypeVar("_Model", bound=nn.Module)


def quantize_model(model: _Model, scheme: str, *, group_size: int | None = 128, skip: Iterable[str] = ()) -> _Model:
    """Replaces the linear layers and experts of a model's decoder blocks in place, and returns the model.

    They become `narrows.nn.Linear` and `narrows.nn.Experts`, and keep their forward hooks. Embeddings, `lm_head` and
    MoE routers stay float. A module that is not a transformers model counts as one block. Each float weight is
    released as soon as its layer is done. In transformers' models, q, k and v then share one product, and so do gate
    and up.

    Args:
        model: On the CPU or a CUDA device, where it stays.
        scheme: As for `quantize_weight`.
        group_size: For "w4a8_dynamic". A layer whose K is no multiple of it takes the largest smaller group that
            divides K, or else one scale an output channel, which None asks for everywhere.
        skip: Glob patterns for the full names of modules to leave alone, such as "*.down_proj" or "*.experts".
    """
    recipe = QuantConfig(scheme, group_size)
    names = select_layers(model, [skip] if isinstance(skip, str) else list(skip))
    for group in sharing_weights(model, names):
        first = model.get_submodule(group[0])
        if is_linear(first):
            weight = recipe.quantize(group[0], float_weight(first))
            for name in group:
                replace_module(model, name, Linear(weight, model.get_submodule(name)._parameters.get("bias")))
        else:
            experts = _quantize_experts(group[0], first, recipe)
            for name in group:
                replace_module(model, name, experts)
    fuse_projections(model)
    return model


def _quantize_experts(name: str, experts: nn.Module, recipe: QuantConfig) -> Experts:
    joined = experts.get_parameter("gate_up_proj").detach()
    if recipe.scheme == "fp8_block":
        # Checkpoints store the gate and the up projection apart, so no block may span the two.
        gate_up = join_rows(*(recipe.quantize(f"{name}.gate_up_proj", half) for half in joined.chunk(2, dim=1)))
    else:
        gate_up = recipe.quantize(f"{name}.gate_up_proj", joined)
    down = recipe.quantize(f"{name}.down_proj", experts.get_parameter("down_proj").detach())
    return Experts(gate_up, down, swiglu_limit=swiglu_limit(experts))


def sharing_weights(model: nn.Module, names: Iterable[str]) -> list[list[str]]:
    """Groups the modules that have one weight between them, which they go on sharing once it is quantized."""
    groups: dict[int, list[str]] = {}
    for name in names:
        module = model.get_submodule(name)
        groups.setdefault(id(module.weight if is_linear(module) else module), []).append(name)
    return list(groups.values())
