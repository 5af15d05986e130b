"""The baselines of `fused_moe` on a GPU: what they share, and that of torch.

None has the whole operator. All get the choices already sorted, and none weights and sums the experts' results.
A pair is a token with one of its choices, numbered `token · top_k + choice`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from narrows.bench import _baselines, _checkout
from narrows.bench._case import Baseline
from narrows.bench._formulas import relative_error
from narrows.bench._timer import Call

_GROUPED = Baseline("grouped_mm", "torch's two grouped bfloat16 GEMMs alone, on tokens that are already sorted")
_CHECKED_PAIRS = 8


class Routing:
    """The pairs that have an expert here, in the order of their experts."""

    def __init__(self, ids: Tensor, experts: int) -> None:
        self.ids = ids
        chosen, order = ids.flatten().long().sort(stable=True)
        self.experts, self.pairs = chosen[chosen >= 0], order[chosen >= 0]
        self.counts = self.experts.bincount(minlength=experts)

    @property
    def tokens(self) -> Tensor:
        return self.pairs // self.ids.shape[1]

    def padded_counts(self, multiple: int) -> Tensor:
        return self.counts + -self.counts % multiple

    def places(self, sizes: Tensor) -> Tensor:
        """Each pair's row, where the experts have so many rows each."""
        gaps = sizes - self.counts
        return torch.arange(len(self.pairs), device=sizes.device) + (gaps.cumsum(0) - gaps)[self.experts]


# From the tokens and a routing for each timed call
Maker = Callable[[Tensor, list[Routing]], _baselines.Contender]


class MoeLibrary(ABC):
    """Keeps one library's form of the float weights `[experts, N, K]` from case to case."""

    def __init__(self, gate_up: Tensor, down: Tensor) -> None:
        self._weights = (gate_up, down)

    @abstractmethod
    def makers(self, scheme: str) -> dict[Baseline, Maker]:
        """Its baselines for this scheme."""

    def _error(
        self,
        routing: Routing,
        places: Tensor,
        outputs: Sequence[Tensor],
        expect: Callable[[int, int], Sequence[Tensor]],
    ) -> float:
        """`expect` gives the rows of `outputs` from an expert and a position in the routing."""
        errors = [
            relative_error(output.flatten(0, -2)[places[at]], row)
            for at in torch.linspace(0, len(places) - 1, _CHECKED_PAIRS).long().tolist()
            for output, row in zip(outputs, expect(int(routing.experts[at]), at), strict=True)
        ]
        return float(torch.tensor(errors).max())

    def _gemms_alone(
        self, calls: list[Call], inputs: list[Tensor], routing: Routing, places: Tensor
    ) -> _baselines.Contender:
        def expect(expert: int, at: int) -> list[Tensor]:
            return [w[expert] @ rows[places[at]] for w, rows in zip(self._weights, inputs, strict=True)]

        return _baselines.Contender(
            calls, partial(self._error, routing, places, expect=expect), _baselines.LIMIT_8_BITS
        )

    def _random_inputs(self, rows: int) -> list[Tensor]:
        return [w.new_empty(rows, w.shape[2]).normal_() for w in self._weights]


class _Torch(MoeLibrary):
    def makers(self, scheme: str) -> dict[Baseline, Maker]:
        return {_GROUPED: self._grouped_mm}

    def _grouped_mm(self, _x: Tensor, work: list[Routing]) -> _baselines.Contender:
        inputs = self._random_inputs(max(len(routing.pairs) for routing in work))

        def gemms(ends: Tensor) -> list[Tensor]:
            return [functional.grouped_mm(a, w.mT, offs=ends) for a, w in zip(inputs, self._weights, strict=True)]

        calls: list[Call] = [partial(gemms, routing.counts.cumsum(0).int()) for routing in work]
        return self._gemms_alone(calls, inputs, work[-1], work[-1].places(work[-1].counts))


class MoeBaselines:
    def __init__(self, gate_up: Tensor, down: Tensor) -> None:
        self._experts = len(gate_up)
        self._libraries: list[MoeLibrary] = [
            kind(gate_up, down) for kind in (_Torch, *_checkout.other_libraries("MOE"))
        ]
        self._times: dict[tuple[Baseline, Hashable], float | None] = {}

    def times(self, scheme: str, load: Hashable, x: Tensor, routings: Tensor) -> dict[Baseline, float]:
        """Of a call for each of `routings`, `[calls, tokens, top_k]`. Schemes share a baseline's time at one `load`."""
        if not _baselines.are_wanted():
            return {}
        work = [Routing(ids, self._experts) for ids in routings]
        makers = {baseline: make for library in self._libraries for baseline, make in library.makers(scheme).items()}
        for baseline, make in makers.items():
            if (baseline, load) not in self._times:
                calls = _baselines.checked(baseline, partial(make, x, work))
                timings = _baselines.time_beside({}, calls, x.device)
                self._times[baseline, load] = _baselines.times(timings).get(baseline)
        return {baseline: us for baseline in makers if (us := self._times[baseline, load]) is not None}
