"""load_model on DeepSeek V3.2, against transformers' own dense attention."""

import copy
import functools
import pickle
import warnings
import weakref

import pytest
import torch
import transformers
from support.checkpoints import same_weights
from support.generation import generate
from support.tiny_models import relative_error

import narrows
from narrows._hf._compat import CACHE_ARGUMENT
from narrows._hf.generation import _generate as _decoding
from narrows._hf.generation import _graph_decoder
from narrows._hf.models.deepseek_v32 import _attention as _deepseek_v32
from narrows.nn._module import host_bytes, weight_bytes

# A test that means to take transformers' dense attention has to say so.
pytestmark = pytest.mark.filterwarnings("error:DeepSeek V3.2 attends densely")

TOPK = 32
CONFIG = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "q_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "index_n_heads": 8,
    "index_topk": TOPK,
    "initializer_range": 0.05,
    "pad_token_id": 0,
    "eos_token_id": None,
}


def save(path, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.DeepseekV32Config(**CONFIG | changes))
    # Far from a tie, so that rounding cannot send a token to other experts.
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(torch.tensor([0, 0, 3, 0, 0, 6, 0, 5]))
    model.to(torch.bfloat16).save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("v32"))


def tokens(device, rows=2, length=4 * TOPK):
    return torch.randint(1, 256, (rows, length), device=device)


def test_selection_and_logits_agree_with_transformers(folder, device, monkeypatch):
    selections = []

    def recorded(*arguments, **options):
        result = narrows.indexer_topk(*arguments, **options)
        selections.append(result.indices)
        return result

    monkeypatch.setattr(_deepseek_v32, "indexer_topk", recorded)
    ids = tokens(device)
    got = narrows.load_model(folder, device=device)(ids).logits
    assert len(selections) == 2

    shares = []

    def use_ours(indexer, _inputs, theirs):
        ours = selections[indexer.layer_idx]
        shares.append((ours[:, TOPK:, :, None] == theirs[:, TOPK:, None]).any(-1).float().mean())
        return torch.where(ours < 0, ours[..., :1], ours)

    dense = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    for layer in dense.model.layers:
        layer.self_attn.indexer.register_forward_hook(use_ours)
    with torch.no_grad():
        assert relative_error(got, dense(ids).logits) < 5e-2
    assert min(shares) >= 0.95


@pytest.mark.parametrize("static", [False, True])
def test_cached_steps_and_padding_anywhere_change_nothing(folder, device, static):
    model = narrows.load_model(folder, device=device)
    ids = tokens(device, length=70)
    mask = torch.ones_like(ids)
    mask[0, :9] = mask[1, 20:25] = mask[1, 45:52] = 0
    positions = mask.cumsum(1) - 1
    cache = transformers.StaticCache(model.config, 80) if static else transformers.DynamicCache(config=model.config)
    steps = [
        model(ids[:, a:b], attention_mask=mask[:, :b], position_ids=positions[:, a:b], **{CACHE_ARGUMENT: cache}).logits
        for a, b in [(0, 50), (50, 68), (68, 69), (69, 70)]
    ]
    for got, row, real in zip(torch.cat(steps, 1), ids, mask.bool(), strict=True):
        assert relative_error(got[real], model(row[real][None]).logits[0]) < 2e-2


def test_generate_with_beams_and_static_caches(folder, device):
    model = narrows.load_model(folder, scheme="w8a8_dynamic", device=device)
    assert isinstance(model.model.layers[1].mlp.experts, narrows.nn.Experts)
    ids = tokens(device)
    options = {"max_new_tokens": 3, "do_sample": False, "disable_compile": True, "return_dict_in_generate": True}
    want = model.generate(ids, output_logits=True, **options)
    assert want[CACHE_ARGUMENT].layers[0].keys.shape == (2, 1, ids.shape[1] + 2, 576)
    static = model.generate(ids, cache_implementation="static", prefill_chunk_size=100, output_logits=True, **options)
    assert relative_error(static.logits[0], want.logits[0]) < 5e-2
    beams = model.generate(ids, num_beams=2, output_scores=True, length_penalty=0.0, **options)
    with torch.no_grad(), model._pack_weights()():  # The same projections, and so the same choice among near ties.
        logits = model(beams.sequences).logits
    scores = logits[:, -4:-1].float().log_softmax(-1).gather(2, beams.sequences[:, -3:, None])
    torch.testing.assert_close(beams.sequences_scores, scores.sum((1, 2)), rtol=2e-2, atol=0)


