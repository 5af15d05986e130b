"""What the sparse operators get in place of a mask of queries × keys, which would outgrow everything else."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, prepare_padding_mask

from narrows._ops.indexer import IndexerPlan, indexer_plan
from narrows._ops.sparse_mla import SparseMlaPlan, sparse_mla_plan

# The attention implementation of a model that runs on the sparse operators.
SPARSE = "narrows"
# The indexer's choice is causal already.
NO_WINDOW = (-1, -1)


class KeyPlaces(NamedTuple):
    """A cache `[B, T, ...]` as pages of one token, so that padding may lie anywhere. All layers of a step share it.

    Attributes:
        block_table: int32 `[B, T]`: the pages of each sequence's real tokens, and then the others.
        seq_lens: int32 `[B]`: how many are real, this step's included.
        row_order: `[B * S]`: this step's rows with each sequence's padding first, so that its real rows come last.
        rows: `[B * S]`, counting up from 0.
    """

    block_table: Tensor
    seq_lens: Tensor
    row_order: Tensor
    rows: Tensor
    indexer_plan: IndexerPlan
    attention_plan: SparseMlaPlan

    def contiguous(self) -> "KeyPlaces":
        """From transformers 5.18 on, `generate` calls this on the masks that it makes for a static cache."""
        return self


def find_key_places(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    mask_function: Any,
    attention_mask: Tensor | None,
    config: Any,
    dtype: torch.dtype,
    device: torch.device,
    **_: Any,
) -> KeyPlaces:
    """A mask function of transformers' AttentionMaskInterface."""
    if mask_function is not causal_mask_function:
        raise ValueError(
            "sparse attention takes only a causal mask with padding, and no sequences packed into one row; "
            'call model.set_attn_implementation("sdpa") for dense attention'
        )
    real = (torch.arange(kv_length, device=device) < q_offset + q_length).expand(batch_size, -1)
    if attention_mask is not None:
        real = real & prepare_padding_mask(attention_mask, kv_length, 0)[:, :kv_length]  # type: ignore[index]
    sequences = torch.arange(batch_size, device=device)[:, None]
    pages = real.argsort(descending=True, stable=True) + sequences * kv_length
    order = real[:, torch.arange(q_length, device=device) + q_offset].argsort(stable=True) + sequences * q_length
    lengths = real.sum(1, dtype=torch.int32)

    def queries(heads: int, width: int) -> Tensor:
        return torch.empty((), dtype=dtype, device=device).expand(batch_size, q_length, heads, width)

    q = queries(config.num_attention_heads, config.kv_lora_rank + config.qk_rope_head_dim)
    return KeyPlaces(
        *(pages.int(), lengths, order.flatten(), torch.arange(order.numel(), device=device)),
        indexer_plan(queries(config.index_n_heads, config.index_head_dim), lengths),
        sparse_mla_plan(q, lengths, window=NO_WINDOW, topk=config.index_topk),
    )
