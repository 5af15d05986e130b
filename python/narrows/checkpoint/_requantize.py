"""A checkpoint's quantized layers in another scheme, each converted when it is asked for."""

from collections.abc import Collection
from dataclasses import replace

import torch

from narrows._ops.quant_config import QuantConfig
from narrows._ops.requantize import may_hold, requantize
from narrows._ops.schemes import SCHEMES
from narrows._ops.weight import QuantizedWeight
from narrows.checkpoint._entries import LazyWeight, Unapplied, layer_of


def requantized(entry: LazyWeight, config: QuantConfig, layer: str, *, from_values: bool = False) -> LazyWeight:
    """As `requantize`. With `from_values`, it is quantized anew even if the scheme could hold it as it is."""
    if entry.scheme == config.scheme and not from_values:
        return entry

    def read(device: torch.device) -> QuantizedWeight:
        weight = entry.read(device)
        return config.quantize(layer, weight.dequantize()) if from_values else requantize(weight, config, layer)

    target, is_plain = SCHEMES[config.scheme], not entry.has_zero_points and not entry.has_group_index
    # Only a scheme with optional groups can get other groups than `config` says.
    if not from_values and target.has_optional_groups and may_hold(target, SCHEMES[entry.scheme], is_plain=is_plain):
        return replace(entry, scheme=config.scheme, read=read, nbytes=0)
    return LazyWeight.quantized_by(config, entry.shape, read)


def without_input_scales(unapplied: Unapplied, layers: Collection[str]) -> Unapplied:
    """The scales of a layer's activations belong to the scheme that it had."""
    tensors = {name: tensor for name, tensor in unapplied.tensors.items() if layer_of(name) not in layers}
    settings = {key: value for key, value in unapplied.settings.items() if layer_of(key) not in layers}
    return replace(unapplied, tensors=tensors, settings=settings)