@pytest.mark.parametrize("compile", [False, True])
def test_the_command_line_decodes_from_its_static_cache(tmp_path, device, compile, monkeypatch, recwarn):
    """The cache grows on the way. On a GPU the steps are CUDA graphs, and their blocks go through Inductor."""
    if compile and device == "cpu":
        pytest.skip("only a GPU's steps are compiled")
    monkeypatch.setattr(_decoding, "_FIRST_ROOM", 4 if compile else 1)
    # Inductor rounds otherwise, which swaps tokens near the cut. One of only TOPK would outweigh all other errors.
    folder = save(tmp_path, index_topk=112 if compile else TOPK)
    model = narrows.load_model(folder, scheme="w8a8_dynamic", device=device)
    ids = tokens(device, 1, 120 if compile else 126)
    got = generate(_decoding.Generator(model, None, compile=compile), ids, 4)
    assert got.is_static
    assert not any("without torch.compile" in str(warning.message) for warning in recwarn)
    with torch.no_grad(), model._pack_weights()():  # The same projections, and so the same choice among near ties.
        assert relative_error(got.logits, model(got.sequence).logits[0, -5:-1]) < 5e-2


@pytest.mark.parametrize("share", ["0", "0.5", "1"])
def test_experts_in_host_memory(folder, gpu, share, monkeypatch):
    monkeypatch.setenv("NARROWS_CPU_SHARE", share)
    whole = narrows.load_model(folder, scheme="w8a8_dynamic", device=gpu)
    experts = weight_bytes(whole.model.layers[1].mlp.experts)
    limit = weight_bytes(whole) - experts + experts // 10
    split = narrows.load_model(folder, scheme="w8a8_dynamic", device=gpu, max_gpu_memory=limit)
    assert host_bytes(split) == experts
    got = generate(_decoding.Generator(split, None, compile=False), tokens(gpu, 1, 20), 4)
    assert got.is_static
    with torch.no_grad(), whole._pack_weights()():
        assert relative_error(got.logits, whole(got.sequence).logits[0, -5:-1]) < 5e-2


def test_one_block_of_each_kind_is_compiled(tmp_path, device, graphs):
    model = narrows.load_model(save(tmp_path, num_hidden_layers=3), scheme="w8a8_dynamic", device=device)
    with torch.inference_mode():
        decoder = _graph_decoder.GraphDecoder(model, 1, 16)
        decoder.position.fill_(1)
        want = decoder.step()
        with decoder.compiled():
            assert torch.equal(decoder.step(), want)
    assert len(graphs) == 2
    assert all("mla_preprocess" in graph.code for graph in graphs)


@pytest.mark.parametrize("scheme", [None, "w8a8_dynamic"])
def test_generate_fuses_the_projections_and_agrees_with_plain_calls(tmp_path, device, scheme, monkeypatch):
    """All tokens are selected, so that no near tie can hide the difference between the two."""
    model, calls = narrows.load_model(save(tmp_path, attention_bias=True), scheme=scheme, device=device), []
    for name, parameter in model.named_parameters():
        if "self_attn" in name and parameter.ndim == 1:
            parameter.data.uniform_(0.5, 1.5)

    def counted(*arguments, **options):
        calls.append(None)
        return narrows.mla_preprocess(*arguments, **options)

    monkeypatch.setattr(_deepseek_v32, "mla_preprocess", counted)
    got = model.generate(tokens(device, 1, 20), max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    assert relative_error(torch.cat(got.logits), model(got.sequences).logits[0, -4:-1]) < 3e-2
    assert len(calls) == 6


@pytest.mark.parametrize("static", [False, True])
def test_a_cache_can_be_cropped_reordered_and_reset(folder, device, static):
    model, ids = narrows.load_model(folder, device=device), tokens(device, length=24)
    cache = transformers.StaticCache(model.config, 30) if static else transformers.DynamicCache()
    run = functools.partial(model, **{CACHE_ARGUMENT: cache})
    with torch.no_grad():
        run(tokens(device, length=9))
        cache.reset()
        run(torch.cat([ids[:, :20], tokens(device, length=5)], 1).flip(0))
        cache.crop(-5)
        cache.reorder_cache(torch.tensor([1, 0], device=device))
        assert relative_error(run(ids[:, 20:]).logits, model(ids).logits[:, 20:]) < 2e-2
    assert cache.get_seq_length() == 24


@pytest.mark.filterwarnings("ignore:.*past_key_values")
def test_the_cache_is_used_under_any_keyword(folder):
    model, ids = narrows.load_model(folder, device="cpu"), tokens("cpu", length=12)
    for keyword in ("past_key_values", "cache", "a_later_name"):
        cache = model(ids[:, :-1])[CACHE_ARGUMENT]
        got = model.lm_head(model.model(ids[:, -1:], **{keyword: cache}).last_hidden_state)
        assert relative_error(got, model(ids).logits[:, -1:]) < 2e-2


def test_sparse_and_dense_attention_never_share_a_cache(folder):
    model, ids = narrows.load_model(folder, device="cpu"), tokens("cpu", length=12)
    dense = copy.deepcopy(model)
    dense.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="use a new cache"):
        dense(ids[:, -1:], **{CACHE_ARGUMENT: model(ids[:, :-1])[CACHE_ARGUMENT]})
    with pytest.warns(UserWarning, match="dense attention has already filled the cache"):
        got = model(ids[:, -1:], **{CACHE_ARGUMENT: dense(ids[:, :-1])[CACHE_ARGUMENT]}).logits
    assert relative_error(got, dense(ids).logits[:, -1:]) < 2e-2


