"""An object in a process of its own, whose methods the parent calls."""

import multiprocessing
import os
import pkgutil
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


class ProcessFailedError(Exception):
    """Its message ends with the end of the process's log."""


class Process:
    """`target` is a "module:name" that only the child imports. If it is a class, the child makes an instance."""

    def __init__(self, target: str, log: Path) -> None:
        self._log = log
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._child = context.Process(target=_serve, args=(target, log, theirs))
        self._child.start()
        theirs.close()

    def send(self, method: str, *arguments: Any) -> None:
        """Does not wait. If the process has died, `receive` says so."""
        if self._child.is_alive():
            self._pipe.send((method, arguments))

    def receive(self, deadline: float) -> Any:
        """The result of the oldest call. `deadline` is a value of `time.monotonic`."""
        try:
            if self._pipe.poll(max(deadline - time.monotonic(), 0)):
                return self._pipe.recv()
            reason = "ran out of time"
        except (EOFError, ConnectionError):
            reason = "failed"
        self.stop()
        lines = self._log.read_text(errors="replace").splitlines()[-20:]
        raise ProcessFailedError("\n    ".join([f"{self._log.stem} {reason}", *lines]))

    def stop(self) -> None:
        self._child.kill()
        self._child.join()


def _serve(target: str, log: Path, pipe: Connection) -> None:
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    try:
        served = pkgutil.resolve_name(target)
        served = served() if isinstance(served, type) else served
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(served, method)(*arguments))
    except BaseException:
        traceback.print_exc()
        sys.stdout.flush()
        os._exit(1)  # A failed engine can hang in its exit handlers.
