"""to_nz and from_nz, against padding and permuting in torch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.formats import nz_tiles
from support.tensors import FP8, LAYOUTS, assert_same, bits, far_apart, laid_out, poisoned_allocations

import narrows

ONE_BYTE_TYPES = [torch.int8, torch.uint8, FP8, torch.float8_e5m2, torch.float8_e8m0fnu]
TWO_BYTE_TYPES = [torch.float16, torch.bfloat16, torch.int16, torch.uint16]


def random_bits(shape, dtype, device):
    """Every pattern is as likely as any other, NaN payloads included."""
    integers = bits(torch.empty(shape, dtype=dtype, device=device))
    return torch.randint(2**16, shape, device=device).to(integers.dtype).view(dtype)


def check(x, layout="contiguous"):
    rows, columns = x.shape[-2:]
    want = nz_tiles(x)
    with poisoned_allocations():
        tiled = narrows.to_nz(laid_out(x, layout))
        plain = narrows.from_nz(laid_out(want.contiguous().view(x.dtype), layout), shape=(rows, columns))
    assert tiled.dtype == plain.dtype == x.dtype
    assert tiled.is_contiguous()
    assert plain.is_contiguous()
    assert_same(bits(tiled), want)
    assert_same(bits(plain), bits(x))


@pytest.mark.parametrize("dtype", ONE_BYTE_TYPES + TWO_BYTE_TYPES, ids=str)
def test_shapes(device, dtype):
    for shape in [(1, 1), (16, 32), (17, 33), (15, 48), (130, 260), (2, 3, 33, 64), (300, 1), (1, 1000)]:
        check(random_bits(shape, dtype, device))


def test_element_positions(device):
    x = torch.arange(20 * 40, device=device).to(torch.int16).view(20, 40)
    tiled = narrows.to_nz(x)
    assert tiled.shape == (3, 2, 16, 16)
    assert tiled[2, 1, 3, 5] == x[19, 37]


def test_padding_is_dropped(device):
    tiled = torch.full((1, 1, 16, 32), 99, dtype=torch.int8, device=device)
    tiled[0, 0, :3, :5] = 1
    assert_same(narrows.from_nz(tiled, shape=(3, 5)), torch.ones(3, 5, dtype=torch.int8, device=device))


@pytest.mark.parametrize(
    ("shape", "tiled_shape"), [((0, 20, 40), (0, 2, 2, 16, 32)), ((0, 40), (2, 0, 16, 32)), ((5, 0), (0, 1, 16, 32))]
)
def test_empty(device, shape, tiled_shape):
    tiled = narrows.to_nz(torch.empty(shape, dtype=torch.int8, device=device))
    assert tiled.shape == tiled_shape
    assert narrows.from_nz(tiled, shape=shape[-2:]).shape == shape


def test_model_size(device):
    check(random_bits((2048, 7168) if device == "cuda" else (576, 1536), torch.int8, device))


def test_offsets_past_32_bits(device):
    check(far_apart(random_bits((5, 64), torch.int8, device)))


@given(
    leading=st.lists(st.integers(1, 3), max_size=2),
    rows=st.integers(1, 150),
    columns=st.integers(1, 300),
    dtype=st.sampled_from([torch.int8, torch.bfloat16]),
    layout=st.sampled_from(LAYOUTS),
)
def test_drawn_shapes(device, leading, rows, columns, dtype, layout):
    check(random_bits((*leading, rows, columns), dtype, device), layout)
