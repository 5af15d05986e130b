"""Cases of `hc_pre` and `hc_post`."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from narrows._ops.hyper_connections import hc_post, hc_pre
from narrows.bench import _shapes
from narrows.bench._memory_bound import MemoryBoundCases, Work

_EPS = 1e-6
_ITERATIONS = 20
# TF32 moves the coefficients, and they move the last bit of some results.
_LIMIT = 3e-3


def random_streams(x: Tensor) -> Tensor:
    """`[T, M, H]` for an `x` of `[T, H]`."""
    return torch.randn((len(x), _shapes.STREAMS, x.shape[1]), dtype=x.dtype, device=x.device)


def relative_error(got: Tensor | Sequence[Tensor], expected: Tensor | Sequence[Tensor]) -> float:
    """The largest among the results."""
    if isinstance(got, Tensor) and isinstance(expected, Tensor):
        return float((got.float() - expected).norm() / expected.float().norm())
    return float(torch.tensor([relative_error(*pair) for pair in zip(got, expected, strict=True)]).max())


def _pre_formula(
    residual: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, pre_mix: Tensor | None = None
) -> tuple[Tensor, ...]:
    streams = residual.shape[1]
    x = residual.float()
    y = x.flatten(1) @ weight.T * (x.square().mean((1, 2)) + _EPS).rsqrt()[:, None]
    pre = (y[:, :streams] * scale[0] + bias[:streams]).sigmoid() + _EPS
    post = 2 * (y[:, streams : 2 * streams] * scale[1] + bias[streams : 2 * streams]).sigmoid()
    comb = (y[:, 2 * streams :] * scale[2] + bias[2 * streams :]).view(-1, streams, streams).softmax(2) + _EPS
    for step in range(2 * _ITERATIONS - 1):
        comb = comb / (comb.sum(1 + step % 2, keepdim=True) + _EPS)
    hidden = ((pre if pre_mix is None else pre_mix)[..., None] * x).sum(1)
    return hidden.to(residual.dtype), pre, post, comb


def _pre(shifted: bool, x: Tensor) -> Work:
    """The roofline reads the residual once, also where `hidden` has to wait for the coefficients."""
    residual = random_streams(x)
    mixes, columns = _shapes.STREAMS * (_shapes.STREAMS + 2), residual[0].numel()
    normal = partial(torch.randn, device=x.device)
    inputs = [residual, normal(mixes, columns) / columns**0.5, normal(3).sigmoid(), normal(mixes)]
    if shifted:
        inputs.append(normal(residual.shape[:2]).sigmoid())
    return Work(hc_pre, _pre_formula, inputs, sum(tensor.nbytes for tensor in inputs), _LIMIT, relative_error)


def _post_formula(hidden: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    result = post[..., None] * hidden[:, None]
    for source in range(residual.shape[1]):
        result = result + comb[:, source, :, None] * residual[:, source, None]
    return result.to(residual.dtype)


def _post(x: Tensor) -> Work:
    comb = torch.rand(len(x), _shapes.STREAMS, _shapes.STREAMS, device=x.device)
    inputs = [x, random_streams(x), comb.sum(1), comb]
    return Work(hc_post, _post_formula, inputs, sum(tensor.nbytes for tensor in inputs), _LIMIT, relative_error)


_VARIANTS: dict[str, Callable[[Tensor], Work]] = {
    "hc_pre/v41": partial(_pre, True),
    "hc_pre/v4": partial(_pre, False),
    "hc_post/bfloat16": _post,
}
CASES = MemoryBoundCases(_VARIANTS, dict.fromkeys(_VARIANTS, _shapes.STREAM_WIDTH))
