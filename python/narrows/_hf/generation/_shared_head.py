"""Quantizes a loaded model's output head for the commands, and on the CPU looks tied embeddings up in it."""

from typing import Any

import torch
from torch import Tensor, nn

from narrows._hf._convert import replace_head
from narrows._hf._fusion_table import DIRECT_STEP_MODELS
from narrows._hf._select import column_multiple, find_head, quantizable_layers
from narrows._ops.quant_config import QuantConfig
from narrows._ops.weight import QuantizedWeight, dequantize_rows


class _HeadEmbedding(nn.Module):
    """It neither moves nor saves, so a model that has one is only for running."""

    def __init__(self, rows: QuantizedWeight, dtype: torch.dtype) -> None:
        super().__init__()
        self._rows, self._dtype = rows, dtype

    def forward(self, ids: Tensor) -> Tensor:
        return dequantize_rows(self._rows, ids).to(self._dtype)


def quantize_and_share_head(model: Any, config: QuantConfig) -> bool:
    """For a model on the CPU. Returns whether it had a float head that can be quantized."""
    name, head, embedding = find_head(model), model.get_output_embeddings(), model.get_input_embeddings()
    if name is None or type(head) is not nn.Linear or name not in quantizable_layers(model):
        return False
    if head.in_features % column_multiple(config.scheme):
        return False
    weight = replace_head(model, name, config)
    # Other architectures may scale their embeddings, or read the weight as a tensor.
    if model.config.model_type in DIRECT_STEP_MODELS and embedding.weight is head.weight:
        model.set_input_embeddings(_HeadEmbedding(weight, embedding.weight.dtype))
    return True
