"""transformers' from_pretrained with a NarrowsConfig."""

import copy
import pickle
import weakref

import pytest
import torch
import transformers
from support.checkpoints import ascend_dynamic, edit_json, edit_tensors, same_weights, stored_tensors, write
from support.tiny_models import logits, tiny_model

import narrows
from narrows._ops.quant_config import QuantConfig

UP = "model.layers.1.mlp.up_proj.weight"


def from_pretrained(folder, scheme="w8a8_dynamic", auto=transformers.AutoModelForCausalLM, skip=(), **options):
    return auto.from_pretrained(folder, quantization_config=narrows.NarrowsConfig(scheme, skip=skip), **options)


@pytest.mark.filterwarnings("ignore:narrows cannot quantize")
@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("qwen2", "w4a8_dynamic"),
        ("gpt2", "w8a8_dynamic"),
        ("mixtral", "fp8_per_tensor"),
        ("granitemoe", "fp8_block"),
        ("hrm_text", "w8a8_dynamic"),
        ("zamba2", "fp8_per_channel"),
    ],
)
def test_equals_quantizing_in_memory(family, scheme, device, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path, max_shard_size="400KB")
    loaded = from_pretrained(tmp_path, scheme, device_map=device)
    narrows.quantize_model(model.to(device), scheme)
    assert repr(loaded) == repr(model)
    assert same_weights(loaded, model)
    assert torch.equal(logits(loaded), logits(model))


def test_the_result_generates_copies_and_saves(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    edit_tensors(tmp_path, {"mtp.fc.weight": torch.ones(2, 2)})
    model = from_pretrained(tmp_path, "w4a8_dynamic", skip="*.o_proj", dtype=torch.bfloat16)
    settings = model.config.quantization_config
    assert settings == narrows.NarrowsConfig.from_dict(settings.to_dict()) != narrows.NarrowsConfig("w4a8_dynamic")
    assert type(model.model.layers[0].self_attn.o_proj) is torch.nn.Linear
    assert model.generate(torch.tensor([[1, 2]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 5)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.save_pretrained(tmp_path, format="msmodelslim")
        assert same_weights(narrows.load_model(tmp_path, device="cpu"), model)
        assert "mtp.fc.weight" in stored_tensors(tmp_path)


def test_one_float_layer_is_in_memory_at_a_time(tmp_path, monkeypatch):
    tiny_model().bfloat16().save_pretrained(tmp_path)
    quantize, storages, alive = QuantConfig.quantize, [], []

    def watched(self, name, weight):
        storages.append(weakref.ref(weight.untyped_storage()))
        alive.append(sum(storage() is not None for storage in storages))
        return quantize(self, name, weight)

    monkeypatch.setattr(QuantConfig, "quantize", watched)
    from_pretrained(tmp_path, dtype=torch.float32)
    assert alive == [1] * 14


def test_another_head_may_be_new(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, auto=transformers.AutoModelForSequenceClassification)
    assert isinstance(model.model.layers[0].mlp.up_proj, narrows.nn.Linear)
    assert model(torch.tensor([[1, 2]])).logits.shape == (1, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"lacks {UP}"),
        ({"model.norm.weight": torch.ones(1)}, r"model.norm.weight has shape \(1,\)"),
        ({UP: torch.zeros(192, 128, dtype=torch.int8)}, f"{UP} has the type int8"),
        ({UP: torch.full((192, 128), torch.nan)}, "up_proj.*finite"),
        ({"model.layers.2.mlp.up_proj.weight": torch.ones(1)}, "holds model.layers.2"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, changes, message):
    tiny_model().save_pretrained(tmp_path)
    edit_tensors(tmp_path, changes)
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path)


def test_codes_are_never_taken_for_floats(tmp_path):
    write(tmp_path, lambda _layer: ascend_dynamic)
    (tmp_path / "quant_model_weights.safetensors").rename(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="already quantized"):
        from_pretrained(tmp_path)


class OtherName(str):
    """Equals no other string."""

    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__


def test_a_model_may_be_spread_over_devices(device, tmp_path):
    """accelerate takes two spellings of one device for two devices."""
    tiny_model("qwen2_moe", tie_word_embeddings=True).save_pretrained(tmp_path)
    first, second = (0, "cuda:0") if device == "cuda" else (torch.device("cpu"), OtherName("cpu"))
    names = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head")
    device_map = dict.fromkeys(names, first) | {"model.layers.1": second}
    want = logits(narrows.load_model(tmp_path, scheme="w8a8_dynamic", device=device))
    ours = narrows.load_model(tmp_path, scheme="w8a8_dynamic", device_map=device_map)
    for model in (ours, from_pretrained(tmp_path, device_map=device_map)):
        assert model.model.layers[1].mlp.experts._hf_hook.execution_device == second
        assert torch.equal(logits(model), want)
    ours.save_pretrained(tmp_path)
    assert torch.equal(logits(narrows.load_model(tmp_path, device=device)), want)


def test_offloading_is_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    device_map = {"model": "cpu", "lm_head": "disk"}
    with pytest.raises(ValueError, match="cannot offload"):
        from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path)
    with pytest.raises(ValueError, match="cannot offload"):
        narrows.load_model(tmp_path, device_map=device_map)


def test_a_bad_setting_is_refused_at_once():
    with pytest.raises(ValueError, match="int3"):
        narrows.NarrowsConfig("int3")
    with pytest.raises(ValueError, match="skip must be"):
        narrows.NarrowsConfig("w8a8_dynamic", skip=[1])


def test_minimax_m2_rotates_only_rotary_dim_channels(tmp_path):
    sizes = {"vocab_size": 258, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 32}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2, "num_experts_per_tok": 2}
    transformers.MiniMaxM2ForCausalLM(transformers.MiniMaxM2Config(**sizes)).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_theta=100.0, rotary_dim=16)
    from_pretrained(tmp_path).save_pretrained(tmp_path / "out")
    for model in (from_pretrained(tmp_path), narrows.load_model(tmp_path), narrows.load_model(tmp_path / "out")):
        torch.testing.assert_close(model.model.rotary_emb.inv_freq.cpu(), 100 ** -(torch.arange(8) / 8))
