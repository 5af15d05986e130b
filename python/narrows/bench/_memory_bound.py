"""Cases of operators that are bound by memory, whose baseline is their own formula in torch."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows.bench import _baselines, _shapes, _timer
from narrows.bench._case import Baseline, Outcome, Result
from narrows.bench._machine import roofline_us

_Outputs = Tensor | tuple[Tensor, ...]

_EAGER = Baseline("torch", "the same formula in eager torch")


class Work(NamedTuple):
    """Two functions of `inputs` that must give the same bytes, but for a share of `limit`.

    The roofline is to write those bytes and to read `bytes_read`.
    """

    ours: Callable[..., _Outputs]
    formula: Callable[..., _Outputs]
    inputs: Sequence[Tensor]
    bytes_read: int
    limit: float = 0
    # In place of the share of bytes that differ.
    error: Callable[[Any, Any], float] | None = None


class MemoryBoundCases:
    """The cases of some variants, each of which makes its work from random bfloat16 `[tokens, channels]`."""

    def __init__(
        self, variants: Mapping[str, Callable[[Tensor], Work]], widths: Mapping[str, int] | None = None
    ) -> None:
        """`widths` names the variants whose channels are fixed. Narrow ones also get more tokens, to fill a GPU."""
        self._variants = variants
        self._widths = widths or {}

    def case_ids(self, device: torch.device) -> list[str]:
        return [case_id for case_id, _, _ in self._cases(device)]

    def measure(self, wanted: Collection[str], device: torch.device) -> Iterator[Result]:
        for case_id, make_work, shape in self._cases(device):
            if case_id in wanted:
                yield _measure(case_id, make_work(torch.randn(shape, dtype=torch.bfloat16, device=device)), device)

    def _cases(self, device: torch.device) -> Iterator[tuple[str, Callable[[Tensor], Work], tuple[int, int]]]:
        for name, make_work in self._variants.items():
            channels = self._widths.get(name, _shapes.CHANNELS)
            more = (_shapes.NARROW_TOKENS,) if channels < _shapes.CHANNELS and device.type == "cuda" else ()
            for tokens in (*_shapes.MEMORY_BOUND_TOKENS, *more):
                yield f"{name}/T{tokens}_K{channels}", make_work, (tokens, channels)


def _measure(case_id: str, work: Work, device: torch.device) -> Result:
    nbytes = sum(tensor.nbytes for tensor in work.inputs)
    formulas: dict[Baseline, Callable[..., _Outputs]] = {}
    if device.type == "cpu":
        formulas[_EAGER] = work.formula
    elif compiled := _baselines.attempt(_baselines.COMPILED, lambda: _compile(work)):
        formulas[_baselines.COMPILED] = compiled
    # Each has its own copies, since a function may write into them.
    ours = _cold_calls(work.ours, work.inputs, nbytes)
    baselines: _baselines.BaselineCalls = {
        baseline: _cold_calls(formula, work.inputs, nbytes) for baseline, formula in formulas.items()
    }
    timings = _baselines.time_beside({None: ours}, baselines, device, evict=len(ours) == _timer.MAX_COPIES)

    expected = work.formula(*work.inputs)
    error = (work.error or _share_of_other_bytes)(timings[None].output, expected)
    return Result(
        case_id,
        Outcome.checked(timings[None].us, error, work.limit),
        _baselines.times(timings),
        roofline_us(device, work.bytes_read + _bytes(expected).numel()),
    )


def _cold_calls(function: Callable[..., _Outputs], inputs: Sequence[Tensor], nbytes: int) -> list[_timer.Call]:
    return _timer.cold_copies(lambda: functools.partial(function, *(tensor.clone() for tensor in inputs)), nbytes)


def _compile(work: Work) -> Callable[..., _Outputs]:
    compiled = _baselines.compiled(work.formula)
    compiled(*work.inputs)
    return compiled


def _share_of_other_bytes(got: _Outputs, expected: _Outputs) -> float:
    differs = _bytes(got) != _bytes(expected)
    return int(differs.count_nonzero()) / differs.numel()


def _bytes(outputs: _Outputs) -> Tensor:
    tensors = outputs if isinstance(outputs, tuple) else (outputs,)
    return torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])
