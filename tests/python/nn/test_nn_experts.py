"""narrows.nn.Experts, alone and in transformers' MoE models."""

import copy

import pytest
import torch
from support.moe import random_routing
from support.simulation import simulated
from support.tiny_models import SCHEMES, logits, relative_error, tiny_model

import narrows
from narrows._ops.weight import join_rows
from narrows.nn._experts import expert_layers, stack_layers


def quantized(scheme, device, *shape):
    return narrows.quantize_weight(torch.randn(shape, device=device) / 4, scheme)


def make_experts(scheme, device, **options):
    return narrows.nn.Experts(quantized(scheme, device, 3, 256, 128), quantized(scheme, device, 3, 128, 128), **options)


def make_inputs(device):
    weights, ids = random_routing(5, 2, 3, device)
    return torch.randn(5, 128, device=device), ids.long(), weights


def test_forward_is_fused_moe(device):
    experts = make_experts("w8a8_dynamic", device, swiglu_limit=2)
    x, ids, weights = make_inputs(device)
    want = narrows.fused_moe(x, experts.gate_up_proj, experts.down_proj, weights, ids, swiglu_limit=2)
    assert torch.equal(experts(x, ids, weights), want)
    assert repr(experts) == "Experts(num_experts=3, hidden=128, intermediate=128, scheme=w8a8_dynamic, swiglu_limit=2)"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_moves_copies_and_states_keep_the_weights(scheme, device):
    experts, other = make_experts(scheme, "cpu"), make_experts(scheme, device)
    state = experts.state_dict()
    assert state["gate_up_proj.values"].shape == (3, 256, 128)
    other.load_state_dict(state)
    inputs = make_inputs(device)
    assert torch.equal(copy.deepcopy(experts).to(device).half()(*inputs), other(*inputs))
    assert experts.down_proj.device.type == "cpu"


@pytest.mark.parametrize(
    ("gate_up", "options", "message"),
    [
        (lambda: torch.zeros(3, 256, 128), {}, "gate_up_proj must be a QuantizedWeight .* got Tensor"),
        (lambda: quantized("fp8_block", "cpu", 256, 128), {}, r"gate_up_proj must be a QuantizedWeight \[E, N, K\]"),
        (lambda: quantized("fp8_block", "cpu", 3, 128, 128), {}, r"gate_up_proj must be \[E, 2I, H\]"),
        (lambda: quantized("fp8_block", "cpu", 3, 256, 128), {"swiglu_limit": 0}, "swiglu_limit must be positive"),
    ],
)
def test_bad_arguments_are_named(gate_up, options, message):
    with pytest.raises(ValueError, match=message):
        narrows.nn.Experts(gate_up(), quantized("w8a8_dynamic", "cpu", 3, 128, 128), **options)


def modules_of(model, kind):
    return {name for name, module in model.named_modules() if isinstance(module, kind)}


def test_routers_stay_float_and_shared_experts_are_linear_layers():
    model = narrows.quantize_model(tiny_model("qwen2_moe"), "w8a8_dynamic", skip="model.layers.0.mlp.experts")
    assert modules_of(model, narrows.nn.Experts) == {"model.layers.1.mlp.experts"}
    block = model.model.layers[1].mlp
    assert modules_of(block, narrows.nn.Linear) == {f"shared_expert.{name}_proj" for name in ("gate", "up", "down")}


def test_experts_that_compute_something_else_stay_float():
    model = tiny_model("gpt_oss")
    for block in model.model.layers:
        block.mlp.experts.alpha = 1.5
    with pytest.warns(UserWarning, match="Experts modules, so they stay float"):
        narrows.quantize_model(model, "w8a8_dynamic")
    assert not modules_of(model, narrows.nn.Experts)


@torch.no_grad()
def test_a_models_swiglu_limit_is_kept(device):
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek

    config = deepseek.DeepseekV4Config(hidden_size=128, moe_intermediate_size=64, n_routed_experts=3, swiglu_limit=1.0)
    block = torch.nn.ModuleDict({"experts": deepseek.DeepseekV4Experts(config)}).to(device)
    for parameter in block.parameters():
        parameter.normal_(std=0.3)
    inputs = make_inputs(device)
    want = block.experts(*inputs)
    assert narrows.quantize_model(block, "w8a8_dynamic").experts.swiglu_limit == 1
    assert relative_error(block.experts(*inputs), want) < 0.04


def clear_prompts(model):
    """Random prompts in which no token's last chosen expert is nearly level with the next one."""
    ids = torch.randint(256, (256, 3))
    routers = torch.stack(model(ids, output_router_logits=True).router_logits)
    ranked = routers.sort(descending=True).values
    chosen = model.config.num_experts_per_tok
    margins = (ranked[..., chosen - 1] - ranked[..., chosen]).view(len(routers), *ids.shape)
    return ids[margins.amin((0, 2)) > 0.2 * routers.std()]


@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_qwen3_moe_follows_a_torch_simulation(scheme, device, record_property):
    model = tiny_model("qwen3_moe", moe_intermediate_size=128, initializer_range=0.08)
    simulation = simulated(model, scheme)
    ids = clear_prompts(simulation)
    assert len(ids) >= 8
    want = simulation(ids).logits
    narrows.quantize_model(model.to(device), scheme)
    assert len(modules_of(model, narrows.nn.Experts)) == 2
    error = relative_error(model(ids.to(device)).logits.cpu(), want)
    record_property("error", error)
    assert error <= (0.10 if scheme.startswith("fp8") else 0.04)


def test_a_moe_model_compiles_to_one_graph_and_generates(device):
    torch.compiler.reset()
    model = narrows.quantize_model(tiny_model("qwen3_moe", num_hidden_layers=1).to(device).bfloat16(), "w8a8_dynamic")
    assert model.generate(torch.tensor([[1, 2]], device=device), min_new_tokens=3, max_new_tokens=3).shape == (1, 5)
    want = logits(model)
    model.compile(fullgraph=True, backend="aot_eager")
    assert relative_error(logits(model), want) < 0.01


def test_shards_that_were_cut_inside_a_block_keep_their_values_when_joined():
    rising = torch.linspace(1, 50, 384)[:, None]
    whole = [narrows.quantize_weight(torch.randn(384, 128) * rising, "fp8_block") for _ in range(2)]
    gate, up = (weight.shard("column", 1, 2) for weight in whole)
    assert torch.equal(join_rows(gate, up).dequantize(), torch.cat([gate.dequantize(), up.dequantize()]))


@pytest.mark.parametrize("scheme", ["w8a8_dynamic", "w4a8_dynamic", "fp8_per_tensor"])
def test_biased_experts_load_the_state_of_format_version_1(scheme):
    """That release ran them one at a time, and its state has a layer for each projection of each expert."""

    def random_layers():
        return {
            name: narrows.nn.Linear(narrows.quantize_weight(torch.randn(128, 128), scheme), torch.randn(128))
            for name, *_ in expert_layers(3, "")
        }

    stored, model = random_layers(), torch.nn.ModuleDict({"experts": stack_layers(random_layers())})
    state = {f"experts.{name}.{key}": part for name in stored for key, part in stored[name].state_dict().items()}
    model.load_state_dict(state)
    inputs = torch.randn(4, 128), torch.randint(3, (4, 2)), torch.rand(4, 2)
    assert torch.equal(model["experts"](*inputs), stack_layers(stored)(*inputs))
    del state["experts.2.up_proj.values"]
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(state)
