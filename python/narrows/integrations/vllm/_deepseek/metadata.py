"""A step's sequences as our operators take them, and the division of its prompts' rows among the ranks."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    max_decode_query_len,
    subclass_attention_backend_with_overrides,
)
from vllm.v1.attention.backends.mla.compressor_utils import get_compressed_slot_mapping
from vllm.v1.attention.backends.utils import split_decodes_and_prefills
from vllm.v1.attention.ops.shardq import zigzag_split

# Rows times keys from which scoring a share and gathering the others' results beats scoring all. It is vLLM's figure.
_MIN_DIVIDED_SCORES = 2**24


class Sequences(NamedTuple):
    cu_seqlens_q: Tensor
    seq_lens: Tensor
    block_table: Tensor


class Share(NamedTuple):
    """Some rows of a step's prompts. Each run of consecutive rows of one request becomes a sequence."""

    rows: Tensor
    # For each run: its request, its first row in the share, and the request's length up to the run's end.
    requests: Tensor
    cu_seqlens_q: Tensor
    seq_lens: Tensor

    @staticmethod
    def of(step: Any, rows: NDArray[np.int64]) -> Share:
        """`step` is vLLM's CommonAttentionMetadata, and `rows` ascend."""
        starts = step.query_start_loc_cpu.numpy()
        owners = starts.searchsorted(rows, side="right") - 1
        ends = np.flatnonzero(np.r_[(np.diff(rows) != 1) | (np.diff(owners) != 0), True])
        rows_after = starts[owners[ends] + 1] - 1 - rows[ends]
        parts = (rows, owners[ends], np.r_[0, ends + 1], rows_after)
        joined = _upload(np.concatenate(parts), step.seq_lens.device)
        own, requests, cu_seqlens_q, after = joined.split([len(part) for part in parts])
        return Share(own, requests, cu_seqlens_q, step.seq_lens.index_select(0, requests) - after)

    def sequences(self, block_table: Tensor) -> Sequences:
        return Sequences(self.cu_seqlens_q, self.seq_lens, block_table.index_select(0, self.requests))


class Division(NamedTuple):
    share: Share
    # The rows of the largest share, to which all are padded, and where each prompt row is once they are gathered.
    height: int
    places: Tensor


class PagedMetadata:
    """For a cache of index keys or of compressed KV tokens. vLLM's own writers read its plain attributes.

    The decoding requests come first. Theirs are views of the runner's buffers, which a CUDA graph can replay.
    """

    def __init__(self, step: Any, slot_mapping: Tensor, spec: Any, decode_rows: int) -> None:
        self._step, self._spec = step, spec
        self.slot_mapping, self.max_seq_len = slot_mapping, step.max_seq_len
        split = split_decodes_and_prefills(step, decode_threshold=decode_rows)
        self._decodes, _, self.num_decode_tokens, self.num_prefill_tokens = split

    @functools.cached_property
    def decodes(self) -> Sequences:
        step, count = self._step, self._decodes
        return Sequences(step.query_start_loc[: count + 1], step.seq_lens[:count], step.block_table_tensor[:count])

    @functools.cached_property
    def prompts(self) -> Sequences:
        step, first = self._step, self._decodes
        starts = step.query_start_loc[first:] - self.num_decode_tokens if first else step.query_start_loc
        return Sequences(starts, step.seq_lens[first:], self.prompt_table[first:])

    @functools.cached_property
    def prompt_table(self) -> Tensor:
        """The block table up to the longest prompt, since the indexer sizes its chunks by the table's width."""
        pages = -(-int(self._prompt_lengths.max()) // self._spec.block_size)
        table: Tensor = self._step.block_table_tensor[:, : max(pages, 1)].contiguous()
        return table

    @functools.cached_property
    def division(self) -> Division | None:
        """None if each rank should score all rows. It depends only on what all ranks know."""
        group = get_tp_group()
        if group.world_size == 1:
            return None
        rows = np.diff(self._step.query_start_loc_cpu.numpy()[self._decodes :]).astype(np.int64)
        scores = rows @ self._prompt_lengths // self._spec.tokens_per_state
        if scores < _MIN_DIVIDED_SCORES:
            return None
        by_rank, counts = zigzag_split(rows, group.world_size)
        if counts.min() == 0:
            return None
        height, places = int(counts.max()), np.empty_like(by_rank)
        places[by_rank] = np.concatenate([rank * height + np.arange(count) for rank, count in enumerate(counts)])
        own = np.split(by_rank, counts.cumsum())[group.rank_in_group]
        share = Share.of(self._step, own + self.num_decode_tokens)
        return Division(share, height, _upload(places, share.rows.device))

    @property
    def _prompt_lengths(self) -> NDArray[np.int32]:
        lengths: NDArray[np.int32] = self._step.seq_lens_cpu_upper_bound.numpy()[self._decodes : self._step.num_reqs]
        return lengths


class ReplayableBuilder:
    """Our operators read all lengths on the GPU, so a graph serves any decode step of its size."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int:
        return int(max_decode_query_len(vllm_config))

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """A draft step changes only the runner's buffers."""


class PagedBuilder(ReplayableBuilder, AttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._decode_rows, self._ratio = max_decode_query_len(vllm_config), kv_cache_spec.tokens_per_state
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)
        self.supports_draft_decode_metadata_update = self._ratio == 1
        self._slots = torch.empty(vllm_config.scheduler_config.max_num_batched_tokens, dtype=torch.int64, device=device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> PagedMetadata:
        step, spec, slots = common_attn_metadata, self.kv_cache_spec, common_attn_metadata.slot_mapping
        if self._ratio > 1:
            sequences = (step.query_start_loc, step.seq_lens, step.block_table_tensor)
            sizes = (int(spec.num_states), self._ratio)
            slots = get_compressed_slot_mapping(step.num_actual_tokens, slots, *sequences, *sizes, out=self._slots)
        return PagedMetadata(step, slots, spec, self._decode_rows)


@functools.cache
def paged_backend(stock: type) -> type:
    """vLLM's back end of a cache, with its page sizes and layouts, and our metadata."""
    overrides = {
        "get_builder_cls": staticmethod(lambda: PagedBuilder),
        "supports_batch_invariance": staticmethod(lambda: True),
        "supports_device_cpu_query_lens_mismatch": staticmethod(lambda: True),
    }
    backend: type = subclass_attention_backend_with_overrides("Narrows", stock, overrides)
    return backend


def _upload(values: NDArray[np.int64], device: torch.device) -> Tensor:
    uploaded: Tensor = async_tensor_h2d(values.astype(np.int32), device=device)
    return uploaded
