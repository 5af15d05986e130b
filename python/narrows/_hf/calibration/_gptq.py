"""Rounds a weight column by column, and feeds each column's error into those that follow.

The error feedback is GPTQ's (Frantar et al.), in the form with one factorization that QuIP calls LDLQ (Chee et al.).
Aiming at the float model's outputs, so that a layer makes up for those before it, is the idea of GPTAQ (Li et al.).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from narrows._hf.calibration._moments import Moments
from narrows._ops.quant_config import QuantConfig
from narrows._ops.schemes import SCHEMES
from narrows._ops.weight import quantize_weighted

# By a scheme's weight type: rounds multiples of the scale, in place, to the nearest value that a code has.
ROUNDING: dict[str, Callable[[Tensor], Tensor]] = {
    "int4": lambda x: x.round_().clamp_(-8, 7),
    "int8": lambda x: x.round_().clamp_(-127, 127),
}
# The columns that take the errors of all earlier ones in one product.
_BATCH = 128


def fit_weight(w: Tensor, moments: Moments, config: QuantConfig) -> dict[str, Any]:
    """The arguments of `pack_weight` for the float32 `[N, K]` weight `w`, as `unpack` gives them."""
    # Columns are rounded from the last of this order to the first, so by falling mean square.
    order, factor = moments.factorize()
    restore = order.argsort()
    target = w.T[order]
    if moments.drift is not None:
        target += torch.cholesky_solve((w @ moments.drift).T[order], factor)
    # What is left of a column's error, once later columns have made up for it, weighs this much.
    importance = factor.diagonal().square()[restore]
    group_size = config.group_size_for(w.shape[1])
    parts = quantize_weighted(target[restore].T, config.scheme, group_size, importance / importance.max()).unpack()

    steps = parts["scale"][None]
    if "group_scale" in parts:
        steps = (steps * parts["group_scale"].T).contiguous()
    groups = (order // (len(order) // len(steps))).tolist()
    feedback = factor.div_(factor.diagonal().clone()).T
    codes = _round_columns(target, feedback, [steps[group] for group in groups], SCHEMES[config.scheme].weight_type)
    return parts | {"values": codes.to(torch.int8)[restore].T}


def _round_columns(target: Tensor, feedback: Tensor, steps: list[Tensor], weight_type: str) -> Tensor:
    """The codes for the `[K, N]` `target`, which becomes its error. Row k of `feedback` weighs the errors after k."""
    codes = torch.empty_like(target)
    for stop in range(len(target), 0, -_BATCH):
        start = max(stop - _BATCH, 0)
        torch.addmm(target[start:stop], feedback[start:stop, stop:], target[stop:], out=codes[start:stop])
        for k in reversed(range(start, stop)):
            column = codes[k].addmv_(target[k + 1 : stop].T, feedback[k, k + 1 : stop])
            target[k].addcmul_(ROUNDING[weight_type](column.div_(steps[k])), steps[k], value=-1)
    return codes
