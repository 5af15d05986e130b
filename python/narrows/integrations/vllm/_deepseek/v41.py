"""V4.1, whose layers share compressed caches, index keys and selections, and select in two levels."""

from collections.abc import Callable
from typing import Any

from torch import nn
from vllm.models.deepseek_v41.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.models.deepseek_v41.nvidia.model import DeepseekV41LLMForCausalLM
from vllm.models.deepseek_v41.nvidia.specialized_decode.runtime.metadata_graphs import AttnMetadataCudaGraphs
from vllm.models.deepseek_v41.nvidia.specialized_decode.runtime.model_state import DeepseekV41MetadataGraphModelState
from vllm.v1.attention.backends.mla.indexer import DeepseekV41IndexerBackend

from narrows.integrations.vllm._deepseek.family import FP4_CACHE, FP8_CACHE
from narrows.integrations.vllm._deepseek.fp4_caches import use_fp4_caches
from narrows.integrations.vllm._deepseek.indexer import Selector
from narrows.integrations.vllm._deepseek.metadata import PagedBuilder
from narrows.integrations.vllm._deepseek.modules import all_of
from narrows.integrations.vllm._deepseek.v4 import shorten_steps
from narrows.integrations.vllm._deepseek.windowed import WindowedAttention

__all__ = ["shorten_steps", "with_sparse_attention"]


class Attention(WindowedAttention, DeepseekV4FlashMLAAttention):  # type: ignore[misc]
    pass


def with_sparse_attention(config: Any, create: Callable[[], nn.Module]) -> nn.Module:
    cache_config = config.cache_config
    if is_fp4 := cache_config.cache_dtype == FP4_CACHE:
        cache_config.cache_dtype = FP8_CACHE  # On Hopper, vLLM's constructor takes no other.
    try:
        model = create()
    finally:
        if is_fp4:
            cache_config.cache_dtype = FP4_CACHE
    for attention in all_of(model, DeepseekV4FlashMLAAttention):
        attention.__class__ = Attention
        attention._adopt(attention.compressed_cache_prefix, selects=True)
        if (indexer := attention.indexer) is not None:
            stock = indexer.indexer_op
            candidates = (stock.candidate_blocks, stock.candidate_block_size, stock.candidate_write)
            indexer.indexer_op = Selector(indexer, DeepseekV41IndexerBackend, *candidates)
        if is_fp4:
            use_fp4_caches(attention, keys=config.attention_config.indexer_kv_dtype == "auto")
    for language_model in all_of(model, DeepseekV41LLMForCausalLM):
        if language_model.records_decode_metadata:
            language_model.get_model_state_cls = lambda: _ModelState
    return model


class _ModelState(DeepseekV41MetadataGraphModelState):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.graphs.__class__ = _MetadataGraphs


class _MetadataGraphs(AttnMetadataCudaGraphs):  # type: ignore[misc]
    """vLLM replays a decode step's metadata from a CUDA graph, if it knows all the builders. Ours allows it too."""

    def can_record(self, attn_groups: list[list[Any]]) -> bool:
        others = [group for groups in attn_groups for group in groups if not _is_ours(group)]
        return bool(super().can_record([others]))


def _is_ours(group: Any) -> bool:
    return isinstance(group.get_metadata_builder(), PagedBuilder)
