"""Runs the attention and the routers of transformers' DeepSeek V3.2 on narrows' operators.

The modules keep their submodules and change only their class, so the model saves, moves and quantizes as before.
"""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionMaskInterface, Cache
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as original

from narrows._hf.models.deepseek_v32._metadata import NO_WINDOW, SPARSE, KeyPlaces, find_key_places
from narrows._ops.cache import rope
from narrows._ops.indexer import indexer_topk
from narrows._ops.mla_preprocess import MlaWeights, mla_preprocess
from narrows._ops.moe import moe_route
from narrows._ops.quantize import quantize
from narrows._ops.sparse_mla import sparse_mla

_LATENT, _ROTARY, _INDEX_WIDTH = 512, 64, 128
_SIZES = {
    "kv_lora_rank": range(_LATENT, _LATENT + 1),
    "qk_rope_head_dim": range(_ROTARY, _ROTARY + 1),
    "index_head_dim": range(_INDEX_WIDTH, _INDEX_WIDTH + 1),
    "num_attention_heads": range(1, 129),
    "index_n_heads": range(1, 65),
    "index_topk": range(1, 8193),
}

AttentionMaskInterface.register(SPARSE, find_key_places)


def make_sparse(model: Any) -> None:
    """Leaves the attention dense, with a warning that says why, if the operators cannot serve it."""
    for module in model.modules():
        if isinstance(module, original.DeepseekV32TopkRouter):
            module.__class__ = Router
    layers = [module for module in model.modules() if isinstance(module, original.DeepseekV32Attention)]
    try:
        for name, allowed in _SIZES.items():
            if (size := getattr(model.config, name)) not in allowed:
                raise ValueError(f"the sparse operators do not take {name} = {size}")
        packed = [_Packed(layer) for layer in layers]
    except ValueError as error:
        logging.getLogger(__name__).warning("The attention of %s stays dense: %s", model.name_or_path, error)
        return
    for layer, weights in zip(layers, packed, strict=True):
        layer.__class__ = SparseAttention
        vars(layer)["_packed"] = weights
    model.base_model.rotary_emb.__class__ = RotaryEmbedding
    model.config._attn_implementation = SPARSE
    # A chunked prefill would allocate a static cache ahead, for the keys and values of every head.
    model._get_static_cache_init_shape = _no_shape


def _no_shape() -> None:
    return None


class Router(original.DeepseekV32TopkRouter):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = nn.functional.linear(hidden_states.reshape(-1, self.hidden_dim).float(), self.weight.float())
        weights, ids = moe_route(
            logits,
            self.e_score_correction_bias,
            top_k=self.top_k,
            scoring="sigmoid",
            normalize=bool(self.norm_topk_prob),
            scale=self.routed_scaling_factor,
            num_groups=self.num_group,
            top_groups=self.topk_group,
        )
        return logits, weights, ids.long()


