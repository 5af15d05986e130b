"""Cases of `moe_route`, with the routers of DeepSeek V4.1 and V3."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from narrows._ops.moe import moe_route
from narrows.bench._memory_bound import MemoryBoundCases, Work

_Routing = tuple[Tensor, Tensor]
_V3_GROUPS, _V3_TOP_GROUPS = 8, 4


def _weigh(scores: Tensor, choices: Tensor, top_k: int, scale: float) -> _Routing:
    ids = choices.topk(top_k).indices
    weights = scores.gather(1, ids)
    return weights / (weights.sum(1, keepdim=True) + 1e-20) * scale, ids.int()


def _v41(logits: Tensor, bias: Tensor) -> _Routing:
    scores = torch.nn.functional.softplus(logits).sqrt()
    return _weigh(scores, scores + bias, top_k=6, scale=1.5)


def _v3(logits: Tensor, bias: Tensor) -> _Routing:
    scores = logits.sigmoid()
    groups = (scores + bias).unflatten(1, (_V3_GROUPS, -1))
    values = groups.topk(2).values.sum(2)
    dropped = torch.ones_like(values, dtype=torch.bool).scatter(1, values.topk(_V3_TOP_GROUPS).indices, False)
    return _weigh(scores, groups.masked_fill(dropped[..., None], -torch.inf).flatten(1), top_k=8, scale=2.5)


def _share_of_other_rows(got: _Routing, expected: _Routing) -> float:
    same = (got[1] == expected[1]) & got[0].isclose(expected[0], rtol=1e-5, atol=0)
    return float((~same.all(1)).double().mean())


def _work(ours: Callable[..., _Routing], formula: Callable[..., _Routing], x: Tensor) -> Work:
    logits, bias = x.float(), torch.randn(x.shape[1], device=x.device) / 10
    # A near-tie may fall either way.
    return Work(ours, formula, (logits, bias), logits.nbytes + bias.nbytes, limit=1e-3, error=_share_of_other_rows)


_route_v41 = partial(moe_route, top_k=6, scoring="sqrt_softplus", scale=1.5)
_route_v3 = partial(moe_route, top_k=8, scoring="sigmoid", scale=2.5, num_groups=_V3_GROUPS, top_groups=_V3_TOP_GROUPS)

CASES = MemoryBoundCases(
    {"moe_route/v41": partial(_work, _route_v41, _v41), "moe_route/v3": partial(_work, _route_v3, _v3)},
    widths={"moe_route/v41": 384, "moe_route/v3": 256},
)
