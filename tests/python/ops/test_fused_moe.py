"""fused_moe against its formula in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.moe import MAIN_KINDS, Layer, assert_close, expect_experts, random_layer, random_routing
from support.tensors import (
    FLOAT_TYPES,
    FP8,
    LAYOUTS,
    activations,
    assert_same,
    far_apart,
    laid_out,
    poisoned_allocations,
)
from support.weights import DYNAMIC_SCHEMES, EXPERT_KINDS, random_parts

import narrows


def check(x, layer, weights, ids, **options):
    packed = layer.packed()
    with poisoned_allocations():
        got = narrows.fused_moe(x, *packed, weights, ids, **options)
    assert (got.shape, got.dtype, got.is_contiguous()) == (x.shape, x.dtype, True)
    expect_experts(x, layer, weights, ids, **options).check(got)
    return got


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("kind", EXPERT_KINDS)
def test_every_kind_of_weight(device, kind, backend):
    layer = random_layer(kind, 5, 256, 256, device)
    with narrows.gemm_backend(backend):
        check(activations((7, 256), device, torch.bfloat16), layer, *random_routing(7, 3, 5, device), swiglu_limit=2.0)


@given(
    kinds=st.tuples(*[st.sampled_from([*DYNAMIC_SCHEMES, "w4a16", "w8a16"])] * 2),
    sizes=st.tuples(st.integers(1, 9), st.integers(33, 300), st.integers(33, 300)),
    tokens=st.integers(1, 150),
    top_k=st.integers(1, 5),
    dtypes=st.tuples(*[st.sampled_from(FLOAT_TYPES)] * 2, st.sampled_from([torch.int32, torch.int64])),
    layout=st.sampled_from(LAYOUTS),
)
def test_any_shape_type_and_layout(device, kinds, sizes, tokens, top_k, dtypes, layout):
    weights, ids = random_routing(tokens, top_k, sizes[0] + 2, device)
    tensors = zip((activations((tokens, sizes[1]), device), weights, ids - 1), dtypes, strict=True)
    x, weights, ids = (laid_out(tensor.to(dtype), layout) for tensor, dtype in tensors)
    check(x, random_layer(kinds[0], *sizes, device, kinds[1]), weights, ids)


@pytest.mark.parametrize(("dtype", "hidden"), [(torch.bfloat16, 384), (torch.float32, 384), (torch.bfloat16, 512)])
@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_loads_around_the_edges_of_tiles(device, kind, dtype, hidden):
    """Empty experts and full ones. Slots with no expert change the load that the GPU's plan expects."""
    loads = [0, 1, 15, 16, 17, 0, 33, 64, 65, 97, 128, 145, 193, 256, 257, 288, 289, 600]
    for experts, absent in (
        [(18, 0), (18, 4000), (32, 0), (64, 0), (128, 0), (256, 0)] if device == "cuda" else [(18, 9)]
    ):
        ids = torch.tensor([expert for expert, load in enumerate(loads) for _ in range(load)] + [-1] * absent)
        ids = ids[torch.randperm(len(ids)), None].to(device)
        x = activations((len(ids), hidden), device, dtype)
        check(x, random_layer(kind, experts, hidden, 128, device), torch.ones_like(ids, dtype=dtype), ids)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_every_token_on_one_expert(device, kind):
    weights, ids = random_routing(300, 2, 40, device)
    check(
        activations((300, 128), device, torch.float16), random_layer(kind, 40, 128, 128, device), weights, ids * 0 + 39
    )


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("kind", ["w8a8_dynamic", "w4a8_dynamic-int-128", "fp8_block", "mxfp4_fp8", "w4a16-zeros-32"])
def test_a_real_size_of_expert(device, kind, tokens):
    hidden, intermediate = (5120, 2304) if device == "cuda" else (2048, 768)
    layer = random_layer(kind, 2, hidden, intermediate, device)
    x = activations((tokens, hidden), device, torch.bfloat16)
    check(x, layer, *random_routing(tokens, 2, 2, device), swiglu_limit=10.0)


@pytest.mark.parametrize("sizes", [(1, 1), (3, 2), (20000, 8), (8, 20000)])
def test_extreme_widths(device, sizes):
    layer = random_layer("w8a8_dynamic", 2, *sizes, device)
    check(activations((3, sizes[0]), device), layer, *random_routing(3, 2, 2, device))


