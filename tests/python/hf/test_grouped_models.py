"""Whole models in the weight-only, FP4 and MXFP8 schemes, and from one scheme to another."""

import copy

import pytest
import torch
import transformers
from support.checkpoints import edit_tensors, linear_weights, same_weights
from support.generation import generate
from support.tiny_models import logits, relative_error, tiny_model
from support.weights import random_parts

import narrows
from narrows._hf._fused_group import shared_layers
from narrows._hf._fusion import fuse_projections
from narrows._hf.generation._generate import Generator
from narrows.nn._module import schemes_in


def with_real_weights(original, quantized):
    """A copy of the float model with the values of the quantized one."""
    model = copy.deepcopy(original)
    for name, module in quantized.named_modules():
        for part in getattr(module, "_WEIGHTS", ()):
            parameter = model.get_parameter(f"{name}.{part}")
            parameter.data = getattr(module, part).dequantize().to(parameter)
    return model


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"scheme": "w4a16", "group_size": 32, "zero_points": True}, 0.01),
        ({"scheme": "nvfp4", "quantize_head": True}, 0.01),
        ({"scheme": "fp8_block32"}, 0.08),
    ],
)
def test_every_way_to_quantize_and_a_save_give_one_model(options, limit, device, tmp_path):
    original = tiny_model("qwen2_moe", num_hidden_layers=1, num_experts_per_tok=4).half()
    original.save_pretrained(tmp_path / "float")
    model = narrows.quantize_model(copy.deepcopy(original).to(device), **options)
    assert shared_layers(model.model.layers[0].self_attn)
    assert ("model.layers.0.mlp.experts.down_proj.zero_point" in model.state_dict()) == ("zero_points" in options)
    assert relative_error(logits(model), logits(with_real_weights(original.float(), model))) < limit

    on_load = narrows.load_model(tmp_path / "float", device=device, **options)
    assert same_weights(on_load, model)
    settings = {"quantization_config": narrows.NarrowsConfig(**options), "device_map": device}
    assert same_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float", **settings), model)
    model.save_pretrained(tmp_path / "saved")
    loaded = narrows.load_model(tmp_path / "saved", device=device)
    assert loaded.dtype == torch.float16
    assert isinstance(loaded.model.layers[0].mlp.experts, narrows.nn.Experts)
    # `half` has also rounded the rotary frequencies of `model`, which a load computes anew.
    assert relative_error(logits(loaded), logits(on_load)) < 1e-3


def test_a_layer_that_the_groups_do_not_divide(tmp_path):
    model = tiny_model(intermediate_size=48, num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    message = "mlp.down_proj, which stay float: mxfp4 needs a multiple of 32 input features"
    with pytest.warns(UserWarning, match=message):
        loaded = narrows.load_model(tmp_path, scheme="mxfp4", device="cpu")
    with pytest.warns(UserWarning, match=message):
        assert same_weights(narrows.quantize_model(model, "mxfp4"), loaded)
    down = narrows.quantize_model(model, "w4a16", zero_points=True).model.layers[0].mlp.down_proj
    assert down.state_dict().keys() == {"values", "scale"}


@pytest.mark.parametrize("is_shared", [True, False])
def test_layers_share_a_gemm_only_if_they_share_their_activation_order(is_shared, device):
    original = tiny_model(num_hidden_layers=1).to(device)
    model = copy.deepcopy(original)
    attention = model.model.layers[0].self_attn
    for shift, name in enumerate(("q_proj", "k_proj", "v_proj")):
        parts = random_parts("w4a16-order-32", getattr(attention, name).weight.shape, device)
        parts["group_index"] = parts["group_index"].roll(0 if is_shared else shift)
        setattr(attention, name, narrows.nn.Linear(narrows.pack_weight(**parts)))
    fuse_projections(model)
    assert bool(shared_layers(attention)) == is_shared
    assert relative_error(logits(model), logits(with_real_weights(original, model))) < 0.01


@pytest.mark.parametrize(("family", "scheme"), [("qwen3", "w4a16"), ("qwen3_moe", "mxfp4")])
def test_generation_follows_the_model(family, scheme, device):
    model = tiny_model(family, **{"num_experts_per_tok": 4} if "moe" in family else {})
    narrows.quantize_model(model.to(device, torch.float16 if device == "cuda" else torch.float32), scheme)
    result = generate(Generator(model, None, compile=False), torch.arange(5, device=device)[None], 3, min_new_tokens=3)
    assert result.is_static
    assert relative_error(result.logits, model(result.sequence).logits[0, 4:-1]) < 0.01


def test_a_scheme_requantizes_the_quantized_layers_of_a_checkpoint(device, tmp_path):
    stored = narrows.quantize_model(tiny_model("qwen2_moe", num_hidden_layers=1), "mxfp4", skip="o_proj")
    stored.save_pretrained(tmp_path)
    same = narrows.load_model(tmp_path, scheme="mxfp4_fp8", skip="shared_expert", device=device)
    block = same.model.layers[0]
    assert (schemes_in(block.self_attn), schemes_in(block.mlp.experts)) == (["mxfp4_fp8"], ["mxfp4_fp8"])
    assert schemes_in(block.mlp.shared_expert) == ["mxfp4"]
    assert type(block.self_attn.o_proj) is type(same.lm_head) is torch.nn.Linear
    for name, weight in linear_weights(stored).items():
        assert torch.equal(linear_weights(same)[name].dequantize().cpu(), weight.dequantize())

    other = narrows.load_model(tmp_path, scheme="w8a8_dynamic", quantize_head=True, device=device)
    assert schemes_in(other) == schemes_in(other.lm_head) == ["w8a8_dynamic"]
    got, want = (model.model.layers[0].mlp.experts.down_proj.dequantize().cpu() for model in (other, stored))
    assert relative_error(got, want) < 0.01


def test_zero_biases_that_the_architecture_lacks_are_dropped(tmp_path):
    narrows.quantize_model(tiny_model(num_hidden_layers=1), "w4a16").save_pretrained(tmp_path)
    biases = {"mlp.down_proj": torch.zeros(128), "self_attn.o_proj": torch.ones(128)}
    edit_tensors(tmp_path, {f"model.layers.0.{name}.bias": bias for name, bias in biases.items()})
    block = narrows.load_model(tmp_path, device="cpu").model.layers[0]
    assert block.mlp.down_proj.bias is None
    assert block.self_attn.o_proj.bias.eq(1).all()
