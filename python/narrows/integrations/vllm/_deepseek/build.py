"""Has vLLM build one of these models, and gives it our operators."""

import importlib
from collections.abc import Callable
from typing import Any

from torch import nn

from narrows.integrations.vllm._deepseek.family import refuse_for_attention, refuse_for_weights
from narrows.integrations.vllm._source import Options


def build_model(family: str, config: Any, create: Callable[[], nn.Module]) -> nn.Module:
    """`create` is vLLM's constructor. The family's module is imported only now, since it imports vLLM's model."""
    sparse_attention = Options.of(config).sparse_attention
    refuse_for_weights(family, config)
    if sparse_attention:
        refuse_for_attention(family, config)
    module = importlib.import_module(f"{__package__}.{family}")
    model: nn.Module = module.with_sparse_attention(config, create) if sparse_attention else create()
    if config.lora_config is None:  # An adapter reads its layer's input as floats.
        module.shorten_steps(model)
    return model
