"""Cases of `rms_norm_quantize` and `gated_quantize`."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from narrows._ops.fused_quantize import gated_quantize, rms_norm_quantize
from narrows.bench._formulas import Formula, relative_error, swiglu
from narrows.bench._memory_bound import MemoryBoundCases, Work

_EPS = 1e-6
# torch.compile rounds the floats less often, and eager torch more, which moves some of them to the next code.
_LIMIT = 3e-2


def _error(formula: Formula, got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest among the codes' real values, and any residual."""
    real = [(formula.dequantize(*each[:2]), *each[2:]) for each in (got, expected)]
    return max(relative_error(ours, theirs.double()) for ours, theirs in zip(*real, strict=True))


def _norm(scheme: str, x: Tensor) -> Work:
    formula = Formula.for_inputs(scheme, x.device)

    def ours(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        quantized, total, _ = rms_norm_quantize(x, weight, scheme, residual, eps=_EPS)
        assert total is not None
        return *quantized, total

    def in_torch(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        total = x + residual
        return *formula.quantize(torch.nn.functional.rms_norm(total, weight.shape, weight, _EPS)), total

    inputs = [x, torch.randn_like(x), torch.randn_like(x[0])]
    return Work(ours, in_torch, inputs, sum(tensor.nbytes for tensor in inputs), _LIMIT, partial(_error, formula))


def _gated(scheme: str, x: Tensor) -> Work:
    formula, gate_up = Formula.for_inputs(scheme, x.device), torch.cat([x, torch.randn_like(x)], 1)
    ours = partial(gated_quantize, scheme=scheme)
    return Work(
        ours, lambda y: formula.quantize(swiglu(y)), [gate_up], gate_up.nbytes, _LIMIT, partial(_error, formula)
    )


CASES = MemoryBoundCases(
    {
        f"{operator}/{scheme}": partial(make_work, scheme)
        for operator, make_work in (("rms_norm_quantize", _norm), ("gated_quantize", _gated))
        for scheme in ("w8a8_dynamic", "fp8_block")
    }
)
