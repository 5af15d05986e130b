"""rms_norm_quantize and gated_quantize against their formulas in float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.fused_quantize import ACTIVATIONS, check_gated, check_norm, gated, quantized_for
from support.tensors import FLOAT_TYPES, LAYOUTS, activations, assert_same, bits, far_apart, laid_out

import narrows

SCHEMES = ["w8a8_dynamic", "fp8_per_tensor", "fp8_block"]
HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_widths_of_real_models(device, scheme, dtype):
    for tokens, width in ((1, 5120), (33, 2880), (600, 768), (3, 17408), (40, 17408), (2, 32768), (2, 53248)):
        x, residual = (activations((tokens, width), device, dtype) for _ in range(2))
        weight = torch.randn(width, device=device, dtype=dtype)
        check_norm(x, weight, scheme, residual)
        check_norm(x, weight.float(), scheme, weight_offset=1.0, eps=1e-5, keep_normalized=True)
        for activation in ACTIVATIONS:
            check_gated(torch.cat([x, residual], 1), scheme, activation, 7.0 if tokens == 33 else None)


@given(
    shape=st.tuples(st.integers(0, 3), st.integers(1, 9), st.integers(1, 40) | st.integers(1, 40).map(lambda n: 8 * n)),
    scheme=st.sampled_from(SCHEMES),
    dtypes=st.tuples(*[st.sampled_from(FLOAT_TYPES)] * 2),
    layout=st.sampled_from(LAYOUTS),
    activation=st.sampled_from(list(ACTIVATIONS)),
)
def test_any_shape_type_and_layout(device, shape, scheme, dtypes, layout, activation):
    x, residual = (activations(shape, device, dtypes[0]) for _ in range(2))
    weight = torch.randn(shape[-1], device=device).to(dtypes[1])
    check_norm(laid_out(x, layout), laid_out(weight, layout), scheme, laid_out(residual, layout))
    check_gated(laid_out(torch.cat([x, residual], -1), layout), scheme, activation)


def test_rows_past_2_to_the_31(device):
    x = far_apart(activations((3, 256), device, torch.bfloat16))
    check_norm(x, torch.randn(256, device=device).bfloat16(), "w8a8_dynamic", x)
    check_gated(x, "fp8_block")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_zeros_extreme_values_and_nan_stay_in_their_rows(device, scheme):
    x = activations((6, 256), device, torch.bfloat16)
    x[0], x[1, 3], x[2, 200] = 0, math.nan, math.inf
    weight = torch.ones(256, device=device).bfloat16()
    for factor in (1, 1e-30, 1e30):
        result = narrows.rms_norm_quantize(x, weight * factor, scheme, keep_normalized=True)
        for got, want in zip(result.quantized, quantized_for(scheme, result.normalized), strict=True):
            assert_same(got, want)
        assert result.quantized.scale.view(6, -1).isnan().any(1).tolist() == [False, True, True, False, False, False]
    x[3, 0], x[4, 128:], x[5, 128:] = -1e4, x[4, 128:] * 1e-30, x[5, 128:] * 1e30
    for activation in ACTIVATIONS:
        got = narrows.gated_quantize(x, scheme, activation=activation)
        assert got.scale.flatten().isnan().tolist() == [False, True, True, False, False, False]
        assert not (bits(got.values[:3]) & 0x7F).any()
        check_gated(x[3:], scheme, activation)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_row_has_the_same_bits_in_any_batch(device, scheme):
    x, weight = activations((600, 16400), device, torch.bfloat16), torch.randn(16400, device=device).bfloat16()
    for run in (
        lambda rows: narrows.rms_norm_quantize(rows, weight, scheme, rows).quantized,
        lambda rows: narrows.gated_quantize(rows, scheme),
    ):
        for alone, together in zip(run(x[:1]), run(x), strict=True):
            assert_same(alone, together[:1])


def test_a_long_row_with_a_prefetch(device):
    weight = narrows.quantize_weight(torch.randn(640, 8192, device=device), "w4a8_dynamic")
    check_gated(activations((3, 16384), device, torch.bfloat16), weight.scheme, prefetch=weight)


@pytest.mark.parametrize("scheme", [*SCHEMES, "w4a8_dynamic"])
@pytest.mark.parametrize("compiled", [False, True])
def test_an_mlp_block(device, scheme, compiled):
    """With the prefetch hint, which must change nothing."""
    gate_up, down = (
        narrows.quantize_weight(torch.randn(n, k, device=device) / k**0.5, scheme) for n, k in ((768, 512), (512, 384))
    )
    weight = torch.randn(512, device=device).bfloat16()

    def block(x, residual):
        normed = narrows.rms_norm_quantize(x, weight, scheme, residual, prefetch=gate_up)
        both = narrows.linear(normed.quantized, gate_up, out_dtype=x.dtype)
        hidden = narrows.gated_quantize(both, scheme, prefetch=down)
        return narrows.linear(hidden, down, out_dtype=x.dtype), normed.residual

    torch.compiler.reset()
    run = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else block
    for tokens in (5, 18, 1, 300):
        x, residual = (activations((2, tokens, 512), device, torch.bfloat16) for _ in range(2))
        got, total = run(x, residual)
        normalized = narrows.rms_norm_quantize(total, weight, scheme, keep_normalized=True).normalized
        # Quantized apart, since floats could take another kernel, whose last bits the requantization would magnify.
        both = narrows.linear(quantized_for(scheme, normalized), gate_up, out_dtype=x.dtype)
        want = narrows.linear(quantized_for(scheme, gated(both).bfloat16()), down, out_dtype=x.dtype)
        assert (got - want).float().norm() < 3e-3 * want.float().norm()


def test_inductor_keeps_the_layout_of_block_scales(device):
    weight = narrows.quantize_weight(torch.randn(16, 256, device=device), "fp8_block")

    def layer(x):
        return narrows.linear(narrows.gated_quantize(x, "fp8_block"), weight, out_dtype=x.dtype)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for tokens in (5, 8, 18):
        x = activations((tokens, 512), device, torch.bfloat16)
        assert_same(compiled(x), layer(x))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("dynamically, got w8a8_static", lambda x: narrows.gated_quantize(x, "w8a8_static")),
        (r"gate_up must be \[..., 2K\]", lambda x: narrows.gated_quantize(x[:, 1:], "fp8_block")),
        ("activation must be silu", lambda x: narrows.gated_quantize(x, "fp8_block", activation="relu")),
        ("limit must be positive", lambda x: narrows.gated_quantize(x, "fp8_block", limit=0)),
        ("weight must have shape", lambda x: narrows.rms_norm_quantize(x, x[0, 1:], "fp8_block")),
        ("residual must be float32", lambda x: narrows.rms_norm_quantize(x, x[0], "fp8_block", x.half())),
        ("eps must be finite", lambda x: narrows.rms_norm_quantize(x, x[0], "fp8_block", eps=-1)),
        ("prefetch must be a QuantizedWeight", lambda x: narrows.rms_norm_quantize(x, x[0], "fp8_block", prefetch=x)),
    ],
)
def test_bad_arguments(message, call):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(2, 8))
