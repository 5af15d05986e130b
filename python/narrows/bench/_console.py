"""The table on standard output."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from narrows.bench._case import Result

_WIDTH_IN_A_FILE = 120


def print_report(device: str, cases: Sequence[Result]) -> None:
    """Prints a line for each case and contender, and then what each baseline's time includes."""
    if not cases:
        return
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_FILE
    table = Table(
        Column("Case", overflow="fold"),
        *_numbers("µs", "Of roofline"),
        Column("Baseline", overflow="fold"),
        *_numbers("µs", "Speedup"),
        title=device,
        box=box.SIMPLE_HEAD,
    )
    for case in cases:
        table.add_row(*_cells(case))
    console.print(table)
    console.print("Of roofline: the roofline's time over ours. Speedup: the baseline's time over ours.")
    for case in cases:
        if case.fetched_rows:
            _print_rates(console, case, "million rows per second", case.fetched_rows)
        if case.tokens:
            _print_rates(console, case, f"tokens per second of {case.model}", case.tokens * 1e6)
    for baseline in dict.fromkeys(baseline for case in cases for baseline in case.baselines):
        console.print(f"{baseline.name}: {baseline.includes}.")


def _print_rates(console: Console, case: Result, unit: str, amount: float) -> None:
    if case.ours.us:
        times = {"narrows": case.ours.us, **{baseline.name: us for baseline, us in case.baselines.items()}}
        rates = ", ".join(f"{name} {amount / us:.1f}" for name, us in times.items())
        console.print(f"{case.id}, in {unit}: {rates}.", soft_wrap=True)


def _numbers(*headings: str) -> list[Column]:
    return [Column(heading, justify="right", no_wrap=True) for heading in headings]


def _cells(case: Result) -> list[str]:
    us = case.ours.us
    others = {f"narrows {name}": other.us for name, other in case.backends.items() if other.kernel != case.ours.kernel}
    others.update((baseline.name, baseline_us) for baseline, baseline_us in case.baselines.items())
    return [
        case.id,
        _time(us),
        f"{case.roofline_us / us:.0%}" if us and case.roofline_us else "",
        "\n".join(others),
        "\n".join(_time(other) for other in others.values()),
        "\n".join(f"{other / us:.2f}" if us and other else "" for other in others.values()),
    ]


def _time(us: float | None) -> str:
    return "wrong" if us is None else f"{us:.1f}"
