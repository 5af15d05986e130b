"""Loads the parts of the benchmarks that are not in the wheel, from the checkout that narrows was installed from.

The working directory is never searched: it may hold anybody's `benchmarks` folder.
"""

import functools
import importlib.metadata
import importlib.util
import json
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

_PACKAGE = Path(__file__).resolve().parents[1]


def _checkout() -> Path | None:
    if _PACKAGE.parent.name == "python" and (_PACKAGE.parents[1] / "pyproject.toml").is_file():
        return _PACKAGE.parents[1]  # An editable install
    # `pip install .` records the folder that it built (PEP 610).
    origin = json.loads(importlib.metadata.distribution("narrows").read_text("direct_url.json") or "{}")
    if "dir_info" not in origin:
        return None
    folder = Path(url2pathname(urlsplit(origin["url"]).path))
    # It may have been a temporary folder, whose name another user has taken since.
    return folder if folder.is_dir() and folder.stat().st_uid in (os.getuid(), _PACKAGE.stat().st_uid) else None


@functools.cache
def load(name: str) -> ModuleType | None:
    """The package `benchmarks/<name>`, or None without a checkout."""
    checkout = _checkout()
    if checkout is None or not (path := checkout / "benchmarks" / name / "__init__.py").is_file():
        return None
    spec = importlib.util.spec_from_file_location(f"_narrows_benchmarks_{name}", path)
    if spec is None or spec.loader is None:
        return None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def other_libraries(table: str) -> tuple[Any, ...]:
    """A table of `benchmarks/baselines`. Without a checkout it is empty, which leaves the baselines from torch."""
    baselines = load("baselines")
    return () if baselines is None else tuple(getattr(baselines, table))


def show(path: Path, op: str | None, chart_path: Path | None) -> None:
    report = load("report")
    if report is None:
        raise RuntimeError("bench: --show needs the folder benchmarks/report: install narrows from a checkout")
    report.show(path, op, chart_path)
