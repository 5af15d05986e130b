"""Routed experts, however a checkpoint stores them and whatever their activation."""

import pickle

import pytest
import torch
import transformers
from support.checkpoints import edit_tensors, same_weights, stored_tensors
from support.multimodal import multimodal_model
from support.tiny_models import logits, relative_error, tiny_model

import narrows

GEMMA4 = {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 32}
NEMOTRON = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}
NEMOTRON |= {"vocab_size": 258, "hidden_size": 64, "moe_shared_expert_intermediate_size": 32, "num_attention_heads": 4}
# Each token takes every expert, so that no choice flips. With 2I = H, gate_up_proj is square.
MODELS = {
    "qwen3_vl_moe": lambda: multimodal_model("qwen3_vl_moe"),
    "llama4": lambda: multimodal_model("llama4"),
    "gemma4": lambda: multimodal_model("gemma4", **GEMMA4),
    "mixtral with GELU": lambda: tiny_model("mixtral", hidden_act="gelu", num_local_experts=2),
}


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def with_strong_experts(model):
    for experts in experts_of(model):
        for parameter in experts.parameters():
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def restack(folder, layout, is_transposed):
    changes = {}
    for name, tensor in stored_tensors(folder).items():
        experts, _, parameter = name.rpartition(".")
        if experts.endswith(".experts") and layout == "transposed":
            changes[name] = tensor.mT
        elif experts.endswith(".experts") and layout == "one by one":
            layers = ("gate_proj", "up_proj") if parameter == "gate_up_proj" else ("down_proj",)
            changes[name] = None
            for index, matrix in enumerate(tensor.mT if is_transposed else tensor):
                pieces = zip(layers, matrix.chunk(len(layers)), strict=True)
                changes |= {f"{experts}.{index}.{layer}.weight": piece for layer, piece in pieces}
    edit_tensors(folder, changes)


@pytest.mark.parametrize("layout", ["as saved", "transposed", "one by one"])
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "llama4", "gemma4"])
def test_each_layout_loads_alike_and_is_saved_as_it_came(family, layout, tmp_path):
    model = with_strong_experts(MODELS[family]())
    model.save_pretrained(tmp_path / "in")
    restack(tmp_path / "in", layout, family == "llama4")
    loaded = narrows.load_model(tmp_path / "in", device="cpu")
    assert same_weights(loaded, model)
    loaded.save_pretrained(tmp_path / "out")
    old, new = (stored_tensors(tmp_path / name) for name in ("in", "out"))
    assert new.keys() == old.keys()
    assert all(new[name].equal(old[name]) for name in old)

    options = {"scheme": "fp8_per_tensor", "skip": "*.layers.0.*experts"}
    narrows.quantize_model(model, **options)
    assert same_weights(narrows.load_model(tmp_path / "in", device="cpu", **options), model)
    settings = narrows.NarrowsConfig(**options)
    auto = transformers.AutoModelForImageTextToText
    assert same_weights(auto.from_pretrained(tmp_path / "in", quantization_config=settings), model)


@pytest.mark.parametrize("family", [*MODELS, "nemotron_h"])
@torch.no_grad()
def test_quantized_experts_keep_their_activation(family, device, tmp_path):
    if family == "nemotron_h":
        config = transformers.NemotronHConfig(layers_block_type=["moe", "attention"], num_key_value_heads=4, **NEMOTRON)
        model = transformers.NemotronHForCausalLM(config).eval()
    else:
        model = MODELS[family]()
    with_strong_experts(model).to(device)
    x, ids, weights = (
        torch.randn(6, model.config.get_text_config().hidden_size),
        torch.randint(2, (6, 2)),
        torch.rand(6, 2),
    )
    # Llama 4 gives each expert its own rows, which are zero for the tokens that did not choose it.
    inputs = [tensor.to(device) for tensor in ([x * ids[:, :1]] if family == "llama4" else [x, ids, weights])]
    want = experts_of(model)[0](*inputs)
    narrows.quantize_model(model, "w8a8_dynamic").save_pretrained(tmp_path)
    for each in (model, pickle.loads(pickle.dumps(model)), narrows.load_model(tmp_path, device=device)):
        experts = experts_of(each)[0]
        assert not list(experts.parameters())
        assert isinstance(experts, narrows.nn.Experts) == (family != "nemotron_h")
        assert relative_error(experts(*inputs), want) < 0.03


