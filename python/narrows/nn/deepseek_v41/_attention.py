"""The attention layer of DeepSeek V4.1. Modules and parameters have the names of DeepSeek's checkpoint."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._native import check_tensors, integer
from narrows._ops.cache import read_cache, rope, write_cache
from narrows._ops.compressor import compress_kv
from narrows._ops.indexer import IndexerResult, indexer_topk, prepare_indices
from narrows._ops.quantize import quantize
from narrows._ops.sparse_mla import sparse_mla, sparse_mla_plan
from narrows.nn.deepseek_v41._cache import (
    COMPRESSED_FORMAT,
    INDEX_FORMAT,
    WINDOW_BYTES,
    WINDOW_FORMAT,
    DeepseekV41Cache,
    Selection,
)
from narrows.nn.deepseek_v41._config import HEAD_DIM, INDEX_HEAD_DIM, DeepseekV41Config, latest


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
        if x.is_cuda:
            return torch.mm(x, self.weight.T, out_dtype=torch.float32)
        return x.float() @ self.weight.float().T  # torch has that product only on GPUs.


class _GroupedProjection(_Projection):
    """`[rows, groups, inputs]` to `[rows, outputs]`, where each group has its own share of the outputs."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.bmm(x.transpose(0, 1), self.weight.unflatten(0, (x.shape[1], -1)).mT).transpose(0, 1).flatten(1)


class _Groups(NamedTuple):
    """The groups that a step finishes, before their rotation. Rows that hold none have the slot -1."""

    latent: Tensor
    slots: Tensor
    cos: Tensor
    sin: Tensor


class _Compressor(torch.nn.Module):
    """Writes a KV source's compressed cache."""

    def __init__(self, config: DeepseekV41Config, layer: int) -> None:
        super().__init__()
        self._layer, self._ratio, self._eps = layer, config.compress_ratios[layer], config.norm_eps
        self.wkv = (_UnroundedProjection if self._ratio > 1 else _Projection)(config.dim, HEAD_DIM)
        self.wgate = _UnroundedProjection(config.dim, HEAD_DIM) if self._ratio > 1 else None
        self.norm = _norm(config, HEAD_DIM)

    def forward(self, x: Tensor, cache: DeepseekV41Cache) -> _Groups:
        step, source = cache._step, cache._sources[self._layer]
        pooling = () if self.wgate is None else (self.wgate(x), source.state, cache._rings)
        latent, _, rows = compress_kv(
            self.wkv(x), self.norm.weight, step.cu_seqlens, step.starts, *pooling, ratio=self._ratio, eps=self._eps
        )
        slots = step.group_slots[self._ratio][rows]
        cos, sin = step.group_angles[self._ratio][rows].unbind(1)
        write_cache(latent, source.compressed, slots, format=COMPRESSED_FORMAT, cos=cos, sin=sin)
        return _Groups(latent, slots, cos, sin)


