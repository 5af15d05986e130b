"""The attention of DeepSeek V4.1 as functions of inputs, weights, caches and metadata. They keep no state.

`weights` is anything with the attributes of the module of the same part, whose projections and norms are callable.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._ops.cache import read_cache, rope, write_cache
from narrows._ops.compressor import compress_kv
from narrows._ops.indexer import IndexerResult, indexer_topk, prepare_indices
from narrows._ops.quantize import quantize
from narrows._ops.sparse_mla import sparse_mla, sparse_mla_plan
from narrows.nn._deepseek_v41._config import HEAD_DIM, INDEX_HEAD_DIM, DeepseekV41Config
from narrows.nn._deepseek_v41._metadata import (
    COMPRESSED_FORMAT,
    INDEX_FORMAT,
    WINDOW_BYTES,
    WINDOW_FORMAT,
    AttentionMetadata,
    LayerCaches,
    Selection,
    SourceCaches,
)


class Groups(NamedTuple):
    """The groups that a step finishes, before their rotation. Rows that hold none have the slot -1."""

    latent: Tensor
    slots: Tensor
    cos: Tensor
    sin: Tensor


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
    ratio, rows = config.compress_ratios[layer], len(x)
    cos, sin = metadata.angles[ratio][:rows].unbind(1)
    low_rank_q = weights.q_norm(weights.wq_a(x))
    q = rope(weights.wq_b(low_rank_q).unflatten(1, (-1, HEAD_DIM)), cos, sin)
    write_cache(
        *(weights.wkv(x), caches.window, metadata.window_slots[:rows]),
        format=WINDOW_FORMAT,
        norm_weight=weights.kv_norm.weight,
        eps=config.norm_eps,
        cos=cos,
        sin=sin,
    )
    mask: dict[str, Any] = {
        "cu_seqlens_q": metadata.cu_seqlens,
        "seq_lens": metadata.seq_lens,
        "window": (config.window_size - 1, 0),
    }
    if weights.indexer is not None:
        groups = None if weights.compressor is None else weights.compressor(x, caches.source, metadata)
        candidates = None if selection is None else selection.candidates
        indices, _, candidates = weights.indexer(x, low_rank_q, groups, candidates, caches.source, metadata)
        indices = prepare_indices(indices, metadata.positions[:rows], compress_ratio=ratio)
        plan = sparse_mla_plan(q, compress_ratio=ratio, compressed_topk=config.index_topk, **mask)
        selection = Selection(indices, candidates, plan)
    compressed: dict[str, Any] = {}
    if caches.source is not None:
        assert selection is not None
        compressed = {
            "compressed_kv": caches.source.compressed,
            "compressed_indices": selection.indices,
            "compress_ratio": ratio,
            "compressed_block_table": metadata.block_table,
            "compressed_format": COMPRESSED_FORMAT,
            "plan": selection.plan,
        }
    out, _ = sparse_mla(
        q,
        caches.window,
        softmax_scale=HEAD_DIM**-0.5,
        sinks=weights.attn_sink.float(),
        block_table=metadata.window_block_table,
        kv_format=WINDOW_FORMAT,
        **mask,
        **compressed,
    )
    out = _through_fp8(rope(out, cos, sin, inverse=True).flatten(0, 1), metadata.head_rows)
    grouped = out.view(rows, config.o_groups, config.n_heads // config.o_groups * HEAD_DIM)
    return weights.wo_b(weights.wo_a(grouped)), selection


def compress(
    config: DeepseekV41Config, layer: int, weights: Any, x: Tensor, source: SourceCaches, metadata: AttentionMetadata
) -> Groups:
    """Writes a KV source's compressed cache."""
    ratio = config.compress_ratios[layer]
    pooling = () if weights.wgate is None else (weights.wgate(x), source.state, metadata.state_block_table)
    latent, _, rows = compress_kv(
        *(weights.wkv(x), weights.norm.weight, metadata.cu_seqlens, metadata.starts, *pooling),
        ratio=ratio,
        eps=config.norm_eps,
    )
    slots = metadata.group_slots[ratio][rows]
    cos, sin = metadata.group_angles[ratio][rows].unbind(1)
    write_cache(latent, source.compressed, slots, format=COMPRESSED_FORMAT, cos=cos, sin=sin)
    return Groups(latent, slots, cos, sin)


def select(
    config: DeepseekV41Config,
    layer: int,
    weights: Any,
    x: Tensor,
    low_rank_q: Tensor,
    groups: Groups | None,
    candidates: Tensor | None,
    source: SourceCaches,
    metadata: AttentionMetadata,
) -> IndexerResult:
    """Chooses each row's groups. A KV source first writes the index keys of its new `groups`."""
    ratio = config.compress_ratios[layer]
    if groups is not None:
        write_cache(
            *(weights.wk(groups.latent), source.keys, groups.slots, source.key_scales),
            format=INDEX_FORMAT,
            norm_weight=weights.k_norm.weight,
            eps=config.norm_eps,
            cos=groups.cos,
            sin=groups.sin,
        )
    q = rope(weights.wq_b(low_rank_q).unflatten(1, (-1, INDEX_HEAD_DIM)), *metadata.angles[ratio][: len(x)].unbind(1))
    codes, scales = quantize(q, INDEX_FORMAT, round_scale_up=True)
    head_weights = weights.weights_proj(x) * (INDEX_HEAD_DIM * config.index_n_heads) ** -0.5
    options: dict[str, Any] = {}
    if layer == config.candidate_source_layer:
        options = {"num_candidates": config.candidate_topk_blocks, "candidate_size": config.candidate_block_size}
    elif candidates is not None:
        options = {"candidates": candidates, "candidate_size": config.candidate_block_size}
    return indexer_topk(
        *(codes, source.keys, head_weights, scales, source.key_scales),
        topk=config.index_topk,
        cu_seqlens_q=metadata.cu_seqlens,
        seq_lens=metadata.seq_lens,
        block_table=metadata.block_table,
        compress_ratio=ratio,
        **options,
    )


def _through_fp8(heads: Tensor, numbers: Tensor) -> Tensor:
    """The model was trained with its output rounded as its window is. `numbers` counts up from 0."""
    codes, slots = heads.new_empty((len(heads), 1, WINDOW_BYTES), dtype=torch.uint8), numbers[: len(heads)]
    write_cache(heads, codes, slots, format=WINDOW_FORMAT)
    return read_cache(codes, slots, format=WINDOW_FORMAT)
