"""The tensors of the text model, under the names of DeepSeek's checkpoint, and what gives them to the modules."""

import enum
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from narrows._hf.models.deepseek_v4._architecture import Architecture
from narrows._ops.weight import QuantizedWeight
from narrows.nn._deepseek_v41._config import HEAD_DIM, INDEX_HEAD_DIM, overlaps

TABLE_GROUP = 32


class Kind(enum.Enum):
    """How the model holds a tensor."""

    BFLOAT16 = enum.auto()
    FLOAT32 = enum.auto()
    # Quantized if it is stored so, and otherwise in bfloat16.
    LINEAR = enum.auto()
    EXPERT = enum.auto()
    EXPERT_IDS = enum.auto()
    TABLE = enum.auto()

    @property
    def dtype(self) -> torch.dtype:
        """Of a tensor that is not quantized."""
        return {Kind.FLOAT32: torch.float32, Kind.EXPERT_IDS: torch.int32}.get(self, torch.bfloat16)


class Expected(NamedTuple):
    kind: Kind
    shape: tuple[int, ...]


class Table(NamedTuple):
    """An Engram table in host memory, as `engram_lookup` takes it."""

    values: Tensor
    scales: Tensor | None


class Weights(Protocol):
    """Each call makes its result anew, so that no more than the modules keep is in memory."""

    device: torch.device

    def tensor(self, name: str) -> Tensor:
        """In the type of its kind."""

    def linear(self, name: str) -> Tensor | QuantizedWeight: ...

    def experts(self, layer: int) -> nn.Module:
        """With the call of `nn.Experts`."""

    def table(self, layer: int) -> Table: ...

    def token_map(self) -> Tensor: ...


_Entries = Iterator[tuple[str, Expected]]


def expected_tensors(architecture: Architecture) -> dict[str, Expected]:
    hidden, streams = architecture.hidden, architecture.streams
    tensors = dict.fromkeys(("embed.weight", "head.weight"), Expected(Kind.BFLOAT16, (architecture.vocabulary, hidden)))
    tensors["norm.weight"] = Expected(Kind.BFLOAT16, (hidden,))
    if architecture.is_v4:
        tensors |= _mixing("hc_head", streams, streams * hidden, 1)
    for layer in range(architecture.layers):
        tensors |= {f"layers.{layer}.{name}": expected for name, expected in _layer(architecture, layer)}
    return tensors


def expert_names(layer: int, expert: int) -> tuple[str, ...]:
    """Of the gate, the up and the down projection."""
    return tuple(f"layers.{layer}.ffn.experts.{expert}.{name}.weight" for name in ("w1", "w3", "w2"))


def table_name(layer: int) -> str:
    return f"layers.{layer}.engram.embed.weight"


def _weight(name: str, kind: Kind, *shape: int) -> tuple[str, Expected]:
    return f"{name}.weight", Expected(kind, shape)


def _mixing(name: str, rows: int, columns: int, scales: int) -> _Entries:
    for part, shape in (("fn", (rows, columns)), ("base", (rows,)), ("scale", (scales,))):
        yield f"{name}_{part}", Expected(Kind.FLOAT32, shape)


def _layer(architecture: Architecture, layer: int) -> _Entries:
    hidden, streams, experts = architecture.hidden, architecture.streams, architecture.experts
    for sublayer in ("attn", "ffn"):
        yield from _mixing(f"hc_{sublayer}", streams * (streams + 2), streams * hidden, 3)
        yield _weight(f"{sublayer}_norm", Kind.BFLOAT16, hidden)
    yield from ((f"attn.{name}", expected) for name, expected in _attention(architecture, layer))
    yield _weight("ffn.gate", Kind.BFLOAT16, experts, hidden)
    if layer < architecture.hash_layers:
        yield "ffn.gate.tid2eid", Expected(Kind.EXPERT_IDS, (architecture.vocabulary, architecture.top_k))
    else:
        yield "ffn.gate.bias", Expected(Kind.FLOAT32, (experts,))
    yield from _mlp("ffn.shared_experts", Kind.LINEAR, hidden, architecture.shared_width)
    for expert in range(experts):
        yield from _mlp(f"ffn.experts.{expert}", Kind.EXPERT, hidden, architecture.expert_width)
    if (engram := architecture.engram) is not None and layer in engram.rows:
        yield _weight("engram.embed", Kind.TABLE, engram.rows[layer], engram.head_dim)
        yield _weight("engram.wkv", Kind.LINEAR, (streams + 1) * hidden, engram.rows_per_token * engram.head_dim)
        yield from ((f"engram.{name}_weight", Expected(Kind.FLOAT32, (streams, hidden))) for name in "qk")


def _mlp(name: str, kind: Kind, hidden: int, width: int) -> _Entries:
    yield from (_weight(f"{name}.{part}", kind, width, hidden) for part in ("w1", "w3"))
    yield _weight(f"{name}.w2", kind, hidden, width)


def _attention(architecture: Architecture, layer: int) -> _Entries:
    config, hidden = architecture.attention, architecture.hidden
    rank, output_rank = config.q_lora_rank, config.o_groups * config.o_lora_rank
    yield "attn_sink", Expected(Kind.FLOAT32, (config.n_heads,))
    yield _weight("wq_a", Kind.LINEAR, rank, hidden)
    yield _weight("q_norm", Kind.BFLOAT16, rank)
    yield _weight("wq_b", Kind.LINEAR, config.n_heads * HEAD_DIM, rank)
    yield _weight("wkv", Kind.LINEAR, HEAD_DIM, hidden)
    yield _weight("kv_norm", Kind.BFLOAT16, HEAD_DIM)
    yield _weight("wo_a", Kind.BFLOAT16, output_rank, config.n_heads // config.o_groups * HEAD_DIM)
    yield _weight("wo_b", Kind.LINEAR, hidden, output_rank)
    if layer in config.kv_source_layers:
        yield from _compressor(architecture, layer, "compressor", HEAD_DIM)
    if layer in config.index_source_layers:
        yield _weight("indexer.wq_b", Kind.LINEAR, config.index_n_heads * INDEX_HEAD_DIM, rank)
        yield _weight("indexer.weights_proj", Kind.BFLOAT16, config.index_n_heads, hidden)
        if architecture.is_v4:
            yield from _compressor(architecture, layer, "indexer.compressor", INDEX_HEAD_DIM)
        elif layer in config.kv_source_layers:
            yield _weight("indexer.wk", Kind.BFLOAT16, INDEX_HEAD_DIM, HEAD_DIM)
            yield _weight("indexer.k_norm", Kind.BFLOAT16, INDEX_HEAD_DIM)


def _compressor(architecture: Architecture, layer: int, name: str, channels: int) -> _Entries:
    ratio = architecture.attention.compress_ratios[layer]
    width = 2 * channels if overlaps(architecture.attention, ratio) else channels
    yield _weight(f"{name}.wkv", Kind.BFLOAT16, width, architecture.hidden)
    yield _weight(f"{name}.norm", Kind.BFLOAT16, channels)
    if ratio > 1:
        yield _weight(f"{name}.wgate", Kind.BFLOAT16, width, architecture.hidden)
    if architecture.is_v4:
        yield f"{name}.ape", Expected(Kind.FLOAT32, (ratio, width))
