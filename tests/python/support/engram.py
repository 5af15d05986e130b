"""Random arguments of the Engram operators, and calls that are checked against Python's integers and float64."""

import itertools

import torch

import narrows
from support.residual import assert_rounded
from support.tensors import FP8, activations, assert_same, poisoned_allocations

VOCABULARY = 99092


PAD_ID = 2


TABLES = [
    (torch.int8, torch.float32),
    (FP8, torch.uint8),
    (torch.int8, torch.float8_e8m0fnu),
    (FP8, torch.float32),
    (torch.bfloat16, None),
]


def draw_hash(lengths, device, buckets=(2, 3, 8), dtype=torch.int64, padding=0):
    """Products come close to 2^63, and a layer's sizes to 2^31. About one id in ten is a barrier."""
    layers, grams, heads = buckets
    tensors = [
        torch.randint(-VOCABULARY // 10, VOCABULARY, (sum(lengths) + padding,), dtype=dtype),
        torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32),
        torch.randint(2**63 // VOCABULARY, (layers, grams + 1)),
        torch.randint(1, 2**31 // (grams * heads), buckets, dtype=torch.int32),
        torch.randint(-VOCABULARY // 10, VOCABULARY, (len(lengths), grams), dtype=dtype),
    ]
    return [tensor.to(device) for tensor in tensors]


def rows_of_token(newest_first, multipliers, sizes, pad_id):
    visible = list(itertools.takewhile(lambda token: token >= 0, newest_first))
    products = [token * factor for token, factor in zip(visible + [pad_id] * 8, multipliers, strict=False)]
    hashes = list(itertools.accumulate(products, int.__xor__))[1:]
    rests = [value % size for value, heads in zip(hashes, sizes, strict=True) for size in heads]
    return list(map(int.__add__, rests, itertools.accumulate(itertools.chain([0], *sizes))))


def check_hash(ids, starts, multipliers, sizes, history=None, pad_id=PAD_ID):
    with poisoned_allocations():
        got = narrows.engram_hash(ids, starts, multipliers, sizes, history, pad_id=pad_id)
    layers = list(zip(multipliers.tolist(), sizes.tolist(), strict=True))
    want = torch.full((len(ids), len(sizes), sizes[0].numel()), -1, dtype=torch.int32)
    for request, (first, last) in enumerate(itertools.pairwise(starts.tolist())):
        seen = [] if history is None else history[request].tolist()
        for row, token in enumerate(ids[first:last].tolist(), first):
            seen.append(token)
            want[row] = torch.tensor([rows_of_token(seen[:-9:-1], *layer, pad_id) for layer in layers])
    assert_same(got.cpu(), want)
    return got


def draw_table(rows, width, types, device):
    """Every bit pattern occurs, but for the float32 scales."""
    table_type, scale_type = types
    table = torch.randint(256, (rows, width * table_type.itemsize), dtype=torch.uint8, device=device).view(table_type)
    if scale_type is None:
        return [table]
    if scale_type == torch.float32:
        return [table, torch.randn(rows, width // 32, device=device)]
    return [table, torch.randint(256, (rows, width // 32), dtype=torch.uint8, device=device).view(scale_type)]


def check_lookup(ids, table, scales=None):
    with poisoned_allocations():
        got = narrows.engram_lookup(ids, table, scales)
    ids, want = ids.cpu().long(), table.cpu()
    if scales is not None:
        factors = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).cpu().double()
        want = (want.double() * factors.repeat_interleave(32, 1)).float().bfloat16()
    want = torch.cat([want, want.new_zeros(1, table.shape[1])])
    assert_same(got.cpu(), want[torch.where((ids >= 0) & (ids < len(table)), ids, -1)])
    return got


def draw_gate(shape, device, dtype=torch.bfloat16):
    """The key and the value are columns of one matrix, and the key resembles the residual or its opposite."""
    tokens, streams, width = shape
    residual, weight = activations(shape, device, dtype), torch.rand(streams, width, device=device) + 0.5
    projected = activations((tokens, streams + 1, width), device, dtype)
    projected[:, :streams] += residual * torch.randn(tokens, streams, 1, device=device) / width**0.5
    return [residual, projected[:, :streams], projected[:, streams], weight, torch.rand(tokens, device=device) < 0.8]


def check_gate(residual, key, value, weight, mask=None, eps=1e-20):
    with poisoned_allocations():
        got = narrows.engram_gate(residual, key, value, weight, mask, eps=eps)
    x, k = (torch.nn.functional.rms_norm(t.double(), t.shape[-1:], eps=eps) for t in (residual, key))
    z = (x * weight * k).sum(2, keepdim=True) / x.shape[2] ** 0.5
    want = residual + (torch.where(z < 0, -1, 1) * z.abs().clamp(min=1e-6).sqrt()).sigmoid() * value[:, None]
    if mask is not None:
        want = torch.where(mask[:, None, None], want, residual)
    # Near z = 0, the root magnifies the last bits of a float32 sum.
    assert_rounded(got, want, residual.dtype, torch.where(z.abs() < 1e-2, 1e-3, 1e-5))
    return got
