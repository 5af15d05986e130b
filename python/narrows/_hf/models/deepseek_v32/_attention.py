"""The attention layer of transformers' DeepSeek V3.2, on narrows' operators."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from narrows._hf._hooks import has_user_hooks
from narrows._hf._mixin import Mixin
from narrows._hf.models.deepseek_v32._cache import INDEX_DIM, LATENT_DIM, ROPE_DIM
from narrows._hf.models.deepseek_v32._metadata import NO_WINDOW, SparseAttentionMetadata
from narrows._ops.cache import rope
from narrows._ops.indexer import indexer_topk
from narrows._ops.mla_preprocess import MlaWeights, mla_preprocess
from narrows._ops.quantize import quantize
from narrows._ops.sparse_mla import sparse_mla
from narrows.nn._linear import Linear


class SparseAttention(Mixin):
    """Attends sparsely when the model passes it metadata, and otherwise as transformers does."""

    # A copy of the weights, which no write to them would reach. So it is set only for the span of one generation.
    _mla_weights: MlaWeights | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_mla_weights"}  # type: ignore[attr-defined]

    def forward(
        self: Any,
        hidden_states: Tensor,
        *args: Any,
        sparse_metadata: SparseAttentionMetadata | None = None,
        sparse_cache: Any = None,
        **options: Any,
    ) -> Any:
        if sparse_metadata is None:
            return super().forward(hidden_states, *args, **options)  # type: ignore[misc]
        # The GraphDecoder hands a compiled block only its own layer.
        cache_layer = sparse_cache.layers[self.layer_idx] if isinstance(sparse_cache, Cache) else sparse_cache
        return self.o_proj(_attend(self, hidden_states, sparse_metadata, cache_layer)), None


def _attend(layer: Any, hidden: Tensor, metadata: SparseAttentionMetadata, cache_layer: Any) -> Tensor:
    batch, length = hidden.shape[:2]
    q, keys, q_down = _project(layer, hidden, metadata)
    codes, scales = _index_codes(layer.indexer.k_norm(layer.indexer.wk(hidden)).flatten(0, 1), metadata)
    keys, codes, scales = (part.view(batch, 1, length, -1) for part in (keys, codes, scales))
    if cache_layer is not None:
        keys, codes, scales = cache_layer.append(keys, codes, scales)
    latent = sparse_mla(
        q.unflatten(0, (batch, length)),
        keys.view(-1, 1, LATENT_DIM + ROPE_DIM),
        softmax_scale=layer.scaling,
        indices=_select(layer.indexer, hidden, q_down, codes, scales, metadata),
        window=NO_WINDOW,
        plan=metadata.attention_plan,
        block_table=metadata.block_table,
        seq_lens=metadata.seq_lens,
    ).out
    return torch.einsum("bshl,hvl->bshv", latent, _kv_up(layer)[:, layer.qk_nope_head_dim :]).flatten(2)


def _project(layer: Any, hidden: Tensor, metadata: SparseAttentionMetadata) -> tuple[Tensor, Tensor, Tensor]:
    """The absorbed queries `[B * S, H, 576]`, the keys `[B * S, 1, 576]` and the low-rank queries `[B, S, Q]`."""
    cos, sin = metadata.cos, metadata.sin
    if layer._mla_weights is not None:
        x = hidden.flatten(0, 1)
        keys = x.new_empty(len(x), 1, LATENT_DIM + ROPE_DIM)
        results: Any = mla_preprocess(x, layer._mla_weights, cos, sin, metadata.rows, keys, return_q_down=True)
        return results.q, keys, results.q_down.unflatten(0, hidden.shape[:2])

    def with_rope(plain: Tensor, pairs: Tensor) -> Tensor:
        """The weights have a pair's members side by side, and `mla_preprocess` writes them in NeoX order."""
        return rope(torch.cat([plain, pairs[..., 0::2], pairs[..., 1::2]], -1), cos, sin, interleaved=False)

    q_down = layer.q_a_layernorm(layer.q_a_proj(hidden))
    q = layer.q_b_proj(q_down).flatten(0, 1).unflatten(1, (layer.num_heads, -1))
    q_nope, q_rope = q.split([layer.qk_nope_head_dim, ROPE_DIM], -1)
    absorbed = torch.einsum("nhp,hpl->nhl", q_nope, _kv_up(layer)[:, : layer.qk_nope_head_dim])
    latent, k_rope = layer.kv_a_proj_with_mqa(hidden).split([LATENT_DIM, ROPE_DIM], -1)
    keys = with_rope(layer.kv_a_layernorm(latent).flatten(0, 1), k_rope.flatten(0, 1))
    return with_rope(absorbed, q_rope), keys[:, None], q_down


