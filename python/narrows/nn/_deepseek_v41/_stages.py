"""The stages of attention that DeepSeek V4 and V4.1 share, between one projection and the next. They keep no state."""

from typing import Any

import torch
from torch import Tensor

from narrows._ops.cache import read_cache, rope, write_cache
from narrows._ops.compressor import compress_kv
from narrows._ops.indexer import IndexerResult, indexer_topk
from narrows._ops.quantize import quantize
from narrows._ops.sparse_mla import SparseMlaPlan, sparse_mla, sparse_mla_plan
from narrows.nn._deepseek_v41._config import HEAD_DIM, DeepseekV41Config, is_v4, overlaps
from narrows.nn._deepseek_v41._metadata import (
    ENTRY_BYTES,
    INDEX_FORMAT,
    WINDOW_FORMAT,
    AttentionMetadata,
    IndexKeys,
    LayerCaches,
    compressed_format,
    window_format,
)


def rotate_heads(x: Tensor, width: int, ratio: int, metadata: AttentionMetadata) -> Tensor:
    """`[rows, heads · width]` to `[rows, heads, width]`, turned by each row's position."""
    return rope(x.unflatten(1, (-1, width)), *metadata.angles[ratio][: len(x)].unbind(1))


def write_window(
    config: DeepseekV41Config, ratio: int, kv: Tensor, norm_weight: Tensor, window: Tensor, metadata: AttentionMetadata
) -> None:
    cos, sin = metadata.angles[ratio][: len(kv)].unbind(1)
    slots, format = metadata.window_slots[: len(kv)], window_format(config)
    write_cache(kv, window, slots, format=format, norm_weight=norm_weight, eps=config.norm_eps, cos=cos, sin=sin)


def pool_groups(
    config: DeepseekV41Config,
    ratio: int,
    kv: Tensor,
    gate: Tensor | None,
    norm_weight: Tensor,
    state: Tensor | None,
    metadata: AttentionMetadata,
    position_bias: Tensor | None = None,
) -> Tensor:
    """The latents of the groups that the step finishes, before their rotation, and then rows of zeros."""
    pooling = () if gate is None else (gate, state, metadata.state_block_table, position_bias)
    options: dict[str, Any] = {"ratio": ratio, "overlap": overlaps(config, ratio), "eps": config.norm_eps}
    return compress_kv(kv, norm_weight, metadata.cu_seqlens, metadata.starts, *pooling, **options).latent


def group_places(ratio: int, groups: int, metadata: AttentionMetadata) -> tuple[Tensor, Tensor, Tensor]:
    """The slots, the cosines and the sines of the rows of `pool_groups`."""
    cos, sin = metadata.group_angles[ratio][:groups].unbind(1)
    return metadata.group_slots[ratio][:groups], cos, sin


def write_compressed(
    config: DeepseekV41Config, ratio: int, latent: Tensor, compressed: Tensor, metadata: AttentionMetadata
) -> None:
    slots, cos, sin = group_places(ratio, len(latent), metadata)
    write_cache(latent, compressed, slots, format=compressed_format(config), cos=cos, sin=sin)


def write_keys(
    config: DeepseekV41Config, ratio: int, k: Tensor, norm_weight: Tensor, keys: IndexKeys, metadata: AttentionMetadata
) -> None:
    """V4.1's index keys, from the projection of its latents."""
    slots, cos, sin = group_places(ratio, len(k), metadata)
    norm: dict[str, Any] = {"norm_weight": norm_weight, "eps": config.norm_eps}
    write_cache(k, keys.codes, slots, keys.scales, format=INDEX_FORMAT, cos=cos, sin=sin, **norm)


def choose_groups(
    config: DeepseekV41Config,
    layer: int,
    q: Tensor,
    head_weights: Tensor,
    candidates: Tensor | None,
    keys: IndexKeys,
    metadata: AttentionMetadata,
) -> IndexerResult:
    """`q` is the indexer's, rotated."""
    codes, scales = quantize(q, INDEX_FORMAT, round_scale_up=True)
    options: dict[str, Any] = {}
    if layer == config.candidate_source_layer:
        options = {"num_candidates": config.candidate_topk_blocks, "candidate_size": config.candidate_block_size}
    elif candidates is not None:
        options = {"candidates": candidates, "candidate_size": config.candidate_block_size}
    return indexer_topk(
        *(codes, keys.codes, head_weights, scales, keys.scales),
        topk=config.index_topk,
        cu_seqlens_q=metadata.cu_seqlens,
        seq_lens=metadata.seq_lens,
        block_table=metadata.block_table,
        compress_ratio=config.compress_ratios[layer],
        **options,
    )


def plan_attention(
    config: DeepseekV41Config, ratio: int, q: Tensor, indices: Tensor | None, metadata: AttentionMetadata
) -> SparseMlaPlan:
    topk = None if indices is None else config.index_topk
    return sparse_mla_plan(q, compress_ratio=ratio or None, compressed_topk=topk, **_mask(config, metadata))


def attend(
    config: DeepseekV41Config,
    ratio: int,
    q: Tensor,
    sinks: Tensor,
    caches: LayerCaches,
    metadata: AttentionMetadata,
    indices: Tensor | None,
    plan: SparseMlaPlan | None,
) -> Tensor:
    """Returns the input of `wo_a`, `[rows, o_groups, width]`. Without `indices`, every visible group counts."""
    compressed: dict[str, Any] = {}
    if caches.source is not None:
        compressed = {
            "compressed_kv": caches.source.compressed,
            "compressed_indices": indices,
            "compress_ratio": ratio,
            "compressed_block_table": metadata.block_table,
            "compressed_format": compressed_format(config),
        }
    out, _ = sparse_mla(
        q,
        caches.window,
        softmax_scale=HEAD_DIM**-0.5,
        sinks=sinks,
        block_table=metadata.window_block_table,
        kv_format=window_format(config),
        plan=plan,
        **_mask(config, metadata),
        **compressed,
    )
    out = rope(out, *metadata.angles[ratio][: len(q)].unbind(1), inverse=True)
    if not is_v4(config):
        out = _through_fp8(out.flatten(0, 1), metadata.head_rows)
    return out.view(len(q), config.o_groups, config.n_heads // config.o_groups * HEAD_DIM)


def _mask(config: DeepseekV41Config, metadata: AttentionMetadata) -> dict[str, Any]:
    return {"cu_seqlens_q": metadata.cu_seqlens, "seq_lens": metadata.seq_lens, "window": (config.window_size - 1, 0)}


def _through_fp8(heads: Tensor, numbers: Tensor) -> Tensor:
    """V4.1 was trained with its output rounded as its window is. `numbers` counts up from 0."""
    codes = heads.new_empty((len(heads), 1, ENTRY_BYTES[WINDOW_FORMAT]), dtype=torch.uint8)
    slots = numbers[: len(heads)]
    write_cache(heads, codes, slots, format=WINDOW_FORMAT)
    return read_cache(codes, slots, format=WINDOW_FORMAT)
