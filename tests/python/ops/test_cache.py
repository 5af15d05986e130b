"""rope, write_cache and read_cache."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import cache as model
from support import formats
from support.cache import ATTENTION_FORMATS, KEY_FORMATS, angles, key_pages, poisoned_pages, put_rows, random_slots
from support.graphs import check_side_stream_and_graph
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

import narrows

# Widths that the fast kernels take, and others.
WIDTHS = st.sampled_from([32, 64, 96, 128, 192, 512, 576, 1168]) | st.integers(2, 70)


def rotary_pairs(width):
    return st.sampled_from([pairs for pairs in (0, 1, 8, 16, 32, 48, width // 2) if 2 * pairs <= width])


def wide_range(tokens, width, device, dtype):
    """Rows from far below the scales' floors to far above FP4's ceiling, and with groups of zeros."""
    exponents = torch.linspace(*((-20, 10) if dtype == torch.float16 else (-110, 100)), tokens, device=device)
    exponents[::2] = torch.linspace(-16, 9, len(exponents[::2]), device=device)
    x = activations((tokens, width), device) * exponents.exp2()[:, None]
    x[1], x[2, : width // 4] = 0, 0
    return x.to(dtype)


def assert_reads(cache, slots, inside, values, *scale_cache, name=None):
    want = values.new_zeros(len(slots), values.shape[1])
    want[inside] = values
    with poisoned_allocations():
        assert_same(narrows.read_cache(cache, slots, *scale_cache, format=name), want)


@given(data=st.data(), width=WIDTHS, heads=st.sampled_from([(), (1,), (3,)]), tokens=st.integers(0, 70))
def test_rope_is_float32_arithmetic_rounded_once(device, data, width, heads, tokens):
    dtype = data.draw(st.sampled_from(FLOAT_TYPES))
    interleaved, inverse = data.draw(st.booleans()), data.draw(st.booleans())
    x = activations((tokens, *heads, width), device, dtype)
    cos, sin = angles(tokens, data.draw(rotary_pairs(width)), device)
    arguments = [laid_out(tensor, data.draw(st.sampled_from(LAYOUTS))) for tensor in (x, cos, sin)]
    with poisoned_allocations():
        got = narrows.rope(*arguments, interleaved=interleaved, inverse=inverse)
    assert_same(got, model.rope(x, cos, -sin if inverse else sin, interleaved).to(dtype))


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(("heads", "width", "pairs"), [(64, 512, 32), (32, 128, 32), (8, 128, 64), (1, 8208, 32)])
def test_rope_at_model_sizes(device, heads, width, pairs, interleaved):
    x = activations((19, heads + 1, width), device, torch.bfloat16)[:, :heads]
    cos, sin = torch.cat(angles(19, pairs, device), 1).chunk(2, 1)
    want = model.rope(x, cos, sin, interleaved, torch.float64)
    torch.testing.assert_close(narrows.rope(x, cos, sin, interleaved=interleaved).double(), want, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize(("interleaved", "partner"), [(True, 1), (False, 2)])
def test_both_rope_styles_keep_a_pair_in_its_channels(device, interleaved, partner):
    angle = torch.tensor([[1.0, 0.01]], device=device)
    got = narrows.rope(torch.eye(4, device=device)[:1], angle.cos(), angle.sin(), interleaved=interleaved)
    want = [0.5403, 0, 0, 0]
    want[partner] = 0.8415
    assert got[0].tolist() == pytest.approx(want, abs=1e-4)


@given(data=st.data(), width=WIDTHS, tokens=st.integers(0, 150), page_size=st.sampled_from([1, 3, 64]))
def test_a_float_cache_holds_the_cast(device, data, width, tokens, page_size):
    x = activations((tokens, width), device, data.draw(st.sampled_from(FLOAT_TYPES)))
    shape, dtype = (150 // page_size + 1, page_size, width), data.draw(st.sampled_from(FLOAT_TYPES))
    gap = data.draw(st.sampled_from([0, 4, 256]))
    (cache, memory), (want, want_memory) = (poisoned_pages(shape, dtype, device, gap) for _ in range(2))
    slots, inside = random_slots(
        tokens, shape[0] * page_size, device, data.draw(st.sampled_from([torch.int32, torch.long]))
    )
    layout = data.draw(st.sampled_from(LAYOUTS))
    narrows.write_cache(laid_out(x, layout), cache, laid_out(slots, layout))
    put_rows(want, slots[inside], x[inside].to(dtype))
    assert_same(memory, want_memory)
    assert_reads(cache, laid_out(slots, layout), inside, x[inside].to(dtype))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("page_size", "gap", "layout"), [(64, 0, "padded"), (3, 4, "padded"), (2, 576, "unaligned")])
@pytest.mark.parametrize("name", ATTENTION_FORMATS)
def test_attention_formats(device, name, page_size, gap, layout, dtype):
    dims, _, _, width = ATTENTION_FORMATS[name]
    x = wide_range(141, dims, device, dtype)
    shape = (192 // page_size, page_size, width)
    (cache, memory), (want, _) = (poisoned_pages(shape, torch.uint8, device, each) for each in (gap, 0))
    slots, inside = random_slots(len(x), 192, device)
    narrows.write_cache(laid_out(x, layout), cache, slots, format=name)
    values = model.write_tokens(want, x[inside], slots[inside], name)
    assert_same(cache, want)
    assert (memory[:, page_size * width :] == model.POISON).all()
    assert_reads(cache, slots, inside, values, name=name)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(
    ("page_size", "width", "layout"), [(64, 128, "padded"), (3, 288, "padded"), (1, 96, "unaligned")]
)
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", KEY_FORMATS)
def test_index_keys_are_those_of_quantize(device, name, scale_dtype, page_size, width, layout, dtype):
    is_mx = name in formats.MX_TYPES
    if is_mx:
        scale_dtype = torch.uint8 if scale_dtype == torch.float32 else torch.float8_e8m0fnu
    x = wide_range(141, width, device, dtype)
    x[4, 5], x[5, -1] = math.nan, math.inf
    got, want = (key_pages(name, 192 // page_size, page_size, width, scale_dtype, device) for _ in range(2))
    slots, inside = random_slots(len(x), 192, device)
    narrows.write_cache(laid_out(x, layout), got[0], slots, got[1], format=name)
    codes, scale = formats.quantize(x[inside], name, scale_dtype=scale_dtype, round_scale_up=is_mx)
    put_rows(want[0], slots[inside], codes)
    put_rows(want[1], slots[inside], scale)
    assert_same(got[0], want[0])
    assert_same(got[1], want[1])
    values = formats.real_values(codes, scale, name).float().bfloat16()
    assert_reads(got[0], slots, inside, values, got[1], name=name)


def test_fp4_keys_may_have_torchs_type(device):
    codes, scales, _ = key_pages("mxfp4", 1, 4, 128, torch.uint8, device)
    x, slots = torch.full((4, 128), 3.0, device=device), torch.arange(4, device=device)
    narrows.write_cache(x, codes.view(torch.float4_e2m1fn_x2), slots, scales, format="mxfp4")
    assert_same(narrows.read_cache(codes.view(torch.float4_e2m1fn_x2), slots, scales, format="mxfp4"), x.bfloat16())


def prepared(x, **options):
    """The rows that write_cache encodes."""
    cache = torch.empty_like(x, memory_format=torch.contiguous_format)[None]
    narrows.write_cache(x, cache, torch.arange(len(x), device=x.device), **options)
    return cache[0]


@given(data=st.data(), width=WIDTHS | st.just(7168), tokens=st.integers(1, 150), eps=st.sampled_from([0, 1e-6, 0.5]))
def test_the_norm_and_the_rotation_are_each_rounded(device, data, width, tokens, eps):
    dtype, interleaved = data.draw(st.sampled_from(FLOAT_TYPES)), data.draw(st.booleans())
    x = activations((tokens, width), device, dtype)
    weight = torch.randn(width, device=device).to(data.draw(st.sampled_from(FLOAT_TYPES)))
    norm = {"norm_weight": laid_out(weight, data.draw(st.sampled_from(LAYOUTS))), "eps": eps}
    normalized = prepared(x, **norm)
    want = model.rms_norm(x, weight, eps)
    torch.testing.assert_close(normalized.double(), want, rtol=torch.finfo(dtype).eps / 2 + 1e-6, atol=2**-25)
    cos, sin = angles(tokens, data.draw(rotary_pairs(width)), device)
    both = prepared(x, **norm, cos=cos, sin=sin, interleaved=interleaved)
    want = model.rope(normalized, cos, sin, interleaved).to(dtype)
    # Another kernel may sum the squares in another order.
    assert_same(both, want) if cos.shape[1] in (16, 32) else torch.testing.assert_close(both, want, rtol=2e-2, atol=0.1)


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("name", ATTENTION_FORMATS)
def test_one_pass_equals_separate_steps(device, name, interleaved):
    dims, _, _, width = ATTENTION_FORMATS[name]
    x, weight = activations((300, dims), device, torch.bfloat16), activations((dims,), device, torch.bfloat16)
    cos, sin = angles(300, 32, device)
    got, want = (poisoned_pages((5, 64, width), torch.uint8, device)[0] for _ in range(2))
    slots = torch.randperm(320, device=device)[:300]
    narrows.write_cache(x, got, slots, format=name, norm_weight=weight, cos=cos, sin=sin, interleaved=interleaved)
    rows = model.rope(prepared(x, norm_weight=weight), cos, sin, interleaved).bfloat16()
    model.write_tokens(want, rows, slots, name)
    assert_same(got, want)


def test_fp4_codes_of_every_bfloat16_under_every_scale(device):
    peaks = 6 * torch.arange(1, 127, dtype=torch.uint8, device=device).view(FP8).float()[:, None, None]
    sizes = torch.arange(0x3900, 0x3900 + 224 * 15, dtype=torch.int16, device=device).view(torch.bfloat16).view(224, 15)
    values = torch.minimum(sizes, peaks) * (torch.randint(2, (126, 224, 15), device=device) * 2 - 1)
    x = torch.cat([values, peaks.expand(-1, 224, 1)], 2).view(-1, 512).bfloat16()
    got, want = torch.zeros(2, 1, len(x), 288, dtype=torch.uint8, device=device)
    slots = torch.arange(len(x), device=device)
    narrows.write_cache(x, got, slots, format="v41_fp4")
    model.write_tokens(want, x, slots, "v41_fp4")
    assert_same(got, want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ATTENTION_FORMATS)
def test_a_value_that_is_not_finite_spoils_its_group_alone(device, name, dtype):
    dims, _, group, width = ATTENTION_FORMATS[name]
    x, slots = torch.full((2, dims), 3.0, dtype=dtype, device=device), torch.arange(2, device=device)
    x[0, group], x[1, group + 1] = math.nan, -math.inf
    cache = torch.zeros(1, 2, width, dtype=torch.uint8, device=device)
    narrows.write_cache(x, cache, slots, format=name)
    x[:, group : 2 * group] = math.nan
    assert_same(narrows.read_cache(cache, slots, format=name), x.bfloat16())


def test_offsets_past_32_bits(device):
    x, slots = activations((3, 512), device, torch.bfloat16), torch.tensor([5, 0, 2], device=device)
    want = torch.zeros(3, 2, 528, dtype=torch.uint8, device=device)
    cache = far_apart(want)
    narrows.write_cache(far_apart(x), cache, slots, format="v41_fp8")
    values = model.write_tokens(want, x, slots, "v41_fp8")
    assert_same(cache, want)
    assert_same(narrows.read_cache(cache, slots, format="v41_fp8"), values)


def test_slots_past_32_bits(device):
    """Every page is the same memory, so only the offset in the page tells."""
    page = torch.zeros(1, 3, 16, device=device)
    slots = torch.tensor([3 * 2**31 + 2], device=device)
    narrows.write_cache(page.new_ones(1, 16), page.expand(2**32, 3, 16), slots)
    assert page[0, :, 0].tolist() == [0, 0, 1]
    assert narrows.read_cache(page.expand(2**32, 3, 16), slots).eq(1).all()


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_slots_of_any_shape_in_an_empty_cache(device, shape):
    cache, slots = torch.ones(0, 4, 32, device=device), torch.zeros(shape, dtype=torch.int32, device=device)
    narrows.write_cache(torch.ones(slots.numel(), 32, device=device), cache, slots.flatten())
    assert_same(narrows.read_cache(cache, slots), cache.new_zeros(*shape, 32))


def step(x, cos, sin, slots):
    """All three operators, with both kinds of cache."""
    cache = x.new_zeros((2, 32, 288), dtype=torch.uint8)
    keys, scales = x.new_zeros((2, 32, 128), dtype=torch.int8), x.new_zeros((2, 32), dtype=torch.float16)
    x = narrows.rope(x, cos, sin, inverse=True)
    narrows.write_cache(x, cache, slots, format="v41_fp4", norm_weight=x[0], cos=cos, sin=sin)
    narrows.write_cache(x[:, :128], keys, slots, scales, format="int8")
    return (
        cache,
        narrows.read_cache(cache, slots, format="v41_fp4"),
        narrows.read_cache(keys, slots, scales, format="int8"),
    )


def step_inputs(tokens, device):
    return (
        activations((tokens, 512), device, torch.bfloat16),
        *angles(tokens, 32, device),
        random_slots(tokens, 64, device)[0],
    )


def test_under_torch_compile(device):
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for tokens in (3, 20, 41):
        inputs = step_inputs(tokens, device)
        for got, want in zip(compiled(*inputs), step(*inputs), strict=True):
            assert_same(got, want)


def test_torch_compile_refuses_keys_and_scales_in_one_buffer():
    def write(x, pages):
        keys, scales = pages[:, :128].view(torch.int8)[:, None], pages[:, 128:].view(torch.float32)
        narrows.write_cache(x, keys, torch.arange(2), scales, format="int8")

    with pytest.raises(RuntimeError, match="cache and scale_cache cannot be views of one buffer"):
        torch.compile(write, fullgraph=True, backend="aot_eager")(torch.ones(2, 128), torch.zeros(2, 132).byte())


def test_on_a_side_stream_and_in_a_graph(gpu):
    check_side_stream_and_graph(step, step_inputs(20, gpu), step_inputs(20, gpu))


_KEYS = {"format": "int8", "cache": torch.zeros(2, 4, 64, dtype=torch.int8), "scale_cache": torch.zeros(2, 4)}
_TOKENS = {"format": "v41_fp8", "x": torch.ones(3, 512), "cache": torch.zeros(2, 4, 528, dtype=torch.uint8)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(3, 32)}, r"x must be \[T, 64\].*\[3, 32\]"),
        ({"x": torch.ones(3, 64, dtype=torch.int32)}, "x must be .*int32"),
        ({"x": 1.0}, "x must be a tensor"),
        ({"cache": None}, "cache must be a tensor"),
        ({"cache": torch.zeros(8, 64)}, r"cache must be \[blocks, page size, width\]"),
        ({"cache": torch.zeros(2, 0, 64)}, "page size from 1"),
        ({"cache": torch.zeros(2, 4, 65)[..., :64]}, "cache must have contiguous pages"),
        ({"cache": torch.zeros(2, 4, 64, dtype=torch.uint8)}, "cache with no format must be .*uint8"),
        ({"slot_mapping": torch.arange(4)}, r"slot_mapping must have shape \[3\]"),
        ({"slot_mapping": torch.zeros(3)}, "slot_mapping must be int32 or int64"),
        ({"format": "int4"}, "format must be one of v32_fp8.*mxfp4.*'int4'"),
        ({"scale_cache": torch.zeros(2, 4)}, "scale_cache is for the formats of index keys"),
        ({"norm_weight": torch.ones(32)}, r"norm_weight must have shape \[64\]"),
        ({"eps": -1}, "eps must be finite and not negative"),
        ({"eps": "small"}, "eps must be a number"),
        ({"cos": torch.ones(3, 8)}, "cos and sin must be given together"),
        ({"cos": torch.ones(3, 33), "sin": torch.ones(3, 33)}, "cos must be .* at most 64"),
        ({"cos": torch.ones(3, 8), "sin": torch.ones(3, 4)}, r"sin must have shape \[3, 8\]"),
        ({"cos": torch.ones(3, 8).half(), "sin": torch.ones(3, 8)}, "cos must be float32"),
        ({**_KEYS, "scale_cache": None}, "scale_cache must be given"),
        ({**_KEYS, "scale_cache": torch.zeros(2, 4, 1)}, r"scale_cache must have shape \[2, 4\]"),
        ({**_KEYS, "scale_cache": torch.zeros(4, 2).T}, "scale_cache must have contiguous pages"),
        ({**_KEYS, "format": "fp8"}, "cache must be float8_e4m3fn"),
        ({**_TOKENS, "format": "v41_fp4"}, r"cache must be uint8 \[blocks, P, 288\]"),
        ({**_TOKENS, "x": torch.ones(3, 576)}, r"x must be \[T, 512\]"),
    ],
)
def test_write_cache_refuses_before_it_writes(changes, message):
    arguments = {"x": torch.ones(3, 64), "cache": torch.zeros(2, 4, 64), "slot_mapping": torch.arange(3)} | changes
    with pytest.raises(ValueError, match=message):
        narrows.write_cache(**arguments)
    assert arguments["cache"] is None or not arguments["cache"].any()


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (narrows.rope, [torch.ones(8), torch.ones(8, 2), torch.ones(8, 2)], r"x must be \[T, D\] or \[T, H, D\]"),
        (narrows.rope, [torch.ones(3, 8), torch.ones(2, 2), torch.ones(2, 2)], r"cos must be \[3, R / 2\]"),
        (narrows.rope, [torch.ones(3, 8), None, None], "cos must be a tensor"),
        (narrows.read_cache, [torch.ones(2, 4, 8), torch.zeros(3)], "slots must be int32 or int64"),
        (narrows.read_cache, [torch.ones(2, 4, 8), [0]], "slots must be a tensor"),
        (narrows.read_cache, [torch.ones(()), torch.arange(3)], r"cache must be \[blocks"),
    ],
)
def test_rope_and_read_cache_refuse(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)


def test_tensors_on_two_devices_are_refused(gpu):
    with pytest.raises(ValueError, match="slot_mapping must be on cuda"):
        narrows.write_cache(torch.ones(3, 64, device=gpu), torch.zeros(2, 4, 64, device=gpu), torch.arange(3))
