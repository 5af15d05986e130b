"""Captures a decode step in a CUDA graph, and times such graphs. A step may run again: it writes the same entries."""

import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_Step = Callable[[], Tensor]
_ROUNDS = 5


def capture(step: _Step, stream: torch.cuda.Stream | None = None) -> _Step:
    graph, stream = torch.cuda.CUDAGraph(), stream or torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # Compiling, loading kernels and making this stream's workspaces must precede the capture.
    with torch.cuda.graph(graph, stream=stream):
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


def time_steps(steps: Sequence[_Step]) -> list[float]:
    """The median milliseconds of each step's graph. They take turns, so that a change of the clock falls on all."""
    stream = torch.cuda.Stream()
    replays = [capture(step, stream) for step in steps]
    rounds = [[_time(replay) for replay in replays] for _ in range(_ROUNDS)]
    torch.cuda.synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in spans) for spans in zip(*rounds, strict=True)]


def _time(replay: _Step) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    replay()
    end.record()
    return start, end
