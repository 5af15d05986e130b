"""save_pretrained on quantized models, read back by narrows and by the compressed-tensors library."""

import copy
import json
import pickle
from functools import partial

import pytest
import torch
import transformers.integrations.compressed_tensors
from support.checkpoints import (
    ascend_dynamic,
    ascend_static,
    ascend_w4a8,
    edit_json,
    edit_tensors,
    library_model,
    linear_weights,
    same_weights,
    stored_tensors,
    write,
)
from support.tiny_models import SCHEMES, logits, relative_error, tiny_model

import narrows

EXACT = [
    *(("compressed-tensors", scheme) for scheme in SCHEMES if scheme != "w4a8_dynamic"),
    *(("msmodelslim", scheme) for scheme in ("w8a8_dynamic", "w4a8_dynamic", "fp8_per_channel")),
]


def quantized(scheme="w8a8_dynamic", family="qwen2", **options):
    return narrows.quantize_model(tiny_model(family), scheme, **options)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("format", "scheme"), EXACT)
def test_a_saved_model_loads_with_the_same_bits(format, scheme, device, tmp_path):
    model = narrows.quantize_model(tiny_model("qwen2_moe").to(device).bfloat16(), scheme)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path, format=format, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*-of-*.safetensors"))) > 2
    loaded = narrows.load_model(tmp_path, device=device)
    assert same_weights(loaded, model)
    assert loaded.generation_config.max_new_tokens == 7


@pytest.mark.filterwarnings("ignore:narrows cannot quantize")
@pytest.mark.parametrize(
    ("family", "skip", "name"),
    [
        ("qwen2", "*.down_proj", "model.layers.0.mlp.up_proj.weight_scale"),
        ("gpt2", (), "transformer.h.0.attn.c_attn.weight_scale"),
        ("mixtral", "*.0.mlp.experts", "model.layers.1.block_sparse_moe.experts.2.w3.weight_scale"),
        ("granitemoe", (), "model.layers.1.block_sparse_moe.experts.2.up_proj.weight_scale"),
        ("gpt_oss", "*.0.mlp.experts", "model.layers.1.mlp.experts.3.up_proj.bias"),
    ],
)
def test_each_family_is_saved_under_its_own_names(family, skip, name, tmp_path):
    model = quantized(family=family, skip=skip)
    model.save_pretrained(tmp_path)
    assert name in stored_tensors(tmp_path)
    assert ("lm_head.weight" in stored_tensors(tmp_path)) != model.config.tie_word_embeddings
    assert torch.equal(logits(narrows.load_model(tmp_path, device="cpu")), logits(model))


def test_grouped_w4a8_keeps_its_codes_and_its_integer_scales_in_compressed_tensors(tmp_path):
    model = quantized("w4a8_dynamic")
    model.save_pretrained(tmp_path)
    loaded = linear_weights(narrows.load_model(tmp_path, device="cpu"))
    for name, weight in linear_weights(model).items():
        assert torch.equal(loaded[name].unpack()["values"], weight.unpack()["values"])
        assert set(loaded[name].unpack()["group_scale"].unique().tolist()) <= set(range(1, 17))
        assert loaded[name].nbytes == weight.nbytes
        assert relative_error(loaded[name].dequantize(), weight.dequantize()) < 1e-6


@pytest.mark.parametrize(
    ("scheme", "second"),
    [*((scheme, None) for scheme in SCHEMES), ("w4a8_dynamic", "w4a8_dynamic"), ("fp8_block", "w4a8_dynamic")],
)
def test_the_compressed_tensors_library_reads_the_same_weights(scheme, second, tmp_path):
    model = narrows.quantize_model(tiny_model("qwen2", intermediate_size=256), scheme, skip=["*.o_proj", "*.v_proj"])
    if second:
        narrows.quantize_model(model, second, group_size=None, skip="*.o_proj")
    model.save_pretrained(tmp_path)
    theirs = library_model(tmp_path)
    for name, weight in linear_weights(model).items():
        assert relative_error(theirs.get_submodule(name).weight, weight.dequantize()) < 1e-6
    assert relative_error(logits(theirs), logits(model)) < 0.05


