"""`narrows.bench`, on tiny shapes."""

import functools
import json
import time

import pytest
import torch

import narrows
from narrows import bench
from narrows.bench import (
    _baselines,
    _formulas,
    _linear,
    _linear_baselines,
    _machine,
    _memory_bound,
    _moe_baselines,
    _nz,
    _results,
    _shapes,
    _timer,
    _weights,
)
from narrows.bench._case import Baseline
from narrows.cli import main

CPU = torch.device("cpu")
ROW = "linear/w8a8_dynamic/M1_N128_K512"
OTHER_ROW = "linear/w8a8_dynamic/M40_N128_K512"


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    monkeypatch.setattr(_shapes, "LINEAR_WEIGHTS", dict.fromkeys(("cpu", "cuda"), ((128, 512),)))
    monkeypatch.setattr(_shapes, "LINEAR_TOKENS", dict.fromkeys(("cpu", "cuda"), (1, 40)))
    monkeypatch.setattr(_shapes, "MEMORY_BOUND_TOKENS", (1, 256))
    monkeypatch.setattr(_shapes, "CHANNELS", 256)
    monkeypatch.setattr(_shapes, "INDEXER_WORK", {"cpu": ((1, 1, 1024),), "cuda": ((2, 1, 4096), (1, 8, 4096))})
    monkeypatch.setattr(_shapes, "SPARSE_MLA_CPU", (4, 16, 64, (1, 3)))
    monkeypatch.setattr(_shapes, "MLA_SIZES", (128, 64, 64, 32, 32))
    monkeypatch.setattr(_shapes, "PINNED_ROWS", 4096)
    monkeypatch.setattr(_shapes, "MOE_LAYERS", {"": _shapes.MoeLayer(8, 128, 128, 2, 1)})
    monkeypatch.setitem(_shapes.MODELS, "smollm2-135m", _shapes._model("llama", 1, 64, 128, 2, 1, 32))
    monkeypatch.setitem(_shapes.MODEL_WORK, "cpu", ((1,), 4, 4))
    monkeypatch.setattr(_timer, "COLD_BYTES", 100_000)
    monkeypatch.setattr(_timer, "_ROUNDS", 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.json"


def read_cases(path):
    return {row["id"]: row for row in json.loads(path.read_text())["rows"]}


def results_text(*ids):
    rows = [{"id": case_id, "us": 1e9} for case_id in ids]
    return json.dumps(
        {"device": _machine.device_name(CPU), "method": "isolated", "note": "kept", "rows": rows}, indent=1
    )


def test_a_full_run_checks_and_stores_every_row(path, capsys):
    bench.run(None, path, CPU)
    rows, report = read_cases(path), capsys.readouterr().out
    operators = {case_id.split("/")[0] for case_id in rows}
    assert operators >= {
        "mla_preprocess",
        "compress_kv",
        "rope",
        "write_cache",
        "read_cache",
        "linear",
        "quantize",
        "dequantize",
        "to_nz",
        "from_nz",
        "indexer_topk",
        "moe_route",
        "fused_moe",
        "prepare_indices",
        "sparse_mla",
        "engram_hash",
        "engram_lookup",
        "engram_gate",
        "hc_pre",
        "hc_post",
    }
    assert all(row["us"] > 0 and case_id in report for case_id, row in rows.items())
    assert all(row["peers"] or case_id.startswith("model/float32/") for case_id, row in rows.items())
    assert rows[ROW]["peers"].keys() == {"float32", "dynamic_int8"}
    assert rows[ROW]["backends"] == {"native": {key: rows[ROW][key] for key in ("us", "error", "kernel")}}
    assert json.loads(path.read_text())["method"] == "isolated"
    assert json.loads(path.read_text())["versions"]["narrows"] == narrows.__version__
    assert sum('"id"' in line for line in path.read_text().splitlines()) == len(rows)


@pytest.mark.parametrize("variant", [*_shapes.LINEAR_SCHEMES["cuda"], "mxfp4", "mxfp4_fp8"])
@pytest.mark.parametrize("shape", [(64, 256), (3, 64, 256)])
def test_the_timed_weights_are_close_to_their_floats(device, variant, shape):
    w = torch.randn(shape, device=device).bfloat16()
    weight = _weights.make_weight(w, variant)
    assert _formulas.relative_error(weight.dequantize(), w) < 0.13
    assert ("zero_point" in weight.unpack()) == (variant == "w4a16")
    assert (_weights.activation_type(weight) is None) == (variant in ("w4a16", "nvfp4", "mxfp4"))


def test_the_experts_of_every_scheme_pass_their_check(device, path, monkeypatch):
    device, schemes = torch.device(device), _shapes.MOE_WORK["cuda"][""][0]
    monkeypatch.setitem(_shapes.MOE_WORK, device.type, {"": (schemes, ((5, False),))})
    # Enough activations between the two GEMMs that no single FP8 code decides the error.
    monkeypatch.setitem(_shapes.MOE_LAYERS, "", _shapes.MOE_LAYERS[""]._replace(intermediate=1024))
    bench.run("fused_moe", path, device)
    assert list(read_cases(path)) == [f"fused_moe/{scheme}/T5" for scheme in schemes]


def test_schemes_share_the_time_of_a_baseline_of_experts_and_its_failure(monkeypatch):
    works, fails, made = Baseline("works", ""), Baseline("fails", ""), []

    def make(baseline, _x, _work):
        made.append(baseline)
        return _baselines.Contender([lambda: None], lambda _y: float(baseline is fails), 0.5)

    makers = {baseline: functools.partial(make, baseline) for baseline in (fails, works)}
    monkeypatch.setattr(_moe_baselines._Torch, "makers", lambda _self, _scheme: makers)
    monkeypatch.setattr(_moe_baselines._checkout, "other_libraries", lambda _table: ())
    baselines = _moe_baselines.MoeBaselines(torch.ones(2, 4, 4), torch.ones(2, 4, 2))
    work = (torch.ones(1, 4), torch.zeros(1, 1, 1, dtype=torch.int32))
    first, second, _ = (baselines.times(*case, *work) for case in (("w4a16", 1), ("fp8_block", 1), ("w4a16", 2)))
    assert list(first) == [works]
    assert second == first
    assert made == [fails, works] * 2


def test_rows_on_a_gpu_have_torchs_baselines(gpu, path):
    bench.run("linear", path, torch.device(gpu))
    bench.run("quantize/int8_row/T1_", path, torch.device(gpu))
    baselines = {name for row in read_cases(path).values() for name in row["peers"]}
    assert baselines >= {"bfloat16", "int_mm", "scaled_mm_row", "int4_weight_only", "torch.compile"}


@pytest.mark.parametrize(
    ("op", "baseline", "packages"),
    [
        ("linear/fp8_block/M40", "deep_gemm", ["deep_gemm"]),
        ("linear/w8a8_dynamic/M40", "humming_int8", ["humming"]),
        ("linear/w8a8_dynamic/M40", "vllm_cutlass_int8", ["vllm"]),
        ("linear/fp8_per_channel/M1_", "vllm_cutlass_fp8", ["vllm"]),
        ("linear/fp8_block/M40", "vllm_cutlass_fp8_block", ["vllm"]),
        ("indexer_topk/mxfp4/H32_top512_B2", "deep_gemm_flashinfer", ["deep_gemm", "flashinfer"]),
        ("indexer_topk/int8/H32_top512_Q8_L4096", "torch_widened", []),
        ("sparse_mla/v41/H8_B16_S1", "flash_mla_nearest", ["flash_mla"]),
        ("fused_moe/w4a8_dynamic/T16", "grouped_mm", []),
        ("linear/w4a16/M40", "humming_int4_zero_points_bfloat16", ["humming"]),
        ("linear/nvfp4/M40", "humming_nvfp4_bfloat16", ["humming"]),
        ("fused_moe/mxfp4_fp8/T16", "humming_mxfp4_fp8_indexed", ["humming"]),
    ],
)
def test_an_installed_baseline_runs_on_a_gpu(gpu, path, op, baseline, packages):
    for package in packages:
        pytest.importorskip(package)
    bench.run(op, path, torch.device(gpu))
    assert any(baseline in row["peers"] for row in read_cases(path).values())


def test_pinned_rows_give_their_rate(gpu, path, capsys):
    bench.run("engram_lookup/pinned", path, torch.device(gpu))
    row = read_cases(path)["engram_lookup/pinned_fp8/T256_R4096"]
    assert row["rows_per_second"] == pytest.approx(256 * 24 / row["us"] * 1e6, rel=0.01)
    assert "million rows per second: narrows" in capsys.readouterr().out


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_partial_run_replaces_only_its_own_rows(path, encoding, newline):
    path.write_text(results_text("another/row", ROW, OTHER_ROW), encoding=encoding, newline=newline)
    bench.run("linear/w8a8_dynamic/M1_", path, CPU)
    assert [(case_id, row["us"] == 1e9) for case_id, row in read_cases(path).items()] == [
        ("another/row", True),
        (ROW, False),
        (OTHER_ROW, True),
    ]
    assert json.loads(path.read_text())["note"] == "kept"


@pytest.mark.parametrize(
    ("op", "choices"),
    [
        ("matmul", "linear, quantize, dequantize, rms_norm_quantize, gated_quantize"),
        ("linear/w2", "linear/w8a8_dynamic, linear/w4a8"),
    ],
)
def test_an_unknown_op_is_refused_with_the_choices(op, choices):
    with pytest.raises(ValueError, match=f"{op}.*{choices}"):
        bench.run(op, None, CPU)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"device": "Other GPU", "rows": []}', "results from 'Other GPU'"),
        (b'{"device": "Other GPU", "rows": [', "not a results file"),
        (b'{"device": "Other GPU", "rows": [{"us": 1}]}', "not a results file"),
        (b'{"device": "Other GPU", "rows": [{"id": "a"}, {"id": "a"}]}', "not a results file"),
        (b"[]", "not a results file"),
        (b"\x89PNG\xff", "not a results file"),
    ],
)
def test_a_foreign_file_is_refused_before_timing_and_left_alone(path, monkeypatch, content, message):
    monkeypatch.delattr(_linear, "measure")
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        bench.run(ROW, path, CPU)
    assert path.read_bytes() == content


