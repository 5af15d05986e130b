"""Random weights of every kind in their public form, and their values in float64."""

import math

import torch

import narrows
from narrows._ops.linear import accepts_quantized
from support import formats
from support.tensors import FP8, assert_same, bits

# W4A8 comes per channel, and with group scales that are small integers of either sign ("int"), integers whose products
# with the codes pass int8 ("wide"), or floats of either sign. The weight-only integers have float32 scales ("float"),
# or 16-bit ones with zero points ("zeros") and with a group index too ("order"). The scales of a "spread" weight lie
# too far apart for FP8 activations.
FLOAT_INPUT_KINDS = [
    "w4a16",
    "w4a16-zeros-32",
    "w4a16-float-64",
    "w4a16-zeros-128",
    "w4a16-zeros-256",
    "w4a16-order-64",
    "w8a16",
    "w8a16-zeros-64",
    "w8a16-float-128",
    "nvfp4",
    "mxfp4",
    "mxfp4_fp8-spread-32",
    "fp8_block32-spread-32",
]
KINDS = [
    "w8a8_dynamic",
    "w8a8_static",
    "w4a8_dynamic",
    *(f"w4a8_dynamic-{scales}-{size}" for scales in ("int", "float") for size in (32, 64, 128, 256)),
    "w4a8_dynamic-wide-128",
    "fp8_per_tensor",
    "fp8_per_channel",
    "fp8_block",
    "mxfp4_fp8",
    "fp8_block32",
    *FLOAT_INPUT_KINDS,
]
EXPERT_KINDS = [kind for kind in KINDS if kind != "w8a8_static" and "order" not in kind]
# One for each kind of arithmetic.
MAIN_KINDS = [
    "w8a8_dynamic",
    "w8a8_static",
    "w4a8_dynamic",
    "w4a8_dynamic-int-128",
    "w4a8_dynamic-float-64",
    "fp8_per_channel",
    "fp8_block",
    "mxfp4_fp8",
    "w4a16-zeros-128",
    "w8a16-zeros-64",
    "nvfp4",
    "mxfp4",
]
DYNAMIC_SCHEMES = ["w8a8_dynamic", "w4a8_dynamic", "fp8_per_tensor", "fp8_per_channel", "fp8_block"]


def random_codes(shape, dtype, device):
    """int8 codes with -128 among them, or normally distributed FP8 codes."""
    if dtype == "int8":
        return torch.randint(-128, 128, shape, dtype=torch.int8, device=device)
    return (torch.randn(shape, device=device) * 64).clamp(-448, 448).to(FP8)


def random_scales(shape, device):
    return (torch.rand(shape, device=device) + 0.25) / 512


_FIXED_GROUPS = {"nvfp4": ("e4m3", 16), "mxfp4": ("e8m0", 32), "mxfp4_fp8": ("e8m0", 32), "fp8_block32": ("e8m0", 32)}


def code_type(scheme):
    return "mxfp4" if "fp4" in scheme else "fp8" if "fp8" in scheme else "int8"


def _group_scales(style, shape, device):
    if style == "float":
        return torch.randn(shape, device=device)
    if style in ("zeros", "order"):
        return torch.randn(shape, device=device).bfloat16().float()
    if style == "e4m3":  # Zeros and subnormals too.
        return (torch.randn(shape, device=device).abs() * 2).square().to(FP8).float()
    if style in ("e8m0", "spread"):
        exponents = torch.randint(-3, 3, shape, device=device)
        exponents[..., 1::2] -= 16 if style == "spread" else 0
        return formats.code_values("e8m0", device)[exponents + 127].float()
    largest = 15 if style == "int" else 300
    return torch.randint(-largest, largest + 1, shape, device=device).float()


def random_parts(kind, shape, device):
    """Arguments of pack_weight. K is rounded up to a whole number of groups."""
    scheme, style, size = kind.split("-") if "-" in kind else (kind, *_FIXED_GROUPS.get(kind, (None, 1)))
    *experts, n, k = shape
    groups = math.ceil(k / int(size))
    shape = (*experts, n, groups * int(size))
    scale_shape = {"fp8_per_tensor": (), "fp8_block": (math.ceil(n / 128), math.ceil(k / 128))}.get(scheme, (n,))
    parts = {"scheme": scheme, "scale": random_scales((*experts, *scale_shape), device)}
    if scheme.startswith("w4") or "fp4" in scheme:
        lowest = 0 if "fp4" in scheme else -8
        parts["values"] = torch.randint(lowest, lowest + 16, shape, dtype=torch.int8, device=device)
    else:
        parts["values"] = random_codes(shape, "fp8" if "fp8" in scheme else "int8", device)
    if style:
        parts["group_scale"] = _group_scales(style, (*experts, n, groups), device)
    if style in ("zeros", "order"):
        limit = 8 if scheme == "w4a16" else 128
        parts["zero_point"] = torch.randint(-limit, limit, (*experts, n, groups), dtype=torch.int8, device=device)
    if style == "order" and groups > 1 and not experts:
        parts["group_index"] = (torch.arange(shape[-1], device=device) * 37 % groups).int()
    if style == "wide":
        parts["scale"] /= 16
    if scheme == "w8a8_static":
        parts["input_scale"] = torch.full(experts, 0.05, device=device)
        parts["input_zero_point"] = torch.full(experts, -37.0, device=device)
    return parts


