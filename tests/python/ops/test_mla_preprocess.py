"""MlaWeights and mla_preprocess."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cache import POISON, poisoned_pages, random_slots
from support.graphs import check_side_stream_and_graph
from support.mla_preprocess import DEEPSEEK_V3, GLM_5, Sizes, int8, pack, preprocess, random_layer, untiled
from support.tensors import LAYOUTS, activations, assert_same, bits, far_apart, laid_out, poisoned_allocations
from support.weights import MAIN_KINDS

import narrows

KINDS = ["float", *MAIN_KINDS]
CACHES = ["combined", "split", "int8", "split_nz", "int8_nz"]
FP8_SIZES = Sizes(latent=512, rotary=64)


def assert_close(got, want, limit, noise=0):
    """An output that rounds the other way can move a scale, and so all its token's codes, by the quantization `noise`.

    So that bounds every token's relative error, and `limit` the median one, which a wrong rule would move.
    """
    assert got.shape == want.shape
    errors = (got.double() - want.double()).flatten(1).norm(dim=1) / want.double().flatten(1).norm(dim=1)
    assert (errors <= max(noise, 5 * limit)).all()
    assert len(errors) == 0 or errors.median() <= limit


class Call:
    def __init__(
        self, sizes, tokens, device, down="w8a8_dynamic", up=None, cache="combined", dtype=torch.bfloat16, **options
    ):
        self.sizes, self.cache, self.kinds = sizes, cache, (down, up or down)
        block_size, self.gap = options.pop("block_size", 16), options.pop("gap", 0)
        self.layer = random_layer(sizes, *self.kinds, dtype, device, **options)
        self.weights = pack(self.layer)
        self.hidden = activations((tokens, sizes.hidden), device, dtype) / 2
        # The halves of a table need not be equal.
        self.cos, self.sin = torch.rand(2, tokens, sizes.rotary, device=device) * 2 - 1
        self.blocks = (tokens // block_size + 2, block_size)
        self.slots, self.inside = random_slots(tokens, math.prod(self.blocks), device)

    def new_caches(self):
        """Each with the bytes that it is a view of."""
        dtype, (latent, rotary) = self.hidden.dtype, self.sizes[2:4]
        parts = {"combined": [(latent + rotary, dtype)], "fp8": [(656, torch.uint8)]}.get(
            self.cache, [(latent, torch.int8 if "int8" in self.cache else dtype), (rotary, dtype)]
        )
        return [poisoned_pages((*self.blocks, width), kind, self.hidden.device, self.gap) for width, kind in parts]

    def run(self, caches=None, *, return_q_down=True, layout="contiguous"):
        caches = caches or [cache for cache, _ in self.new_caches()]
        hidden, cos, sin, slots = (laid_out(part, layout) for part in (self.hidden, self.cos, self.sin, self.slots))
        options = {"cache_layout": "nz" if "nz" in self.cache else "row", "return_q_down": return_q_down}
        return narrows.mla_preprocess(hidden, self.weights, cos, sin, slots, *caches, **options), caches

    def stored_rows(self, caches):
        """The tokens' rows, after a check that the others are as they were."""
        rows = torch.cat(
            [bits(untiled(cache) if "nz" in self.cache else cache).view(torch.uint8) for cache in caches], 2
        )
        others = torch.ones(math.prod(self.blocks), dtype=torch.bool, device=rows.device)
        others[self.slots[self.inside]] = False
        assert (rows.flatten(0, 1)[others] == POISON).all()
        if self.cache == "fp8":
            return narrows.read_cache(caches[0], self.slots[self.inside], format="v32_fp8")
        parts = [(untiled(cache) if "nz" in self.cache else cache).flatten(0, 1) for cache in caches]
        return torch.cat([part[self.slots[self.inside]].double() for part in parts], 1)

    def check(self, layout="contiguous"):
        caches, memories = zip(*self.new_caches(), strict=True)
        with poisoned_allocations():
            (q, q_rope, q_down), _ = self.run(caches, layout=layout)
        want = preprocess(self.hidden, self.layer, self.cos, self.sin)
        # FP8 tensor cores round many outputs the other way.
        limit = 3e-3 if self.hidden.is_cuda and "fp8" in self.kinds[0] else 1e-3
        q_limits = (4 * limit, 0.07 if "fp8" in self.kinds[1] else 0.03)
        latent, q_latent = want.latent.to(self.hidden.dtype), want.q_latent
        if "int8" in self.cache:
            latent = int8(want.latent / self.layer["kv_cache_scale"])
            q_latent = int8(q_latent.double() / self.layer["q_scale"].double()[:, None])
        assert (q.dtype, q_rope is None) == (
            torch.int8 if "int8" in self.cache else self.hidden.dtype,
            len(caches) == 1,
        )
        assert_close(q_down, want.q_down, limit)
        assert_close(q[..., : self.sizes.latent], q_latent, *q_limits)
        assert_close(q[..., self.sizes.latent :] if q_rope is None else q_rope, want.q_rotary, *q_limits)
        rows = self.stored_rows(caches)
        assert_close(rows[:, : self.sizes.latent], latent[self.inside], 0.04 if self.cache == "fp8" else 3 * limit)
        assert_close(rows[:, self.sizes.latent :], want.k_rotary[self.inside], limit)
        assert all((memory[:, memory.shape[1] - self.gap :] == POISON).all() for memory in memories)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_projection(device, kind, dtype):
    Call(Sizes(hidden=384, rank=256), 37, device, kind, dtype=dtype, biases=True).check()


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("cache", [*CACHES, "fp8"])
def test_each_cache(device, cache, backend):
    with narrows.gemm_backend(backend):
        Call(FP8_SIZES, 21, device, "w8a8_static", "float", cache, gap=48).check()


