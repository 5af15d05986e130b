"""fused_moe's activations, biases and quantized input, and batched_moe."""

import itertools

import pytest
import torch
from support.fused_quantize import ACTIVATIONS, quantized_for
from support.moe import MAIN_KINDS, assert_close, expect_batched, expect_experts, random_layer, random_routing
from support.tensors import LAYOUTS, activations, assert_same, laid_out, poisoned_allocations

import narrows
from narrows._ops.linear import accepts_quantized


def random_biases(experts, hidden, intermediate, device):
    gate_up, down = torch.randn(experts, 2 * intermediate, device=device), torch.randn(experts, hidden, device=device)
    return {"gate_up_bias": gate_up.bfloat16(), "down_bias": down}


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("kind", ["w8a8_dynamic", "fp8_block"])
def test_activations_biases_and_weights_on_the_input(device, kind, backend):
    for (tokens, hidden, inner), dtype in (((30, 256, 128), torch.bfloat16), ((20, 75, 37), torch.float32)):
        layer, x = random_layer(kind, 4, hidden, inner, device), activations((tokens, hidden), device, dtype)
        weights, ids = random_routing(tokens, 3, 5, device)
        biases = random_biases(4, hidden, inner, device)
        cases = [{"activation": name} for name in ACTIVATIONS] + [{name: bias} for name, bias in biases.items()]
        cases += [
            {"weights_on_input": True},
            {"weights_on_input": True, "activation": "gelu", "swiglu_limit": 2.0, **biases},
        ]
        for options in cases:
            with narrows.gemm_backend(backend), poisoned_allocations():
                got = narrows.fused_moe(x, *layer.packed(), weights - 0.5, ids, **options)
            expect_experts(x, layer, weights - 0.5, ids, **options).check(got)


@pytest.mark.parametrize("kind", ["w4a8_dynamic-int-128", "fp8_block"])
def test_biases_of_shards_that_start_inside_a_group(device, kind):
    layer, x = random_layer(kind, 3, 256, 384, device), activations((40, 256), device, torch.bfloat16)
    routing, bias = random_routing(40, 2, 3, device), random_biases(3, 256, 384, device)["gate_up_bias"]
    gate_up, down = layer.packed()
    total = 0
    for rank, part in enumerate(bias.view(3, 2, 2, 192).unbind(2)):
        shards = gate_up.shard("column", rank, 2, splits=[384, 384]), down.shard("row", rank, 2)
        total += narrows.fused_moe(x, *shards, *routing, gate_up_bias=part.flatten(1), activation="gelu").float()
    # Each rank quantizes its own part of the activations.
    assert_close(total, expect_experts(x, layer, *routing, gate_up_bias=bias, activation="gelu").value, 2 * layer.limit)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_quantized_tokens_and_out_give_the_same_bits(device, kind):
    for (tokens, hidden), layout in zip([(1, 256), (9, 200), (300, 256), (7, 384), (1500, 128)], LAYOUTS, strict=True):
        packed = random_layer(kind, 3, 256 if "-" in kind or "fp4" in kind else hidden, 128, device).packed()
        x = activations((tokens, packed[1].shape[1]), device, torch.bfloat16)
        routing = random_routing(tokens, 2, 7, device)
        want = narrows.fused_moe(x, *packed, *routing)
        if accepts_quantized(packed[0]):
            quantized = narrows.Quantized(*(laid_out(part, layout) for part in quantized_for(packed[0].scheme, x)))
            with poisoned_allocations():
                assert_same(narrows.fused_moe(quantized, *packed, *routing, out_dtype=x.dtype), want)
        assert narrows.fused_moe(x, *packed, *routing, out=x) is x
        assert_same(x, want)


def test_quantized_tokens_over_4_gib_apart(gpu):
    packed, x = random_layer("w8a8_dynamic", 3, 256, 128, gpu).packed(), activations((2, 256), gpu, torch.bfloat16)
    routing = random_routing(2, 2, 3, gpu)
    codes, scale = quantized_for(packed[0].scheme, x)
    apart = codes.new_zeros(2**32 + 512).as_strided(codes.shape, (2**32 + 256, 1)).copy_(codes)
    grouped_gemm = narrows.available_kernels(narrows.fused_moe, x, *packed, *routing)[0]
    with narrows.force_kernel("fused_moe", grouped_gemm):
        got = narrows.fused_moe(narrows.Quantized(apart, scale), *packed, *routing, out_dtype=x.dtype)
    assert_same(got, narrows.fused_moe(x, *packed, *routing))


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_a_token_has_the_same_bits_in_any_batch(device, kind):
    tokens = 2000 if device == "cuda" else 100
    packed, x = random_layer(kind, 8, 512, 256, device).packed(), activations((tokens, 512), device, torch.bfloat16)
    weights, ids = random_routing(tokens, 2, 12, device)
    want = narrows.fused_moe(x, *packed, weights, ids)
    for count in (1, 16, 70, 150, 300, 600):
        assert_same(narrows.fused_moe(x[:count], *packed, weights[:count], ids[:count]), want[:count])


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_batched_experts(device, kind):
    layer, counts = random_layer(kind, 5, 256, 128, device), torch.tensor([3, 0, 9999, -4, 70], device=device).int()
    packed, options = layer.packed(), random_biases(5, 256, 128, device) | {"activation": "gelu_tanh"}
    for rows, expected_rows in ((6, None), (300, None), (300, 8)):
        x = activations((5, rows, 256), device, torch.bfloat16)
        used = torch.arange(rows, device=device) < counts[:, None]
        x[~used] = torch.nan
        inputs = [x]
        if accepts_quantized(packed[0]):
            codes, scale = quantized_for(packed[0].scheme, x)
            # DeepEP's block scales have each expert's rows innermost.
            inputs.append(narrows.Quantized(codes, scale.mT.contiguous().mT))
        for given, extras in itertools.product(inputs, ({}, options)):
            got = narrows.batched_moe(given, *packed, counts, expected_rows=expected_rows, out_dtype=x.dtype, **extras)
            expect_batched(x, layer, counts, **extras).check(got)
            out = torch.full_like(x, 5)
            narrows.batched_moe(given, *packed, counts, out=out, **extras)
            assert_same(out, got.where(used[..., None], 5))


def test_the_module_holds_its_options():
    layer, x, (weights, ids) = (
        random_layer("fp8_block", 3, 64, 32, "cpu"),
        torch.randn(4, 64),
        random_routing(4, 2, 3, "cpu"),
    )
    options = random_biases(3, 64, 32, "cpu") | {"activation": "gelu", "weights_on_input": True}
    experts = narrows.nn.Experts(*layer.packed(), **options)
    assert_same(experts(x, ids, weights), narrows.fused_moe(x, *layer.packed(), weights, ids, **options))
    assert {"gate_up_bias", "down_bias"} < experts.state_dict().keys()
    with pytest.raises(ValueError, match="down_bias must be a float"):
        narrows.nn.Experts(*layer.packed(), down_bias=options["down_bias"][0])
