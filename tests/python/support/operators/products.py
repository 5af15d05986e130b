"""The table's entries for matrix products and experts."""

import narrows
from support import moe, products
from support.operators.common import Operator, assert_near, named, specified_if, torch_type
from support.weights import KINDS, random_parts


def draw_scaled_mm(draw):
    n = draw.pick(5, 48, 264)
    operands = products.random_operands(draw.choice(products.FORMS), draw.tokens(), n, draw.pick(37, 256, 1040), "cpu")
    return named(narrows.scaled_mm, operands) | draw.some(bias=draw.floats(n), out_dtype="float32")


def check_scaled_mm(arguments):
    *operands, out_dtype = arguments.values()
    products.check_scaled_mm(*operands, out_dtype=torch_type(out_dtype))


def draw_linear(draw):
    parts = random_parts(draw.choice(KINDS), (draw.pick(5, 48, 264), draw.pick(37, 256, 1040)), "cpu")
    n, k = parts["values"].shape
    x = draw.floats(*draw.pick((), (2,)), draw.tokens(), k)
    return {"x": x, "weight": narrows.pack_weight(**draw.placed(parts))} | draw.some(bias=draw.floats(n))


def check_linear(arguments):
    x, weight, bias = arguments.values()
    expected = products.expect_linear(x, weight.unpack(), bias)
    products.assert_no_faults(products.faults(expected, narrows.linear, x, weight, bias))


def draw_moe_route(draw):
    top_k, wanted = draw.pick(1, 6), draw.pick("", "bias", "bias image", "hash", "image hash")
    tensors = moe.random_router_tensors(draw.tokens(), draw.pick(16, 48, 384), top_k, wanted, "cpu")
    groups = draw.pick({}, {"num_groups": 4, "top_groups": 2} | draw.some(group_score="max"))
    options = {"top_k": top_k, "scoring": draw.pick("softmax", "sigmoid", "sqrt_softplus")}
    return tensors | options | groups | draw.some(normalize=False, scale=2.5)


def check_moe_route(arguments):
    specified_if(arguments["hash_table"] is None or len(arguments["hash_table"]))
    moe.check_routing(**arguments)


def draw_fused_moe(draw):
    kind = draw.choice([kind for kind in KINDS if kind != "w8a8_static" and "256" not in kind])
    tokens, experts = draw.tokens(), draw.pick(3, 9)
    layer = moe.Layer(*map(draw.placed, moe.random_layer(kind, experts, 256, 128, "cpu")))
    tensors = draw.floats(tokens, 256), *layer.packed(), *moe.random_routing(tokens, draw.pick(1, 4), experts, "cpu")
    return named(narrows.fused_moe, tensors) | draw.some(swiglu_limit=2.0)


def check_fused_moe(arguments):
    x, gate_up, down, *routing = arguments.values()
    layer = moe.Layer(gate_up.unpack(), down.unpack())
    want = moe.expect_experts(x, layer, *routing)
    specified_if(want.to(x.dtype).isfinite().all())
    # The promised limit is for many rows together, and a few stray further.
    assert_near(narrows.fused_moe(**arguments)[None], want[None], layer.limit * (1 if len(x) > 16 else 3))


OPERATORS = [
    Operator(narrows.scaled_mm, draw_scaled_mm, check_scaled_mm),
    Operator(narrows.linear, draw_linear, check_linear),
    Operator(narrows.moe_route, draw_moe_route, check_moe_route),
    Operator(narrows.fused_moe, draw_fused_moe, check_fused_moe),
]
