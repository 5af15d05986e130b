"""dequantize, bit for bit against float64 maths."""

import math

import pytest
import torch
from support import formats
from support.formats import FOUR_BIT_TYPES, LIMITS, MX_TYPES, PLAIN_TYPES
from support.tensors import FLOAT_TYPES, LAYOUTS, assert_same, far_apart, laid_out, poisoned_allocations

import narrows


def check(values, scale, dtype, zero_point=None, granularity=None):
    want = formats.real_values(values, scale, dtype, zero_point, granularity=granularity).float()
    for out_dtype in FLOAT_TYPES:
        with poisoned_allocations():
            got = narrows.dequantize(values, scale, dtype, zero_point, granularity=granularity, out_dtype=out_dtype)
        assert_same(got, want.to(out_dtype))
        assert got.is_contiguous()


def random_case(shape, dtype, granularity, device):
    codes = torch.randint(16 if dtype in FOUR_BIT_TYPES else 256, shape, device=device)
    scale = formats.group_amax(torch.rand(shape, device=device), 32 if dtype in MX_TYPES else granularity)
    scale = torch.rand(scale.shape, device=device)
    return formats.pack_codes(codes, dtype), (scale * 30 + 110).to(torch.uint8) if dtype in MX_TYPES else scale


def every_code(dtype, rows, device):
    codes = torch.arange(256, device=device)
    if dtype in FOUR_BIT_TYPES:
        codes = torch.stack([codes % 16, codes // 16], 1).flatten()
    return formats.pack_codes(codes.repeat(rows, 1), dtype)


@pytest.mark.parametrize("dtype", PLAIN_TYPES)
@pytest.mark.parametrize("scale_type", FLOAT_TYPES, ids=str)
def test_every_code(device, dtype, scale_type):
    scale = torch.tensor([1, 0.37, 2**-24, 2**-126, 1e-42, 6e4, 3e38, 0, math.inf, math.nan], device=device)
    check(every_code(dtype, len(scale), device), scale.to(scale_type), dtype)


@pytest.mark.parametrize("dtype", MX_TYPES)
@pytest.mark.parametrize("scale_type", [torch.uint8, torch.float8_e8m0fnu], ids=str)
def test_every_mx_code_with_every_scale(device, dtype, scale_type):
    blocks = 16 if dtype == "mxfp4" else 8
    scale = torch.arange(256, device=device).to(torch.uint8)[:, None].repeat(1, blocks)
    check(every_code(dtype, 256, device), scale.view(scale_type), dtype)


@pytest.mark.parametrize("dtype", PLAIN_TYPES)
def test_granularities(device, dtype):
    for granularity in [None, "tensor", 1, 3, 32, 50, 128, 1000, (4, 7), (16, 64), (128, 128)]:
        for k in [270, 288]:
            values, scale = random_case((2, 19, k), dtype, granularity, device)
            zero_point = torch.randint_like(scale, -128, 128).int() if dtype == "int8" and k == 288 else None
            check(values, scale, dtype, zero_point, granularity)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("dtype", LIMITS)
def test_strides(device, dtype, layout):
    for granularity in [None] if dtype in MX_TYPES else ["row", "tensor", 32, (2, 48)]:
        for shape in [(7, 160), (2, 3, 96)]:
            values, scale = random_case(shape, dtype, granularity, device)
            check(laid_out(values, layout), laid_out(scale, layout), dtype, None, granularity)


@pytest.mark.parametrize("shape", [(2, 150_002), (70_000, 2), (40, 7168)], ids=str)
def test_long_and_many_rows(device, shape):
    for dtype, granularity in [("int4", "row"), ("fp8", (128, 128))]:
        check(*random_case(shape, dtype, granularity, device), dtype, None, granularity)


def test_offsets_past_32_bits(device):
    values, scale = random_case((5, 256), "int8", 128, device)
    check(far_apart(values), scale, "int8", None, 128)


def test_output_type_is_float32_or_given_by_name(device):
    values, scale = random_case((2, 8), "int8", None, device)
    assert narrows.dequantize(values, scale, "int8").dtype == torch.float32
    assert narrows.dequantize(values, scale, "int8", out_dtype="float16").dtype == torch.float16
