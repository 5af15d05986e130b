"""Cases of `compress_kv`, with a ring for each request.

Few tokens are a decode step in which every request finishes a group, and many are one prompt from its start.
"""

from functools import partial

import torch
from torch import Tensor

from narrows._ops.compressor import compress_kv
from narrows.bench._formulas import normalize
from narrows.bench._memory_bound import MemoryBoundCases, Work

_COLUMNS = 512
_MAX_REQUESTS = 64
_LEAST_RING = 32
# Sums have no fixed order, which moves a last bit now and then.
_LIMIT = 1e-2


def _pool(members: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`members` is `[groups, tokens, 2W]`. With overlap, the previous group's tokens come first."""
    values, logits = members.chunk(2, -1)
    if bias is not None:
        logits = logits + bias.repeat(members.shape[1] // len(bias), 1)
    if values.shape[-1] > _COLUMNS:
        half = members.shape[1] // 2
        values, logits = (torch.cat([x[:, :half, :_COLUMNS], x[:, half:, _COLUMNS:]], 1) for x in (values, logits))
    return normalize((values * logits.softmax(1)).sum(1).bfloat16(), weight).bfloat16()


def _decode(
    ratio: int, rows: Tensor, weight: Tensor, offsets: Tensor, starts: Tensor, *others: Tensor
) -> tuple[Tensor, ...]:
    state, table, *bias = others
    members, ring = ratio * rows.shape[1] // (2 * _COLUMNS), state.shape[1]
    old = state[table, (starts[:, None] + torch.arange(1 - members, 0, device=rows.device)) % ring]
    latent = _pool(torch.cat([old, rows[:, None]], 1), weight, bias[0] if bias else None)
    state[table[:, 0], starts % ring] = rows
    return latent, starts + 1 - ratio, offsets[1:] - 1


def _prefill(
    ratio: int, rows: Tensor, weight: Tensor, offsets: Tensor, starts: Tensor, *others: Tensor
) -> tuple[Tensor, ...]:
    state, table, *bias = others
    groups = rows.unflatten(0, (-1, ratio))
    if rows.shape[1] > 2 * _COLUMNS:
        absent = torch.zeros_like(groups[:1])
        absent[..., 2 * _COLUMNS :] = -torch.inf
        groups = torch.cat([torch.cat([absent, groups[:-1]]), groups], 1)
    latent = _pool(groups, weight, bias[0] if bias else None)
    state[table[0]] = rows[-state.shape[1] :]
    firsts = torch.arange(0, len(rows), ratio, dtype=torch.int32, device=rows.device)
    lasts, pad = firsts + offsets[0] + ratio - 1, torch.nn.functional.pad
    return pad(latent, (0, 0, 0, 1)), pad(firsts + starts, (0, 1), value=-1), pad(lasts, (0, 1), value=-1)


def _common(x: Tensor, start: int) -> list[Tensor]:
    """The norm's weight, cu_seqlens_q and start_positions."""
    decodes = len(x) <= _MAX_REQUESTS
    offsets = torch.arange(0, len(x) + 1, 1 if decodes else len(x), dtype=torch.int32, device=x.device)
    return [torch.randn_like(x[0, :_COLUMNS]), offsets, torch.full_like(offsets[1:], start if decodes else 0)]


def _plain(x: Tensor) -> Work:
    def formula(x: Tensor, weight: Tensor, offsets: Tensor, starts: Tensor) -> tuple[Tensor, ...]:
        rows = torch.arange(len(x), dtype=torch.int32, device=x.device)
        return normalize(x, weight).bfloat16(), rows + (starts - offsets[:-1]), rows

    return Work(partial(compress_kv, ratio=1), formula, [x, *_common(x, 1000)], x.nbytes, _LIMIT)


def _gated(ratio: int, biased: bool, x: Tensor) -> Work:
    width = x.shape[1]
    members = ratio * width // _COLUMNS
    rows = torch.cat([x, torch.randn_like(x)], 1).float()
    weight, offsets, starts = _common(x, 10 * ratio - 1)
    state = torch.randn(len(starts), max(members, _LEAST_RING), 2 * width, device=x.device)
    table = torch.randperm(len(starts), dtype=torch.int32, device=x.device)[:, None]
    bias = [torch.randn(ratio, width, device=x.device)] if biased else []

    def ours(rows: Tensor, weight: Tensor, offsets: Tensor, starts: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        kv, gate = rows.chunk(2, 1)
        return compress_kv(kv, weight, offsets, starts, gate, *others, ratio=ratio, overlap=width > _COLUMNS)

    if len(x) <= _MAX_REQUESTS:
        formula, state_bytes = _decode, rows.nbytes + len(x) * (members - 1) * 2 * _COLUMNS * state.itemsize
    else:
        formula, state_bytes = _prefill, state.nbytes
    inputs = [rows, weight, offsets, starts, state, table, *bias]
    return Work(ours, partial(formula, ratio), inputs, rows.nbytes + state_bytes, _LIMIT)


_WIDTHS = {"r1": _COLUMNS, "r2": _COLUMNS, "r4_overlap": 2 * _COLUMNS, "r128": _COLUMNS}
CASES = MemoryBoundCases(
    {
        "compress_kv/r1": _plain,
        "compress_kv/r2": partial(_gated, 2, False),
        "compress_kv/r4_overlap": partial(_gated, 4, True),
        "compress_kv/r128": partial(_gated, 128, True),
    },
    widths={f"compress_kv/{name}": width for name, width in _WIDTHS.items()},
)
