"""The table on standard output."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from narrows.bench._row import Row

_WIDTH_IN_A_FILE = 120


def print_report(device: str, rows: Sequence[Row]) -> None:
    """Prints a line for each row and rival, and then what each peer's time includes."""
    if not rows:
        return
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_FILE
    table = Table(
        Column("Row", overflow="fold"),
        *_numbers("µs", "Of floor"),
        Column("Peer", overflow="fold"),
        *_numbers("µs", "Speedup"),
        title=device,
        box=box.SIMPLE_HEAD,
    )
    for row in rows:
        table.add_row(*_cells(row))
    console.print(table)
    console.print("Of floor: the floor's time over ours. Speedup: the peer's time over ours.")
    for row in rows:
        if row.fetched_rows:
            _print_rates(console, row, "million rows per second", row.fetched_rows)
        if row.tokens:
            _print_rates(console, row, f"tokens per second of {row.model}", row.tokens * 1e6)
    for peer in dict.fromkeys(peer for row in rows for peer in row.peers):
        console.print(f"{peer.name}: {peer.includes}.")


def _print_rates(console: Console, row: Row, unit: str, amount: float) -> None:
    if row.ours.us:
        times = {"narrows": row.ours.us, **{peer.name: us for peer, us in row.peers.items()}}
        rates = ", ".join(f"{name} {amount / us:.1f}" for name, us in times.items())
        console.print(f"{row.id}, in {unit}: {rates}.", soft_wrap=True)


def _numbers(*headings: str) -> list[Column]:
    return [Column(heading, justify="right", no_wrap=True) for heading in headings]


def _cells(row: Row) -> list[str]:
    us = row.ours.us
    others = {f"narrows {name}": other.us for name, other in row.backends.items() if other.kernel != row.ours.kernel}
    others.update((peer.name, peer_us) for peer, peer_us in row.peers.items())
    return [
        row.id,
        _time(us),
        f"{row.floor_us / us:.0%}" if us and row.floor_us else "",
        "\n".join(others),
        "\n".join(_time(other) for other in others.values()),
        "\n".join(f"{other / us:.2f}" if us and other else "" for other in others.values()),
    ]


def _time(us: float | None) -> str:
    return "wrong" if us is None else f"{us:.1f}"
