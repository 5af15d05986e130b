"""Turns a quantized checkpoint into one of another scheme, whose layers are each converted when they are asked for."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from narrows._ops.quant_config import QuantConfig
from narrows._ops.requantize import requantize
from narrows._ops.schemes import SCHEMES
from narrows._ops.weight import QuantizedWeight
from narrows.checkpoint._entries import Contents, LazyWeight, layer_of

# The ends of the names of tables that are looked up, and not multiplied by.
_EMBEDDINGS = ("embed", "embed_tokens")


def requantize_lazily(
    contents: Contents, config: QuantConfig, must_change: Callable[[LazyWeight], bool] = lambda _entry: False
) -> Contents:
    """Float layers stay float, since whoever made the checkpoint chose to leave them so.

    A layer that `must_change` is quantized from its real values, even if the scheme could hold it as it is.
    """
    entries, stale = dict(contents.entries), set()
    for name, entry in contents.entries.items():
        layer = layer_of(name)
        if not isinstance(entry, LazyWeight) or layer.endswith(_EMBEDDINGS):
            continue
        if (is_anew := must_change(entry)) or entry.scheme != config.scheme:
            entries[name] = LazyWeight(entry.shape, config.scheme, partial(_read, entry, config, layer, is_anew))
            if not (SCHEMES[entry.scheme].is_fp8 and SCHEMES[config.scheme].is_fp8):
                stale.add(layer)
    # The scales of a layer's activations belong to the scheme that it had.
    kept = {name: tensor for name, tensor in contents.unapplied.tensors.items() if layer_of(name) not in stale}
    settings = {key: value for key, value in contents.unapplied.settings.items() if layer_of(key) not in stale}
    return replace(contents, entries=entries, unapplied=replace(contents.unapplied, tensors=kept, settings=settings))


def _read(entry: LazyWeight, config: QuantConfig, layer: str, is_anew: bool, device: torch.device) -> QuantizedWeight:
    weight = entry.read(device)
    return config.quantize(layer, weight.dequantize()) if is_anew else requantize(weight, config, layer)
