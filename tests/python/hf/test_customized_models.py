"""Models with patches, hooks and adapters compute after quantize_model what they did before."""

import types

import pytest
import torch
import transformers
from support.checkpoints import linear_weights
from support.tiny_models import logits, relative_error, tiny_model
from torch.nn.utils import parametrize, prune

import narrows

pytestmark = pytest.mark.filterwarnings("ignore:narrows cannot quantize")


def negate_output(module, _monkeypatch):
    module.forward = lambda *inputs, inner=module.forward: -inner(*inputs)


def negate_class(module, monkeypatch):
    inner = type(module).forward
    monkeypatch.setattr(type(module), "forward", lambda self, *inputs: -inner(self, *inputs))


def negate_by_hook(module, _monkeypatch):
    module.register_forward_hook(lambda _module, _inputs, output: -output)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("self_attn.v_proj", negate_output),
        ("self_attn.v_proj", negate_by_hook),
        ("self_attn.v_proj", lambda layer, _: prune.l1_unstructured(layer, "weight", 0.9)),
        ("self_attn.v_proj", lambda layer, _: parametrize.register_parametrization(layer, "weight", torch.nn.ReLU())),
        ("mlp.experts", negate_output),
        ("mlp.experts", negate_class),
        ("mlp.experts", negate_by_hook),
        ("mlp.experts.act_fn", negate_output),
        ("mlp.experts.act_fn", negate_by_hook),
    ],
)
def test_a_change_to_a_module_stays_in_effect(name, change, monkeypatch):
    model = tiny_model("qwen3_moe", num_experts=2, initializer_range=0.06)
    plain = logits(model)
    change(model.model.layers[0].get_submodule(name), monkeypatch)
    want = logits(model)
    assert relative_error(plain, want) > 0.1
    assert relative_error(logits(narrows.quantize_model(model, "w8a8_dynamic")), want) < 0.05
    assert isinstance(model.model.layers[1].self_attn.v_proj, narrows.nn.Linear)


def test_experts_whose_activation_is_a_kernel_from_the_hub_are_quantized():
    class Kernel:
        def forward(self, x):
            raise AssertionError("it takes only CUDA tensors")

    model = tiny_model("qwen3_moe", num_hidden_layers=1)
    act_fn = model.model.layers[0].mlp.experts.act_fn
    act_fn.kernel_layer_name, act_fn.forward = "SiLU", types.MethodType(Kernel.forward, act_fn)
    assert isinstance(narrows.quantize_model(model, "w8a8_dynamic").model.layers[0].mlp.experts, narrows.nn.Experts)


def test_a_layer_that_stays_float_is_named():
    model = tiny_model()
    negate_output(model.model.layers[0].mlp.up_proj, None)
    with pytest.warns(UserWarning, match=r"cannot quantize model\.layers\.0\.mlp\.up_proj, which stay float"):
        narrows.quantize_model(model, "w8a8_dynamic")


def test_a_weight_that_the_users_module_reads_stays_a_tensor():
    class Reader(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.called, self.read = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
            torch.nn.init.eye_(self.called.weight)

        @torch.no_grad()
        def forward(self, x):
            return self.called(x.to(self.called.weight.device)) @ self.read.weight

    model, x = Reader(), torch.randn(3, 8)
    want = model(x)
    assert linear_weights(narrows.quantize_model(model, "w8a8_dynamic")).keys() == {"called"}
    assert relative_error(model(x), want) < 0.02


def test_rwkv_rescales_its_weights_as_before(tmp_path):
    sizes = {"vocab_size": 258, "hidden_size": 64, "attention_hidden_size": 64, "intermediate_size": 128}
    config = transformers.RwkvConfig(**sizes, num_hidden_layers=2, rescale_every=1)
    model = transformers.RwkvForCausalLM(config).eval()
    model.save_pretrained(tmp_path)
    loaded = narrows.load_model(tmp_path, scheme="w8a8_dynamic", device="cpu")
    assert "rwkv.blocks.1.attention.key" in linear_weights(loaded)
    assert relative_error(logits(loaded), logits(model)) < 0.05
    loaded.save_pretrained(tmp_path)
    assert torch.equal(logits(narrows.load_model(tmp_path, device="cpu")), logits(loaded))


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_adapters_stay_float_and_in_effect(use_dora, wrapped, tmp_path):
    peft = pytest.importorskip("peft")
    model = tiny_model()
    plain = logits(model)
    config = peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False, use_dora=use_dora)
    if wrapped:
        model = peft.get_peft_model(model, config).eval()
    else:
        model.add_adapter(config)
    want = logits(model)
    assert relative_error(plain, want) > 0.1
    layers = linear_weights(narrows.quantize_model(model, "w8a8_dynamic"))
    assert relative_error(logits(model), want) < 0.04
    assert not any("lora" in name for name in layers)
    assert sum(name.endswith("base_layer") for name in layers) == (0 if use_dora else 4)
    with pytest.raises(ValueError, match="cannot hold PEFT adapters"):
        (model.get_base_model() if wrapped else model).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_adapter_beside_the_weights_is_refused(tmp_path):
    peft = pytest.importorskip("peft")
    tiny_model().save_pretrained(tmp_path)
    model = narrows.load_model(tmp_path, device="cpu")
    model.add_adapter(peft.LoraConfig(target_modules=["v_proj"]))
    model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").exists()
    with pytest.raises(ValueError, match="holds a PEFT adapter"):
        narrows.load_model(tmp_path)


def test_accelerates_device_hooks_move_to_the_new_layers(device):
    accelerate = pytest.importorskip("accelerate")
    model, twin = tiny_model().to(device), tiny_model().to(device)
    twin.load_state_dict(model.state_dict())
    accelerate.dispatch_model(model, {"model": device, "lm_head": device}, force_hooks=True)
    hooked = {name for name, module in model.named_modules() if hasattr(module, "_hf_hook")}
    assert "model.layers.0.mlp.up_proj" in hooked
    for each in (model, twin):
        narrows.quantize_model(each, "w8a8_dynamic")
    fused = {name for name in hooked if name.endswith(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"))}
    assert {name for name, module in model.named_modules() if hasattr(module, "_hf_hook")} == hooked - fused
    assert linear_weights(model).keys() == linear_weights(twin).keys()
    assert torch.equal(logits(model), logits(twin))


def test_an_offloaded_model_is_refused(tmp_path):
    model = pytest.importorskip("accelerate").disk_offload(tiny_model(), tmp_path, execution_device="cpu")
    ids = torch.tensor([[1, 2]])
    want = model(ids).logits
    with pytest.raises(ValueError, match="offloaded"):
        narrows.quantize_model(model, "w8a8_dynamic")
    assert torch.equal(model(ids).logits, want)


def test_a_quantized_weight_cannot_be_written_to():
    layer = narrows.quantize_model(tiny_model(), "w8a8_dynamic").model.layers[0].mlp.down_proj
    with pytest.raises(ValueError, match="must be a QuantizedWeight"):
        layer.weight = torch.zeros(128, 192)
    with pytest.raises(AttributeError, match="data"):
        layer.weight.data = torch.zeros(128, 192)
