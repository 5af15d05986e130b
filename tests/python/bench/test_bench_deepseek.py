"""The cases of a whole DeepSeek V4 and V4.1, at tiny sizes."""

import json
import math

import pytest
import torch
from support.v4_checkpoint import TinyCheckpoint

from narrows._hf.models.deepseek_v4._architecture import parse_architecture, text_settings
from narrows._hf.models.deepseek_v4._engram import bucket_sizes
from narrows._hf.models.deepseek_v4._layout import Kind, expected_tensors
from narrows.bench import _deepseek_model, _runner
from narrows.bench._deepseek_model import DEEPSEEK_SHAPES, Shape, _Work


@pytest.mark.parametrize("kind", ["v4", "v41"])
def test_the_rows(kind, device, run, tmp_path, monkeypatch):
    works = {"decode_B1": _Work(True, 300), "prefill_T12": _Work(False, 12)}
    monkeypatch.setitem(DEEPSEEK_SHAPES, "tiny", Shape(text_settings(TinyCheckpoint(kind).config), works, kind == "v4"))
    for name, value in {"_PROBE_BYTES": 2**20, "_DECODE_STEPS": 2, "_WARM_STEPS": 1, "_PROMPTS": 1}.items():
        monkeypatch.setattr(_deepseek_model, name, value)
    status, _, err = run("bench", "model", "--model", "tiny", "--device", device, "--json", tmp_path / "rows.json")
    assert status == 0, err
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert [row["id"] for row in rows] == [f"model/tiny/{work}" for work in works]
    assert all(min(row["floor_us"], row["us"], row["error"]) > 0 for row in rows), rows


def test_they_run_only_when_named():
    assert not any("deepseek" in case_id for case_id in _runner.case_ids(torch.device("cuda")))
    assert "model/deepseek-v4-flash/prefill_T8192" in _runner.case_ids(torch.device("cuda"), "deepseek-v4-flash")


def test_the_shapes_are_the_published_ones():
    tensors = expected_tensors(parse_architecture(DEEPSEEK_SHAPES["deepseek-v4-flash"].settings)).values()
    assert sum(math.prod(shape) * 17 // 32 for kind, shape in tensors if kind is Kind.EXPERT) == 147_169_738_752
    cut = parse_architecture(DEEPSEEK_SHAPES["deepseek-v41-flash-cut"].settings)
    assert bucket_sizes(cut.engram).shape == (1, 3, 8)
