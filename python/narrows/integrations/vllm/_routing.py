"""Shows our experts to the compiler, so that the norm before them can be fused.

vLLM hides a whole mixture behind one operator. Where the mixture is just a router and our experts, this puts an
operator around the router alone.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner, _resolve_layer_name, get_layer_from_name
from vllm.utils.torch_utils import LayerNameType, direct_register_custom_op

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
    if runner.gate is not None:
        logits, _ = runner.gate(x)
    weights, ids = runner.router.select_experts(x, logits, torch.int32, input_ids=input_ids)
    return weights.float(), ids


def _empty_routing(
    x: Tensor, logits: Tensor, input_ids: Tensor | None, layer_name: LayerNameType, top_k: int
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], top_k, dtype=torch.float32), x.new_empty(x.shape[0], top_k, dtype=torch.int32)


direct_register_custom_op("vllm_route", _route, fake_impl=_empty_routing, target_lib=_torch_library)
