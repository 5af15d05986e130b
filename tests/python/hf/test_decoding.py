"""Decoding from a static cache, as `narrows generate` and `narrows bench model` do it."""

import functools

import pytest
import torch
from support.generation import generate
from support.tiny_models import byte_tokenizer, relative_error, tiny_model

import narrows
from narrows._hf.generation import _generate as _decoding
from narrows._hf.generation import _graph_decoder as _decoder

PROMPT, NEW = 5, 14
PENALTY = {"repetition_penalty": 1.3}


def generated_logits(model, prompt_tokens=PROMPT, **options):
    ids = torch.arange(prompt_tokens, device=model.device)[None]
    options |= {"min_new_tokens": NEW, "max_new_tokens": NEW, "output_logits": True, "return_dict_in_generate": True}
    with torch.inference_mode():
        return torch.cat(model.generate(ids, do_sample=False, **PENALTY, **options).logits)


def static_logits(model, prompt_tokens=PROMPT, *, compile=False):
    """Also whether the cache was static."""
    ids = torch.arange(prompt_tokens, device=model.device)[None]
    result = generate(_decoding.Generator(model, None, compile=compile), ids, NEW, min_new_tokens=NEW, **PENALTY)
    return result.logits, result.is_static


@pytest.fixture(autouse=True)
def _growing_cache(monkeypatch):
    monkeypatch.setattr(_decoding, "_FIRST_ROOM", 2)
    monkeypatch.setattr(_decoding, "_CPU_GROWTH", 8)


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3", {}), ("gemma2", {"sliding_window": 4}), ("gpt2", {}), ("deepseek_v3", {})],
)
@pytest.mark.parametrize("prompt_tokens", [1, PROMPT])
def test_a_static_cache_gives_the_same_logits(family, options, prompt_tokens, device):
    model = tiny_model(family, initializer_range=0.1, **options).to(device)
    got, is_static = static_logits(model, prompt_tokens)
    assert is_static
    assert relative_error(got, generated_logits(model, prompt_tokens)) < 1e-4


def test_gpt_oss_keeps_its_sinks_and_its_window(device, monkeypatch):
    monkeypatch.setattr("narrows._hf.generation._static_cache._QUERIES_AT_ONCE", 3)
    model = tiny_model("gpt_oss", initializer_range=0.1, sliding_window=4, num_experts_per_tok=4)
    for block in model.model.layers:
        block.self_attn.sinks.data.normal_(mean=2)
    model = narrows.quantize_model(model.to(device, torch.float16 if device == "cuda" else torch.float32), "mxfp4")
    ids = torch.arange(PROMPT, device=device)[None]
    result = generate(_decoding.Generator(model, None, compile=False), ids, 6, min_new_tokens=6)
    assert result.is_static
    want = model(result.sequence).logits[0, PROMPT - 1 : -1]
    assert relative_error(result.logits, want) < (0.01 if device == "cuda" else 1e-4)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_a_step_of_a_quantized_model_in_16_bits(family, device):
    model = tiny_model(family, initializer_range=0.05).to(device, torch.bfloat16)
    narrows.quantize_model(model, "w8a8_dynamic")
    ids = torch.randint(256, (3, 12), device=device)
    ids[:, :-1] = ids[0, :-1]
    with torch.inference_mode():
        assert _decoder.has_static_steps(model)
        decoder = _decoder.GraphDecoder(model, 3, 32)
        decoder.prefill(ids[:1, :-1])
        decoder.tokens.copy_(ids[:, -1:])
        decoder.position.fill_(11)
        step = decoder.step if device == "cpu" else _decoding.capture(decoder.step)
        assert relative_error(step(), model(ids).logits[:, -1]) < 0.04


def test_other_models_keep_their_own_cache(device):
    model = tiny_model("mamba").to(device)
    got, is_static = static_logits(model)
    assert not is_static
    assert torch.equal(got, generated_logits(model))


@pytest.mark.parametrize(("name", "value"), [("guidance_scale", 2.0), ("cache_implementation", "static")])
def test_the_models_generation_config_still_counts(name, value):
    model = tiny_model()
    setattr(model.generation_config, name, value)
    got, is_static = static_logits(model)
    assert is_static == (name == "cache_implementation")
    got = got[::2] if name == "guidance_scale" else got  # Guidance adds a pass without the prompt to each step.
    assert relative_error(got, generated_logits(model)) < 1e-4


