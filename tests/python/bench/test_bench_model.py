"""`narrows bench model`, on tiny models."""

import functools
import json

import pytest
import torch
from support.cli import assert_refused
from support.tiny_models import SCHEMES, logits, relative_error, tiny_model

import narrows
from narrows._hf.generation import _generate
from narrows._hf.generation import _graph_decoder as _decoder
from narrows._hf.generation._cpu_decoder import CpuDecoder
from narrows._hf.generation._static_cache import StaticLayer
from narrows.bench import _checkout, _model, _model_baselines, _shapes, _timer
from narrows.bench._case import Baseline


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    monkeypatch.setattr(_shapes, "MODEL_WORK", dict.fromkeys(("cpu", "cuda"), ((1, 3), 16, 200)))
    monkeypatch.setattr(_timer, "_ROUNDS", 3)


def test_a_real_model_has_rows_for_what_its_context_holds(run, tmp_path):
    tiny_model("qwen2").save_pretrained(tmp_path)
    status, out, err = run("bench", "model", "--model", tmp_path, "--device", "cpu", "--json", tmp_path / "rows.json")
    assert status == 0
    assert "more than the model's 128 tokens" in err
    rows = {row["id"]: row for row in json.loads((tmp_path / "rows.json").read_text())["rows"]}
    heads = {f"model/{scheme}_head/decode_B1" for scheme in SCHEMES}
    assert rows.keys() == heads | {f"model/{side}/decode_B{b}" for side in ("float32", *SCHEMES) for b in (1, 3)}
    row = rows["model/w8a8_dynamic/decode_B3"]
    assert row["peers"].keys() == {"float32_model", "dynamic_int8_model"}
    assert row["peers"]["float32_model"] == rows["model/float32/decode_B3"]["us"]
    assert (row["model"], row["tokens_per_second"]) == (str(tmp_path), pytest.approx(3e6 / row["us"], rel=0.01))
    assert "in tokens per second" in out


def test_a_step_that_ignores_its_cache_is_wrong(run, tmp_path, monkeypatch):
    tiny_model(initializer_range=0.1).save_pretrained(tmp_path)
    prefill = CpuDecoder.prefill
    monkeypatch.setattr(CpuDecoder, "prefill", lambda decoder, ids: prefill(decoder, ids // 2))
    status, _, err = run("bench", "model/w8a8_dynamic/decode_B1", "--model", tmp_path, "--device", "cpu")
    assert status == 1
    assert "wrong results in 1 of 1 cases" in err


def with_another_prompts_cache(monkeypatch):
    prefill = _decoder.GraphDecoder.prefill
    monkeypatch.setattr(_decoder.GraphDecoder, "prefill", lambda decoder, ids: prefill(decoder, ids // 2))


def with_an_empty_cache(monkeypatch):
    prefill = _decoder.GraphDecoder.prefill
    monkeypatch.setattr(_decoder.GraphDecoder, "prefill", lambda decoder, ids: prefill(decoder, ids[:, :1]))


def with_steps_that_store_nothing(monkeypatch):
    step = _decoder.GraphDecoder.step

    def forgetful(decoder):
        before = [(tensor, tensor.clone()) for layer in decoder._layers for tensor in layer._tensors]
        result = step(decoder)
        for tensor, old in before:
            tensor.copy_(old)
        return result

    monkeypatch.setattr(_decoder.GraphDecoder, "step", forgetful)


def with_steps_that_read_past_their_token(monkeypatch):
    monkeypatch.setattr(StaticLayer, "get_seq_length", lambda layer: 0 if layer.position is None else 1023)


@pytest.mark.parametrize(
    "spoil",
    [
        None,
        with_another_prompts_cache,
        with_an_empty_cache,
        with_steps_that_store_nothing,
        with_steps_that_read_past_their_token,
    ],
)
def test_random_weights_tell_a_stale_cache_from_a_right_one(spoil, monkeypatch):
    """At the depth and the context of the GPU's cases, on which the errors depend. The width matters little."""
    monkeypatch.setitem(_shapes.MODELS, "deep", _shapes._model("qwen3", 40, 64, 192, 1, 1, 1024, head_dim=64))
    monkeypatch.setattr(_generate, "cpu_blocks", lambda model: None)
    if spoil:
        spoil(monkeypatch)
    cases = [("w8a8_dynamic_head", _model._Work(1, 1024))]
    (outcome,) = _model._time_sides("deep", cases, torch.device("cpu")).values()
    assert outcome.error > 2 * _model._QUANTIZED_LIMIT if spoil else outcome.us is not None


@pytest.mark.parametrize(
    ("convert", "limit"), [(_model_baselines.fuse_floats, 1e-6), (_model_baselines.quantize_dynamic, 0.05)]
)
def test_the_baselines_are_fused_and_compute_the_model(convert, limit):
    model = tiny_model("qwen2")
    want = logits(model)
    convert(model)
    assert relative_error(logits(model), want) < limit
    layers = [module for module in model.modules() if isinstance(module, _model_baselines._TorchLinear)]
    assert (len(layers), len({id(layer._matrix) for layer in layers})) == (14, 8)
    assert model.lm_head.weight.dtype == torch.float32


def test_what_cannot_be_timed_is_refused(run, tmp_path):
    def refusal(op, model):
        status, out, err = run("bench", op, "--model", model, "--device", "cpu")
        return status, out, err[err.index("narrows: error") :]

    assert_refused(refusal("linear", "qwen3-14b"), "--model is for the cases that start with 'model'")
    assert_refused(refusal("model", tmp_path / "absent"), "not a folder")
    tiny_model("mamba").save_pretrained(tmp_path)
    assert_refused(refusal("model/float32", tmp_path), "cannot decode from a static cache")
    tiny_model().save_pretrained(tmp_path)
    assert_refused(refusal("model/float32/prefill", tmp_path), "context of 128 tokens")
    narrows.quantize_model(tiny_model(), "w8a8_dynamic").save_pretrained(tmp_path)
    assert_refused(refusal("model", tmp_path), "quantized")


def test_another_library_runs_beside_the_rows_with_a_quantized_head(run, tmp_path, monkeypatch):
    class Other:
        BASELINE, TYPES = Baseline("other", "the float model"), ("w8a8_dynamic",)

        def __init__(self, model, scheme, stack):
            self.make_decoder = functools.partial(_decoder.GraphDecoder, model)

    monkeypatch.setattr(_checkout, "other_libraries", lambda table: (Other,))
    for name in ("a", "b"):
        tiny_model().save_pretrained(tmp_path / name)
        options = ("--model", tmp_path / name, "--device", "cpu", "--json", tmp_path / "rows.json")
        assert run("bench", "model/w8a8_dynamic", *options)[0] == 0
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    compared = [(row["id"], row["model"][-1]) for row in rows if "other" in row["peers"]]
    assert compared == [("model/w8a8_dynamic_head/decode_B1", name) for name in "ab"]