def real_weight(parts, dtype=torch.float64):
    """(code - zero_point) · group_scale · scale, with each product rounded to `dtype`."""
    values = parts["values"]
    codes = formats.code_values(code_type(parts["scheme"]), values.device).to(dtype)[bits(values).long() & 255]
    if "group_scale" in parts:
        size = max(codes.shape[-1] // parts["group_scale"].shape[-1], 1)
        index = parts.get("group_index", torch.arange(codes.shape[-1], device=codes.device) // size)
        if "zero_point" in parts:
            codes = codes - parts["zero_point"][..., index]
        codes = codes * parts["group_scale"].to(dtype)[..., index]
    scale = parts["scale"].to(dtype)
    if parts["scheme"] == "fp8_per_tensor":
        return codes * scale[..., None, None]
    return codes * formats.spread(scale, (128, 128) if parts["scheme"] == "fp8_block" else "row", codes.shape)


def _rounded(values, digits):
    """To so many significant bits, whatever the exponent."""
    fraction, exponent = torch.frexp(values)
    return torch.ldexp((fraction * 2**digits).round() / 2**digits, exponent)


def applied_weight(parts, x):
    """What multiplies `x`, in float64: real_weight, with the roundings that docs/ops/linear.md lists."""
    if parts["scheme"] not in ("w4a16", "w8a16") or "group_scale" not in parts:
        return real_weight(parts)
    digits = 53 if not x.is_cuda else 11 if x.dtype == torch.float16 else 8
    group_scale = _rounded(_rounded(parts["group_scale"].double(), 11), digits)
    unscaled = real_weight({**parts, "group_scale": group_scale, "scale": torch.ones_like(parts["scale"])})
    return _rounded(unscaled, digits) * parts["scale"].double()[..., None]


def takes_floats(parts):
    if parts["scheme"] in ("mxfp4_fp8", "fp8_block32"):
        return not accepts_quantized(narrows.pack_weight(**parts))
    return parts["scheme"] in ("w4a16", "w8a16", "nvfp4", "mxfp4")


def real_activations(x, parts):
    """What the scheme's quantization leaves of `x`, in float64."""
    if takes_floats(parts):
        return (x.bfloat16() if x.is_cuda and x.dtype == torch.float32 else x).double()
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
    return {"scheme": scheme, **searched_parts(w, group_size)}


def searched_parts(w, group_size, importance=None):
    """The int4 search of docs/ops/weights.md, in float32 and with its sums in order."""
    rows = w.float().cpu()
    step = torch.maximum(rows.amax(1) / torch.tensor(7.0), -rows.amin(1) / 8)
    scale = (step / 16).clamp(min=2**-126)
    p = (rows / scale[:, None]).unflatten(1, (-1, group_size or w.shape[1]))
    if importance is None:
        weights = p.abs() + sum(p.abs().unbind(2))[..., None] / p.shape[2] / 2
    else:
        weights = importance.cpu().view(p.shape[1:])
    steps = torch.arange(1.0, 17)
    errors = (p[..., None] * (1 / steps)).round().clamp(-8, 7) * steps - p[..., None]
    best = steps[sum((weights[..., None] * errors.square()).unbind(2)).argmin(2)]
    parts = {"values": (p / best[..., None]).round().clamp(-8, 7).flatten(1).to(torch.int8)}
    parts |= {"scale": scale, "group_scale": best} if group_size else {"scale": scale * best[:, 0]}
    if importance is None:
        p, codes = (
            rows / parts["scale"][:, None],
            parts["values"].view(p.shape) * (best[..., None] if group_size else 1),
        )
        wanted, got = sum((p * p).unbind(1)), sum((p * codes.flatten(1)).unbind(1))
        parts["scale"] = parts["scale"] * torch.where(got > 0, wanted / got, 1)
    return {name: part.to(w.device) for name, part in parts.items()}


def change_tensors(parts, change):
    return {name: part if name == "scheme" else change(part) for name, part in parts.items()}
