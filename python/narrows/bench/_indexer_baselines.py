"""The baselines of `indexer_topk`: what they share, and that of torch. All write every score, and then select."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from narrows._ops.quantize import dequantize
from narrows.bench import _baselines, _checkout
from narrows.bench._case import Baseline
from narrows.bench._timer import Call, cold_clones

# A prefill takes long enough for a few calls to time it, and the scores that it writes empty the caches.
PREFILL_CALLS = 2

_EAGER = Baseline(
    "torch_widened", "matmul, ReLU, weighted sum and topk in eager torch, on keys that are already floats", is_slow=True
)
# Of the largest score. Sums in bfloat16 move the cut by less.
_ERROR_LIMIT = 0.02
# No baseline is run where the scores would take more than 4 GiB.
_MAX_SCORES = 2**30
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


def calls(search: Search, error: Callable[[Tensor], float]) -> _baselines.BaselineCalls:
    """`error` takes the chosen positions."""
    if len(search.weights) * search.keys > _MAX_SCORES:
        return {}
    makers: dict[Baseline, Callable[[Search], list[Call]]] = {_EAGER: _eager_calls}
    for library in _checkout.other_libraries("INDEXER") if search.weights.is_cuda else ():
        makers |= library(search)

    def contender(make: Callable[[Search], list[Call]]) -> _baselines.Contender:
        return _baselines.Contender(make(search), error, _ERROR_LIMIT)

    found: _baselines.BaselineCalls = {}
    for baseline, make in makers.items():
        found |= _baselines.checked(baseline, partial(contender, make))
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
