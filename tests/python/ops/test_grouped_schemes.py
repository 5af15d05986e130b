"""What is particular to the weight-only, FP4 and 32 x 32 FP8 schemes: exact codes, extreme scales and fallbacks."""

import pytest
import torch
from support import formats
from support.graphs import check_side_stream_and_graph
from support.moe import expect_experts, random_layer, random_routing
from support.products import check_linear
from support.tensors import FP8, activations, assert_same, bits
from support.weights import FLOAT_INPUT_KINDS, assert_same_parts, random_parts, real_weight

import narrows
from narrows._ops.linear import accepts_quantized
from narrows._ops.weight import stack_experts

HALF_TYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def multiplied_weights(parts, dtype):
    """The weights as the GEMM sees them. An input of 448 has a scale of 1 in FP8."""
    weight = narrows.pack_weight(**parts)
    x = 448 * torch.eye(weight.shape[1], dtype=dtype, device=weight.device)
    # By a tensor, since on a GPU torch would multiply by a number's rounded reciprocal.
    return narrows.linear(x, weight, out_dtype="float32").T / x[0, :1].float()


def parts_of(scheme, values, group_scale, **others):
    scale = torch.ones(len(values), device=values.device)
    return {"scheme": scheme, "values": values, "scale": scale, "group_scale": group_scale, **others}


def every_fp4_code(rows, columns, device):
    """Each code comes to each place in a group."""
    return ((torch.arange(rows, device=device)[:, None] + torch.arange(columns, device=device)) % 16).to(torch.int8)


def powers_of_two(exponents):
    return formats.code_values("e8m0", exponents.device)[exponents + 127].float()


@HALF_TYPES
def test_nvfp4_is_exact_with_every_code_and_scale(device, dtype):
    scales = formats.code_values("fp8", device)[torch.arange(160, device=device) % 127].float().view(16, 10)
    parts = parts_of("nvfp4", every_fp4_code(16, 160, device), scales)
    assert torch.equal(multiplied_weights(parts, dtype), real_weight(parts, torch.float32))


@HALF_TYPES
@pytest.mark.parametrize(("scheme", "span"), [("mxfp4", 24), ("mxfp4_fp8", 11), ("mxfp4_fp8", 12)])
def test_mxfp4_is_exact_at_any_size_of_row(device, dtype, scheme, span):
    exponents = torch.arange(-70, 90, 10, device=device)[:, None] - torch.arange(span + 1, device=device)
    parts = parts_of(scheme, every_fp4_code(16, 32 * (span + 1), device), powers_of_two(exponents))
    assert accepts_quantized(narrows.pack_weight(**parts)) == (span == 11)
    assert torch.equal(multiplied_weights(parts, dtype), real_weight(parts, torch.float32))


