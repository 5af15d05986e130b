"""The JSON file of one device's results. It calls cases "rows", baselines "peers" and the roofline "floor_us"."""

import datetime
import json
import math
import os
import shutil
from pathlib import Path
from typing import Any

import torch

import narrows
from narrows.bench._baselines import version
from narrows.bench._case import Outcome, Result
from narrows.bench._timer import METHOD


class ResultsFile:
    """Rewrites the file after every case, so that even a run that is killed keeps what it measured."""

    def __init__(self, path: Path, device: str) -> None:
        self._path = path.resolve()
        if not os.access(self._path.parent, os.W_OK) or not self._path.parent.is_dir() or self._path.is_dir():
            raise ValueError(f"bench: {path} must be a file in a folder that exists and can be written")
        empty: dict[str, Any] = {"device": device, "method": METHOD, "rows": []}
        self._header: dict[str, Any] = read_results(path) if path.exists() else empty
        if self._header["device"] != device:
            raise ValueError(f"bench: {path} holds results from {self._header['device']!r}, not from {device!r}")
        if self._header.get("method") != METHOD:
            raise ValueError(f"bench: {path} was not measured by the {METHOD} method, so name a new file")
        self._cases = {_key(case): case for case in self._header.pop("rows")}
        self._header["versions"] = {
            **self._header.get("versions", {}),
            "narrows": narrows.__version__,
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
        }
        self._header["date"] = datetime.datetime.now(datetime.timezone.utc).date().isoformat()

    def update(self, case: Result) -> None:
        """Replaces the case of this id and model. A wrong result removes it, as its older time no longer holds."""
        self._header["versions"] |= {
            package: version(package) for baseline in case.baselines for package in baseline.packages
        }
        if case.ours.us is None:
            self._cases.pop((case.id, str(case.model)), None)
        else:
            self._cases[case.id, str(case.model)] = {**_fields(case), "date": self._header["date"]}
        header = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in self._header.items())
        cases = ",\n".join(f"    {json.dumps(fields)}" for fields in self._cases.values())
        replace_file(self._path, f'{{\n{header}  "rows": [\n{cases}\n  ]\n}}\n')


def read_results(path: Path) -> dict[str, Any]:
    problem = f"bench: {path} is not a results file"
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{problem}: {error}") from None
    match content:
        case {"device": str(), "rows": list(cases)} if isinstance(content.get("versions", {}), dict):
            ids = {_key(case) for case in cases if isinstance(case, dict) and isinstance(case.get("id"), str)}
            if len(ids) == len(cases):
                return content
    raise ValueError(f'{problem}: it must hold a "device" and "rows", each with an "id" of its own')


def _key(fields: dict[str, Any]) -> tuple[str, str]:
    return fields["id"], str(fields.get("model"))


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


def _fields(case: Result) -> dict[str, Any]:
    fields = {"id": case.id, **_outcome_fields(case.ours)}
    if case.roofline_us is not None:
        fields["floor_us"] = _rounded(case.roofline_us)
    if case.fetched_rows and case.ours.us:
        fields["rows_per_second"] = _rounded(case.fetched_rows / case.ours.us * 1e6)
    if case.tokens and case.ours.us:
        fields |= {"model": case.model, "tokens_per_second": _rounded(case.tokens / case.ours.us * 1e6)}
    if case.backends:
        fields["backends"] = {name: _outcome_fields(outcome) for name, outcome in case.backends.items()}
    return {**fields, "peers": {baseline.name: _rounded(us) for baseline, us in case.baselines.items()}}


def _outcome_fields(outcome: Outcome) -> dict[str, Any]:
    fields = {"us": _rounded(outcome.us), "error": _rounded(outcome.error)}
    return fields if outcome.kernel is None else {**fields, "kernel": outcome.kernel}


def _rounded(value: float | None) -> float | None:
    """Four digits. JSON has no NaN."""
    return float(f"{value:.4g}") if value is not None and math.isfinite(value) else None
