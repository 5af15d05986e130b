"""`quantize_head`, by every route to a quantized model."""

import json

import pytest
import torch
import transformers
from support.checkpoints import library_model, same_weights, stored_tensors
from support.tiny_models import byte_tokenizer, logits, relative_error, tiny_model

import narrows

SCHEME = "w8a8_dynamic"


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "zamba2", "modernbert-decoder"])
@pytest.mark.filterwarnings("ignore:narrows cannot quantize")
def test_every_route_gives_the_same_model_and_leaves_the_embeddings_float(family, tmp_path, run):
    model, source = tiny_model(family), tmp_path / "float"
    model.save_pretrained(source)
    want, embeddings = logits(model), model.get_input_embeddings().weight.clone()
    narrows.quantize_model(model, SCHEME, quantize_head=True).tie_weights()
    assert isinstance(model.get_output_embeddings(), narrows.nn.Linear)
    assert torch.equal(model.get_input_embeddings().weight, embeddings)
    assert relative_error(logits(model), want) < 0.05

    settings = narrows.NarrowsConfig(SCHEME, quantize_head=True)
    twins = [
        model,
        narrows.load_model(source, scheme=SCHEME, quantize_head=True, device="cpu"),
        transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=settings),
    ]
    folders = [tmp_path / str(index) for index in range(4)]
    for twin, folder in zip(twins, folders, strict=False):
        assert same_weights(twin, model)
        twin.save_pretrained(folder)
    assert run("quantize", source, folders[3], "--scheme", SCHEME, "--quantize-head", "--device", "cpu")[0] == 0
    for folder in folders:
        config = json.loads((folder / "config.json").read_text())
        assert config["tie_word_embeddings"] is False
        assert len(config["quantization_config"]["config_groups"]["group_0"]["targets"]) > 1
        assert same_weights(narrows.load_model(folder, device="cpu"), model)


@pytest.mark.parametrize("scheme", ["w4a8_dynamic", "fp8_per_channel"])
def test_the_compressed_tensors_library_reads_a_head_that_was_tied(scheme, tmp_path):
    model = narrows.quantize_model(tiny_model("qwen2", intermediate_size=256), scheme, quantize_head=True)
    model.save_pretrained(tmp_path)
    theirs = library_model(tmp_path)
    assert relative_error(theirs.lm_head.weight, model.lm_head.weight.dequantize()) < 1e-6
    assert torch.equal(theirs.model.embed_tokens.weight, model.model.embed_tokens.weight)


def test_a_multimodal_models_head(tmp_path, run):
    text = tiny_model("qwen3").config.to_dict() | {"model_type": "gemma3_text", "tie_word_embeddings": True}
    del text["rope_parameters"]
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision | {"image_size": 32})
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "float")
    model = narrows.load_model(tmp_path / "float", scheme=SCHEME, quantize_head=True, device="cpu")
    model.save_pretrained(tmp_path / "saved")
    assert run("quantize", tmp_path / "float", tmp_path / "written", "--scheme", SCHEME, "--quantize-head")[0] == 0
    for folder in (tmp_path / "saved", tmp_path / "written"):
        assert stored_tensors(folder)["language_model.lm_head.weight"].dtype == torch.int8
        assert json.loads((folder / "config.json").read_text())["text_config"]["tie_word_embeddings"] is False
        assert same_weights(narrows.load_model(folder, device="cpu"), model)


def test_a_second_call_gives_the_head_another_scheme(tmp_path, device):
    model = narrows.quantize_model(tiny_model("qwen2").to(device), "w4a8_dynamic")
    narrows.quantize_model(model, SCHEME, quantize_head=True).save_pretrained(tmp_path, format="msmodelslim")
    assert (model.lm_head.weight.scheme, model.model.layers[0].mlp.up_proj.weight.scheme) == (SCHEME, "w4a8_dynamic")
    assert same_weights(narrows.load_model(tmp_path, device=device), model)


def test_a_head_that_the_user_untied_is_saved_untied(tmp_path):
    model = tiny_model("qwen2")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    narrows.quantize_model(model, SCHEME).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] is False
    assert same_weights(narrows.load_model(tmp_path, device="cpu"), model)


def test_a_head_that_is_skipped_or_read_as_a_tensor_stays_tied():
    skipped = narrows.quantize_model(tiny_model("qwen2"), SCHEME, quantize_head=True, skip="lm_head")
    patched = tiny_model("qwen2")
    patched.__class__ = type("Reader", (type(patched),), {"peek": lambda self: self.lm_head.weight.sum()})
    with pytest.warns(UserWarning, match="cannot quantize lm_head"):
        narrows.quantize_model(patched, SCHEME, quantize_head=True)
    for model in (skipped, patched):
        assert model.config.tie_word_embeddings
        assert model.lm_head.weight is model.model.embed_tokens.weight


def test_the_option_needs_a_head_and_a_scheme(tmp_path, run):
    with pytest.raises(ValueError, match="no output head"):
        narrows.quantize_model(tiny_model().model, SCHEME, quantize_head=True)
    with pytest.raises(ValueError, match="quantize_head needs a scheme"):
        narrows.load_model(tmp_path, quantize_head=True)
    assert "needs a --scheme" in run("generate", tmp_path, "Hello", "--quantize-head")[2]


def test_perplexity_compares_with_the_float_head(tmp_path, run):
    model, tokenizer, text = tiny_model("qwen2", initializer_range=0.1), byte_tokenizer(), "The sky is blue because"
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "text").write_text(text)
    options = ("--scheme", "w4a8_dynamic", "--quantize-head", "--device", "cpu")
    status, out, _ = run("perplexity", tmp_path, tmp_path / "text", *options)
    assert status == 0
    ids = torch.tensor([tokenizer(text)["input_ids"]])
    want = model(ids).logits[0, :-1].log_softmax(-1)
    got = narrows.quantize_model(model, "w4a8_dynamic", quantize_head=True)(ids).logits[0, :-1].log_softmax(-1)
    divergence = (want.exp() * (want - got)).sum(-1).mean().item()
    assert float(out.splitlines()[-1].split()[2]) == pytest.approx(divergence, rel=0.01)
