"""Cases of `fused_moe`."""

import math
from collections.abc import Collection, Iterator
from functools import partial
from itertools import cycle, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._ops.moe import fused_moe
from narrows._ops.weight import QuantizedWeight, pack_weight
from narrows.bench import _baselines, _shapes, _timer
from narrows.bench._case import Baseline, Outcome, Result
from narrows.bench._formulas import relative_error, swiglu
from narrows.bench._moe_baselines import MoeBaselines
from narrows.bench._weights import activation_type, make_weight, reference_product, weight_roofline_us

_EAGER = Baseline("float32", "a loop over the chosen experts in eager torch")
_SUM = Baseline("read_at_sum_rate", "reading the chosen experts' bytes at the rate of torch.sum over 1 GB")
_SUM_PER_COLD_BYTES = 2.5
_ERROR_LIMITS = {"int8": 2e-2, "fp8": 3e-2, None: 1e-2}
_CHECKED_TOKENS = 3
_FEWEST_CALLS = 4
# Making more would take the CPU longer than timing them. Its layers repeat these, at addresses of their own.
_CPU_EXPERTS = 16


class _Case(NamedTuple):
    model: str
    scheme: str
    tokens: int
    skewed: bool

    @property
    def id(self) -> str:
        parts = (self.model, "skewed" if self.skewed else "", f"T{self.tokens}")
        return f"fused_moe/{self.scheme}/{'_'.join(filter(None, parts))}"


def _cases(device: torch.device) -> list[_Case]:
    return [
        _Case(model, scheme, *load)
        for model, (schemes, loads) in _shapes.MOE_WORK[device.type].items()
        for scheme in schemes
        for load in loads
    ]


def case_ids(device: torch.device) -> list[str]:
    return [case.id for case in _cases(device)]


def measure(wanted: Collection[str], device: torch.device) -> Iterator[Result]:
    for model, of_model in groupby((case for case in _cases(device) if case.id in wanted), lambda case: case.model):
        floats = _FloatLayer(_shapes.MOE_LAYERS[model], device)
        for scheme, cases in groupby(of_model, lambda case: case.scheme):
            yield from map(_Layer(floats, scheme).measure, cases)


