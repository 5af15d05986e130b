"""The chart of speed against the baselines."""

import io
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

from narrows.bench._results import replace_file

from .families import Family, notes

# The background is transparent, and these have much the same contrast with white as with black.
_TEXT, _AHEAD, _BEHIND = "#747c87", "#2f81e8", "#d9600f"
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _TEXT),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    "font.size": 10.5,
    "text.parse_math": False,
    # The same results give the same file.
    "svg.hashsalt": "narrows",
}
_TICKS = (0.5, 1, 2, 3, 5, 10, 20)
_INCHES_WIDE, _INCHES_A_FAMILY, _INCHES_AROUND = 9.5, 0.27, 1.3
_NOTE_COLUMNS = 160
# By the start of a baseline's name. The other baselines are torch's.
_LIBRARIES = {
    "deep_gemm_flashinfer": "DeepGEMM + FlashInfer",
    "deep_gemm": "DeepGEMM",
    "humming": "Humming",
    "flash_mla": "FlashMLA",
    "vllm_cutlass": "vLLM's CUTLASS",
    "torch.compile": "torch.compile",
}


def draw_chart(device: str, families: list[Family], path: Path) -> None:
    """Writes an SVG with a line for each family from its worst case to its best, and a dot at its mean."""
    if path.suffix.lower() != ".svg":
        raise ValueError(f"bench: the chart is an SVG, so its name must end in .svg, got {path}")
    if not families:
        raise ValueError("bench: none of these cases has a baseline to chart it against")
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise RuntimeError("bench: the chart needs matplotlib: pip install 'narrows[chart]'") from None
    with matplotlib.rc_context(_STYLE), io.StringIO() as svg:
        figure = Figure((_INCHES_WIDE, _INCHES_A_FAMILY * len(families) + _INCHES_AROUND), layout="constrained")
        figure.suptitle(f"narrows against each case's fastest baseline, on {device}", fontweight="bold")
        axes = figure.subplots()
        _draw_scale(axes, families)
        for place, family in enumerate(families):
            _draw_family(axes, place, family)
        lines = "\n".join(textwrap.fill(note, _NOTE_COLUMNS) for note in notes(families))
        # Below the figure, which is cropped to its contents when it is saved.
        figure.text(0.01, -0.01, lines, fontsize=8.5, verticalalignment="top", linespacing=1.5)
        figure.savefig(
            svg, format="svg", transparent=True, bbox_inches="tight", metadata={"Date": None, "Creator": None}
        )
        replace_file(path, svg.getvalue())


def _draw_scale(axes: Any, families: list[Family]) -> None:
    ends = [1, *(family.cases[end].speedup for family in families for end in (0, -1))]
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}×" for tick in _TICKS])
    axes.set_yticks(range(len(families)), [family.label for family in families])
    axes.set(xlim=(min(ends) / 1.1, max(ends) * 1.3), ylim=(len(families) - 0.5, -1.5))
    axes.set_xlabel("The baseline's time over ours: the geometric mean, on a line from the worst case to the best")
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.grid(axis="x", color=_TEXT, alpha=0.2)
    axes.axvline(1, color=_TEXT, linewidth=1.2)
    _draw_columns(axes, -1, "Mean", "Usual fastest baseline", _TEXT)


def _draw_family(axes: Any, place: int, family: Family) -> None:
    worst, best = family.cases[0].speedup, family.cases[-1].speedup
    for left, right, color in ((worst, min(best, 1), _BEHIND), (max(worst, 1), best, _AHEAD)):
        if left < right:
            axes.plot([left, right], [place, place], color=color, linewidth=3, alpha=0.6, solid_capstyle="butt")
    color = _AHEAD if family.mean >= 1 else _BEHIND
    axes.plot(family.mean, place, "o", color=color, markersize=8)
    libraries = Counter(_library(case.fastest_baseline) for case in family.cases)
    _draw_columns(axes, place, f"{family.mean:.2f}×", libraries.most_common(1)[0][0], color)


def _draw_columns(axes: Any, place: int, mean: str, library: str, color: str) -> None:
    options = {"transform": axes.get_yaxis_transform(), "verticalalignment": "center"}
    axes.text(1.1, place, mean, color=color, fontweight="bold", horizontalalignment="right", **options)
    axes.text(1.13, place, library, fontweight="bold" if place < 0 else "normal", **options)


def _library(baseline: str) -> str:
    return next((library for start, library in _LIBRARIES.items() if baseline.startswith(start)), "torch")
