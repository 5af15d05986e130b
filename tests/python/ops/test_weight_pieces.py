"""Joining and cutting quantized weights."""

import pytest
import torch
from support.products import assert_no_faults, expect_product, faults
from support.tensors import FP8, activations, assert_same
from support.weights import (
    KINDS,
    MAIN_KINDS,
    applied_weight,
    assert_same_parts,
    random_parts,
    real_activations,
    real_weight,
)
from torch.nn.functional import pad

import narrows
from narrows import QuantizedWeight


def random_weight(kind, shape, device):
    return narrows.pack_weight(**random_parts(kind, shape, device))


def check_linear_on(weight, parts, rows=slice(None), columns=slice(None)):
    """`weight` must act as that slice of `parts`, with `x` padded by zeros to the uncut width."""
    width = parts["values"].shape[1]
    first, last, _ = columns.indices(width)
    for m in [2, 70]:
        x = activations((m, last - first), weight.device)
        padded = real_activations(pad(x, (first, width - last)), parts)
        expected = expect_product(x, parts, padded[:, columns], applied_weight(parts, x)[rows, columns], None)
        assert_no_faults(faults(expected, narrows.linear, x, weight))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("experts", [(), (2,)], ids=["matrix", "experts"])
def test_cat_keeps_every_value(device, kind, experts):
    row_counts = [128, 256, 7] if kind == "fp8_block" else [5, 130, 16]
    pieces = [random_weight(kind, (*experts, rows, 200), device) for rows in row_counts]
    joined = QuantizedWeight.cat(pieces)
    assert joined.scheme == pieces[0].scheme.replace("per_tensor", "per_channel")
    assert_same(joined.dequantize(), torch.cat([piece.dequantize() for piece in pieces], -2))
    if not experts:
        check_linear_on(joined, joined.unpack())


def test_cat_mixes_kinds_of_scales(device):
    for kinds in [("w4a8_dynamic-int-64", "w4a8_dynamic-float-64"), ("fp8_per_tensor", "fp8_per_channel")]:
        for order in [kinds, kinds[::-1]]:
            pieces = [random_weight(kind, (9, 128), device) for kind in order]
            assert_same(QuantizedWeight.cat(pieces).dequantize(), torch.cat([piece.dequantize() for piece in pieces]))


def test_fused_parts_keep_their_own_tensor_scales(device):
    ones = torch.ones(1, 128, device=device)
    gate, up = (narrows.pack_weight(ones.to(FP8), ones[0, 0] * scale, "fp8_per_tensor") for scale in (0.5, 2))
    assert narrows.linear(ones[0], QuantizedWeight.cat([gate, up])).tolist() == pytest.approx([64, 256], rel=1e-6)
    assert QuantizedWeight.cat([up, up]).scheme == "fp8_per_tensor"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("mode", "axis"), [("column", -2), ("row", -1)])
def test_shards_keep_every_value(device, kind, mode, axis):
    weight = random_weight(kind, (2, 48, 768) if mode == "row" else (2, 768, 48), device)
    for ranks in [1, 2, 3, 16, 256]:
        for rank in {0, ranks // 3, ranks - 1}:
            shard = weight.shard(mode, rank, ranks)
            want = weight.dequantize().chunk(ranks, axis)[rank]
            assert (shard.scheme, shard.shape) == (weight.scheme, tuple(want.shape))
            assert_same(shard.dequantize(), want)
            assert_same(narrows.pack_weight(**shard.unpack()).dequantize(), want)


@pytest.mark.parametrize("kind", MAIN_KINDS)
@pytest.mark.parametrize("splits", [[192, 48, 48], [256, 256]], ids=str)
def test_fused_parts_are_cut_alone(device, kind, splits):
    parts = random_parts(kind, (sum(splits), 130), device)
    weight = narrows.pack_weight(**parts)
    for rank in range(2):
        rows = torch.cat([part.chunk(2)[rank] for part in torch.arange(sum(splits), device=device).split(splits)])
        shard = weight.shard("column", rank, 2, splits=splits)
        assert_same(shard.dequantize(), weight.dequantize()[rows])
        check_linear_on(shard, parts, rows=rows)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "spread" not in kind])
def test_linear_on_cuts_inside_groups_and_blocks(device, kind):
    parts = random_parts(kind, (24, 768), device)
    weight = narrows.pack_weight(**parts)
    for rank, ranks in [(1, 2), (1, 4), (0, 16), (2, 16), (15, 16), (42, 256)]:
        width = 768 // ranks
        check_linear_on(weight.shard("row", rank, ranks), parts, columns=slice(rank * width, (rank + 1) * width))


@pytest.mark.parametrize("kind", ["w4a8_dynamic-int-128", "w4a8_dynamic-float-256", "fp8_block"])
def test_shards_of_shards(device, kind):
    parts = random_parts(kind, (320, 768), device)
    shard = narrows.pack_weight(**parts).shard("row", 1, 4).shard("column", 1, 2).shard("row", 2, 4).shard("row", 1, 2)
    halves = [shard.shard("column", rank, 2) for rank in range(2)]
    assert_same_parts(QuantizedWeight.cat(halves).to("cpu").unpack(), shard.to("cpu").unpack())
    assert_same(shard.dequantize(), real_weight(parts, torch.float32)[160:, 312:336])
    check_linear_on(shard, parts, slice(160, 320), slice(312, 336))


def test_block_scales_of_a_cut_inside_a_block(device):
    parts = random_parts("fp8_block", (1536, 128), device)
    scale = narrows.pack_weight(**parts).shard("column", 1, 8).unpack()["scale"]
    assert_same(scale, parts["scale"][[1] * 64 + [2] * 128])
    assert narrows.pack_weight(**parts).shard("column", 1, 4).unpack()["scale"].shape == (3, 1)


@pytest.mark.parametrize(("kind", "noise"), [("w8a8_static", 1e-5), ("w8a8_dynamic", 0.02), ("fp8_block", 0.05)])
def test_row_shards_add_up_to_the_layer(device, kind, noise):
    weight = random_weight(kind, (64, 1536), device)
    x = torch.randn(8, 1536, device=device)
    total = sum(narrows.linear(part, weight.shard("row", rank, 8)) for rank, part in enumerate(x.chunk(8, 1)))
    whole = narrows.linear(x, weight)
    assert (total - whole).norm() <= noise * whole.norm()


def test_w4a8_ranks_agree_when_their_inputs_share_a_maximum(device):
    weight = random_weight("w4a8_dynamic-int-128", (32, 512), device)
    x = torch.rand(4, 512, device=device)
    x[:, [0, 256]] = 2
    total = sum(narrows.linear(part, weight.shard("row", rank, 2)) for rank, part in enumerate(x.chunk(2, 1)))
    whole = narrows.linear(x, weight)
    assert (total - whole).norm() <= 1e-6 * whole.norm()
