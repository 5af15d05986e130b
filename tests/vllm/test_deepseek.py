"""The plug-in's part of DeepSeek's layers, in vLLM's own models and on one and two CPU ranks."""

import functools
import multiprocessing
import os
import pkgutil
from concurrent.futures import ProcessPoolExecutor

import deepseek_models
import pytest

_SIZES = {"vocab_size": 256, "hidden_size": 256, "q_lora_rank": 256, "index_n_heads": 4, "index_topk": 16}
_SIZES |= {"n_routed_experts": 16, "num_experts_per_tok": 2, "max_position_embeddings": 512, "num_attention_heads": 4}
_LATENT = {"num_key_value_heads": 4, "intermediate_size": 256}
_WINDOWED = {"o_groups": 2, "o_lora_rank": 128}
_CHANGES = {"v32": _LATENT, "glm": _LATENT, "v4": _WINDOWED, "v41": _WINDOWED | {"candidate_topk_blocks": 4}}
# (rows, length) of two decodes, a later chunk of a prompt, and a whole prompt.
_MIXED = [(1, 300), (1, 70), (29, 400), (11, 11)]
_DRAFTS = {"v32": "mtp", "glm": "mtp", "v4": "mtp", "v41": "dspark"}


def _call(name, *arguments, **options):
    return pkgutil.resolve_name(f"deepseek_layers:{name}")(*arguments, **options)


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """The ranks come from a new process, since Triton chooses its interpreter when it is imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_prepare).result()
        pool.submit(_call, "start", tmp_path_factory.mktemp("groups")).result()
        yield lambda *arguments, **options: pool.submit(_call, "on_ranks", *arguments, **options).result()
        pool.submit(_call, "stop").result()


def _prepare():
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name) / "model"
        deepseek_models.write(folder, name, **_SIZES | _CHANGES[name])
        return folder

    return write


def _speculation(name, tokens=2):
    return {"speculative_config": {"method": _DRAFTS[name], "num_speculative_tokens": 5 if name == "v41" else tokens}}


@pytest.mark.parametrize("is_draft", [False, True], ids=["target", "draft"])
@pytest.mark.parametrize("name", _CHANGES)
def test_a_published_layout_keeps_its_schemes_and_gets_our_attention(on_ranks, folder_of, name, is_draft):
    (found,) = on_ranks(1, "describe", folder_of(name), is_draft=is_draft, **_speculation(name))
    dense = "fp8_block32" if name == "v41" else "fp8_block"
    kinds = {module.rpartition(".")[2]: kind for module, kind in found.items()}
    assert kinds.pop("routed_experts") == (dense if name in ("v32", "glm") else "mxfp4_fp8")
    assert kinds.pop("attn" if "attn" in kinds else "self_attn").startswith("narrows.")
    assert set(kinds.values()) == {dense}
    assert kinds.keys() >= {"gate_up_proj", "down_proj"}
    assert kinds.keys() >= {"fused_qkv_a_proj", "q_b_proj", "o_proj"} or kinds.keys() >= {"fused_wqa_wkv", "wo_a"}


def test_dummy_weights_get_the_schemes_of_the_checkpoint(on_ranks, folder_of):
    assert on_ranks(1, "describe", folder_of("v41"), load_format="dummy") == on_ranks(1, "describe", folder_of("v41"))


def test_an_option_keeps_vllms_attention(on_ranks, folder_of):
    (found,) = on_ranks(1, "describe", folder_of("v4"), additional_config={"narrows": {"sparse_attention": False}})
    assert found["model.layers.1.attn"].startswith("vllm.")
    assert found["model.layers.1.attn.wo_a"] == "fp8_block"


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("name", "cache"), [("v32", "fp8"), ("glm", "auto"), ("v4", "auto"), ("v41", "auto"), ("v41", "nvfp4_ds_mla")]
)
def test_a_mixed_batch_attends_to_its_selection_and_ranks_divide_its_prompts(on_ranks, folder_of, name, cache, size):
    results = on_ranks(size, "attention_errors", folder_of(name), _MIXED, cache=cache)
    for errors, _ in results:
        assert max(errors) < 0.01
    scored = [rows for _, rows in results]
    assert sum(scored) == 2 * size + 40
    assert max(scored) - min(scored) <= 4


@pytest.mark.parametrize("name", ["v32", "v4", "v41"])
def test_speculative_rows_with_a_graphs_padding(on_ranks, folder_of, name):
    requests = [(3, 300), (1, 70), (2, 129), (0, 0)]
    ((errors, _),) = on_ranks(1, "attention_errors", folder_of(name), requests, 12, **_speculation(name))
    assert max(errors) < 0.01


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", ["v4", "v41"])
def test_the_projections_take_their_input_quantized(on_ranks, folder_of, name, size):
    """Each rounding to FP8 adds about 2.7%, and each result has two in it, the shared expert's first one twice."""
    for errors in on_ranks(size, "projection_errors", folder_of(name)):
        assert max(errors.values()) < 0.06, errors


def test_the_fp4_caches_hold_the_rotated_latents_in_half_the_bytes(on_ranks, folder_of):
    ((errors, token_bytes),) = on_ranks(1, "fp4_errors", folder_of("v41"))
    assert max(errors) < 0.14  # FP4 alone is 0.10 to 0.12.
    assert token_bytes == (288 + 68) * (1 / 2 + 1)


def test_the_profiling_run_sees_the_scratch_memory(on_ranks, folder_of):
    ((reserved, needed),) = on_ranks(1, "reserved_bytes", folder_of("v4"))
    assert reserved == needed


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("v32", {"cache": "nvfp4_ds_mla"}, "DeepseekV32ForCausalLM with --kv-cache-dtype nvfp4_ds_mla"),
        ("v4", {"cache": "nvfp4_ds_mla"}, "--kv-cache-dtype nvfp4_ds_mla"),
        ("glm", {"dtype": "float16"}, "--dtype float16"),
        ("v32", {"attention_config": {"backend": "FLASHMLA_SPARSE"}}, "--attention-backend"),
        ("v32", {"attention_config": {"sparse_mla_shard_q_mode": "fuse_sp"}}, "fuse_sp"),
        ("v4", {"enable_lora": True}, "--enable-lora"),
        ("v41", {"additional_config": {"decode_backend": "latency_specialized"}}, "latency_specialized"),
        ("v32", {"load_format": "safetensors"}, "--load-format safetensors"),
    ],
)
def test_what_we_cannot_serve_is_refused_by_name(on_ranks, folder_of, name, options, words):
    (message,) = on_ranks(1, "refusal", folder_of(name), **options)
    assert words in message
