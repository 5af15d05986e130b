"""The element formats and scale rules in float64, by searching tables of values. Nothing here calls narrows."""

import functools
import math

import torch
from torch.nn.functional import pad

from support.tensors import FP8, bits

LIMITS = {"int8": 127, "int4": 7, "fp8": 448, "hifloat8": 32768, "mxfp8": 448, "mxfp4": 6}
PLAIN_TYPES = ["int8", "int4", "fp8", "hifloat8"]
MX_TYPES = ["mxfp8", "mxfp4"]
FOUR_BIT_TYPES = ["int4", "mxfp4"]
_VALUE_TYPES = {"int8": torch.int8, "fp8": FP8, "mxfp8": FP8}


def _hifloat8(code):
    if code in (0x00, 0x80):
        return math.nan if code else 0.0
    sign, text = -1 if code & 0x80 else 1, f"{code & 0x7F:07b}"
    if code & 0x7F == 0x6F:
        return sign * math.inf
    if text.startswith("0000"):
        return sign * 2.0 ** (int(text, 2) - 23)
    exponent, fraction = 0, text[4:]
    for prefix, width in (("11", 3), ("10", 2), ("01", 1), ("001", 0)):
        if text.startswith(prefix):
            rest = text[len(prefix) :]
            exponent = int("1" + rest[1 : 1 + width], 2) * (-1 if rest[0] == "1" else 1)
            fraction = rest[1 + width :]
    return sign * 2.0**exponent * (1 + int(fraction, 2) / 2 ** len(fraction))


