"""Writes the recorded figures into the pages that show them."""

import re
from pathlib import Path

from narrows.bench._results import replace_file

from .chart import draw_chart
from .families import group, read_cases
from .figures import Figures

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "benchmarks/h100.json"
CHART = ROOT / "docs/speed.svg"
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")

_BLOCK = re.compile(r"^(<!-- generated: (\w+) -->\n).*?^(<!-- end -->)$", re.MULTILINE | re.DOTALL)


def filled(text: str, figures: Figures) -> str:
    """A page with new contents between each `<!-- generated: name -->` and its `<!-- end -->`."""
    return _BLOCK.sub(lambda block: f"{block[1]}\n{getattr(figures, block[2])()}\n\n{block[3]}", text)


def write_all() -> None:
    figures = Figures(RESULTS)
    for page in PAGES:
        replace_file(page, filled(page.read_text(encoding="utf-8"), figures))
    device, cases = read_cases(RESULTS)
    draw_chart(device, group(cases), CHART)
