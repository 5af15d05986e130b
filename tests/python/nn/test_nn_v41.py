"""DeepseekV41Attention and its cache."""

import copy
import dataclasses
import json
import os
import runpy
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support.tensors import assert_same
from support.tiny_models import relative_error
from support.v41 import Reference, random_layers, run_steps

import narrows
from narrows.nn import DeepseekV41Attention, DeepseekV41Cache, DeepseekV41Config
from narrows.nn._deepseek_v41._functional import attention

# Window only, a source of ratio 2, reuse, a source of ratio 1 with candidates, re-index, reuse.
CONFIG = DeepseekV41Config(
    dim=64,
    n_heads=2,
    q_lora_rank=32,
    o_groups=2,
    o_lora_rank=32,
    window_size=6,
    index_n_heads=4,
    index_topk=8,
    candidate_topk_blocks=4,
    candidate_block_size=4,
    compress_ratios=[0, 2, 2, 1, 1, 1],
    kv_source_layers=[1, 3],
    index_source_layers=[1, 3, 4],
    candidate_source_layer=3,
    original_seq_len=256,
)
VECTORS = os.environ.get("NARROWS_VECTORS")


def random_inputs(*lengths):
    return [torch.randn(6, length, CONFIG.dim).bfloat16() for length in lengths]


def assert_as_reference(config, layers, x, y, selections):
    """A last bit can move a 4-bit code and so decide a near tie. Such a row's outputs are not compared."""
    reference, agrees = Reference(config), torch.ones(x.shape[1], dtype=torch.bool)
    for number, layer in enumerate(layers):
        want = reference(number, layer.state_dict(), x[number])
        if number in config.index_source_layers:
            chosen = selections[config.index_source_layers.index(number)]
            groups = [row.nonzero()[:, 0].tolist() for row in reference.selections[number]]
            rows = [row + [-1] * (config.index_topk - len(row)) for row in groups]
            agrees = (chosen == torch.tensor(rows)).all(1)
            assert agrees.float().mean() >= 0.95, number
        assert relative_error(y[number, agrees], want[agrees]) < 0.02, number
        assert max(map(relative_error, y[number, agrees], want[agrees])) < 0.08, number


def test_unequal_sequences_in_chunks_match_the_reference(device):
    layers, inputs = random_layers(CONFIG, device), random_inputs(140, 41, 3)
    cache = DeepseekV41Cache(CONFIG, 3, 140, max_step_rows=128, device=device)
    steps = [(75, 0, 1), (52, 37, 0), (1, 1, 1), (1, 1, 1), (0, 0, 0), (11, 2, 0)]
    for results in zip(inputs, *run_steps(CONFIG, layers, cache, inputs, steps, padding=2), strict=True):
        assert_as_reference(CONFIG, layers, *results)
    assert cache.lengths == (140, 41, 3)


def test_freed_pages_are_reused(device):
    config = dataclasses.replace(
        CONFIG, compress_ratios=[0, 4], kv_source_layers=[1], index_source_layers=[1], candidate_source_layer=-1
    )
    layers, inputs = random_layers(config, device), random_inputs(600, 600)
    cache = DeepseekV41Cache(config, 2, 600, max_step_rows=100, max_tokens=1024, device=device)
    run_steps(config, layers, cache, random_inputs(150, 301), [(50, 50)] * 3 + [(0, 100), (0, 51)])
    cache.release(0)
    cache.release(1)
    outputs, selections = run_steps(config, layers, cache, inputs, [(25, 75)] * 8)
    assert_as_reference(config, layers, inputs[1], outputs[1], selections[1])


def test_the_window_needs_few_pages_at_any_length():
    config = dataclasses.replace(CONFIG, window_size=130)
    cache = DeepseekV41Cache(config, 3, 20_000, max_step_rows=129)
    for _ in range(150):
        cache.begin_step(torch.randint(3, (129,)).bincount(minlength=3).tolist())
    assert len(cache._windows[0]) < 20


