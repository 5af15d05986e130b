"""The sizes of a DeepSeek V4 or V4.1, from its published config.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from narrows.nn._deepseek_v41._config import V4_SPARSE_RATIO, DeepseekV41Config, V4AttentionConfig, is_v4

V4, V41 = "deepseek_v4", "deepseek_v41"
_SCORINGS = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid", "softmax": "softmax"}
_MAX_SIZE = 2**31 - 1
# Settings that the model runs with one value only. A config may leave them out.
_FIXED = {"hidden_act": "silu", "topk_method": "noaux_tc", "num_key_value_heads": 1, "n_group": 1}
# The attention's names, and those of config.json.
_ATTENTION_SIZES = {
    "dim": "hidden_size",
    "n_heads": "num_attention_heads",
    "rope_head_dim": "qk_rope_head_dim",
    "window_size": "sliding_window",
    **{name: name for name in ("head_dim", "q_lora_rank", "o_groups", "o_lora_rank")},
    **{name: name for name in ("index_n_heads", "index_head_dim", "index_topk")},
}


@dataclass(frozen=True, kw_only=True)
class EngramSizes:
    # The rows of each Engram layer's table.
    rows: Mapping[int, int]
    max_ngram: int
    heads: int
    head_dim: int
    # The least modulus of a hash, and the ids that the token map leaves.
    buckets: int
    mapped_vocabulary: int
    pad_token: int

    @property
    def rows_per_token(self) -> int:
        return (self.max_ngram - 1) * self.heads


@dataclass(frozen=True, kw_only=True)
class Architecture:
    attention: DeepseekV41Config
    vocabulary: int
    context: int
    streams: int
    sinkhorn_iters: int
    hc_eps: float
    experts: int
    top_k: int
    expert_width: int
    shared_width: int
    scoring: str
    normalizes: bool
    routed_scale: float
    swiglu_limit: float
    hash_layers: int
    engram: EngramSizes | None

    @property
    def is_v4(self) -> bool:
        return is_v4(self.attention)

    @property
    def layers(self) -> int:
        return len(self.attention.compress_ratios)

    @property
    def hidden(self) -> int:
        return self.attention.dim

    @property
    def eps(self) -> float:
        return self.attention.norm_eps

    def has_engram(self, layer: int) -> bool:
        return self.engram is not None and layer in self.engram.rows


def text_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's settings in one flat dict. V4.1 has most of them in `text_config`."""
    nested = settings.get("text_config")
    flat = {**settings, **(nested if isinstance(nested, dict) else {}), "model_type": settings["model_type"]}
    return {key: value for key, value in flat.items() if key not in ("text_config", "vision_config")}


class _Settings:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def _refusal(self, key: str, expected: str) -> ValueError:
        return ValueError(f"{key} must be {expected}, got {self.values.get(key)!r:.200}")

    def integer(self, key: str, low: int = 1, high: int = _MAX_SIZE, *, default: int | None = None) -> int:
        if type(value := self.values.get(key, default)) is not int or not low <= value <= high:
            raise self._refusal(key, f"an integer from {low} to {high}")
        return value

    def real(self, key: str) -> float:
        if not isinstance(value := self.values.get(key), int | float) or not 0 < value < math.inf:
            raise self._refusal(key, "a positive number")
        return float(value)

    def integers(self, key: str, high: int = _MAX_SIZE) -> list[int]:
        values = self.values.get(key)
        if not isinstance(values, list) or not all(type(value) is int and 0 <= value <= high for value in values):
            raise self._refusal(key, f"a list of integers from 0 to {high}")
        return values

    def choice(self, key: str, *choices: Any, default: Any = None) -> Any:
        if (value := self.values.get(key)) is None:
            value = default
        if value not in choices:
            raise self._refusal(key, " or ".join(map(repr, choices)))
        return value


