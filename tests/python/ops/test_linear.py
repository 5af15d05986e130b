"""linear in every scheme and on every back end, against float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import formats
from support.products import check_linear, results
from support.tensors import FLOAT_TYPES, FP8, LAYOUTS, activations, assert_same, bits, far_apart, laid_out
from support.weights import DYNAMIC_SCHEMES, FLOAT_INPUT_KINDS, KINDS, MAIN_KINDS, random_parts

import narrows

every_kind = pytest.mark.parametrize("kind", KINDS)
main_kinds = pytest.mark.parametrize("kind", MAIN_KINDS)


def random_layer(kind, leading, n, k, device, dtype=torch.float32):
    parts = random_parts(kind, (n, k), device)
    x = activations((*leading, parts["values"].shape[1]), device, dtype)
    return x, parts, torch.randn(n, device=device).to(dtype)


def constant(shape, value, device, dtype=torch.int8):
    return torch.full(shape, value, dtype=dtype, device=device)


@every_kind
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_shapes(device, kind, dtype):
    for m, n, k in [(1, 1, 1), (1, 136, 512), (7, 33, 47), (16, 128, 256), (47, 130, 300), (130, 40, 96)]:
        x, parts, bias = random_layer(kind, (m,), n, k, device, dtype)
        check_linear(x, parts, bias if m % 2 else None)


@main_kinds
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 4)], ids=str)
def test_leading_axes(device, kind, leading):
    check_linear(*random_layer(kind, leading, 24, 200, device))


@main_kinds
@pytest.mark.parametrize("leading", [(0,), (2, 0)], ids=str)
def test_no_tokens(device, kind, leading):
    x, parts, bias = random_layer(kind, leading, 24, 128, device, torch.bfloat16)
    out = narrows.linear(x, narrows.pack_weight(**parts), bias)
    assert (out.shape, out.dtype) == ((*leading, 24), torch.bfloat16)


@main_kinds
def test_strides_and_bias_types(device, kind):
    for index, layout in enumerate(LAYOUTS):
        for leading in [(9,), (2, 3)]:
            x, parts, bias = random_layer(kind, leading, 40, 200, device, torch.bfloat16)
            check_linear(laid_out(x, layout), parts, laid_out(bias.to(FLOAT_TYPES[index % 3]), layout))


@pytest.mark.parametrize("k", [100, 104])
def test_what_follows_a_row_is_not_multiplied(device, k):
    x, parts, bias = random_layer("w8a16", (20,), 40, k, device, torch.bfloat16)
    check_linear(x.new_full((20, 128), math.nan)[:, :k].copy_(x), parts, bias)


@pytest.mark.parametrize("kind", ["w8a8_dynamic", "w8a8_static", "fp8_block"])
def test_offsets_past_32_bits(device, kind):
    x, parts, bias = random_layer(kind, (5,), 32, 256, device, torch.bfloat16)
    check_linear(far_apart(x), parts, bias)


@pytest.mark.parametrize("zero_point", [None, -128, 0, 127])
def test_static_zero_points(device, zero_point):
    x, parts, bias = random_layer("w8a8_static", (19,), 48, 208, device)
    del parts["input_zero_point"]
    if zero_point is not None:
        parts["input_zero_point"] = torch.tensor([zero_point], device=device)
    x[0, :3] = torch.tensor([3e38, -3e38, 1e-42], device=device)
    check_linear(x, parts, bias)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("k", [37, 9000])
def test_static_rows_that_are_not_finite_give_nan(device, dtype, k):
    x, parts, bias = random_layer("w8a8_static", (7,), 16, k, device, dtype)
    weight = narrows.pack_weight(**parts)
    clean = results(narrows.linear, x, weight, bias)
    x[0, 0], x[2, k // 2], x[4, -1], x[6] = math.nan, math.inf, -math.inf, math.nan
    for kernel, got in results(narrows.linear, x, weight, bias).items():
        assert got[::2].isnan().all()
        assert_same(got[1::2], clean[kernel][1::2])


@pytest.mark.parametrize("input_scale", [1e-25, 0.05, 1e25])
def test_static_codes_are_those_of_quantize(device, input_scale):
    """The identity weight shows each code."""
    x, scale = torch.randn(5, 203, device=device) * 90 * input_scale, torch.tensor([input_scale], device=device)
    zero_point, identity = torch.tensor([-37], device=device), torch.eye(200, device=device).to(torch.int8)
    ones = torch.ones(200, device=device)
    weight = narrows.pack_weight(identity, ones, "w8a8_static", input_scale=scale, input_zero_point=zero_point)
    for rows in (x[:, :200].contiguous(), x[:, 3:]):
        codes = narrows.quantize(rows, "int8", scale, zero_point, granularity="tensor").values
        assert_same(narrows.linear(rows, weight), (codes.float() + 37) * scale)


@pytest.mark.parametrize("m", [1, 20])
@pytest.mark.parametrize("k", [70_000, 131_071])
def test_static_sum_passes_int32_after_its_correction(device, m, k):
    one = torch.ones(16, device=device)
    for value, zero_point in [(1000, -128), (-1000, 127)]:
        static = {"input_scale": one[:1], "input_zero_point": constant((1,), zero_point, device)}
        weight = narrows.pack_weight(constant((16, k), -128, device), one, "w8a8_static", **static)
        want = constant((m, 16), math.copysign(255, value) * -128 * k, device, torch.float64)
        for got in results(narrows.linear, constant((m, k), value, device, torch.float32), weight).values():
            torch.testing.assert_close(got.double(), want, rtol=2**-22, atol=0)


@pytest.mark.parametrize("m", [1, 16])
@pytest.mark.parametrize(("code", "step"), [(-8, None), (7, None), (-8, 16), (-8, -16), (7, 18), (7, 19), (1, -128)])
def test_extreme_four_bit_products(device, m, code, step):
    """Products with the group scale at the edges of int8, and just past them, over the longest K."""
    k = 130_816
    group_scale = None if step is None else constant((16, k // 128), step, device, torch.float32)
    scale = torch.ones(16, device=device)
    weight = narrows.pack_weight(constant((16, k), code, device), scale, "w4a8_dynamic", group_scale=group_scale)
    want = constant((m, 16), -127 * code * (step or 1) * k, device, torch.float64)
    for got in results(narrows.linear, constant((m, k), -127, device, torch.float32), weight).values():
        torch.testing.assert_close(got.double(), want, rtol=1e-5, atol=0)


def test_negative_group_scale(device):
    group_scale = torch.tensor([[0.5, -0.25]], device=device)
    values, scale = constant((1, 256), 1, device), torch.ones(1, device=device)
    weight = narrows.pack_weight(values, scale, "w4a8_dynamic", group_scale=group_scale)
    assert narrows.linear(constant((1, 256), 127, device, torch.float32), weight).item() == 32 * 127


@pytest.mark.parametrize("scheme", DYNAMIC_SCHEMES)
def test_zero_row_gives_the_bias(device, scheme):
    x, parts, bias = random_layer(scheme, (2,), 32, 256, device)
    x[0], x[1, :128] = 0, 0
    check_linear(x, parts, bias)
    for got in results(narrows.linear, x, narrows.pack_weight(**parts), bias).values():
        assert_same(got[0], bias)


@main_kinds
@pytest.mark.parametrize("m", [3, 70])
def test_rows_do_not_depend_on_other_rows(device, kind, m):
    x, parts, bias = random_layer(kind, (m,), 48, 256, device, torch.bfloat16)
    weight = narrows.pack_weight(**parts)
    clean = results(narrows.linear, x, weight, bias)
    x[2:] *= 1000
    x[0, 200], x[2, 0] = math.nan, math.inf
    for kernel, got in results(narrows.linear, x, weight, bias).items():
        assert_same(got[1], clean[kernel][1])
        assert got[3:].isfinite().all()
        assert got[0].isnan().all()
        assert not got[2].isfinite().any()
        assert kind in FLOAT_INPUT_KINDS or got[2].isnan().all()


@pytest.mark.parametrize("kind", ["w8a8_dynamic", "w8a8_static", "w4a8_dynamic-int-128"])
def test_integer_results_do_not_depend_on_the_batch(device, kind):
    x, parts, _ = random_layer(kind, (150,), 64, 1024, device)
    weight = narrows.pack_weight(**parts)
    with narrows.gemm_backend("native"):
        batch = narrows.linear(x, weight)
        for m in [1, 8, 64]:
            assert_same(narrows.linear(x[:m], weight), batch[:m])


@pytest.mark.parametrize("scheme", ["fp8_per_tensor", "fp8_per_channel", "fp8_block"])
@pytest.mark.parametrize(("n", "k"), [(256, 512), (250, 300)])
def test_fp8_stays_close_to_bfloat16(device, scheme, n, k):
    w = torch.randn(n, k, device=device).bfloat16()
    weight = narrows.quantize_weight(w, scheme)
    for m in [1, 7, 16, 47, 128]:
        x = torch.randn(m, k, device=device).bfloat16()
        assert_same(narrows.quantize(x, "fp8").scale, formats.divide(x.abs().amax(1), 448))
        want = (x.float() @ w.float().T).bfloat16().double().flatten()
        for got in results(narrows.linear, x, weight).values():
            assert torch.cosine_similarity(got.double().flatten(), want, 0) >= 0.999


@pytest.mark.parametrize("scheme", ["fp8_per_tensor", "fp8_per_channel", "fp8_block"])
def test_long_positive_fp8_sums(device, scheme):
    for m, n in [(1, 4096), (300, 4096)] if device == "cuda" else [(1, 64), (9, 20)]:
        x, parts, _ = random_layer(scheme, (m,), n, 17408, device)
        parts["values"] = (bits(parts["values"]) & 0x7F).view(FP8)
        check_linear(x.abs(), parts)


@pytest.mark.parametrize("m", [1, 40])
def test_every_fp8_weight_code(device, m):
    codes = torch.zeros(256, 16, dtype=torch.uint8, device=device)
    codes[:, 5] = torch.arange(256, device=device)
    weight = narrows.pack_weight(codes.view(FP8), torch.ones((), device=device), "fp8_per_tensor")
    want = (formats.code_values("fp8", device) * 448 + 0.0).float().expand(m, -1)
    for got in results(narrows.linear, constant((m, 16), 448, device, torch.float32), weight).values():
        assert_same(got + 0.0, want)


@main_kinds
def test_result_does_not_depend_on_the_thread_count(kind):
    x, parts, bias = random_layer(kind, (33,), 200, 512, "cpu")
    weight = narrows.pack_weight(**parts)
    threads = torch.get_num_threads()
    outputs = []
    try:
        for count in [1, 3]:
            torch.set_num_threads(count)
            outputs.append(narrows.linear(x, weight, bias))
    finally:
        torch.set_num_threads(threads)
    assert_same(*outputs)


def test_parameters_are_accepted(device):
    x, parts, bias = random_layer("w8a8_dynamic", (3,), 8, 32, device)
    weight = narrows.pack_weight(**parts)
    want = narrows.linear(x, weight, bias)
    got = narrows.linear(x.requires_grad_(), weight, torch.nn.Parameter(bias))
    assert_same(got.detach(), want)


@settings(max_examples=120)
@given(
    kind=st.sampled_from(KINDS),
    sizes=st.tuples(st.integers(1, 70), st.integers(1, 150), st.integers(1, 600)),
    dtype=st.sampled_from(FLOAT_TYPES),
    layout=st.sampled_from(LAYOUTS),
    with_bias=st.booleans(),
)
def test_drawn_shapes(device, kind, sizes, dtype, layout, with_bias):
    x, parts, bias = random_layer(kind, sizes[:1], *sizes[1:], device, dtype)
    check_linear(laid_out(x, layout), parts, bias if with_bias else None)


@pytest.mark.parametrize("scheme", ["w8a8_dynamic", "w4a8_dynamic", "fp8_block"])
@pytest.mark.parametrize("n", [65536, 65539])
def test_results_past_2_to_the_31(gpu, scheme, n):
    weight = narrows.quantize_weight(torch.randn(n, 128, device=gpu), scheme)
    x = torch.randn(32800, 128, device=gpu, dtype=torch.bfloat16)
    with narrows.gemm_backend("native"):
        assert torch.equal(narrows.linear(x, weight)[-3:], narrows.linear(x[-3:], weight, batch_invariant=True))


@pytest.mark.parametrize("scheme", ["w8a8_dynamic", "w4a8_dynamic"])
def test_weights_past_2_to_the_31(gpu, scheme):
    values = torch.randint(-8, 8, (66000, 65536), device=gpu, dtype=torch.int8)
    scale, x = torch.ones(66000, device=gpu), torch.randn(2, 65536, device=gpu)
    whole, last = (narrows.pack_weight(values[first:], scale[first:], scheme) for first in (0, -40))
    assert torch.equal(narrows.linear(x, whole)[:, -40:], narrows.linear(x, last))
