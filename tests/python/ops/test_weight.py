"""quantize_weight, pack_weight and the QuantizedWeight that they return."""

import copy
import pickle

import pytest
import torch
from support import formats
from support.tensors import FLOAT_TYPES, LAYOUTS, activations, assert_same, laid_out, poisoned_allocations
from support.weights import (
    DYNAMIC_SCHEMES,
    EIGHT_BIT_RULES,
    KINDS,
    MAIN_KINDS,
    assert_same_parts,
    change_tensors,
    expected_parts,
    random_parts,
    real_weight,
    searched_parts,
)

import narrows
from narrows._ops.weight import quantize_weighted


@pytest.mark.parametrize(
    ("scheme", "group_size"),
    [*((scheme, 128) for scheme in EIGHT_BIT_RULES), *(("w4a8_dynamic", size) for size in (None, 32, 64, 128, 256))],
)
def test_quantization_rules_apply_to_each_expert_alone(device, scheme, group_size):
    for dtype, layout in zip(FLOAT_TYPES, ["contiguous", "transposed", "unaligned"], strict=True):
        w = activations((2, 130, 512 if scheme == "w4a8_dynamic" else 300), device, dtype)
        w[1] *= 0.01
        w[:, 3], w[:, 4, :256], w[:, 5, :256] = 0, 0, w[:, 5, :256] / 12
        with poisoned_allocations():
            experts = narrows.quantize_weight(laid_out(w, layout), scheme, group_size=group_size)
            matrix = narrows.quantize_weight(laid_out(w[1], layout), scheme, group_size=group_size)
        assert (experts.scheme, experts.shape, experts.device) == (scheme, tuple(w.shape), w.device)
        assert_same_parts(matrix.unpack(), expected_parts(w[1], scheme, group_size))
        for expert in range(2):
            got = change_tensors(experts.unpack(), lambda part, expert=expert: part[expert])
            assert_same_parts(got, expected_parts(w[expert], scheme, group_size))


@pytest.mark.parametrize("group_size", [None, 64])
def test_the_search_follows_the_importance_of_columns(device, group_size):
    w, importance = torch.randn(40, 192, device=device), torch.randn(192, device=device).mul(3).exp()
    weight = quantize_weighted(w, "w4a8_dynamic", group_size, importance)
    assert_same_parts(weight.unpack(), {"scheme": "w4a8_dynamic", **searched_parts(w, group_size, importance)})
    plain = narrows.quantize_weight(w, "w4a8_dynamic", group_size=group_size)
    errors = [((each.dequantize() - w).square() @ importance).sum() for each in (weight, plain)]
    assert errors[0] < 0.8 * errors[1]
    with pytest.raises(ValueError, match="importance must have shape"):
        quantize_weighted(w, "w4a8_dynamic", group_size, importance[1:])


def test_searched_scales_are_positive_and_unbiased_and_beat_rounding_by_amax(device):
    w = torch.randn(64, 512, device=device)
    weight = narrows.quantize_weight(w, "w4a8_dynamic")
    parts = weight.unpack()
    assert set(parts["group_scale"].unique().tolist()) <= set(range(1, 17))
    assert (parts["scale"] > 0).all()
    torch.testing.assert_close((weight.dequantize() * w).sum(1), w.square().sum(1), rtol=1e-5, atol=0)
    step = w.view(-1, 128).abs().amax(1, keepdim=True) / 7
    rounded = ((w.view(-1, 128) / step).round() * step).view_as(w)
    assert (weight.dequantize() - w).norm() < 0.95 * (rounded - w).norm()


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("group_size", [None, 32])
def test_the_search_refuses_what_is_not_finite(device, value, group_size):
    w = torch.randn(3, 64, device=device)
    w[1, 40] = value
    with pytest.raises(ValueError, match="w must be finite"):
        narrows.quantize_weight(w, "w4a8_dynamic", group_size=group_size)


