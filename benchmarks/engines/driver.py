"""Starts vLLM engines side by side, and times one at a time."""

import argparse
import contextlib
import datetime
import fcntl
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .process import Process, ProcessFailedError
from .results import FLOAT, Variant

_TURN_SECONDS = 60


class Checkpoint(NamedTuple):
    path: Path
    # The other arguments of `write_checkpoint`, and for each engine that loads it, those of `start`.
    contents: tuple[Any, ...]
    starts: dict[Variant, tuple[Any, ...]]


def make_parser(package: str, description: str, models: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {package}", description=description)
    parser.add_argument("results", type=Path, help="the JSON file to write, whose other rows stay")
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--logs", type=Path, help="a folder for the engines' logs")
    parser.add_argument("--timelines", type=Path, help="a folder for a list of each case's kernels")
    parser.add_argument("--start-seconds", type=float, default=900, help="how long the engines may take to start")
    parser.add_argument("--lock", type=Path, help="a file to lock while timing, if other jobs share the GPU")
    return parser


class Engines:
    """An engine that fails is reported and dropped, and the others go on."""

    def __init__(
        self, package: str, checkpoints: Sequence[Checkpoint], logs: Path, stack: contextlib.ExitStack
    ) -> None:
        self._package, self._checkpoints = package, checkpoints
        self._logs, self._stack, self._began = logs, stack, time.monotonic()
        self.have_failed = False
        variants = [variant for checkpoint in checkpoints for variant in checkpoint.starts]
        self._running = {variant: self._spawn("engine:Engine", str(variant)) for variant in variants}

    def start(self, seconds: float) -> dict[Variant, Any]:
        """Returns the log-probabilities. The engines import vLLM while the checkpoints are written."""
        deadline = self._began + seconds
        writers = [self._spawn("models", f"write-{checkpoint.path.name}") for checkpoint in self._checkpoints]
        for checkpoint, writer in zip(self._checkpoints, writers, strict=True):
            writer.send("write_checkpoint", checkpoint.path, *checkpoint.contents)
        for checkpoint, writer in zip(self._checkpoints, writers, strict=True):
            writer.receive(deadline)
            writer.stop()
            self._say(f"wrote {checkpoint.path.name}")
            for variant, arguments in checkpoint.starts.items():
                engine = self._running[variant]
                engine.send("start", *arguments)
                engine.send("log_probabilities")
                if variant.method != FLOAT:
                    engine.send("warm_up")
        results = {}
        for variant in list(self._running):
            self._receive(variant, deadline, "start")
            if result := self._receive(variant, deadline, "log_probabilities"):
                results[variant] = result
                if variant.method == FLOAT:  # It is not timed, and the others need its memory.
                    self._running.pop(variant).stop()
        for variant in list(self._running):
            self._receive(variant, deadline, "warm_up")
        return results

    def together(self, method: str) -> None:
        for engine in self._running.values():
            engine.send(method)
        deadline = time.monotonic() + _TURN_SECONDS
        for variant in list(self._running):
            self._receive(variant, deadline, method)

    def in_turn(self, method: str) -> Iterator[tuple[Variant, Any]]:
        """Yields each engine's result, while the others are idle."""
        for variant, engine in list(self._running.items()):
            engine.send(method)
            if (result := self._receive(variant, time.monotonic() + _TURN_SECONDS, method)) is not None:
                yield variant, result

    def _spawn(self, target: str, name: str) -> Process:
        process = Process(f"{self._package}.{target}", self._logs / f"{name}.log")
        self._stack.callback(process.stop)
        return process

    def _receive(self, variant: Variant, deadline: float, method: str) -> Any:
        if variant not in self._running:
            return None
        try:
            result = self._running[variant].receive(deadline)
        except ProcessFailedError as error:
            del self._running[variant]
            self.have_failed = True
            self._say(str(error))
            return None
        self._say(f"{variant}: {method}")
        return result

    def _say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._began:4.0f} s] {text}", file=sys.stderr, flush=True)


def write_results(path: Path, rows: list[dict[str, Any]], measured: list[dict[str, Any]]) -> None:
    """Keeps the file's rows that were not `measured`, if they are of the same GPU and versions."""
    header = {
        "device": torch.cuda.get_device_name(),
        "versions": {name: version(name) for name in ("narrows", "torch", "vllm")},
        "date": datetime.date.today().isoformat(),
    }
    old = json.loads(path.read_text()) if path.exists() else {}
    if all(old.get(name) == header[name] for name in ("device", "versions")):
        replaced = {row["id"] for row in measured}
        rows = [row for row in old["rows"] if row["id"] not in replaced] + rows
    lines = [f"  {json.dumps(name)}: {json.dumps(value)}," for name, value in header.items()]
    body = ",\n".join(f"    {json.dumps(row)}" for row in rows)
    path.write_text("\n".join(["{", *lines, '  "rows": [', body, "  ]", "}\n"]))


def write_timelines(folder: Path, engines: Engines) -> None:
    engines.together("start_profiler")
    for variant, timelines in engines.in_turn("timelines"):
        text = "".join(f"== {variant} {case}: {timeline}\n\n" for case, timeline in timelines.items())
        (folder / f"{variant}.txt").write_text(text)


def run(
    package: str, arguments: argparse.Namespace, checkpoints: Callable[[Path], Iterable[Checkpoint]], results: Any
) -> int:
    """`package` has the modules `engine` and `models`. `results` is its module that makes and judges the rows."""
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    # The timer must be in the process that launches the kernels.
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for folder in filter(None, (arguments.results.parent, arguments.logs, arguments.timelines)):
            folder.mkdir(parents=True, exist_ok=True)
        engines = Engines(package, list(checkpoints(scratch)), arguments.logs or scratch, stack)
        log_probabilities = engines.start(arguments.start_seconds)
        if arguments.lock:
            fcntl.flock(stack.enter_context(arguments.lock.open("a")), fcntl.LOCK_EX)
        rows = results.make_rows(dict(engines.in_turn("times")), log_probabilities)
        print("\n".join(map(results.describe, rows)), flush=True)
        write_results(arguments.results, [row for row in rows if results.is_accurate(row)], rows)
        if arguments.timelines:
            write_timelines(arguments.timelines, engines)
    return int(engines.have_failed or not all(map(results.is_accurate, rows)))
