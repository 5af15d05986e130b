"""The weight-only and FP4 schemes: their checkpoints, gpt-oss, and conversion from one scheme to another."""

import pytest
import torch
from four_bits import FORMATS, float_gpt_oss, move_settings_to_modelopts_file, write_gpt_oss
from layers import check_model
from ranks import loaded_model, logits, run_model
from support import checkpoints as stored
from support.tiny_models import relative_error, tiny_model
from test_models import FORMATS as OTHER_FORMATS
from test_models import IDS, TOLERANCE, float_logits, write
from test_options import dummy_schemes
from test_reload import reloaded
from vllm.config import ModelConfig

import narrows
from narrows.nn._module import quantized_weights, schemes_in

# In float32, with activations that are not quantized
EXACT = 1e-4
SCHEMES = ["w4a16", "w8a16", "nvfp4", "mxfp4", "mxfp4_fp8", "fp8_block32"]
by_parallelism = pytest.mark.parametrize("parallel", [False, True], ids=["sliced", "whole"])


def write_format(folder, name, family="qwen3", **options):
    encode, settings = (FORMATS | OTHER_FORMATS)[name]
    return write(folder, lambda _: encode, settings, family, **options)


def given(**options):
    return {"additional_config": {"narrows": options}}


def logits_and_schemes(folder, **options):
    with loaded_model(folder, **options) as model:
        return run_model(model, IDS), schemes_in(model)


def check(ranks, folder, model, schemes, limit=EXACT, **options):
    for got, found in ranks(logits_and_schemes, folder, **options):
        assert found == schemes
        assert relative_error(torch.tensor(got), float_logits(model)) < limit


def check_layers(ranks, folder, written, **options):
    results = ranks(check_model, folder, IDS, **options)
    assert set().union(*(layers for layers, _ in results)) == {name.removesuffix(".weight") for name in written.real}
    for _, got in results:
        assert relative_error(torch.tensor(got), float_logits(written.model)) < EXACT


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(ranks, tmp_path, name):
    check_layers(ranks, tmp_path, write_format(tmp_path, name, attention_bias=True))


@by_parallelism
@pytest.mark.parametrize("name", ["gptq", "awq", "compressed_mxfp4", "modelopt_nvfp4"])
def test_experts(groups, tmp_path, name, parallel):
    written = write_format(tmp_path, name, "qwen3_moe", moe_intermediate_size=192)
    check_layers(groups[2], tmp_path, written, enable_expert_parallel=parallel)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_activation_order_in_other_kinds_of_model(groups, tmp_path, family):
    """vLLM takes Llama from transformers, and such experts run one at a time."""
    sizes = {"moe_intermediate_size": 128} if "moe" in family else {}
    check(groups[2], tmp_path, write_format(tmp_path, "gptq_desc_act", family, **sizes).model, ["w4a16"])


def test_modelopts_settings_in_a_file_of_their_own(groups, tmp_path):
    written = write_format(tmp_path, "modelopt_nvfp4")
    move_settings_to_modelopts_file(tmp_path)
    check(groups[1], tmp_path, written.model, ["nvfp4"])


def chosen_method(folder):
    return ModelConfig(str(folder), skip_tokenizer_init=True, dtype="bfloat16").quantization


