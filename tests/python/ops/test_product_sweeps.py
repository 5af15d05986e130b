"""Sizes chosen to reach every tile, split and edge of the product kernels, and the sizes of real models."""

import pytest
import torch
from support.products import FORMS, assert_no_faults, expect_linear, expect_scaled_mm, faults, random_operands
from support.tensors import activations
from support.weights import KINDS, MAIN_KINDS, random_parts

import narrows


def around(sizes):
    return sorted({size + step for size in sizes for step in (-1, 0, 1)} - {0})


def token_counts(device):
    if device == "cpu":
        return [*range(1, 14), *around([16, 32, 48, 64])]
    return [*around([1, 8, *range(16, 257, 16), *range(320, 1089, 64)]), 1100]


def linear_faults(kind, tokens, n, k, device, dtype, with_bias=True):
    """One weight and one reference serve every token count, as a row's result depends on no other row."""
    parts = random_parts(kind, (n, k), device)
    weight = narrows.pack_weight(**parts)
    x = activations((max(tokens), weight.shape[1]), device, dtype)
    bias = torch.randn(n, device=device).to(dtype) if with_bias else None
    expected = expect_linear(x, parts, bias)
    return [line for m in tokens for line in faults(expected.rows(m), narrows.linear, x[:m], weight, bias)]


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_token_counts(device, kind):
    """Few rows and a long K invite a split of K, and many rows invite pairs of blocks. Some N suit wide stores."""
    cases = [(40, 300, torch.bfloat16), (17, 64, torch.float32)]
    if device == "cuda":
        cases = [(264, 4096, torch.bfloat16), (4100, 640, torch.float16), (4224, 1008, torch.bfloat16)]
        cases += [(1001, 2200, torch.float32)]
    tokens = token_counts(device)
    assert_no_faults([line for n, k, dtype in cases for line in linear_faults(kind, tokens, n, k, device, dtype)])


@pytest.mark.parametrize("form", FORMS)
def test_token_counts_of_scaled_mm(device, form):
    tokens = token_counts(device)
    lines = []
    for n, k in [(2064, 1040), (130, 3000)] if device == "cuda" else [(35, 270)]:
        a, b, a_scale, b_scale = random_operands(form, max(tokens), n, k, device)
        expected = expect_scaled_mm(a, b, a_scale, b_scale)
        for m in tokens:
            lines += faults(expected.rows(m), narrows.scaled_mm, a[:m], b, a_scale[:m], b_scale)
    assert_no_faults(lines)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_output_counts(device, kind):
    sizes, tokens = [*around([1, 8, 16, 32, 64, 128]), 120, 136], [1, 7]
    if device == "cuda":
        sizes, tokens = [*sizes, *around([256]), 384, 16896, 17032, 33800], [1, 40, 300]
    assert_no_faults([line for n in sizes for line in linear_faults(kind, tokens, n, 256, device, torch.bfloat16)])


@pytest.mark.parametrize("kind", KINDS)
def test_depths(device, kind):
    sizes, tokens = [3, *around([16, 32, 64, 128]), 160, 384, 640, 1100], [1, 7]
    if device == "cuda":
        sizes, tokens = [*sizes, 896, 1152, 2176, 8320], [1, 70, 300]
    lines = [line for k in sizes for line in linear_faults(kind, tokens, 136, k, device, torch.float32, False)]
    assert_no_faults(lines)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_model_sizes(device, kind):
    cases = [(1536, 576, [1, 20]), (576, 1536, [3])]
    if device == "cuda":
        shapes = [(4096, 4096), (6144, 4096), (2112, 7168), (24576, 1536), (34816, 5120), (5120, 17408)]
        cases = [(n, k, [1, 16, 64, 128, 512, 2048]) for n, k in shapes] + [(4096, 4096, [8192])]
    lines = [line for n, k, tokens in cases for line in linear_faults(kind, tokens, n, k, device, torch.bfloat16)]
    assert_no_faults(lines)


def test_output_past_32_bits(gpu):
    a, b, a_scale, b_scale = random_operands("int8", 33_000, 65_544, 16, gpu)
    with narrows.gemm_backend("native"):
        last_rows = narrows.scaled_mm(a, b, a_scale, b_scale)[-300:]
    assert expect_scaled_mm(a[-300:], b, a_scale[-300:], b_scale).fault(last_rows, torch.bfloat16) is None
