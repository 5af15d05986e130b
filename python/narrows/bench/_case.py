"""What is measured for a case, which is one operator at one shape."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Baseline(NamedTuple):
    """Somebody else's way to do a case's work. `includes` says how much of that work its time covers."""

    name: str
    includes: str
    # The distributions that it needs besides torch
    packages: tuple[str, ...] = ()
    # So far behind that a few replays time it well enough
    is_slow: bool = False


@dataclass(frozen=True)
class Outcome:
    """How one of our kernels did. A wrong result has no time."""

    us: float | None
    error: float
    kernel: str | None = None

    @classmethod
    def checked(cls, us: float, error: float, limit: float, kernel: str | None = None) -> "Outcome":
        return cls(us if error <= limit else None, error, kernel)


@dataclass(frozen=True)
class Result:
    """`ours` is the operator with its default options, and `backends` are the back ends that can be forced."""

    id: str
    ours: Outcome
    baselines: dict[Baseline, float]
    roofline_us: float | None = None
    backends: dict[str, Outcome] = field(default_factory=dict)
    # The table rows that one call fetches, where users think in rows per second.
    fetched_rows: int | None = None
    # Of a whole model: its name, and the tokens that one step takes.
    model: str | None = None
    tokens: int | None = None

    @property
    def is_wrong(self) -> bool:
        return any(outcome.us is None for outcome in (self.ours, *self.backends.values()))
