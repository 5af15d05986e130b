"""The CPU's grouped-query attention against float64 maths. hf/test_cpu_decoder.py has the blocks around it."""

from itertools import pairwise

import pytest
import torch

import narrows
from narrows._ops.decoder import KvCache, gqa_attention
from narrows._ops.weight import dequantize_rows


def poisoned_cache(tokens, kv_heads, dim, dtype=torch.float16):
    return KvCache(*(part[0].fill_(torch.nan) for part in KvCache.empty(1, tokens, kv_heads, dim, dtype)))


def expected(qkv, cos, sin, kv_heads, dtype, q_norm=None, k_norm=None, window=None):
    tokens, dim = len(qkv), 2 * cos.shape[1]
    q, k, v = qkv.double().view(tokens, -1, dim).tensor_split([-2 * kv_heads, -kv_heads], 1)

    def rotated(x, norm):
        x = x if norm is None else x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * norm.double()
        pairs = torch.complex(*x.chunk(2, -1)) * torch.complex(cos.double(), sin.double())[:, None]
        return torch.cat([pairs.real, pairs.imag], -1)

    k, v = (x.to(dtype).double().repeat_interleave(q.shape[1] // kv_heads, 1) for x in (rotated(k, k_norm), v))
    scores = torch.einsum("thd,shd->hts", rotated(q, q_norm), k) / dim**0.5
    age = torch.arange(tokens)[:, None] - torch.arange(tokens)
    weights = scores.masked_fill((age < 0) | (age >= (window or tokens)), -torch.inf).softmax(-1)
    return torch.einsum("hts,shd->thd", weights, v).flatten(1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("window", [None, 2, 50])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (32, 4, 128), (7, 1, 80), (2, 2, 256)])
def test_a_prompt_in_pieces_and_then_steps(heads, kv_heads, dim, window, dtype):
    qkv, angles = torch.randn(140, (heads + 2 * kv_heads) * dim) * 2, torch.rand(140, dim // 2) * 7
    cos, sin, options = angles.cos(), angles.sin(), {"window": window}
    if dim == 128:
        options |= {"q_norm": torch.randn(dim), "k_norm": torch.randn(dim).bfloat16()}
    cache, cuts = poisoned_cache(140, kv_heads, dim, dtype), (0, 31, 95, 96, 97, 139, 140)
    pieces = [gqa_attention(qkv[a:b], cache, a, cos[a:b], sin[a:b], **options) for a, b in pairwise(cuts)]
    whole = gqa_attention(qkv, poisoned_cache(140, kv_heads, dim, dtype), 0, cos, sin, **options)
    assert torch.equal(torch.cat(pieces), whole)
    want = expected(qkv, cos, sin, kv_heads, dtype, **options)
    # Float32 moves about one key element in 2^12 across a rounding of float16, and one in 2^15 across one of bfloat16.
    assert (whole - want).norm() < 3e-4 * want.norm()


def test_scores_past_the_range_of_an_exponential():
    qkv, ones = torch.zeros(3, 48), torch.ones(3, 8)
    qkv[:, 0], qkv[:, 16], qkv[:, 32] = 1e4, torch.tensor([-9.0, 5, 1]), torch.tensor([1.0, 2, 3])
    assert gqa_attention(qkv, poisoned_cache(3, 1, 16), 0, ones, 0 * ones)[:, 0].tolist() == [1, 2, 2]


@pytest.mark.parametrize("column", [16, 32], ids=["key", "value"])
@pytest.mark.parametrize("size", [7e4, -7e4])
def test_an_overflow_of_the_cache_shows_in_every_later_token(column, size):
    qkv, ones = torch.ones(3, 48), torch.ones(3, 8)
    qkv[1, column] = size
    out = gqa_attention(qkv, poisoned_cache(3, 1, 16), 0, ones, 0 * ones)
    assert out.isfinite().all(1).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"position": 30}, "position must leave room for 3 tokens in a cache of 32, got 30"),
        ({"position": -1}, "position must leave room"),
        ({"window": 0}, "window must be at least 1"),
        ({"qkv": torch.ones(3, 64)}, "qkv must be"),
        ({"qkv": torch.ones(3, 96).half()}, "qkv must"),
        ({"cos": torch.ones(3, 16)}, "cos must have shape"),
        ({"q_norm": torch.ones(8)}, "q_norm must have shape"),
        ({"cache": poisoned_cache(3, 2, 16, torch.float32)}, "key_cache must"),
        ({"cache": poisoned_cache(3, 4, 8)}, "D a multiple of 16"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    call = {"qkv": torch.ones(3, 96), "cache": poisoned_cache(3, 2, 16), "position": 0}
    with pytest.raises(ValueError, match=message):
        gqa_attention(**call | {"cos": torch.ones(3, 8), "sin": torch.ones(3, 8)} | changes)


@pytest.mark.parametrize("scheme", ["w8a8_dynamic", "w4a8_dynamic", "fp8_block"])
def test_rows_of_a_weight(scheme):
    weight, rows = narrows.quantize_weight(torch.randn(150, 384), scheme), torch.tensor([[149, 0, 17], [17, 128, 3]])
    assert torch.equal(dequantize_rows(weight, rows), weight.dequantize()[rows])
    with pytest.raises(ValueError, match="rows must be 0 to 149, got 150"):
        dequantize_rows(weight, rows + 1)