def test_a_user_who_does_not_ask_for_narrows_gets_vllms_method(groups, tmp_path):
    write_format(tmp_path / "gptq", "gptq")
    write_gpt_oss(tmp_path / "gpt-oss", float_gpt_oss(num_hidden_layers=1))
    assert "gptq" in groups[1](chosen_method, tmp_path / "gptq")[0]
    assert groups[1](chosen_method, tmp_path / "gpt-oss") == ["gpt_oss_mxfp4"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_float_model_is_quantized_before_it_is_cut(groups, tmp_path, scheme):
    tiny_model("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=96).save_pretrained(tmp_path)
    names = [name for name in stored.stored_tensors(tmp_path) if "_proj" in name]
    want = float_logits(narrows.load_model(tmp_path, scheme=scheme, group_size=32, device="cpu", dtype="float32"))
    options = given(scheme=scheme, group_size=32)
    for layers, got in groups[2](check_model, tmp_path, IDS, dict.fromkeys(names, scheme), **options):
        assert layers == {name.removesuffix(".weight") for name in names}
        assert relative_error(torch.tensor(got), want) < (TOLERANCE if "fp8" in scheme else EXACT)


def parts_of_weights(folder, **options):
    with loaded_model(folder, **options) as model:
        return [{name: torch.as_tensor(part).tolist() for name, part in _scales(w)} for w in quantized_weights(model)]


def _scales(weight):
    return ((name, part) for name, part in weight.unpack().items() if name in ("zero_point", "group_scale"))


def test_zero_points(groups, tmp_path):
    tiny_model("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    (weights,) = groups[1](parts_of_weights, tmp_path, **given(scheme="w4a16", zero_points=True))
    assert ["zero_point" in parts for parts in weights] == [True] * 4


def test_a_layer_that_the_scheme_cannot_hold_stays_float(groups, tmp_path):
    tiny_model("qwen3", num_hidden_layers=1, intermediate_size=200).save_pretrained(tmp_path)
    ((layers, _),) = groups[1](
        check_model,
        tmp_path,
        IDS,
        {name: "mxfp4" for name in stored.stored_tensors(tmp_path) if "_proj" in name and "down" not in name},
        **given(scheme="mxfp4"),
    )
    assert len(layers) == 6


def test_a_saved_w4a8_model_comes_back_with_integer_group_scales(groups, tmp_path):
    """They are what the fast kernel needs, and the file holds only their products with the rows' scales."""
    model = tiny_model("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=256, hidden_size=256, head_dim=64)
    narrows.quantize_model(model.bfloat16(), "w4a8_dynamic", group_size=64).save_pretrained(tmp_path)
    assert "compressed-tensors" in (tmp_path / "config.json").read_text()
    for weights in groups[2](parts_of_weights, tmp_path):
        scales = [torch.tensor(parts["group_scale"]) for parts in weights]
        assert [bool(((scale == scale.round()) & (scale >= 1)).all()) for scale in scales] == [True] * 4


@pytest.mark.parametrize(
    ("name", "options", "schemes", "limit"),
    [
        ("compressed_w4a16", {"scheme": "w4a8_dynamic"}, ["w4a8_dynamic"], TOLERANCE),
        ("compressed_w4a8", {"scheme": "w4a16"}, ["w4a16"], EXACT),
        ("compressed_mxfp4", {"scheme": "mxfp4_fp8", "skip": "*.o_proj"}, ["mxfp4", "mxfp4_fp8"], TOLERANCE),
        ("fp8_block", {"scheme": "w8a16", "group_size": 32}, ["w8a16"], 0.02),
    ],
)
def test_a_scheme_converts_a_quantized_checkpoint(groups, tmp_path, name, options, schemes, limit):
    check(groups[2], tmp_path, write_format(tmp_path, name, "qwen3_moe").model, schemes, limit, **given(**options))


@pytest.mark.parametrize("how", ["files", "tensors"])
@pytest.mark.parametrize("name", ["gptq_desc_act", "awq", "modelopt_nvfp4"])
def test_a_reload(groups, tmp_path, name, how):
    folders = tmp_path / "a", tmp_path / "b"
    for folder in folders:
        write_format(folder, name, "qwen3" if "desc_act" in name else "qwen3_moe")
    for before, after, fresh in groups[2](reloaded, *folders, how):
        assert before != after == fresh


@pytest.mark.parametrize("scheme", SCHEMES)
def test_float_weights_replace_dummy_ones(groups, tmp_path, scheme):
    tiny_model("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    options = {"load_format": "dummy", **given(scheme=scheme)}
    ((before, after, fresh),) = groups[1](reloaded, tmp_path, tmp_path, "tensors", **options)
    assert before != after == fresh


@pytest.mark.parametrize(("name", "want"), [("awq", "w4a16"), ("modelopt_nvfp4", "nvfp4")])
def test_dummy_weights_get_the_checkpoints_scheme(groups, tmp_path, name, want):
    write_format(tmp_path, name)
    assert groups[1](dummy_schemes, tmp_path) == [[want]]


def gpt_oss():
    """As in the real ones, no size is a multiple of 128, and two ranks cut inside a group."""
    return float_gpt_oss(num_hidden_layers=1, hidden_size=96, intermediate_size=96)


@pytest.mark.parametrize(("size", "parallel"), [(1, False), (2, False), (2, True)], ids=["one", "sliced", "whole"])
def test_gpt_oss(groups, tmp_path, size, parallel):
    write_gpt_oss(tmp_path, model := gpt_oss())
    check(groups[size], tmp_path, model, ["mxfp4"], enable_expert_parallel=parallel)


def test_gpt_oss_with_fp8_activations_or_dummy_weights(groups, tmp_path):
    write_gpt_oss(tmp_path, model := gpt_oss())
    check(groups[1], tmp_path, model, ["mxfp4_fp8"], TOLERANCE, **given(scheme="mxfp4_fp8"))
    assert groups[1](dummy_schemes, tmp_path) == [["mxfp4"]]


@by_parallelism
def test_a_float_gpt_oss_and_one_that_narrows_saved(groups, tmp_path, parallel):
    (model := gpt_oss()).save_pretrained(tmp_path / "float")
    narrows.quantize_model(model, "mxfp4").save_pretrained(tmp_path / "saved")
    check(groups[2], tmp_path / "float", model, ["mxfp4"], enable_expert_parallel=parallel, **given(scheme="mxfp4"))
    check(groups[2], tmp_path / "saved", model, ["mxfp4"], enable_expert_parallel=parallel)


@pytest.mark.parametrize(("how", "mode"), [("files", "layerwise"), ("files", "direct"), ("tensors", "layerwise")])
@pytest.mark.parametrize("is_float", [False, True], ids=["mxfp4", "float"])
def test_a_reload_of_gpt_oss(groups, tmp_path, is_float, how, mode):
    folders = tmp_path / "a", tmp_path / "b"
    for folder in folders:
        gpt_oss().save_pretrained(folder) if is_float else write_gpt_oss(folder, gpt_oss())
    for before, after, fresh in groups[2](reloaded, *folders, how, mode):
        assert before != after == fresh


def test_a_missing_bias_of_gpt_oss_is_named(groups, tmp_path):
    write_gpt_oss(tmp_path, gpt_oss())
    stored.edit_tensors(tmp_path, {"model.layers.0.mlp.experts.gate_up_proj_bias": None})
    with pytest.raises(ValueError, match=r"not initialized.*w13_bias"):
        groups[1](logits, tmp_path, IDS)
