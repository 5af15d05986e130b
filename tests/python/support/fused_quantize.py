"""The formulas of rms_norm_quantize and gated_quantize in float64, and checks against them."""

import torch

import narrows
from support import formats
from support.tensors import assert_same, poisoned_allocations

ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    "swiglu_oai": lambda x: x * torch.sigmoid(1.702 * x),
}


def input_format(scheme):
    return {"dtype": "fp8" if "fp8" in scheme else "int8", "granularity": 128 if scheme == "fp8_block" else "row"}


def quantized_for(scheme, x):
    return narrows.quantize(x, **input_format(scheme))


def gated(gate_up, activation="silu", limit=None):
    gate, up = gate_up.double().unflatten(-1, (2, -1)).unbind(-2)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return ACTIVATIONS[activation](gate) * (up + 1 if activation == "swiglu_oai" else up)


def check_norm(x, weight, scheme, residual=None, eps=1e-6, weight_offset=0.0, keep_normalized=False, prefetch=None):
    options = {"eps": eps, "weight_offset": weight_offset, "prefetch": prefetch}
    with poisoned_allocations():
        got = narrows.rms_norm_quantize(x, weight, scheme, residual, keep_normalized=keep_normalized, **options)
        normalized = narrows.rms_norm_quantize(x, weight, scheme, residual, keep_normalized=True, **options).normalized
    assert (got.residual is None, got.normalized is None) == (residual is None, not keep_normalized)
    total = x if residual is None else (x.float() + residual.float()).to(x.dtype)
    if residual is not None:
        assert_same(got.residual, total)
    total = total.double()
    want = total * (total.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight.double() + weight_offset)
    info = torch.finfo(x.dtype)
    torch.testing.assert_close(normalized.double(), want, rtol=info.eps / 2 + 2e-6, atol=info.tiny * info.eps)
    if x.numel():
        for part, expected in zip(got.quantized, formats.quantize(normalized, **input_format(scheme)), strict=True):
            assert_same(part, expected)


def check_gated(gate_up, scheme, activation="silu", limit=None, prefetch=None):
    """The floats are never stored, and may be an ulp off. So each code must be the nearest to some value that close."""
    with poisoned_allocations():
        got = narrows.gated_quantize(gate_up, scheme, activation=activation, limit=limit, prefetch=prefetch)
    want, form = gated(gate_up, activation, limit), input_format(scheme)
    if not want.numel():
        assert got.values.shape == want.shape
        return
    gate, up = gate_up.double().unflatten(-1, (2, -1)).unbind(-2)
    info = torch.finfo(gate_up.dtype)
    slack = want.abs() * (info.eps / 2 + 2e-6) + 3e-7 * (gate * up).abs() + info.tiny * info.eps
    largest = formats.group_amax(want.float(), form["granularity"]).double()
    scale_slack = formats.group_amax(slack.float(), form["granularity"]) + 2e-7 * largest + 1e-35
    assert ((got.scale.double() * formats.LIMITS[form["dtype"]] - largest).abs() <= scale_slack).all()
    scale = formats.spread(got.scale.double(), form["granularity"], want.shape)
    # Half the distance between neighbouring codes
    rounding = scale / 2 if form["dtype"] == "int8" else torch.maximum((want.abs() + slack) / 16, scale / 1024)
    assert ((formats.real_values(*got, **form) - want).abs() <= rounding * (1 + 1e-4) + slack).all()
