"""Cases of the Engram operators at DeepSeek V4.1's sizes, with tables in the device's own memory."""

from functools import partial

import torch
from torch import Tensor

from narrows._ops.engram import engram_gate, engram_hash, engram_lookup
from narrows.bench import _shapes
from narrows.bench._hyper_connections import random_streams, relative_error
from narrows.bench._memory_bound import MemoryBoundCases, Work

_LAYERS, _LONGEST, _HEADS = 2, 4, 8
TOKEN_ROWS = (_LONGEST - 1) * _HEADS
WIDTH = 256
_GROUP = 32
_VOCABULARY = 99092
_PAD_ID = 2
_MAX_REQUESTS = 64
_GATE_LIMIT = 1e-3


def _hash_formula(ids: Tensor, starts: Tensor, multipliers: Tensor, sizes: Tensor, history: Tensor) -> Tensor:
    tokens = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
    request = (torch.bucketize(tokens, starts, right=True) - 1).clamp(0, len(history) - 1)
    place = tokens - starts[request]
    hidden = ids < 0
    hashes = [torch.where(hidden, _PAD_ID, ids)[:, None] * multipliers[:, 0]]
    for back in range(1, _LONGEST):
        older = torch.where(
            back <= place, ids[(tokens - back).clamp(min=0)], history[request, (place - back).clamp(max=-1)]
        )
        hidden = hidden | (older < 0)
        hashes.append(hashes[-1] ^ torch.where(hidden, _PAD_ID, older)[:, None] * multipliers[:, back])
    rows = (torch.stack(hashes[1:], 2)[..., None] % sizes).flatten(2) + sizes.flatten(1).cumsum(1) - sizes.flatten(1)
    return torch.where((tokens < starts[-1])[:, None, None], rows, -1).int()


def _hash(x: Tensor) -> Work:
    draw = partial(torch.randint, device=x.device)
    requests = min(len(x), _MAX_REQUESTS)
    inputs = [
        draw(_VOCABULARY, (len(x),)),
        torch.arange(requests + 1, dtype=torch.int32, device=x.device) * (len(x) // requests),
        draw(2**63 // _VOCABULARY, (_LAYERS, _LONGEST)),
        draw(16_000_000, 16_001_000, (_LAYERS, _LONGEST - 1, _HEADS), dtype=torch.int32),
        draw(_VOCABULARY, (requests, _LONGEST - 1)),
    ]
    return Work(partial(engram_hash, pad_id=_PAD_ID), _hash_formula, inputs, sum(tensor.nbytes for tensor in inputs))


def random_table(name: str, rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Codes and scales: "int8" has float32 scales, and "fp8" has E8M0."""
    codes = torch.randint(-128, 128, (rows, WIDTH), dtype=torch.int8, device=device)
    if name == "int8":
        return codes, torch.rand(rows, WIDTH // _GROUP, device=device)
    exponents = torch.randint(112, 128, (rows, WIDTH // _GROUP), dtype=torch.uint8, device=device)
    return codes.bitwise_and_(-2).view(torch.float8_e4m3fn), exponents  # No even code is NaN.


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    if scales.dtype == torch.uint8:
        scales = (scales.int() << 23).view(torch.float32)
    return (codes.float().view(*scales.shape, _GROUP) * scales[..., None]).view(codes.shape).bfloat16()


def _lookup_formula(ids: Tensor, table: Tensor, scales: Tensor) -> Tensor:
    rows = ids.clamp(0, len(table) - 1)
    return torch.where((rows == ids)[..., None], decode(table[rows], scales[rows]), 0)


def _lookup(name: str, x: Tensor) -> Work:
    """Each row is fetched once, in random order."""
    rows = len(x) * TOKEN_ROWS
    ids = torch.randperm(rows, dtype=torch.int32, device=x.device).view(-1, TOKEN_ROWS)
    inputs = [ids, *random_table(name, rows, x.device)]
    return Work(engram_lookup, _lookup_formula, inputs, sum(tensor.nbytes for tensor in inputs))


def _gate_formula(residual: Tensor, key: Tensor, value: Tensor, weight: Tensor) -> Tensor:
    x, k = residual.float(), key.float()
    z = (x * weight * k).sum(2) * (x.square().mean(2) + 1e-20).rsqrt() * (k.square().mean(2) + 1e-20).rsqrt()
    gate: Tensor = (z.abs() * x.shape[2] ** -0.5).clamp(min=1e-6).sqrt().copysign(z).sigmoid()
    return (x + gate[..., None] * value[:, None]).to(residual.dtype)


def _gate(x: Tensor) -> Work:
    inputs = [random_streams(x), random_streams(x), x, random_streams(x[:1])[0].float()]
    nbytes = sum(tensor.nbytes for tensor in inputs)
    return Work(engram_gate, _gate_formula, inputs, nbytes, _GATE_LIMIT, relative_error)


CASES = MemoryBoundCases(
    {
        "engram_hash/v41": _hash,
        "engram_lookup/int8": partial(_lookup, "int8"),
        "engram_lookup/fp8": partial(_lookup, "fp8"),
        "engram_gate/bfloat16": _gate,
    },
    widths={
        "engram_hash/v41": _LAYERS * TOKEN_ROWS,
        "engram_lookup/int8": TOKEN_ROWS * WIDTH,
        "engram_lookup/fp8": TOKEN_ROWS * WIDTH,
        "engram_gate/bfloat16": _shapes.STREAM_WIDTH,
    },
)