class _Indexer(torch.nn.Module):
    """Chooses each row's groups. That of a KV source first writes the keys of the new ones."""

    def __init__(self, config: DeepseekV41Config, layer: int) -> None:
        super().__init__()
        self._config, self._layer, self._kv_source = config, layer, latest(config.kv_source_layers, layer)
        self.wq_b = _linear(config.q_lora_rank, config.index_n_heads * INDEX_HEAD_DIM)
        self.weights_proj = _Projection(config.dim, config.index_n_heads)
        if layer == self._kv_source:
            self.wk = _Projection(HEAD_DIM, INDEX_HEAD_DIM)
            self.k_norm = _norm(config, INDEX_HEAD_DIM)

    def forward(self, x: Tensor, low_rank_q: Tensor, groups: _Groups | None, cache: DeepseekV41Cache) -> IndexerResult:
        config, step, source = self._config, cache._step, cache._sources[self._kv_source]
        ratio = config.compress_ratios[self._layer]
        if groups is not None:
            write_cache(
                *(self.wk(groups.latent), source.keys, groups.slots, source.key_scales),
                format=INDEX_FORMAT,
                norm_weight=self.k_norm.weight,
                eps=config.norm_eps,
                cos=groups.cos,
                sin=groups.sin,
            )
        q = rope(self.wq_b(low_rank_q).unflatten(1, (-1, INDEX_HEAD_DIM)), *step.angles[ratio][: len(x)].unbind(1))
        codes, scales = quantize(q, INDEX_FORMAT, round_scale_up=True)
        weights = self.weights_proj(x) * (INDEX_HEAD_DIM * config.index_n_heads) ** -0.5
        return indexer_topk(
            *(codes, source.keys, weights, scales, source.key_scales),
            topk=config.index_topk,
            cu_seqlens_q=step.cu_seqlens,
            seq_lens=step.seq_lens,
            block_table=cache._pages.table,
            compress_ratio=ratio,
            **self._candidate_options(cache),
        )

    def _candidate_options(self, cache: DeepseekV41Cache) -> dict[str, Any]:
        config, source = self._config, self._config.candidate_source_layer
        if not 0 <= source <= self._layer:
            return {}
        if source == self._layer:
            return {"num_candidates": config.candidate_topk_blocks, "candidate_size": config.candidate_block_size}
        return {"candidates": cache._selected(source).candidates, "candidate_size": config.candidate_block_size}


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

    @torch.no_grad()
    def forward(self, x: Tensor, cache: DeepseekV41Cache) -> Tensor:
        """Maps bfloat16 `[rows, dim]` to the same.

        The rows are the new tokens of `cache.begin_step`, sequence after sequence. Any further rows are padding, and
        give zeros. Sources must run before the layers that read them.
        """
        self._check(x, cache)
        config, step, window = self._config, cache._step, cache._windows[self._layer]
        cos, sin = step.angles[self._ratio][: len(x)].unbind(1)
        low_rank_q = self.q_norm(self.wq_a(x))
        q = rope(self.wq_b(low_rank_q).unflatten(1, (-1, HEAD_DIM)), cos, sin)
        write_cache(
            *(self.wkv(x), window, step.window_slots[: len(x)]),
            format=WINDOW_FORMAT,
            norm_weight=self.kv_norm.weight,
            eps=config.norm_eps,
            cos=cos,
            sin=sin,
        )
        mask: dict[str, Any] = {
            "cu_seqlens_q": step.cu_seqlens,
            "seq_lens": step.seq_lens,
            "window": (config.window_size - 1, 0),
        }
        if self.indexer is not None:
            groups = None if self.compressor is None else self.compressor(x, cache)
            indices, _, candidates = self.indexer(x, low_rank_q, groups, cache)
            indices = prepare_indices(indices, step.positions[: len(x)], compress_ratio=self._ratio)
            plan = sparse_mla_plan(q, compress_ratio=self._ratio, compressed_topk=config.index_topk, **mask)
            step.selections[self._layer] = Selection(indices, candidates, plan)
        out, _ = sparse_mla(
            q,
            window,
            softmax_scale=HEAD_DIM**-0.5,
            sinks=self.attn_sink.float(),
            block_table=cache._window_pages.table,
            kv_format=WINDOW_FORMAT,
            **mask,
            **self._compressed_arguments(cache),
        )
        out = _through_fp8(rope(out, cos, sin, inverse=True).flatten(0, 1), step.head_rows)
        y: Tensor = self.wo_b(self.wo_a(out.view(len(x), config.o_groups, self.wo_a.weight.shape[1])))
        return y

    def _compressed_arguments(self, cache: DeepseekV41Cache) -> dict[str, Any]:
        if not self._ratio:
            return {}
        selection = cache._selected(latest(self._config.index_source_layers, self._layer))
        return {
            "compressed_kv": cache._sources[latest(self._config.kv_source_layers, self._layer)].compressed,
            "compressed_indices": selection.indices,
            "compress_ratio": self._ratio,
            "compressed_block_table": cache._pages.table,
            "compressed_format": COMPRESSED_FORMAT,
            "plan": selection.plan,
        }

    def _check(self, x: Tensor, cache: DeepseekV41Cache) -> None:
        check_tensors(x=x)
        if not isinstance(cache, DeepseekV41Cache) or cache._config != self._config:
            raise ValueError("DeepseekV41Attention: cache must be a DeepseekV41Cache with the layer's config")
        if (least := cache._step.rows) is None:
            raise ValueError("DeepseekV41Attention: cache.begin_step must be called first")
        dim, most = self._config.dim, cache._max_step_rows
        if x.dtype != torch.bfloat16 or x.shape[1:] != (dim,) or not least <= len(x) <= most:
            raise ValueError(
                f"DeepseekV41Attention: x must be bfloat16 [rows, {dim}] with {least} to {most} rows in this step, "
                f"got {x.dtype} {list(x.shape)}"
            )
        if not x.device == cache._device == self.attn_sink.device:
            raise ValueError(
                "DeepseekV41Attention: x, the cache and the layer must be on one device, "
                f"got {x.device}, {cache._device} and {self.attn_sink.device}"
            )

    def extra_repr(self) -> str:
        return f"layer={self._layer}, compress_ratio={self._ratio}"


def _through_fp8(heads: Tensor, numbers: Tensor) -> Tensor:
    """The model was trained with its output rounded as its window is. `numbers` counts up from 0."""
    codes, slots = heads.new_empty((len(heads), 1, WINDOW_BYTES), dtype=torch.uint8), numbers[: len(heads)]
    write_cache(heads, codes, slots, format=WINDOW_FORMAT)
    return read_cache(codes, slots, format=WINDOW_FORMAT)
