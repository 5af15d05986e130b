"""quantize, bit for bit against float64 maths."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import formats
from support.formats import LIMITS, MX_TYPES, PLAIN_TYPES
from support.tensors import (
    FLOAT_TYPES,
    LAYOUTS,
    activations,
    assert_same,
    bits,
    far_apart,
    laid_out,
    poisoned_allocations,
)

import narrows

GRANULARITIES = [None, "row", "tensor", 1, 3, 16, 32, 50, 128, 1000, (1, 8), (4, 7), (16, 64), (128, 128), (999, 999)]
SCALE_RULES = [{}, {"scale_dtype": "float16"}, {"round_scale_up": True}]
RULES = [(dtype, rule) for dtype in LIMITS for rule in SCALE_RULES if dtype in PLAIN_TYPES or "scale_dtype" not in rule]
every_rule = pytest.mark.parametrize(("dtype", "rule"), RULES, ids=["-".join([dtype, *rule]) for dtype, rule in RULES])


def check(x, *args, **kwargs):
    with poisoned_allocations():
        got = narrows.quantize(x, *args, **kwargs)
    values, scale = formats.quantize(x, *args, **kwargs)
    assert_same(got.scale, scale)
    assert_same(got.values, values)
    assert got.values.is_contiguous()
    return got


def granularities_for(dtype, granularities):
    return [None] if dtype in MX_TYPES else granularities


def near_ties(dtype, scale):
    """For each scale a row of the floats at and next to every rounding boundary, with both signs."""
    ties = formats.ladder(dtype, scale.device)[1]
    centre = (ties * scale.double()[:, None]).float()
    row = torch.cat([(bits(centre) + step).clamp(min=0).view(torch.float32) for step in range(-2, 3)], 1)
    return torch.cat([row, -row], 1)


@every_rule
def test_dynamic_scales(device, dtype, rule):
    for float_type in FLOAT_TYPES:
        for granularity in granularities_for(dtype, GRANULARITIES):
            shape = (2, 19, 288 if dtype in MX_TYPES or float_type == torch.bfloat16 else 270)
            check(activations(shape, device, float_type), dtype, granularity=granularity, **rule)


@pytest.mark.parametrize("dtype", PLAIN_TYPES)
@pytest.mark.parametrize("float_type", FLOAT_TYPES, ids=str)
def test_static_scales_saturate_and_come_back_unchanged(device, dtype, float_type):
    x = activations((2, 19, 272), device, float_type)
    for index, granularity in enumerate(GRANULARITIES):
        scale = (formats.group_amax(x, granularity) * 0.6 / LIMITS[dtype] + 1e-4).to(FLOAT_TYPES[index % 3])
        assert check(x, dtype, scale, granularity=granularity).scale is scale


@pytest.mark.parametrize("point_type", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, *FLOAT_TYPES])
def test_zero_points(device, point_type):
    x = activations((5, 208), device)
    for granularity in ["row", "tensor", 48, (2, 64)]:
        scale = formats.group_amax(x, granularity) / 100
        zero_point = torch.randint(0 if point_type == torch.uint8 else -128, 128, scale.shape, device=device)
        check(x, "int8", scale, zero_point.to(point_type), granularity=granularity)


def test_sum_with_zero_point_is_rounded_to_float32_first(device):
    x = torch.full((32,), 0.5 + 2**-20, device=device)
    values, _ = check(x, "int8", torch.ones((), device=device), torch.tensor(100, device=device))
    assert values.tolist() == [100] * 32


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1)])
def test_tensor_scale_has_any_shape(device, shape):
    scale = torch.full(shape, 0.03, device=device)
    check(activations((3, 40), device), "int8", scale, torch.full(shape, 3, device=device), granularity="tensor")


@pytest.mark.parametrize("dtype", PLAIN_TYPES)
def test_ties_with_a_static_scale(device, dtype):
    scale = torch.cat([torch.rand(60) + 0.5, torch.tensor([1, 3, 2 - 2**-23, 1 + 2**-23])]).to(device)
    x = near_ties(dtype, scale)
    by_reciprocal = formats.quantize(x * (1 / scale[:, None]), dtype, torch.ones_like(scale))[0]
    assert (bits(check(x, dtype, scale).values) != bits(by_reciprocal)).any()
    for factor in [2.0**-140, 2.0**-126, 2.0**-110, 2.0**-60, 2.0**60, 2.0**110]:
        scaled = (scale.double() * factor).float()
        check(near_ties(dtype, scaled), dtype, scaled)


@pytest.mark.parametrize("dtype", PLAIN_TYPES)
@pytest.mark.parametrize("factor", [2.0**-124, 2.0**-105, 1, 2.0**110])
def test_ties_with_a_dynamic_scale(device, dtype, factor):
    amax = (torch.rand(64, device=device) + 1) * LIMITS[dtype] * factor
    x = near_ties(dtype, formats.divide(amax, LIMITS[dtype]))
    check(torch.cat([x, amax[:, None].expand(-1, 32 - x.shape[1] % 32)], 1), dtype)


@pytest.mark.parametrize("dtype", MX_TYPES)
def test_mx_ties(device, dtype):
    ties = near_ties(dtype, torch.ones(1, device=device)).T
    blocks = torch.cat([ties.expand(-1, 31), torch.full_like(ties, LIMITS[dtype])], 1)
    assert (check(blocks, dtype).scale == 127).all()


def test_known_codes(device):
    x = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.1] * 4, device=device)
    assert narrows.quantize(x, "mxfp4").values[:4].tolist() == [0x20, 0x42, 0x64, 0x86]
    one = torch.ones((), device=device)
    x = torch.tensor([1, 0.5, 15, 16, 1e9, 2**-15, 2**-22, -1e-9, 1.0625, math.nan], device=device)
    assert narrows.quantize(x, "hifloat8", one).values.tolist() == [8, 0x18, 0x2F, 0x40, 0x6E, 0x7E, 1, 0, 9, 0x80]
    x = torch.tensor([448, 1e9, -math.inf, -1e-9, 2**-9, math.nan, -math.nan], device=device)
    assert bits(narrows.quantize(x, "fp8", one).values).tolist() == [0x7E, 0x7E, 0xFE, 0x80, 1, 0x7F, 0x7F]
    x = torch.tensor([0.5, 1.5, -2.5, -math.inf, math.inf, math.nan], device=device)
    assert narrows.quantize(x, "int8", one).values.tolist() == [0, 2, -2, -128, 127, 0]
    assert narrows.quantize(x, "int4", one).values.tolist() == [0x20, 0x8E, 0x07]


@pytest.mark.parametrize("dtype", PLAIN_TYPES)
@pytest.mark.parametrize("float_type", FLOAT_TYPES[1:], ids=str)
def test_every_16_bit_input(device, dtype, float_type):
    x = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(float_type).view(64, -1)
    for scale in [1, 0.37, 1e-40, 2**-126, 3e38]:
        check(x, dtype, torch.tensor(scale, dtype=torch.float32, device=device), granularity="tensor")


@every_rule
def test_every_magnitude(device, dtype, rule):
    """From subnormal inputs under the floor, through float16 scales that overflow, to the largest float."""
    powers = torch.tensor([2.0**exponent for exponent in range(-149, 128)], dtype=torch.float64, device=device)
    peaks = torch.tensor([1, 1 + 2**-23, 1.5, 1.5 + 2**-23, 1.75, 1.75 + 2**-23, 127 / 64, 2 - 2**-23], device=device)
    x = torch.rand(len(powers), len(peaks), 32, dtype=torch.float64, device=device) * 2 - 1
    x[..., 5] = peaks
    x = (x * powers[:, None, None]).float()
    check(x, dtype, **rule)
    check(x.bfloat16(), dtype, **rule)
    if dtype in PLAIN_TYPES:
        check(x.flatten(1), dtype, granularity=32, **rule)


@every_rule
def test_zero_and_non_finite_groups_leave_the_others_alone(device, dtype, rule):
    for float_type in FLOAT_TYPES:
        x = activations((8, 256), device, float_type)
        x[0], x[1, :128], x[2], x[3, ::3] = 0, 0, -0.0, -0.0
        x[4, 0], x[5, 255], x[6, 130] = math.nan, math.inf, -math.inf
        for granularity in granularities_for(dtype, ["row", "tensor", 128, 5, (2, 128)]):
            check(x, dtype, granularity=granularity, **rule)


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_degenerate_groups_have_known_results(device, dtype):
    x = torch.zeros(3, 256, device=device)
    x[1, 7], x[2] = math.nan, 1e9
    values, scale = narrows.quantize(x, dtype, scale_dtype=torch.float16)
    assert not bits(values).any()
    assert_same(scale, torch.tensor([2**-24, math.nan, math.inf], dtype=torch.float16, device=device))
    assert narrows.quantize(x, dtype).scale[0].item() == 2**-126


@pytest.mark.parametrize(
    ("shape", "dtype", "granularity", "values_shape", "scale_shape"),
    [
        ((0, 128), "int8", None, (0, 128), (0,)),
        ((0, 128), "int4", 48, (0, 64), (0, 3)),
        ((2, 0, 128), "fp8", (128, 128), (2, 0, 128), (2, 0, 1)),
        ((0, 3, 128), "fp8", (2, 64), (0, 3, 128), (0, 2, 2)),
        ((0, 128), "mxfp4", None, (0, 64), (0, 4)),
        ((0, 128), "fp8", "tensor", (0, 128), ()),
        ((3, 0), "int8", "row", (3, 0), (3,)),
        ((3, 0), "int8", 32, (3, 0), (3, 0)),
    ],
)
def test_empty(device, shape, dtype, granularity, values_shape, scale_shape):
    with poisoned_allocations():
        values, scale = narrows.quantize(torch.empty(shape, device=device), dtype, granularity=granularity)
    assert (values.shape, scale.shape) == (values_shape, scale_shape)
    assert scale.flatten().tolist() == [2**-126] * scale.numel()
    assert narrows.dequantize(values, scale, dtype, granularity=granularity).shape == shape


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("dtype", LIMITS)
def test_strides(device, dtype, layout):
    for shape, float_type in [((7, 160), torch.bfloat16), ((2, 3, 96), torch.float32), ((64,), torch.float16)]:
        x = laid_out(activations(shape, device, float_type), layout)
        for granularity in granularities_for(dtype, ["row", "tensor", 32, *([(2, 48)] if x.ndim > 1 else [])]):
            scale = check(x, dtype, granularity=granularity).scale
            assert scale.is_contiguous()
            if dtype in PLAIN_TYPES:
                zero_point = laid_out(torch.randint_like(scale, -9, 9), "spaced") if dtype == "int8" else None
                check(x, dtype, laid_out(scale, layout), zero_point, granularity=granularity)


def test_broadcast_inputs(device):
    x = activations((1, 96), device).expand(5, -1)
    check(x, "int8")
    check(x[:, :1].expand(-1, 64), "fp8", granularity=32)
    check(x, "int8", torch.full((1, 1), 0.02, device=device).expand(5, 3), granularity=32)


@pytest.mark.parametrize(
    ("shape", "granularity"),
    [
        ((2, 300_000), "row"),
        ((3, 70_002), "row"),
        ((2, 150_000), 65_536),
        ((700, 520), "tensor"),
        ((2, 400, 528), (300, 400)),
        ((70_000, 2), "row"),
        ((70_000, 4), (66_000, 2)),
    ],
    ids=str,
)
def test_large_groups_and_many_rows(device, shape, granularity):
    for dtype, float_type in [("int8", torch.bfloat16), ("int4", torch.float32), ("fp8", torch.float16)]:
        x = activations(shape, device, float_type)
        x[..., -1, -1] = 99
        check(x, dtype, granularity=granularity)


def test_row_lengths(device):
    """Kernels choose their threads and registers by the length of a row."""
    for k in sorted(
        {size * 2**power + step for power in range(2, 15) for size in (2, 3) for step in (-8, 0, 1, 8)} - {0}
    ):
        check(activations((3, k), device, torch.bfloat16), "int8")
        check(activations((3, k), device), "fp8")


@pytest.mark.parametrize(
    ("dtype", "granularity"), [("int8", "row"), ("fp8", 128), ("fp8", (128, 128)), ("fp8", "tensor"), ("mxfp4", None)]
)
def test_model_sizes(device, dtype, granularity):
    for k in [4096, 7168, 17408]:
        check(activations((1030 if device == "cuda" else 9, k), device, torch.bfloat16), dtype, granularity=granularity)


def test_offsets_past_32_bits(device):
    x = far_apart(activations((5, 256), device, torch.bfloat16))
    for granularity in ["row", "tensor", 128, (4, 128)]:
        check(x, "int8", granularity=granularity)


@given(
    rule=st.sampled_from(RULES),
    leading=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    k=st.integers(1, 300),
    granularity=st.sampled_from(["row", "tensor"]) | st.integers(1, 200) | st.tuples(*[st.integers(1, 70)] * 2),
    float_type=st.sampled_from(FLOAT_TYPES),
    layout=st.sampled_from(LAYOUTS),
)
def test_drawn_shapes(device, rule, leading, k, granularity, float_type, layout):
    dtype, options = rule
    if dtype in MX_TYPES:
        k, granularity = (k // 32 + 1) * 32, None
    x = laid_out(activations((*leading, k + k % 2 * (dtype == "int4")), device, float_type), layout)
    values, scale = check(x, dtype, granularity=granularity, **options)
    got = narrows.dequantize(laid_out(values, layout), scale, dtype, granularity=granularity, out_dtype=float_type)
    assert_same(got, formats.real_values(values, scale, dtype, granularity=granularity).float().to(float_type))
