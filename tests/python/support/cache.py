"""Rotation, RMS norm and the cache formats in plain torch. Nothing here calls narrows."""

import math

import torch

from support import formats
from support.tensors import FP8, bits

# Dimensions, coded dimensions, group size and bytes of a token.
ATTENTION_FORMATS = {
    "v32_fp8": (576, 512, 128, 656),
    "v4_fp8_split": (512, 448, 64, 584),
    "v41_fp8": (512, 512, 32, 528),
    "v41_fp8_split": (512, 512, 32, 528),
    "v41_fp4": (512, 512, 16, 288),
    "v41_fp4_split": (512, 512, 16, 288),
}
KEY_FORMATS = ["int8", "fp8", "hifloat8", "mxfp8", "mxfp4"]
POISON = 0xA5


def angles(tokens, pairs, device):
    phases = torch.rand(tokens, pairs, device=device) * 2 * math.pi
    return phases.cos(), phases.sin()


def rope(x, cos, sin, interleaved=True, dtype=torch.float32):
    """In `dtype`, and not rounded to that of `x`."""
    pairs = cos.shape[1]
    first = x.shape[-1] - 2 * pairs
    a = first + torch.arange(pairs, device=x.device) * (2 if interleaved else 1)
    b = a + (1 if interleaved else pairs)
    cos, sin = (table.to(dtype).view(len(x), *[1] * (x.ndim - 2), pairs) for table in (cos, sin))
    x = x.to(dtype)
    out = x.clone()
    out[..., a] = x[..., a] * cos - x[..., b] * sin
    out[..., b] = x[..., b] * cos + x[..., a] * sin
    return out


def rms_norm(x, weight, eps):
    """In float64."""
    x = x.double()
    return x * weight.double() / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def encode_tokens(x, name):
    """Each token's codes, scales and bfloat16 tail, and its real values."""
    _, coded, group, _ = ATTENTION_FORMATS[name]
    amax = formats.group_amax(x[:, :coded], group)
    if "fp4" in name:
        stored = formats.divide(amax, 6).clamp(2**-9, 448).to(FP8)
        scale = stored.float()
    else:
        floored = amax.clamp(min=1e-4) if "v41" in name else amax
        ratio = formats.divide(floored, 448).clamp(min=0 if "v41" in name else 1e-4)
        exponent = torch.bucketize(ratio.double(), formats.code_values("e8m0", x.device)[:255])
        scale = formats.code_values("e8m0", x.device)[exponent].float()
        stored = scale if name == "v32_fp8" else exponent.to(torch.uint8)
    code_type = "mxfp4" if "fp4" in name else "fp8"
    scales = formats.spread(scale, group, (len(x), coded))
    codes = formats.pack_codes(formats.encode(formats.divide(x[:, :coded], scales).double(), code_type), code_type)
    tail = x[:, coded:].bfloat16().contiguous()
    values = torch.cat([(formats.decode(codes, code_type) * scales).bfloat16(), tail], 1)
    return *(part.flatten().view(torch.uint8).view(len(x), -1) for part in (codes, stored, tail)), values


def write_tokens(cache, x, slots, name):
    """Stores the rows of `x` in a contiguous attention cache, and returns their real values. Slots are in range."""
    _, page_size, width = cache.shape
    codes, scales, tail, values = encode_tokens(x, name)
    page, offset = slots.long()[:, None] // page_size, slots.long()[:, None] % page_size

    def put(offset, part):
        cache.flatten(1)[page, offset + torch.arange(part.shape[1], device=x.device)] = part

    if name.endswith("_split"):
        data_bytes = codes.shape[1] + tail.shape[1]
        put(offset * data_bytes, torch.cat([codes, tail], 1))
        put(page_size * data_bytes + offset * (width - data_bytes), scales)
    else:
        put(offset * width, torch.cat([codes, scales, tail], 1))
    return values


def poisoned_pages(shape, dtype, device, gap=0):
    """A cache whose pages lie `gap` bytes apart, and the bytes of which it is a view."""
    size = math.prod(shape[1:]) * dtype.itemsize
    memory = torch.full((shape[0], size + gap), POISON, dtype=torch.uint8, device=device)
    return memory[:, :size].view(dtype).unflatten(1, shape[1:]), memory


def random_slots(tokens, capacity, device, dtype=torch.int64):
    """Different slots, about a fifth of them outside the cache, and which are inside."""
    slots = torch.randperm(capacity, device=device)[:tokens]
    outside = torch.tensor([-1, capacity, -(2**31), 2**31 - 1, 2**32 if dtype == torch.int64 else -2], device=device)
    order = torch.arange(tokens, device=device)
    slots = torch.where(order % 5 == 3, outside[order // 5 % len(outside)], slots)
    return slots.to(dtype), (slots >= 0) & (slots < capacity)


def put_rows(cache, slots, rows):
    """cache[slot] = row, for a cache of any type."""
    bits(cache)[slots.long() // cache.shape[1], slots.long() % cache.shape[1]] = bits(rows)


_CODE_TYPES = {"int8": torch.int8, "fp8": FP8, "mxfp8": FP8}


def key_pages(name, pages, page_size, width, scale_dtype, device):
    """As engines keep them: a page's codes and then its scales, in one buffer."""
    code_bytes = page_size * width // (2 if name == "mxfp4" else 1)
    scale_shape = (page_size, width // 32) if name in formats.MX_TYPES else (page_size,)
    memory, _ = poisoned_pages((pages, code_bytes + math.prod(scale_shape) * scale_dtype.itemsize), torch.uint8, device)
    codes = memory[:, :code_bytes].view(_CODE_TYPES.get(name, torch.uint8)).unflatten(1, (page_size, -1))
    return codes, memory[:, code_bytes:].view(scale_dtype).unflatten(1, scale_shape), memory
