"""Fused q, k and v, and gate and up: fewer GEMMs, and nothing else changes."""

import contextlib
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support.tiny_models import SCHEMES, logits, relative_error, tiny_model

import narrows
from narrows._hf import _convert
from narrows.nn import _linear


@pytest.fixture
def count_gemms(monkeypatch):
    calls = []

    def counted(*arguments):
        calls.append(None)
        return narrows.linear(*arguments)

    def count(model):
        calls.clear()
        logits(model)
        return len(calls)

    monkeypatch.setattr(_linear, "linear", counted)
    return count


@pytest.fixture
def apart(monkeypatch):
    """A quantized copy of a model, in which nothing is fused."""

    def quantize(model, scheme):
        with monkeypatch.context() as patch:
            patch.setattr(_convert, "fuse_projections", lambda _model: None)
            return narrows.quantize_model(copy.deepcopy(model), scheme)

    return quantize


def wide_model(family="qwen2", **options):
    """Every projection is a whole number of fp8_block's blocks."""
    return tiny_model(family, hidden_size=256, intermediate_size=256, head_dim=64, **options)


def assert_same_state(model, other):
    got, want = model.state_dict(), other.state_dict()
    assert list(got) == list(want)
    for name, tensor in want.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(got[name].float().cpu(), tensor.float().cpu()), name


@pytest.mark.parametrize("scheme", SCHEMES)
def test_fusing_changes_no_code_and_no_output(scheme, device, apart, count_gemms):
    model = wide_model().to(device)
    want = apart(model, scheme)
    narrows.quantize_model(model, scheme)
    assert (count_gemms(model), count_gemms(want)) == (8, 14)
    assert_same_state(model, want)
    assert str(model) == str(want)
    # A GPU adds FP8 sums in an order that depends on the shape, which can flip a code in the next layer.
    assert relative_error(logits(model), logits(want)) <= (0.02 if device == "cuda" and "fp8" in scheme else 0)
    assert model.get_memory_footprint() < 1.01 * want.get_memory_footprint()


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "opt", "qwen2_moe", "deepseek_v3"])
def test_other_families_compute_the_same(family, apart, count_gemms):
    model = tiny_model(family)
    want = apart(model, "w8a8_dynamic")
    assert count_gemms(narrows.quantize_model(model, "w8a8_dynamic")) < count_gemms(want)
    assert torch.equal(logits(model), logits(want))


def test_loading_fuses_and_saving_keeps_the_names(tmp_path, apart, count_gemms):
    wide_model().save_pretrained(tmp_path / "float")
    model = narrows.load_model(tmp_path / "float", scheme="fp8_per_tensor", device="cpu")
    model.save_pretrained(tmp_path / "fused")
    apart(narrows.load_model(tmp_path / "float", device="cpu"), "fp8_per_tensor").save_pretrained(tmp_path / "apart")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("fused", "apart")}) == 1
    assert count_gemms(model) == count_gemms(narrows.load_model(tmp_path / "fused", device="cpu")) == 8


def test_copies_moves_and_states_stay_fused(device, count_gemms):
    model, other = (narrows.quantize_model(wide_model(), "w4a8_dynamic") for _ in range(2))
    other.load_state_dict(model.state_dict())
    moved = copy.deepcopy(model).to(device)
    assert count_gemms(moved) == 8
    for twin in (other, moved.cpu(), pickle.loads(pickle.dumps(model))):
        assert count_gemms(twin) == 8
        assert torch.equal(logits(twin), logits(model))


def test_one_layer_can_load_or_be_replaced(apart, count_gemms):
    model = wide_model()
    want = apart(model, "w8a8_dynamic")
    before = logits(narrows.quantize_model(model, "w8a8_dynamic"))
    donor = narrows.quantize_model(wide_model(), "w8a8_dynamic")
    state = {name: tensor for name, tensor in donor.state_dict().items() if "0.self_attn.k_proj" in name}
    replacement = torch.nn.Linear(256, 256)
    for twin in (model, want):
        twin.load_state_dict(state, strict=False)
        twin.model.layers[1].mlp.up_proj = replacement
        twin.model.layers[1].self_attn.v_proj.bias = None
    assert torch.equal(logits(model), logits(want))
    assert not torch.equal(logits(model), before)
    assert count_gemms(model) == 10


def test_a_layer_called_alone_reads_its_own_input(device):
    model = narrows.quantize_model(wide_model().to(device), "w8a8_dynamic")
    attention, seen = model.model.layers[0].self_attn, []
    handle = attention.q_proj.register_forward_pre_hook(lambda _layer, inputs: seen.extend(inputs))
    logits(model)
    handle.remove()
    x = seen[0].mul_(3)
    for layer in (attention.v_proj, attention.q_proj, attention.k_proj):
        assert torch.equal(layer(x), narrows.linear(x, layer.weight, layer.bias))


