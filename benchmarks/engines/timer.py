"""GPU times that owe nothing to the host, whose share would be far too large in a model of a few layers."""

import collections
import contextlib
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

_CYCLES_PER_MS = 1_700_000
_DELAY_KERNEL = "spin_kernel"


class Timer:
    """Times a method's calls, or the last of `every` so many. The GPU spins until the host has queued the kernels."""

    def __init__(self, owner: object, method: str, delay_ms: int, every: int = 1) -> None:
        self._owner, self._method, self._delay_ms, self._every = owner, method, delay_ms, every
        self._spans: list[tuple[Any, Any]] = []
        self.calls = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        untimed, turns = getattr(self._owner, self._method), itertools.count(1)

        @functools.wraps(untimed)
        def timed(*arguments: Any, **options: Any) -> Any:
            if next(turns) % self._every:
                return untimed(*arguments, **options)
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(self._delay_ms * _CYCLES_PER_MS)
            start.record()
            result = untimed(*arguments, **options)
            end.record()
            self.calls += 1
            if not start.query():  # Otherwise the GPU may have waited for the host.
                self._spans.append((start, end))
            torch.cuda._sleep(0)  # Marks the end for `timeline`.
            return result

        with mock.patch.object(self._owner, self._method, timed):
            yield
        torch.cuda.synchronize()

    def median_us(self) -> float:
        if 2 * len(self._spans) <= self.calls:
            raise RuntimeError(f"the host was ahead of the GPU in only {len(self._spans)} of {self.calls} calls")
        return statistics.median(1000 * float(start.elapsed_time(end)) for start, end in self._spans)

    @staticmethod
    def start_profiler() -> None:
        """Its first use takes seconds, and slows the launches that follow. So this comes after all timing."""
        with profile(activities=[ProfilerActivity.CUDA]):
            torch.cuda.synchronize()

    def timeline(self, run: Callable[[], object]) -> str:
        """A table of the kernels in the last call that `run` makes."""
        with profile(activities=[ProfilerActivity.CUDA]) as profiler, self.running():
            run()
        events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        kernels = sorted((event.time_range.start, event.time_range.end, event.name) for event in events)
        first, last = [index for index, (_, _, name) in enumerate(kernels) if _DELAY_KERNEL in name][-2:]
        return format_timeline(kernels[first + 1 : last])


def format_timeline(kernels: list[tuple[float, float, str]]) -> str:
    """Takes (start, end, name) in order of start. A kernel is charged the time by which it extends those before it.

    So kernels that overlap through PDL do not count twice, an idle gap counts for the kernel after it, and the charges
    add up to the whole.
    """
    origin = reached = kernels[0][0]
    lines, charges = [], collections.defaultdict(list)
    for start, end, name in kernels:
        charge = max(end - reached, 0)
        charges[name].append(charge)
        lines.append(f"{start - origin:9.1f} {start - reached:7.1f} {end - start:8.1f} {charge:8.1f}  {name[:140]}")
        reached += charge
    totals = sorted(((sum(each), len(each), name) for name, each in charges.items()), reverse=True)
    return "\n".join(
        [
            f"{reached - origin:.1f} us in {len(kernels)} kernels",
            "  charged   count     each",
            *(f"{total:9.1f} {count:7} {total / count:8.1f}  {name[:140]}" for total, count, name in totals),
            "    start     gap duration  charged",
            *lines,
        ]
    )