@functools.cache
def code_values(dtype, device):
    """The value of each code."""
    if dtype == "hifloat8":
        values = [_hifloat8(code) for code in range(256)]
    elif dtype == "mxfp4":
        values = [sign * value for sign in (1.0, -1.0) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
    elif dtype == "int4":
        values = [*range(8), *range(-8, 0)]
    elif dtype == "e8m0":
        values = [2.0 ** (code - 127) for code in range(255)] + [math.nan]
    else:
        values = torch.arange(256, dtype=torch.uint8).view(_VALUE_TYPES[dtype]).double().tolist()
    return torch.tensor(values, dtype=torch.float64, device=device)


@functools.cache
def ladder(dtype, device):
    """The codes of the finite magnitudes in rising order, and the midpoints between their values."""
    values = code_values(dtype, "cpu")
    values = values[: len(values) // 2]
    codes = values.argsort()[: int(values.isfinite().sum())]
    return codes.to(device), ((values[codes][1:] + values[codes][:-1]) / 2).to(device)


def encode(t, dtype, lowest=None):
    if dtype in ("int8", "int4"):
        return t.nan_to_num(0).round().clamp(lowest, LIMITS[dtype]).long() & (255 if dtype == "int8" else 15)
    codes, midpoints = ladder(dtype, t.device)
    size = t.nan_to_num(0).abs().contiguous()
    up = codes[torch.bucketize(size, midpoints, right=True)]
    if dtype == "hifloat8":
        return torch.where(t.isnan(), 0x80, up + 0x80 * ((t < 0) & (up > 0)))
    nearest = torch.where(up % 2 == 0, up, codes[torch.bucketize(size, midpoints)])
    return torch.where(t.isnan(), 0x7F, nearest + (8 if dtype == "mxfp4" else 0x80) * t.signbit())


def pack_codes(codes, dtype):
    """Code numbers as the `values` of quantize."""
    if dtype in FOUR_BIT_TYPES:
        codes = codes[..., 0::2] + 16 * codes[..., 1::2]
    return codes.to(torch.uint8).view(_VALUE_TYPES.get(dtype, torch.uint8))


def decode(values, dtype):
    codes = bits(values).long()
    if dtype in FOUR_BIT_TYPES:
        codes = torch.stack([codes % 16, codes // 16], -1).flatten(-2)
    return code_values(dtype, values.device)[codes]


def divide(a, b):
    """The correctly rounded float32 quotient. On a GPU, torch would multiply by the reciprocal of a plain number."""
    divisor = b.double() if isinstance(b, torch.Tensor) else torch.full_like(a, b, dtype=torch.float64)
    return (a.double() / divisor).float()


def _group_maximum(x, size):
    size = min(size, x.shape[-1])
    return pad(x, (0, -x.shape[-1] % size)).unflatten(-1, (-1, size)).amax(-1)


def group_amax(x, granularity):
    """Each scale group's amax, or infinity if it holds a NaN."""
    size = x.float().abs().nan_to_num(math.inf, math.inf)
    if granularity == "tensor":
        return size.amax()
    if granularity in ("row", None):
        return size.amax(-1)
    if isinstance(granularity, int):
        return _group_maximum(size, granularity)
    return _group_maximum(_group_maximum(size, granularity[1]).mT, granularity[0]).mT


def spread(scale, granularity, shape):
    """Each element's scale, in a shape that broadcasts to `shape`."""
    if granularity == "tensor":
        return scale.reshape([1] * len(shape))
    if granularity in ("row", None):
        return scale[..., None]
    rows, columns = (None, granularity) if isinstance(granularity, int) else granularity
    scale = scale[..., torch.arange(shape[-1], device=scale.device) // columns]
    return scale if rows is None else scale[..., torch.arange(shape[-2], device=scale.device) // rows, :]


def _next_power(value):
    """The index in the E8M0 table of the smallest power of two that is at least `value`."""
    return torch.bucketize(value.double().contiguous(), code_values("e8m0", value.device)[:255])


def _dynamic_scale(amax, dtype, scale_dtype, round_up):
    ratio = divide(amax, LIMITS[dtype])
    if dtype in MX_TYPES:
        floor = (amax.view(torch.int32) >> 23) - (8 if dtype == "mxfp8" else 2)
        code = _next_power(ratio) if round_up else floor.clamp(min=0)
        return torch.where(amax.isinf(), 255, code).to(torch.uint8)
    if scale_dtype in ("float16", torch.float16):
        scale = ratio.half().float().clamp(min=2**-24).half()
    else:
        scale = ratio.clamp(min=2**-126)
    if round_up:
        scale = code_values("e8m0", scale.device)[_next_power(scale)].float()
    return torch.where(amax.isinf(), math.nan, scale)


def _element_scales(scale, dtype, granularity, shape):
    if dtype in MX_TYPES:
        return spread(decode(scale, "e8m0"), 32, shape)
    return spread(scale.double(), granularity, shape)


def quantize(x, dtype, scale=None, zero_point=None, *, granularity=None, scale_dtype=None, round_scale_up=False):
    dynamic = scale is None
    if dynamic:
        amax = group_amax(x, 32 if dtype in MX_TYPES else granularity)
        scale = _dynamic_scale(amax, dtype, scale_dtype, round_scale_up)
    divisor = _element_scales(scale, dtype, granularity, x.shape)
    t = divide(x, divisor)
    if zero_point is not None:
        t = t + spread(zero_point.float(), granularity, x.shape)
    codes = encode(t.double(), dtype, -LIMITS[dtype] - (0 if dynamic else 1))
    return pack_codes(codes * divisor.isfinite() if dynamic else codes, dtype), scale


def real_values(values, scale, dtype, zero_point=None, *, granularity=None):
    """(code - zero_point) · scale, which float64 holds exactly."""
    codes = decode(values, dtype)
    if zero_point is not None:
        codes = codes - spread(zero_point.double(), granularity, codes.shape)
    return codes * _element_scales(scale, dtype, granularity, codes.shape)


def nz_tiles(x):
    """The bits of the matrices `x`, in FRACTAL_NZ order."""
    width = 32 // x.element_size()
    padded = pad(bits(x), (0, -x.shape[-1] % width, 0, -x.shape[-2] % 16))
    tiles = (padded.shape[-2] // 16, 16, padded.shape[-1] // width, width)
    return padded.reshape(*x.shape[:-2], *tiles).movedim(-2, -4)