def test_the_models_stop_strings_still_count():
    model, tokenizer, ids = tiny_model(), byte_tokenizer(), torch.arange(PROMPT)[None]
    model.generation_config.stop_strings = ["aa"]
    bias = [[tokenizer("a").input_ids, 100.0]]
    result = generate(_decoding.Generator(model, tokenizer, compile=False), ids, NEW, sequence_bias=bias)
    assert result.is_static
    assert tokenizer.decode(result.sequence[0, PROMPT:]) == "aa"


def test_a_generator_serves_one_prompt_after_another(device):
    model = tiny_model(initializer_range=0.1).to(device)
    generator = _decoding.Generator(model, None, compile=False)
    for length in (9, 3, 40):
        ids = torch.randint(256, (1, length), device=device)
        result = generate(generator, ids, 4, min_new_tokens=4)
        assert relative_error(result.logits, model(result.sequence).logits[0, -5:-1]) < 1e-4


def test_sampling_follows_the_distribution(device):
    chances = torch.tensor([0.6, 0.3, 0.1, 0.0], device=device)
    counts = _decoding._sample(chances.log().expand(20_000, -1)).flatten().bincount(minlength=4)
    torch.testing.assert_close(counts / 20_000, chances, atol=0.015, rtol=0)
    assert counts[3] == 0


@pytest.mark.parametrize("family", ["llama", "mamba"])
@pytest.mark.parametrize("do_sample", [False, True])
def test_logits_that_are_not_finite_raise(family, do_sample, device):
    model = tiny_model(family, tie_word_embeddings=False).to(device)
    model.lm_head.weight.data[7, 0] = torch.nan
    generator, ids = _decoding.Generator(model, None, compile=False), torch.arange(PROMPT, device=device)[None]
    with pytest.raises(ValueError, match=r"not finite: lm_head\.weight holds a NaN"):
        generate(generator, ids, NEW, do_sample=do_sample, remove_invalid_values=True)


@pytest.mark.parametrize("name", ["", "model.layers.1", "model.layers.1.mlp.down_proj"])
@pytest.mark.parametrize("kind", ["hook", "forward"])
def test_hooks_and_patched_forwards_run_in_every_step(name, kind, device):
    model, calls = narrows.quantize_model(tiny_model().to(device), "w8a8_dynamic"), []
    module = model.get_submodule(name)
    if kind == "hook":
        module.register_forward_pre_hook(lambda _module, _inputs: calls.append(None))
    else:
        inner = module.forward
        module.forward = functools.wraps(inner)(lambda *args, **kwargs: calls.append(None) or inner(*args, **kwargs))
    for _ in range(2):
        calls.clear()
        static_logits(model, compile=True)
        assert len(calls) == NEW


def test_a_rope_that_reads_the_length_is_not_captured(gpu):
    model = tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0}).to(gpu)
    got, is_static = static_logits(model)
    assert not is_static
    assert torch.equal(got, generated_logits(model))


def check_compiled_step(model):
    with torch.inference_mode():
        decoder = _decoder.GraphDecoder(model, 1, 16)
        decoder.position.fill_(1)
        want = decoder.step()
        with decoder.compiled():
            assert torch.equal(decoder.step(), want)
    assert not any("forward" in vars(module) for module in model.modules())


def test_one_block_is_compiled_for_all(graphs, device):
    check_compiled_step(narrows.quantize_model(tiny_model("qwen3", num_hidden_layers=3).to(device), "w8a8_dynamic"))
    assert len(graphs) == 1


def test_one_fused_block_is_compiled_for_all(graphs, device, fused_anywhere):
    model = tiny_model("mistral", num_hidden_layers=3, sliding_window=4).to(device, torch.bfloat16)
    check_compiled_step(narrows.quantize_model(model, "w8a8_dynamic"))
    (graph,) = graphs
    assert graph.code.count("narrows.rms_norm_quantize") == 2


def test_blocks_are_found_beside_an_output_head_named_decoder(graphs, device):
    check_compiled_step(tiny_model("modernbert-decoder").to(device))
    assert graphs


class GraphBreak(torch.nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        return x


def test_a_block_that_cannot_be_compiled_is_still_captured(graphs, gpu):
    model = tiny_model().to(gpu)
    model.model.layers[0].mlp.act_fn = GraphBreak()
    with pytest.warns(UserWarning, match="without torch.compile"):
        got, is_static = static_logits(model, compile=True)
    assert is_static
    assert relative_error(got, generated_logits(model)) < 1e-4
