"""Where `narrows bench` looks for the code that is not in the wheel."""

import importlib.metadata
import json
import types
from pathlib import Path

import pytest

from narrows.bench import _checkout

ROOT = Path(__file__).resolve().parents[3]


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Makes narrows look installed from a wheel, with this record of its origin, for a user in a foreign folder."""
    for name in ("baselines", "report"):
        (tmp_path / "benchmarks" / name).mkdir(parents=True)
        (tmp_path / "benchmarks" / name / "__init__.py").write_text("raise AssertionError('foreign code ran')")
    (tmp_path / "site-packages/narrows").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_checkout, "_PACKAGE", tmp_path / "site-packages/narrows")
    monkeypatch.setattr(_checkout, "load", _checkout.load.__wrapped__)

    def record(origin):
        distribution = types.SimpleNamespace(read_text=lambda _name: origin and json.dumps(origin))
        monkeypatch.setattr(importlib.metadata, "distribution", lambda _name: distribution)

    return record


@pytest.mark.parametrize(
    "origin", [None, {"url": "file:///narrows.whl", "archive_info": {}}, {"url": "file:///removed", "dir_info": {}}]
)
def test_the_working_directory_is_never_searched(install, run, origin):
    install(origin)
    assert _checkout.other_libraries("LINEAR") == ()
    status, _, error = run("bench", "--show", ROOT / "benchmarks/h100.json")
    assert status == 1
    assert "install narrows from a checkout" in error


def test_the_checkout_that_was_installed_is_found(install):
    install({"url": ROOT.as_uri(), "dir_info": {}})
    assert _checkout._checkout() == ROOT


def test_every_table_of_baselines_loads_without_its_libraries():
    assert all(_checkout.other_libraries(table) for table in ("LINEAR", "MOE", "INDEXER", "SPARSE_MLA"))
