"""The tables of whole models on the CPU."""

from collections import defaultdict
from pathlib import Path

from narrows.bench._results import read_results

from .summary import code, table

_BASELINE = "llama.cpp"


def cpu_table(path: Path, *, only_compared: bool) -> str:
    """Tokens per second, with the speedup over llama.cpp where it ran."""
    results = read_results(path)
    cells: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for row in results["rows"]:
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
