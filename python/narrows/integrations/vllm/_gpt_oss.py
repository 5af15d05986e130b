"""gpt-oss's experts, for which vLLM has a loader of its own.

It copies a whole stack straight into a parameter, and calls the parameter's `weight_loader` only for names such as
"experts.3.w13_weight". A float weight under such a name is `[K, N]`, and gate and up alternate in it and in its bias.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config

from narrows.integrations.vllm._source import StoredWeight

# As vLLM names it
ACTIVATION = "swigluoai"
GATE_UP, DOWN = "gpt_oss_w13", "gpt_oss_w2"
_USUAL_LIMIT = 7.0
_STACK = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(_bias)?")
_LAYER = re.compile(r"(.+\.experts\.\d+)\.(gate|up)_proj\.(weight|bias)")
_SHARD_IDS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def is_gpt_oss(layer: Any) -> bool:
    """Whether these experts are those of vLLM's own model. transformers' model is loaded in another way."""
    model_type = get_current_vllm_config().model_config.hf_config.model_type
    return model_type == "gpt_oss" and type(layer).__name__ == "GptOssRoutedExperts"


def swiglu_limit() -> float:
    return float(getattr(get_current_vllm_config().model_config.hf_config, "swiglu_limit", None) or _USUAL_LIMIT)


def load_expert_by_expert(model: Any) -> None:
    """Makes the model hand each expert's weights to our loader."""
    load_weights = model.load_weights
    # A gate's or an up projection's bias waits here for the other, which may come in a later call.
    waiting: dict[str, dict[str, Tensor]] = {}

    @functools.wraps(load_weights)
    def load_renamed(weights: Iterable[tuple[str, Tensor]]) -> Any:
        return load_weights(pair for name, tensor in weights for pair in _renamed(name, tensor, waiting))

    model.load_weights = load_renamed


def _renamed(name: str, tensor: Tensor, waiting: dict[str, dict[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    if stack := _STACK.fullmatch(name):
        parameter = ("w2" if stack[2] == "down" else "w13") + (stack[3] or "_weight")
        yield from ((f"{stack[1]}.{expert}.{parameter}", piece) for expert, piece in enumerate(tensor))
    elif (layer := _LAYER.fullmatch(name)) and layer[3] == "bias":
        waiting.setdefault(layer[1], {})[layer[2]] = tensor
        if len(halves := waiting[layer[1]]) == 2:
            del waiting[layer[1]]
            yield f"{layer[1]}.w13_bias", torch.stack((halves["gate"], halves["up"]), 1).flatten()
    else:
        yield f"{layer[1]}.w13_weight" if layer and isinstance(tensor, StoredWeight) else name, tensor


def projections(weight: Tensor, shard_id: str) -> dict[str, Tensor]:
    """The `[N, K]` weights in what gpt-oss's loader hands over, by the `shard_id` that other models give them."""
    if isinstance(weight, StoredWeight):
        return {_SHARD_IDS[weight.layer.rpartition(".")[2]]: weight}
    return {"w2": weight.T} if shard_id == DOWN else {"w1": weight.T[0::2], "w3": weight.T[1::2]}


def load_gate_up_bias(layer: Any, param: Tensor, bias: Tensor, *, expert_id: int, **_: Any) -> bool:
    """A `weight_loader`. It keeps this rank's share, with the gate's part first as `fused_moe` wants it."""
    local, moe = layer.expert_map_manager.map_global_to_local(expert_id), layer.moe_config
    if bias.shape != (length := moe.tp_size * param.shape[1],):
        raise ValueError(f"an expert's bias in {layer.layer_name} has shape {tuple(bias.shape)}, not ({length},)")
    if local >= 0:
        param.data[local].copy_(bias.reshape(moe.tp_size, -1, 2)[moe.tp_rank].T.flatten())
    return bool(local >= 0)
