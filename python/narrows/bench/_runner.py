"""Chooses rows, measures them, and hands them to the results file and the report."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Protocol

import torch
from tqdm import tqdm

from narrows.bench import (
    _cache,
    _compressor,
    _engram,
    _engram_pinned,
    _fused_moe,
    _hyper_connections,
    _indexer,
    _linear,
    _mla_preprocess,
    _moe_route,
    _nz,
    _prepare_indices,
    _quantize,
    _sparse_mla,
    _v41_attention,
)
from narrows.bench._machine import device_name
from narrows.bench._model import ModelRows
from narrows.bench._report import print_report
from narrows.bench._results import ResultsFile
from narrows.bench._row import Row
from narrows.bench._timer import release_memory


class _Operator(Protocol):
    def row_ids(self, device: torch.device, /) -> list[str]:
        """Every row that it has on this device."""

    def measure(self, wanted: Collection[str], device: torch.device, /) -> Iterator[Row]:
        """Those of its rows whose ids are in `wanted`."""


_OPERATORS: tuple[_Operator, ...] = (
    _linear,
    _quantize.ROWS,
    _nz.ROWS,
    _cache.ROWS,
    _compressor.ROWS,
    _moe_route.ROWS,
    _fused_moe,
    _indexer,
    _prepare_indices.ROWS,
    _sparse_mla,
    _mla_preprocess,
    _engram.ROWS,
    _engram_pinned,
    _hyper_connections.ROWS,
    _v41_attention,
)


def run(op: str | None, json_path: Path | None, device: torch.device, model: str | None = None) -> None:
    """Times rows on `device`, and prints them as a table.

    Args:
        op: An operator, or any other prefix of a row's id. None means every row.
        json_path: A results file to create, or in which to replace the measured rows.
        device: A CPU or a CUDA device.
        model: For the rows of a whole model: a shape's name, a folder, or a model on the Hub.

    Raises:
        ValueError: Before any timing, if `op` matches no row or the file holds anything but this device's results.
        RuntimeError: After the last row, if an operator gave a wrong result.
    """
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"bench: device must be cpu or cuda, got {device}")
    name = device_name(device)
    operators = (*_OPERATORS, ModelRows(model))
    wanted = _choose(op or "", [row_id for operator in operators for row_id in operator.row_ids(device)])
    if model is not None and not any(row_id.startswith("model/") for row_id in wanted):
        raise ValueError(f"bench: --model is for the rows that start with 'model', and {op!r} has none")
    results = None if json_path is None else ResultsFile(json_path, name)
    rows: list[Row] = []
    try:
        with tqdm(total=len(wanted), desc="Timing", unit="row", leave=False) as progress:
            for operator in operators:
                for row in operator.measure(wanted, device):
                    rows.append(row)
                    if results is not None:
                        results.update(row)
                    progress.update()
                release_memory()
    finally:
        print_report(name, rows)
    if wrong := [row.id for row in rows if row.is_wrong]:
        raise RuntimeError(f"bench: wrong results in {len(wrong)} of {len(rows)} rows, first in {wrong[0]}")


def _choose(prefix: str, ids: list[str]) -> set[str]:
    if wanted := {row_id for row_id in ids if row_id.startswith(prefix)}:
        return wanted
    # The choices are those of the first part of the id that is not understood.
    known = prefix
    while known and not any(row_id.startswith(f"{known}/") for row_id in ids):
        known = known.rpartition("/")[0]
    stem = f"{known}/" if known else ""
    choices = dict.fromkeys(stem + row_id[len(stem) :].split("/")[0] for row_id in ids if row_id.startswith(stem))
    raise ValueError(f"bench: no row starts with {prefix!r}; choose from {', '.join(choices)}")