def test_the_most_experts_and_many_slots(device):
    layer = random_layer("w8a8_dynamic", 4096, 32, 32, device)
    weights, ids = random_routing(30, 70, 20, device)
    check(activations((30, 32), device), layer, weights, 4095 - ids * 215)


def test_sums_of_positive_fp8_products_keep_their_precision(device):
    layer = random_layer("fp8_per_channel", 2, 8192, 128, device)
    for parts in layer:
        parts["values"] = parts["values"].float().abs().to(FP8)
    check(activations((5, 8192), device).abs(), layer, *random_routing(5, 2, 2, device))


@pytest.mark.parametrize("tokens", [1, 700])
@pytest.mark.parametrize("scheme", DYNAMIC_SCHEMES)
def test_the_clamp_comes_before_requantization(device, scheme, tokens):
    """Gate 20 with up 30, and with up -30. An input of 1 in a single column is exact in every scheme."""
    gate_up, down = torch.zeros(2, 256, 128, device=device), torch.zeros(2, 128, 128, device=device)
    gate_up[:, 0, 0], gate_up[0, 128, 0], gate_up[1, 128, 0], down[:, 0, 0] = 20, 30, -30, 1
    packed = [narrows.quantize_weight(w, scheme) for w in (gate_up, down)]
    x, ids = down[0, :1].repeat(2 * tokens, 1), torch.arange(2 * tokens, device=device)[:, None] % 2
    got = narrows.fused_moe(x, *packed, torch.ones_like(x[:, :1]), ids, swiglu_limit=10)
    torch.testing.assert_close(got, x * (1 - 2 * ids) * 99.99546, rtol=1e-5, atol=0)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_padding_rows_and_absent_experts_change_nothing_else(device, kind):
    layer = random_layer(kind, 8, 128, 128, device)
    x, (weights, ids) = activations((4, 128), device, torch.bfloat16), random_routing(4, 4, 8, device)
    ids = ids.long()
    ids[3] = torch.tensor([-1, 8, 2**32, -(2**63)])
    clean = check(x, layer, weights, ids)
    x[1], weights[1], ids[1], x[3], weights[3] = torch.nan, torch.nan, 0, torch.inf, torch.nan
    got = narrows.fused_moe(x, *layer.packed(), weights, ids)
    assert_same(got[[0, 2, 3]], clean[[0, 2, 3]])
    assert not got[3].any()


def test_an_expert_that_nobody_chose_has_no_effect(device):
    layer = random_layer("fp8_per_channel", 3, 100, 72, device)
    x, (weights, ids) = activations((20, 100), device, torch.bfloat16), random_routing(20, 2, 2, device)
    clean = check(x, layer, weights, ids * 2)
    for parts in layer:
        parts["values"].view(torch.uint8)[1] = 0x7E
        parts["scale"][1] = 1e38
    assert_same(narrows.fused_moe(x, *layer.packed(), weights, ids * 2), clean)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_a_token_has_the_same_bits_in_any_batch(device, kind):
    packed = random_layer(kind, 4, 256, 128, device).packed()
    x, (weights, ids) = activations((600, 256), device, torch.bfloat16), random_routing(600, 2, 4, device)
    whole = narrows.fused_moe(x, *packed, weights, ids)
    for count in (600, 130, 9, 1):
        assert_same(narrows.fused_moe(x[:count], *packed, weights[:count], ids[:count]), whole[:count])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("down", ["fp8_per_channel", "fp8_block", "mxfp4"])
