"""quantize_weight in the schemes whose scales are narrow floats."""

import pytest
import torch
from support.tensors import FLOAT_TYPES, assert_same, laid_out, poisoned_allocations
from support.weights import assert_same_parts, change_tensors

import narrows
from narrows._ops.linear import accepts_quantized
from narrows._ops.quant_config import QuantConfig
from narrows._ops.weight import quantize_weighted

INTEGER = [
    (scheme, *rest) for scheme in ("w4a16", "w8a16") for rest in [(None, False), (32, False), (128, False), (64, True)]
]
FLOAT = [(scheme, 128, False) for scheme in ("nvfp4", "mxfp4", "mxfp4_fp8", "fp8_block32")]
FOUR_BIT = [case for case in INTEGER + FLOAT if "4" in case[0]]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def cases(which):
    return pytest.mark.parametrize(("scheme", "group_size", "zero_points"), which)


def awkward_weight(dtype):
    w = torch.randn(2, 40, 256) * 0.05
    w[1] *= 0.01
    w[:, 3], w[:, 4, :128], w[:, 5, :128], w[:, 6], w[:, 7, 9] = 0, 0, w[:, 5, :128] * 1e-12, w[:, 6].abs() + 0.1, -3
    return w.to(dtype)


def steps_of(parts):
    """What one unit of each code stands for."""
    steps = parts["scale"][..., None] * parts.get("group_scale", 1)
    return steps.repeat_interleave(parts["values"].shape[-1] // steps.shape[-1], -1)


def plainly_rounded(w, scheme, group_size, zero_points):
    """Each group's range sets its scale, as in the formats' own recipes."""
    groups = w.view(-1, {"w4a16": group_size or w.shape[1], "nvfp4": 16}.get(scheme, 32))
    low, high = groups.aminmax(dim=1, keepdim=True)
    amax = torch.maximum(-low, high)
    if scheme == "w4a16":
        step = (high - low) / 15 if zero_points else amax / 7.5
        zero = (-low / step).round() if zero_points else 8
        return ((((groups / step).round() + zero).clamp(0, 15) - zero) * step).view_as(w)
    unit = amax.max() / 6 / 448
    step = (
        (amax / 6 / unit).to(torch.float8_e4m3fn).float() * unit if scheme == "nvfp4" else 2 ** (amax.log2() // 1 - 2)
    )
    return (E2M1[((groups.abs() / step)[..., None] - E2M1).abs().argmin(-1)] * groups.sign() * step).view_as(w)


@cases(INTEGER + FLOAT)
def test_each_expert_is_quantized_alone_and_alike_on_all_devices(device, scheme, group_size, zero_points):
    options = {"group_size": group_size, "zero_points": zero_points}
    for dtype, layout in zip(FLOAT_TYPES, ["contiguous", "transposed", "unaligned"], strict=True):
        w = awkward_weight(dtype)
        with poisoned_allocations():
            experts = narrows.quantize_weight(laid_out(w.to(device), layout), scheme, **options)
        assert (experts.scheme, experts.shape) == (scheme, tuple(w.shape))
        assert ("zero_point" in experts.unpack()) == zero_points
        for expert in range(2):
            got = change_tensors(experts.unpack(), lambda part, expert=expert: part[expert].cpu())
            assert_same_parts(got, narrows.quantize_weight(w[expert], scheme, **options).unpack())


@cases(INTEGER + FLOAT[:3])
def test_codes_are_the_nearest_for_their_scales(scheme, group_size, zero_points):
    w = awkward_weight(torch.float32)[0]
    weight = quantize_weighted(w, scheme, group_size, torch.rand(256), zero_points=zero_points)
    parts = weight.unpack()
    steps = steps_of(parts).double()
    half = 128 if scheme == "w8a16" else 8
    grid = torch.cat([E2M1, -E2M1]) if "fp4" in scheme else torch.arange(-half, half)
    zeros = parts["zero_point"].repeat_interleave(group_size, 1)[..., None] if zero_points else 0
    least = ((grid - zeros) * steps[..., None] - w[..., None]).abs().amin(-1)
    assert (steps > 0).all()
    assert ((weight.dequantize() - w).abs() <= least + 1e-4 * steps).all()


@cases(INTEGER)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_integer_schemes_have_scales_of_the_weights_type(scheme, group_size, zero_points, dtype):
    parts = narrows.quantize_weight(
        awkward_weight(dtype), scheme, group_size=group_size, zero_points=zero_points
    ).unpack()
    scales = parts["group_scale" if group_size else "scale"]
    assert not group_size or (parts["scale"] == 1).all()
    assert (scales > 0).all()
    for stored in (torch.bfloat16, torch.float16) if dtype == torch.float32 else (dtype,):
        assert_same(scales.to(stored).float(), scales)


def test_nvfp4_has_one_power_of_two_over_normal_group_scales():
    parts = narrows.quantize_weight(awkward_weight(torch.bfloat16), "nvfp4").unpack()
    assert (parts["scale"] == parts["scale"][:, :1]).all()
    assert (parts["scale"].frexp().mantissa == 0.5).all()
    assert parts["group_scale"].min() >= 2**-6
    assert (parts["group_scale"].amax((1, 2)) >= 192).all()


def test_mxfp4_keeps_its_fp8_activations_beside_tiny_groups():
    assert accepts_quantized(narrows.quantize_weight(awkward_weight(torch.float32)[0], "mxfp4_fp8"))


def test_fp8_block32_is_mxfp8_that_clips_nothing():
    w = torch.randn(40, 256)
    parts = narrows.quantize_weight(w, "fp8_block32").unpack()
    assert_same(parts["group_scale"], 2 ** (w.view(40, 8, 32).abs().amax(2).double() / 448).log2().ceil().float())
    assert_same(parts["values"].float(), (w / steps_of(parts)).to(torch.float8_e4m3fn).float())


@cases(INTEGER[4:])
def test_w8a16_clips_nothing(scheme, group_size, zero_points):
    w = awkward_weight(torch.bfloat16)
    weight = narrows.quantize_weight(w, scheme, group_size=group_size, zero_points=zero_points)
    assert ((weight.dequantize() - w).abs() <= 0.501 * steps_of(weight.unpack())).all()


@cases(FOUR_BIT)
def test_the_search_beats_plain_rounding_and_follows_importance(device, scheme, group_size, zero_points):
    w, importance = torch.randn(64, 512), torch.randn(512).mul(3).exp()
    searched = narrows.quantize_weight(w, scheme, group_size=group_size, zero_points=zero_points).dequantize()
    errors = [
        ((each - w).square() * w.abs()).sum()
        for each in (searched, plainly_rounded(w, scheme, group_size, zero_points))
    ]
    assert errors[0] < errors[1]
    weighted = quantize_weighted(w.to(device), scheme, group_size, importance.to(device), zero_points=zero_points)
    on_host = quantize_weighted(w, scheme, group_size, importance, zero_points=zero_points).dequantize()
    assert_same(weighted.dequantize().cpu(), on_host)
    assert ((on_host - w).square() @ importance).sum() < 0.95 * ((searched - w).square() @ importance).sum()


@cases(INTEGER[:4])
def test_w4a16_does_not_shrink_a_row(scheme, group_size, zero_points):
    w = torch.randn(64, 1024)
    weight = narrows.quantize_weight(w, scheme, group_size=group_size, zero_points=zero_points)
    torch.testing.assert_close((weight.dequantize() * w).sum(1), w.square().sum(1), rtol=2**-8, atol=0)


@cases(INTEGER + FLOAT)
@pytest.mark.parametrize("size", [1e-25, 1e-9, 1e9, 1e36])
def test_weights_of_any_size_keep_their_precision(scheme, group_size, zero_points, size):
    w = torch.randn(8, 256)
    errors = [
        (narrows.quantize_weight(w * by, scheme, group_size=group_size, zero_points=zero_points).dequantize() / by - w)
        for by in (1, size)
    ]
    assert errors[1].norm() < 1.2 * errors[0].norm()


@cases(INTEGER[:2] + FLOAT)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_what_is_not_finite_is_refused(device, scheme, group_size, zero_points, value):
    w = torch.randn(3, 128, device=device)
    w[1, 40] = value
    with pytest.raises(ValueError, match="w must be finite"):
        narrows.quantize_weight(w, scheme, group_size=group_size, zero_points=zero_points)


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("nvfp4", {}, "K must be a multiple of 16 for nvfp4, got 72"),
        ("mxfp4", {"group_size": None}, "K must be a multiple of 32"),
        ("w4a16", {}, "group_size must divide K = 72"),
        ("w8a16", {"group_size": None, "zero_points": True}, "zero_points needs a group_size"),
        ("w8a8_dynamic", {"zero_points": True}, "zero_points is for w4a16"),
    ],
)
def test_bad_options_are_refused(scheme, options, message):
    with pytest.raises(ValueError, match=message):
        narrows.quantize_weight(torch.ones(2, 72), scheme, **options)


def test_zero_points_reach_a_config_and_a_builder():
    w, config = torch.randn(8, 192), QuantConfig("w4a16", 128, zero_points=True)
    builder = narrows.WeightBuilder("w4a16", [8], 192, group_size=64, zero_points=True)
    builder.add(w)
    assert_same_parts(builder.finish().unpack(), config.quantize("", w).unpack())
    assert "zero_point" in config.quantize("", w).unpack()
    assert "zero_point" not in config.quantize("", w[:, :72]).unpack()
    assert [QuantConfig(scheme, None).group_size_for(192) for scheme in ("nvfp4", "mxfp4", "w4a16")] == [16, 32, None]
