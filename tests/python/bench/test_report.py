"""`narrows bench --show`: the tables and the chart of recorded results."""

import json
import re
import sys

import pytest
import torch

from narrows.bench import _checkout, _fused_moe, _linear
from narrows.cli import main

report = _checkout.load("report")

ROWS = [
    {"id": "linear/w8a8_dynamic/M1_N8_K8", "us": 10, "floor_us": 5, "peers": {"humming_int8": 5, "bfloat16": 20}},
    {"id": "linear/w8a8_dynamic/M128_N8_K8", "us": 10, "peers": {"bfloat16": 80}},
    {"id": "linear/w8a8_dynamic/M512_N8_K8", "us": 1000, "peers": {"int_mm": 900}},
    {"id": "sparse_mla/v41/H8_B1_S1_invariant", "us": 7, "peers": {}},
]


@pytest.fixture
def show(tmp_path, capsys):
    def run(*options, rows=ROWS):
        path = tmp_path / "results.json"
        path.write_text(json.dumps({"device": "A $5 & $6 <GPU>", "rows": rows}))
        return main(["bench", "--show", str(path), *map(str, options)]), *capsys.readouterr()

    return run


def test_a_family_is_compared_with_each_rows_fastest_baseline(show):
    status, out, _ = show()
    assert status == 0
    assert "| Linear, INT8, decode | 2 | 2.00 | 0.50 | 8.00 | `humming_int8` (1), `bfloat16` (1) |" in out
    assert "| Linear, INT8, prefill | 1 | 0.90 | 0.90 | 0.90 | `int_mm` (1) |" in out
    assert "| Linear, INT8, decode | `humming_int8` 0.50, `bfloat16` 4.00 |" in out
    assert "Sparse" not in out


def test_a_prefix_lists_its_rows(show):
    assert show("linear/w8a8_dynamic/M1_")[1].splitlines()[2:] == [
        "| `linear/w8a8_dynamic/M1_N8_K8` | 10 | 50% | `humming_int8` | 5 | 0.50 |"
    ]


@pytest.mark.parametrize("op", [[], ["indexer_topk"]])
def test_unlike_work_is_pointed_out(show, tmp_path, op):
    pytest.importorskip("matplotlib")
    rows = [*ROWS, {"id": "indexer_topk/mxfp4_consumer/B1", "us": 1, "peers": {"deep_gemm_flashinfer": 4}}]
    out = show(*op, "--chart", tmp_path / "chart.svg", rows=rows)[1]
    for text in (out, (tmp_path / "chart.svg").read_text()):
        assert "† Unlike work in Indexer, within candidates: the baselines search all keys" in text
    assert "†" not in show()[1]


def test_names_from_the_file_stay_in_their_cells(show):
    out = show("a", rows=[{"id": "a|`\n\x1b[2J", "us": 1}])[1]
    assert out.splitlines()[2:] == ["| `a????[2J` | 1 |  |  |  |  |"]


def test_the_chart_shows_losses_and_is_repeatable(show, tmp_path):
    pytest.importorskip("matplotlib")
    first, second, wins = (tmp_path / f"{name}.svg" for name in ("first", "second", "wins"))
    assert show("--chart", first)[0] == show("--chart", second)[0] == show("--chart", wins, rows=ROWS[1:2])[0] == 0
    svg = first.read_text()
    assert svg == second.read_text()
    # matplotlib draws text as outlines, each after a comment that holds it.
    assert {"Linear, INT8, decode", "2.00×", "0.90×", "Humming"} <= set(re.findall("<!-- (.*) -->", svg))
    assert report.chart._BEHIND in svg
    assert report.chart._BEHIND not in wins.read_text()


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        (["rope"], ROWS, "starts with 'rope'"),
        (["--chart", "chart.png"], ROWS, "must end in .svg"),
        (["--chart", "chart.svg"], ROWS[-1:], "none of these cases has a baseline"),
        (["--chart", "chart.svg"], ROWS, "needs matplotlib"),
        ([], [{"id": "a", "us": None}], "times of a must be positive"),
        ([], [{"id": "a", "us": 1, "peers": [2]}], "times of a must be positive"),
    ],
)
def test_refusals(show, monkeypatch, options, rows, message):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, _, error = show(*options, rows=rows)
    assert status == 1
    assert message in error


def test_a_chart_needs_recorded_results(capsys):
    assert main(["bench", "--chart", "chart.svg"]) == 1
    assert "needs --show" in capsys.readouterr().err


def test_no_recorded_operator_row_with_a_baseline_is_left_off_the_chart():
    _, rows = report.families.read_cases(report.pages.RESULTS)
    charted = {row.id for family in report.families.group(rows) for row in family.cases}
    assert {row.id for row in rows if row.baselines and not row.id.startswith("model/")} - charted <= {
        "linear/host_time"
    }


