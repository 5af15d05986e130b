"""A few layers of Qwen3-14B and of Qwen3-30B-A3B, written as checkpoints of random weights."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

_QWEN3 = {
    "vocab_size": 32768,
    "head_dim": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
CONFIGS: dict[str, dict[str, Any]] = {
    "dense": {
        **_QWEN3,
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "num_hidden_layers": 8,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
    },
    "moe": {
        **_QWEN3,
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 6,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}
_INT8 = {"type": "int", "num_bits": 8, "symmetric": True}
_GROUP = 128
# By the type of the codes: compressed-tensors' format, and its settings for weights and activations.
_FORMATS: dict[str, tuple[str, dict[str, Any], dict[str, Any] | None]] = {
    "int8": ("int-quantized", {**_INT8, "strategy": "channel"}, {**_INT8, "strategy": "token", "dynamic": True}),
    "int4": ("pack-quantized", {**_INT8, "num_bits": 4, "strategy": "group", "group_size": _GROUP}, None),
}


def write_checkpoint(folder: Path, config: dict[str, Any], codes: str | None, device: str) -> None:
    """The weights depend on `config` alone. vLLM cannot quantize to integers as it loads, so `codes` stores them so."""
    folder.mkdir(parents=True)
    generator = torch.Generator(device).manual_seed(0)
    for index, group in enumerate(_tensor_groups(config)):
        tensors: dict[str, Tensor] = {}
        for name, shape, deviation in group:
            weight = torch.ones(shape, dtype=torch.bfloat16, device=device)
            if deviation is not None:
                weight.normal_(std=deviation, generator=generator)
            parts = {"weight": weight}
            if codes and name.endswith("_proj"):
                parts = _to_int8(weight) if codes == "int8" else _to_int4(weight)
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        save_file(tensors, folder / f"model-{index}.safetensors")
    settings = {"quantization_config": _settings(codes)} if codes else {}
    (folder / "config.json").write_text(json.dumps(config | settings))


def _settings(codes: str) -> dict[str, Any]:
    layout, weights, inputs = _FORMATS[codes]
    group = {"targets": ["Linear"], "weights": {**weights, "dynamic": False}, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
        "ignore": ["lm_head", r"re:.*\.gate$"],
        "config_groups": {"group_0": group},
    }


def _to_int8(weight: Tensor) -> dict[str, Tensor]:
    scale = (weight.float().abs().amax(1, keepdim=True) / 127).to(weight.dtype)
    return {"weight": (weight / scale.float()).round().clamp(-127, 127).to(torch.int8), "weight_scale": scale}


def _to_int4(weight: Tensor) -> dict[str, Tensor]:
    groups = weight.float().unflatten(1, (-1, _GROUP))
    scale = (groups.abs().amax(2) / 7.5).to(weight.dtype)
    fields = ((groups / scale[..., None]).round().clamp(-8, 7) + 8).flatten(1).to(torch.uint8)
    words = (fields[:, 0::2] | fields[:, 1::2] << 4).view(torch.int32)
    return {"weight_packed": words, "weight_scale": scale, "weight_shape": torch.tensor(weight.shape)}


def _tensor_groups(config: dict[str, Any]) -> Iterator[list[tuple[str, tuple[int, ...], float | None]]]:
    """For each file, the layers' names, shapes and standard deviations. A norm has none, and is all ones.

    The embeddings stay a large part of the residual stream, so tokens spread evenly over the experts.
    """
    hidden, head, vocabulary = config["hidden_size"], config["head_dim"], config["vocab_size"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    experts, width = config.get("num_experts", 0), config.get("moe_intermediate_size", config["intermediate_size"])
    yield [
        ("model.embed_tokens", (vocabulary, hidden), 1.0),
        ("model.norm", (hidden,), None),
        ("lm_head", (vocabulary, hidden), 2 / hidden**0.5),
    ]
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    norms |= {"self_attn.q_norm": head, "self_attn.k_norm": head}
    matrices = {f"self_attn.{part}_proj": (keys, hidden) for part in "kv"}
    matrices |= {"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)}
    if experts:
        matrices["mlp.gate"] = (experts, hidden)
    for mlp in [f"mlp.experts.{expert}" for expert in range(experts)] or ["mlp"]:
        matrices |= {f"{mlp}.{part}_proj": (width, hidden) for part in ("gate", "up")}
        matrices[f"{mlp}.down_proj"] = (hidden, width)
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}."
        yield [
            *((prefix + name, (size,), None) for name, size in norms.items()),
            *((prefix + name, shape, shape[1] ** -0.5) for name, shape in matrices.items()),
        ]