def test_hooks_may_change_one_layers_input_and_output(apart):
    model = wide_model()
    want = apart(model, "w8a8_dynamic")
    for twin in (narrows.quantize_model(model, "w8a8_dynamic"), want):
        block = twin.model.layers[0]
        block.self_attn.k_proj.register_forward_pre_hook(lambda _layer, inputs: 2 * inputs[0])
        block.mlp.gate_proj.register_forward_hook(lambda _layer, _inputs, output: output.neg_())
    assert torch.equal(logits(model), logits(want))


@pytest.mark.parametrize("kind", ["hook", "global hook", "forward"])
def test_a_write_to_the_shared_input_reaches_the_later_layers(apart, kind):
    model = wide_model()
    twins, results = (apart(model, "w8a8_dynamic"), narrows.quantize_model(model, "w8a8_dynamic")), []
    for twin in twins:
        layer = twin.model.layers[0].self_attn.k_proj

        def double(module, inputs, layer=layer):
            if module is layer:
                inputs[0].mul_(2)

        with contextlib.ExitStack() as stack:
            if kind == "forward":
                layer.forward = lambda x, inner=layer.forward: inner(x.mul_(2))
            elif kind == "hook":
                layer.register_forward_pre_hook(double)
            else:
                stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(double))
            results.append(logits(twin))
    assert torch.equal(*results)


@pytest.mark.usefixtures("fused_anywhere")
def test_the_swiglu_shortcut_compiles():
    mlp, x = narrows.quantize_model(wide_model(), "w8a8_dynamic").model.layers[0].mlp, torch.randn(3, 256)
    torch.compiler.reset()
    explanation = torch._dynamo.explain(mlp)(x)
    assert explanation.graph_break_count == 0
    assert "gated_quantize" in explanation.graphs[0].code


def test_threads_share_a_model():
    model = narrows.quantize_model(tiny_model(), "w8a8_dynamic")
    lengths = list(range(1, 25))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda length: logits(model, length), lengths))
    assert all(torch.equal(got, logits(model, length)) for got, length in zip(results, lengths, strict=True))


def test_cross_attention_stays_apart(apart, count_gemms):
    sizes = {"d_model": 64, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 64}
    model = transformers.BartForCausalLM(transformers.BartConfig(vocab_size=258, **sizes)).eval()
    want = apart(model, "w8a8_dynamic")
    assert count_gemms(narrows.quantize_model(model, "w8a8_dynamic")) == count_gemms(want)
    inputs = {"input_ids": torch.tensor([[3, 4, 5]]), "encoder_hidden_states": torch.randn(1, 3, 64)}
    assert torch.equal(model(**inputs).logits, want(**inputs).logits)


def test_weights_that_cannot_be_joined_stay_apart(count_gemms):
    # k has 64 rows and gate 192, so each ends inside a block.
    assert count_gemms(narrows.quantize_model(tiny_model(), "fp8_block")) == 14
    model = narrows.quantize_model(tiny_model(), "w8a8_dynamic", skip="*.k_proj")
    assert count_gemms(narrows.quantize_model(model, "w4a8_dynamic")) == 12


def test_a_second_call_fuses_what_the_first_left(count_gemms):
    model = narrows.quantize_model(tiny_model(), "w8a8_dynamic", skip="*.k_proj")
    assert count_gemms(narrows.quantize_model(model, "w8a8_dynamic")) == 8


def test_generate_compiles_to_one_graph_with_a_static_cache(device):
    torch.compiler.reset()
    model = narrows.quantize_model(tiny_model("qwen2", num_hidden_layers=1).to(device), "w8a8_dynamic")
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    options = {"inputs": torch.randint(256, (1, 9), device=device), "min_new_tokens": 6, "max_new_tokens": 6}
    want = model.generate(**options)
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    assert torch.equal(model.generate(**options, cache_implementation="static", compile_config=config), want)
    (graph,) = graphs
    assert sum(node.target is torch.ops.narrows.linear.default for node in graph.graph.nodes) == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_only_16_bits_on_a_gpu_take_the_fused_operators(dtype, device, count_gemms):
    model = narrows.quantize_model(wide_model().to(device, dtype), "w8a8_dynamic")
    # Of the four GEMMs in a block, only o_proj's is then left to its module.
    assert count_gemms(model) == (2 if (device, dtype) == ("cuda", torch.bfloat16) else 8)


def test_a_model_that_accelerate_dispatched_shares_its_gemms(count_gemms):
    model = tiny_model()
    pytest.importorskip("accelerate").dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    counts = [count_gemms(narrows.quantize_model(each, "w8a8_dynamic")) for each in (model, tiny_model())]
    assert counts[0] == counts[1]
