"""The module that holds the weights of a DeepSeek V4.1 attention layer, under the names of DeepSeek's checkpoint."""

from typing import Any

import torch
from torch import Tensor

from narrows._native import check_tensors, integer
from narrows._ops.autograd import forbid_gradients
from narrows._ops.indexer import IndexerResult
from narrows.nn._deepseek_v41._cache import DeepseekV41Cache
from narrows.nn._deepseek_v41._config import HEAD_DIM, INDEX_HEAD_DIM, DeepseekV41Config
from narrows.nn._deepseek_v41._functional import attention, compress, select
from narrows.nn._deepseek_v41._products import grouped_product, unrounded_product


def _linear(inputs: int, outputs: int) -> torch.nn.Linear:
    return torch.nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16)


def _norm(config: DeepseekV41Config, channels: int) -> torch.nn.RMSNorm:
    return torch.nn.RMSNorm(channels, config.norm_eps, dtype=torch.bfloat16)


class _Projection(torch.nn.Module):
    """A matrix that stays in bfloat16. It is no torch.nn.Linear, so that quantizers pass it over."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = _linear(inputs, outputs).weight

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight.T


class _UnroundedProjection(_Projection):
    def forward(self, x: Tensor) -> Tensor:
        return unrounded_product(x, self.weight)


class _GroupedProjection(_Projection):
    def forward(self, x: Tensor) -> Tensor:
        return grouped_product(x, self.weight)


class _Compressor(torch.nn.Module):
    def __init__(self, config: DeepseekV41Config, layer: int) -> None:
        super().__init__()
        self._config, self._layer = config, layer
        pools = config.compress_ratios[layer] > 1
        self.wkv = (_UnroundedProjection if pools else _Projection)(config.dim, HEAD_DIM)
        self.wgate = _UnroundedProjection(config.dim, HEAD_DIM) if pools else None
        self.norm = _norm(config, HEAD_DIM)

    def forward(self, *inputs: Any) -> Tensor:
        return compress(self._config, self._layer, self, *inputs)


class _Indexer(torch.nn.Module):
    def __init__(self, config: DeepseekV41Config, layer: int) -> None:
        super().__init__()
        self._config, self._layer = config, layer
        self.wq_b = _linear(config.q_lora_rank, config.index_n_heads * INDEX_HEAD_DIM)
        self.weights_proj = _Projection(config.dim, config.index_n_heads)
        if layer in config.kv_source_layers:
            self.wk = _Projection(HEAD_DIM, INDEX_HEAD_DIM)
            self.k_norm = _norm(config, INDEX_HEAD_DIM)

    def forward(self, *inputs: Any) -> IndexerResult:
        return select(self._config, self._layer, self, *inputs)


class DeepseekV41Attention(torch.nn.Module):
    """One attention layer, for inference only. `config` decides whether it is a source, re-indexes or reuses.

    Parameters are bfloat16, except for the float32 `attn_sink`, and start out random.
    """

    def __init__(self, config: DeepseekV41Config, layer: int) -> None:
        super().__init__()
        layer, layers = integer("layer", layer), len(config.compress_ratios)
        if not 0 <= layer < layers:
            raise ValueError(f"DeepseekV41Attention: layer must be 0 to {layers - 1}, got {layer}")
        self._config, self._layer, self._ratio = config, layer, config.compress_ratios[layer]
        self.attn_sink = torch.nn.Parameter(torch.zeros(config.n_heads, dtype=torch.float32))
        self.wq_a = _linear(config.dim, config.q_lora_rank)
        self.q_norm = _norm(config, config.q_lora_rank)
        self.wq_b = _linear(config.q_lora_rank, config.n_heads * HEAD_DIM)
        self.wkv = _linear(config.dim, HEAD_DIM)
        self.kv_norm = _norm(config, HEAD_DIM)
        self.compressor = _Compressor(config, layer) if layer in config.kv_source_layers else None
        self.indexer = _Indexer(config, layer) if layer in config.index_source_layers else None
        output_rank = config.o_groups * config.o_lora_rank
        self.wo_a = _GroupedProjection(config.n_heads // config.o_groups * HEAD_DIM, output_rank)
        self.wo_b = _linear(output_rank, config.dim)
        self.requires_grad_(False)

    def forward(self, x: Tensor, cache: DeepseekV41Cache) -> Tensor:
        """Maps bfloat16 `[rows, dim]` to the same.

        The rows are the new tokens of `cache.begin_step`, sequence after sequence. Any further rows are padding, and
        give zeros. Sources must run before the layers that read them.
        """
        check_tensors(x=x)
        if not isinstance(cache, DeepseekV41Cache):
            raise ValueError("DeepseekV41Attention: cache must be a DeepseekV41Cache with the layer's config")
        if x.device != (device := self.attn_sink.device):
            raise ValueError(
                f"DeepseekV41Attention: x and the layer must be on one device, got {x.device} and {device}"
            )
        config, layer = self._config, self._layer
        with torch.no_grad():  # The caches must not collect a history.
            y, selection = attention(config, layer, self, x, *cache._begin_layer(config, layer, x))
        cache._end_layer(layer, selection)
        if torch.is_grad_enabled() and (sources := [t for t in (x, *self.parameters()) if t.requires_grad]):
            forbid_gradients("nn.DeepseekV41Attention", {"its result": y}, sources)
        return y

    def extra_repr(self) -> str:
        return f"layer={self._layer}, compress_ratio={self._ratio}"