@settings(max_examples=25)
@given(data=st.data(), tokens=st.integers(0, 200), kinds=st.tuples(*[st.sampled_from(KINDS)] * 2))
def test_random_calls(device, data, tokens, kinds):
    def choose(*values):
        return data.draw(st.sampled_from(values))

    step = 128 if any(kind.endswith("-128") for kind in kinds) else 64
    sizes = Sizes(
        *(step * choose(1, 3, 5), step * choose(1, 2, 3), choose(64, 192, 512), choose(32, 64, 96)),
        *(choose(1, 2, 5), choose(32, 96, 128, 384, 416), choose(0, 7)),
    )
    dtype = choose(torch.bfloat16, torch.float16)
    options = {"biases": choose(False, True), "interleaved": choose(False, True), "block_size": choose(1, 5, 64)}
    call = Call(sizes, tokens, device, *kinds, choose(*CACHES), dtype, gap=choose(0, 16), **options)
    width = choose(sizes.rotary, sizes.rotary // 2, 0)
    call.cos, call.sin = (
        table[:, :width].to(choose(dtype, torch.float32)) if width else None for table in (call.cos, call.sin)
    )
    call.slots = call.slots.clamp(-5, 10**6).to(choose(torch.int32, torch.int64))
    call.check(choose(*LAYOUTS))


@pytest.mark.parametrize(
    ("sizes", "kind", "cache"), [(DEEPSEEK_V3, "w8a8_dynamic", "fp8"), (GLM_5, "float", "combined")], ids=["v3", "glm5"]
)
def test_model_sizes(device, sizes, kind, cache):
    Call(sizes, 5, device, kind, cache=cache).check()


@pytest.mark.parametrize("kind", ["w8a8_dynamic", "fp8_block", "float"])
@pytest.mark.parametrize(("heads", "tokens"), [(128, 1), (128, 300), (16, 1100)])
def test_model_sizes_on_a_gpu(gpu, heads, tokens, kind):
    Call(DEEPSEEK_V3._replace(heads=heads), tokens, gpu, kind).check()


def test_rows_too_wide_for_the_fast_kernels(device):
    Call(Sizes(hidden=8256), 2, device).check()
    Call(Sizes(rank=8256), 2, device).check()


def test_the_fp8_cache_is_that_of_write_cache(device):
    call = Call(FP8_SIZES, 30, device)
    plain, (rows,) = call.run()
    call.cache = "fp8"
    result, (got,) = call.run()
    want = call.new_caches()[0][0]
    narrows.write_cache(narrows.read_cache(rows, call.slots), want, call.slots, format="v32_fp8")
    assert_same(got, want)
    assert_same(result.q, plain.q)


@pytest.mark.parametrize("kind", ["w8a8_static", "w8a8_dynamic", "float"])
def test_asking_for_q_down_changes_no_other_bit(device, kind):
    call = Call(Sizes(), 9, device, kind, cache="split")
    (with_it, caches), (without, same_caches) = call.run(), call.run(return_q_down=False)
    assert without.q_down is None
    for pair in zip([*with_it[:2], *caches], [*without[:2], *same_caches], strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("kind", ["w8a8_static", "w8a8_dynamic", "fp8_block", "float"])
def test_tokens_are_independent(device, kind):
    call = Call(Sizes(), 70, device, kind)
    before, (old_cache,) = call.run()
    call.hidden[1, 7], call.hidden[65, 0] = math.nan, math.inf
    after, (new_cache,) = call.run()
    others = [token for token in range(70) if token not in (1, 65)]
    assert_same(after.q[others], before.q[others])
    assert_same(*(narrows.read_cache(cache, call.slots[others]) for cache in (new_cache, old_cache)))


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("cache", ["split", "int8"])
@pytest.mark.parametrize("kinds", [("w8a8_static",) * 2, ("float", "w8a8_static"), ("w8a8_dynamic",) * 2])
def test_a_token_that_is_not_finite_gives_nan(device, kinds, cache, backend):
    call = Call(Sizes(), 4, device, *kinds, cache)
    call.slots = torch.arange(4, device=device)
    call.hidden[1, 7], call.hidden[2, 0] = math.nan, -math.inf
    with narrows.gemm_backend(backend):
        result, caches = call.run()
    for part in (*result, *(pages[0, :4] for pages in caches)):
        if part.is_floating_point():
            assert not part[1:3].isfinite().any()
            assert part[[0, 3]].isfinite().all()


def test_a_row_of_zeros_gives_the_biases(device):
    call = Call(Sizes(), 3, device, biases=True)
    call.hidden[1] = 0
    call.check()


@pytest.mark.parametrize(("step", "value", "code"), [(1, 2.5005, 2), (1, 2.502, 3), (1e-30, -1, -128), (1e30, 1, 0)])
def test_int8_codes_pass_through_float16(device, step, value, code):
    """With no weights, a bias of ones makes the normalized latent its norm's weight."""
    call = Call(Sizes(), 1, device, "float", cache="int8")
    call.layer |= {"eps": 0, "kv_cache_scale": torch.tensor(float(step), device=device)}
    call.layer["qkv_down_bias"] = torch.ones(len(call.layer["qkv_down"].zero_()), device=device)
    call.layer["kv_norm"].fill_(value)
    call.weights = pack(call.layer)
    assert call.stored_rows(call.run()[1])[0, :64].tolist() == [code] * 64


@pytest.mark.parametrize("scheme", [None, "w8a8_dynamic", "fp8_block"])
def test_a_pair_is_the_fused_weight(device, scheme):
    call = Call(Sizes(), 4, device, "float")
    whole = call.layer.pop("qkv_down")
    results = []
    for parts in ([whole], whole.split([128, 96])):
        down = tuple(narrows.quantize_weight(part, scheme) if scheme else part for part in parts)
        call.weights = narrows.MlaWeights(down if len(down) == 2 else down[0], **call.layer)
        results.append(call.run()[0].q)
    assert_same(*results)


def test_weights_are_copied_from_any_strides(device):
    call = Call(Sizes(), 4, device, "float", biases=True)
    want = call.run()[0].q
    layer = {name: laid_out(part, "spaced") if torch.is_tensor(part) else part for name, part in call.layer.items()}
    call.weights = copy.deepcopy(pack(layer))
    for part in filter(torch.is_tensor, layer.values()):
        part.zero_()
    assert_same(call.run()[0].q, want)
    call.weights = pickle.loads(pickle.dumps(call.weights))
    assert_same(call.run()[0].q, want)


def test_offsets_past_32_bits(device):
    call = Call(Sizes(), 40, device, cache="int8_nz")
    wanted = call.run()[1]
    caches = [far_apart(cache) for cache, _ in call.new_caches()]
    for pair in zip(call.run(caches)[1], wanted, strict=True):
        assert_same(*pair)


def step_with(call):
    def step(hidden, cos, sin, slots):
        caches = [hidden.new_zeros((4, 16, width)) for width in (call.sizes.latent, call.sizes.rotary)]
        return *narrows.mla_preprocess(hidden, call.weights, cos, sin, slots, *caches, return_q_down=True), *caches

    return step


def step_inputs(tokens, device):
    call = Call(Sizes(), tokens, device)
    return call.hidden, call.cos, call.sin, call.slots


def test_under_torch_compile(device):
    step = step_with(Call(Sizes(), 1, device, "w8a8_dynamic", "float"))
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for tokens in (3, 20, 41):
        inputs = step_inputs(tokens, device)
        for pair in zip(compiled(*inputs), step(*inputs), strict=True):
            assert_same(*pair)


@pytest.mark.parametrize("dynamic", [None, True])
def test_weights_as_arguments_under_torch_compile(dynamic):
    def queries(hidden, weights, slots, cache):
        return narrows.mla_preprocess(hidden, weights, None, None, slots, cache).q

    torch.compiler.reset()
    compiled = torch.compile(queries, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for call in (Call(Sizes(), 3, "cpu"), Call(Sizes(heads=2, latent=128), 5, "cpu", "fp8_block", biases=True)):
        (got, _), (want, _) = call.new_caches() + call.new_caches()
        assert_same(
            *(f(call.hidden, call.weights, call.slots, cache) for f, cache in [(compiled, got), (queries, want)])
        )
        assert_same(got, want)


@pytest.mark.parametrize("kind", ["w8a8_dynamic", "float"])
def test_on_a_side_stream_and_in_a_graph(gpu, kind):
    check_side_stream_and_graph(step_with(Call(Sizes(), 1, gpu, kind)), step_inputs(20, gpu), step_inputs(20, gpu))


def matrix(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


def static(rows, input_scale):
    codes = matrix(rows, 256, dtype=torch.int8)
    return narrows.pack_weight(codes, torch.ones(rows), "w8a8_static", input_scale=torch.tensor(input_scale))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_up": matrix(144, 64, dtype=torch.float32)}, "kv_up must be bfloat16 or float16"),
        ({"kv_up": matrix(90, 64)}, r"kv_up must be \[3 \* \(32 \+ V\), 64\], got \[90, 64\]"),
        ({"kv_up": None}, "kv_up must be a tensor"),
        ({"qkv_down": matrix(224, 100)}, "D, the columns of qkv_down, must be a positive multiple of 64, got 100"),
        ({"qkv_down": matrix(192, 256)}, "R, .* got 0"),
        ({"qkv_down": matrix(224, 256, dtype=torch.float16)}, "qkv_down must be bfloat16, got float16"),
        ({"qkv_down": matrix(224)}, "qkv_down must be a matrix"),
        ({"qkv_down": (matrix(128, 256), matrix(96, 128))}, "pair in qkv_down must be .* of one width"),
        ({"qkv_down": (matrix(128, 256), static(96, 1.0))}, "pair in qkv_down must be two QuantizedWeight"),
        ({"qkv_down": (static(128, 2.0), static(96, 1.0))}, "pair in qkv_down cannot be fused"),
        ({"q_up": matrix(192, 64)}, r"q_up must be \[3 \* \(P \+ R\), 128\]"),
        ({"q_up": matrix(120, 128)}, "P, .* multiple of 32, got 8"),
        ({"q_norm": matrix(2, 64)}, r"q_norm must have shape \[128\]"),
        ({"kv_norm": matrix(64, dtype=torch.float16)}, "kv_norm must be bfloat16 or float32"),
        ({"num_heads": 0}, "num_heads must be .* got 0"),
        ({"q_up_bias": matrix(191)}, r"q_up_bias must have shape \[192\]"),
        ({"kv_cache_scale": 0.5}, "kv_cache_scale must be a tensor"),
        ({"kv_cache_scale": torch.zeros(1)}, "kv_cache_scale must be finite and positive, got 0"),
        ({"q_scale": torch.tensor([1, math.inf, 1])}, "q_scale must be finite and positive, got inf"),
        ({"eps": math.nan}, "eps must be finite"),
    ],
)
def test_bad_weights_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        narrows.MlaWeights(**random_layer(Sizes(), "float", "float", torch.bfloat16, "cpu") | changes)


_INT8 = {"kv_cache": matrix(2, 4, 64, dtype=torch.int8), "rope_cache": matrix(2, 4, 32)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": None}, "weights must be an MlaWeights"),
        ({"hidden": matrix(3, 128)}, r"hidden must be \[N, 256\], got \[3, 128\]"),
        ({"hidden": torch.ones(3, 256)}, "hidden must be bfloat16, got float32"),
        ({"hidden": [1]}, "hidden must be a tensor"),
        ({"kv_cache": None}, "kv_cache must be a tensor"),
        ({"slot_mapping": None}, "slot_mapping must be a tensor"),
        ({"sin": None}, "cos and sin must be given together"),
        ({"cos": matrix(3, 8)}, r"cos must be \[3, 32\] or \[3, 16\]"),
        ({"sin": matrix(3, 16)}, r"sin must have shape \[3, 32\]"),
        ({"slot_mapping": torch.arange(2)}, r"slot_mapping must have shape \[3\]"),
        ({"kv_cache": matrix(2, 4, 64)}, r"kv_cache must have shape \[2, 4, 96\]"),
        ({"kv_cache": matrix(2, 4, 97)[..., 1:]}, "kv_cache must have contiguous pages"),
        ({"kv_cache": matrix(2, 4, 656, dtype=torch.uint8)}, "uint8 kv_cache needs weights with L = 512"),
        ({"kv_cache": matrix(2, 4, 64), "rope_cache": matrix(2, 5, 32)}, r"rope_cache must have shape \[2, 4, 32\]"),
        (_INT8, "needs weights with both kv_cache_scale and q_scale, got none for q_scale"),
        ({**_INT8, "rope_cache": None}, "int8 kv_cache needs a rope_cache"),
        ({"cache_layout": "nz"}, "'nz' needs a rope_cache"),
        ({"cache_layout": "NZ"}, "cache_layout must be 'row' or 'nz', got 'NZ'"),
    ],
)
def test_bad_calls_are_refused_before_they_write(changes, message):
    weights = pack(random_layer(Sizes(), "float", "float", torch.bfloat16, "cpu") | {"q_scale": None})
    arguments = {"hidden": matrix(3, 256), "weights": weights, "cos": matrix(3, 32), "sin": matrix(3, 32)}
    arguments |= {"slot_mapping": torch.arange(3), "kv_cache": matrix(2, 4, 96)} | changes
    with pytest.raises(ValueError, match=message):
        narrows.mla_preprocess(**arguments)
    assert arguments["kv_cache"] is None or (arguments["kv_cache"] == 1).all()


def test_tensors_on_two_devices_are_refused(gpu):
    call = Call(Sizes(), 3, gpu)
    with pytest.raises(ValueError, match="kv_cache must be on cuda"):
        call.run([matrix(2, 4, 96)])
