"""The JSON file of one device's results."""

import datetime
import json
import math
import os
import shutil
from pathlib import Path
from typing import Any

import torch

import narrows
from narrows.bench._peers import version
from narrows.bench._row import Outcome, Row


class ResultsFile:
    """Rewrites the file after every row, so that even a run that is killed keeps what it measured."""

    def __init__(self, path: Path, device: str) -> None:
        self._path = path.resolve()
        if not os.access(self._path.parent, os.W_OK) or not self._path.parent.is_dir() or self._path.is_dir():
            raise ValueError(f"bench: {path} must be a file in a folder that exists and can be written")
        self._header: dict[str, Any] = read_results(path) if path.exists() else {"device": device, "rows": []}
        if self._header["device"] != device:
            raise ValueError(f"bench: {path} holds results from {self._header['device']!r}, not from {device!r}")
        self._rows = {row["id"]: row for row in self._header.pop("rows")}
        self._header["versions"] = {
            **self._header.get("versions", {}),
            "narrows": narrows.__version__,
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
        }
        self._header["date"] = datetime.datetime.now(datetime.timezone.utc).date().isoformat()

    def update(self, row: Row) -> None:
        """Replaces the row of this id. A wrong result removes it, as its older time no longer holds."""
        self._header["versions"] |= {package: version(package) for peer in row.peers for package in peer.packages}
        if row.ours.us is None:
            self._rows.pop(row.id, None)
        else:
            self._rows[row.id] = {**_row_fields(row), "date": self._header["date"]}
        header = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in self._header.items())
        rows = ",\n".join(f"    {json.dumps(fields)}" for fields in self._rows.values())
        replace_file(self._path, f'{{\n{header}  "rows": [\n{rows}\n  ]\n}}\n')


def read_results(path: Path) -> dict[str, Any]:
    problem = f"bench: {path} is not a results file"
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{problem}: {error}") from None
    match content:
        case {"device": str(), "rows": list(rows)} if isinstance(content.get("versions", {}), dict):
            ids = {row["id"] for row in rows if isinstance(row, dict) and isinstance(row.get("id"), str)}
            if len(ids) == len(rows):
                return content
    raise ValueError(f'{problem}: it must hold a "device" and "rows", each with an "id" of its own')


def replace_file(path: Path, text: str) -> None:
    """A failed write leaves the old file as it was."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _row_fields(row: Row) -> dict[str, Any]:
    fields = {"id": row.id, **_outcome_fields(row.ours)}
    if row.floor_us is not None:
        fields["floor_us"] = _rounded(row.floor_us)
    if row.fetched_rows and row.ours.us:
        fields["rows_per_second"] = _rounded(row.fetched_rows / row.ours.us * 1e6)
    if row.tokens and row.ours.us:
        fields |= {"model": row.model, "tokens_per_second": _rounded(row.tokens / row.ours.us * 1e6)}
    if row.backends:
        fields["backends"] = {name: _outcome_fields(outcome) for name, outcome in row.backends.items()}
    return {**fields, "peers": {peer.name: _rounded(us) for peer, us in row.peers.items()}}


def _outcome_fields(outcome: Outcome) -> dict[str, Any]:
    fields = {"us": _rounded(outcome.us), "error": _rounded(outcome.error)}
    return fields if outcome.kernel is None else {**fields, "kernel": outcome.kernel}


def _rounded(value: float | None) -> float | None:
    """Four digits. JSON has no NaN."""
    return float(f"{value:.4g}") if value is not None and math.isfinite(value) else None
