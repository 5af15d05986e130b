"""Random arguments of hc_pre, and calls of it and of hc_post that are checked against float64."""

import torch

import narrows
from support.residual import assert_rounded
from support.tensors import activations, poisoned_allocations

# Of a coefficient. TF32 keeps 11 bits of each factor of logits that are about 1.
COEFFICIENT_ERROR = {"cpu": 1e-5, "cuda": 2e-3}


def draw(shape, device, dtype=torch.bfloat16, shifted=True):
    tokens, streams, width = shape
    mixes = streams * (streams + 2)
    return [
        activations(shape, device, dtype),
        torch.randn(mixes, streams * width, device=device) / (streams * width) ** 0.5,
        torch.tensor([0.9, 0.5, 1.2], device=device),
        torch.randn(mixes, device=device),
        *[torch.rand(tokens, streams, device=device)] * shifted,
    ]


def coefficients(residual, weight, scale, bias, sinkhorn_iters=20, norm_eps=1e-6, eps=1e-6):
    streams = residual.shape[1]
    sizes = [streams, streams, streams**2]
    x = residual.double().flatten(1)
    y = x @ weight.double().T / (x.square().mean(1, keepdim=True) + norm_eps).sqrt()
    pre, post, comb = (s * part + b for s, part, b in zip(scale, y.split(sizes, 1), bias.split(sizes), strict=True))
    comb = comb.unflatten(1, (streams, streams)).softmax(2) + eps
    for iteration in range(sinkhorn_iters):
        if iteration:
            comb /= comb.sum(2, keepdim=True) + eps
        comb /= comb.sum(1, keepdim=True) + eps
    return pre.sigmoid() + eps, 2 * post.sigmoid(), comb


def check_pre(*inputs, **options):
    residual = inputs[0]
    with poisoned_allocations():
        mix = narrows.hc_pre(*inputs, **options)
    for got, want in zip(mix[1:], coefficients(*inputs[:4], **options), strict=True):
        torch.testing.assert_close(got, want.float(), rtol=0, atol=COEFFICIENT_ERROR[residual.device.type])
    factors = inputs[4] if len(inputs) == 5 else mix.pre
    assert_rounded(mix.hidden, (factors.double()[..., None] * residual).sum(1), residual.dtype)
    return mix


def check_post(hidden, residual, post, comb):
    with poisoned_allocations():
        got = narrows.hc_post(hidden, residual, post, comb)
    want = post.double()[..., None] * hidden[:, None] + comb.double().mT @ residual.double()
    assert_rounded(got, want, residual.dtype)
