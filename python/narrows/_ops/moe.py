"""Mixture of experts: the choice of each token's experts, and their weighted sum."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._native import flag, integer, library, real
from narrows._ops.dispatch import traceable
from narrows._ops.weight import QuantizedWeight, weight_arguments

_MAX_TOP_K = 32


class Routing(NamedTuple):
    """float32 and int32 `[T, top_k]`, as `fused_moe` takes them."""

    topk_weights: Tensor
    topk_ids: Tensor


def _empty_routing(logits: Tensor, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    # The library refuses a top_k that is out of range, which must not be allocated first.
    shape = (*logits.shape[:1], top_k if 0 <= top_k <= _MAX_TOP_K else 0)
    return logits.new_empty(*shape, dtype=torch.float32), logits.new_empty(*shape, dtype=torch.int32)


@traceable(
    "moe_route(Tensor logits, int top_k, Tensor? bias, Tensor? image_bias, Tensor? image_mask, Tensor? token_ids, "
    "Tensor? hash_table, str scoring, bool normalize, float scale, int num_groups, int top_groups, str group_score) "
    "-> (Tensor, Tensor)",
    _empty_routing,
)
def _moe_route(logits: Tensor, top_k: int, *rest: Any) -> tuple[Tensor, Tensor]:
    routing = _empty_routing(logits, top_k)
    library.moe_route(logits, top_k, *rest, *routing)
    return routing


def moe_route(
    logits: Tensor,
    bias: Tensor | None = None,
    image_bias: Tensor | None = None,
    image_mask: Tensor | None = None,
    token_ids: Tensor | None = None,
    hash_table: Tensor | None = None,
    *,
    top_k: int,
    scoring: str = "softmax",
    normalize: bool = True,
    scale: float = 1.0,
    num_groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2_sum",
) -> Routing:
    """Chooses each token's `top_k` experts by score plus bias, the best first, and weighs them by their scores.

    Ties go to the lower expert. A row with NaN still gets different, valid experts.

    Args:
        logits: The router's output, a float `[T, E]` with E at most 2048.
        bias: float32 `[E]`. It steers the choice, and never the weights.
        image_bias: float32 `[E]`, which replaces `bias` in the rows of `image_mask`.
        image_mask: bool `[T]`.
        token_ids: int32 or int64 `[T]`. With it, every row but an image's takes its experts from `hash_table`.
        hash_table: int32 `[V, top_k]`. A token id or an entry that is out of range gives id -1 and weight 0.
        top_k: 1 to 32.
        scoring: "softmax", "sigmoid" or "sqrt_softplus".
        normalize: Whether to divide the weights by their sum.
        scale: Multiplies the weights at the end.
        num_groups: Equal groups of consecutive experts.
        top_groups: How many of the best groups the experts may come from.
        group_score: What a group is worth: "top2_sum" for its two best experts together, or "max" for its best.
    """
    tensors = (bias, image_bias, image_mask, token_ids, hash_table)
    weighing = (str(scoring), flag("normalize", normalize), real("scale", scale))
    groups = (integer("num_groups", num_groups), integer("top_groups", top_groups), str(group_score))
    return Routing(*_moe_route(logits, integer("top_k", top_k), *tensors, *weighing, *groups))


def _empty_output(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


@traceable(
    "fused_moe(Tensor x, Tensor w_gate_up, SymInt[] gate_up_descriptor, Tensor w_down, SymInt[] down_descriptor, "
    "Tensor topk_weights, Tensor topk_ids, float swiglu_limit) -> Tensor",
    _empty_output,
    internal=["w_gate_up", "w_down"],
)
def _fused_moe(x: Tensor, *rest: Any) -> Tensor:
    out = _empty_output(x)
    library.fused_moe(x, *rest, out)
    return out


def fused_moe(
    x: Tensor,
    w_gate_up: QuantizedWeight,
    w_down: QuantizedWeight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    swiglu_limit: float | None = None,
) -> Tensor:
    """Returns each token's weighted sum of down(silu(gate(x)) · up(x)) over its experts, in the shape and type of `x`.

    Both projections quantize their input as `linear` does. Runs repeat bit for bit.

    Args:
        x: A float `[T, H]`.
        w_gate_up: `[E, 2I, H]`, the gate's rows first, in any scheme but "w8a8_static".
        w_down: `[E, H, I]`, likewise.
        topk_weights: A float `[T, k]`, used as given.
        topk_ids: int32 or int64 `[T, k]`. An id outside 0 to E - 1 adds nothing, and a repeated one counts each time.
        swiglu_limit: A positive L: the gate is at most L, and the up projection within ±L.
    """
    return _fused_moe(
        x,
        *weight_arguments("fused_moe: w_gate_up", w_gate_up),
        *weight_arguments("fused_moe: w_down", w_down),
        topk_weights,
        topk_ids,
        math.inf if swiglu_limit is None else real("swiglu_limit", swiglu_limit),
    )
