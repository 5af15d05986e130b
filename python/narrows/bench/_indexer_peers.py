"""What torch, and DeepGEMM with FlashInfer, offer in place of `indexer_topk`. Both write all scores, then select."""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from narrows._ops.quantize import dequantize
from narrows.bench import _peers
from narrows.bench._row import Peer
from narrows.bench._timer import Call, cold_clones

# A prefill takes long enough for a few calls to time it, and the scores that it writes empty the caches.
PREFILL_CALLS = 2

_EAGER = Peer(
    "torch_widened", "matmul, ReLU, weighted sum and topk in eager torch, on keys that are already floats", is_slow=True
)
_PACKAGES = ("sgl-deep-gemm", "flashinfer-python")
_OWN_CHOICE = Peer("deep_gemm_flashinfer", "DeepGEMM's FP8 scores of all keys, then FlashInfer's top-k", _PACKAGES)
_CUB = Peer("deep_gemm_flashinfer_cub", "the same, with FlashInfer made to use its CUB back end", _PACKAGES)
# Of the largest score. Sums in bfloat16 move the cut by less.
_ERROR_LIMIT = 0.02
# No peer is run where the scores would take more than 4 GiB.
_MOST_SCORES = 2**30
# The heads' scores that torch holds at a time
_CHUNK_SCORES = 2**29


class Search(NamedTuple):
    """With a `block_table`, one query for each sequence of so many paged `keys`. Otherwise one causal sequence."""

    q: tuple[Tensor, Tensor]
    k: tuple[Tensor, Tensor]
    weights: Tensor
    block_table: Tensor | None
    keys: int
    topk: int
    dtype: str

    def lengths(self) -> Tensor:
        """The keys that each query sees."""
        places = torch.arange(1 - len(self.weights), 1, dtype=torch.int32, device=self.weights.device)
        return places + self.keys if self.block_table is None else torch.full_like(places, self.keys)


def calls(search: Search, error: Callable[[Tensor], float]) -> _peers.PeerCalls:
    """`error` takes the chosen positions."""
    if len(search.weights) * search.keys > _MOST_SCORES:
        return {}
    makers: dict[Peer, Callable[[Search], list[Call]]] = {_EAGER: _eager_calls}
    if search.weights.is_cuda:
        makers[_OWN_CHOICE] = partial(_library_calls, environment={})
        if search.block_table is not None:
            makers[_CUB] = partial(_library_calls, environment={"FLASHINFER_TOPK_ALGO": "cub"})

    def contender(make: Callable[[Search], list[Call]]) -> _peers.Contender:
        return _peers.Contender(make(search), error, _ERROR_LIMIT)

    found: _peers.PeerCalls = {}
    for peer, make in makers.items():
        found |= _peers.checked(peer, partial(contender, make))
    return found


def _eager_calls(search: Search) -> list[Call]:
    dtype = torch.bfloat16 if search.weights.is_cuda else torch.float32
    q, k = (dequantize(*pair, search.dtype, out_dtype=dtype) for pair in (search.q, search.k))
    weights = search.weights.to(dtype)
    if search.block_table is None:
        return [partial(_eager_prefill, q, k, weights, search.lengths(), search.topk)]
    copies = cold_clones(k[search.block_table].flatten(1, 2))
    return [partial(_eager_decode, q, keys, weights, search.topk) for (keys,) in copies]


def _eager_decode(q: Tensor, k: Tensor, weights: Tensor, topk: int) -> Tensor:
    return ((k @ q.mT).relu_() @ weights[:, :, None])[..., 0].topk(topk, sorted=False).indices


def _eager_prefill(q: Tensor, k: Tensor, weights: Tensor, lengths: Tensor, topk: int) -> Tensor:
    rows, positions = max(_CHUNK_SCORES // (q.shape[1] * len(k)), 1), torch.arange(len(k), device=k.device)
    chosen = []
    for queries, factors, ends in zip(q.split(rows), weights.split(rows), lengths.split(rows), strict=True):
        scores = (factors[:, None] @ (queries @ k.T).relu_())[:, 0]
        chosen.append(scores.masked_fill_(positions >= ends[:, None], -torch.inf).topk(topk, sorted=False).indices)
    return torch.cat(chosen)


def _library_calls(search: Search, *, environment: dict[str, str]) -> list[Call]:
    import deep_gemm
    import flashinfer

    deep_gemm.set_pdl(True)
    (q, q_scale), (k, k_scale), lengths = search.q, search.k, search.lengths()
    weights, zeros = search.weights * q_scale, torch.zeros_like(lengths)

    def select(score: Callable[[], Tensor]) -> Tensor:
        with mock.patch.dict(os.environ, environment):
            chosen: Tensor = flashinfer.top_k_ragged_transform(score(), zeros, lengths, search.topk)
        return chosen

    if search.block_table is None:
        score = partial(deep_gemm.fp8_mqa_logits, q, (k, k_scale), weights, zeros, lengths, max_seqlen_k=search.keys)
        return [partial(select, score)] * PREFILL_CALLS
    # A page holds all its codes, then all its scales.
    pages = torch.cat([part.flatten(1).view(torch.uint8) for part in (k, k_scale)], 1).view(*k.shape[:2], 1, -1)
    plan = deep_gemm.get_paged_mqa_logits_metadata(lengths[:, None], k.shape[1], deep_gemm.get_num_sms())
    rest = (weights, lengths[:, None], search.block_table, plan, search.keys)
    return [
        partial(select, partial(deep_gemm.fp8_paged_mqa_logits, q[:, None], *copy, *rest))
        for copy in cold_clones(pages)
    ]
