"""Show a checkpoint's format, layers and size, and whatever would stop it from loading."""

from __future__ import annotations

import argparse
import json
import math
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from narrows._hf._bytes import format_bytes
from narrows._hf._skip import abbreviate_numbers
from narrows._hf.models import own_loader
from narrows.checkpoint._entries import Entries, LazyTensor, LazyWeight, natural_key, type_name
from narrows.cli._common import print_table
from narrows.cli._source import add_model, open_checkpoint
from narrows.cli._terminal import one_line

if TYPE_CHECKING:
    from narrows.checkpoint._read import Checkpoint

_LISTED_PROBLEMS = 20
_NUMBER = re.compile("0|[1-9][0-9]{0,8}")
# A layer's name in pieces, and the other cells of its row.
_Row = tuple[tuple[str, ...], tuple[str, ...]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, with an entry for every layer")


def run(arguments: argparse.Namespace) -> None:
    report = _report(arguments)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    if problems := report["problems"]:
        more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        raise ValueError(f"{arguments.model} would not load: {problems[0]}{more}")


def _report(arguments: argparse.Namespace) -> dict[str, Any]:
    entries: Entries = {}
    try:
        checkpoint = open_checkpoint(arguments)
    except ValueError as error:
        format_name, model_type, problems = None, None, [str(error)]
    else:
        format_name, model_type = checkpoint.format, checkpoint.config.get("model_type")
        entries, problems = _examine(checkpoint)
    count = sum(math.prod(entry.shape) for entry in entries.values())
    size = sum(entry.nbytes for entry in entries.values())
    return {
        "format": format_name,
        "model_type": model_type,
        "parameters": count,
        "bytes": size,
        "bits_per_weight": _bits(size, count),
        "layers": [_describe(name, entry) for name, entry in entries.items() if len(entry.shape) > 1],
        "problems": problems,
    }


def _examine(checkpoint: Checkpoint) -> tuple[Entries, list[str]]:
    """Goes as far as it can: the layers of an architecture that transformers lacks are still shown."""
    from narrows._hf.loading._load_plan import plan_load

    try:
        if own := own_loader(checkpoint):
            entries, problems = own.examine(checkpoint)
            return {name: entries[name] for name in sorted(entries, key=natural_key)}, problems
        contents = checkpoint.contents(download=False)
    except ValueError as error:
        return {}, [str(error)]
    entries = {name: contents.entries[name] for name in sorted(contents.entries, key=natural_key)}
    try:
        return entries, plan_load(checkpoint, contents).problems
    except ValueError as error:
        return entries, [str(error), *contents.faults.values()]


def _bits(size: int, count: int) -> float:
    return round(8 * size / count, 3) if count else 0.0


def _describe(name: str, entry: LazyTensor | LazyWeight) -> dict[str, Any]:
    return {
        "name": name.removesuffix(".weight"),
        "scheme": entry.scheme if isinstance(entry, LazyWeight) else type_name(entry.dtype),
        "group_size": entry.group_size if isinstance(entry, LazyWeight) else None,
        "zero_points": isinstance(entry, LazyWeight) and entry.has_zero_points,
        "activation_order": isinstance(entry, LazyWeight) and entry.has_group_index,
        "shape": entry.shape,
        "bytes": entry.nbytes,
        "bits_per_weight": _bits(entry.nbytes, math.prod(entry.shape)),
    }


def _print(report: dict[str, Any]) -> None:
    if report["format"] is not None:
        print(f"format: {report['format']}\nmodel type: {one_line(report['model_type'])}")
    if report["layers"]:
        size = f"{format_bytes(report['bytes'])} for {report['parameters']:,} parameters"
        print(f"size: {size}, {report['bits_per_weight']:.2f} bits per weight\n")
        rows = _merged(_row(layer) for layer in report["layers"])
        print_table(("layer", "scheme", "shape", "bits per weight"), [(".".join(name), *rest) for name, rest in rows])
        print()
    problems = report["problems"]
    for problem in problems[:_LISTED_PROBLEMS]:
        print(f"problem: {one_line(problem)}")
    if len(problems) > _LISTED_PROBLEMS:
        print(f"and {len(problems) - _LISTED_PROBLEMS} more problems, which --json lists")
    if not problems:
        print("no problems found")


def _row(layer: dict[str, Any]) -> _Row:
    groups = f", groups of {layer['group_size']}" if layer["group_size"] else ""
    groups += ", zero points" * layer["zero_points"] + ", activation order" * layer["activation_order"]
    cells = (layer["scheme"] + groups, " x ".join(map(str, layer["shape"])), f"{layer['bits_per_weight']:.2f}")
    return tuple(layer["name"].split(".")), cells


def _merged(rows: Iterable[_Row]) -> list[_Row]:
    """Rows that differ only in one number of their names become one, such as `layers.{0-2,5}.mlp.up_proj`."""
    merged = list(rows)
    for place in reversed(range(max(len(name) for name, _ in merged))):
        numbers: dict[tuple[Any, ...], list[int]] = {}
        for name, cells in merged:
            if place < len(name) and _NUMBER.fullmatch(name[place]):
                numbers.setdefault((name[:place], name[place + 1 :], cells), []).append(int(name[place]))
            else:
                numbers[name, (), cells, None] = []
        merged = [((*key[0], *_ranges(found), *key[1]), key[2]) for key, found in numbers.items()]
    return merged


def _ranges(numbers: list[int]) -> list[str]:
    if len(numbers) < 2:
        return [str(number) for number in numbers]
    return [abbreviate_numbers(numbers)]
