"""The tables of the CPU's results."""

import re
from collections import defaultdict
from pathlib import Path

from narrows.bench._results import read_results

from .summary import code, table

_BASELINE, _LAYER_BASELINE = "llama.cpp", "dynamic_int8"
_LAYER = re.compile(r"linear/(\w+)/M(\d+)_N4096_K4096")


def layer_table(path: Path) -> str | None:
    """Microseconds, with the speedup over torch's dynamic int8. None if there is no such case."""
    cells: dict[str, dict[int, str]] = defaultdict(dict)
    for row in read_results(path)["rows"]:
        if (match := _LAYER.fullmatch(row["id"])) and (theirs := row["peers"].get(_LAYER_BASELINE)):
            cells[match[1]][int(match[2])] = f"{row['us']:,.0f} ({theirs / row['us']:.2f}×)"
    counts = sorted({tokens for times in cells.values() for tokens in times})
    rows = [(code(scheme), *(times.get(tokens, "") for tokens in counts)) for scheme, times in cells.items()]
    return table(("Scheme", *(f"M = {tokens}" for tokens in counts)), rows) if rows else None


def cpu_table(path: Path, *, only_compared: bool) -> str:
    """Tokens per second, with the speedup over llama.cpp where it ran."""
    results = read_results(path)
    cells: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for row in (row for row in results["rows"] if row["id"].startswith("model/")):
        _, side, work = row["id"].split("/")
        theirs = row["peers"].get(_BASELINE)
        if theirs or not only_compared:
            speedup = f" ({theirs / row['us']:.2f}×)" if theirs else ""
            cells[row["model"], side][work.partition("_")[0]] = f"{row['tokens_per_second']:,.0f}{speedup}"
    rows = (
        (
            model.rpartition("/")[2],
            code(side.removesuffix("_head")),
            "Quantized" if side.endswith("_head") else "Float",
            works.get("decode", ""),
            works.get("prefill", ""),
        )
        for (model, side), works in sorted(cells.items())
    )
    return f"{table(('Model', 'Scheme', 'Head', 'Decode', 'Prefill of 512'), rows)}\n\nOn an {results['device']}."
