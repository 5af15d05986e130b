"""narrows quantize and narrows inspect with the weight-only and FP4 schemes, and from one scheme to another."""

import json
import re

import pytest
import torch
from support.checkpoints import edit_json, plain, stored_tensors, write
from support.cli import assert_refused
from support.packed_checkpoints import gptq, nvfp4
from support.tiny_models import logits, relative_error, tiny_model

import narrows

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
UP = "model.layers.1.mlp.up_proj"


def quantized(folder):
    weights = narrows.load_weights(folder, device="cpu")
    return {name: weight for name, weight in weights.items() if isinstance(weight, narrows.QuantizedWeight)}


def write_gptq(folder, **options):
    write(folder, lambda _layer: gptq(**options), GPTQ | {"sym": options.get("symmetric", False)})
    (folder / "quantize_config.json").write_text(json.dumps(GPTQ))
    return folder


@pytest.mark.parametrize(
    ("family", "scheme", "zero_points"),
    [
        ("qwen2", "w4a16", True),
        ("mixtral", "w8a16", False),
        ("qwen3_moe", "nvfp4", False),
        ("gpt_oss", "mxfp4", False),
        ("qwen3_moe", "mxfp4_fp8", False),
        ("llama", "fp8_block32", False),
    ],
)
def test_quantize_writes_the_model_that_load_model_gives(run, tmp_path, family, scheme, zero_points):
    source, out = tmp_path / "float", tmp_path / "out"
    tiny_model(family).bfloat16().save_pretrained(source)
    status, _, err = run(
        "quantize", source, out, "--scheme", scheme, "--device", "cpu", *["--zero-points"] * zero_points
    )
    # This Mixtral's experts are 192 wide, so their down_proj gets smaller groups.
    assert (status, "vLLM" in err) == (0, family == "mixtral")
    assert {(w.scheme, "zero_point" in w.unpack()) for w in quantized(out).values()} == {(scheme, zero_points)}
    want = narrows.load_model(source, scheme=scheme, zero_points=zero_points, device="cpu")
    assert torch.equal(logits(narrows.load_model(out, device="cpu")), logits(want))
    want.save_pretrained(tmp_path / "saved")
    saved = quantized(tmp_path / "saved")
    assert all(torch.equal(saved[name].dequantize(), weight.dequantize()) for name, weight in quantized(out).items())


@pytest.mark.parametrize(("options", "scheme"), [([], "w4a16"), (["--scheme", "w4a8_dynamic"], "w4a8_dynamic")])
def test_symmetric_gptq_converts_without_a_change_of_value(run, tmp_path, device, options, scheme):
    source, out = write_gptq(tmp_path / "gptq", symmetric=True), tmp_path / "out"
    assert run("quantize", source, out, "--device", device, *options)[0] == 0
    old, new = quantized(source), quantized(out)
    assert {weight.scheme for weight in new.values()} == {scheme}
    assert all(torch.equal(new[name].dequantize(), weight.dequantize()) for name, weight in old.items())
    assert not (out / "quantize_config.json").exists()


@pytest.mark.parametrize(
    ("stored", "options", "wanted"),
    [
        ({"shuffled": True}, [], {"group_size": 128}),
        ({"symmetric": True}, ["--group-size", 32], {"group_size": 32}),
        ({"symmetric": True}, ["--zero-points"], {"zero_points": True}),
    ],
)
def test_other_groups_are_made_from_the_values(run, tmp_path, stored, options, wanted):
    source, out = write_gptq(tmp_path / "gptq", **stored), tmp_path / "out"
    assert run("quantize", source, out, "--scheme", "w4a16", "--device", "cpu", *options)[0] == 0
    want = narrows.quantize_weight(quantized(source)[f"{UP}.weight"].dequantize(), "w4a16", **wanted)
    assert torch.equal(quantized(out)[f"{UP}.weight"].dequantize(), want.dequantize())


def test_fp8_is_requantized_but_for_its_float_and_skipped_layers(run, tmp_path):
    source, out = tmp_path / "fp8", tmp_path / "out"
    encode = plain(448, None, input_scale=0.5)
    write(source, lambda layer: None if "o_proj" in layer else encode, {"quant_method": "fp8"})
    options = ["--scheme", "nvfp4", "--skip", "*.down_proj", "--device", "cpu"]
    assert run("quantize", source, out, *options)[::2] == (0, "")
    old, new = quantized(source), quantized(out)
    assert {name: w.scheme for name, w in new.items()} == {n: "fp8_per_tensor" if "down" in n else "nvfp4" for n in old}
    want = narrows.quantize_weight(old[f"{UP}.weight"].dequantize(), "nvfp4")
    assert torch.equal(new[f"{UP}.weight"].dequantize(), want.dequantize())
    assert {name.split(".")[-2] for name in stored_tensors(out) if "input" in name.split(".")[-1]} == {"down_proj"}


def test_an_activation_order_is_shown_and_is_not_written(run, tmp_path):
    source = write_gptq(tmp_path / "gptq", shuffled=True)
    status, text, _ = run("inspect", source)
    assert (status, text.splitlines()[0]) == (0, "format: gptq")
    assert re.search(r"mlp.up_proj +w4a16, groups of 64, zero points, activation order +192 x 128", text)
    assert_refused(run("quantize", source, tmp_path / "out"), "cannot hold model.layers.0.*group_index")
    with pytest.raises(ValueError, match="group_index"):
        narrows.load_model(source, device="cpu").save_pretrained(source)
    assert list(tmp_path.iterdir()) == [source]
    assert run("inspect", source)[1] == text


def test_experts_with_an_activation_order_run(tmp_path, device):
    written = write(tmp_path, lambda _layer: gptq(shuffled=True), GPTQ | {"sym": False}, family="mixtral")
    assert relative_error(logits(narrows.load_model(tmp_path, device=device)), logits(written.model)) < 0.02


def test_a_save_replaces_gptq_and_its_settings_file(tmp_path):
    model = narrows.load_model(write_gptq(tmp_path), device="cpu")
    model.save_pretrained(tmp_path)
    assert not (tmp_path / "quantize_config.json").exists()
    assert torch.equal(logits(narrows.load_model(tmp_path, device="cpu")), logits(model))


def test_nvfp4_with_unrelated_global_scales_converts_only_to_another_scheme(run, tmp_path):
    write(source := tmp_path / "modelopt", lambda _layer: nvfp4(modelopt=True), {"quant_algo": "NVFP4"})
    assert_refused(run("quantize", source, tmp_path / "out"), "or with another --scheme")
    assert list(tmp_path.iterdir()) == [source]
    assert run("quantize", source, tmp_path / "out", "--scheme", "w8a16")[0] == 0
    assert {weight.scheme for weight in quantized(tmp_path / "out").values()} == {"w8a16"}


def test_a_model_with_a_loader_of_its_own_is_not_converted(run, tmp_path):
    edit_json(write_gptq(tmp_path / "source") / "config.json", model_type="deepseek_v41")
    assert_refused(run("quantize", tmp_path / "source", tmp_path / "out"), "only as it is published")
