"""The C++ blocks that `narrows generate` runs on the CPU, against transformers' pass through the same layers."""

import pytest
import torch
from support.generation import RoundingCache
from support.tiny_models import logits, relative_error, tiny_model, with_varied_norms

import narrows
from narrows._hf._convert import add_bias
from narrows._hf.generation._cpu_decoder import CpuDecoder
from narrows._hf.generation._generate import make_decoder
from narrows._hf.generation._shared_head import quantize_and_share_head
from narrows._ops.quant_config import QuantConfig
from narrows.nn._module import weight_bytes

W8A8 = "w8a8_dynamic"
WINDOWS = {"use_sliding_window": True, "sliding_window": 5}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}


def build(family, scheme=W8A8, **options):
    return narrows.quantize_model(with_varied_norms(tiny_model(family, initializer_range=0.08, **options)), scheme)


@torch.inference_mode()
def errors(model, prompt=6, tokens=40):
    """Of each token's logits, from a prompt through two growths of the cache. Both sides round their caches alike."""
    ids, decoder = torch.randint(256, (1, tokens)), make_decoder(model, 1, prompt)
    assert isinstance(decoder, CpuDecoder)
    got = [decoder.prefill(ids[:, :prompt])]
    for position in range(prompt, tokens):
        if position == decoder.length:
            decoder.grow(position + 26)
        decoder.tokens.copy_(ids[:, position, None])
        decoder.position.fill_(position)
        got.append(decoder.step())
    want = model(ids, past_key_values=RoundingCache(decoder._cache.keys.dtype)).logits[0, prompt - 1 :].float()
    return (torch.cat(got) - want).norm(dim=1) / want.norm(dim=1)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "rope_parameters": YARN}),
        ("llama", {"sliding_window": 5}),  # Which Llama ignores
        ("mistral", {"sliding_window": 5}),
        ("qwen2", {**WINDOWS, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 48}),
        ("qwen3", {**WINDOWS, "max_window_layers": 1}),
        ("mixtral", {"sliding_window": 5}),
        ("qwen3_moe", WINDOWS),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    ],
)
def test_each_architecture(family, options):
    """Another order of sums flips some codes, and in a mixture the choices of a few tokens."""
    assert errors(build(family, **options)).quantile(0.8 if "mixtral" in family or "moe" in family else 1) < 0.04


@pytest.mark.parametrize(("scheme", "limit"), [("w4a8_dynamic", 0.04), ("fp8_per_tensor", 0.12), ("fp8_block", 0.12)])
def test_other_schemes(scheme, limit):
    assert errors(build("qwen3", scheme, intermediate_size=256, head_dim=64)).max() < limit


@pytest.mark.parametrize("scheme", ["w4a16", "w8a16", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_float_activations_have_no_codes_to_flip(family, scheme):
    assert errors(build(family, scheme)).quantile(0.8 if "moe" in family else 1) < 0.004


def test_static_scales():
    model = with_varied_norms(tiny_model(initializer_range=0.08))
    assert errors(narrows.quantize_model(model, "w8a8_static", calibration=torch.randint(256, (8, 128)))).max() < 0.08


@pytest.mark.parametrize("prompt", [1, 6])
def test_values_past_the_range_of_float16(prompt, monkeypatch):
    """Token 0 has none, so with a prompt of one the overflow comes in a step."""
    model = with_varied_norms(tiny_model(initializer_range=0.08, num_hidden_layers=1))
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight.data *= 2.0**20
    attention.o_proj.weight.data /= 2.0**20
    model.model.embed_tokens.weight.data[0] = 0
    monkeypatch.setattr(torch, "randint", lambda _, shape: torch.arange(shape[1])[None])
    assert errors(narrows.quantize_model(model, W8A8), prompt)[1:].max() < 0.04


def test_a_prompt_of_several_chunks():
    assert errors(build("llama", max_position_embeddings=2048), prompt=1030, tokens=1033).max() < 0.04


def with_a_float_layer():
    return narrows.quantize_model(tiny_model(), W8A8, skip="model.layers.1.mlp.down_proj")


def with_a_smoothed_norm():
    model = build("llama")
    add_bias(model.model.layers[1].post_attention_layernorm, torch.randn(128))
    return model


def with_another_epsilon():
    model = build("llama")
    model.model.layers[1].input_layernorm.variance_epsilon = 0.5
    return model


@pytest.mark.parametrize(
    "make",
    [
        *(tiny_model, with_a_float_layer, with_a_smoothed_norm, with_another_epsilon),
        lambda: build("llama").half(),
        *(lambda: build("qwen2_moe"), lambda: build("gemma2"), lambda: build("qwen3", head_dim=24)),
    ],
)
@torch.inference_mode()
def test_any_other_model_keeps_transformers_step(make):
    assert not isinstance(make_decoder(make(), 1, 8), CpuDecoder)


def test_a_tied_head_is_held_once():
    model, twin = (build("qwen2") for _ in range(2))
    twin.load_state_dict(model.state_dict())
    before = weight_bytes(model)
    assert quantize_and_share_head(model, QuantConfig(W8A8, 128))
    assert before - weight_bytes(model) == twin.lm_head.weight.nbytes - model.lm_head.weight.nbytes
    narrows.quantize_model(twin, W8A8, quantize_head=True)
    twin.model.embed_tokens.weight.data = twin.lm_head.weight.dequantize()
    assert relative_error(logits(model), logits(twin)) == 0
    assert errors(model).max() < 0.04


def test_an_untied_head_leaves_the_embeddings():
    model = build("llama")
    embedding = model.get_input_embeddings()
    assert quantize_and_share_head(model, QuantConfig(W8A8, 128))
    assert model.get_input_embeddings() is embedding
    assert not quantize_and_share_head(model, QuantConfig(W8A8, 128))
