"""WeightBuilder."""

import itertools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.tensors import activations
from support.weights import DYNAMIC_SCHEMES, assert_same_parts

import narrows

SPLITS = [70, 33, 40]


@pytest.mark.parametrize("scheme", DYNAMIC_SCHEMES)
def test_any_order_gives_the_fused_weight(device, scheme):
    w = activations((sum(SPLITS), 192), device, torch.bfloat16)
    w[80] *= 50
    want = narrows.quantize_weight(w, scheme, group_size=64).unpack()
    for order in itertools.permutations(range(3)):
        builder = narrows.WeightBuilder(scheme, SPLITS, 192, group_size=64, device=device)
        for part in order:
            piece = w.split(SPLITS)[part].to("cpu" if part else device, copy=True)
            builder.add(piece, part)
            piece.fill_(math.nan)
        assert_same_parts(builder.finish().unpack(), want)


@pytest.mark.parametrize("scheme", DYNAMIC_SCHEMES)
def test_experts_from_several_threads(device, scheme):
    w = activations((6, sum(SPLITS), 128), "cpu") * torch.arange(1, 7)[:, None, None]
    builder = narrows.WeightBuilder(scheme, SPLITS, 128, num_experts=6, device=device)
    pieces = random.Random(0).sample(list(itertools.product(range(6), range(3))), 18)
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(builder.add, w[expert].split(SPLITS)[part], part, expert=expert) for expert, part in pieces]
    for job in jobs:
        job.result()
    assert_same_parts(builder.finish().unpack(), narrows.quantize_weight(w.to(device), scheme).unpack())


def test_parts_of_different_float_types_lose_nothing():
    pieces = [torch.randn(3, 32).bfloat16() * 1e6, torch.randn(3, 32).half()]
    builder = narrows.WeightBuilder("w8a8_dynamic", [3, 3], 32)
    for part, piece in enumerate(pieces):
        builder.add(piece, part)
    want = narrows.quantize_weight(torch.cat([piece.float() for piece in pieces]), "w8a8_dynamic")
    assert_same_parts(builder.finish().unpack(), want.unpack())


def test_repeated_and_missing_pieces_are_named():
    builder = narrows.WeightBuilder("fp8_per_tensor", [2, 2], 8, num_experts=2)
    piece = torch.ones(2, 8)
    for part, expert in [(0, 0), (1, 0), (1, 1)]:
        builder.add(piece, part, expert=expert)
        with pytest.raises(ValueError, match=f"part {part} of expert {expert} was added twice"):
            builder.add(piece, part, expert=expert)
    with pytest.raises(ValueError, match=r"missing part 0 of expert 1$"):
        builder.finish()
    builder.add(piece, 0, expert=1)
    assert builder.finish().shape == (2, 4, 8)
    with pytest.raises(ValueError, match="added twice"):
        builder.add(piece, 0, expert=0)


@pytest.mark.parametrize("bad_part", [0, 1])
def test_non_finite_piece_is_refused_and_can_be_replaced(bad_part):
    builder = narrows.WeightBuilder("w8a8_dynamic", [2, 2], 8)
    for part in range(2):
        if part == bad_part:
            with pytest.raises(ValueError, match=f"part {part} must be finite"):
                builder.add(torch.full((2, 8), math.inf), part)
        builder.add(torch.ones(2, 8), part)
    assert builder.finish().shape == (4, 8)


def test_indices_may_be_tensors(device):
    w = activations((2, 8, 64), device)
    builder = narrows.WeightBuilder("w8a8_dynamic", torch.tensor([4, 4]), 64, num_experts=2, device=device)
    for expert, part in itertools.product(torch.arange(2), repeat=2):
        builder.add(w[expert].chunk(2)[part], part, expert=expert)
    assert_same_parts(builder.finish().unpack(), narrows.quantize_weight(w, "w8a8_dynamic").unpack())
