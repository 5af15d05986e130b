"""vLLM's routed experts. vLLM routes the tokens, runs any shared experts, and adds up the ranks' results."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.utils import set_weight_attrs

from narrows._ops.moe import fused_moe
from narrows.checkpoint._entries import some
from narrows.integrations.vllm import _gpt_oss
from narrows.integrations.vllm._fusion import is_compiled
from narrows.integrations.vllm._layers import PiecewiseMethod, dummy_weight, placeholder
from narrows.integrations.vllm._pieces import Piece
from narrows.integrations.vllm._routing import expose_experts
from narrows.integrations.vllm._source import receive
from narrows.nn._experts import Experts, SeparateExperts, expert_layers, join_experts

_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# By the name that both vLLM and `fused_moe` give them, the `approximate` of torch's GELU.
_GELUS = {"gelu": "none", "gelu_tanh": "tanh"}


def has_supported_activation(layer: Any) -> bool:
    """Whether these experts compute what `fused_moe` does."""
    is_known = layer.activation.value == "silu" or (layer.activation.value in _GELUS and layer.swiglu_limit is None)
    return is_known and layer.swiglu_alpha in (None, 1) and not layer.swiglu_beta


def is_gpt_oss_layer(module: nn.Module) -> bool:
    method = getattr(module, "quant_method", None)
    return isinstance(method, NarrowsMoEMethod) and method.is_gpt_oss


def refuse_lora(name: str, lora_config: Any, packed_modules: dict[str, list[str]]) -> None:
    """vLLM adds an adapter's terms inside its own experts' kernels."""
    if lora_config is not None and is_in_target_modules(name, lora_config.target_modules, packed_modules):
        raise ValueError(
            f"narrows cannot apply LoRA to the experts in {name}; name the layers that the adapters change, as in "
            "--lora-target-modules qkv_proj o_proj, or leave the experts float with the option skip"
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
        config = get_current_vllm_config()
        self.is_gpt_oss = _gpt_oss.is_gpt_oss(layer)
        self._activation: str = "swiglu_oai" if self.is_gpt_oss else layer.activation.value
        self._limit = _gpt_oss.swiglu_limit() if self.is_gpt_oss else layer.swiglu_limit
        self._eager = config.model_config.enforce_eager
        self._runners = config.compilation_config.static_forward_context if is_compiled(config) else {}
        # The pieces are kept by names such as "3.up_proj", in this rank's numbering.
        self._names = [name for name, *_ in expert_layers(num_experts, "")]
        load = functools.partial(self._load, layer)
        layer.register_parameter("w13_weight", placeholder(hidden_size, params_dtype, load))
        layer.register_parameter("w2_weight", placeholder(intermediate_size_per_partition, params_dtype, load))
        biases = {"w13_bias": 2 * intermediate_size_per_partition, "w2_bias": hidden_size}
        for name, size in biases.items() if self.moe.has_bias else ():  # vLLM loads and cuts these.
            bias = nn.Parameter(torch.zeros(num_experts, size, dtype=params_dtype), requires_grad=False)
            layer.register_parameter(name, bias)
            set_weight_attrs(bias, extra_weight_attrs)
        if self.is_gpt_oss:
            layer.w13_bias.weight_loader = functools.partial(_gpt_oss.load_gate_up_bias, layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        self._first_expert = _first_of_consecutive(layer.expert_map)
        if layer.layer_name in self._runners and isinstance(layer.local_experts, Experts):
            expose_experts(self._runners[layer.layer_name])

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
        if shard_id in (_gpt_oss.GATE_UP, _gpt_oss.DOWN):
            parts = _gpt_oss.projections(loaded_weight, shard_id).items()
            return all(self._load(layer, param, weight, weight_name, part, expert_id) for part, weight in parts)
        if loaded_weight.ndim == 3:  # Llama 4 hands over all of this rank's experts at once.
            experts = range(layer.global_num_experts)
            mine = [expert for expert in experts if layer.expert_map_manager.map_global_to_local(expert) >= 0]
            if len(loaded_weight) != len(mine):
                raise ValueError(f"{self._name} got {len(loaded_weight)} experts, and this rank has {len(mine)}")
            for expert, weight in zip(mine, loaded_weight.unbind(), strict=True):
                self._load(layer, param, weight, weight_name, shard_id, expert)
            return True
        local = layer.expert_map_manager.map_global_to_local(expert_id)
        if local < 0:
            return False
        name = f"{self._name}.{expert_id}.{_PROJECTIONS[shard_id]}"
        if loaded_weight.shape != (shape := self._whole_shape(layer, shard_id)):
            raise ValueError(f"the weight of {name} has shape {tuple(loaded_weight.shape)}, not {shape}")
        rank, ranks, width = self.moe.tp_rank, self.moe.tp_size, self.moe.intermediate_size_per_partition
        whole = Piece(*receive(name, loaded_weight, self._recipe, param.device))
        if self.moe.has_bias:
            whole = whole._replace(bias=None)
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
        experts = join_experts({name: pieces[name].module(layer.w2_weight) for name in self._names}, self._limit)
        if isinstance(experts, SeparateExperts):
            kinds = "static, in activation order or of mixed schemes"
            reason = f"the experts in {self._name} are {kinds}, so they run one at a time"
            if self.moe.has_bias or layer.apply_router_weight_on_input:
                raise ValueError(f"{reason}, which rules out this model's biases or its router weights on the input")
            if layer.w2_weight.is_cuda and not self._eager:
                raise ValueError(f"{reason}, which a CUDA graph cannot hold; pass --enforce-eager")
            if layer.activation.value in _GELUS:
                experts.act_fn = nn.GELU(_GELUS[layer.activation.value])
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
        # Other ranks' experts, and the -1 of padding, get ids that are out of range, and those add nothing.
        if self._first_expert is None:
            topk_ids = layer.expert_map[topk_ids].masked_fill(topk_ids < 0, -1)
        elif self._first_expert > 0:
            topk_ids = topk_ids - self._first_expert
        experts = layer.local_experts
        if not isinstance(experts, Experts):
            out: Tensor = experts(x, topk_ids, topk_weights)
            return out
        return fused_moe(
            x,
            experts.gate_up_proj,
            experts.down_proj,
            topk_weights,
            topk_ids,
            swiglu_limit=experts.swiglu_limit,
            activation=self._activation,
            gate_up_bias=layer.w13_bias if self.moe.has_bias else experts.gate_up_bias,
            down_bias=layer.w2_bias if self.moe.has_bias else experts.down_bias,
            weights_on_input=layer.apply_router_weight_on_input,
        )


def _first_of_consecutive(expert_map: Tensor | None) -> int | None:
    """The first expert of this rank, if its experts follow each other."""
    if expert_map is None:
        return 0
    local = expert_map.tolist()
    first, count = local.index(0), max(local) + 1
    return first if local[first : first + count] == list(range(count)) else None
