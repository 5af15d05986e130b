"""Whole models, built and loaded by vLLM from checkpoints of every format."""

import os
from pathlib import Path

import pytest
import torch
from layers import check_model
from ranks import logits, traced_logits
from safetensors.torch import load_file
from support import checkpoints as stored
from support.tiny_models import SCHEMES, relative_error, tiny_model

import narrows

IDS = list(range(3, 120, 9))
# For logits, whose error comes from the codes of activations. The layers themselves are held to rounding.
TOLERANCE = 0.08
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_FP8_BLOCKS = (stored.plain(448, 128, 128, "weight_scale_inv"), _FP8 | {"weight_block_size": [128, 128]})
_W4 = stored.config_group({"num_bits": 4, "strategy": "group", "group_size": 64})
# An encoder, and the checkpoint's quantization_config. The layers are narrow, so ranks cut inside blocks and groups.
FORMATS = {
    "msmodelslim_dynamic": (stored.ascend_dynamic, None),
    "msmodelslim_static": (stored.ascend_static, None),
    "msmodelslim_w4a8": (lambda w, _: stored.ascend_w4a8(w, group=64), None),
    "msmodelslim_w4a8_old": (lambda w, _: stored.ascend_w4a8(w, packed=False), None),
    "compressed_int8": (stored.plain(127), stored.compressed_tensors(stored.config_group({}))),
    "compressed_w4a8": (stored.packed_words(64), stored.compressed_tensors(_W4, layout="pack-quantized")),
    "fp8_per_tensor": (stored.plain(448, None), _FP8),
    "fp8_block": _FP8_BLOCKS,
}
_MORE = os.environ.get("NARROWS_TEST_CHECKPOINTS")
FOLDERS = sorted(config.parent for config in Path(_MORE).glob("*/config.json")) if _MORE else []


def write(folder, encoder_of=lambda _: stored.ascend_dynamic, settings=None, family="llama", **options):
    return stored.write(folder, encoder_of, settings, family=family, num_hidden_layers=1, **options)


def float_logits(model):
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0]


def check(ranks, folder, names, want, ids=IDS, **options):
    """Every one of the weights `names` is quantized and right on some rank, and the model gives the logits `want`."""
    results = ranks(check_model, folder, ids, **options)
    assert set().union(*(layers for layers, _ in results)) == {name.removesuffix(".weight") for name in names}
    for _, got in results:
        assert relative_error(torch.tensor(got), want) < TOLERANCE


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_checkpoints_that_other_programs_wrote(ranks, folder):
    weights = narrows.load_weights(folder, device="cpu")
    names = [name for name, weight in weights.items() if isinstance(weight, narrows.QuantizedWeight)]
    expected = load_file(folder / "expected.safetensors")
    ids, want = expected["input_ids"][0].tolist(), expected["logits"][0]
    check(ranks, folder, names, want, ids)
    if any(".experts." in name for name in names):
        check(ranks, folder, names, want, ids, enable_expert_parallel=True)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(ranks, tmp_path, name):
    encode, settings = FORMATS[name]
    written = write(tmp_path, lambda _: encode, settings, attention_bias=True)
    check(ranks, tmp_path, written.real, float_logits(written.model))


@pytest.mark.parametrize("parallel", [False, True], ids=["sliced", "whole"])
@pytest.mark.parametrize("name", ["msmodelslim_w4a8", "fp8_per_tensor", "fp8_block"])
def test_experts(groups, tmp_path, name, parallel):
    encode, settings = FORMATS[name]
    written = write(tmp_path, lambda _: encode, settings, "qwen3_moe", moe_intermediate_size=320)
    check(groups[2], tmp_path, written.real, float_logits(written.model), enable_expert_parallel=parallel)


def test_a_model_that_vllm_takes_from_transformers(groups, tmp_path):
    written = write(tmp_path, family="qwen2")
    check(groups[2], tmp_path, written.real, float_logits(written.model))


def test_a_checkpoint_whose_projections_are_fused_already(groups, tmp_path):
    model = tiny_model("llama", num_hidden_layers=1)
    tensors = dict(model.state_dict())
    for fused, parts in {"self_attn.qkv": ["q", "k", "v"], "mlp.gate_up": ["gate", "up"]}.items():
        parent = f"model.layers.0.{fused.partition('.')[0]}"
        weight = torch.cat([tensors.pop(f"{parent}.{part}_proj.weight") for part in parts])
        encoded = _FP8_BLOCKS[0](weight).tensors
        tensors |= {f"model.layers.0.{fused}_proj.{part}": tensor for part, tensor in encoded.items()}
    model.save_pretrained(tmp_path, state_dict=tensors)
    stored.edit_json(tmp_path / "config.json", quantization_config=_FP8_BLOCKS[1])
    for got in groups[2](logits, tmp_path, IDS):
        assert relative_error(torch.tensor(got), float_logits(model)) < TOLERANCE