class _FloatLayer:
    """Random experts before quantization, their inputs, and what torch makes of them."""

    def __init__(self, shape: _shapes.MoeLayer, device: torch.device) -> None:
        self.shape, self.device = shape, device
        self._dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        experts = shape.experts if device.type == "cuda" else math.gcd(shape.experts, _CPU_EXPERTS)
        sizes = ((2 * shape.intermediate, shape.hidden), (shape.hidden, shape.intermediate))
        self.weights = [self.random(experts, n, k).mul_(k**-0.5) for n, k in sizes]
        self.gpu_baselines = MoeBaselines(*self.weights)

    def random(self, *sizes: int) -> Tensor:
        return torch.randn(sizes, dtype=self._dtype, device=self.device)

    def routings(self, case: _Case, calls: int) -> Tensor:
        """int32 `[calls, tokens, top_k]`, with -1 for other ranks' experts. A skewed load follows Zipf's law."""
        shape = self.shape
        everywhere = shape.experts * shape.ranks
        generator = torch.Generator(self.device).manual_seed(case.tokens)
        order = torch.randperm(everywhere, generator=generator, device=self.device)
        if calls * case.tokens * shape.top_k <= everywhere:
            ids = order[: calls * case.tokens * shape.top_k]
        else:
            odds = (order + 1.0) ** -float(case.skewed)
            ids = torch.multinomial(odds.expand(calls * case.tokens, -1), shape.top_k, generator=generator)
        return ids.where(ids < shape.experts, -1).view(calls, case.tokens, -1).int()

    def loop(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            tokens, places = (ids == expert).nonzero(as_tuple=True)
            gate_up, down = (w[expert % len(w)] for w in self.weights)
            out.index_add_(0, tokens, swiglu(x[tokens] @ gate_up.T) @ down.T * weights[tokens, places, None])
        return out


class _Layer:
    """Cold copies of the experts in one scheme. Each timed call has a routing of its own."""

    def __init__(self, floats: _FloatLayer, scheme: str) -> None:
        self._floats, self._scheme = floats, scheme
        parts = [self._parts(w) for w in floats.weights]
        self._copies = [[pack_weight(**part) for part in parts]]
        self._nbytes = sum(weight.nbytes for weight in self._copies[0])
        for _ in range(min(_timer.COLD_BYTES // self._nbytes, _timer.MAX_COPIES)):
            self._copies.append([pack_weight(**part) for part in parts])

    def _parts(self, w: Tensor) -> dict[str, Any]:
        parts, repeats = make_weight(w, self._scheme).unpack(), self._floats.shape.experts // len(w)
        return {name: torch.cat([part] * repeats) if name != "scheme" else part for name, part in parts.items()}

    def measure(self, case: _Case) -> Result:
        floats, shape = self._floats, self._floats.shape
        expert_bytes = self._nbytes // shape.experts
        count = max(_timer.COLD_BYTES // (expert_bytes * case.tokens * shape.top_k), _FEWEST_CALLS)
        x, routings = floats.random(case.tokens, shape.hidden), floats.routings(case, min(count, _timer.MAX_COPIES))
        weights = floats.random(case.tokens, shape.top_k).float().softmax(1)
        nbytes = sum(len(ids[ids >= 0].unique()) for ids in routings) * expert_bytes // len(routings)
        ours = [partial(self._run, copy, x, weights, ids) for copy, ids in zip(cycle(self._copies), routings)]
        calls: _baselines.BaselineCalls = {}
        if floats.device.type == "cpu":
            calls[_EAGER] = [partial(floats.loop, x, weights, ids) for ids in routings]
        if floats.device.type == "cpu" and case.tokens == 1:
            buffer = torch.ones(int(_timer.COLD_BYTES * _SUM_PER_COLD_BYTES) // 4)
            calls[_SUM] = [buffer.sum]
        timings = _baselines.time_beside({None: ours}, calls, floats.device)

        baselines = _baselines.times(timings)
        if floats.device.type == "cuda":
            baselines |= floats.gpu_baselines.times(self._scheme, (case.tokens, case.skewed), x, routings)
        if _SUM in baselines:
            baselines[_SUM] *= nbytes / buffer.nbytes
        gate_up = self._copies[0][0]
        error = self._error(x, weights, *timings[None].output)
        operations = 6 * shape.hidden * shape.intermediate * int((routings >= 0).sum()) // len(routings)
        return Result(
            case.id,
            Outcome.checked(timings[None].us, error, _ERROR_LIMITS[activation_type(gate_up)]),
            baselines,
            weight_roofline_us(gate_up, nbytes + 2 * x.nbytes, operations),
        )

    @staticmethod
    def _run(layer: list[QuantizedWeight], x: Tensor, weights: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        return ids, fused_moe(x, layer[0], layer[1], weights, ids)

    def _project(self, row: Tensor, w: Tensor) -> Tensor:
        return reference_product(row, make_weight(w, self._scheme))

    def _error(self, x: Tensor, weights: Tensor, ids: Tensor, got: Tensor) -> float:
        """Against float64, for evenly spaced tokens among those that have an expert."""
        served = (ids >= 0).any(1).nonzero().flatten().tolist()
        tokens = sorted({served[(len(served) - 1) * i // (_CHECKED_TOKENS - 1)] for i in range(_CHECKED_TOKENS)})
        expected = torch.zeros_like(x[tokens], dtype=torch.float64)
        for row, token in zip(expected, tokens, strict=True):
            for expert, weight in zip(ids[token].tolist(), weights[token].tolist(), strict=True):
                if expert >= 0:
                    gate_up, down = (w[expert % len(w)] for w in self._floats.weights)
                    row.add_(self._project(swiglu(self._project(x[token, None], gate_up)), down)[0], alpha=weight)
        return relative_error(got[tokens], expected)
