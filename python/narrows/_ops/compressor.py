"""The KV compressor of DeepSeek V4 and V4.1: one latent for each group of consecutive tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._native import flag, integer, library, real
from narrows._ops.dispatch import traceable


class CompressedKV(NamedTuple):
    """`[G, D]` in the dtype of `norm_weight`; int32 `[G]`; int32 `[G]`. Rows with no group are 0, -1 and -1."""

    latent: Tensor
    positions: Tensor
    token_index: Tensor


def _empty_results(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    kv, norm_weight, start_positions, ratio = arguments[:4]
    # The library refuses other arguments, whose results must not be allocated first.
    columns, shape = norm_weight.numel(), kv.shape
    tokens = shape[0] if len(shape) == 2 and shape[1] >= columns else 0
    groups = tokens // (ratio if ratio > 0 else 1) + start_positions.numel()
    # sym_min is slow, and so is min.
    rows = (groups if groups < tokens else tokens) if type(groups) is int else torch.sym_min(tokens, groups)
    positions = kv.new_empty(rows, dtype=torch.int32)
    return kv.new_empty(rows, columns, dtype=norm_weight.dtype), positions, torch.empty_like(positions)


@traceable(
    "compress_kv(Tensor kv, Tensor norm_weight, Tensor start_positions, int ratio, Tensor cu_seqlens_q, Tensor? gate, "
    "Tensor(a!)? state, Tensor? block_table, Tensor? position_bias, bool overlap, float eps) "
    "-> (Tensor, Tensor, Tensor)",
    _empty_results,
)
def _compress_kv(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    results = _empty_results(*arguments)
    library.compress_kv(*arguments + results)
    return results


def compress_kv(
    kv: Tensor,
    norm_weight: Tensor,
    cu_seqlens_q: Tensor,
    start_positions: Tensor,
    gate: Tensor | None = None,
    state: Tensor | None = None,
    block_table: Tensor | None = None,
    position_bias: Tensor | None = None,
    *,
    ratio: int,
    overlap: bool = False,
    eps: float = 1e-6,
) -> CompressedKV:
    """Averages each finished group of `ratio` tokens under a softmax for each channel, and applies an RMS norm.

    There are G = min(T, T // ratio + B) result rows. The finished groups come first, by request and then by position,
    each with the position of its first token and the row of its last. Afterwards the newest tokens are in `state`.
    A ratio of 1 takes none of the optional tensors, and any other needs `gate`, `state` and `block_table`.

    Args:
        kv: A float `[T, W]`, where W is 2D with `overlap`, and otherwise D.
        norm_weight: A float `[D]`. The latents have its dtype.
        cu_seqlens_q: int32 `[B + 1]`, each request's first row. Rows from the last entry on are padding.
        start_positions: int32 `[B]`, the tokens that each request had before. Lower it to reject draft tokens.
        gate: The logits, like `kv`.
        state: float32 `[blocks, S, 2W]`, changed in place. A row is a token's `kv` and then its `gate`.
        block_table: int32 `[B, n]`. Position p of request b is `state[block_table[b, p // S % n], p % S]`. -1 is none.
        position_bias: float32 `[ratio, W]`. Row p % ratio is added to the logits of position p.
        ratio: Tokens for each latent.
        overlap: A group pools its own tokens' upper D columns with the previous group's lower D.
        eps: Added to the norm's mean square.
    """
    ratio, overlap, eps = integer("ratio", ratio), flag("overlap", overlap), real("eps", eps)
    results = _compress_kv(
        kv, norm_weight, start_positions, ratio, cu_seqlens_q, gate, state, block_table, position_bias, overlap, eps
    )
    return CompressedKV(*results)