@pytest.mark.parametrize("kind", ["w8a8_dynamic", "fp8_block", "mxfp4_fp8", "w4a16-zeros-128"])
def test_busy_experts_give_the_bits_of_idle_ones(gpu, kind, down, dtype):
    """Each SM takes several tiles. Rows of zeros and of NaN lie among the others."""
    layer = random_layer(kind, 40, 768, 640, gpu, down)
    x, (weights, ids) = activations((2800, 768), gpu, dtype), random_routing(2800, 2, 40, gpu)
    x[5] = 0
    whole = check(x, layer, weights, ids, swiglu_limit=3.0)
    packed = layer.packed()
    parts = zip(x.split(200), weights.split(200), ids.split(200), strict=True)
    assert_same(torch.cat([narrows.fused_moe(a, *packed, w, i, swiglu_limit=3.0) for a, w, i in parts]), whole)
    x[0, 9] = torch.nan
    got = narrows.fused_moe(x, *packed, weights, ids, swiglu_limit=3.0)
    assert got[0].isnan().all()
    assert_same(got[1:], whole[1:])


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_sorted_and_batched_rows_give_the_bits_of_gathered_ones(gpu, kind):
    """Wide experts under a heavy load get a sorted copy of their tokens. Most ids are of other ranks."""
    layer = random_layer(kind, 3, 1280, 2048, gpu)
    packed, x = layer.packed(), activations((3000, 1280), gpu, torch.bfloat16)
    weights, ids = random_routing(3000, 10, 24, gpu)
    parts = zip(x.split(30), weights.split(30), ids.split(30), strict=True)
    want = torch.cat([narrows.fused_moe(a, *packed, w, i) for a, w, i in parts])
    expect_experts(x[:30], layer, weights[:30], ids[:30]).check(want[:30])
    unaligned = torch.cat([ids.flatten()[:1], ids.flatten()])[1:].view_as(ids)
    for same_ids in (ids, unaligned, ids.long().where(ids < 3, ids.long() % 3 + 2**32)):
        with poisoned_allocations():
            assert_same(narrows.fused_moe(x, *packed, weights, same_ids), want)


@pytest.mark.parametrize(("hidden", "intermediate"), [(128, 128), (512, 256)])
@pytest.mark.parametrize("kind", ["w8a8_dynamic", "fp8_block", "w4a8_dynamic-int-128", "mxfp4_fp8", "w4a16-float-128"])
def test_a_skewed_load_gives_the_bits_of_its_parts(gpu, kind, hidden, intermediate):
    """Busy and nearly idle experts take turns in the tile list, and each CTA claims many tiles, some of one K block."""
    packed = random_layer(kind, 300, hidden, intermediate, gpu).packed()
    x = activations((15_000, hidden), gpu, torch.bfloat16)
    ids = torch.multinomial((1 / torch.arange(1, 301, device=gpu)).expand(len(x), -1), 4)
    weights = torch.rand(ids.shape, device=gpu)
    parts = zip(x.split(100), weights.split(100), ids.split(100), strict=True)
    want = torch.cat([narrows.fused_moe(a, *packed, w, i) for a, w, i in parts])
    with poisoned_allocations():
        assert_same(narrows.fused_moe(x, *packed, weights, ids), want)


@pytest.mark.parametrize("kind", ["w8a8_dynamic", "fp8_block"])
def test_a_long_prompt_gives_the_bits_of_its_parts(gpu, kind):
    """Its tokens are quantized by a kernel of their own, several for each CTA."""
    packed, x = random_layer(kind, 4, 2048, 128, gpu).packed(), activations((20_000, 2048), gpu, torch.float16)
    weights, ids = random_routing(20_000, 3, 16, gpu)
    parts = zip(x.split(1000), weights.split(1000), ids.split(1000), strict=True)
    want = torch.cat([narrows.fused_moe(a, *packed, w, i) for a, w, i in parts])
    with poisoned_allocations():
        assert_same(narrows.fused_moe(x, *packed, weights, ids, out=x), want)


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (3, 0), (3, 2)])
def test_no_work(device, tokens, top_k):
    packed = random_layer("w8a8_dynamic", 2, 64, 32, device).packed()
    x, (weights, ids) = activations((tokens, 64), device), random_routing(tokens, top_k, 2, device)
    with poisoned_allocations():
        assert_same(narrows.fused_moe(x, *packed, weights, ids - 2), torch.zeros_like(x))


@pytest.mark.parametrize("tokens", [9, 500])
@pytest.mark.parametrize("kind", ["w8a8_dynamic", "w4a8_dynamic-int-128", "fp8_block", "w4a16-zeros-128"])
def test_shards_cut_inside_a_block_add_up(device, kind, tokens):
    gate_up, down = random_layer(kind, 3, 128, 384, device).packed()
    x, routing = activations((tokens, 128), device, torch.bfloat16), random_routing(tokens, 2, 3, device)
    shards = [(gate_up.shard("column", rank, 2, splits=[384, 384]), down.shard("row", rank, 2)) for rank in range(2)]
    total = sum(narrows.fused_moe(x, *shard, *routing).double() for shard in shards)
    assert_close(total, narrows.fused_moe(x, gate_up, down, *routing).double(), 5e-2 if "fp8" in kind else 3e-2)


