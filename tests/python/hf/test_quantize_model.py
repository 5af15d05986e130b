"""quantize_model: which layers it takes, and what the model does afterwards."""

import copy
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import transformers
from support.simulation import simulated
from support.tiny_models import SCHEMES, logits, relative_error, tiny_model

import narrows

ATTENTION = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"}
MLP = {"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}


def quantized_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, narrows.nn.Linear)}


def in_both_blocks(prefix, names):
    return {f"{prefix}.{block}.{name}" for block in range(2) for name in names}


@pytest.mark.parametrize(
    ("family", "prefix", "names"),
    [
        ("llama", "model.layers", ATTENTION | MLP),
        ("qwen2", "model.layers", ATTENTION | MLP),
        ("gpt2", "transformer.h", {"attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"}),
        ("opt", "model.decoder.layers", {f"self_attn.{x}_proj" for x in ("q", "k", "v", "out")} | {"fc1", "fc2"}),
        (
            "falcon",
            "transformer.h",
            {"self_attention.query_key_value", "self_attention.dense", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"},
        ),
        (
            "modernbert-decoder",
            "model.layers",
            {"attn.q_proj", "attn.k_proj", "attn.v_proj", "attn.Wo", "mlp.Wi", "mlp.Wo"},
        ),
        (
            "deepseek_v3",
            "model.layers",
            {f"self_attn.{name}" for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj")} | MLP,
        ),
    ],
)
def test_takes_the_layers_of_the_decoder_blocks(family, prefix, names, device):
    model = tiny_model(family).to(device)
    want = logits(model)
    assert narrows.quantize_model(model, "w8a8_dynamic") is model
    assert quantized_layers(model).keys() == in_both_blocks(prefix, names)
    assert not any(module.training for module in model.modules())
    assert 0 < relative_error(logits(model), want) < 0.04


def test_a_plain_module_is_one_block():
    def layers(*names, **others):
        return torch.nn.ModuleDict({name: torch.nn.Linear(8, 8) for name in names} | others)

    model = layers("gate", "lm_head", moe=layers("gate", experts=layers("0")))
    assert quantized_layers(narrows.quantize_model(model, "fp8_block")).keys() == {"gate", "moe.experts.0"}


def test_a_subclass_of_linear_keeps_its_own_forward():
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), Doubling(8, 8))
    with pytest.warns(UserWarning, match="Doubling"):
        assert quantized_layers(narrows.quantize_model(model, "w8a8_dynamic")).keys() == {"0"}


def test_a_layer_used_twice_is_stored_once():
    layer = torch.nn.Linear(8, 8)
    model = narrows.quantize_model(torch.nn.Sequential(layer, layer), "w8a8_dynamic")
    assert isinstance(model[1], narrows.nn.Linear)
    assert model[0].weight is model[1].weight


@pytest.mark.parametrize(
    ("in_features", "group_size", "groups"),
    [(512, 128, 4), (512, 256, 2), (576, 128, 9), (96, 256, 3), (512, 32, 16), (100, 128, None), (512, None, None)],
)
def test_takes_the_largest_group_that_fits(in_features, group_size, groups):
    model = torch.nn.Sequential(torch.nn.Linear(in_features, 4))
    group_scale = narrows.quantize_model(model, "w4a8_dynamic", group_size=group_size).state_dict().get("0.group_scale")
    assert groups == (None if group_scale is None else group_scale.shape[1])


def test_skipped_layers_can_take_another_scheme():
    model = narrows.quantize_model(tiny_model(), "w4a8_dynamic", skip=["*.down_proj", "model.layers.0.*"])
    first = set(quantized_layers(model))
    assert first == {f"model.layers.1.{name}" for name in ATTENTION | MLP - {"mlp.down_proj"}}
    layers = quantized_layers(narrows.quantize_model(model, "w8a8_dynamic"))
    assert len(layers) == 14
    assert {name for name, layer in layers.items() if layer.weight.scheme == "w4a8_dynamic"} == first


@pytest.mark.parametrize(
    ("pattern", "floats"),
    [
        ("down_proj", in_both_blocks("model.layers", {"mlp.down_proj"})),
        ("model.layers.0", {f"model.layers.0.{name}" for name in ATTENTION | MLP}),
        ("*.mlp", in_both_blocks("model.layers", MLP)),
        ("model.layers.1.mlp.up_proj.weight", {"model.layers.1.mlp.up_proj"}),
        ("model.layers.{0-1,7}.mlp.up_proj", in_both_blocks("model.layers", {"mlp.up_proj"})),
        ("model.layers.{1,10}.mlp.up_proj", {"model.layers.1.mlp.up_proj"}),
    ],
)
def test_skip_matches_layers_and_the_modules_around_them(pattern, floats):
    model = narrows.quantize_model(tiny_model(), "w8a8_dynamic", skip=pattern)
    assert in_both_blocks("model.layers", ATTENTION | MLP) - quantized_layers(model).keys() == floats