@pytest.mark.parametrize("chunking", ["prefill_then_decode", "whole", "uneven"])
@pytest.mark.skipif(VECTORS is None, reason="NARROWS_VECTORS names no folder of conformance vectors")
def test_v41_attention_stack(device, chunking):
    paths = sorted(Path(VECTORS, "v41_attention_stack").glob("*.safetensors"))
    assert paths
    for path in paths:
        with safe_open(path, "pt") as file:
            attributes, limits = (json.loads(file.metadata()[key]) for key in ("attrs", "check"))
        tensors, prefill = load_file(path), attributes.pop("prefill_len")
        config = DeepseekV41Config(**attributes)
        layers = random_layers(config, device)
        layers.load_state_dict({k.removeprefix("in.layers."): v for k, v in tensors.items() if "layers" in k})
        x = torch.stack([tensors[f"in.x.{layer}"] for layer in range(len(layers))])
        tokens = x.shape[1]
        sizes = {
            "prefill_then_decode": [prefill] + [1] * (tokens - prefill),
            "whole": [tokens],
            "uneven": [1, 2, 1, 7, 3, tokens - 14],
        }[chunking]
        cache = DeepseekV41Cache(config, 1, tokens, max_step_rows=tokens, device=device)
        (y,), (selections,) = run_steps(config, layers, cache, [x], [[size] for size in sizes])
        for layer, got in enumerate(y):
            assert relative_error(got, tensors[f"out.y.{layer}"]) <= limits[f"y.{layer}"]["max"], layer
        for layer, got in zip(config.index_source_layers, selections, strict=True):
            assert torch.equal(got, tensors[f"out.indices.{layer}"]), layer


def test_decode_in_a_graph(gpu):
    layers, inputs = random_layers(CONFIG, gpu), random_inputs(140, 30)
    eager, cache = (DeepseekV41Cache(CONFIG, 2, 140, max_step_rows=160, device=gpu) for _ in range(2))
    for each in (eager, cache):
        run_steps(CONFIG, layers, each, inputs, [(125, 20)])
    x, graph = torch.zeros(6, 2, CONFIG.dim, dtype=torch.bfloat16, device=gpu), torch.cuda.CUDAGraph()
    cache.begin_step([0, 0])
    with torch.cuda.graph(graph):
        y = [layer(x[number], cache) for number, layer in enumerate(layers)]
    for counts in [(1, 1), (1, 0), (1, 1), (0, 2), (1, 1), (1, 1)]:
        if counts == (0, 2):
            eager.release(1), cache.release(1)
        x.normal_()
        eager.begin_step(counts), cache.begin_step(counts)
        graph.replay()
        for number, layer in enumerate(layers):
            assert_same(y[number], layer(x[number], eager))


def test_the_wide_projections_can_be_quantized(device):
    layers, inputs = random_layers(CONFIG, device), random_inputs(7)

    def run():
        return run_steps(CONFIG, layers, DeepseekV41Cache(CONFIG, 1, 7, device=device), inputs, [[7]])[0][0]

    want = run()
    narrows.quantize_model(layers, "w8a8_dynamic")
    quantized = {name for name, module in layers[1].named_modules() if isinstance(module, narrows.nn.Linear)}
    assert quantized == {"wq_a", "wq_b", "wkv", "wo_b", "indexer.wq_b"}
    assert relative_error(run(), want) < 0.1


def test_the_default_is_flash():
    config = DeepseekV41Config()
    with torch.device("meta"):
        layers = [DeepseekV41Attention(config, layer) for layer in (1, 2, 20, 24, 39)]
    assert [(layer.compressor is not None) + (layer.indexer is not None) for layer in layers] == [0, 2, 2, 1, 0]
    assert layers[0].wo_a.weight.shape == (8192, 4096)
    assert DeepseekV41Cache(config, 1, 1, max_step_rows=1).bytes_per_token == 890


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"head_dim": 256}, "head_dim must be 512, got 256"),
        ({"window_size": 0}, "window_size must be an integer from 1"),
        ({"rope_theta": 1}, "rope_theta must be finite and above 1"),
        ({"o_groups": 3}, "o_groups must divide"),
        ({"compress_ratios": [0, 3, 3, 1, 1, 1]}, "compress_ratios must each be 0 or divide 128"),
        ({"index_source_layers": [3, 4]}, "kv_source_layers must be among index_source_layers"),
        ({"kv_source_layers": [1]}, "at layer 3 must have its ratio, 1"),
        ({"candidate_source_layer": 1}, "candidate_source_layer must be"),
    ],
)
def test_bad_configs(changes, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(CONFIG, **changes)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([1], "must be 2 counts"),
        ([1, -1], "not negative"),
        ([0, 201], "max_step_rows is 200, got 201"),
        ([171, 0], "max_length is 300, got a sequence of 301"),
        ([1, 129], "max_tokens gives 3 pages, but the sequences need 4"),
    ],
)
def test_a_refused_step_changes_nothing(counts, message):
    cache = DeepseekV41Cache(CONFIG, 2, 300, max_step_rows=200, max_tokens=384)
    cache.begin_step([130, 0])
    with pytest.raises(ValueError, match=message):
        cache.begin_step(counts)
    cache.begin_step([1, 128])
    assert cache.lengths == (131, 128)