@pytest.mark.parametrize("method", ['"method": "chained",', ""])
def test_a_file_of_another_method_is_refused(path, method):
    path.write_text(text := results_text(ROW).replace('"method": "isolated",', method))
    with pytest.raises(ValueError, match="not measured by the isolated method"):
        bench.run(ROW, path, CPU)
    assert path.read_text() == text


def test_each_call_on_a_gpu_follows_a_separator_whose_time_is_subtracted(gpu):
    device = torch.device(gpu)
    counter = _timer._capture_place(torch.cuda.current_device())[1].func.__self__
    seen = torch.zeros(64, device=device)
    _timer.time_each({"": [functools.partial(place.copy_, counter[0]) for place in seen]}, device)
    assert (seen.diff() == 1).all()
    assert _timer.time_calls([lambda: None] * 256, device) < 0.5


@pytest.mark.parametrize("name", [".", "missing/results.json"])
def test_a_path_that_cannot_be_written_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="must be a file in a folder"):
        bench.run(ROW, tmp_path / name, CPU)


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_wrong_row_loses_its_time_and_fails_the_run(path, monkeypatch, capsys, factor):
    def spoil_the_last_of_many_tokens(x, weight):
        y = narrows.linear(x, weight)
        y[-1] *= factor if len(x) > 1 else 1
        return y

    monkeypatch.setattr(_linear, "linear", spoil_the_last_of_many_tokens)
    monkeypatch.setattr(_linear, "which_kernel", lambda _op, *args: narrows.which_kernel("linear", *args))
    path.write_text(results_text(OTHER_ROW))
    with pytest.raises(RuntimeError, match=f"1 of 2 cases, first in {OTHER_ROW}"):
        bench.run("linear/w8a8_dynamic", path, CPU)
    assert list(read_cases(path)) == [ROW]
    assert "wrong" in capsys.readouterr().out


