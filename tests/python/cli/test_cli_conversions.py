"""What other programs find in a checkpoint that narrows quantize wrote."""

import json

import pytest
import torch
import transformers
from support import packed_checkpoints as packed
from support.checkpoints import ascend_w4a8, edit_json, edit_tensors, plain, same_weights, stored_tensors, write
from support.cli import assert_refused
from support.multimodal import multimodal_model
from support.tiny_models import logits, relative_error, tiny_model

import narrows

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True}


def store(folder, layer, encode, weight=None):
    """Quantizes one more layer of a checkpoint, or adds one."""
    weight = stored_tensors(folder)[f"{layer}.weight"] if weight is None else weight
    tensors = {f"{layer}.{part}": tensor for part, tensor in encode(weight, None).tensors.items()}
    edit_tensors(folder, {f"{layer}.weight": None} | tensors)


def ignored(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]


def test_no_layer_stays_in_the_sources_scheme(run, tmp_path):
    source, out, encode = tmp_path / "fp8", tmp_path / "int8", plain(448, 128, 128, "weight_scale_inv")
    write(source, lambda _layer: encode, {"quant_method": "fp8", "weight_block_size": [128, 128]}, family="deepseek_v3")
    edit_json(source / "config.json", num_nextn_predict_layers=1)
    store(source, "model.layers.2.mlp.up_proj", encode, torch.randn(128, 128))
    status, _, err = run("quantize", source, out, "--scheme", "w8a8_dynamic", "--format", "msmodelslim")
    assert (status, err) == (0, "")
    assert narrows.load_weights(out, device="cpu")["model.layers.2.mlp.up_proj.weight"].scheme == "w8a8_dynamic"
    want = narrows.load_model(source, scheme="w8a8_dynamic", device="cpu")
    assert same_weights(narrows.load_model(out, device="cpu"), want)

    skips = ["--skip", "*.up_proj", "--skip", "*.kv_b_proj"]
    assert run("quantize", source, tmp_path / "some", "--scheme", "w8a8_dynamic", *skips)[0] == 0
    weights = narrows.load_weights(tmp_path / "some", device="cpu")
    for layer in ("2.mlp.up_proj", "0.self_attn.kv_b_proj"):
        assert weights[f"model.layers.{layer}.weight"].scheme == "fp8_block"


@pytest.mark.parametrize("options", [[], ["--scheme", "w8a16"]])
def test_a_quantized_router_is_written_float(run, tmp_path, options):
    source, out, encode = tmp_path / "gptq", tmp_path / "out", packed.gptq(symmetric=True)
    write(source, lambda _layer: encode, GPTQ, family="qwen3_moe", num_experts=8)
    store(source, "model.layers.0.mlp.gate", encode)
    assert run("quantize", source, out, *options)[0] == 0
    want = narrows.load_model(source, device="cpu").model.layers[0].mlp.gate.weight
    assert torch.equal(stored_tensors(out)["model.layers.0.mlp.gate.weight"], want)


def test_a_head_in_activation_order_is_quantized_anew(run, tmp_path):
    source, out, encode = tmp_path / "gptq", tmp_path / "out", packed.gptq(symmetric=True, shuffled=True)
    write(source, lambda _layer: encode, GPTQ | {"desc_act": True, "lm_head": True}, family="llama", vocab_size=264)
    store(source, "lm_head", encode)
    assert run("quantize", source, out, "--scheme", "w8a16")[0] == 0
    got, want = (narrows.load_model(folder, device="cpu") for folder in (out, source))
    assert got.lm_head.weight.scheme == "w8a16"
    assert relative_error(logits(got), logits(want)) < 0.03


def test_a_group_size_needs_a_scheme(run, tmp_path):
    write(tmp_path / "gptq", lambda _layer: packed.gptq(symmetric=True), GPTQ)
    assert_refused(run("quantize", tmp_path / "gptq", tmp_path / "out", "--group-size", 32), "leave --group-size out")


def test_scales_whose_product_overflows_are_not_written(run, tmp_path):
    write(tmp_path / "slim", lambda _layer: lambda w, _bias: ascend_w4a8(w, group=64))
    huge = {"model.layers.0.self_attn.o_proj.weight_scale": lambda scale: torch.full_like(scale, 1e38)}
    edit_tensors(tmp_path / "slim", huge)
    assert_refused(run("quantize", tmp_path / "slim", tmp_path / "out"), "o_proj: .* too large for float32")


def test_the_text_model_alone_finds_its_float_layers(run, tmp_path):
    multimodal_model("qwen3_5").bfloat16().save_pretrained(tmp_path / "float")
    options = ["--scheme", "w8a16", "--skip", "*.down_proj"]
    assert run("quantize", tmp_path / "float", tmp_path / "out", *options)[0] == 0
    text_model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert type(text_model) is transformers.Qwen3_5ForCausalLM


def test_float_stacked_experts_are_ignored_under_vllms_names(run, tmp_path):
    tiny_model("gpt_oss").save_pretrained(tmp_path / "float")
    options = ["--scheme", "w8a8_dynamic", "--skip", "model.layers.1.mlp.experts"]
    assert run("quantize", tmp_path / "float", tmp_path / "out", *options)[0] == 0
    names = {name for name in ignored(tmp_path / "out") if ".experts." in name}
    assert names == {f"model.layers.1.mlp.experts.0.{layer}_proj" for layer in ("gate", "up", "down")}


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (["fp8_per_tensor"], "choose fp8_per_channel"),
        (["fp8_per_channel"], None),
        (["w4a16"], "add --group-size 64"),
        (["w4a16", "--group-size", 64], None),
    ],
)
def test_quantize_says_which_experts_vllm_refuses(run, tmp_path, options, advice):
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "float")
    status, _, err = run("quantize", tmp_path / "float", tmp_path / "out", "--scheme", *options)
    assert status == 0
    assert [line.rpartition("it, ")[2] for line in err.splitlines() if "vLLM cannot" in line] == [advice] * bool(advice)