def test_the_compressed_tensors_library_reads_packed_experts(tmp_path):
    model = narrows.quantize_model(tiny_model("mixtral"), "w4a8_dynamic", group_size=64)
    model.save_pretrained(tmp_path)
    ours, theirs = (each.model.layers[1].mlp.experts for each in (model, library_model(tmp_path)))
    assert relative_error(theirs.gate_up_proj, ours.gate_up_proj.dequantize()) < 1e-6


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_msmodelslim_is_written_back_as_it_came(tmp_path, dtype):
    def encoder_of(layer):
        if "self_attn" in layer:
            return lambda w, bias: ascend_static(w, bias, as_bits=dtype != "bfloat16")
        return lambda w, _bias: ascend_w4a8(w, group=64)

    write(tmp_path / "in", encoder_of, extra={"model.norm.bias": torch.randn(128)})
    narrows.load_model(tmp_path / "in", dtype=dtype).save_pretrained(tmp_path / "out")
    old, new = (stored_tensors(tmp_path / name) for name in ("in", "out"))
    kinds = [json.loads((tmp_path / name / "quant_model_description.json").read_text()) for name in ("in", "out")]
    assert new.keys() == old.keys()
    for name, tensor in new.items():
        assert kinds[1][name] == kinds[0][name]
        if name.endswith("scale_bias"):
            want = old[name] if "down_proj" in name else old[name].sum(1, keepdim=True)
            torch.testing.assert_close(tensor, want)
        elif kinds[0][name] != "FLOAT":
            assert torch.equal(tensor, old[name].to(tensor.dtype))
            assert tensor.dtype == old[name].dtype or name.endswith("input_offset")


def test_added_biases_are_refused_in_compressed_tensors(tmp_path):
    write(tmp_path / "in", lambda _layer: ascend_static, extra={"model.norm.bias": torch.randn(128)})
    model = narrows.load_model(tmp_path / "in", device="cpu")
    with pytest.raises(ValueError, match=r"cannot hold .*bias.*write msmodelslim"):
        model.save_pretrained(tmp_path / "out", format="compressed-tensors")
    assert not stored_tensors(tmp_path / "out")


def test_static_scales_and_a_heads_rotation_are_saved_again(tmp_path):
    write(tmp_path, lambda _layer: partial(ascend_dynamic, kind="W8A8_MIX"), extra={"rot.weight": torch.randn(8, 8)})
    before, model = stored_tensors(tmp_path), narrows.load_model(tmp_path, device="cpu")
    with pytest.raises(ValueError, match=r"no place for .*deq_scale.*new folder"):
        model.save_pretrained(tmp_path, format="compressed-tensors")
    model.save_pretrained(tmp_path)
    after = stored_tensors(tmp_path)
    assert all(torch.equal(after[name].double(), tensor.double()) for name, tensor in before.items())
    assert json.loads((tmp_path / "quant_model_description.json").read_text())["model_quant_type"] == "W8A8_MIX"
    assert same_weights(narrows.load_model(tmp_path, device="cpu"), model)


def test_a_copy_saves_its_own_weights(tmp_path):
    model = quantized()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.model.norm.weight.data += 1
        twin.save_pretrained(tmp_path)
        assert same_weights(narrows.load_model(tmp_path, device="cpu"), twin)


def test_saving_replaces_a_checkpoint_and_keeps_other_files(tmp_path):
    quantized().save_pretrained(tmp_path, format="msmodelslim", max_shard_size=10**5)
    (tmp_path / "tokenizer.json").write_text("{}")
    quantized().save_pretrained(tmp_path)
    assert files_in(tmp_path).keys() == {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def with_layer(weight):
    model = quantized()
    model.model.layers[1].mlp.up_proj = narrows.nn.Linear(weight)
    return model


@pytest.mark.parametrize(
    ("make_model", "format", "message"),
    [
        (lambda: quantized("fp8_block"), "msmodelslim", "the msmodelslim format cannot hold fp8_block"),
        (quantized, "gguf", "format must be compressed-tensors or msmodelslim"),
        (
            lambda: with_layer(narrows.quantize_weight(torch.randn(96, 128), "w8a8_dynamic")),
            None,
            r"would not load: .*up_proj.weight has shape \(96, 128\)",
        ),
        (
            lambda: with_layer(narrows.quantize_weight(torch.randn(384, 128), "fp8_block").shard("column", 1, 2)),
            None,
            "cannot hold .*up_proj: its scales change inside a block",
        ),
    ],
)
def test_a_failed_save_leaves_the_folder_as_it_was(tmp_path, make_model, format, message):
    quantized().save_pretrained(tmp_path)
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match=message):
        make_model().save_pretrained(tmp_path, format=format, max_shard_size=10**5)
    assert files_in(tmp_path) == before


def quantize_inner_model(model):
    narrows.quantize_model(model.model, "w8a8_dynamic")


def quantize_one_block(model):
    narrows.quantize_model(model.model.layers[1], "fp8_block")


def pack_one_layer(model):
    mlp = model.model.layers[0].mlp
    mlp.up_proj = narrows.nn.Linear(narrows.quantize_weight(mlp.up_proj.weight, "w8a8_dynamic"))