def test_rows_past_2_31_elements(device):
    packed = random_layer("w8a8_dynamic", 2, 64, 32, device).packed()
    x, routing = activations((3, 64), device, torch.bfloat16), random_routing(3, 2, 2, device)
    assert_same(narrows.fused_moe(far_apart(x), *packed, *routing), narrows.fused_moe(x, *packed, *routing))


def test_experts_and_results_past_2_31_bytes(gpu):
    small = random_layer("w8a8_dynamic", 2, 4096, 128, gpu)
    large = Layer(
        *(
            {**parts, **{name: parts[name].repeat_interleave(1050, 0) for name in ("values", "scale")}}
            for parts in small
        )
    )
    x, (weights, ids) = activations((50, 4096), gpu, torch.bfloat16), random_routing(50, 8, 2, gpu)
    want = check(x, small, weights, ids)
    got = narrows.fused_moe(x.repeat(1400, 1), *large.packed(), weights.repeat(1400, 1), ids.repeat(1400, 1) * 2099)
    assert_same(got, want.repeat(1400, 1))


def test_scratch_does_not_grow_with_experts_times_tokens(gpu):
    packed = random_layer("w8a8_dynamic", 512, 256, 128, gpu).packed()
    x, routing = activations((4096, 256), gpu, torch.bfloat16), random_routing(4096, 2, 512, gpu)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    narrows.fused_moe(x, *packed, *routing)
    assert torch.cuda.max_memory_allocated() - before < 4096 * 2 * 256 * 8


def _experts(kind, shape):
    return narrows.pack_weight(**random_parts(kind, shape, "cpu"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"x": torch.ones(3, 63)}, r"x must be \[T, 64\], got \[3, 63\]"),
        (lambda: {"x": torch.ones(1, 3, 64)}, r"x must be \[T, 64\]"),
        (lambda: {"x": torch.ones(3, 64, dtype=torch.int32)}, "x must be float32, bfloat16 or float16, got int32"),
        (lambda: {"x": 1.0}, "x must be a tensor, got float"),
        (lambda: {"w_down": torch.ones(2, 64, 32)}, "w_down must be a QuantizedWeight, got Tensor"),
        (lambda: {"w_down": _experts("w8a8_dynamic", (64, 32))}, "w_down must hold experts"),
        (lambda: {"w_down": _experts("w8a8_static", (2, 64, 32))}, "w_down must quantize its input dynamically"),
        (lambda: {"w_down": _experts("w8a8_dynamic", (4097, 1, 1))}, "at most 4096 experts, got 4097"),
        (lambda: {"w_gate_up": _experts("fp8_block", (3, 64, 64))}, r"w_gate_up must have shape \[2, 64, 64\]"),
        (lambda: {"topk_ids": torch.ones(3, 2)}, "topk_ids must be int32 or int64, got float32"),
        (lambda: {"topk_ids": torch.ones(2, 2, dtype=torch.int32)}, r"topk_ids must be \[3, k\], got \[2, 2\]"),
        (lambda: {"topk_weights": torch.ones(3, 1)}, r"topk_weights must have shape \[3, 2\]"),
        (lambda: {"swiglu_limit": 0}, "swiglu_limit must be positive, got 0"),
        (lambda: {"swiglu_limit": torch.nan}, "swiglu_limit must be positive, got nan"),
        (lambda: {"swiglu_limit": "10"}, "swiglu_limit must be a number"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    tensors = (
        torch.ones(3, 64),
        *random_layer("w8a8_dynamic", 2, 64, 32, "cpu").packed(),
        *random_routing(3, 2, 2, "cpu"),
    )
    arguments = dict(zip(("x", "w_gate_up", "w_down", "topk_weights", "topk_ids"), tensors, strict=True))
    with pytest.raises(ValueError, match=message):
        narrows.fused_moe(**{**arguments, **changes()})
