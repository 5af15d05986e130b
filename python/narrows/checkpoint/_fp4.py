"""Layers of E2M1 codes. Every format stores them two to a byte, with the even column in the low half."""

import torch
from torch import Tensor

from narrows._ops.schemes import SCHEMES
from narrows.checkpoint._entries import FLOATS, LazyTensor, LazyWeight
from narrows.checkpoint._layer import FINITE, ONE_ELEMENT, POSITIVE, StoredLayer, by_channel, unit_scale

BYTES = (torch.uint8, torch.int8)
MX_GROUP = SCHEMES["mxfp4"].group_sizes[0]
NVFP4_GROUP = SCHEMES["nvfp4"].group_sizes[0]


def read_mxfp4(layer: StoredLayer, scheme: str, codes: str, scales: str) -> LazyWeight:
    """`codes` and `scales` are the last parts of the tensors' names."""
    values, shape = _take_codes(layer, codes, MX_GROUP)
    group_scale = layer.take_exponents(scales, [(shape[0], shape[1] // MX_GROUP)])
    return layer.weight(scheme, shape, {"values": values, "scale": unit_scale(), "group_scale": group_scale})


def read_nvfp4(layer: StoredLayer, codes: str, global_scale: str, *, divides: bool) -> LazyWeight:
    """The global scale multiplies in ModelOpt's files, and divides in those of compressed-tensors."""
    values, shape = _take_codes(layer, codes, NVFP4_GROUP)
    _set_aside_input_scale(layer, "input_global_scale" if divides else "input_scale", divides=divides)
    parts = {
        "values": values,
        "group_scale": layer.take(
            "weight_scale", (torch.float8_e4m3fn, *FLOATS), [(shape[0], shape[1] // NVFP4_GROUP)]
        ),
        "scale": layer.take(global_scale, FLOATS, [*ONE_ELEMENT, *layer.half_shapes], POSITIVE if divides else FINITE),
    }

    def decode(values: Tensor, scale: Tensor, group_scale: Tensor) -> dict[str, Tensor]:
        return by_channel(values, (1 / scale.double()).float() if divides else scale, group_scale=group_scale)

    return layer.weight("nvfp4", shape, parts, decode)


def _set_aside_input_scale(layer: StoredLayer, part: str, *, divides: bool) -> None:
    """It serves FP4 activations. It is kept as compressed-tensors stores it."""
    if (stored := layer.unclaimed.get(part)) is None or stored.shape not in ONE_ELEMENT:
        layer.skip(part)
        return
    if not divides:
        layer.unclaimed[part] = LazyTensor(
            (1,), torch.float32, lambda: 1 / stored.read().float().reshape(1), stored.remote
        )
    layer.set_aside(part, layer.full_name("input_global_scale"))


def _take_codes(layer: StoredLayer, part: str, group_size: int) -> tuple[LazyTensor, tuple[int, int]]:
    """The bytes, and the shape of the weight."""
    stored = layer.take(part, BYTES)
    rows, columns = stored.shape[0], 2 * stored.shape[1]
    if columns % group_size:
        raise layer.refusal(f"its {columns} FP4 columns are no multiple of {group_size}")
    return stored.viewed_as(torch.uint8), (rows, columns)
