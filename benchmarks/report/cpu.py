"""The tables of the CPU's results."""

import re
from collections import defaultdict
from pathlib import Path

from narrows.bench._results import read_results

from .summary import code, table

_BASELINE, _LAYER_BASELINE = "llama.cpp", "dynamic_int8"
_FOUR_BIT_DECODE = re.compile(r"linear/((?:w4|\w+fp4)\w*)/M1_N(\w+)")


def four_bit_table(path: Path) -> str | None:
    """One token through each layer of four-bit weights. None if there is no such case."""
    rows = [
        (
            code(scheme),
            shape.replace("_K", " × "),
            f"{row['us']:,.0f}",
            f"{row['peers'][_LAYER_BASELINE] / row['us']:.2f}×",
        )
        for row in read_results(path)["rows"]
        if (match := _FOUR_BIT_DECODE.fullmatch(row["id"])) and _LAYER_BASELINE in row["peers"]
        for scheme, shape in [match.groups()]
    ]
    return table(("Scheme", "N × K", "µs", "Speedup over torch's dynamic int8"), rows) if rows else None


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