def test_group_size_is_128_by_default_and_matters_to_w4a8_only(device):
    w = activations((4, 384), device)
    assert narrows.quantize_weight(w, "w4a8_dynamic").unpack()["group_scale"].shape == (4, 3)
    assert narrows.quantize_weight(w, "w8a8_dynamic", group_size=7).shape == (4, 384)


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("W8A8_Dynamic", "w8a8_dynamic"),
        ("triton-fp8w8a8-pertensor", "fp8_per_tensor"),
        ("fp8w8a8-pertensor", "fp8_per_tensor"),
        ("triton-fp8w8a8-pt", "fp8_per_tensor"),
        ("FP8W8A8-PT", "fp8_per_tensor"),
        ("fp8w8a8", "fp8_per_channel"),
        ("fp8w8a8-b128", "fp8_block"),
    ],
)
def test_aliases(name, scheme):
    weight = narrows.quantize_weight(torch.ones(2, 8), name)
    assert weight.scheme == narrows.pack_weight(**{**weight.unpack(), "scheme": name}).scheme == scheme


@pytest.mark.parametrize("kind", KINDS)
def test_packing_changes_no_value(device, kind):
    shapes = [(1, 1), (17, 65), (130, 300), (3, 20, 130), (1, 129, 256)]
    for shape, layout in zip(shapes, LAYOUTS, strict=True):
        parts = random_parts(kind, shape, device)
        with poisoned_allocations():
            weight = narrows.pack_weight(**change_tensors(parts, lambda part, layout=layout: laid_out(part, layout)))
            assert_same_parts(weight.unpack(), parts)
            assert_same(weight.dequantize(), real_weight(parts, torch.float32))
        assert weight.shape == tuple(parts["values"].shape)


@pytest.mark.parametrize("kind", ["w4a8_dynamic", "w4a8_dynamic-float-32"])
@pytest.mark.parametrize("shape", [(5, 70), (2, 17, 256)], ids=str)
def test_four_bit_codes_come_in_pairs_too(device, kind, shape):
    parts = random_parts(kind, shape, device)
    pairs = formats.pack_codes(parts["values"].long() & 15, "int4")
    assert_same_parts(narrows.pack_weight(**{**parts, "values": pairs}).unpack(), parts)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_narrow_scales_are_widened(device, kind):
    parts = random_parts(kind, (9, 128), device)
    scales = {name: part.bfloat16() for name, part in parts.items() if "scale" in name}
    got = narrows.pack_weight(**{**parts, **scales}).unpack()
    assert_same_parts(got, {**parts, **{name: scale.float() for name, scale in scales.items()}})


def test_one_element_stands_for_a_scalar(device):
    parts = random_parts("fp8_per_tensor", (4, 8), device)
    assert_same_parts(narrows.pack_weight(**{**parts, "scale": parts["scale"][None]}).unpack(), parts)
    parts = random_parts("w8a8_static", (3, 4, 8), device)
    shared = {name: parts[name][:1] for name in ("input_scale", "input_zero_point")}
    assert_same_parts(narrows.pack_weight(**{**parts, **shared}).unpack(), parts)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_weight_shares_no_memory_with_its_parts(device, kind):
    parts = random_parts(kind, (16, 128), device)
    weight = narrows.pack_weight(**parts)
    before = weight.dequantize()
    for tensors in [parts, weight.unpack()]:
        change_tensors(tensors, torch.Tensor.zero_)
    assert_same(weight.dequantize(), before)
    for name in ["scheme", "shape", "device", "nbytes"]:
        with pytest.raises(AttributeError):
            setattr(weight, name, None)


@pytest.mark.parametrize("scheme", DYNAMIC_SCHEMES)
def test_storage_stays_near_the_width_of_the_codes(device, scheme):
    weight = narrows.quantize_weight(torch.randn(2, 256, 1024, device=device), scheme)
    width = 4 if scheme == "w4a8_dynamic" else 8
    assert width <= weight.nbytes * 8 / (2 * 256 * 1024) <= width + 0.15


@pytest.mark.parametrize("kind", KINDS)
def test_moving_between_devices(device, kind):
    parts = random_parts(kind, (2, 130, 300), "cpu")
    weight = narrows.pack_weight(**parts).to(device)
    assert weight.device.type == device
    assert weight.to(device) is weight
    assert_same_parts(weight.unpack(), change_tensors(parts, lambda part: part.to(device)))
    assert_same_parts(weight.to("cpu").unpack(), parts)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_copies_and_pickles(device, kind):
    parts = random_parts(kind, (5, 128), device)
    weight = narrows.pack_weight(**parts)
    assert_same_parts(copy.deepcopy(weight).unpack(), parts)
    assert_same_parts(pickle.loads(pickle.dumps(weight)).unpack(), parts)
