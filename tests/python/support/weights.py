"""Random weights of every kind in their public form, and their values in float64."""

import math

import torch
from torch.nn.functional import pad

from support import formats
from support.tensors import FP8, assert_same

# W4A8 comes per channel, and with group scales that are small integers of either sign ("int"), integers whose products
# with the codes pass int8 ("wide"), or floats of either sign.
KINDS = [
    "w8a8_dynamic",
    "w8a8_static",
    "w4a8_dynamic",
    *(f"w4a8_dynamic-{scales}-{size}" for scales in ("int", "float") for size in (32, 64, 128, 256)),
    "w4a8_dynamic-wide-128",
    "fp8_per_tensor",
    "fp8_per_channel",
    "fp8_block",
]
# One for each kind of arithmetic.
MAIN_KINDS = [
    "w8a8_dynamic",
    "w8a8_static",
    "w4a8_dynamic",
    "w4a8_dynamic-int-128",
    "w4a8_dynamic-float-64",
    "fp8_per_channel",
    "fp8_block",
]
DYNAMIC_SCHEMES = ["w8a8_dynamic", "w4a8_dynamic", "fp8_per_tensor", "fp8_per_channel", "fp8_block"]


def random_codes(shape, dtype, device):
    """int8 codes with -128 among them, or normally distributed FP8 codes."""
    if dtype == "int8":
        return torch.randint(-128, 128, shape, dtype=torch.int8, device=device)
    return (torch.randn(shape, device=device) * 64).clamp(-448, 448).to(FP8)


def random_scales(shape, device):
    return (torch.rand(shape, device=device) + 0.25) / 512


def _group_scales(style, shape, device):
    if style == "float":
        return torch.randn(shape, device=device)
    largest = 15 if style == "int" else 300
    return torch.randint(-largest, largest + 1, shape, device=device).float()


def random_parts(kind, shape, device):
    """Arguments of pack_weight. K is rounded up to a whole number of groups."""
    scheme, style, size = kind.split("-") if "-" in kind else (kind, None, 1)
    *experts, n, k = shape
    groups = math.ceil(k / int(size))
    shape = (*experts, n, groups * int(size))
    scale_shape = {"fp8_per_tensor": (), "fp8_block": (math.ceil(n / 128), math.ceil(k / 128))}.get(scheme, (n,))
    parts = {"scheme": scheme, "scale": random_scales((*experts, *scale_shape), device)}
    if scheme == "w4a8_dynamic":
        parts["values"] = torch.randint(-8, 8, shape, dtype=torch.int8, device=device)
    else:
        parts["values"] = random_codes(shape, "fp8" if "fp8" in scheme else "int8", device)
    if style:
        parts["group_scale"] = _group_scales(style, (*experts, n, groups), device)
    if style == "wide":
        parts["scale"] /= 16
    if scheme == "w8a8_static":
        parts["input_scale"] = torch.full(experts, 0.05, device=device)
        parts["input_zero_point"] = torch.full(experts, -37.0, device=device)
    return parts


def real_weight(parts, dtype=torch.float64):
    """code · group_scale · scale, with each product rounded to `dtype`."""
    codes = formats.decode(parts["values"], "fp8" if "fp8" in parts["scheme"] else "int8").to(dtype)
    if "group_scale" in parts:
        size = codes.shape[-1] // parts["group_scale"].shape[-1]
        codes = codes * formats.spread(parts["group_scale"].to(dtype), size, codes.shape)
    scale = parts["scale"].to(dtype)
    if parts["scheme"] == "fp8_per_tensor":
        return codes * scale[..., None, None]
    return codes * formats.spread(scale, (128, 128) if parts["scheme"] == "fp8_block" else "row", codes.shape)


def real_activations(x, parts):
    """What the scheme's quantization leaves of `x`, in float64."""
    dtype = "fp8" if "fp8" in parts["scheme"] else "int8"
    granularity = {"fp8_block": 128, "w8a8_static": "tensor"}.get(parts["scheme"], "row")
    zero_point = parts.get("input_zero_point")
    values, scale = formats.quantize(x, dtype, parts.get("input_scale"), zero_point, granularity=granularity)
    return formats.real_values(values, scale, dtype, zero_point, granularity=granularity)


def assert_same_parts(got, want):
    assert got.keys() == want.keys()
    assert got["scheme"] == want["scheme"]
    for name in got.keys() - {"scheme"}:
        assert_same(got[name], want[name])


EIGHT_BIT_RULES = {
    "w8a8_dynamic": ("int8", "row"),
    "fp8_per_tensor": ("fp8", "tensor"),
    "fp8_per_channel": ("fp8", "row"),
    "fp8_block": ("fp8", (128, 128)),
}


def expected_parts(w, scheme, group_size):
    if scheme in EIGHT_BIT_RULES:
        dtype, granularity = EIGHT_BIT_RULES[scheme]
        values, scale = formats.quantize(w, dtype, granularity=granularity)
        return {"scheme": scheme, "values": values, "scale": scale}
    if group_size is None:
        values, scale = formats.quantize(pad(w, (0, w.shape[1] % 2)), "int4")
        codes = formats.decode(values, "int4")[:, : w.shape[1]]
        return {"scheme": scheme, "values": codes.to(torch.int8), "scale": scale}
    scale = formats.divide(w.abs().amax(1), 119).clamp(min=2**-126)
    first_level = formats.divide(w, scale[:, None]).round()
    group_scale = formats.divide(formats.group_amax(first_level, group_size), 7).round().clamp(min=1)
    values = formats.divide(first_level, group_scale.repeat_interleave(group_size, 1)).round().clamp(-8, 7)
    return {"scheme": scheme, "values": values.to(torch.int8), "scale": scale, "group_scale": group_scale}


def change_tensors(parts, change):
    return {name: part if name == "scheme" else change(part) for name, part in parts.items()}