def parse_architecture(flat: Mapping[str, Any]) -> Architecture:
    """Of `text_settings`. Raises ValueError for a model that narrows cannot run."""
    settings = _Settings(flat)
    for key, value in _FIXED.items():
        settings.choice(key, value, default=value)
    layers, experts = settings.integer("num_hidden_layers", 1, 1024), settings.integer("n_routed_experts", 1, 2048)
    vocabulary, width = settings.integer("vocab_size"), settings.integer("moe_intermediate_size")
    has_engram = flat["model_type"] == V41 and flat.get("engram_layer_ids")
    return Architecture(
        attention=_attention(settings, layers),
        vocabulary=vocabulary,
        context=settings.integer("max_position_embeddings"),
        streams=settings.integer("hc_mult", 1, 8),
        sinkhorn_iters=settings.integer("hc_sinkhorn_iters", 1, 10_000),
        hc_eps=settings.real("hc_eps"),
        experts=experts,
        top_k=settings.integer("num_experts_per_tok", 1, min(experts, 32)),
        expert_width=width,
        shared_width=width * settings.integer("n_shared_experts"),
        scoring=_SCORINGS[settings.choice("scoring_func", *_SCORINGS)],
        normalizes=bool(settings.choice("norm_topk_prob", True, False, default=True)),
        routed_scale=settings.real("routed_scaling_factor"),
        swiglu_limit=settings.real("swiglu_limit"),
        hash_layers=settings.integer("num_hash_layers", 0, default=0),
        engram=_engram(settings, layers, vocabulary) if has_engram else None,
    )


def _attention(settings: _Settings, layers: int) -> DeepseekV41Config:
    # The list goes on for the draft layers.
    ratios = settings.integers("compress_ratios")[:layers]
    if len(ratios) < layers:
        raise ValueError(f"compress_ratios must have an entry for each of the {layers} layers, got {len(ratios)}")
    options: dict[str, Any] = {name: settings.integer(key) for name, key in _ATTENTION_SIZES.items()}
    options |= {key: settings.real(key) for key in ("rope_theta", "compress_rope_theta")}
    options |= {"compress_ratios": ratios, "norm_eps": settings.real("rms_norm_eps"), **_yarn(settings)}
    if settings.values["model_type"] == V4:
        if any(0 < ratio < V4_SPARSE_RATIO for ratio in ratios):
            raise ValueError(f"compress_ratios must each be 0 or at least {V4_SPARSE_RATIO}, got {ratios}")
        return V4AttentionConfig(
            kv_source_layers=[layer for layer, ratio in enumerate(ratios) if ratio],
            index_source_layers=[layer for layer, ratio in enumerate(ratios) if ratio == V4_SPARSE_RATIO],
            candidate_source_layer=-1,
            **options,
        )
    if (candidate_source := settings.integer("candidate_source_layer_id", -1, default=-1)) >= 0:
        options |= {key: settings.integer(key) for key in ("candidate_topk_blocks", "candidate_block_size")}
    return DeepseekV41Config(
        kv_source_layers=settings.integers("kv_source_layer_ids"),
        index_source_layers=settings.integers("index_source_layer_ids"),
        candidate_source_layer=candidate_source,
        **options,
    )


def _yarn(settings: _Settings) -> dict[str, Any]:
    values = settings.values.get("rope_scaling")
    if not isinstance(values, dict) or values.get("rope_type", values.get("type")) != "yarn":
        raise ValueError(f"rope_scaling must be of the type yarn, got {values!r:.200}")
    yarn = _Settings({"beta_fast": 32, "beta_slow": 1} | values)
    return {
        "rope_factor": yarn.real("factor"),
        "original_seq_len": yarn.integer("original_max_position_embeddings"),
        **{key: yarn.real(key) for key in ("beta_fast", "beta_slow")},
    }


def _engram(settings: _Settings, layers: int, vocabulary: int) -> EngramSizes:
    numbers, rows = settings.integers("engram_layer_ids", layers - 1), settings.integers("engram_num_embeddings")
    if len(set(numbers)) != len(numbers) or len(rows) != len(numbers):
        raise ValueError(f"engram_layer_ids must be different layers, one for each of {rows}, got {numbers}")
    return EngramSizes(
        rows=dict(zip(numbers, rows, strict=True)),
        max_ngram=settings.integer("engram_max_ngram_size", 2, 8),
        heads=settings.integer("engram_n_heads", 1, 64),
        head_dim=settings.integer("engram_head_dim"),
        buckets=settings.integer("engram_vocab_size"),
        mapped_vocabulary=settings.integer("engram_compressed_vocab_size"),
        pad_token=settings.integer("engram_pad_token_id", 0, vocabulary - 1),
    )
