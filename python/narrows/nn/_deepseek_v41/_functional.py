"""The attention of DeepSeek V4.1 as functions of inputs, weights, caches and metadata. They keep no state.

`weights` is anything with the attributes of the module of the same part, whose projections and norms are callable.
"""

from typing import Any

from torch import Tensor

from narrows._ops.indexer import IndexerResult, prepare_indices
from narrows.nn._deepseek_v41 import _stages
from narrows.nn._deepseek_v41._config import HEAD_DIM, INDEX_HEAD_DIM, DeepseekV41Config
from narrows.nn._deepseek_v41._metadata import AttentionMetadata, LayerCaches, Selection, SourceCaches


def attention(
    config: DeepseekV41Config,
    layer: int,
    weights: Any,
    x: Tensor,
    caches: LayerCaches,
    metadata: AttentionMetadata,
    selection: Selection | None,
) -> tuple[Tensor, Selection | None]:
    """Writes the step's tokens to `caches`, and returns the `[rows, dim]` output and the selection that it attended to.

    `selection` is what a reusing layer attends to, and has the candidates for a layer after the candidate source.
    """
    ratio = config.compress_ratios[layer]
    low_rank_q = weights.q_norm(weights.wq_a(x))
    q = _stages.rotate_heads(weights.wq_b(low_rank_q), HEAD_DIM, ratio, metadata)
    _stages.write_window(config, ratio, weights.wkv(x), weights.kv_norm.weight, caches.window, metadata)
    if weights.indexer is not None:
        latent = None if weights.compressor is None else weights.compressor(x, caches.source, metadata)
        candidates = None if selection is None else selection.candidates
        indices, _, candidates = weights.indexer(x, low_rank_q, latent, candidates, caches.source, metadata)
        indices = prepare_indices(indices, metadata.positions[: len(x)], compress_ratio=ratio)
        selection = Selection(indices, candidates, _stages.plan_attention(config, ratio, q, indices, metadata))
    chosen = (None, None) if selection is None or not ratio else (selection.indices, selection.plan)
    out = _stages.attend(config, ratio, q, weights.attn_sink.float(), caches, metadata, *chosen)
    return weights.wo_b(weights.wo_a(out)), selection


def compress(
    config: DeepseekV41Config, layer: int, weights: Any, x: Tensor, source: SourceCaches, metadata: AttentionMetadata
) -> Tensor:
    """Writes a KV source's compressed cache, and returns the new latents."""
    ratio = config.compress_ratios[layer]
    gate = None if weights.wgate is None else weights.wgate(x)
    latent = _stages.pool_groups(config, ratio, weights.wkv(x), gate, weights.norm.weight, source.state, metadata)
    _stages.write_compressed(config, ratio, latent, source.compressed, metadata)
    return latent


def select(
    config: DeepseekV41Config,
    layer: int,
    weights: Any,
    x: Tensor,
    low_rank_q: Tensor,
    latent: Tensor | None,
    candidates: Tensor | None,
    source: SourceCaches,
    metadata: AttentionMetadata,
) -> IndexerResult:
    """Chooses each row's groups. A KV source first writes the index keys of its new latents."""
    ratio, keys = config.compress_ratios[layer], source.keys
    assert keys is not None
    if latent is not None:
        _stages.write_keys(config, ratio, weights.wk(latent), weights.k_norm.weight, keys, metadata)
    q = _stages.rotate_heads(weights.wq_b(low_rank_q), INDEX_HEAD_DIM, ratio, metadata)
    head_weights = weights.weights_proj(x) * (INDEX_HEAD_DIM * config.index_n_heads) ** -0.5
    return _stages.choose_groups(config, layer, q, head_weights, candidates, keys, metadata)
