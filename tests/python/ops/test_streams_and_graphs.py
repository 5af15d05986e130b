"""The operators among other GPU work: queued back to back, on side streams, and replayed in graphs."""

import pytest
import torch
from support.graphs import HOLD, check_side_stream_and_graph
from support.moe import random_layer
from support.products import FORMS, backends, random_operands
from support.tensors import activations, assert_same
from support.weights import MAIN_KINDS, random_parts

import narrows

WIDTH = 2048


def other_operators(x):
    outputs = []
    for dtype, granularity in [("int8", "row"), ("fp8", "tensor"), ("fp8", (128, 128)), ("int4", 3), ("mxfp4", None)]:
        values, scale = narrows.quantize(x, dtype, granularity=granularity)
        x = narrows.dequantize(values, scale, dtype, granularity=granularity, out_dtype=x.dtype)
        outputs += [values, scale]
    return *outputs, narrows.from_nz(narrows.to_nz(x), shape=x.shape), narrows.quantize(x.T, "int8").values


def square_weight(kind, device):
    """A layer that roughly keeps the size of its input, so that it can follow itself."""
    parts = random_parts(kind, (WIDTH, WIDTH), device)
    parts["scale"] /= narrows.pack_weight(**parts).dequantize().norm() / WIDTH**0.5
    return narrows.pack_weight(**parts)


def test_conversions_on_a_side_stream_and_in_a_graph(gpu):
    check_side_stream_and_graph(other_operators, *([activations((130, 512), gpu, torch.bfloat16)] for _ in range(2)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("m", "k"), [(4, 4096), (300, 1000)])
def test_scaled_mm_on_a_side_stream_and_in_a_graph(gpu, form, m, k):
    old, new = ([*random_operands(form, m, 512, k, gpu), torch.randn(512, device=gpu)] for _ in range(2))
    for backend in backends(narrows.scaled_mm, *old):
        with narrows.gemm_backend(backend):
            check_side_stream_and_graph(lambda *operands: [narrows.scaled_mm(*operands)], old, new)


@pytest.mark.parametrize("kind", MAIN_KINDS)
@pytest.mark.parametrize("m", [1, 300])
def test_linear_on_a_side_stream_and_in_a_graph(gpu, kind, m):
    weight = square_weight(kind, gpu)
    old, new = ([activations((m, WIDTH), gpu, torch.bfloat16), torch.randn(WIDTH, device=gpu)] for _ in range(2))
    for backend in backends(narrows.linear, old[0], weight, old[1]):
        with narrows.gemm_backend(backend):
            check_side_stream_and_graph(lambda x, b: [narrows.linear(narrows.linear(x, weight, b), weight)], old, new)


def check_chain(step, x):
    """Each call reads the last one's result, and reuses the memory of those before, while their kernels overlap."""
    want = x
    for _ in range(12):
        want = step(want)
        torch.cuda.synchronize()
    assert want.isfinite().all()
    for _ in range(3):
        got = x
        torch.cuda._sleep(HOLD // 4)
        for _ in range(12):
            got = step(got)
        assert_same(got, want)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_chain_of_layers(gpu, kind):
    weight = square_weight(kind, gpu)
    for m in [1, 24, 200, 1500]:
        x = activations((m, WIDTH), gpu, torch.bfloat16)
        for backend in backends(narrows.linear, x, weight):
            with narrows.gemm_backend(backend):
                check_chain(lambda x: narrows.linear(x, weight), x)
    with narrows.gemm_backend("native"):
        check_chain(lambda x: narrows.linear(x, weight, narrows.linear(x[0], weight)), x[:4] / 64)


@pytest.mark.parametrize("form", FORMS)
def test_chain_that_rewrites_both_operands(gpu, form):
    """Unlike a packed weight, the `b` of scaled_mm may come from the kernel just before."""
    dtype, a_unit, b_unit = ("fp8", 128, (128, 128)) if form == "fp8_block" else (form, "row", "row")
    a, a_scale = narrows.quantize(torch.randn(1024, 1024, device=gpu) / 32, dtype, granularity=a_unit)

    def step(x):
        b, b_scale = narrows.quantize(x, dtype, granularity=b_unit)
        return narrows.scaled_mm(a, b, a_scale, b_scale)

    with narrows.gemm_backend("native"):
        check_chain(step, activations((1024, 1024), gpu, torch.bfloat16))


@pytest.mark.parametrize("kind", ["w8a8_dynamic", "w4a8_dynamic-int-128", "fp8_block"])
@pytest.mark.parametrize("tokens", [1, 30, 1500])
def test_routed_experts_in_a_graph_and_in_a_chain(gpu, kind, tokens):
    """Each input has another routing."""
    packed = random_layer(kind, 16, 512, 256, gpu).packed()

    def step(x):
        y = narrows.fused_moe(x, *packed, *narrows.moe_route(x[:, :24], top_k=4, scale=4), swiglu_limit=3)
        return narrows.fused_moe(x, *packed, *narrows.moe_route(y[:, :16], top_k=4, scale=4), swiglu_limit=3)

    old, new = ([activations((tokens, 512), gpu, torch.bfloat16)] for _ in range(2))
    check_side_stream_and_graph(lambda x: [step(x)], old, new)
    check_chain(step, old[0])


def test_weights_are_made_on_the_current_stream(gpu):
    w = activations((256, 512), gpu)
    want = narrows.quantize_weight(w, "fp8_block").dequantize()
    late = torch.zeros_like(w)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(HOLD)
        weight = narrows.quantize_weight(late.copy_(w), "fp8_block")
        joined = narrows.QuantizedWeight.cat([weight.shard("column", rank, 2) for rank in range(2)])
        assert_same(joined.dequantize(), want)


def test_tensors_on_different_devices_are_refused(gpu):
    a, b, a_scale, b_scale = random_operands("int8", 2, 4, 16, gpu)
    with pytest.raises(ValueError, match="b_scale must be on cuda:0, got cpu"):
        narrows.scaled_mm(a, b, a_scale, b_scale.cpu())
    with pytest.raises(ValueError, match="scale must be on cuda:0, got cpu"):
        narrows.dequantize(a, a_scale.cpu(), "int8")
    with pytest.raises(ValueError, match="x must be on the weight's device, cuda:0, got cpu"):
        narrows.linear(torch.ones(16), narrows.pack_weight(b, b_scale, "w8a8_dynamic"))
