"""Markdown tables of a results file."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean

from narrows.bench._chart import draw_chart
from narrows.bench._families import Family, Recorded, group, read_rows


def show(path: Path, op: str | None, chart_path: Path | None) -> None:
    """Prints the families of a results file and their peers, or each row that starts with `op`. May draw them too."""
    device, rows = read_rows(path)
    rows = [row for row in rows if row.id.startswith(op or "")]
    if not rows:
        raise ValueError(f"bench: no row of {path} starts with {op or ''!r}")
    families = group(rows)
    if chart_path is not None:
        draw_chart(device, families, chart_path)
    if op:
        _print_table(("Row", "µs", "Of floor", "Fastest peer", "µs", "Speedup"), map(_row_cells, rows))
        return
    _print_table(("Family", "Rows", "Speedup", "Worst", "Best", "Fastest peer (rows)"), map(_family_cells, families))
    print()
    _print_table(("Family", "Speedup over each peer"), ((each.name, ", ".join(_by_peer(each))) for each in families))


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(cells), "|")


def _code(name: str) -> str:
    """A name from the file, with nothing left in it that would end its cell or move a terminal's cursor."""
    return "`" + "".join(c if c.isprintable() and c not in "`|" else "?" for c in name) + "`"


def _row_cells(row: Recorded) -> list[str]:
    cells = [_code(row.id), f"{row.us:,g}", f"{row.floor_us / row.us:.0%}" if row.floor_us else ""]
    if not row.peers:
        return [*cells, "", "", ""]
    return [*cells, _code(row.fastest_peer), f"{row.peers[row.fastest_peer]:,g}", f"{row.speedup:.2f}"]


def _family_cells(family: Family) -> list[str]:
    speedups = (family.mean, family.rows[0].speedup, family.rows[-1].speedup)
    peers = ", ".join(f"{_code(name)} ({count})" for name, count in family.fastest_peers.most_common())
    return [family.name, str(len(family.rows)), *(f"{speedup:.2f}" for speedup in speedups), peers]


def _by_peer(family: Family) -> Iterator[str]:
    """Geometric means over the rows that each peer serves, the closest peer first."""
    speedups: dict[str, list[float]] = {}
    for row in family.rows:
        for name, us in row.peers.items():
            speedups.setdefault(name, []).append(us / row.us)
    for mean, name in sorted((geometric_mean(values), name) for name, values in speedups.items()):
        yield f"{_code(name)} {mean:.2f}"