class RotaryEmbedding(original.DeepseekV32RotaryEmbedding):
    def forward(self, x: Tensor, position_ids: Tensor) -> Any:
        """For sparse attention, the cosines and sines as the operators take them: float32 `[B * S, 32]`."""
        if self.config._attn_implementation != SPARSE:
            return super().forward(x, position_ids)
        tables = super().forward(x.new_empty(0, dtype=torch.float32), position_ids)
        return tuple(table[..., : _ROTARY // 2].expand(*x.shape[:2], -1).flatten(0, 1) for table in tables)


class _Packed:
    """A layer's MlaWeights, and what they were made from."""

    def __init__(self, layer: Any) -> None:
        if getattr(layer.kv_a_layernorm, "bias", None) is not None:
            raise ValueError("mla_preprocess takes no bias for kv_a_layernorm")
        self._sources = _sources(layer)
        self._states = [_state(source) for source in self._sources]
        down = (layer.q_a_proj, layer.kv_a_proj_with_mqa)
        self.weights = MlaWeights(
            [part.weight for part in down],
            *(part.weight for part in (layer.q_a_layernorm, layer.q_b_proj, layer.kv_a_layernorm, layer.kv_b_proj)),
            num_heads=layer.num_heads,
            q_norm_bias=getattr(layer.q_a_layernorm, "bias", None),
            qkv_down_bias=_joined_bias(down),
            q_up_bias=layer.q_b_proj.bias,
            eps=layer.q_a_layernorm.variance_epsilon,
        )

    def is_of(self, layer: Any) -> bool:
        pairs = zip(_sources(layer), self._sources, self._states, strict=True)
        return all(new is old and _state(new) == state for new, old, state in pairs)


def _sources(layer: Any) -> list[Any]:
    names = ("q_a_proj", "kv_a_proj_with_mqa", "q_a_layernorm", "q_b_proj", "kv_a_layernorm", "kv_b_proj")
    return [getattr(getattr(layer, name), part, None) for name in names for part in ("weight", "bias")]


def _state(source: Any) -> tuple[int, int] | None:
    """What changes when a parameter is moved or written. A quantized weight is replaced instead."""
    if not isinstance(source, Tensor):
        return None
    return source.data_ptr(), 0 if source.is_inference() else source._version


def _joined_bias(layers: tuple[Any, ...]) -> Tensor | None:
    if all(layer.bias is None for layer in layers):
        return None
    zeros = [torch.zeros(layer.out_features, device=layer.weight.device) for layer in layers]
    return torch.cat([z if layer.bias is None else layer.bias.float() for layer, z in zip(layers, zeros, strict=True)])


class SparseAttention(original.DeepseekV32Attention):
    """In transformers' cache, a token's `keys` are its latent and rotary key, and its `indexer_keys` are int8 codes.

    Its `values` hold the bytes of those codes' float32 scale, so that the cache crops and reorders them with the rest.
    """

    _packed: _Packed | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._packed = None  # It would keep a replaced projection alive, and a compiled model would go on using it.
        super().__setattr__(name, value)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """What `to` and its kin call. One that moves nothing keeps the packed weights."""
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self._packed is not None and not self._packed.is_of(self):
            self._packed = None
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_packed"}  # type: ignore[no-untyped-call]

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: KeyPlaces | Tensor,
        past_key_values: Cache | None = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if isinstance(attention_mask, Tensor):
            if self.config._attn_implementation == SPARSE:
                raise ValueError(
                    'a 4D attention mask needs dense attention: call model.set_attn_implementation("sdpa")'
                )
            return super().forward(hidden_states, position_embeddings, attention_mask, past_key_values, **options)
        with torch.no_grad():
            return self.o_proj(self._attend(hidden_states, position_embeddings, attention_mask, past_key_values)), None

    def _attend(self, hidden: Tensor, angles: tuple[Tensor, Tensor], places: KeyPlaces, cache: Cache | None) -> Tensor:
        rows, x = hidden.shape[:2], hidden.flatten(0, 1)
        cos, sin = angles
        keys = x.new_empty(len(x), 1, _LATENT + _ROTARY)
        q, _, q_down = mla_preprocess(x, self._weights(), cos, sin, places.rows, keys, return_q_down=True)
        codes, scale = _index_codes(self.indexer.k_norm(self.indexer.wk(x)), cos, sin)
        if cache is not None:
            stored = (part.view(rows[0], 1, rows[1], -1) for part in (keys, scale.view(x.dtype)))
            keys, scale = cache.update(*stored, self.layer_idx)  # type: ignore[arg-type]
            codes = cache.update_indexer(codes.unflatten(0, rows), self.layer_idx)

        lengths: dict[str, Any] = {"block_table": places.block_table, "seq_lens": places.seq_lens}
        index_q, index_scale = _index_codes(self.indexer.wq_b(q_down).view(len(x), -1, _INDEX_WIDTH), cos, sin)
        head_weights = self.indexer.weights_proj(x.to(self.indexer.weights_proj.weight.dtype))
        index_q, head_weights, index_scale = (
            part[places.row_order].unflatten(0, rows) for part in (index_q, head_weights, index_scale)
        )
        key_scale = scale.view(torch.float32).view(-1, 1)
        # The model's constant factors are positive, and so change no ranking.
        chosen = indexer_topk(
            index_q,
            codes.view(-1, 1, _INDEX_WIDTH),
            head_weights,
            index_scale,
            key_scale,
            topk=self.indexer.index_topk,
            plan=places.indexer_plan,
            **lengths,
        ).indices.flatten(0, 1)
        indices = torch.empty_like(chosen).index_copy_(0, places.row_order, chosen).unflatten(0, rows)

        latent = sparse_mla(
            q.unflatten(0, rows),
            keys.view(-1, 1, _LATENT + _ROTARY),
            softmax_scale=self.scaling,
            indices=indices,
            window=NO_WINDOW,
            plan=places.attention_plan,
            **lengths,
        ).out
        value_up = self.kv_b_proj.weight.view(self.num_heads, -1, _LATENT)[:, self.qk_nope_head_dim :]
        return torch.einsum("bshl,hvl->bshv", latent, value_up).flatten(2)

    def _weights(self) -> MlaWeights:
        if self._packed is None or not (torch.compiler.is_compiling() or self._packed.is_of(self)):
            self._packed = _pack(self)
        return self._packed.weights


@torch.compiler.disable(reason="a moved, copied or quantized V3.2 model packs its weights in its first call")  # type: ignore[untyped-decorator]
def _pack(layer: SparseAttention) -> _Packed:
    return _Packed(layer)


def _index_codes(x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The model rotates a vector's first channels, and `rope` its last. Queries and keys swap their halves alike."""
    return quantize(rope(x.roll(_ROTARY, -1), cos, sin, interleaved=False), "int8")