def test_misuse_of_a_layer():
    source, reuse = (DeepseekV41Attention(CONFIG, layer) for layer in (1, 2))
    cache, x = DeepseekV41Cache(CONFIG, 1, 10), torch.randn(3, CONFIG.dim).bfloat16()
    with pytest.raises(ValueError, match="begin_step must be called first"):
        source(x, cache)
    cache.begin_step([3])
    for bad in (x[:2], x.float(), x[None]):
        with pytest.raises(ValueError, match=r"x must be bfloat16 \[rows, 64\] with 3 to 4096 rows"):
            source(bad, cache)
    with pytest.raises(ValueError, match="with the layer's config"):
        source(x, DeepseekV41Cache(dataclasses.replace(CONFIG, window_size=7), 1, 10))
    source(x, cache)
    cache.begin_step([0])
    with pytest.raises(ValueError, match="layer 1 must be an index source that has run in this step"):
        reuse(x, cache)
    assert reuse(source(x[:0], cache), cache).shape == (0, CONFIG.dim)


def test_a_layer_that_missed_a_step_refuses_that_sequence():
    layer, cache = DeepseekV41Attention(CONFIG, 0), DeepseekV41Cache(CONFIG, 2, 10)
    x = torch.randn(1, CONFIG.dim).bfloat16()
    cache.begin_step([1, 0])  # As if this step had failed before the layer.
    cache.begin_step([0, 1])
    want = layer(x, cache)
    cache.begin_step([1, 0])
    with pytest.raises(ValueError, match=r"layer 0 was left out of an earlier step.* sequence 0"):
        layer(x, cache)
    cache.release(0)
    cache.begin_step([1, 0])
    assert torch.equal(layer(x, cache), want)


def test_a_layer_that_selects_anew_needs_its_source():
    config = dataclasses.replace(CONFIG, candidate_source_layer=-1)
    cache = DeepseekV41Cache(config, 1, 10)
    cache.begin_step([3])
    with pytest.raises(ValueError, match="layer 3 must be an index source that has run"):
        DeepseekV41Attention(config, 4)(torch.randn(3, config.dim).bfloat16(), cache)


def test_no_gradient_skips_the_layer():
    layer, cache = DeepseekV41Attention(CONFIG, 0), DeepseekV41Cache(CONFIG, 1, 10)
    x = torch.randn(3, CONFIG.dim, dtype=torch.bfloat16, requires_grad=True)
    cache.begin_step([3])
    y = x + layer(x, cache)
    with pytest.raises(RuntimeError, match="has no gradient"):
        y.sum().backward()


def test_overwritten_weights_count_at_once(device):
    inputs, other = random_inputs(9), random_layers(CONFIG, device)

    def run(layers):
        return run_steps(CONFIG, layers, DeepseekV41Cache(CONFIG, 1, 9, device=device), inputs, [[9]])[0][0]

    with torch.inference_mode():
        layers = random_layers(CONFIG, device)
        assert not torch.equal(run(layers), run(other))
        layers.load_state_dict(other.state_dict())
        assert torch.equal(run(layers), run(other))


def test_the_function_needs_no_cache_manager(device):
    """It repeats a step on copies of the caches, which the manager does not know."""
    layer, cache = random_layers(CONFIG, device)[1], DeepseekV41Cache(CONFIG, 1, 40, device=device)
    x = torch.randn(40, CONFIG.dim, dtype=torch.bfloat16, device=device)
    cache.begin_step([40])
    caches, metadata, _ = copy.deepcopy(cache._begin_layer(CONFIG, 1, x))
    y, selection = attention(CONFIG, 1, layer, x, caches, metadata, None)
    assert torch.equal(y, layer(x, cache))
    assert torch.equal(selection.indices, cache.selection(1))


def test_the_long_context_example(device, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["long_context.py", "--device", device, "--tokens", "20"])
    runpy.run_path(Path(__file__).parents[3] / "examples" / "long_context.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert all(text in printed for text in ["re-index", "indexer", "Decode: ", "534 bytes a token"])


def test_truncate_takes_tokens_back(device):
    layers, (x,) = random_layers(CONFIG, device), random_inputs(200)
    cache, fresh = (DeepseekV41Cache(CONFIG, 1, 200, max_step_rows=200, device=device) for _ in range(2))
    for each in (cache, fresh):
        run_steps(CONFIG, layers, each, [x], [(101,)])
    run_steps(CONFIG, layers, cache, random_inputs(200), [(64,)])
    with pytest.raises(ValueError, match="length must be 101 to 165"):
        cache.truncate(0, 100)
    cache.truncate(0, 101)
    got, want = (run_steps(CONFIG, layers, each, [x], [(40,)])[0][0] for each in (cache, fresh))
    assert cache.lengths == (141,)
    assert_same(got, want)