@pytest.mark.parametrize("kind", ["w4a16-zeros-32", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("every", [2, 32, 200])
def test_an_outlier_costs_its_neighbours_nothing_on_the_cpu(kind, every):
    """The outliers meet weights of zero, so that their products cannot hide an error."""
    parts, x = random_parts(kind, (40, 256), "cpu"), torch.randn(5, 256)
    zeros = parts["zero_point"].repeat_interleave(32, 1) if "zero_point" in parts else torch.zeros(40, 256)
    parts["values"][:, ::every] = zeros[:, ::every]
    x[:, ::every] *= torch.tensor([1, 1e2, 1e3, 1e5, 1e8])[:, None]
    got = narrows.linear(x, weight := narrows.pack_weight(**parts))
    want = x.double() @ real_weight(parts).T
    assert ((got - want).norm(dim=1) < 2e-5 * want.norm(dim=1)).all()
    assert torch.equal(got, torch.cat([narrows.linear(row, weight) for row in x.split(1)]))


@pytest.mark.parametrize("kind", ["w4a16-zeros-32", "mxfp4"])
def test_float32_of_every_size_and_just_below_a_power_of_two_on_the_cpu(kind):
    sizes = torch.tensor([1e-30, 1.0, 2 - 2**-5, 2 - 2**-6, 2 - 2**-7, 2 - 2**-8, 2 - 2**-23, 2.0**110])
    parts, x = random_parts(kind, (16, 64), "cpu"), torch.cat([sizes, -sizes])[:, None].expand(-1, 64)
    got, want = narrows.linear(x, narrows.pack_weight(**parts)), x.double() @ real_weight(parts).T
    assert ((got - want).norm(dim=1) < 1e-6 * want.norm(dim=1)).all()


@HALF_TYPES
@pytest.mark.parametrize(("scheme", "limit"), [("w4a16", 8), ("w8a16", 128)])
def test_every_code_less_every_zero_point_is_exact(device, dtype, scheme, limit):
    codes = torch.arange(-limit, limit, device=device).to(torch.int8)
    values, zero_point = codes.repeat(len(codes), 128 // limit), torch.stack([codes.roll(i) for i in range(8)], 1)
    scales = powers_of_two(torch.randint(-30, -20, zero_point.shape, device=device))
    parts = parts_of(scheme, values, scales, zero_point=zero_point)
    assert torch.equal(multiplied_weights(parts, dtype), real_weight(parts, torch.float32))


@HALF_TYPES
@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("size", [128, 256])
def test_large_groups_are_widened_as_small_ones_are(gpu, dtype, has_zero_points, size):
    """They have loops of their own. The scales have either sign, or none, and span all that a row can hold."""
    parts = random_parts(f"w4a16-zeros-{size}", (272, 2048), gpu)
    exponents = torch.randint(-28, 1, parts["group_scale"].shape, device=gpu)
    parts["group_scale"] = torch.randn(exponents.shape, device=gpu).half().float() * 2.0**exponents
    parts["group_scale"][:, :2] = torch.tensor([0, 8 - 2**-8])
    if not has_zero_points:
        del parts["zero_point"]
    small = {
        name: parts[name].repeat_interleave(size // 32, 1) for name in parts.keys() & {"group_scale", "zero_point"}
    }
    large, small = narrows.pack_weight(**parts), narrows.pack_weight(**parts | small)
    columns = torch.eye(2048, dtype=dtype, device=gpu)[torch.randperm(2048)]
    for tokens in (1, 8, 16, 64, 96):
        for x in columns[: 16 * tokens].split(tokens):
            want = narrows.linear(x, small, out_dtype="float32")
            for batch_invariant in (False, True):
                assert torch.equal(narrows.linear(x, large, out_dtype="float32", batch_invariant=batch_invariant), want)


@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp4_fp8", "fp8_block32"])
def test_the_smallest_scale_on_a_group_of_zeros_costs_nothing(device, scheme):
    parts = random_parts(scheme, (20, 128), device)
    bits(parts["values"])[:, 32:64], parts["group_scale"][:, 1] = 0, 2.0**-127
    bits(parts["values"])[3], parts["group_scale"][3] = 0, 2.0**-127
    weight = narrows.pack_weight(**parts)
    assert accepts_quantized(weight) == (scheme != "mxfp4")
    assert_same_parts(weight.unpack(), parts)
    check_linear(activations((5, 128), device, torch.float16), parts)


@pytest.mark.parametrize("scheme", ["mxfp4_fp8", "fp8_block32"])
def test_the_whole_range_of_e8m0_comes_back(device, scheme):
    parts = random_parts(scheme, (3, 255 * 32), device)
    stored = torch.arange(255, dtype=torch.uint8, device=device).expand(3, -1).view(torch.float8_e8m0fnu)
    weight = narrows.pack_weight(**parts | {"group_scale": stored})
    assert_same_parts(weight.unpack(), parts | {"group_scale": stored.float()})


def test_folding_keeps_every_code_and_bounds_its_error(device):
    parts = random_parts("fp8_block32", (64, 1024), device)
    bits(parts["values"])[5, :256] = torch.arange(256, device=device)
    parts["scale"][:], parts["group_scale"][5, :8] = 1, 2.0**-6
    weight = narrows.pack_weight(**parts)
    assert accepts_quantized(weight)
    assert torch.equal(bits(weight.unpack()["values"]), bits(parts["values"]))
    bits(parts["values"])[5, [127, 255]] = 0  # The NaNs.
    want = real_weight(parts)
    errors = (multiplied_weights(parts, torch.bfloat16) - want).abs()
    assert (errors <= want.abs().amax(1, keepdim=True) * 2**-17).all()
    assert 0 < errors.count_nonzero() <= want.numel() / 512 + 64


@HALF_TYPES
def test_fp8_codes_that_would_round_fall_back_to_exact_products(device, dtype):
    values = (torch.arange(254 * 64, device=device) % 254).view(254, 64)
    values = (values + (values >= 127)).to(torch.uint8).view(FP8)
    parts = parts_of("fp8_block32", values, powers_of_two(torch.tensor([3, -15], device=device)).expand(254, 2))
    weight = narrows.pack_weight(**parts)
    assert not accepts_quantized(weight)
    assert torch.equal(multiplied_weights(parts, dtype), real_weight(parts, torch.float32))
    with pytest.raises(ValueError, match="x must be a float for this fp8_block32 weight"):
        narrows.linear(narrows.quantize(torch.ones(1, 64, device=device), "fp8"), weight, out_dtype=dtype)


@pytest.mark.parametrize("experts", [(), (2,)], ids=str)
def test_scales_may_come_in_square_blocks_and_as_one_element(device, experts):
    parts = random_parts("fp8_block32", (*experts, 70, 96), device)
    blocks = parts["group_scale"][..., ::32, :]
    weight = narrows.pack_weight(**parts | {"group_scale": blocks, "scale": torch.tensor(0.5, device=device)})
    want = {"group_scale": blocks.repeat_interleave(32, -2)[..., :70, :], "scale": parts["scale"] * 0 + 0.5}
    assert_same_parts(weight.unpack(), parts | want)


@pytest.mark.parametrize(
    "kinds",
    [
        ("mxfp4_fp8", "mxfp4_fp8-spread-32"),
        ("fp8_block32", "fp8_block32-spread-32"),
        ("w4a8_dynamic-int-64", "w4a8_dynamic-float-64"),
    ],
)
def test_experts_stack_when_only_one_needs_the_general_form(device, kinds):
    experts = [narrows.pack_weight(**random_parts(kind, (64, 128), device)) for kind in (*kinds, kinds[0])]
    assert_same(stack_experts(experts).dequantize(), torch.stack([expert.dequantize() for expert in experts]))


@pytest.mark.parametrize("sizes", [[128, 128, 64], [5, 0, 256, 39], [1]], ids=str)
def test_groups_of_any_columns(device, sizes):
    parts = random_parts("w4a16-zeros-256", (19, 256 * len(sizes)), device)
    index = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    parts |= {"values": parts["values"][:, : len(index)], "group_index": index[torch.randperm(len(index))].to(device)}
    weight = narrows.pack_weight(**parts)
    assert_same_parts(weight.unpack(), parts | {"group_index": parts["group_index"].int()})
    assert_same(weight.dequantize(), real_weight(parts, torch.float32))
    check_linear(activations((9, len(index)), device, torch.float16), parts)


def test_a_group_index_of_consecutive_groups_is_dropped(device):
    parts = random_parts("w4a16-zeros-64", (8, 192), device)
    assert_same_parts(narrows.pack_weight(**parts, group_index=torch.arange(192, device=device) // 64).unpack(), parts)


@pytest.mark.parametrize("kind", FLOAT_INPUT_KINDS)
def test_the_output_may_be_the_input(device, kind):
    size = 2048 if device == "cuda" else 256
    weight = narrows.pack_weight(**random_parts(kind, (size, size), device))
    x = activations((600 if device == "cuda" else 3, size), device, torch.bfloat16)
    want = narrows.linear(x, weight)
    assert_same(narrows.linear(x, weight, out=x), want)


@pytest.mark.parametrize("tokens", [3, 200])
def test_experts_as_in_gpt_oss(device, tokens):
    """The sizes are multiples of 32 and not of 128."""
    size = 2880 if device == "cuda" else 160
    layer, routing = random_layer("mxfp4", 3, size, size, device), random_routing(tokens, 2, 3, device)
    biases = {"gate_up_bias": torch.randn(3, 2 * size, device=device), "down_bias": torch.randn(3, size, device=device)}
    options = biases | {"activation": "swiglu_oai", "swiglu_limit": 2.0}
    x = activations((tokens, size), device, torch.bfloat16)
    got = narrows.fused_moe(x, *layer.packed(), *routing, **options)
    expect_experts(x, layer, *routing, **options).check(got)


@pytest.mark.parametrize("tokens", [16, 64, 128])
def test_stream_k_repeats_in_a_graph_and_on_two_streams(gpu, tokens):
    weight = narrows.pack_weight(**random_parts("nvfp4", (10240, 5120), gpu))
    inputs = activations((2, tokens, 5120), gpu, torch.bfloat16).unbind()
    assert narrows.which_kernel("linear", inputs[0], weight).endswith("stream_k")
    # Consecutive calls get the same scratch memory.
    check_side_stream_and_graph(lambda *xs: [narrows.linear(x, weight) for x in xs], inputs, inputs[::-1])
    wanted, streams, results = [narrows.linear(x, weight) for x in inputs], [torch.cuda.Stream() for _ in inputs], []
    torch.cuda.synchronize()
    for call in range(200):
        with torch.cuda.stream(streams[call % 2]):
            results.append(narrows.linear(inputs[call // 2 % 2], weight))
    torch.cuda.synchronize()
    assert all(torch.equal(got, wanted[call // 2 % 2]) for call, got in enumerate(results))


@pytest.mark.parametrize(
    ("kind", "width"),
    [("w4a16-zeros-128", 4.19), ("w8a16", 8), ("nvfp4", 4.5), ("mxfp4_fp8", 4.25), ("fp8_block32", 8.32)],
)
def test_weights_stay_at_their_stored_width(device, kind, width):
    weight = narrows.pack_weight(**random_parts(kind, (256, 4096), device))
    assert width - 0.01 <= weight.nbytes * 8 / (256 * 4096) <= width + 0.05


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("nvfp4", {"group_scale": None}, "nvfp4 needs a group_scale"),
        ("nvfp4", {"group_scale": torch.ones(4, 2)}, "into groups of 16"),
        ("nvfp4", {"group_scale": -torch.ones(4, 4)}, "E4M3 values from 0 to 448"),
        ("nvfp4", {"group_scale": torch.full((4, 4), 17.0)}, "E4M3 values from 0 to 448"),
        ("nvfp4", {"values": torch.full((4, 64), 16, dtype=torch.int8)}, "values must lie in 0 to 15"),
        ("mxfp4", {"group_scale": torch.full((4, 2), 3.0)}, "powers of two"),
        ("mxfp4", {"group_scale": torch.full((4, 2), torch.nan)}, "powers of two"),
        ("mxfp4", {"group_scale": torch.ones(4, 2, dtype=torch.uint8)}, "group_scale must be float32"),
        ("mxfp4", {"group_scale": torch.full((4, 2), 2.0**127), "scale": torch.tensor(4.0)}, "finite in float32"),
        ("mxfp4", {"zero_point": torch.zeros(4, 2)}, "zero_point is for w4a16, w8a16 only"),
        ("w4a16", {"zero_point": torch.zeros(4, 1)}, "zero_point needs a group_scale"),
        ("w4a16-zeros-32", {"zero_point": torch.full((4, 2), 8)}, "integers from -8 to 7"),
        ("w8a16-zeros-32", {"zero_point": torch.full((4, 2), 0.5)}, "integers from -128 to 127"),
        ("w4a16-zeros-32", {"zero_point": torch.zeros(4, 1)}, r"zero_point must have shape \[4, 2\]"),
        ("w4a16-zeros-32", {"group_index": torch.full((64,), 2)}, "group_index must lie in 0 to 1"),
        ("w4a16-zeros-32", {"group_index": torch.zeros(63, dtype=torch.int32)}, "group_index must have shape"),
    ],
)
def test_bad_parts_are_named(kind, changes, message):
    with pytest.raises(ValueError, match=message):
        narrows.pack_weight(**random_parts(kind, (4, 64), "cpu") | changes)


def test_what_activation_order_rules_out():
    parts = random_parts("w4a16-order-64", (4, 512), "cpu")
    weight = narrows.pack_weight(**parts)
    with pytest.raises(ValueError, match="at most 256 columns, got 512"):
        narrows.pack_weight(**parts | {"group_index": parts["group_index"] * 0})
    with pytest.raises(ValueError, match="experts cannot have a group_index"):
        stack_experts([weight, weight])
    with pytest.raises(ValueError, match="must share their group_index"):
        weight.cat([weight, narrows.pack_weight(**parts | {"group_index": parts["group_index"].roll(1)})])
    with pytest.raises(ValueError, match="whose activations stay floats"):
        narrows.rms_norm_quantize(torch.ones(1, 512), torch.ones(512), "w4a16")
