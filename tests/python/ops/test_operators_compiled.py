"""The operators under torch.compile(fullgraph=True)."""

import pytest
import torch
from support.moe import random_layer
from support.products import FORMS, random_operands
from support.sparse_mla import Cache, Case, plan_for
from support.tensors import activations, assert_same
from support.weights import MAIN_KINDS, random_parts

import narrows


def check(function, calls, **options):
    """The second size makes torch trace again with symbolic shapes, and the third runs that graph."""
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", **options)
    for arguments in calls:
        for got, want in zip(compiled(*arguments), function(*arguments), strict=True):
            assert_same(got, want)


def test_quantize_and_dequantize(device):
    def round_trips(x):
        outputs = []
        for dtype, granularity in [
            ("int8", None),
            ("int4", 48),
            ("fp8", (4, 32)),
            ("hifloat8", "tensor"),
            ("mxfp4", None),
        ]:
            values, scale = narrows.quantize(x, dtype, granularity=granularity)
            outputs += [values, scale, narrows.dequantize(values, scale, dtype, granularity=granularity)]
        scale = narrows.quantize(x, "int8", scale_dtype="float16").scale
        return *outputs, scale, narrows.quantize(x, "int8", scale, torch.ones_like(scale, dtype=torch.int32)).values

    check(round_trips, [[activations(shape, device, torch.bfloat16)] for shape in [(5, 64), (9, 96), (14, 160)]])


def test_nz(device):
    def round_trip(x):
        tiled = narrows.to_nz(x)
        return tiled, narrows.from_nz(tiled, shape=x.shape[-2:])

    check(round_trip, [[activations(shape, device, torch.float16)] for shape in [(25, 40), (33, 70), (50, 90)]])


def test_scaled_mm(device):
    def products(operands):
        return [narrows.scaled_mm(*form, out_dtype="float32") for form in operands]

    check(products, [[[random_operands(form, m, 32, 256, device) for form in FORMS]] for m in (3, 20, 41)])


def test_linear_with_captured_weights(device):
    weights = [narrows.pack_weight(**random_parts(kind, (32, 256), device)) for kind in MAIN_KINDS]
    bias = torch.nn.Parameter(torch.randn(32, device=device))

    def layers(x):
        return [narrows.linear(x, weight, bias) for weight in weights]

    check(layers, [[activations((2, m, 256), device)] for m in (3, 20, 41)])


def test_routed_experts(device):
    packed = random_layer("w8a8_dynamic", 8, 64, 32, device, down_kind="fp8_block").packed()
    bias = torch.randn(8, device=device)

    def layer(x):
        routing = narrows.moe_route(x[:, :8], None, bias, x[:, 0] > 0, top_k=3, scoring="sigmoid", scale=2.5)
        return *routing, narrows.fused_moe(x, *packed, *routing, swiglu_limit=10.0)

    check(layer, [[activations((tokens, 64), device)] for tokens in (3, 20, 41)])


@pytest.mark.parametrize("dynamic", [None, True])
def test_weights_as_arguments(device, dynamic):
    shapes = {"w8a8_dynamic": (32, 256), "w4a8_dynamic-int-64": (48, 128), "fp8_block": (16, 384)}
    weights = [narrows.pack_weight(**random_parts(kind, shape, device)) for kind, shape in shapes.items()]
    calls = [[activations((5, weight.shape[1]), device), weight] for weight in weights]
    check(lambda x, weight: [narrows.linear(x, weight)], calls, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [None, True])
def test_sparse_mla(device, dynamic):
    def attention(arguments, plan):
        planned = (narrows.sparse_mla(**arguments, plan=each) for each in (None, plan, plan_for(arguments)))
        return [tensor for result in planned for tensor in result]

    caches = Cache("v41_fp8"), Cache("v41_fp4", 12)
    cases = [Case(device, [(m, m, 9 * m)] * m, *caches, window=(7, 0), compress_ratio=2) for m in (2, 3, 4)]
    check(attention, [[case.arguments, plan_for(case.arguments)] for case in cases], dynamic=dynamic)
