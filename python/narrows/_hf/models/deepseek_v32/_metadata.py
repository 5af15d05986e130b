"""What the sparse operators get in place of a mask of queries × keys, which would outgrow everything else."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrows._hf.models.deepseek_v32._cache import LATENT_DIM, ROPE_DIM
from narrows._ops.sparse_mla import SparseMlaPlan, sparse_mla_plan

# The indexer's choice is causal already.
NO_WINDOW = (-1, -1)


class SparseAttentionMetadata(NamedTuple):
    """What a step's layers share. A cache `[B, 1, T, ...]` counts as pages of one token, so padding may be anywhere.

    Attributes:
        block_table: int32 `[B, T]`: the pages of each sequence's real tokens, and then the others.
        seq_lens: int32 `[B]`: how many are real, this step's included.
        row_order: `[B * S]`: this step's rows with each sequence's padding first, so that its real rows come last.
        rows: `[B * S]`, counting up from 0.
        cos: float32 `[B * S, 32]`, as is `sin`.
    """

    block_table: Tensor
    seq_lens: Tensor
    row_order: Tensor
    rows: Tensor
    cos: Tensor
    sin: Tensor
    attention_plan: SparseMlaPlan


def build_metadata(
    config: Any, hidden: Tensor, angles: tuple[Tensor, Tensor], mask: Tensor | None, past: int | Tensor, kv_length: int
) -> SparseAttentionMetadata:
    """For a step that follows `past` tokens, in a cache that then has `kv_length` places.

    Args:
        config: The model's.
        hidden: `[B, S, ...]`. Only its shape, type and device count.
        angles: transformers' cosines and sines, in float32.
        mask: `[B, past + S]` or longer, and 0 at padding.
        past: The tokens before this step, padding included.
        kv_length: T.
    """
    (batch, q_length), device = hidden.shape[:2], hidden.device
    real = (torch.arange(kv_length, device=device) < past + q_length).expand(batch, -1)
    if mask is not None:
        if isinstance(past, int) and mask.shape[1] < past + q_length:
            raise ValueError(f"attention_mask must cover all {past + q_length} tokens so far, got {mask.shape[1]}")
        real = real & nn.functional.pad(mask.to(device, torch.bool), (0, kv_length - mask.shape[1]))
    sequences = torch.arange(batch, device=device)[:, None]
    pages = real.argsort(descending=True, stable=True) + sequences * kv_length
    order = real[:, torch.arange(q_length, device=device) + past].argsort(stable=True) + sequences * q_length
    lengths = real.sum(1, dtype=torch.int32)
    cos, sin = (table[..., : ROPE_DIM // 2].expand(batch, q_length, -1).flatten(0, 1) for table in angles)
    q = hidden.new_empty(()).expand(batch, q_length, config.num_attention_heads, LATENT_DIM + ROPE_DIM)
    return SparseAttentionMetadata(
        *(pages.int(), lengths, order.flatten(), torch.arange(order.numel(), device=device), cos, sin),
        sparse_mla_plan(q, lengths, window=NO_WINDOW, topk=config.index_topk),
    )
