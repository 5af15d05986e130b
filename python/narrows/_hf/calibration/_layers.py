"""Quantizes the layers that share one input."""

from collections.abc import Mapping

import torch
from torch import Tensor

from narrows._hf.calibration._gptq import fit_weight
from narrows._hf.calibration._moments import Moments
from narrows._hf.calibration._settings import Settings
from narrows._hf.calibration._smoothing import Source, smooth
from narrows._hf.calibration._static import input_quantization
from narrows._ops.weight import QuantizedWeight, pack_weight
from narrows.checkpoint._entries import some

# Layers that see fewer take the search with no data.
MIN_TOKENS = 128


def quantize_layers(
    weights: Mapping[str, Tensor], moments: Moments, settings: Settings, source: Source | None
) -> dict[str, QuantizedWeight]:
    """`weights` are `[N, K]`, by their layers' names. With a `source`, the input is smoothed."""
    if moments.tokens < MIN_TOKENS:
        return {name: settings.dynamic.quantize(name, weight) for name, weight in weights.items()}
    if not moments.are_finite():
        raise ValueError(
            f"cannot calibrate {some(weights)}: the inputs have a NaN or an infinity, from a damaged weight before "
            "them or an overflow of float16"
        )
    w = torch.cat([weight.float() for weight in weights.values()])
    if source is not None:
        smooth(source, w, moments, is_static=settings.is_static)
    parts = fit_weight(w, moments, settings.dynamic)
    static = input_quantization(w, moments) if settings.is_static else None
    scheme, sizes = parts.pop("scheme"), [len(weight) for weight in weights.values()]
    pieces = {key: part.split(sizes) for key, part in parts.items()}
    return {
        name: pack_weight(
            scheme=settings.scheme if static else scheme, **{key: pieces[key][index] for key in pieces}, **static or {}
        )
        for index, name in enumerate(weights)
    }