def _kv_up(layer: Any) -> Any:
    """`[H, P + V, 512]`: each head's key rows, and then its value rows."""
    return layer.kv_b_proj.weight.view(layer.num_heads, -1, LATENT_DIM)


def _select(
    indexer: Any, hidden: Tensor, q_down: Tensor, codes: Tensor, scales: Tensor, metadata: SparseAttentionMetadata
) -> Tensor:
    """The `[B, S, topk]` tokens that each query attends to."""
    rows, order = hidden.shape[:2], metadata.row_order
    q, q_scales = _index_codes(indexer.wq_b(q_down).reshape(len(order), -1, INDEX_DIM), metadata)
    head_weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).flatten(0, 1)
    q, head_weights, q_scales = (part[order].unflatten(0, rows) for part in (q, head_weights, q_scales))
    # The model's constant factors are positive, and so change no ranking.
    chosen = indexer_topk(
        *(q, codes.view(-1, 1, INDEX_DIM), head_weights, q_scales, scales.view(-1, 1)),
        topk=indexer.index_topk,
        block_table=metadata.block_table,
        seq_lens=metadata.seq_lens,
    ).indices.flatten(0, 1)
    return torch.unflatten(torch.empty_like(chosen).index_copy_(0, order, chosen), 0, rows)


def _index_codes(x: Tensor, metadata: SparseAttentionMetadata) -> tuple[Tensor, Tensor]:
    """The model rotates a vector's first channels, and `rope` its last. Queries and keys swap their halves alike."""
    return quantize(rope(x.roll(ROPE_DIM, -1), metadata.cos, metadata.sin, interleaved=False), "int8")


def pack_mla_weights(layer: Any) -> MlaWeights | None:
    """None if `mla_preprocess` would not compute what the layer's modules do, which are then called one by one."""
    down, q_up = (layer.q_a_proj, layer.kv_a_proj_with_mqa), layer.q_b_proj
    q_norm, kv_norm = layer.q_a_layernorm, layer.kv_a_layernorm
    if not (
        all(type(part) in (nn.Linear, Linear) for part in (*down, q_up))
        and all(type(norm).__name__ == "DeepseekV32RMSNorm" for norm in (q_norm, kv_norm))
        and not any(map(has_user_hooks, (*down, q_up, q_norm, kv_norm)))
        and q_norm.variance_epsilon == kv_norm.variance_epsilon
        and getattr(kv_norm, "bias", None) is None
    ):
        return None
    try:
        return MlaWeights(
            [part.weight for part in down],
            *(part.weight for part in (q_norm, q_up, kv_norm, layer.kv_b_proj)),
            num_heads=layer.num_heads,
            q_norm_bias=getattr(q_norm, "bias", None),
            qkv_down_bias=_joined_bias(down),
            q_up_bias=q_up.bias,
            eps=q_norm.variance_epsilon,
        )
    except ValueError:  # The down projections' schemes differ, or a size is no multiple of the operator's tiles.
        return None


def _joined_bias(layers: tuple[Any, ...]) -> Tensor | None:
    if all(layer.bias is None for layer in layers):
        return None
    zeros = [torch.zeros(layer.out_features, device=layer.weight.device) for layer in layers]
    return torch.cat([z if layer.bias is None else layer.bias.float() for layer, z in zip(layers, zeros, strict=True)])
