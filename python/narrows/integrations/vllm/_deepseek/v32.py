"""V3.2 and GLM-5: an attention back end, and our selection in vLLM's attention layer."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLP
from vllm.models.deepseek_v32.attention import DeepseekV32Attention
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from narrows._ops.sparse_mla import sparse_mla, sparse_mla_scratch_bytes
from narrows.integrations.vllm._deepseek.family import FP8_CACHE
from narrows.integrations.vllm._deepseek.indexer import Selector, reserve
from narrows.integrations.vllm._deepseek.metadata import ReplayableBuilder, Sequences, Share
from narrows.integrations.vllm._deepseek.modules import Overlap, all_of, fuse_activations

_BACKEND = "NARROWS_SPARSE_MLA"


def with_sparse_attention(config: Any, create: Callable[[], nn.Module]) -> nn.Module:
    if config.cache_config.cache_dtype.startswith("fp8"):  # As vLLM does for its own back end.
        config.cache_config.cache_dtype = FP8_CACHE
    config.attention_config.backend = _registered_backend()
    try:
        model = create()
    finally:
        config.attention_config.backend = None  # A draft model may be of another kind.
    for attention in all_of(model, DeepseekV32Attention):
        attention.__class__ = Attention
        if attention.indexer is not None:
            attention.indexer.indexer_op = Selector(attention.indexer, DeepseekV32IndexerBackend)
    return model


def shorten_steps(model: nn.Module) -> None:
    fuse_activations(model, DeepseekV2MLP)
    for attention in all_of(model, DeepseekV32Attention):
        if attention.indexer is not None:
            _overlap_projections(attention)


def _overlap_projections(attention: Any) -> None:
    def selects() -> bool:
        return not attention.skip_topk

    Overlap(attention.fused_qkv_a_proj, attention.indexer.wk_weights_proj, selects)
    Overlap(attention.q_b_proj, attention.indexer.wq_b, selects)


@functools.cache
def _registered_backend() -> Any:
    register_backend(_BACKEND, f"{__name__}.{Backend.__name__}")
    return AttentionBackendEnum[_BACKEND]


class Attention(DeepseekV32Attention):  # type: ignore[misc]
    skip_topk: bool
    # Their order differs between vLLM's releases.
    _ARGUMENTS = tuple(inspect.signature(DeepseekV32Attention._sparse_indexer_and_attn).parameters)[1:]

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _sparse_indexer_and_attn(self, *arguments: Any) -> None:
        """Selects, and then lets vLLM go on as in a layer that reuses a selection."""
        metadata, reuses = get_attention_context(self.layer_name)[0], self.skip_topk
        if self.indexer is not None and not reuses:
            given = dict(zip(self._ARGUMENTS, arguments, strict=True))
            # Prompts within the top-k get dense attention. A draft layer still selects, for its later steps.
            is_dense = metadata is not None and self._dense_mha_metadata_layer_name and self._use_sparse_mha(metadata)
            options = {"share": None if metadata is None else metadata.share, "prompts": not is_dense}
            queries = (given["index_q_fp8"], None, given["index_weights_out"])
            self.indexer.indexer_op.select(*queries, self.impl.topk_indices_buffer, **options)
        if metadata is None:
            self.impl.reserve_workspace()
        self.skip_topk = True
        try:
            super()._sparse_indexer_and_attn(*arguments)
        finally:
            self.skip_topk = reuses


@dataclasses.dataclass(kw_only=True)
class Metadata(SparseMLACommonMetadata):  # type: ignore[misc]
    # With ShardQ, the rows of the prompts for which this rank selects, and attends with all ranks' heads.
    share: Share | None = None


class Builder(ReplayableBuilder, SparseMLACommonMetadataBuilder):  # type: ignore[misc]
    metadata_cls = Metadata
    supports_draft_decode_metadata_update = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        metadata: Metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if (shardq := metadata.shardq) is not None:
            if shardq.num_decode_tokens != metadata.num_decode_tokens:
                # vLLM 0.35 takes a request with a draft model's extra rows for a decode here, but not in ShardQ.
                metadata.shardq = None
                return metadata
            rows = shardq.local_token_ids_cpu + shardq.num_decode_tokens
            metadata.share, own = Share.of(common_attn_metadata, rows), shardq.attn_metadata
            own.query_start_loc, own.seq_lens, own.block_table = metadata.share.sequences(metadata.block_table)
        return metadata

    def _build_req_id_per_token(self, common_attn_metadata: Any) -> Tensor:
        """Only vLLM's kernels read its values, so no kernel fills it."""
        unfilled: Tensor = self.req_id_per_token_buffer[: common_attn_metadata.num_actual_tokens]
        return unfilled


class Impl(SparseMLACommonImpl):  # type: ignore[misc]
    supports_shardq, supports_pcp = True, False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.index_group = None  # It turns selections into slots, and `sparse_mla` takes the block table.
        self._format = "v32_fp8" if self.kv_cache_dtype == FP8_CACHE else None
        self._batch_invariant = envs.VLLM_BATCH_INVARIANT
        if self._batch_invariant:  # Whether a row takes either path depends on the other requests.
            self.supports_dense_mha_prefill = self.use_shardq = False

    def reserve_workspace(self) -> None:
        device = self.topk_indices_buffer.device
        reserve(sparse_mla_scratch_bytes(128 if self.use_shardq else self.num_heads, device), device)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], cache: Tensor, metadata: Metadata, layer: Any
    ) -> tuple[Tensor, None]:
        """`q` has all the rows of `metadata`, or only those of its decodes."""
        latent, rotary = q if isinstance(q, tuple) else (q, None)
        sequences = Sequences(metadata.query_start_loc, metadata.seq_lens, metadata.block_table)
        if len(latent) == metadata.num_decode_tokens < metadata.num_actual_tokens:
            count = metadata.num_decodes
            sequences = Sequences(sequences[0][: count + 1], sequences[1][:count], sequences[2][:count])
        result = sparse_mla(
            latent,
            cache,
            q_rope=rotary,
            softmax_scale=self.scale,
            indices=self.topk_indices_buffer[metadata.topk_start : metadata.topk_start + len(latent)],
            kv_format=self._format,
            batch_invariant=self._batch_invariant,
            **sequences._asdict(),
        )
        return result.out, None


class Backend(AttentionBackend):  # type: ignore[misc]
    supported_dtypes: ClassVar = [torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", FP8_CACHE]

    @staticmethod
    def get_name() -> str:
        return _BACKEND

    @staticmethod
    def get_impl_cls() -> type:
        return Impl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [64]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [576]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
