"""What all peers share: one that is absent, fails or is wrong is left out, and the run goes on."""

import contextlib
import contextvars
import functools
import importlib.metadata
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from narrows.bench._row import Peer
from narrows.bench._timer import Call, Timing, time_each

PeerCalls = dict[Peer, Sequence[Call]]

COMPILED = Peer("torch.compile", "the same formula, compiled for this shape")
# Peers round in their own ways, so they are compared with the product of unquantized floats. These relative errors are
# about twice what quantization costs, and show only that a peer was asked for the right thing.
LIMIT_8_BITS = 0.12
LIMIT_4_BITS = 0.4

_Result = TypeVar("_Result")
_wanted = contextvars.ContextVar("peers_are_wanted", default=True)


class Contender(NamedTuple):
    """A peer's calls. The `error` of what the last one returns may be up to `limit`."""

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
def with_peers(wanted: bool) -> Iterator[None]:
    """Whether runs inside time peers at all."""
    token = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(token)


def attempt(peer: Peer, work: Callable[[], _Result]) -> _Result | None:
    """What `work` returns. None if the peer is not installed or, after a line on standard error, if it fails."""
    if not are_wanted() or not all(map(version, peer.packages)):
        return None
    try:
        return work()
    except Exception as error:  # Libraries refuse by assertions and by errors of their own.
        reason = str(error).strip().partition("\n")[0]
        logging.getLogger(__name__).warning("Leaving out %s: %s: %s", peer.name, type(error).__name__, reason)
        return None


def checked(peer: Peer, make: Callable[[], Contender]) -> PeerCalls:
    """The peer's calls if they give the right result, and otherwise nothing."""

    def check() -> PeerCalls:
        calls, measure_error, limit = make()
        if not (error := measure_error(calls[-1]())) <= limit:
            raise ValueError(f"its result is off by {error:.2g}, and the limit is {limit:.2g}")
        return {peer: calls}

    return attempt(peer, check) or {}


def compiled(formula: Callable[..., _Result]) -> Callable[..., _Result]:
    """For one shape, and until the next call of this function."""
    torch.compiler.reset()  # Rows share functions, and torch compiles each only a few times.
    return torch.compile(formula, fullgraph=True, dynamic=False)


def time_beside(
    ours: Mapping[Any, Sequence[Call]], peers: PeerCalls, device: torch.device, *, evict: bool = False
) -> dict[Hashable, Timing]:
    """As `time_each`, leaving out a peer that a CUDA graph cannot capture."""
    if device.type == "cpu":
        return time_each({**ours, **(peers if are_wanted() else {})}, device, evict=evict)
    timings = time_each(ours, device, evict=evict)
    for peer, calls in peers.items():
        timed = attempt(peer, functools.partial(time_each, {peer: calls}, device, evict=evict, slow=peer.is_slow))
        timings.update(timed or {})
    return timings


def times(timings: Mapping[Any, Timing]) -> dict[Peer, float]:
    """The peers' microseconds."""
    return {peer: timing.us for peer, timing in timings.items() if isinstance(peer, Peer)}