@pytest.mark.parametrize(
    ("family", "pattern"), [("qwen3_moe", "*.experts.*.down_proj"), ("mixtral", "*.experts.{0-3}.w2")]
)
def test_skip_takes_single_layers_of_experts(family, pattern, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    whole = narrows.load_model(tmp_path, scheme="w8a8_dynamic", device="cpu")
    loaded = narrows.load_model(tmp_path, scheme="w8a8_dynamic", skip=pattern, device="cpu")
    assert same_weights(loaded, narrows.quantize_model(model, "w8a8_dynamic", skip=pattern))
    expert = experts_of(model)[1].get_submodule("2")
    assert (type(expert.up_proj), type(expert.down_proj)) == (narrows.nn.Linear, torch.nn.Linear)
    assert relative_error(logits(model), logits(whole)) < 0.02
    assert same_weights(narrows.quantize_model(model, "w8a8_dynamic"), whole)


@pytest.mark.parametrize("skip", [(), "*.experts.1.up_proj"])
@torch.no_grad()
def test_gpt_oss_keeps_its_biases_its_limit_and_its_alternating_rows(skip, device, tmp_path):
    model = tiny_model("gpt_oss", num_hidden_layers=1)
    for parameter in experts_of(model)[0].parameters():
        parameter.normal_(std=0.3 if parameter.ndim == 3 else 3)
    model.save_pretrained(tmp_path / "float")
    inputs = [each.to(device) for each in (torch.randn(6, 128), torch.randint(4, (6, 2)), torch.rand(6, 2))]
    want = experts_of(model.to(device))[0](*inputs)
    options = {"scheme": "w8a8_dynamic", "skip": skip}
    narrows.quantize_model(model, **options).save_pretrained(tmp_path / "saved")
    experts, settings = experts_of(model)[0], narrows.NarrowsConfig(**options)
    assert isinstance(experts, narrows.nn.Experts) == (not skip)
    assert relative_error(experts(*inputs), want) < 0.02
    for other in (
        narrows.load_model(tmp_path / "float", device=device, **options),
        narrows.load_model(tmp_path / "saved", device=device),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=settings).to(device),
    ):
        assert torch.equal(experts_of(other)[0](*inputs), experts(*inputs))
    edit_tensors(tmp_path / "saved", {"model.layers.0.mlp.experts.2.up_proj.bias": None})
    with pytest.raises(ValueError, match=r"lacks model.layers.0.mlp.experts.2.up_proj.bias"):
        narrows.load_model(tmp_path / "saved", device=device)


@torch.no_grad()
def test_calibrated_gpt_oss_experts_keep_their_biases():
    model = with_strong_experts(tiny_model("gpt_oss", num_hidden_layers=1, num_experts_per_tok=4))
    want, bias = logits(model), experts_of(model)[0].down_proj_bias.clone()
    narrows.quantize_model(model, "w8a8_dynamic", calibration=torch.randint(256, (4, 128)), calibration_device="cpu")
    assert torch.equal(experts_of(model)[0].down_bias, bias)
    assert relative_error(logits(model), want) < 0.04


def test_a_state_in_which_gpt_osss_experts_stayed_float_loads():
    old = narrows.quantize_model(tiny_model("gpt_oss"), "w4a8_dynamic", group_size=32, skip="*.experts")
    new = narrows.quantize_model(tiny_model("gpt_oss"), "w4a8_dynamic", group_size=32)
    new.load_state_dict(old.state_dict())
    assert same_weights(new, narrows.quantize_model(old, "w4a8_dynamic", group_size=32))


def test_a_second_call_stacks_gelu_experts_and_a_save_checks_their_activation(tmp_path):
    model = narrows.quantize_model(MODELS["gemma4"](), "w8a8_dynamic", skip="*.experts.*.down_proj")
    experts = experts_of(narrows.quantize_model(model, "w8a8_dynamic"))[0]
    assert experts.activation == "gelu_tanh"
    experts.activation = "gelu"
    with pytest.raises(ValueError, match="has the activation gelu, which is not its config's"):
        model.save_pretrained(tmp_path)


@torch.no_grad()
def test_llama4_hands_its_experts_each_token_once(device, monkeypatch):
    model = with_strong_experts(tiny_model("llama4_text", num_local_experts=4, num_experts_per_tok=2)).to(device)
    block, x, rows = model.model.layers[0].feed_forward, torch.randn(2, 5, 128, device=device), []
    want, want_logits = block(x)
    narrows.quantize_model(model, "w8a8_dynamic")

    def watched(x, *arguments, **options):
        rows.append(len(x))
        return narrows.fused_moe(x, *arguments, **options)

    monkeypatch.setattr("narrows.nn._experts.fused_moe", watched)
    got, got_logits = block(x)
    assert relative_error(got, want) < 0.03
    assert torch.equal(got_logits, want_logits)
    block.experts.register_forward_pre_hook(lambda _experts, _inputs: None)
    assert relative_error(block(x)[0], got) < 2e-3
    assert rows == [10, 40]
