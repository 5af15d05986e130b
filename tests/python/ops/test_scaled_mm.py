"""scaled_mm on every back end, against float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import formats
from support.products import FORMS, check_scaled_mm, random_operands, results
from support.tensors import FLOAT_TYPES, FP8, LAYOUTS, assert_same, bits, far_apart, laid_out
from support.weights import random_codes

import narrows

every_form = pytest.mark.parametrize("form", FORMS)


def check_exact(a, b, want):
    one = torch.ones((), device=a.device)
    for got in results(narrows.scaled_mm, a, b, one, one, out_dtype=torch.float32).values():
        assert_same(got, want.float())


@every_form
@pytest.mark.parametrize("out_dtype", FLOAT_TYPES, ids=str)
def test_shapes_and_biases(device, form, out_dtype):
    shapes = [(1, 1, 1), (1, 64, 128), (7, 33, 47), (16, 128, 256), (47, 130, 300), (130, 264, 144), (3, 1, 1000)]
    for index, (m, n, k) in enumerate(shapes):
        operands = random_operands(form, m, n, k, device)
        check_scaled_mm(*operands, out_dtype=out_dtype)
        check_scaled_mm(*operands, torch.randn(n, device=device).to(FLOAT_TYPES[index % 3]), out_dtype=out_dtype)


@pytest.mark.parametrize("form", ["int8", "fp8"])
@pytest.mark.parametrize("a_shape", [None, (), (1,)], ids=str)
@pytest.mark.parametrize("b_shape", [None, (), (1,)], ids=str)
def test_one_element_scales(device, form, a_shape, b_shape):
    for m in [1, 40]:
        a, b, a_scale, b_scale = random_operands(form, m, 48, 64, device)
        a_scale = a_scale if a_shape is None else a_scale[0].clone().view(a_shape)
        b_scale = b_scale if b_shape is None else b_scale[0].clone().view(b_shape)
        check_scaled_mm(a, b, a_scale, b_scale)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 40, 4099), (19, 64, 1024), (70, 136, 400)])
def test_int8_sums_are_exact(device, m, n, k):
    a, b = random_codes((m, k), "int8", device), random_codes((n, k), "int8", device)
    check_exact(a, b, a.double() @ b.double().T)


@pytest.mark.parametrize("m", [1, 16])
@pytest.mark.parametrize("k", [64, 131_071])
def test_extreme_int8_codes_saturate_nothing(device, m, k):
    for left, right in [(127, 127), (127, -128), (-128, 127), (-128, -128)]:
        a = torch.full((m, k), left, dtype=torch.int8, device=device)
        b = torch.full((16, k), right, dtype=torch.int8, device=device)
        check_exact(a, b, torch.full((m, 16), left * right * k, dtype=torch.float64, device=device))


def test_only_int8_limits_k(device):
    with pytest.raises(ValueError, match=r"at most 131071 columns.*got 131072"):
        narrows.scaled_mm(*random_operands("int8", 1, 2, 131_072, device))
    check_scaled_mm(*random_operands("fp8", 1, 2, 131_200, device))


def test_every_pair_of_fp8_codes(device):
    codes = torch.zeros(256, 16, dtype=torch.uint8, device=device)
    codes[:, 3] = torch.arange(256, device=device)
    values = formats.code_values("fp8", device)
    one = torch.ones((), device=device)
    for got in results(narrows.scaled_mm, codes.view(FP8), codes.view(FP8), one, one, out_dtype=torch.float32).values():
        assert_same(got + 0.0, (values[:, None] * values + 0.0).float())


@pytest.mark.parametrize("form", ["fp8", "fp8_block"])
def test_long_positive_fp8_sums(device, form):
    """Hopper's tensor cores lose a quarter of such a sum, unless it is folded into float32 on the way."""
    for m, n in [(1, 128), (16, 4096), (300, 4096), (2048, 2048)] if device == "cuda" else [(1, 64), (9, 20)]:
        a, b, *scales = random_operands(form, m, n, 17408, device)
        check_scaled_mm((bits(a) & 0x7F).view(FP8), (bits(b) & 0x7F).view(FP8), *scales, out_dtype=torch.float32)


@pytest.mark.parametrize("out_dtype", FLOAT_TYPES[1:], ids=str)
def test_result_is_rounded_once(device, out_dtype):
    a, b = random_codes((32, 16), "int8", device), random_codes((64, 16), "int8", device)
    scale = torch.full((), 2.0**-4, device=device)
    bias = torch.randn(64, device=device) * 100
    want = ((a.double() @ b.double().T).float() * 2.0**-8 + bias).to(out_dtype)
    for got in results(narrows.scaled_mm, a, b, scale, scale, bias, out_dtype=out_dtype).values():
        assert_same(got, want)


@every_form
def test_nan_scale_reaches_its_row_only(device, form):
    a, b, a_scale, b_scale = random_operands(form, 20, 48, 256, device)
    clean = results(narrows.scaled_mm, a, b, a_scale, b_scale)
    bits(a)[3], a_scale[3] = 0, math.nan
    for kernel, got in results(narrows.scaled_mm, a, b, a_scale, b_scale).items():
        clean[kernel][3] = math.nan
        assert_same(got, clean[kernel])


@every_form
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strides(device, form, layout):
    for m, n, k in [(1, 1, 40), (5, 24, 200), (40, 144, 256)]:
        operands = [*random_operands(form, m, n, k, device), torch.randn(n, device=device)]
        for index, operand in enumerate(operands):
            check_scaled_mm(*operands[:index], laid_out(operand, layout), *operands[index + 1 :])


@every_form
def test_broadcast_operands(device, form):
    operands = [*random_operands(form, 6, 32, 144, device), torch.randn(32, device=device)]
    check_scaled_mm(*(operand[:1].expand_as(operand) for operand in operands))


@every_form
def test_no_tokens(device, form):
    out = narrows.scaled_mm(*random_operands(form, 0, 5, 128, device), out_dtype="float16")
    assert (out.shape, out.dtype) == ((0, 5), torch.float16)


@pytest.mark.parametrize("form", ["int8", "fp8"])
def test_offsets_past_32_bits(device, form):
    a, b, *scales = random_operands(form, 5, 16, 256, device)
    check_scaled_mm(far_apart(a), b, *scales)
    check_scaled_mm(a, far_apart(b), *scales)


@every_form
@given(
    sizes=st.tuples(st.integers(1, 70), st.integers(1, 150), st.integers(1, 400)),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 5),
    bias_type=st.sampled_from([None, *FLOAT_TYPES]),
    out_dtype=st.sampled_from(FLOAT_TYPES),
)
def test_drawn_shapes(device, form, sizes, layouts, bias_type, out_dtype):
    bias = None if bias_type is None else torch.randn(sizes[1], device=device).to(bias_type)
    check_scaled_mm(*map(laid_out, [*random_operands(form, *sizes, device), bias], layouts), out_dtype=out_dtype)
