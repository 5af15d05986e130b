"""save_pretrained on quantized models, read back by narrows and by the compressed-tensors library."""

import copy
import json
import pickle

import pytest
import torch
from support.checkpoints import (
    ascend_static,
    ascend_w4a8,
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
        ("gpt_oss", (), "model.layers.0.mlp.experts.gate_up_proj"),
    ],
)
def test_each_family_is_saved_under_its_own_names(family, skip, name, tmp_path):
    model = quantized(family=family, skip=skip)
    model.save_pretrained(tmp_path)
    assert name in stored_tensors(tmp_path)
    assert ("lm_head.weight" in stored_tensors(tmp_path)) != model.config.tie_word_embeddings
    assert torch.equal(logits(narrows.load_model(tmp_path, device="cpu")), logits(model))


def test_grouped_w4a8_keeps_its_codes_in_compressed_tensors(tmp_path):
    model = quantized("w4a8_dynamic")
    model.save_pretrained(tmp_path)
    loaded = linear_weights(narrows.load_model(tmp_path, device="cpu"))
    for name, weight in linear_weights(model).items():
        assert torch.equal(loaded[name].unpack()["values"], weight.unpack()["values"])
        assert relative_error(loaded[name].dequantize(), weight.dequantize()) < 1e-6


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_compressed_tensors_library_reads_the_same_weights(scheme, tmp_path):
    model = narrows.quantize_model(tiny_model("qwen2", intermediate_size=256), scheme, skip=["*.o_proj", "*.v_proj"])
    narrows.quantize_model(model, "w4a8_dynamic", group_size=None, skip="*.o_proj").save_pretrained(tmp_path)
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


def test_added_biases_are_kept_with_a_warning_in_compressed_tensors(tmp_path):
    write(tmp_path / "in", lambda _layer: ascend_static, extra={"model.norm.bias": torch.randn(128)})
    model = narrows.load_model(tmp_path / "in", device="cpu")
    with pytest.warns(UserWarning, match="the architecture has no .*bias"):
        model.save_pretrained(tmp_path / "out", format="compressed-tensors")
    assert same_weights(narrows.load_model(tmp_path / "out", device="cpu"), model)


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