def overwrite_data(model, other):
    """A write through `.data` leaves no trace in the parameter's version, and nor does one in inference mode."""
    for mine, theirs in zip(model.parameters(), other.parameters(), strict=True):
        mine.data.copy_(theirs)


def overwrite_state(model, other):
    model.load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    ("scheme", "overwrite"), [(None, overwrite_data), (None, overwrite_state), ("w8a8_dynamic", overwrite_state)]
)
def test_overwritten_weights_count_at_once(folder, device, scheme, overwrite):
    other, ids = narrows.load_model(folder, device=device), tokens(device, 1, 12)
    for name, parameter in other.named_parameters():
        if "self_attn" in name:
            parameter.data.mul_(torch.rand_like(parameter) + 0.5)
    other = narrows.quantize_model(other, scheme) if scheme else other
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    torch.compiler.reset()
    with torch.inference_mode():
        model = narrows.load_model(folder, scheme=scheme, device=device)
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        before = compiled(ids).logits
        model.generate(ids, **options)
        overwrite(model, other)
        want = other(ids).logits
        assert relative_error(before, want) > 0.1
        assert torch.equal(model(ids).logits, want)
        assert torch.equal(compiled(ids).logits, want)
        assert torch.equal(*(torch.cat(each.generate(ids, **options).logits) for each in (model, other)))


