"""A few layers of DeepSeek V3.2, V4-Flash and V4.1-Flash, in the shapes of one of eight tensor-parallel ranks.

They are written as checkpoints of random weights, with the published names and formats.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
_TOP = {"dtype": "bfloat16", "bos_token_id": 0, "eos_token_id": 1, "quantization_config": _FP8}
_YARN = {"rope_type": "yarn", "beta_fast": 32, "beta_slow": 1}
_ALL = {
    "vocab_size": 16160,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_theta": 10000,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "n_shared_experts": 1,
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 0,
}
_V32 = {
    **_ALL,
    **_TOP,
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "num_hidden_layers": 4,
    "hidden_size": 7168,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 2048,
    "first_k_dense_replace": 0,
    "intermediate_size": 2304,
    "n_routed_experts": 256,
    "moe_intermediate_size": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "scoring_func": "sigmoid",
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 163840,
    "rope_scaling": _YARN | {"factor": 40, "mscale": 1, "mscale_all_dim": 1, "original_max_position_embeddings": 4096},
}
_WINDOWED = {
    **_ALL,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "o_groups": 1,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_topk": 512,
    "num_experts_per_tok": 6,
    "scoring_func": "sqrtsoftplus",
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "compress_rope_theta": 160000,
    "max_position_embeddings": 1048576,
    "rope_scaling": _YARN | {"factor": 16, "original_max_position_embeddings": 65536},
}
CONFIGS: dict[str, dict[str, Any]] = {
    "v32": _V32,
    # With ShardQ, a rank selects and attends for an eighth of a prompt's rows, with all the heads.
    "v32_shard": _V32 | {"num_attention_heads": 128, "num_key_value_heads": 128},
    "v4": {
        **_WINDOWED,
        **_TOP,
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "num_hidden_layers": 5,
        "compress_ratios": [0, 4, 128, 4, 128],
        "hidden_size": 4096,
        "q_lora_rank": 1024,
        "index_n_heads": 64,
        "num_hash_layers": 1,
        "n_routed_experts": 256,
        "moe_intermediate_size": 256,
        "expert_dtype": "fp4",
    },
    "v41": {
        **_TOP,
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": "deepseek_v41",
        "quantization_config": _FP8 | {"weight_block_size": [32, 32], "expert_dtype": "fp4"},
        "text_config": {
            **_WINDOWED,
            "model_type": "deepseek_v41_text",
            "num_hidden_layers": 6,
            "compress_ratios": [0, 2, 2, 1, 1, 1],
            "kv_source_layer_ids": [1, 3],
            "index_source_layer_ids": [1, 3, 4],
            "candidate_source_layer_id": 3,
            "candidate_topk_blocks": 2048,
            "candidate_block_size": 8,
            "engram_layer_ids": [],
            "engram_num_embeddings": [],
            "hidden_size": 5120,
            "q_lora_rank": 1280,
            "index_n_heads": 32,
            "rms_norm_eps": 1e-20,
            "n_routed_experts": 384,
            "moe_intermediate_size": 288,
        },
    },
}


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    section: dict[str, Any] = config.get("text_config", config)
    return section


def write_checkpoint(folder: Path, config: dict[str, Any], device: str) -> None:
    """The weights depend on `config` and the kind of device alone.

    Attention is sharp, so that it matters which tokens are selected. Each sublayer adds about a tenth of the embedding,
    so that rounding errors do not grow from layer to layer, and tokens spread evenly over the experts.
    """
    folder.mkdir(parents=True)
    writer = (_V32Writer if "kv_lora_rank" in config else _WindowedWriter)(config, device)
    files: dict[str, str] = {}
    for layer in range(-1, writer.layers + writer.config["num_nextn_predict_layers"]):
        writer.tensors, writer.prefix = {}, ""
        writer.add_ends() if layer < 0 else writer.add_layer(layer)
        save_file(writer.tensors, file := folder / f"model-{layer + 1}.safetensors")
        files |= dict.fromkeys(writer.tensors, file.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))


class _Writer:
    # What the checkpoint calls a weight's scales, and their type.
    _SCALE: tuple[str, torch.dtype]

    def __init__(self, config: dict[str, Any], device: str) -> None:
        self.config, self._block = text_config(config), config["quantization_config"]["weight_block_size"][0]
        self.layers, self._hidden = self.config["num_hidden_layers"], self.config["hidden_size"]
        self._generator = torch.Generator(device).manual_seed(0)
        self.tensors: dict[str, Tensor] = {}
        self.prefix = ""

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._generator.device)

    def _float(self, name: str, *shape: int, gain: float = 1, dtype: torch.dtype = torch.bfloat16) -> None:
        """A matrix multiplies the RMS of its input by `gain`."""
        self.tensors[self.prefix + name] = (self._random(*shape) * gain / shape[-1] ** 0.5).to(dtype).cpu()

    def _norm(self, name: str, size: int, gain: float = 1) -> None:
        self.tensors[f"{self.prefix}{name}.weight"] = (gain * (1 + self._random(size) / 10)).bfloat16().cpu()

    def _scales(self, size: float, *shape: int) -> Tensor:
        """The two powers of two around `size`, mixed to that RMS."""
        low = 2.0 ** torch.tensor(size).log2().floor().item()
        draws = torch.rand(shape, generator=self._generator, device=self._generator.device)
        return torch.where(draws < ((size / low) ** 2 - 1) / 3, 2 * low, low)

    def _fp8(self, names: str | list[str], rows: int, columns: int, gain: float = 1) -> None:
        names = [names] if isinstance(names, str) else names
        codes = self._random(len(names), rows, columns).mul_(64).clamp_(-448, 448).to(torch.float8_e4m3fn)
        grid = (-(-rows // self._block), -(-columns // self._block))
        self._quantized(names, codes, self._scales(gain / 64 / columns**0.5, len(names), *grid))

    def _fp4(self, names: list[str], rows: int, columns: int, gain: float = 1) -> None:
        options: dict[str, Any] = {"generator": self._generator, "device": self._generator.device, "dtype": torch.int8}
        codes = torch.randint(-128, 128, (len(names), rows, columns // 2), **options)
        # 2.93 is the RMS of the sixteen codes.
        self._quantized(names, codes, self._scales(gain / 2.93 / columns**0.5, len(names), rows, columns // 32))

    def _quantized(self, names: list[str], codes: Tensor, scales: Tensor) -> None:
        suffix, dtype = self._SCALE
        for name, weight, scale in zip(names, codes.cpu(), scales.to(dtype).cpu(), strict=True):
            self.tensors[f"{self.prefix}{name}.weight"] = weight.clone()
            self.tensors[f"{self.prefix}{name}.{suffix}"] = scale.clone()

    def _mlps(self, write: Any, mlps: list[str], parts: tuple[str, str, str], width: int) -> None:
        gate, up, down = ([f"{mlp}.{part}" for mlp in mlps] for part in parts)
        write(gate + up, width, self._hidden)
        write(down, self._hidden, width, 0.1)

    def _vocabulary(self, embedding: str, norm: str, head: str) -> None:
        self._float(f"{embedding}.weight", self.config["vocab_size"], self._hidden, gain=self._hidden**0.5)
        self._norm(norm, self._hidden)
        self._float(f"{head}.weight", self.config["vocab_size"], self._hidden, gain=2)


class _V32Writer(_Writer):
    _SCALE = ("weight_scale_inv", torch.float32)

    def add_ends(self) -> None:
        self._vocabulary("model.embed_tokens", "model.norm", "lm_head")

    def add_layer(self, layer: int) -> None:
        config, hidden, self.prefix = self.config, self._hidden, f"model.layers.{layer}."
        if layer >= self.layers:  # For multi-token prediction.
            self._vocabulary("embed_tokens", "shared_head.norm", "shared_head.head")
            self._norm("enorm", hidden)
            self._norm("hnorm", hidden)
            self._float("eh_proj.weight", hidden, 2 * hidden)
        self._norm("input_layernorm", hidden)
        self._norm("post_attention_layernorm", hidden)
        parts, experts = ("gate_proj", "up_proj", "down_proj"), config["n_routed_experts"]
        if layer < config["first_k_dense_replace"]:
            self._mlps(self._fp8, ["mlp"], parts, config["intermediate_size"])
        else:
            self._float("mlp.gate.weight", experts, hidden)
            self._float("mlp.gate.e_score_correction_bias", experts, gain=0.01, dtype=torch.float32)
            mlps = ["mlp.shared_experts", *(f"mlp.experts.{expert}" for expert in range(experts))]
            self._mlps(self._fp8, mlps, parts, config["moe_intermediate_size"])
        self.prefix += "self_attn."
        heads, rank = config["num_attention_heads"], config["q_lora_rank"]
        key, value = config["qk_nope_head_dim"], config["v_head_dim"]
        self._fp8("q_a_proj", rank, hidden)
        self._norm("q_a_layernorm", rank, 1.3)
        self._fp8("q_b_proj", heads * (key + 64), rank)
        self._fp8("kv_a_proj_with_mqa", 576, hidden)
        self._norm("kv_a_layernorm", 512)
        self._fp8("kv_b_proj", heads * (key + value), 512)
        self._fp8("o_proj", hidden, heads * value, 0.4)
        if layer >= self.layers or config.get("indexer_types", {layer: "full"})[layer] == "full":
            self._fp8("indexer.wq_b", config["index_n_heads"] * 128, rank)
            self._fp8("indexer.wk", 128, hidden)
            self._norm("indexer.k_norm", 128)
            self._float("indexer.k_norm.bias", 128)
            self._float("indexer.weights_proj.weight", config["index_n_heads"], hidden)


class _WindowedWriter(_Writer):
    """V4 and V4.1."""

    _SCALE = ("scale", torch.float8_e8m0fnu)
    # The size of a KV token's values, and so of the attention's logits.
    _KV_GAIN = 2.5

    def add_ends(self) -> None:
        self._vocabulary("embed", "norm", "head")
        if "num_hash_layers" in self.config:
            self._hyper_connection("head", 4, 1)
        else:
            for mark in ("start", "end", "newline"):
                self._float(f"image_{mark}", self._hidden)

    def add_layer(self, layer: int) -> None:
        config, hidden, is_draft = self.config, self._hidden, layer >= self.layers
        self.prefix = f"mtp.{layer - self.layers}." if is_draft else f"layers.{layer}."
        if is_draft:
            self._add_draft_ends()
        for sublayer in ("attn", "ffn"):
            self._norm(f"{sublayer}_norm", hidden)
            self._hyper_connection(sublayer, 24, 3)
        parts, experts, width = ("w1", "w3", "w2"), config["n_routed_experts"], config["moe_intermediate_size"]
        self._float("ffn.gate.weight", experts, hidden)
        if layer < config.get("num_hash_layers", 0):
            chosen = self._random(config["vocab_size"], experts).topk(config["num_experts_per_tok"]).indices
            self.tensors[f"{self.prefix}ffn.gate.tid2eid"] = chosen.cpu()
        else:
            self._float("ffn.gate.bias", experts, gain=0.01, dtype=torch.float32)
        self._mlps(self._fp8, ["ffn.shared_experts"], parts, width)
        self._mlps(self._fp4, [f"ffn.experts.{expert}" for expert in range(experts)], parts, width)
        self.prefix += "attn."
        heads, rank, groups = config["num_attention_heads"], config["q_lora_rank"], config["o_groups"]
        self._float("attn_sink", heads, gain=heads**0.5, dtype=torch.float32)
        self._fp8("wq_a", rank, hidden)
        self._norm("q_norm", rank)
        self._fp8("wq_b", heads * 512, rank)
        self._fp8("wkv", 512, hidden)
        self._norm("kv_norm", 512, self._KV_GAIN)
        self._fp8("wo_a", groups * config["o_lora_rank"], heads * 512 // groups)
        self._fp8("wo_b", hidden, groups * config["o_lora_rank"], 0.12)
        if not is_draft:
            self._add_compression(layer, config["compress_ratios"][layer])

    def _add_compression(self, layer: int, ratio: int) -> None:
        config = self.config
        if "kv_source_layer_ids" in config:
            compresses, selects = layer in config["kv_source_layer_ids"], layer in config["index_source_layer_ids"]
        else:
            compresses, selects = ratio > 0, ratio == 4
        if compresses:
            self._compressor("compressor", ratio, 512, self._KV_GAIN)
        if selects:
            self._fp8("indexer.wq_b", config["index_n_heads"] * 128, config["q_lora_rank"])
            self._float("indexer.weights_proj.weight", config["index_n_heads"], self._hidden)
        if ratio == 4:
            self._compressor("indexer.compressor", ratio, 128, 1)
        elif compresses and selects:
            self._float("indexer.wk.weight", 128, 512)
            self._norm("indexer.k_norm", 128)

    def _compressor(self, name: str, ratio: int, size: int, gain: float) -> None:
        width = 2 * size if ratio == 4 else size  # Those windows overlap.
        for matrix in ("wkv", "wgate") if ratio > 1 else ("wkv",):
            self._float(f"{name}.{matrix}.weight", width, self._hidden)
        if ratio > 2:
            self._float(f"{name}.ape", ratio, width, dtype=torch.float32)
        self._norm(f"{name}.norm", size, gain)

    def _add_draft_ends(self) -> None:
        """V4's multi-token prediction, or V4.1's DSpark with one layer."""
        config, hidden = self.config, self._hidden
        self._norm("norm", hidden)
        if rank := config.get("dspark_markov_rank"):
            self._fp8("main_proj", hidden, hidden * len(config["dspark_target_layer_ids"]))
            self._norm("main_norm", hidden)
            self._float("markov_head.embed.weight", config["vocab_size"], rank)
            self._float("markov_head.head.weight", config["vocab_size"], rank)
            self._float("confidence_head.proj.weight", 1, hidden + rank)
            return
        self._vocabulary("emb.tok_emb", "norm", "head")
        self._hyper_connection("head", 4, 1)
        for source in "eh":
            self._norm(f"{source}norm", hidden)
            self._fp8(f"{source}_proj", hidden, hidden)

    def _hyper_connection(self, name: str, outputs: int, scales: int) -> None:
        self._float(f"hc_{name}_fn", outputs, 4 * self._hidden, dtype=torch.float32)
        self._float(f"hc_{name}_base", outputs, dtype=torch.float32)
        self.tensors[f"{self.prefix}hc_{name}_scale"] = torch.full((scales,), 0.5)
