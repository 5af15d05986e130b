"""A softmax router for decoding, as two Triton kernels that take part in PDL.

For a few tokens cuBLAS gives the gate's GEMM to two SMs, and it breaks the PDL chain between the norm and the experts.
Here it is split along K, each CTA loads its weights while the norm runs, and the top-k kernel adds the partial sums.
"""

import torch
from torch import Tensor
from vllm.triton_utils import tl, triton

from narrows._devices import has_pdl

_MAX_TOKENS, _MAX_EXPERTS, _MAX_HIDDEN = 256, 256, 8192
_BLOCK_TOKENS, _BLOCK_EXPERTS, _K_PARTITIONS = 16, 32, 8


def can_route(x: Tensor, gate: Tensor) -> bool:
    fits = 0 < x.shape[0] <= _MAX_TOKENS and gate.shape[0] <= _MAX_EXPERTS and x.shape[-1] <= _MAX_HIDDEN
    are_16_bit = x.dtype == gate.dtype and x.dtype in (torch.bfloat16, torch.float16)
    return fits and are_16_bit and x.shape[1:] == gate.shape[1:] and x.is_contiguous() and gate.is_contiguous()


def route(
    x: Tensor, gate: Tensor, padding: Tensor | None, *, top_k: int, normalize: bool, round_logits: bool
) -> tuple[Tensor, Tensor]:
    """The weights and ids that `moe_route` gives for x · gateᵀ, which `round_logits` rounds to the type of `x`.

    The rows that are true in `padding` get the id -1.
    """
    (tokens, hidden), experts = x.shape, gate.shape[0]
    partials = x.new_empty(tokens, _K_PARTITIONS, experts, dtype=torch.float32)
    weights, ids = x.new_empty(tokens, top_k, dtype=torch.float32), x.new_empty(tokens, top_k, dtype=torch.int32)
    pdl = has_pdl(x.device)
    common = {"experts": experts, "k_partitions": _K_PARTITIONS, "pdl": pdl, "launch_pdl": pdl}
    block_k = max(16, triton.next_power_of_2(triton.cdiv(hidden, _K_PARTITIONS)))
    grid = (triton.cdiv(tokens, _BLOCK_TOKENS), triton.cdiv(experts, _BLOCK_EXPERTS), _K_PARTITIONS)
    _gate_kernel[grid](x, gate, partials, tokens, hidden, _BLOCK_TOKENS, _BLOCK_EXPERTS, block_k, **common)
    logits_type = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}[x.dtype] if round_logits else tl.float32
    blocks = triton.next_power_of_2(experts), triton.next_power_of_2(top_k)
    _top_k_kernel[(tokens,)](
        partials, padding, weights, ids, top_k, normalize, logits_type, *blocks, num_warps=1, **common
    )
    return weights, ids


@triton.jit(do_not_specialize=["tokens"])  # type: ignore[untyped-decorator]
def _gate_kernel(
    x: tl.tensor,
    gate: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    hidden: tl.constexpr,
    block_tokens: tl.constexpr,
    block_experts: tl.constexpr,
    block_k: tl.constexpr,
    experts: tl.constexpr,
    k_partitions: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    if pdl:
        tl.extra.cuda.gdc_launch_dependents()
    token = tl.program_id(0) * block_tokens + tl.arange(0, block_tokens)[:, None]
    expert = tl.program_id(1) * block_experts + tl.arange(0, block_experts)[None, :]
    k = tl.program_id(2) * block_k + tl.arange(0, block_k)
    b = tl.load(gate + expert * hidden + k[:, None], (expert < experts) & (k[:, None] < hidden), 0.0)
    if pdl:
        tl.extra.cuda.gdc_wait()
    a = tl.load(x + token * hidden + k[None, :], (token < tokens) & (k[None, :] < hidden), 0.0)
    place = (token * k_partitions + tl.program_id(2)) * experts + expert
    tl.store(partials + place, tl.dot(a, b), (token < tokens) & (expert < experts))


@triton.jit  # type: ignore[untyped-decorator]
def _top_k_kernel(
    partials: tl.tensor,
    padding: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    top_k: tl.constexpr,
    normalize: tl.constexpr,
    logits_type: tl.constexpr,
    block_experts: tl.constexpr,
    block_top_k: tl.constexpr,
    experts: tl.constexpr,
    k_partitions: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """One warp routes a token."""
    if pdl:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    token, expert, rank = tl.program_id(0), tl.arange(0, block_experts), tl.arange(0, block_top_k)
    rows = token * k_partitions + tl.arange(0, k_partitions)[:, None]
    parts = tl.load(partials + rows * experts + expert[None, :], expert[None, :] < experts, 0.0)
    is_padding = False if padding is None else tl.load(padding + token)
    logits = tl.sum(parts, 0).to(logits_type).to(tl.float32)

    # A warp reduces integers in one instruction. No logit, not even NaN, gets the key of an unavailable expert.
    unavailable: tl.constexpr = -(2**31)
    keys = tl.where(
        expert < experts, tl.maximum(_flip_negative(logits.to(tl.int32, bitcast=True)), unavailable + 1), unavailable
    )
    chosen, chosen_keys = tl.zeros([block_top_k], tl.int32), tl.zeros([block_top_k], tl.int32)
    largest = _to_logit(tl.max(keys))
    for step in tl.static_range(top_k):
        best_key = tl.max(keys)
        best = tl.min(tl.where(keys == best_key, expert, block_experts))
        keys = tl.where(expert == best, unavailable, keys)
        chosen, chosen_keys = tl.where(rank == step, best, chosen), tl.where(rank == step, best_key, chosen_keys)

    scores = tl.where(rank < top_k, tl.exp(_to_logit(chosen_keys) - largest), 0.0)
    total = tl.sum(scores) if normalize else tl.sum(tl.where(expert < experts, tl.exp(logits - largest), 0.0))
    tl.store(weights + token * top_k + rank, tl.where(is_padding, 0.0, scores / total), rank < top_k)
    tl.store(ids + token * top_k + rank, tl.where(is_padding, -1, chosen), rank < top_k)


@triton.jit  # type: ignore[untyped-decorator]
def _flip_negative(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer of the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit  # type: ignore[untyped-decorator]
def _to_logit(key: tl.tensor) -> tl.tensor:
    return _flip_negative(key).to(tl.float32, bitcast=True)
