"""What all baselines share: one that is absent, fails or is wrong is left out, and the run goes on."""

import contextlib
import contextvars
import functools
import importlib.metadata
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from narrows.bench._case import Baseline
from narrows.bench._timer import Call, Timing, time_each

BaselineCalls = dict[Baseline, Sequence[Call]]

COMPILED = Baseline("torch.compile", "the same formula, compiled for this shape")
# Baselines round in their own ways, so they are compared with the GEMM of unquantized floats. These relative errors
# are about twice what quantization costs, and show only that a baseline was asked for the right thing.
LIMIT_8_BITS = 0.12
LIMIT_4_BITS = 0.4

_Result = TypeVar("_Result")
_wanted = contextvars.ContextVar("baselines_are_wanted", default=True)


class Contender(NamedTuple):
    """A baseline's calls. The `error` of what the last one returns may be up to `limit`."""

    calls: Sequence[Call]
    error: Callable[[Any], float]
    limit: float


@functools.cache
def version(package: str) -> str | None:
    """None if it is not installed."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def are_wanted() -> bool:
    return _wanted.get()


@contextlib.contextmanager
def with_baselines(wanted: bool) -> Iterator[None]:
    """Whether runs inside time baselines at all."""
    token = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(token)


def attempt(baseline: Baseline, work: Callable[[], _Result]) -> _Result | None:
    """What `work` returns. None if the baseline is not installed or, after a line on standard error, if it fails."""
    if not are_wanted() or not all(map(version, baseline.packages)):
        return None
    try:
        return work()
    except Exception as error:  # Libraries refuse by assertions and by errors of their own.
        reason = str(error).strip().partition("\n")[0]
        logging.getLogger(__name__).warning("Leaving out %s: %s: %s", baseline.name, type(error).__name__, reason)
        return None


def checked(baseline: Baseline, make: Callable[[], Contender]) -> BaselineCalls:
    """The baseline's calls if they give the right result, and otherwise nothing."""

    def check() -> BaselineCalls:
        calls, measure_error, limit = make()
        if not (error := measure_error(calls[-1]())) <= limit:
            raise ValueError(f"its result is off by {error:.2g}, and the limit is {limit:.2g}")
        return {baseline: calls}

    return attempt(baseline, check) or {}


def compiled(formula: Callable[..., _Result]) -> Callable[..., _Result]:
    """For one shape, and until the next call of this function."""
    torch.compiler.reset()  # Cases share functions, and torch compiles each only a few times.
    return torch.compile(formula, fullgraph=True, dynamic=False)


def time_beside(
    ours: Mapping[Any, Sequence[Call]], baselines: BaselineCalls, device: torch.device, *, evict: bool = False
) -> dict[Hashable, Timing]:
    """As `time_each`, leaving out a baseline that a CUDA graph cannot capture."""
    if device.type == "cpu":
        return time_each({**ours, **(baselines if are_wanted() else {})}, device, evict=evict)
    timings = time_each(ours, device, evict=evict)
    for baseline, calls in baselines.items():
        timed = attempt(
            baseline, functools.partial(time_each, {baseline: calls}, device, evict=evict, slow=baseline.is_slow)
        )
        timings.update(timed or {})
    return timings


def times(timings: Mapping[Any, Timing]) -> dict[Baseline, float]:
    """The baselines' microseconds."""
    return {baseline: timing.us for baseline, timing in timings.items() if isinstance(baseline, Baseline)}
