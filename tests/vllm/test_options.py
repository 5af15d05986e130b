"""Kinds of experts, and the options of vLLM and of the plug-in that change what is loaded."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from ranks import loaded_model, logits, run_model
from support import checkpoints as stored
from support.tiny_models import relative_error, tiny_model
from test_models import FORMATS, IDS, TOLERANCE, float_logits, write
from transformers import AutoConfig, AutoModelForCausalLM
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.model_loader.reload.inplace import reload_weights

import narrows
from narrows.integrations.vllm import _routing
from narrows.nn._module import quantized_weights, schemes_in

EXPERTS, HIDDEN, WIDTH = 4, 128, 64


def experts_error(folder, layer_options, **options):
    """Of one layer of experts, summed over the ranks, against the same in floats."""
    torch.manual_seed(0)
    shapes = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
    has_bias, on_input = (layer_options.get(name, False) for name in ("has_bias", "apply_router_weight_on_input"))
    floats = torch.nn.ModuleList(
        torch.nn.ModuleDict({name: torch.nn.Linear(k, n, has_bias) for name, (n, k) in shapes.items()})
        for _ in range(EXPERTS)
    )
    x, (weights, ids) = torch.randn(9, HIDDEN), torch.rand(9, EXPERTS).topk(1 if on_input else 2)
    with loaded_model(folder, **options):
        config = get_current_vllm_config().quant_config
        sizes = {"num_experts": EXPERTS, "top_k": ids.shape[1], "hidden_size": HIDDEN, "intermediate_size": WIDTH}
        runner = FusedMoEFactory(**sizes, **layer_options, quant_config=config, prefix="model.layers.9.mlp.experts")
        layer = runner.routed_experts
        list(runner.load_weights(floats.state_dict().items()))
        layer.process_weights_after_loading()
        assert schemes_in(layer) == ["w8a8_dynamic"]
        got = layer.forward_modular(x, weights, ids.int())
        torch.distributed.all_reduce(got)
        activation = {"gelu": torch.nn.GELU(), "gelu_tanh": torch.nn.GELU("tanh"), "silu": torch.nn.SiLU()}
        activate, want = activation[layer_options.get("activation", "silu")], torch.zeros_like(x)
        for token, slot in torch.ones_like(ids).nonzero():
            expert, weight = floats[ids[token, slot]], weights[token, slot]
            row = x[token] * (weight if on_input else 1)
            out = expert["down_proj"](activate(expert["gate_proj"](row)) * expert["up_proj"](row))
            want[token] += out * (1 if on_input else weight)
    return relative_error(got, want)


@pytest.mark.parametrize(
    ("layer_options", "options"),
    [
        ({"activation": "gelu"}, {}),
        ({"activation": "gelu_tanh", "has_bias": True}, {}),
        ({"has_bias": True}, {"enable_expert_parallel": True}),
        ({"apply_router_weight_on_input": True}, {}),
    ],
    ids=["gelu", "sliced biases", "whole biases", "weights on the input"],
)
def test_kinds_of_experts(groups, tmp_path, layer_options, options):
    tiny_model("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    assert max(groups[2](experts_error, tmp_path, layer_options, **options)) < 0.03


def logits_and_expert_count(folder, **options):
    with loaded_model(folder, **options) as model:
        return run_model(model, IDS), sum(isinstance(module, narrows.nn.Experts) for module in model.modules())


_GEMMA4 = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
_GEMMA4 |= {"hidden_size_per_layer_input": 0, "head_dim": 32, "global_head_dim": 32, "num_key_value_heads": 2}


@pytest.mark.parametrize("parallel", [False, True], ids=["sliced", "whole"])
@pytest.mark.parametrize("family", ["llama4_text", "gemma4_text"])
def test_models_that_store_their_experts_stacked(groups, tmp_path, family, parallel):
    """Llama 4 has router weights on the input, and Gemma 4 has GELU."""
    if family == "llama4_text":
        model = tiny_model(family, num_hidden_layers=1, num_local_experts=4, attention_chunk_size=None)
    else:
        sizes = {"vocab_size": 258, "hidden_size": HIDDEN, "intermediate_size": 192, "num_attention_heads": 4}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, num_hidden_layers=1, **sizes, **_GEMMA4))
    for name, parameter in model.named_parameters():
        if ".experts." in name:  # So that they matter.
            parameter.data.normal_(std=0.1)
    model.save_pretrained(tmp_path)
    options = {"enable_expert_parallel": parallel, "max_model_len": 128}
    options["additional_config"] = {"narrows": {"skip": ["*_proj"]}}
    for got, count in groups[2](logits_and_expert_count, tmp_path, **options):
        assert count == 1
        assert relative_error(torch.tensor(got), float_logits(model.eval())) < TOLERANCE


def routers_that_run(folder):
    """With vLLM's router for a GPU: for a small batch, a large one, and a small one whose choices are recorded."""
    calls = []

    def run(name):
        return lambda *_, **__: calls.append(name) or (torch.zeros(1), torch.zeros(1))

    with loaded_model(folder), mock.patch.object(_routing, "route", run("ours")):
        gate = GateLinear(HIDDEN, EXPERTS, params_dtype=torch.bfloat16)
        router = FusedTopKRouter(2, EXPERTS)
        gate.forward, router.select_experts = lambda x: (x, None), run("vLLM's")
        runner = SimpleNamespace(gate=gate, router=router)
        with mock.patch.object(_routing, "get_layer_from_name", return_value=runner):
            for tokens, capture in ((4, None), (4096, None), (4, print)):
                router.set_capture_fn(capture)
                x = torch.zeros(tokens, HIDDEN, dtype=torch.bfloat16)
                _routing._route(x, x, None, "layer", 2)
    return calls


