"""vLLM's routed experts. vLLM routes the tokens, runs any shared experts, and adds up the ranks' results."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from narrows.checkpoint._entries import some
from narrows.integrations.vllm._layers import PiecewiseMethod, dummy_weight, placeholder
from narrows.integrations.vllm._pieces import Piece
from narrows.integrations.vllm._source import receive
from narrows.nn._experts import SeparateExperts, expert_layers, join_experts

_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def is_plain_swiglu(layer: Any) -> bool:
    """Whether these experts compute what `fused_moe` does."""
    return (
        layer.activation.value == "silu"
        and layer.swiglu_alpha in (None, 1)
        and not (layer.swiglu_beta or layer.moe_config.has_bias or layer.apply_router_weight_on_input)
    )


class NarrowsMoEMethod(PiecewiseMethod, FusedMoEMethodBase):  # type: ignore[misc]
    """Serves one layer, and gives it `local_experts`, the module that holds this rank's share."""

    _ATTRIBUTE = "local_experts"

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        return hidden_size, intermediate_size_per_partition

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels need one."""

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self._start(layer)
        self._eager = get_current_vllm_config().model_config.enforce_eager
        # The pieces are kept by names such as "3.up_proj", in this rank's numbering.
        self._names = [name for name, *_ in expert_layers(num_experts, "")]
        load = functools.partial(self._load, layer)
        layer.register_parameter("w13_weight", placeholder(hidden_size, params_dtype, load))
        layer.register_parameter("w2_weight", placeholder(intermediate_size_per_partition, params_dtype, load))

    def _load(
        self,
        layer: Any,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        """Takes the arguments of vLLM's own loader, and returns whether the expert belongs to this rank."""
        local = layer.expert_map_manager.map_global_to_local(expert_id)
        if local < 0:
            return False
        name = f"{self._name}.{expert_id}.{_PROJECTIONS[shard_id]}"
        if loaded_weight.shape != (shape := self._whole_shape(layer, shard_id)):
            raise ValueError(f"the weight of {name} has shape {tuple(loaded_weight.shape)}, not {shape}")
        rank, ranks, width = self.moe.tp_rank, self.moe.tp_size, self.moe.intermediate_size_per_partition
        whole = Piece(*receive(name, loaded_weight, self._recipe, param.device))
        piece = whole.columns(rank, ranks) if shard_id == "w2" else whole.rows(rank * width, width).joinable()
        self._pieces[f"{local}.{_PROJECTIONS[shard_id]}"] = piece
        if len(self._pieces) == len(self._names):
            self._finish(layer)
        return True

    def _whole_shape(self, layer: Any, shard_id: str) -> tuple[int, int]:
        width = self.moe.tp_size * self.moe.intermediate_size_per_partition
        return (layer.hidden_size, width) if shard_id == "w2" else (width, layer.hidden_size)

    def _shortfall(self) -> str | None:
        missing = set(self._names) - self._pieces.keys()
        return f"lacks {some(missing)} among this rank's experts in {self._name}" if missing else None

    def _build(self, layer: Any, pieces: dict[Any, Piece]) -> nn.Module:
        experts = join_experts({name: pieces[name].module(layer.w2_weight) for name in self._names}, layer.swiglu_limit)
        if isinstance(experts, SeparateExperts) and layer.w2_weight.is_cuda and not self._eager:
            raise ValueError(
                f"the experts in {self._name} are static, biased or of mixed schemes, so they run one at a time, "
                "which a CUDA graph cannot hold; pass --enforce-eager"
            )
        return experts

    def _load_dummy_weights(self, layer: Any) -> None:
        for shard_id in _PROJECTIONS:
            weight = dummy_weight(self._whole_shape(layer, shard_id), layer.w2_weight)
            for expert in range(layer.global_num_experts):
                self._load(layer, layer.w2_weight, weight, "", shard_id, expert)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        if layer.expert_map is not None:
            # Other ranks' experts map to -1, which adds nothing. It also marks padding.
            topk_ids = layer.expert_map[topk_ids].masked_fill(topk_ids < 0, -1)
        out: Tensor = layer.local_experts(x, topk_ids, topk_weights)
        return out
