"""Calibrates routed experts one at a time, each on the tokens that the router sends it."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from narrows._hf._experts import activation_of, expert_stacks, float_bias, swiglu_limit
from narrows._hf.calibration._layers import quantize_layers
from narrows._hf.calibration._moments import Moments
from narrows._hf.calibration._settings import Settings
from narrows._hf.calibration._smoothing import LinearSource
from narrows.nn._linear import Linear

_ROWS_AT_ONCE = 4096


def routed_tokens(experts: Any, arguments: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The `[T, H]` inputs of a call and their `[T, k]` experts, in host memory."""
    if len(arguments) > 1:
        return arguments[0].flatten(0, -2).cpu(), arguments[1].flatten(0, -2).cpu()
    # Llama 4 passes a copy of every token for each expert, which is zero unless the token chose it.
    copies = arguments[0].unflatten(0, (len(experts.down_proj), -1))
    owners, tokens = copies.ne(0).any(-1).nonzero(as_tuple=True)
    return copies[owners, tokens].cpu(), owners[:, None].cpu()


def quantize_experts(
    name: str, experts: Any, calls: Sequence[tuple[Tensor, Tensor]], chosen: Collection[str], settings: Settings
) -> dict[str, nn.Module]:
    """A module for each layer, by names such as `name` + ".3.up_proj". `calls` come from `routed_tokens`."""
    # `fused_moe` takes no static experts, and those that see few tokens would have no input scale.
    settings = Settings(settings.dynamic.scheme, settings.dynamic.group_size, zero_points=settings.dynamic.zero_points)
    floats = {
        layer: _float_layer(
            stack.view(experts.get_parameter(stack.parameter), layer), float_bias(experts, stack, layer)
        )
        for stack in expert_stacks(name, experts)
        for layer in stack.layers
    }
    layers: dict[str, nn.Module] = {}
    for index in range(len(experts.down_proj)):
        names = (f"{name}.{index}.{projection}" for projection in ("gate_proj", "up_proj", "down_proj"))
        own = {layer: floats[layer] for layer in names if layer in floats}
        picked = [x[(ids == index).any(1)] for x, ids in calls]
        rows = torch.cat(picked).split(_ROWS_AT_ONCE) if picked else ()
        layers |= _quantize_expert(experts, own, rows, chosen, settings)
    return layers


def _quantize_expert(
    experts: Any, floats: dict[str, nn.Linear], rows: Sequence[Tensor], chosen: Collection[str], settings: Settings
) -> dict[str, nn.Module]:
    *first, down = floats
    weights = {name: layer.weight for name, layer in floats.items()}
    layers: dict[str, nn.Module] = dict(floats)

    def quantize(names: Sequence[str], moments: Moments, source: LinearSource | None = None) -> None:
        if wanted := {name: weights[name] for name in names if name in chosen}:
            done = quantize_layers(wanted, moments, settings, source)
            layers.update({name: Linear(weight, floats[name].bias) for name, weight in done.items()})

    device, activate = weights[down].device, activation_of(experts)
    moments = Moments(weights[first[0]].shape[1], device)
    for x in rows:
        moments.add(x)
    quantize(first, moments)

    moments = Moments(weights[down].shape[1], device)
    for x in (part.to(device) for part in rows if len(part)):
        moments.add(*(activate(*(modules[name](x) for name in first)) for modules in (layers, floats)))
    up = layers[first[-1]]
    # Smoothing would have to divide the bias too, and calibration returns only an expert's weights.
    is_linear_in_up = len(first) == 2 and swiglu_limit(experts) is None and floats[first[-1]].bias is None
    quantize([down], moments, LinearSource(up) if is_linear_in_up and isinstance(up, Linear) else None)
    return layers


def _float_layer(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer
