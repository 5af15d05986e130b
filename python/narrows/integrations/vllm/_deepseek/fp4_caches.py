"""V4.1's caches as DeepSeek keeps them. vLLM's writers of FP4 need a conversion instruction that Hopper lacks."""

from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v41.attention import DeepseekV4Indexer
from vllm.models.deepseek_v41.compressor import DeepseekCompressor

from narrows._ops.cache import rope, write_cache
from narrows._ops.quantize import quantize
from narrows.integrations.vllm._deepseek.family import FP4_CACHE
from narrows.integrations.vllm._deepseek.indexer import MXFP4_KEY_BYTES, key_views

_WINDOW_BYTES, _COMPRESSED_BYTES, _PAGE_ALIGNMENT = 528, 288, 512


def use_fp4_caches(attention: Any, *, keys: bool) -> None:
    """Before the caches are sized. The window becomes MXFP8, which vLLM can write. `keys` is for the index keys."""
    window = attention.swa_cache_layer
    attention.kv_cache_dtype, attention.kv_mxfp8 = FP4_CACHE, True
    attention.swa_bytes_per_token = window.packed_bytes_per_token = _WINDOW_BYTES
    attention.compressed_bytes_per_token = _COMPRESSED_BYTES
    attention.kv_page_alignment = window.packed_page_alignment = _PAGE_ALIGNMENT
    if attention.compressor is not None:
        attention.compressor.__class__ = _Compressor
    if keys and attention.indexer is not None:
        attention.indexer.__class__ = _Indexer
        attention.indexer.k_cache.head_dim = MXFP4_KEY_BYTES


class _Compressor(DeepseekCompressor):  # type: ignore[misc]
    def insert_cache(self, latent: Tensor | None, positions: Tensor, rotary_emb: Any) -> None:
        if latent is None:
            return
        slots = get_forward_context().attn_metadata[self.k_cache_prefix].slot_mapping
        cache = self._static_forward_context[self.k_cache_prefix].kv_cache
        cos, sin = _angles(rotary_emb, positions[: len(slots)], self.compress_ratio)
        write_cache(latent[: len(slots)], cache, slots, format="v41_fp4", cos=cos, sin=sin)


class _Indexer(DeepseekV4Indexer):  # type: ignore[misc]
    def _produce_k(self, latent: Tensor | None, positions: Tensor, rotary_emb: Any) -> None:
        if latent is None:
            return
        slots = get_forward_context().attn_metadata[self.k_cache.prefix].slot_mapping
        codes, scales = key_views(self.k_cache.kv_cache)
        cos, sin = _angles(rotary_emb, positions[: len(slots)], self.compress_ratio)
        norm = {"norm_weight": self.k_norm.weight, "eps": self.k_norm.variance_epsilon}
        write_cache(self.wk(latent[: len(slots)])[0], codes, slots, scales, format="mxfp4", cos=cos, sin=sin, **norm)

    def forward_q(
        self, qr: Any, qr_scale: None, indexer_weights: Tensor, positions: Tensor, rotary_emb: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The weights lack the model's constant factor, which changes no selection."""
        q = self._wq_b_proj(qr).view(-1, self.n_head, self.head_dim)
        codes, scales = quantize(rope(q, *_angles(rotary_emb, positions, 1)), "mxfp4", round_scale_up=True)
        return codes.view(self.k_cache.dtype), scales.view(self.k_cache.dtype), indexer_weights


def _angles(rotary_emb: Any, positions: Tensor, ratio: int) -> tuple[Tensor, Tensor]:
    """A compressed token is rotated by the position of its first token. `ratio` is a power of two."""
    cos, sin = rotary_emb.cos_sin_cache.index_select(0, positions & -ratio if ratio > 1 else positions).chunk(2, 1)
    return cos, sin
