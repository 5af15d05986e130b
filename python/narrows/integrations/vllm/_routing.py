"""Shows our experts to the compiler, so that the norm before them can be fused.

vLLM hides a whole mixture behind one operator. Where the mixture is just a router and our experts, this puts an
operator around the router alone.
"""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner, _resolve_layer_name, get_layer_from_name
from vllm.utils.torch_utils import LayerNameType, direct_register_custom_op

from narrows.integrations.vllm._router_kernels import can_route, route

_torch_library = torch.library.Library("narrows", "FRAGMENT")


def expose_experts(runner: Any) -> None:
    """Leaves a mixture that has shared experts, or that sends tokens between ranks, to vLLM's operator."""
    is_plain = type(runner) is MoERunner and type(runner.router) in (FusedTopKRouter, CPURouter)
    has_shared_experts = runner.shared_experts is not None or runner.shared_expert_gate is not None
    if is_plain and not has_shared_experts and not runner.do_naive_dispatch_combine and runner.moe_config.pcp_size == 1:
        runner._forward_entry = _Forward(runner.routed_experts, runner.router.top_k)


class _Forward:
    """Takes the arguments of `torch.ops.vllm.moe_forward`."""

    def __init__(self, experts: Any, top_k: int) -> None:
        self._experts, self._top_k = experts, top_k

    def __call__(self, x: Tensor, logits: Tensor, _: None, input_ids: Tensor | None, name: Any, _unpadded: int) -> Any:
        weights, ids = torch.ops.narrows.vllm_route(x, logits, input_ids, name, self._top_k)
        return self._experts.forward_modular(x, weights, ids)


def _route(
    x: Tensor, logits: Tensor, input_ids: Tensor | None, layer_name: LayerNameType, top_k: int
) -> tuple[Tensor, Tensor]:
    """Not traced, since the router's kernels depend on the number of tokens, and on which of them are padding."""
    runner = get_layer_from_name(_resolve_layer_name(layer_name))
    gate, router = runner.gate, runner.router
    # Our kernels serve only small batches, and sum in another order than vLLM's.
    if _is_plain_softmax(gate, router) and can_route(x, gate.weight) and not envs.VLLM_BATCH_INVARIANT:
        options = {"top_k": top_k, "normalize": router.renormalize, "round_logits": gate.out_dtype != torch.float32}
        return route(x, gate.weight, get_moe_padding_mask(x.shape[0]), **options)
    if gate is not None:
        logits, _ = gate(x)
    weights, ids = router.select_experts(x, logits, torch.int32, input_ids=input_ids)
    return weights.float(), ids


def _is_plain_softmax(gate: Any, router: Any) -> bool:
    """Whether the router is a product, a softmax and a top-k, whose choices nothing records or remaps."""
    if type(gate) is not GateLinear or gate.bias is not None or type(router) is not FusedTopKRouter:
        return False
    observers = (router.capture_fn, router.eplb_state, router._routing_replay_out)
    return router.scoring_func == "softmax" and all(observer is None for observer in observers)


def _empty_routing(
    x: Tensor, logits: Tensor, input_ids: Tensor | None, layer_name: LayerNameType, top_k: int
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], top_k, dtype=torch.float32), x.new_empty(x.shape[0], top_k, dtype=torch.int32)


direct_register_custom_op("vllm_route", _route, fake_impl=_empty_routing, target_lib=_torch_library)
