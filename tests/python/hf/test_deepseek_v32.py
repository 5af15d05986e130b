"""load_model on DeepSeek V3.2, against transformers' own dense attention."""

import copy
import weakref

import pytest
import torch
import transformers
from support.tiny_models import relative_error

import narrows
from narrows._hf.generation import _generate as _decoding
from narrows._hf.models.deepseek_v32 import _attention as _deepseek_v32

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
        model(ids[:, a:b], attention_mask=mask[:, :b], position_ids=positions[:, a:b], past_key_values=cache).logits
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
    assert want.past_key_values.layers[0].keys.shape == (2, 1, ids.shape[1] + 2, 576)
    static = model.generate(ids, cache_implementation="static", prefill_chunk_size=100, output_logits=True, **options)
    assert relative_error(static.logits[0], want.logits[0]) < 5e-2
    beams = model.generate(ids, num_beams=2, output_scores=True, length_penalty=0.0, **options)
    scores = model(beams.sequences).logits[:, -4:-1].float().log_softmax(-1).gather(2, beams.sequences[:, -3:, None])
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
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with torch.inference_mode():
        with _decoding.static_decoding(model, ids.shape[1], 4, compile=compile) as static:
            got = model.generate(ids, **options, **static)
        assert static
        assert not any("without torch.compile" in str(warning.message) for warning in recwarn)
        assert relative_error(torch.cat(got.logits), model(got.sequences).logits[0, -5:-1]) < 5e-2


def test_a_decode_step_traces(folder, device):
    model, ids = narrows.load_model(folder, scheme="w8a8_dynamic", device=device), tokens(device)
    cache = transformers.StaticCache(model.config, 200)
    with torch.no_grad():
        model(ids[:, :-1], past_key_values=cache)
        want = model(ids[:, -1:], past_key_values=copy.deepcopy(cache)).logits
        torch.compiler.reset()
        got = torch.compile(model, fullgraph=True, backend="aot_eager")(ids[:, -1:], past_key_values=cache).logits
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
    model.save_pretrained(tmp_path)
    assert torch.equal(narrows.load_model(tmp_path, device=device)(ids).logits, want)


def test_other_masks_need_dense_attention(folder):
    model, ids = narrows.load_model(folder, device="cpu"), tokens("cpu", 1, 8)
    want, mask = model(ids).logits, torch.ones(1, 1, 8, 8, dtype=torch.bool).tril()
    for options in ({"attention_mask": mask}, {"position_ids": torch.arange(8)[None] % 4, "use_cache": False}):
        with pytest.raises(ValueError, match="set_attn_implementation"):
            model(ids, **options)
    model.set_attn_implementation("sdpa")
    assert relative_error(model(ids, attention_mask=mask).logits, want) < 5e-2


@pytest.mark.parametrize(
    ("changes", "dtype", "cause"), [({"kv_lora_rank": 64}, None, "kv_lora_rank = 64"), ({}, "float32", "float32")]
)
def test_what_the_operators_cannot_serve_stays_dense(tmp_path, caplog, changes, dtype, cause):
    model = narrows.load_model(save(tmp_path, **changes), dtype=dtype, device="cpu")
    assert "stays dense" in caplog.text
    assert cause in caplog.text
    assert model(tokens("cpu")).logits.isfinite().all()
