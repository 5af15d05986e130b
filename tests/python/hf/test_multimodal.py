"""Models that take images: the tower loads, runs and is saved."""

import pytest
import torch
import transformers
from support.checkpoints import edit_tensors, linear_weights, same_weights, stored_tensors
from support.multimodal import FAMILIES, image_logits, multimodal_model
from support.tiny_models import logits, relative_error

import narrows


def load(folder, scheme=None, **options):
    return narrows.load_model(folder, scheme=scheme, **{"device": "cpu", **options})


@pytest.mark.parametrize("family", FAMILIES)
def test_the_image_reaches_the_model_and_a_save_keeps_every_tensor(family, device, tmp_path):
    model = multimodal_model(family)
    model.save_pretrained(tmp_path)
    before, want = stored_tensors(tmp_path), image_logits(model)
    assert relative_error(image_logits(model, seed=1), want) > 0.1

    loaded = load(tmp_path, "w8a8_dynamic", device=device)
    assert relative_error(image_logits(loaded), want) < 0.05
    assert all("language_model" in name for name in linear_weights(loaded))
    assert loaded.num_parameters() == model.num_parameters()
    assert same_weights(loaded, narrows.quantize_model(model.to(device), "w8a8_dynamic"))

    loaded.save_pretrained(tmp_path)
    after = stored_tensors(tmp_path)
    for name, tensor in before.items():
        assert tensor.ndim == 3 if name not in after else after[name].dtype == torch.int8 or after[name].equal(tensor)
    assert torch.equal(image_logits(load(tmp_path, device=device)), image_logits(loaded))


@pytest.mark.parametrize("pattern", ["language_model.model.layers.0.*", "model.language_model.layers.0.*"])
def test_skip_takes_the_names_in_the_files_and_in_the_model(tmp_path, pattern):
    model = multimodal_model("llava")
    model.save_pretrained(tmp_path)
    assert "language_model.model.layers.0.mlp.up_proj.weight" in stored_tensors(tmp_path)
    for each in (
        load(tmp_path, "w8a8_dynamic", skip=pattern),
        narrows.quantize_model(model, "w8a8_dynamic", skip=pattern),
    ):
        assert {name.split(".")[3] for name in linear_weights(each)} == {"1"}


def test_a_checkpoint_without_its_tower_is_a_text_model_and_one_with_part_of_it_is_refused(tmp_path):
    model = multimodal_model("qwen3_5")
    model.save_pretrained(tmp_path)
    tower = [name for name in stored_tensors(tmp_path) if "visual" in name]
    edit_tensors(tmp_path, {tower[0]: None})
    with pytest.raises(ValueError, match=f"lacks {tower[0]}"):
        load(tmp_path)
    edit_tensors(tmp_path, dict.fromkeys(tower))
    load(tmp_path).save_pretrained(tmp_path)
    assert relative_error(logits(load(tmp_path)), logits(model)) < 1e-5


@pytest.mark.parametrize("family", ["qwen3_5", "llama4"])
def test_a_model_that_was_loaded_as_text_alone_still_saves_the_tower(family, tmp_path):
    multimodal_model(family).save_pretrained(tmp_path / "in")
    settings = narrows.NarrowsConfig("w8a8_dynamic")
    text = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "in", quantization_config=settings)
    assert type(text).__name__.endswith("ForCausalLM")
    text.save_pretrained(tmp_path / "out")
    assert same_weights(load(tmp_path / "out"), load(tmp_path / "in", "w8a8_dynamic"))