@pytest.mark.parametrize("change", [quantize_inner_model, quantize_one_block, pack_one_layer])
def test_a_model_that_narrows_never_saw_whole_is_saved_quantized(change, tmp_path):
    model = tiny_model()
    change(model)
    model.save_pretrained(tmp_path)
    assert same_weights(narrows.load_model(tmp_path, device="cpu"), model)


def without_a_block():
    model = quantized()
    del model.model.layers[1]
    return model


def with_a_bad_generation_config():
    model = quantized()
    model.generation_config.max_new_tokens = -1
    return model


def with_another_limit():
    model = quantized(family="qwen3_moe")
    model.model.layers[0].mlp.experts.swiglu_limit = 3.0
    return model


@pytest.mark.parametrize(
    "make_model",
    [lambda: quantized(family="llama").model, without_a_block, with_a_bad_generation_config, with_another_limit],
)
def test_what_would_not_load_is_refused_before_anything_is_written(make_model, tmp_path):
    with pytest.raises(ValueError, match="would not load"):
        make_model().save_pretrained(tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("scheme", [None, "w8a8_dynamic"])
def test_prediction_heads_outlive_the_files_that_they_came_from(scheme, tmp_path):
    tiny_model("qwen2").save_pretrained(tmp_path / "in")
    names = ("model.layers.2.eh_proj.weight", "model.layers.2.mlp.experts.0.up_proj.weight", "mtp.fc.weight")
    extra = {name: torch.randn(4, 8).half() for name in names}
    edit_tensors(
        tmp_path / "in", extra | {"lm_head.weight": stored_tensors(tmp_path / "in")["model.embed_tokens.weight"]}
    )
    before = stored_tensors(tmp_path / "in").keys()
    model = narrows.load_model(tmp_path / "in", scheme=scheme, device="cpu")
    (tmp_path / "in/model.safetensors").write_bytes(b"")
    model.save_pretrained(tmp_path / "in")
    narrows.load_model(tmp_path / "in", device="cpu").save_pretrained(tmp_path / "out")
    after = stored_tensors(tmp_path / "out")
    assert {name for name in after if not name.endswith("_scale")} == before
    assert all(after[name].equal(tensor) and after[name].dtype == torch.float16 for name, tensor in extra.items())


@pytest.mark.parametrize("format", ["compressed-tensors", "msmodelslim"])
def test_a_quantized_prediction_head_keeps_its_codes(format, tmp_path):
    written = write(tmp_path / "in", lambda _layer: ascend_dynamic, family="llama")
    edit_json(tmp_path / "in/config.json", num_hidden_layers=1, num_nextn_predict_layers=1)
    narrows.load_model(tmp_path / "in").save_pretrained(tmp_path / "out", format=format)
    name = "model.layers.1.mlp.up_proj.weight"
    assert torch.equal(narrows.load_weights(tmp_path / "out", device="cpu")[name].dequantize(), written.real[name])


def test_a_float_model_replaces_another_format_and_stays_readable_by_transformers(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "in")
    model = narrows.load_model(tmp_path / "in", device="cpu")
    quantized().save_pretrained(tmp_path / "out", format="msmodelslim")
    state = {name: tensor + 1 for name, tensor in model.state_dict().items()}
    model.save_pretrained(tmp_path / "out", state_dict=state)
    model.save_pretrained(tmp_path / "out", is_main_process=False)
    assert files_in(tmp_path / "out").keys() == files_in(tmp_path / "in").keys()
    model.load_state_dict(state)
    assert same_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)


def test_an_interrupted_save_of_a_float_model_leaves_the_old_one(tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path)
    model, before = narrows.load_model(tmp_path, device="cpu"), files_in(tmp_path)

    def interrupt(*_arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("narrows.checkpoint._format.FloatWriter.describe", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.half().save_pretrained(tmp_path)
    assert files_in(tmp_path) == before


def test_a_save_removes_old_weights_under_a_name_of_their_own(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "own.safetensors")
    edit_json(tmp_path / "config.json", transformers_weights="own.safetensors")
    (tmp_path / "other.safetensors").touch()
    narrows.load_model(tmp_path, scheme="w8a8_dynamic", device="cpu").save_pretrained(tmp_path)
    assert {path.stem for path in tmp_path.glob("*.safetensors")} == {"model", "other"}


def test_a_save_beside_mistrals_own_weights_is_refused(tmp_path):
    (tmp_path / "consolidated.safetensors").touch()
    with pytest.raises(ValueError, match=r"holds consolidated\.safetensors, which vLLM would read"):
        narrows.quantize_model(tiny_model(), "w8a8_dynamic").save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["consolidated.safetensors"]