@pytest.mark.parametrize("page", report.pages.PAGES, ids=lambda page: page.name)
def test_the_docs_show_the_recorded_figures(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- generated: models -->" in text
    figures = report.figures.Figures(report.pages.RESULTS)
    assert text == report.pages.filled(text, figures), "run `python -m benchmarks.report`"


def test_the_chart_in_the_docs_shows_the_recorded_families():
    """By its texts, since the outlines depend on the release of matplotlib."""
    texts = re.findall("<!-- (.*) -->", report.pages.CHART.read_text(encoding="utf-8"))
    families = report.families.group(report.families.read_cases(report.pages.RESULTS)[1])
    assert {family.label for family in families} <= set(texts)
    means = [text for text in texts if re.fullmatch(r"\d+\.\d\d×", text)]
    assert means == [f"{family.mean:.2f}×" for family in families], "run `python -m benchmarks.report`"


def filled_docs(path, rows):
    path.write_text(json.dumps({"device": "GPU", "method": "isolated", "rows": rows}))
    return report.pages.filled(report.pages.PAGES[1].read_text(encoding="utf-8"), report.figures.Figures(path))


def test_the_docs_leave_out_what_was_not_measured(tmp_path):
    rows = [
        {"id": "linear/w8a8_dynamic/M1_N4096_K4096", "us": 12.34, "peers": {"bfloat16": 1234.5}},
        {"id": "linear/fp8_block/M128_N4096_K4096", "us": 20, "peers": {}},
    ]
    text = filled_docs(tmp_path / "results.json", rows)
    assert "| N × K | M | `w8a8_dynamic` | `fp8_block` | torch in bfloat16 |" in text
    assert "| 4096 × 4096 | 1 | 12.3 |  | 1,234 |\n| 4096 × 4096 | 128 |  | 20.0 |  |\n\n" in text
    assert "<!-- generated: experts -->\n\nNot measured." in text


def test_the_vllm_table_has_speedups_where_vllm_has_a_method(tmp_path):
    rows = [
        {"id": "vllm/moe/w8a8_dynamic/decode_B32", "us": 80, "peers": {"vllm_int8": 100}},
        {"id": "vllm/moe/w4a8_dynamic/decode_B32", "us": 50, "peers": {}},
    ]
    (tmp_path / "vllm.json").write_text(json.dumps({"device": "H200", "versions": {"vllm": "0.35.0"}, "rows": rows}))
    text = filled_docs(tmp_path / "results.json", [])
    assert "| Qwen3-30B-A3B | `w8a8_dynamic` |  | 1.25× |  |  |\n\nOn an H200, with vLLM 0.35.0." in text


def test_a_deepseek_model_has_one_line_with_its_shards_prefill(tmp_path):
    speedups = {"v32/decode_B1": 125, "v32_shard/prefill_T8192": 110}
    rows = [{"id": f"vllm/{case}", "us": 100, "peers": {"vllm": us}} for case, us in speedups.items()]
    (tmp_path / "vllm.json").write_text(json.dumps({"device": "H200", "versions": {"vllm": "0.35.0"}, "rows": rows}))
    assert "| DeepSeek V3.2 | 1.25× |  | 1.10× |\n\nOn an H200" in filled_docs(tmp_path / "results.json", [])


def test_every_gpu_case_of_linear_and_fused_moe_has_a_family_and_the_tables_their_columns(tmp_path):
    ids = [case_id for op in (_linear, _fused_moe) for case_id in op.case_ids(torch.device("cuda"))]
    rows = [{"id": case_id, "us": 1, "peers": {"bfloat16": 2}} for case_id in ids if case_id != "linear/host_time"]
    text = filled_docs(tmp_path / "results.json", rows)
    families = report.families.group(report.families.read_cases(tmp_path / "results.json")[1])
    assert sum(len(family.cases) for family in families) == len(rows)
    assert "| Linear, W4A16, decode | 24 | 2.00 |" in text
    assert "`w4a8_float_groups` | `fp8_block32` | `w4a16` | `nvfp4` |" in text
    assert "`fp8_block` | `mxfp4_fp8` | `w4a16` |" in text


def test_the_cpus_layers_have_a_table(tmp_path):
    rows = [{"id": f"linear/{s}_N4096_K4096", "us": 10, "peers": {"dynamic_int8": 17}} for s in ("a/M1", "b/M16")]
    (tmp_path / "cpu.json").write_text(json.dumps({"device": "CPU", "rows": rows}))
    filled_docs(tmp_path / "results.json", [])
    lines = report.figures.Figures(tmp_path / "results.json").cpu_layers().splitlines()
    assert lines[2:] == ["| `a` | 10 (1.70×) |  |", "| `b` |  | 10 (1.70×) |"]


def test_a_family_with_only_eager_torch_says_so():
    cases = [report.families.Recorded("indexer_topk/fp8/H32_Q4096", 1, None, {"torch_widened": 13})]
    (note,) = report.families.notes(report.families.group(cases))
    assert note.endswith("only the formula in eager torch.")


def test_the_docs_need_no_baseline(tmp_path):
    rows = [row | {"peers": {}} for row in json.loads(report.pages.RESULTS.read_text())["rows"]]
    text = filled_docs(tmp_path / "results.json", rows)
    assert "×)" not in text
    assert "| FlashMLA |" not in text
