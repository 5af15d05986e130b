"""linear with quantized activations, with `out`, and in its batch-invariant mode."""

import pytest
import torch
from support.fused_quantize import quantized_for
from support.products import assert_no_faults, expect
from support.tensors import FLOAT_TYPES, LAYOUTS, activations, assert_same, laid_out
from support.weights import FLOAT_INPUT_KINDS, MAIN_KINDS, random_parts, real_weight

import narrows

DYNAMIC_KINDS = [kind for kind in MAIN_KINDS if kind not in ("w8a8_static", *FLOAT_INPUT_KINDS)]


@pytest.mark.parametrize("kind", DYNAMIC_KINDS)
def test_quantized_activations_give_the_same_bits(device, kind):
    for shape, layout in zip([(1, 256), (2, 3, 1040), (7, 37), (70, 384), (300, 512)], LAYOUTS, strict=True):
        weight = narrows.pack_weight(**random_parts(kind, (72, shape[-1]), device))
        x = activations((*shape[:-1], weight.shape[1]), device, torch.bfloat16)
        bias = torch.randn(72, device=device)
        quantized = narrows.Quantized(*(laid_out(part, layout) for part in quantized_for(weight.scheme, x)))
        got = narrows.linear(quantized, weight, bias, out_dtype=x.dtype, batch_invariant=True)
        assert_same(got, narrows.linear(x, weight, bias, batch_invariant=True))


@pytest.mark.parametrize("kind", [kind for kind in DYNAMIC_KINDS if "fp8" not in kind])
def test_codes_may_be_minus_128(device, kind):
    parts = random_parts(kind, (40, 512), device)
    codes, scale = torch.full((5, 512), -128, dtype=torch.int8, device=device), torch.rand(5, device=device)
    got = narrows.linear(narrows.Quantized(codes, scale), narrows.pack_weight(**parts), out_dtype="float32")
    expected = expect(codes * scale.double()[:, None], real_weight(parts), None, fp8=False)
    assert_no_faults(list(filter(None, [expected.fault(got, torch.float32)])))


def test_shards_that_start_inside_a_group_or_a_block(device):
    w, x = torch.randn(24, 384, device=device), activations((3, 192), device)
    shard = narrows.quantize_weight(w, "w4a8_dynamic").shard("row", 1, 2)
    assert_same(narrows.linear(quantized_for(shard.scheme, x), shard, out_dtype=x.dtype), narrows.linear(x, shard))
    shard = narrows.quantize_weight(w, "fp8_block").shard("row", 1, 2)
    with pytest.raises(ValueError, match="x must be a float for a shard that starts inside a block"):
        narrows.linear(quantized_for(shard.scheme, x), shard, out_dtype=x.dtype)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_out(device, dtype):
    weight = narrows.quantize_weight(torch.randn(64, 64, device=device), "w8a8_dynamic")
    x = activations((9, 64), device)
    want = narrows.linear(x, weight).to(dtype)
    assert_same(narrows.linear(x, weight, out_dtype=dtype), want)
    torch.compiler.reset()
    for linear in (narrows.linear, torch.compile(narrows.linear, fullgraph=True, backend="aot_eager")):
        for given in (x, quantized_for(weight.scheme, x)):
            out = torch.full_like(want, torch.nan)
            assert linear(given, weight, out=out) is out
            assert_same(out, want)
    assert_same(narrows.linear(x, weight, out=x).to(dtype), want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", [*MAIN_KINDS, "fp8_per_tensor"])
def test_batch_invariance(device, kind, dtype):
    """The shapes are those whose plans otherwise split K, or promote less often."""
    shapes, tokens = ([(2112, 7168), (10240, 1024)], 2100) if device == "cuda" else ([(72, 1024)], 140)
    for n, k in shapes:
        weight, x = narrows.pack_weight(**random_parts(kind, (n, k), device)), activations((tokens, k), device, dtype)
        bias = torch.randn(n, device=device)
        want = narrows.linear(x, weight, bias, batch_invariant=True)
        for count in (1, 2, 16, 17, 50, 96, 128, 200, 300, 512, 1000):
            assert_same(narrows.linear(x[-count:], weight, bias, batch_invariant=True), want[-count:])


def test_bad_options():
    x, w = torch.ones(2, 8), narrows.quantize_weight(torch.ones(4, 8), "w8a8_dynamic")
    codes, static = narrows.quantize(x, "int8"), narrows.pack_weight(**random_parts("w8a8_static", (4, 8), "cpu"))
    for message, given, weight, options in [
        ("needs out or out_dtype", codes, w, {}),
        ("x.values must be int8", narrows.quantize(x, "fp8"), w, {"out_dtype": "float32"}),
        ("x.scale must have shape", narrows.quantize(x, "int8", granularity=4), w, {"out_dtype": "float32"}),
        ("dynamically, got w8a8_static", codes, static, {"out_dtype": "float32"}),
        ("out must have shape", x, w, {"out": torch.ones(2, 5)}),
        ("out must be contiguous", x, w, {"out": torch.ones(4, 2).T}),
        ("out must have the type out_dtype", x, w, {"out": torch.ones(2, 4), "out_dtype": "float16"}),
    ]:
        with pytest.raises(ValueError, match=message):
            narrows.linear(given, weight, **options)
