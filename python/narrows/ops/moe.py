"""Mixture of experts: the choice of each token's experts, and their weighted sum."""

import math
from typing import Any

from torch import Tensor

from narrows._native import library, real, traceable
from narrows.ops.weight import QuantizedWeight, weight_arguments


def _empty_output(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@traceable(
    "fused_moe(Tensor x, Tensor w_gate_up, SymInt[] gate_up_descriptor, Tensor w_down, SymInt[] down_descriptor, "
    "Tensor topk_weights, Tensor topk_ids, float swiglu_limit) -> Tensor",
    _empty_output,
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

    Both projections quantize their input as `linear` does. Runs repeat bit for bit, and no gradient flows through it.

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