def test_a_pattern_that_skips_nothing_warns():
    with pytest.warns(UserWarning, match=r"'\*.fc1' matches no layer"):
        narrows.quantize_model(tiny_model(), "w8a8_dynamic", skip="*.fc1")


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("int3", {}, "int3"),
        ("w8a8", {}, "w8a8_dynamic"),
        ("w8a8_static", {}, "calibration"),
        ("w4a8_dynamic", {"group_size": 100}, "group_size"),
        ("w8a8_dynamic", {"skip": ["*"]}, "no float linear layer"),
    ],
)
def test_a_bad_argument_changes_nothing(scheme, options, message):
    model = tiny_model()
    with pytest.raises(ValueError, match=message):
        narrows.quantize_model(model, scheme, **options)
    assert not quantized_layers(model)


def test_a_model_that_reads_its_matrices_directly_is_refused():
    with pytest.raises(ValueError, match="MambaForCausalLM has no float linear layer"):
        narrows.quantize_model(tiny_model("mamba"), "w8a8_dynamic")


def test_a_weight_that_is_not_finite_is_named():
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data[3, 4] = torch.nan
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.up_proj.*finite"):
        narrows.quantize_model(model, "w8a8_dynamic")
    assert not quantized_layers(model)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_logits_follow_a_torch_simulation(scheme, device):
    model = tiny_model("qwen3")
    exact, want = logits(model), logits(simulated(model, scheme))
    got = logits(narrows.quantize_model(model.to(device), scheme))
    # Rounding can flip a code, which then spreads, so the two agree only well within the scheme's own error.
    assert relative_error(got, want) < 0.75 * relative_error(exact, want)


def test_qwen3_generates_on_the_native_kernels(device):
    model = narrows.quantize_model(tiny_model("qwen3", hidden_size=512, intermediate_size=1024), "w8a8_dynamic")
    want = logits(model)
    model.to(device)
    kernels = set()
    for layer in quantized_layers(model).values():
        layer.register_forward_pre_hook(
            lambda layer, inputs: kernels.add(narrows.which_kernel("linear", *inputs, layer.weight, layer.bias))
        )
    prompt = torch.randint(256, (1, 100), device=device)
    with narrows.gemm_backend("native"):
        assert relative_error(logits(model), want) <= 0.04
        assert model.bfloat16().generate(prompt, min_new_tokens=6, max_new_tokens=6).shape == (1, 106)
    assert {kernel.partition("/")[0] for kernel in kernels} == {"native"}


def test_the_model_compiles_to_one_graph(device):
    torch.compiler.reset()
    model = narrows.quantize_model(tiny_model(num_hidden_layers=1).to(device), "w8a8_dynamic")
    want = logits(model)
    model.compile(fullgraph=True, backend="aot_eager")
    assert relative_error(logits(model), want) < 0.01


def test_copies_and_states_give_the_same_logits(device):
    model, other = (narrows.quantize_model(tiny_model("qwen2").to(device), "w4a8_dynamic") for _ in range(2))
    other.load_state_dict(model.state_dict())
    for twin in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(twin), logits(model))


def test_forward_hooks_stay_and_can_be_removed():
    model, calls = tiny_model(), []
    layer = model.model.layers[0].mlp.up_proj
    handles = [
        layer.register_forward_pre_hook(lambda _layer, _inputs, options: calls.append(options), with_kwargs=True),
        layer.register_forward_hook(lambda layer, _inputs, _output: calls.append(type(layer))),
    ]
    logits(narrows.quantize_model(model, "w8a8_dynamic"))
    for handle in handles:
        handle.remove()
    logits(model)
    assert calls == [{}, narrows.nn.Linear]


def test_the_memory_footprint_counts_quantized_weights():
    model = tiny_model()
    before = model.get_memory_footprint()
    layers = quantized_layers(narrows.quantize_model(model, "w8a8_dynamic")).values()
    saved = sum(4 * layer.in_features * layer.out_features - layer.weight.nbytes for layer in layers)
    assert model.get_memory_footprint() == copy.deepcopy(model).get_memory_footprint() == before - saved


def test_the_model_keeps_its_class_name_and_is_freed_at_once():
    model = narrows.quantize_model(tiny_model(), "w8a8_dynamic")
    assert isinstance(model, transformers.LlamaForCausalLM)
    assert str(type(model)) == str(transformers.LlamaForCausalLM)
    assert len(model(torch.tensor([[1]]), output_hidden_states=True).hidden_states) == 3
    alive = weakref.ref(model)
    del model
    assert alive() is None


def test_importing_narrows_leaves_transformers_alone():
    code = "import sys, narrows.cli; print({'transformers', 'huggingface_hub'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
