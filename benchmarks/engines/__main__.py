"""`python -m benchmarks.engines benchmarks/vllm.json` starts vLLM engines side by side, and times one at a time."""

import argparse
import contextlib
import datetime
import fcntl
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from .models import CONFIGS
from .process import Process, ProcessFailedError
from .results import FLOAT, PEERS, USUAL_SCHEMES, Variant, describe, is_accurate, make_rows

_TURN_SECONDS = 60


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engines", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file to write")
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--schemes", nargs="+", choices=PEERS, default=USUAL_SCHEMES)
    parser.add_argument("--logs", type=Path, help="a folder for the engines' logs")
    parser.add_argument("--timelines", type=Path, help="a folder for a list of each case's kernels")
    parser.add_argument("--start-seconds", type=float, default=900, help="how long the engines may take to start")
    parser.add_argument("--lock", type=Path, help="a file to lock while timing, if other jobs share the GPU")
    return parser.parse_args()


class Engines:
    """An engine that fails is reported and dropped, and the others go on."""

    def __init__(self, variants: Sequence[Variant], logs: Path, stack: contextlib.ExitStack) -> None:
        self._logs, self._stack, self._began = logs, stack, time.monotonic()
        self.have_failed = False
        self._running = {variant: self._spawn("engine:Engine", str(variant)) for variant in variants}

    def start(self, folder: Path, seconds: float) -> dict[Variant, Any]:
        """Returns the log-probabilities. The engines import vLLM while the checkpoints are written."""
        deadline = self._began + seconds
        writers = {}
        for model, codes in dict.fromkeys(variant.checkpoint for variant in self._running):
            path = folder / (f"{model}-{codes}" if codes else model)
            writers[model, codes] = path, (writer := self._spawn("models", f"write-{path.name}"))
            writer.send("write_checkpoint", path, CONFIGS[model], codes, "cuda")
        for checkpoint, (path, writer) in writers.items():
            writer.receive(deadline)
            writer.stop()
            self._say(f"wrote {path.name}")
            for variant, engine in self._running.items():
                if variant.checkpoint == checkpoint:
                    engine.send("start", path, CONFIGS[variant.model], variant.options)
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
        process = Process(f"{__package__}.{target}", self._logs / f"{name}.log")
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


def write_results(path: Path, rows: list[dict[str, Any]]) -> None:
    header = {
        "device": torch.cuda.get_device_name(),
        "versions": {name: version(name) for name in ("narrows", "torch", "vllm")},
        "date": datetime.date.today().isoformat(),
    }
    lines = [f"  {json.dumps(name)}: {json.dumps(value)}," for name, value in header.items()]
    body = ",\n".join(f"    {json.dumps(row)}" for row in rows)
    path.write_text("\n".join(["{", *lines, '  "rows": [', body, "  ]", "}\n"]))


def write_timelines(folder: Path, engines: Engines) -> None:
    engines.together("start_profiler")
    for variant, timelines in engines.in_turn("timelines"):
        text = "".join(f"== {variant} {case}: {timeline}\n\n" for case, timeline in timelines.items())
        (folder / f"{variant}.txt").write_text(text)


def main() -> int:
    arguments = parse_arguments()
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    # The timer must be in the process that launches the kernels.
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    methods = [FLOAT, *arguments.schemes, *filter(None, map(PEERS.get, arguments.schemes))]
    variants = [Variant(model, method) for method in methods for model in arguments.models]
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for folder in filter(None, (arguments.results.parent, arguments.logs, arguments.timelines)):
            folder.mkdir(parents=True, exist_ok=True)
        engines = Engines(variants, arguments.logs or scratch, stack)
        log_probabilities = engines.start(scratch, arguments.start_seconds)
        if arguments.lock:
            fcntl.flock(stack.enter_context(arguments.lock.open("a")), fcntl.LOCK_EX)
        times = dict(engines.in_turn("times"))
        rows = make_rows(times, log_probabilities)
        print("\n".join(map(describe, rows)), flush=True)
        write_results(arguments.results, [row for row in rows if is_accurate(row)])
        if arguments.timelines:
            write_timelines(arguments.timelines, engines)
    return int(engines.have_failed or not all(map(is_accurate, rows)))


if __name__ == "__main__":
    sys.exit(main())
