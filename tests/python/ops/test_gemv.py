"""The kernels of linear and fused_moe for a few tokens."""

import pytest
import torch
from support.fused_quantize import quantized_for
from support.moe import expect_experts, random_layer, random_routing
from support.products import check_linear
from support.tensors import activations, assert_same, poisoned_allocations
from support.weights import DYNAMIC_SCHEMES, EXPERT_KINDS, KINDS, MAIN_KINDS, random_parts

import narrows
from narrows._ops.linear import accepts_quantized

GEMV = "cuda_gemv"


@pytest.mark.parametrize("kind", KINDS)
def test_linear(gpu, kind):
    """One strip and one K block; K that ends inside a block; warps that share strips; several waves of CTAs."""
    for (m, n, k), dtype in [
        ((1, 16, 16), torch.bfloat16),
        ((2, 48, 208), torch.float32),
        ((5, 2832, 1104), torch.float16),
        ((1, 1200, 6160), torch.bfloat16),
        ((9, 4400, 640), torch.bfloat16),
        ((16, 272, 384), torch.float16),
        ((3, 91_008, 256), torch.bfloat16),
    ]:
        parts = random_parts(kind, (n, k), gpu)
        x = activations((m, parts["values"].shape[1]), gpu, dtype)
        with narrows.force_kernel("linear", GEMV), narrows.gemm_backend("native"):
            check_linear(x, parts, torch.randn(n, device=gpu))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", DYNAMIC_SCHEMES)
def test_it_quantizes_as_the_quantizer_does(gpu, scheme, dtype):
    weight = narrows.pack_weight(**random_parts(scheme, (64, 1296), gpu))
    x, info = activations((7, 1296), gpu, dtype), torch.finfo(dtype)
    x[1], x[2, 1000], x[3, 5] = 0, torch.nan, torch.inf
    x[4] = x[4].clamp(-1, 1) * info.max
    x[5] *= info.tiny / 8
    quantized = quantized_for(scheme, x)
    with narrows.force_kernel("linear", GEMV):
        assert narrows.which_kernel("linear", x, weight).endswith("_quantizing")
        got, want = (narrows.linear(tokens, weight, out_dtype=torch.float32) for tokens in (x, quantized))
    assert got[2:4].isnan().all()
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_one_token_takes_it_and_may_be_overwritten(gpu, kind):
    weight = narrows.pack_weight(**random_parts(kind, (4096, 4096), gpu))
    x = activations((1, 4096), gpu, torch.bfloat16)
    assert GEMV in narrows.which_kernel("linear", x, weight)
    want = narrows.linear(x, weight)
    assert_same(narrows.linear(x, weight, out=x), want)


def test_it_refuses_float_sums_that_must_be_batch_invariant(gpu):
    x, weight = activations((1, 256), gpu, torch.bfloat16), narrows.pack_weight(**random_parts("nvfp4", (64, 256), gpu))
    with narrows.force_kernel("linear", GEMV), pytest.raises(ValueError, match="not batch-invariant"):
        narrows.linear(x, weight, batch_invariant=True)


def check_experts(x, layer, weights, ids, **options):
    """Against the formula, and bit for bit against the grouped GEMM."""
    arguments = (*layer.packed(), weights, ids)
    with narrows.force_kernel("fused_moe", GEMV), poisoned_allocations():
        got = narrows.fused_moe(x, *arguments, **options)
        if accepts_quantized(arguments[0]):
            quantized = quantized_for(arguments[0].scheme, x)
            assert_same(narrows.fused_moe(quantized, *arguments, out_dtype=x.dtype, **options), got)
    expect_experts(x, layer, weights, ids, **options).check(got)
    with narrows.force_kernel("fused_moe", narrows.available_kernels("fused_moe", x, *arguments)[0]):
        assert GEMV not in narrows.which_kernel("fused_moe", x, *arguments)
        assert_same(narrows.fused_moe(x, *arguments, **options), got)


@pytest.mark.parametrize("kind", EXPERT_KINDS)
def test_experts(gpu, kind):
    """From CTAs without a strip to CTAs with two for each warp. Some ids, and some tokens, have no expert."""
    layer = random_layer(kind, 5, 1280, 256, gpu)
    for tokens, top_k, dtype in [(1, 1, torch.bfloat16), (1, 8, torch.float16), (3, 16, torch.bfloat16)]:
        x = activations((tokens, 1280), gpu, dtype)
        check_experts(x, layer, *random_routing(tokens, top_k, 5, gpu), swiglu_limit=2.0)
    x, (weights, ids) = activations((16, 1280), gpu, torch.bfloat16), random_routing(16, 7, 9, gpu)
    ids[[0, 15]] = -1
    check_experts(x, layer, weights.bfloat16(), ids.long() - 2)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "swiglu_oai"])
@pytest.mark.parametrize(
    ("kind", "down"), [("w8a8_dynamic", "fp8_block"), ("fp8_per_channel", "w8a16"), ("w4a16", "w4a8_dynamic")]
)
def test_experts_with_options_and_two_schemes(gpu, kind, down, activation):
    for hidden, intermediate in [(384, 192), (208, 176)]:
        layer, x = random_layer(kind, 4, hidden, intermediate, gpu, down), activations((8, hidden), gpu, torch.bfloat16)
        routing = random_routing(8, 5, 6, gpu)
        check_experts(x, layer, *routing, activation=activation)
        biases = {
            "gate_up_bias": torch.randn(4, 2 * intermediate, device=gpu).bfloat16(),
            "down_bias": torch.randn(4, hidden, device=gpu),
        }
        check_experts(x, layer, *routing, activation=activation, weights_on_input=True, **biases)
        check_experts(x, layer, *routing, activation=activation, **biases)


def test_experts_take_it_while_few_are_read_twice(gpu):
    def kernel(tokens, experts, intermediate):
        packed = random_layer("w8a8_dynamic", experts, 2048, intermediate, gpu).packed()
        x = activations((tokens, 2048), gpu, torch.bfloat16)
        return narrows.which_kernel("fused_moe", x, *packed, *random_routing(tokens, 2, experts, gpu))

    assert GEMV in kernel(1, 2, 2048)
    assert GEMV in kernel(4, 64, 128)
    assert GEMV not in kernel(2, 2, 2048)
    assert GEMV not in kernel(9, 64, 128)
