"""One token's attention over a static cache, from the fused q, k and v to the input of `o_proj`, in Triton.

The first kernel normalizes and rotates q and k, stores k and v, and attends to one split of the cache, with the heads
that share it as the rows of one MMA. The second combines the splits. Both can take part in PDL, and the first loads its
first tile while the GEMM before it still runs. So the position, the angles and the cache's earlier tokens must have
been written before a kernel that takes no part in PDL, such as the step's embedding lookup.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from narrows._devices import has_pdl

_TILE = 64
_WARPS = 4
_MMA_ROWS = 16
_MAX_SPLITS = 64
# As many as its registers hold.
_CTAS_PER_SM = 2


class Overlap(NamedTuple):
    """How far the kernels overlap their neighbours. No result depends on it."""

    # Whether each kernel starts while the one before it runs.
    attention_starts_early: bool
    combine_starts_early: bool
    # Whether the attention lets the later kernels start as soon as it has started, or only as it ends.
    releases_early: bool


OVERLAPS = (
    Overlap(True, True, True),
    Overlap(True, True, False),
    Overlap(False, True, True),
    Overlap(False, True, False),
    Overlap(True, False, False),
    Overlap(False, False, False),
)


def decode_attention(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    cos: Tensor,
    sin: Tensor,
    scale: float,
    norms: tuple[Tensor, Tensor, float] | None,
    overlap: Overlap = OVERLAPS[0],
) -> Tensor:
    """Stores the token in the cache, and returns its attention over the tokens up to it, `[B, heads * D]`.

    All tensors are contiguous. D is a power of two from 16 to 128.

    Args:
        qkv: 16-bit floats `[B, (heads + 2 * kv_heads) * D]`.
        keys: `[B, kv_heads, length, D]`, of the same type.
        values: The same.
        position: `[1]`, the token's place in every sequence.
        cos: `[length, D]`, for a NeoX-style rotation.
        sin: The same.
        scale: Of the logits.
        norms: The weights `[D]` of RMSNorms of q and of k, and their epsilon.
        overlap: Counts only on a GPU with PDL.
    """
    batch, kv_heads, length, width = keys.shape
    heads = qkv.shape[1] // width - 2 * kv_heads
    group, splits = heads // kv_heads, _count_splits(batch * kv_heads, length, qkv.device)
    partial = qkv.new_empty(batch, heads, splits, width, dtype=torch.float32)
    lse, out = partial.new_empty(batch, heads, splits), qkv.new_empty(batch, heads * width)
    q_weight, k_weight, eps = norms or (None, None, 0.0)
    pdl = has_pdl(qkv.device)
    launch = {"WIDTH": width, "SPLITS": splits, "PDL": pdl, "num_warps": _WARPS, "num_stages": 1}
    _attend_split[splits, kv_heads, batch](
        *(qkv, keys, values, position, cos, sin, q_weight, k_weight, partial, lse),
        *(length, eps, scale * math.log2(math.e), int(overlap.releases_early)),
        GROUP=group,
        ROWS=max(_MMA_ROWS, triton.next_power_of_2(group)),
        TILE=_TILE,
        launch_pdl=pdl and overlap.attention_starts_early,
        **launch,
    )
    _combine[batch * heads,](partial, lse, out, launch_pdl=pdl and overlap.combine_starts_early, **launch)
    return out


def _count_splits(work_items: int, length: int, device: torch.device) -> int:
    """A power of two."""
    processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4
    wanted = min(_CTAS_PER_SM * processors // work_items, 2 * triton.cdiv(length, _TILE) - 1, _MAX_SPLITS)
    return 1 << max(int(wanted), 1).bit_length() - 1


@triton.jit
def _rotation(cos, sin, weight, WIDTH: tl.constexpr):
    """What to multiply a channel by, and what its partner in the other half, with a norm's weight folded in."""
    channel = tl.arange(0, WIDTH)
    own = tl.load(cos + channel).to(tl.float32)
    other = tl.load(sin + channel).to(tl.float32) * tl.where(channel < WIDTH // 2, -1.0, 1.0)
    if weight is not None:
        own *= tl.load(weight + channel).to(tl.float32)
        other *= tl.load(weight + (channel + WIDTH // 2) % WIDTH).to(tl.float32)
    return own[None, :], other[None, :]


@triton.jit
def _rotate(heads, partners, own, other, eps, NORMALIZE: tl.constexpr):
    x = heads.to(tl.float32)
    y = x * own + partners.to(tl.float32) * other
    if NORMALIZE:
        y *= tl.rsqrt(tl.sum(x * x, 1) / x.shape[1] + eps)[:, None]
    return y.to(heads.dtype)


@triton.jit(do_not_specialize=["releases_early"])
def _attend_split(
    qkv,
    keys,
    values,
    position,
    cos,
    sin,
    q_weight,
    k_weight,
    partial,
    lse,
    length,
    eps,
    log2_scale,
    releases_early,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Split s takes the tiles s, s + SPLITS and so on, so the work is even at any position."""
    if PDL and releases_early != 0:
        gdc_launch_dependents()
    split, kv_head, sequence, kv_heads = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(1)
    row, channel = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    past = tl.load(position).to(tl.int32)
    cache_offset = (sequence * kv_heads + kv_head).to(tl.int64) * length * WIDTH
    keys += cache_offset
    values += cache_offset
    start = split * TILE
    token = start + tl.arange(0, TILE)[:, None]
    k = tl.load(keys + token * WIDTH + channel, token < past, 0.0)
    v = tl.load(values + token * WIDTH + channel, token < past, 0.0)
    q_own, q_other = _rotation(cos + past * WIDTH, sin + past * WIDTH, q_weight, WIDTH)
    k_own, k_other = _rotation(cos + past * WIDTH, sin + past * WIDTH, k_weight, WIDTH)

    if PDL:
        gdc_wait()
    qkv += sequence * kv_heads * (GROUP + 2) * WIDTH
    # The rows that pad the MMA repeat the last head.
    q_heads = qkv + (kv_head * GROUP + tl.minimum(row, GROUP - 1))[:, None] * WIDTH
    k_head = qkv + (kv_heads * GROUP + kv_head) * WIDTH
    # Every load comes before the first reduction, whose barrier would hold the later ones back.
    partner = (channel + WIDTH // 2) % WIDTH
    q, q_partners = tl.load(q_heads + channel), tl.load(q_heads + partner)
    new_k, k_partners = tl.load(k_head + channel), tl.load(k_head + partner)
    new_v = tl.load(k_head + kv_heads * WIDTH + channel)
    q = _rotate(q, q_partners, q_own, q_other, eps, q_weight is not None)
    new_k = _rotate(new_k, k_partners, k_own, k_other, eps, k_weight is not None)

    best = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, WIDTH), tl.float32)
    while start <= past:
        token = start + tl.arange(0, TILE)[:, None]
        logits = tl.dot(q, tl.trans(tl.where(token == past, new_k, k))) * log2_scale
        logits = tl.where(start + tl.arange(0, TILE)[None, :] <= past, logits, float("-inf"))
        new_best = tl.maximum(best, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - new_best[:, None]), tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), tl.where(token == past, new_v, v), out * decay[:, None])
        best = new_best
        start += SPLITS * TILE
        token += SPLITS * TILE
        k = tl.load(keys + token * WIDTH + channel, token < past, 0.0)
        v = tl.load(values + token * WIDTH + channel, token < past, 0.0)

    if PDL:
        gdc_launch_dependents()
    total = tl.where(total == 0, 1.0, total)  # A split without tokens gets zeros and a log-sum-exp of -inf.
    result = ((sequence * kv_heads + kv_head) * GROUP + row) * SPLITS + split
    tl.store(partial + result[:, None] * WIDTH + channel, out / total[:, None], row[:, None] < GROUP)
    tl.store(lse + result, best + tl.log2(total), row < GROUP)
    if split == SPLITS - 1:
        tl.store(keys + past * WIDTH + channel, new_k)
        tl.store(values + past * WIDTH + channel, new_v)


@triton.jit
def _combine(partial, lse, out, WIDTH: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr):
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    head, channel = tl.program_id(0), tl.arange(0, WIDTH)
    result = head * SPLITS + tl.arange(0, SPLITS)
    parts = tl.load(partial + result[:, None] * WIDTH + channel[None, :])
    sums = tl.load(lse + result)
    weights = tl.exp2(sums - tl.max(sums, 0))
    combined = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * WIDTH + channel, combined.to(out.dtype.element_ty))
