"""Cases of `linear`."""

from collections.abc import Collection, Hashable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from narrows._ops.kernels import gemm_backend, which_kernel
from narrows._ops.linear import linear
from narrows._ops.weight import QuantizedWeight, pack_weight, quantize_weight
from narrows.bench import _baselines, _checkout, _shapes
from narrows.bench._case import Baseline, Outcome, Result
from narrows.bench._formulas import relative_error
from narrows.bench._linear_baselines import BASELINES
from narrows.bench._timer import MAX_COPIES, Call, Timing, cold_copies, time_on_host
from narrows.bench._weights import activation_type, make_weight, reference_product, weight_roofline_us

_FLOAT_TYPES = {"cuda": torch.bfloat16, "cpu": torch.float32}
# The operator's promise, as a relative L2 error against float64.
_ERROR_LIMITS = {
    ("int8", torch.float32): 1e-5,
    ("int8", torch.bfloat16): 4e-3,
    ("fp8", torch.float32): 2e-3,
    ("fp8", torch.bfloat16): 5e-3,
    (None, torch.float32): 1e-5,
    (None, torch.bfloat16): 5e-3,
}
_CHECKED_TOKENS = 32

_HOST_CASE = "linear/host_time"
_HOST_SIZE = 128
_HOST_BASELINE = Baseline(
    "torch_host_time", "torch's float linear of the same tiny shape, allocation and launch included"
)


class _Case(NamedTuple):
    scheme: str
    m: int
    n: int
    k: int

    @property
    def id(self) -> str:
        return f"linear/{self.scheme}/M{self.m}_N{self.n}_K{self.k}"


class _Layer:
    """One weight's cold copies, in some schemes and in the forms of their baselines."""

    def __init__(self, w: Tensor, schemes: Collection[str]) -> None:
        self._weights = {scheme: _packed_copies(make_weight(w, scheme)) for scheme in schemes}
        self._w = w
        self._baselines = [
            (baseline, copies)
            for baseline in (*BASELINES[w.device.type], *(_checkout.other_libraries("LINEAR") if w.is_cuda else ()))
            if any(scheme.startswith(baseline.scheme_prefix) for scheme in schemes)
            and (copies := _baselines.attempt(baseline.baseline, partial(baseline.copies, w)))
        ]

    def measure(self, x: Tensor, cases: Collection[_Case]) -> Iterator[Result]:
        """Times all the cases of one M together, and each baseline and each distinct kernel once."""
        calls: dict[Hashable, list[Call]] = {}
        kernels = {case.scheme: _kernels(x, self._weights[case.scheme][0]) for case in cases}
        for scheme, by_backend in kernels.items():
            for backend, kernel in by_backend.items():
                calls.setdefault((scheme, kernel), [partial(_linear_on, backend, x, w) for w in self._weights[scheme]])
        timings = _baselines.time_beside(calls, self._baseline_calls(x), x.device)
        for case in cases:
            yield self._result(case, x, kernels[case.scheme], timings)

    def _baseline_calls(self, x: Tensor) -> _baselines.BaselineCalls:
        calls: _baselines.BaselineCalls = {}
        for baseline, copies in self._baselines:
            if baseline.serves(len(x)):
                calls |= _baselines.checked(baseline.baseline, partial(baseline.contender, x, self._w, copies))
        return calls

    def _result(self, case: _Case, x: Tensor, kernels: dict[str, str], timings: dict[Hashable, Timing]) -> Result:
        weight = self._weights[case.scheme][0]
        check = _Check(x, weight)
        outcomes = {backend: check(timings[case.scheme, kernel], kernel) for backend, kernel in kernels.items()}
        baselines = {
            baseline.baseline: timings[baseline.baseline].us
            for baseline, _ in self._baselines
            if case.scheme.startswith(baseline.scheme_prefix) and baseline.baseline in timings
        }
        nbytes = weight.nbytes + case.m * (case.k + case.n) * x.element_size()
        roofline = weight_roofline_us(weight, nbytes, 2 * case.m * case.n * case.k)
        return Result(case.id, outcomes.pop("auto"), baselines, roofline, outcomes)


class _Check:
    """Compares evenly spaced tokens, the first and the last among them, with the GEMM in float64."""

    def __init__(self, x: Tensor, weight: QuantizedWeight) -> None:
        self._tokens = torch.linspace(0, len(x) - 1, min(len(x), _CHECKED_TOKENS), device=x.device).round().long()
        self._expected = reference_product(x[self._tokens], weight)
        self._limit = _ERROR_LIMITS[activation_type(weight), x.dtype]

    def __call__(self, timing: Timing, kernel: str) -> Outcome:
        error = relative_error(timing.output[self._tokens], self._expected)
        return Outcome.checked(timing.us, error, self._limit, kernel)


def case_ids(device: torch.device) -> list[str]:
    return [*(case.id for case in _cases(device)), _HOST_CASE]


def measure(wanted: Collection[str], device: torch.device) -> Iterator[Result]:
    for shape in _shapes.LINEAR_WEIGHTS[device.type]:
        if cases := [case for case in _cases(device) if (case.n, case.k) == shape and case.id in wanted]:
            layer = _Layer(_random(*shape, device), {case.scheme for case in cases})
            for m in dict.fromkeys(case.m for case in cases):
                yield from layer.measure(_random(m, shape[1], device), [case for case in cases if case.m == m])
    if _HOST_CASE in wanted:
        yield _host_time(device)


def _cases(device: torch.device) -> list[_Case]:
    weights, tokens = _shapes.LINEAR_WEIGHTS[device.type], _shapes.LINEAR_TOKENS[device.type]
    work = [(scheme, m) for m in tokens for scheme in _shapes.LINEAR_SCHEMES[device.type]]
    work += [(scheme, 1) for scheme in _shapes.LINEAR_DECODE_SCHEMES[device.type]]
    return [_Case(scheme, m, n, k) for n, k in weights for scheme, m in work]


def _random(rows: int, columns: int, device: torch.device) -> Tensor:
    return torch.randn(rows, columns, dtype=_FLOAT_TYPES[device.type], device=device)


def _packed_copies(weight: QuantizedWeight) -> list[QuantizedWeight]:
    return cold_copies(partial(pack_weight, **weight.unpack()), weight.nbytes)


def _kernels(x: Tensor, weight: QuantizedWeight) -> dict[str, str]:
    """The kernel of each back end that serves this call."""
    kernels = {}
    for backend in ("auto", "native", "cublaslt"):
        try:
            with gemm_backend(backend):
                kernels[backend] = which_kernel(linear, x, weight)
        except ValueError:
            if backend != "cublaslt":
                raise
    return kernels


def _linear_on(backend: str, x: Tensor, weight: QuantizedWeight) -> Tensor:
    with gemm_backend(backend):
        return linear(x, weight)


def _host_time(device: torch.device) -> Result:
    """Eager calls on a layer so small that the device never holds the host up."""
    x, w = _random(1, _HOST_SIZE, device), _random(_HOST_SIZE, _HOST_SIZE, device)
    weight = quantize_weight(w, "w8a8_dynamic")
    calls = {"ours": partial(linear, x, weight), "torch": partial(torch.nn.functional.linear, x, w)}
    drain = partial(torch.get_device_module(device).synchronize, device)
    with gemm_backend("auto"):
        timings = time_on_host({name: [call] * MAX_COPIES for name, call in calls.items()}, drain)
        ours = _Check(x, weight)(timings["ours"], which_kernel(linear, x, weight))
    return Result(_HOST_CASE, ours, {_HOST_BASELINE: timings["torch"].us})