class Wrapper(torch.nn.Module):
    """As a LoRA layer does, it shows its base layer's weight and computes something else."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, None

    def forward(self, x):
        return 3 * self.base(x)


@pytest.mark.parametrize("name", ["q_b_proj", "kv_a_layernorm", "kv_b_proj"])
@pytest.mark.parametrize("kind", ["hook", "forward", "wrapper"])
def test_hooks_patches_and_wrappers_count(folder, name, kind):
    warnings.filterwarnings("ignore", "DeepSeek V3.2 attends densely, since a kv_b_proj")
    model, ids = narrows.load_model(folder, device="cpu"), tokens("cpu", 1, 12)
    scaled, attention = copy.deepcopy(model), model.model.layers[0].self_attn
    getattr(scaled.model.layers[0].self_attn, name).weight.data.mul_(3)
    part, want = getattr(attention, name), scaled(ids).logits
    assert relative_error(model(ids).logits, want) > 0.1
    if kind == "hook":
        part.register_forward_hook(lambda _part, _inputs, output: 3 * output)
    elif kind == "forward":
        part.forward = lambda x, inner=part.forward: 3 * inner(x)
    else:
        setattr(attention, name, Wrapper(part))
    assert relative_error(model(ids).logits, want) < 3e-2
    (got,) = model.generate(ids, max_new_tokens=1, output_logits=True, return_dict_in_generate=True).logits
    assert relative_error(got, want[:, -1]) < 3e-2


def test_no_gradient_skips_the_attention(folder):
    model, ids = narrows.load_model(folder, device="cpu"), tokens("cpu", 1, 12)
    inputs = model.get_input_embeddings()(ids).detach().requires_grad_()
    hidden = model(inputs_embeds=inputs, output_hidden_states=True).hidden_states[1]
    with pytest.raises(RuntimeError, match="no gradient"):
        hidden.sum().backward()


def test_a_decode_step_traces(folder, device):
    model, ids = narrows.load_model(folder, scheme="w8a8_dynamic", device=device), tokens(device)
    cache = transformers.StaticCache(model.config, 200)
    with torch.no_grad():
        model(ids[:, :-1], **{CACHE_ARGUMENT: cache})
        want = model(ids[:, -1:], **{CACHE_ARGUMENT: copy.deepcopy(cache)}).logits
        torch.compiler.reset()
        got = torch.compile(model, fullgraph=True, backend="aot_eager")(ids[:, -1:], **{CACHE_ARGUMENT: cache}).logits
    assert torch.equal(got, want)


def test_quantizing_frees_the_float_projections(folder, device):
    model, ids = narrows.load_model(folder, device=device), tokens(device, length=8)
    model(ids)
    weight = weakref.ref(model.model.layers[0].self_attn.q_b_proj.weight)
    narrows.quantize_model(model, "w8a8_dynamic")
    assert weight() is None
    torch.compiler.reset()
    with torch.no_grad():
        assert torch.equal(torch.compile(model, backend="eager")(ids).logits, model(ids).logits)


def test_the_model_still_quantizes_saves_and_loads_a_state(folder, device, tmp_path):
    model, ids = narrows.load_model(folder, device=device), tokens(device, length=40)
    state, want = copy.deepcopy(model.state_dict()), model(ids).logits
    with torch.no_grad():
        model.model.layers[0].self_attn.q_b_proj.weight.zero_()
    assert relative_error(model(ids).logits, want) > 0.05
    model.load_state_dict(state)
    assert torch.equal(copy.deepcopy(model)(ids).logits, want)

    want = narrows.load_model(folder, scheme="fp8_per_channel", device=device)(ids).logits
    assert torch.equal(narrows.quantize_model(model, "fp8_per_channel")(ids).logits, want)
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, want)
    model.save_pretrained(tmp_path)
    assert torch.equal(narrows.load_model(tmp_path, device=device)(ids).logits, want)


def test_other_calls_get_dense_attention_and_a_warning(folder):
    model, ids = narrows.load_model(folder, device="cpu"), tokens("cpu", 1, 8)
    dense = copy.deepcopy(model)
    dense.set_attn_implementation("sdpa")
    packed = {"position_ids": torch.arange(8)[None] % 4, "use_cache": False}
    with pytest.warns(UserWarning, match="packed into one row"):
        assert torch.equal(model(ids, **packed).logits, dense(ids, **packed).logits)
    with pytest.warns(UserWarning, match="do not take torch.float32"):
        assert torch.equal(model.float()(ids).logits, dense.float()(ids).logits)


def test_a_mask_that_leaves_out_cached_tokens_is_refused(folder):
    model, ids = narrows.load_model(folder, device="cpu"), tokens("cpu", 1, 8)
    with pytest.raises(ValueError, match="must cover all 16 tokens"):
        model(ids, attention_mask=torch.ones_like(ids), **{CACHE_ARGUMENT: model(ids)[CACHE_ARGUMENT]})


@pytest.mark.parametrize(
    ("changes", "dtype", "cause"), [({"kv_lora_rank": 64}, None, "kv_lora_rank = 64"), ({}, "float32", "float32")]
)
def test_what_the_operators_cannot_serve_stays_dense(tmp_path, caplog, changes, dtype, cause):
    model = narrows.load_model(save(tmp_path, **changes), dtype=dtype, device="cpu")
    assert "stays dense" in caplog.text
    assert cause in caplog.text
    assert model(tokens("cpu")).logits.isfinite().all()


def test_the_router_chooses_alike_after_a_cast_of_the_model(folder):
    model, x = narrows.load_model(folder, device="cpu"), torch.randn(9, 256).bfloat16()
    router = model.model.layers[1].mlp.gate
    want = router(x)
    model.bfloat16()
    assert all(map(torch.equal, router(x), want))


def test_a_loaded_model_is_calibrated_as_transformers_own_is(folder):
    ids, stock = tokens("cpu", 8), transformers.AutoModelForCausalLM.from_pretrained(folder)
    loaded = narrows.load_model(folder, device="cpu")
    for model in (loaded, stock):
        narrows.quantize_model(model, "w4a8_dynamic", calibration=ids, calibration_device="cpu")
    assert same_weights(loaded, stock)
    assert loaded._runs_own_attention()
