"""Mixture of experts: the choice of each token's experts, and their weighted sum."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._native import flag, integer, library, real
from narrows._ops.dispatch import traceable
from narrows._ops.host_weight import HostWeight
from narrows._ops.linear import gemm_operands
from narrows._ops.quantize import Quantized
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


_EXPERTS = (
    "Tensor x, Tensor? x_scale, Tensor w_gate_up, SymInt[] gate_up_descriptor, Tensor w_down, "
    "SymInt[] down_descriptor, Tensor? gate_up_bias, Tensor? down_bias, str activation, float swiglu_limit"
)
_ROUTED = f"{_EXPERTS}, Tensor topk_weights, Tensor topk_ids, bool weights_on_input"
_BATCHED = f"{_EXPERTS}, Tensor counts, int? expected_rows"
_WEIGHTS = ("w_gate_up", "w_down")


def _expert_arguments(
    op: str,
    w_gate_up: QuantizedWeight,
    w_down: QuantizedWeight,
    biases: tuple[Tensor | None, Tensor | None],
    activation: str,
    swiglu_limit: float | None,
) -> tuple[Any, ...]:
    weights = (*weight_arguments(f"{op}: w_gate_up", w_gate_up), *weight_arguments(f"{op}: w_down", w_down))
    return *weights, *biases, str(activation), math.inf if swiglu_limit is None else real("swiglu_limit", swiglu_limit)


def _empty_output(x: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(x, dtype=rest[-1], memory_format=torch.contiguous_format)


@traceable(f"fused_moe({_ROUTED}, ScalarType? out_dtype) -> Tensor", _empty_output, internal=_WEIGHTS)
def _fused_moe(*arguments: Any) -> Tensor:
    out = _empty_output(*arguments)
    library.fused_moe(*arguments[:-1], out)
    return out


@traceable(f"fused_moe_out({_ROUTED}, Tensor(a!) out) -> ()", lambda *_: None, internal=_WEIGHTS)
def _fused_moe_out(*arguments: Any) -> None:
    library.fused_moe(*arguments)


@traceable(f"offloaded_moe({_ROUTED}, ScalarType? out_dtype) -> Tensor", _empty_output, internal=_WEIGHTS)
def _offloaded_moe(*arguments: Any) -> Tensor:
    """For weights in host memory, of which the CPU may run some."""
    out = _empty_output(*arguments)
    library.offloaded_moe(*arguments[:-1], out)
    return out


def fused_moe(
    x: Tensor | Quantized,
    w_gate_up: QuantizedWeight,
    w_down: QuantizedWeight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    swiglu_limit: float | None = None,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    weights_on_input: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | str | None = None,
) -> Tensor:
    """Returns each token's weighted sum of down(activation(gate(x)) · up(x)) over its experts, `[T, H]`.

    Both projections quantize their input as `linear` does. A token has the same bits in any batch, and in every run.

    Args:
        x: A float `[T, H]`, or the `Quantized` that w_gate_up's scheme would make of one.
        w_gate_up: `[E, 2I, H]`, the gate's rows first, in any scheme but "w8a8_static".
        w_down: `[E, H, I]`, likewise.
        topk_weights: A float `[T, k]`, used as given.
        topk_ids: int32 or int64 `[T, k]`. An id outside 0 to E - 1 adds nothing, and a repeated one counts each time.
        swiglu_limit: A positive L: the gate is at most L, and the up projection within ±L.
        activation: "silu", "gelu", "gelu_tanh", or gpt-oss's "swiglu_oai".
        gate_up_bias: A float `[E, 2I]`.
        down_bias: A float `[E, H]`.
        weights_on_input: Whether `topk_weights` multiply each expert's input, as in Llama 4, and not its output.
        out: A contiguous tensor to write and return. It may be `x`.
        out_dtype: The result's type for a quantized `x`. With a float `x`, the result has its type.
    """
    values, scale, dtype = gemm_operands("fused_moe", x, out, out_dtype)
    experts = _expert_arguments("fused_moe", w_gate_up, w_down, (gate_up_bias, down_bias), activation, swiglu_limit)
    arguments = (values, scale, *experts, topk_weights, topk_ids, flag("weights_on_input", weights_on_input))
    if out is None:
        return (_offloaded_moe if isinstance(w_down, HostWeight) else _fused_moe)(*arguments, dtype)
    _fused_moe_out(*arguments, out)
    return out


@traceable(f"batched_moe({_BATCHED}, ScalarType? out_dtype) -> Tensor", _empty_output, internal=_WEIGHTS)
def _batched_moe(*arguments: Any) -> Tensor:
    out = _empty_output(*arguments).zero_()
    library.batched_moe(*arguments[:-1], out)
    return out


@traceable(f"batched_moe_out({_BATCHED}, Tensor(a!) out) -> ()", lambda *_: None, internal=_WEIGHTS)
def _batched_moe_out(*arguments: Any) -> None:
    library.batched_moe(*arguments)


def batched_moe(
    x: Tensor | Quantized,
    w_gate_up: QuantizedWeight,
    w_down: QuantizedWeight,
    counts: Tensor,
    *,
    swiglu_limit: float | None = None,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expected_rows: int | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | str | None = None,
) -> Tensor:
    """Runs each expert on its own rows, in the layout of DeepEP's low-latency mode, and returns `[E, R, H]`.

    Args:
        x: `[E, R, H]`, float or `Quantized`. Expert e has its first `counts[e]` rows, and the rest may hold anything.
        counts: int32 `[E]`. Each is clamped to between 0 and R.
        expected_rows: A hint for the choice of tiles: the average count. By default, R.
        out: A contiguous tensor to write and return, whose unused rows stay as they are. Without it they are zero.

    The other arguments are those of `fused_moe`.
    """
    values, scale, dtype = gemm_operands("batched_moe", x, out, out_dtype)
    experts = _expert_arguments("batched_moe", w_gate_up, w_down, (gate_up_bias, down_bias), activation, swiglu_limit)
    expected = None if expected_rows is None else integer("expected_rows", expected_rows)
    if out is None:
        return _batched_moe(values, scale, *experts, counts, expected, dtype)
    _batched_moe_out(values, scale, *experts, counts, expected, out)
    return out
