"""V4, whose layers each have their own compressed cache, or none. Those of ratio 4 select from it."""

from collections.abc import Callable
from typing import Any

from torch import nn
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.models.deepseek_v4.nvidia.model import DeepseekV4MLP
from vllm.v1.attention.backends.mla.indexer import DeepseekV4IndexerBackend

from narrows.integrations.vllm._deepseek.indexer import Selector
from narrows.integrations.vllm._deepseek.modules import all_of, fuse_activations
from narrows.integrations.vllm._deepseek.windowed import WindowedAttention, adopt_grouped_projections


class Attention(WindowedAttention, DeepseekV4FlashMLAAttention):  # type: ignore[misc]
    pass


def with_sparse_attention(config: Any, create: Callable[[], nn.Module]) -> nn.Module:
    model = create()
    for attention in all_of(model, DeepseekV4FlashMLAAttention):
        attention.__class__, indexer = Attention, attention.indexer
        attention._adopt(attention.prefix if attention.compress_ratio > 1 else None, selects=indexer is not None)
        if indexer is not None:
            indexer.indexer_op = Selector(indexer, DeepseekV4IndexerBackend)
    return model


def shorten_steps(model: nn.Module) -> None:
    fuse_activations(model, DeepseekV4MLP)
    adopt_grouped_projections(model)