def test_a_copy_must_be_exact(monkeypatch):
    monkeypatch.setattr(_nz, "to_nz", lambda x: narrows.to_nz(x.roll(1)))
    with pytest.raises(RuntimeError, match="2 of 2 cases"):
        bench.run("to_nz", None, CPU)


def test_an_interrupted_run_keeps_and_prints_its_finished_rows(path, monkeypatch, capsys):
    def interrupt(*_args):
        raise KeyboardInterrupt

    monkeypatch.setattr(_linear, "_host_time", interrupt)
    with pytest.raises(KeyboardInterrupt):
        bench.run("linear", path, CPU)
    assert OTHER_ROW in read_cases(path)
    assert OTHER_ROW in capsys.readouterr().out
    finished = read_cases(path)
    bench.run("to_nz", path, CPU)
    assert {case_id: row for case_id, row in read_cases(path).items() if not case_id.startswith("to_nz")} == finished
    assert len(read_cases(path)) > len(finished)


def test_a_failed_write_loses_nothing(path, monkeypatch):
    def fill_the_disk(draft, text, **_options):
        draft.write_bytes(text[:10].encode())
        raise OSError("No space left on device")

    path.write_text(results_text(ROW))
    monkeypatch.setattr(_results.Path, "write_text", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        bench.run(ROW, path, CPU)
    assert path.read_text() == results_text(ROW)
    assert list(path.parent.iterdir()) == [path]


def refuse(_x):
    raise AssertionError("unsupported shape")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gemm": refuse}, "Leaving out float32: AssertionError: unsupported shape"),
        ({"gemm": lambda x: lambda weight: x.flip(1) @ weight[0].T}, "Leaving out float32: ValueError: its result"),
        ({"gemm": lambda x: lambda weight: x @ weight[0].T * torch.nan}, "off by nan"),
        ({"baseline": Baseline("float32", "", ("a-package-that-is-not-installed",)), "gemm": refuse}, None),
    ],
    ids=["refuses", "wrong", "nan", "absent"],
)
def test_a_baseline_is_left_out_and_the_run_goes_on(path, monkeypatch, caplog, change, message):
    floats, int8 = _linear_baselines.BASELINES["cpu"]
    monkeypatch.setitem(_linear_baselines.BASELINES, "cpu", (floats._replace(**change), int8))
    bench.run(ROW, path, CPU)
    assert list(read_cases(path)[ROW]["peers"]) == ["dynamic_int8"]
    assert message in caplog.text if message else not caplog.text


