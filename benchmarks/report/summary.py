"""Markdown tables of a results file."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean

from .chart import draw_chart
from .families import Family, Recorded, group, notes, read_cases


def show(path: Path, op: str | None, chart_path: Path | None) -> None:
    """Prints the families of a results file, or each case that starts with `op`. May draw them too."""
    device, cases = read_cases(path)
    cases = [case for case in cases if case.id.startswith(op or "")]
    if not cases:
        raise ValueError(f"bench: no case of {path} starts with {op or ''!r}")
    families = group(cases)
    if chart_path is not None:
        draw_chart(device, families, chart_path)
    if op:
        header = ("Case", "µs", "Of roofline", "Fastest baseline", "µs", "Speedup")
        print(table(header, map(_case_cells, cases)))
    else:
        print(family_table(families), baseline_table(families), sep="\n\n")
    for note in notes(families):
        print(f"\n{note}")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def family_table(families: list[Family]) -> str:
    header = ("Family", "Cases", "Speedup", "Worst", "Best", "Fastest baseline (cases)")
    return table(header, map(_family_cells, families))


def baseline_table(families: list[Family]) -> str:
    rows = ((family.label, ", ".join(_by_baseline(family))) for family in families)
    return table(("Family", "Speedup over each baseline"), rows)


def code(name: str) -> str:
    """A name from the file, with nothing left in it that would end its cell or move a terminal's cursor."""
    return "`" + "".join(c if c.isprintable() and c not in "`|" else "?" for c in name) + "`"


def _case_cells(case: Recorded) -> list[str]:
    cells = [code(case.id), f"{case.us:,g}", f"{case.roofline_us / case.us:.0%}" if case.roofline_us else ""]
    if not case.baselines:
        return [*cells, "", "", ""]
    return [*cells, code(case.fastest_baseline), f"{case.baselines[case.fastest_baseline]:,g}", f"{case.speedup:.2f}"]


def _family_cells(family: Family) -> list[str]:
    speedups = (family.mean, family.cases[0].speedup, family.cases[-1].speedup)
    baselines = ", ".join(f"{code(name)} ({count})" for name, count in family.fastest_baselines.most_common())
    return [family.label, str(len(family.cases)), *(f"{speedup:.2f}" for speedup in speedups), baselines]


def _by_baseline(family: Family) -> Iterator[str]:
    """Geometric means over the cases that each baseline serves, the closest baseline first."""
    speedups: dict[str, list[float]] = {}
    for case in family.cases:
        for name, us in case.baselines.items():
            speedups.setdefault(name, []).append(us / case.us)
    for mean, name in sorted((geometric_mean(values), name) for name, values in speedups.items()):
        yield f"{code(name)} {mean:.2f}"