def test_our_router_serves_small_batches_that_nothing_records(groups, tmp_path):
    write(tmp_path, family="qwen3_moe")
    assert groups[1](routers_that_run, tmp_path) == [["ours", "vLLM's", "vLLM's"]]


def test_lora_on_a_mixture_must_leave_out_the_experts(groups, tmp_path):
    written = write(tmp_path, family="qwen3_moe")
    with pytest.raises(ValueError, match="--lora-target-modules"):
        groups[1](logits, tmp_path, IDS, enable_lora=True)
    (got,) = groups[1](logits, tmp_path, IDS, enable_lora=True, lora_target_modules=["q_proj", "o_proj"])
    assert relative_error(torch.tensor(got), float_logits(written.model)) < TOLERANCE


def dummy_schemes(folder, **options):
    with loaded_model(folder, load_format="dummy", **options) as model:
        assert torch.tensor(run_model(model, IDS)).isfinite().all()
        return schemes_in(model)


@pytest.mark.parametrize(
    ("name", "given", "want"),
    [
        ("msmodelslim_w4a8", {}, "w4a8_dynamic"),
        ("msmodelslim_static", {}, "w8a8_dynamic"),
        ("compressed_w4a8", {}, "w4a8_dynamic"),
        ("fp8_block", {}, "fp8_block"),
        ("fp8_block", {"scheme": "w8a8_dynamic"}, "w8a8_dynamic"),
    ],
)
def test_dummy_weights_need_only_the_settings(groups, tmp_path, name, given, want):
    encode, settings = FORMATS[name]
    write(tmp_path, lambda _: encode, settings, "qwen3_moe")
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()
    assert groups[1](dummy_schemes, tmp_path, additional_config={"narrows": given}) == [[want]]


def head_outputs(first, second, x):
    """Before and after a reload."""
    with loaded_model(first, additional_config={"narrows": {"lm_head": "w8a8_dynamic"}}) as model:
        before = model.compute_logits(torch.tensor(x)).tolist()
        reload_weights(get_current_vllm_config(), model, None, str(second), True)
        return before, model.compute_logits(torch.tensor(x)).tolist()


@pytest.mark.parametrize("tied", [False, True], ids=["own", "tied"])
def test_a_quantized_head(groups, tmp_path, tied):
    folders, x = (tmp_path / "first", tmp_path / "second"), torch.randn(3, 128)
    heads = [write(folder, family="qwen3", tie_word_embeddings=tied).model.lm_head.weight.data for folder in folders]
    want = tuple(narrows.linear(x, narrows.quantize_weight(head, "w8a8_dynamic")).tolist() for head in heads)
    assert groups[2](head_outputs, *folders, x.tolist()) == [want, want]


def packed_weights_among_parameters(folder):
    with loaded_model(folder) as model:
        addresses = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
        return [weight._storage.data_ptr() in addresses for weight in quantized_weights(model)]


def test_deep_sleep_finds_the_packed_weights_among_the_parameters(groups, tmp_path):
    stored.write(tmp_path, lambda _: stored.ascend_dynamic, family="qwen3_moe", num_hidden_layers=1)
    assert groups[1](packed_weights_among_parameters, tmp_path) == [[True] * 4]
