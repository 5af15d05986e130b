"""The mixing of residual streams around each sublayer of DeepSeek V4 and V4.1."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._native import integer, library, real
from narrows._ops.dispatch import traceable


class HyperMix(NamedTuple):
    """A sublayer's input `hidden`, `[T, H]`, and the float32 `pre` and `post`, `[T, M]`, and `comb`, `[T, M, M]`."""

    hidden: Tensor
    pre: Tensor
    post: Tensor
    comb: Tensor


def _empty_mix(residual: Tensor, *_: Any) -> tuple[Tensor, ...]:
    tokens, streams, width = residual.shape if residual.ndim == 3 else (0, 0, 0)
    pre = residual.new_empty(tokens, streams, dtype=torch.float32)
    return residual.new_empty(tokens, width), pre, torch.empty_like(pre), pre.new_empty(tokens, streams, streams)


@traceable(
    "hc_pre(Tensor residual, Tensor weight, Tensor scale, Tensor bias, Tensor? pre_mix, int sinkhorn_iters, "
    "float norm_eps, float eps) -> (Tensor, Tensor, Tensor, Tensor)",
    _empty_mix,
)
def _hc_pre(residual: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    outputs = _empty_mix(residual)
    library.hc_pre(residual, *rest, *outputs)
    return outputs


def hc_pre(
    residual: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    pre_mix: Tensor | None = None,
    *,
    sinkhorn_iters: int = 20,
    norm_eps: float = 1e-6,
    eps: float = 1e-6,
) -> HyperMix:
    """Collapses the residual streams to a sublayer's input, and computes the coefficients that `hc_post` takes.

    Args:
        residual: A float `[T, M, H]`, with M from 1 to 8 and H a multiple of 8.
        weight: float32 `[M·(M+2), M·H]`: the rows of `pre`, of `post` and of `comb`. A GPU rounds it to TF32.
        scale: float32 `[3]`, one for each of those.
        bias: float32 `[M·(M+2)]`.
        pre_mix: float32 `[T, M]`, to collapse with in place of this call's `pre`. V4.1 passes the previous sublayer's.
        sinkhorn_iters: How often the columns of `comb` are normalized, with its rows in between. 1 to 10000.
        norm_eps: Added to the mean square of a token's streams.
        eps: Added to `pre`, to the softmax that `comb` starts from, and to each sum that it is divided by.
    """
    options = integer("sinkhorn_iters", sinkhorn_iters), real("norm_eps", norm_eps), real("eps", eps)
    return HyperMix(*_hc_pre(residual, weight, scale, bias, pre_mix, *options))


def _empty_residual(_hidden: Tensor, residual: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(residual, memory_format=torch.contiguous_format)


@traceable("hc_post(Tensor hidden, Tensor residual, Tensor post, Tensor comb) -> Tensor", _empty_residual)
def _hc_post(hidden: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    out = _empty_residual(hidden, residual)
    library.hc_post(hidden, residual, post, comb, out)
    return out


def hc_post(hidden: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """Returns the new streams: `post[t, j] · hidden[t] + Σ_i comb[t, i, j] · residual[t, i]`, rounded once.

    `hidden` is the sublayer's output, `[T, H]` in the type of `residual`. The others are as `hc_pre` has them.
    """
    return _hc_post(hidden, residual, post, comb)