def test_bfloat16_traces_to_one_graph(groups, tmp_path):
    write(tmp_path, extra={"model.layers.0.input_layernorm.bias": torch.randn(128)})
    want = float_logits(narrows.load_model(tmp_path, device="cpu", dtype="float32"))
    (got,) = groups[1](traced_logits, tmp_path, IDS, dtype="bfloat16")
    assert relative_error(torch.tensor(got), want) < TOLERANCE


def test_deepseek_loads(groups, tmp_path):
    """Its loader is its own. Its attention cannot run here, and reads kv_b_proj as floats."""
    routing = {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
    }
    sizes = {"moe_intermediate_size": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "first_k_dense_replace": 0}
    written = write(tmp_path, lambda _: _FP8_BLOCKS[0], _FP8_BLOCKS[1], "deepseek_v3", **routing, **sizes)
    for layers, _ in groups[2](check_model, tmp_path, []):
        assert layers == {name.removesuffix(".weight") for name in written.real if "kv_b_proj" not in name}


def test_static_experts(groups, tmp_path):
    written = write(tmp_path, lambda _: stored.ascend_static, family="qwen3_moe")
    for got in groups[2](logits, tmp_path, IDS):
        assert relative_error(torch.tensor(got), float_logits(written.model)) < TOLERANCE


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_float_model_is_quantized_before_it_is_cut(groups, tmp_path, scheme):
    tiny_model("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    names = [name for name in stored.stored_tensors(tmp_path) if "_proj" in name and "o_proj" not in name]
    options = {"scheme": scheme, "group_size": 32, "skip": ["*.o_proj"]}
    want = float_logits(narrows.load_model(tmp_path, device="cpu", dtype="float32"))
    results = groups[2](
        check_model, tmp_path, IDS, dict.fromkeys(names, scheme), additional_config={"narrows": options}
    )
    for layers, got in results:
        assert layers == {name.removesuffix(".weight") for name in names}
        assert relative_error(torch.tensor(got), want) < (0.2 if scheme == "w4a8_dynamic" else TOLERANCE)


def test_parts_that_cannot_be_joined_and_a_shared_kv_head(groups, tmp_path):
    encoders = {"q_proj": stored.ascend_static, "k_proj": stored.ascend_w4a8, "up_proj": stored.ascend_dynamic}
    written = write(tmp_path, lambda layer: encoders.get(layer.rpartition(".")[2]), num_key_value_heads=1)
    check(groups[2], tmp_path, written.real, float_logits(written.model))


def test_biases_that_the_architecture_lacks(ranks, tmp_path):
    norm, layer = "model.layers.0.post_attention_layernorm.bias", "model.layers.0.mlp.down_proj.bias"
    write(tmp_path, extra={norm: torch.randn(128), layer: torch.randn(128) / 20})
    want = float_logits(narrows.load_model(tmp_path, device="cpu", dtype="float32"))
    for got in ranks(logits, tmp_path, IDS):
        assert relative_error(torch.tensor(got), want) < TOLERANCE


def test_a_quantized_head_is_dequantized(groups, tmp_path):
    written = write(tmp_path)
    head = stored.ascend_dynamic(written.model.lm_head.weight.detach())
    tensors = {f"lm_head.{part}": tensor for part, tensor in head.tensors.items()}
    stored.edit_tensors(tmp_path, tensors)
    stored.edit_json(tmp_path / "quant_model_description.json", **dict.fromkeys(tensors, head.kind))
    check(groups[2], tmp_path, written.real, float_logits(written.model))


@pytest.mark.parametrize(
    ("family", "lost", "message"),
    [
        ("llama", "k_proj.weight_scale", r"k_proj\.weight_scale"),
        ("llama", "k_proj", r"fills only 192 of the 256 rows of .*qkv_proj"),
        ("llama", "input_layernorm", r"not initialized.*input_layernorm"),
        ("qwen3_moe", "experts.2.up_proj", r"lacks 2\.up_proj"),
    ],
)
def test_a_missing_tensor_is_named(groups, tmp_path, family, lost, message):
    write(tmp_path, lambda _: _FP8_BLOCKS[0], _FP8_BLOCKS[1], family)
    stored.edit_tensors(tmp_path, {name: None for name in stored.stored_tensors(tmp_path) if lost in name})
    with pytest.raises(ValueError, match=message):
        groups[1](logits, tmp_path, IDS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"additional_config": {"narrows": {"group_size": 32}}}, "already quantized.*need a scheme"),
        ({"load_format": "safetensors"}, "leave out --load-format safetensors"),
    ],
)
def test_options_that_do_not_suit_a_quantized_checkpoint(groups, tmp_path, options, message):
    write(tmp_path)
    with pytest.raises(ValueError, match=message):
        groups[1](logits, tmp_path, IDS, **options)


def test_a_bias_with_no_place_is_refused(groups, tmp_path):
    layer = "model.layers.0.mlp.down_proj"
    write(
        tmp_path,
        lambda name: None if name == layer else stored.ascend_dynamic,
        extra={f"{layer}.bias": torch.ones(128)},
    )
    with pytest.raises(ValueError, match=r"down_proj\.bias, for which"):
        groups[1](logits, tmp_path, IDS)