def test_the_versions_of_the_baselines_that_ran_are_kept(path, monkeypatch):
    floats = _linear_baselines.BASELINES["cpu"][0]
    monkeypatch.setitem(
        _linear_baselines.BASELINES, "cpu", (floats._replace(baseline=Baseline("other", "", ("pytest",))),)
    )
    bench.run(ROW, path, CPU)
    bench.run("to_nz", path, CPU)
    assert json.loads(path.read_text())["versions"]["pytest"] == pytest.__version__


@pytest.mark.parametrize("op", [ROW, "to_nz", "fused_moe/w8a8", "indexer_topk/int8", "sparse_mla/bf16", "mla_pre"])
def test_baselines_can_be_left_out(path, op):
    assert main(["bench", op, "--no-peers", "--json", str(path), "--device", "cpu"]) == 0
    assert {len(row["peers"]) for row in read_cases(path).values()} == {0}


def test_the_roofline_counts_what_must_be_read_and_written(path, monkeypatch):
    monkeypatch.setattr(_memory_bound, "roofline_us", lambda _device, nbytes: nbytes)
    bench.run("quantize/fp8_t", path, CPU)
    rows = read_cases(path)
    assert rows["quantize/fp8_tile128/T1_K256"]["floor_us"] == 512 + 256 + 2 * 4
    assert rows["quantize/fp8_tensor/T1_K256"]["floor_us"] == 2 * 512 + 256 + 4


def test_copies_of_a_weight_share_no_memory():
    copies = _linear._packed_copies(narrows.quantize_weight(torch.randn(16, 128), "w4a8_dynamic"))
    assert len({copy._storage.data_ptr() for copy in copies}) * copies[0].nbytes >= _timer.COLD_BYTES


def test_contenders_take_turns_and_move_on_to_their_next_copy(monkeypatch):
    log = []

    def work(name):
        log.append(name)
        return name

    monkeypatch.setattr(time, "perf_counter", lambda: sum(0.004 if name[0] == "a" else 0.02 for name in log))
    calls = {contender: [functools.partial(work, f"{contender}{copy}") for copy in range(2)] for contender in "ab"}
    timings = _timer.time_each(calls, CPU)
    assert " ".join(log) == "a0 b0 a1 a0 b1 a1 a0 b0 a1 a0 b1"
    assert timings == {"a": (pytest.approx(4000), "a0"), "b": (pytest.approx(20000), "b1")}


@pytest.mark.parametrize(("seconds", "turns"), [(0.1, 11), (0.3, 3)])
def test_slow_calls_get_fewer_turns(monkeypatch, seconds, turns):
    log = []
    monkeypatch.setattr(_timer, "_ROUNDS", 11)
    monkeypatch.setattr(time, "perf_counter", lambda: sum(log))
    assert _timer.time_calls([lambda: log.append(seconds)], "cpu") == pytest.approx(seconds * 1e6)
    assert len(log) == 1 + turns
