"""The decode step that calls a model's layers itself, and its attention kernels."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from support import decode_attention
from support.tiny_models import logits, relative_error, tiny_model, with_varied_norms

import narrows
from narrows._hf._fusion_table import DIRECT_STEP_MODELS
from narrows._hf.generation import _direct_step
from narrows._hf.generation._cuda_graph import capture
from narrows._hf.generation._direct_step import has_direct_step
from narrows._hf.generation._graph_decoder import GraphDecoder
from narrows.bench._model_baselines import fuse_floats

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _attention_on_the_cpu(monkeypatch, fused_anywhere):
    from narrows._hf.generation import _decode_attention

    kernels = _decode_attention.decode_attention

    def attend(qkv, *rest):
        return (kernels if qkv.is_cuda else decode_attention.reference)(qkv, *rest)

    monkeypatch.setattr(_decode_attention, "decode_attention", attend)


def build(family, device, **options):
    # Every token takes every expert, so that no choice flips.
    routed = {"num_experts_per_tok": 3 if family == "mixtral" else 4} if "moe" in family or family == "mixtral" else {}
    model = with_varied_norms(tiny_model(family, initializer_range=0.08, **routed, **options))
    return model.to(device, torch.float16 if device == "cuda" else torch.float32)


@torch.inference_mode()
def check_steps(model, limit):
    """Two sequences, from a prompt through a growth of the cache."""
    ids = torch.randint(256, (2, 10), device=model.device)
    ids[:, :6] = ids[0, :6]
    decoder, got = GraphDecoder(model, 2, 8), []
    decoder.prefill(ids[:1, :6])
    for position in range(6, 10):
        decoder.tokens.copy_(ids[:, position, None])
        decoder.position.fill_(position)
        if position % 2 == 0:
            decoder.grow(position + 2)
        with decoder.compiled():
            assert decoder._direct_step is not None
            got.append((capture(decoder.step) if model.device.type == "cuda" else decoder.step)().clone())
    assert relative_error(torch.stack(got, 1), model(ids).logits[:, 6:]) < limit


@pytest.mark.parametrize("family", DIRECT_STEP_MODELS)
def test_each_architectures_step_is_transformers_own(family, device, graphs):
    model = build(family, device)
    fuse_floats(model)
    # transformers' float experts wait for the GPU.
    if device == "cuda" and hasattr(model.model.layers[0].mlp, "experts"):
        check_steps(narrows.quantize_model(model, "w8a8_dynamic"), 0.04)
    else:
        check_steps(model, 5e-3 if device == "cuda" else 1e-5)
    assert len(graphs) <= 2


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "linear", "factor": 4.0},
    ],
)
def test_scaled_rotations(rope, graphs):
    model = build("llama", "cpu", rope_parameters={"original_max_position_embeddings": 32} | rope)
    fuse_floats(model)
    check_steps(model, 1e-5)


@pytest.mark.parametrize("quantize_head", [False, True])
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_a_dense_quantized_model_compiles_nothing(family, quantize_head, device, graphs):
    check_steps(narrows.quantize_model(build(family, device), "w8a8_dynamic", quantize_head=quantize_head), 0.04)
    assert not graphs


@pytest.mark.parametrize("scheme", ["w4a8_dynamic", "mxfp4_fp8"])
def test_four_bit_weights_get_the_attention_quantized(scheme):
    layer = narrows.quantize_model(build("qwen2", "cpu"), scheme).model.layers[0].self_attn.o_proj
    attended = torch.randn(2, 1, layer.in_features)
    with torch.inference_mode(), mock.patch.object(_direct_step, "linear", wraps=narrows.linear) as linear:
        assert torch.equal(_direct_step._project_out(layer, attended), layer(attended))
    assert isinstance(linear.call_args.args[0], narrows.Quantized)


def test_a_model_with_16_bit_activations_compiles_nothing(device, graphs):
    check_steps(narrows.quantize_model(build("qwen2", device), "w4a16", quantize_head=True), 5e-3)
    assert not graphs


def test_what_it_does_not_compute_takes_transformers_step():
    def quantized(family, **options):
        return narrows.quantize_model(tiny_model(family, **options), "w8a8_dynamic")

    windowed, biased = quantized("mistral", sliding_window=16), quantized("qwen3")
    narrows._hf._convert.add_bias(biased.model.layers[1].self_attn.k_norm, torch.ones(32))
    logits(biased)
    assert has_direct_step(windowed, 16)
    assert not has_direct_step(windowed, 17)
    dynamic = quantized("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    for model in (biased, dynamic, quantized("gemma2"), quantized("qwen3", head_dim=48), tiny_model()):
        assert not has_direct_step(model, 16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_attention_kernels(gpu, dtype):
    decode_attention.check(gpu, dtype, 1, 40, 8, 128, 1024, (0, 63, 64, 700, 1023), normalize=True)
    decode_attention.check(gpu, dtype, 40, 9, 3, 64, 4096, (130, 4095), normalize=False)
    decode_attention.check_silu_and_mul(gpu, dtype)


def test_the_attention_kernels_in_tritons_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, decode_attention.__file__], env=environment, check=True)
