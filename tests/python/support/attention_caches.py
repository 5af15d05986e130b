"""Attention caches, put together byte by byte, and the values that they hold. Nothing here calls narrows."""

from typing import NamedTuple

import torch

from support import formats
from support.cache import ATTENTION_FORMATS
from support.tensors import FP8


class Record(NamedTuple):
    dims: int
    coded_dims: int
    group: int
    codes: str
    scales: str


FORMATS = list(ATTENTION_FORMATS)
_DATA_BYTES = {"v4_fp8_split": 576, "v41_fp8_split": 512, "v41_fp4_split": 256}


def record_of(name):
    codes, scales = ("mxfp4", "fp8") if "fp4" in name else ("fp8", "float32" if name == "v32_fp8" else "e8m0")
    return Record(*ATTENTION_FORMATS[name][:3], codes, scales)


def _bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def assemble(name, codes, scales, tail):
    """Tokens `[n, W]`, each with its parts together, and their bfloat16 values. `scales` are numbers to round."""
    record = record_of(name)
    if record.scales == "e8m0":
        stored = (scales.log2().round() + 127).to(torch.uint8)
    else:
        stored = scales.to(FP8 if record.scales == "fp8" else torch.float32)
    factors = stored.double() if record.scales == "float32" else formats.decode(stored, record.scales)
    values = (formats.decode(codes, record.codes) * factors.repeat_interleave(record.group, -1)).float().bfloat16()
    ignored = codes.new_full((len(codes), int(name == "v4_fp8_split")), 255)
    parts = [codes, stored, tail] if name == "v32_fp8" else [codes, tail, stored, ignored]
    return torch.cat([_bytes(part) for part in parts if part.shape[1]], 1), torch.cat([values, tail], 1)


def random_tokens(name, count, device):
    """As `assemble`, with values of about unit size and scales that differ from group to group."""
    record = record_of(name)
    scales = torch.rand(count, record.coded_dims // record.group, device=device).mul(2).exp2()
    tail = torch.randn(count, record.dims - record.coded_dims, device=device).bfloat16()
    if record.codes == "mxfp4":
        return assemble(name, torch.randint(256, (count, 256), dtype=torch.uint8, device=device), scales / 6, tail)
    codes = torch.randn(count, record.coded_dims, device=device).mul(32).to(FP8)
    return assemble(name, _bytes(codes), scales / 64, tail)


def arrange(name, pages):
    """Pages `[blocks, P, W]` of whole tokens in the order of bytes that the format gives them."""
    if name is None or not name.endswith("_split"):
        return pages
    data_bytes = _DATA_BYTES[name]
    return torch.cat([pages[..., :data_bytes].flatten(1), pages[..., data_bytes:].flatten(1)], 1).view(pages.shape)


def spaced(cache, gap):
    """The same values with `gap` elements of NaN before each index of axis 0."""
    size = cache.shape[1:].numel()
    buffer = cache.new_full((len(cache), gap + size), torch.nan if cache.is_floating_point() else 255)
    buffer[:, gap:] = cache.flatten(1)
    return buffer[:, gap:].view(cache.shape)


def decode_pages(name, pages):
    """The bfloat16 values `[blocks * P, D]` of a cache `[blocks, P, W]`."""
    record, (blocks, size, width) = record_of(name), pages.shape
    if name.endswith("_split"):
        data, scales = pages.flatten(1).tensor_split([size * _DATA_BYTES[name]], 1)
        scale_bytes = width - _DATA_BYTES[name]
        pages = torch.cat([data.view(blocks, size, _DATA_BYTES[name]), scales.view(blocks, size, scale_bytes)], 2)
    code_bytes, groups = record.coded_dims // (2 if "fp4" in name else 1), record.coded_dims // record.group
    codes, rest = pages.flatten(0, 1).tensor_split([code_bytes], 1)
    if record.scales == "float32":
        factors, tail = rest[:, :16].contiguous().view(torch.float32).double(), rest[:, 16:]
    else:
        tail, scales = rest.tensor_split([2 * (record.dims - record.coded_dims)], 1)
        factors = formats.decode(scales[:, :groups], record.scales)
    values = (formats.decode(codes, record.codes) * factors.repeat_interleave(record.group, -1)).float().bfloat16()
    return torch.cat([_bytes(values), tail], 1).view(torch.bfloat16)
