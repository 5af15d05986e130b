"""The sizes of DeepSeek V4.1's attention, and the role that they give each layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

PAGE_TOKENS = 128
HEAD_DIM = 512
INDEX_HEAD_DIM = 128
# In V4, the layers of this ratio have an indexer and overlapping groups.
V4_SPARSE_RATIO = 4

_RANGES = {
    **dict.fromkeys(["dim", "q_lora_rank", "o_groups", "o_lora_rank", "window_size", "original_seq_len"], (1, 2**30)),
    "n_heads": (1, 128),
    "head_dim": (HEAD_DIM, HEAD_DIM),
    "rope_head_dim": (2, INDEX_HEAD_DIM),
    "index_n_heads": (1, 64),
    "index_head_dim": (INDEX_HEAD_DIM, INDEX_HEAD_DIM),
    "index_topk": (1, 8192),
}
_CANDIDATE_RANGES = {"candidate_topk_blocks": (1, 2048), "candidate_block_size": (1, 64)}


@dataclass(frozen=True, kw_only=True)
class DeepseekV41Config:
    """The names are those of DeepSeek's inference code, and the defaults are V4.1-Flash.

    `compress_ratios` has an entry for each layer, where 0 means a window alone. Any other layer reads the caches of the
    latest of `kv_source_layers` and the selection of the latest of `index_source_layers`. Index sources after
    `candidate_source_layer` search only its candidates, and -1 means that there is none.
    """

    dim: int = 5120
    n_heads: int = 64
    head_dim: int = HEAD_DIM
    rope_head_dim: int = 64
    q_lora_rank: int = 1280
    o_groups: int = 8
    o_lora_rank: int = 1024
    window_size: int = 128
    norm_eps: float = 1e-20
    compress_ratios: Sequence[int] = (0,) * 2 + (2,) * 18 + (1,) * 20
    kv_source_layers: Sequence[int] = (2, 8, 14, 20)
    index_source_layers: Sequence[int] = (2, 8, 14, 20, 24, 28, 32, 36)
    index_n_heads: int = 32
    index_head_dim: int = INDEX_HEAD_DIM
    index_topk: int = 512
    candidate_source_layer: int = 20
    candidate_topk_blocks: int = 2048
    candidate_block_size: int = 8
    rope_theta: float = 10_000.0
    compress_rope_theta: float = 160_000.0
    original_seq_len: int = 65_536
    rope_factor: float = 16
    beta_fast: float = 32
    beta_slow: float = 1

    def __post_init__(self) -> None:
        for name in ("compress_ratios", "kv_source_layers", "index_source_layers"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        _check_sizes(self)
        _check_layers(self)


class V4AttentionConfig(DeepseekV41Config):
    """V4's attention, in which every layer with a ratio is a KV source, and one without an indexer sees all groups."""


def is_v4(config: DeepseekV41Config) -> bool:
    return isinstance(config, V4AttentionConfig)


def overlaps(config: DeepseekV41Config, ratio: int) -> bool:
    """Whether a group also pools the tokens of the one before it."""
    return is_v4(config) and ratio == V4_SPARSE_RATIO


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(f"DeepseekV41Config: {message}")


def _check_sizes(config: DeepseekV41Config) -> None:
    has_candidates = config.candidate_source_layer != -1
    for name, (low, high) in (_RANGES | (_CANDIDATE_RANGES if has_candidates else {})).items():
        value, expected = getattr(config, name), low if low == high else f"an integer from {low} to {high}"
        _require(isinstance(value, int) and low <= value <= high, f"{name} must be {expected}, got {value!r}")
    for name in ("rope_theta", "compress_rope_theta", "rope_factor", "beta_fast", "beta_slow"):
        value, low = getattr(config, name), 1 if name.endswith("theta") else 0
        _require(low < value < math.inf, f"{name} must be finite and above {low}, got {value}")
    _require(config.rope_head_dim % 2 == 0, f"rope_head_dim must be even, got {config.rope_head_dim}")
    _require(
        config.n_heads % config.o_groups == 0, f"o_groups must divide the {config.n_heads} heads, got {config.o_groups}"
    )


def _check_layers(config: DeepseekV41Config) -> None:
    ratios, candidate_source = config.compress_ratios, config.candidate_source_layer
    _require(
        all(ratio == 0 or (ratio > 0 and PAGE_TOKENS % ratio == 0) for ratio in ratios),
        f"compress_ratios must each be 0 or divide {PAGE_TOKENS}, got {ratios}",
    )
    compressed = [layer for layer, ratio in enumerate(ratios) if ratio]
    _require(
        is_v4(config) or set(config.kv_source_layers) <= set(config.index_source_layers) <= set(compressed),
        f"kv_source_layers must be among index_source_layers, and those among the layers with a ratio, {compressed}, "
        f"got {config.kv_source_layers} and {config.index_source_layers}",
    )
    for layer in compressed:
        source = latest(config.kv_source_layers, layer)
        _require(
            source >= 0 and ratios[source] == ratios[layer],
            f"the latest of kv_source_layers at layer {layer} must have its ratio, {ratios[layer]}",
        )
    last_source = max(config.kv_source_layers, default=0)
    _require(
        candidate_source == -1 or (candidate_source in config.index_source_layers and candidate_source >= last_source),
        "candidate_source_layer must be -1, or one of index_source_layers that no KV source follows, "
        f"got {candidate_source}",
    )


def latest(sources: Sequence[int], layer: int) -> int:
    """The last of `sources` up to `layer`, or -1."""
    return max((source for source in sources if source <= layer), default=-1)


def frequencies(config: DeepseekV41Config, ratio: int) -> Tensor:
    """Radians a position, for each rotated pair. Layers that have a compressed cache use YaRN."""
    width, theta = config.rope_head_dim, config.compress_rope_theta if ratio else config.rope_theta
    pairs = torch.arange(width // 2, dtype=torch.float32, device="cpu")
    plain = 1 / theta ** (2 * pairs / width)
    if not ratio:
        return plain

    def pair_with(turns: float) -> float:
        return width * math.log(config.original_seq_len / (2 * math.pi * turns)) / (2 * math.log(theta))

    low, high = max(math.floor(pair_with(config.beta_fast)), 0), min(math.ceil(pair_with(config.beta_slow)), width - 1)
    ramp = ((pairs - low) / max(high - low, 0.001)).clamp(0, 1)
    return plain * (1 - ramp) + plain / config.rope_factor * ramp
