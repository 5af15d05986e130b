"""What the attention layers of V4 and V4.1 share: a sliding window and a compressed cache under one softmax."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4.common.grouped_wo_a import DeepseekV4GroupedWoA

from narrows._ops.sparse_mla import sparse_mla, sparse_mla_scratch_bytes
from narrows.integrations.vllm._deepseek import kernels
from narrows.integrations.vllm._deepseek.indexer import reserve
from narrows.integrations.vllm._deepseek.metadata import paged_backend
from narrows.integrations.vllm._deepseek.modules import all_of
from narrows.integrations.vllm._linear import NarrowsLinearMethod, as_input, input_scheme

# By the bytes of a KV token.
_FORMATS = {584: "v4_fp8_split", 528: "v41_fp8", 288: "v41_fp4"}


class WindowedAttention:
    """Goes before vLLM's attention class, which still rotates the queries and writes the caches."""

    def _adopt(self: Any, compressed_from: str | None, selects: bool) -> None:
        """In place of a constructor. `compressed_from` names the layer that owns this one's compressed cache."""
        self._compressed_from, self._selects = compressed_from, selects
        self.backend_cls = paged_backend(self.backend_cls)
        # The head counts of vLLM's rotation kernel.
        self.padded_heads = max(8, 1 << (self.n_local_heads - 1).bit_length())

    def forward_mqa(self: Any, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
        context = get_forward_context()
        if not isinstance(context.attn_metadata, dict):
            reserve(sparse_mla_scratch_bytes(self.padded_heads, q.device), q.device)
            output.zero_()
            return
        window, cache = context.attn_metadata[self.swa_cache_layer.prefix], self.swa_cache_layer.kv_cache
        first = window.num_decode_tokens
        # vLLM's slots allow for image spans, drafts that are not causal, and a window cut short by a prefix hit.
        for rows, slots in (
            (slice(0, first), window.decode_swa_indices),
            (slice(first, first + window.num_prefill_tokens), window.prefill_swa_indices),
        ):
            if rows.start < rows.stop:
                sparse_mla(
                    q[rows],
                    cache,
                    softmax_scale=self.scale,
                    sinks=self.attn_sink[: self.padded_heads],
                    indices=slots.flatten(1),
                    kv_format=_FORMATS[cache.shape[-1]],
                    out=output[rows],
                    **self._compressed_arguments(context, rows, is_decode=rows.start < first),
                )

    def _compressed_arguments(self: Any, context: Any, rows: slice, is_decode: bool) -> dict[str, Any]:
        if self._compressed_from is None:
            return {}
        metadata = context.attn_metadata[self._compressed_from]
        cache = context.no_compile_layers[self._compressed_from].kv_cache
        sequences = metadata.decodes if is_decode else metadata.prompts
        return {
            "kv_slot_mode": True,
            "cu_seqlens_q": sequences.cu_seqlens_q,
            "seq_lens": sequences.seq_lens,
            "compressed_kv": cache,
            "compressed_block_table": sequences.block_table,
            "compressed_indices": self.topk_indices_buffer[rows] if self._selects else None,
            "compressed_format": _FORMATS[cache.shape[-1]],
            "compress_ratio": self.compress_ratio,
        }

    def _split_qkv_and_norm(self: Any, qr_kv: Tensor) -> tuple[Any, None, Tensor]:
        if self._query_group is None:
            return super()._split_qkv_and_norm(qr_kv)  # type: ignore[misc,no-any-return]
        q, kv = kernels.normalize_latents(qr_kv, self.q_norm.weight, self.kv_norm.weight, self.eps, self._query_group)
        return as_input(q, kv.dtype), None, kv

    @functools.cached_property
    def _query_group(self: Any) -> int | None:
        """The attention's and the indexer's projections can share the quantized latent."""
        readers = [self.wq_b, *([] if self.indexer is None else [self.indexer.wq_b])]
        groups = {kernels.scale_group(input_scheme(reader), self.q_lora_rank) for reader in readers}
        return groups.pop() if len(groups) == 1 else None


def adopt_grouped_projections(model: nn.Module) -> None:
    for layer in all_of(model, DeepseekV4GroupedWoA):
        if isinstance(layer.quant_method, NarrowsLinearMethod):
            layer.__class__ = _GroupedProjection


class _GroupedProjection(DeepseekV4GroupedWoA):  # type: ignore[misc]
    """`wo_a`, which has a matrix for each group of heads. vLLM's own reads the weight."""

    def grouped_forward(self, o: Tensor, positions: Tensor, cos_sin_cache: Tensor, **sizes: Any) -> Tensor:
        inputs: list[Any]
        if self._group is None:
            shape = {name: sizes[name] for name in ("n_groups", "heads_per_group", "nope_dim", "rope_dim")}
            inputs = list(self.grouped_input(o, positions, cos_sin_cache, **shape).unbind(1))
        else:
            inputs = kernels.rotate_back(o, positions, cos_sin_cache, self.n_local_groups, self._group)
        results = [self.quant_method.multiply(self, part, x) for part, x in zip(self.parts, inputs, strict=True)]
        return results[0][:, None] if len(results) == 1 else torch.stack(results, 1)

    @functools.cached_property
    def _group(self) -> int | None:
        return kernels.scale_group(input_scheme(self), self.input_size)
