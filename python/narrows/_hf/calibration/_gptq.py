"""Rounds a weight column by column, and feeds each column's error into those that follow.

The error feedback is GPTQ's (Frantar et al.), in the form with one factorization that QuIP calls LDLQ (Chee et al.).
Aiming at the float model's outputs, so that a layer makes up for those before it, is the idea of GPTAQ (Li et al.).
"""

from typing import Any

import torch
from torch import Tensor

from narrows._hf.calibration._grids import GRIDS, Grid
from narrows._hf.calibration._moments import Moments
from narrows._ops.quant_config import QuantConfig
from narrows._ops.schemes import SCHEMES
from narrows._ops.weight import quantize_weighted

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
    group_size, zero_points = config.group_size_for(w.shape[1]), config.has_zero_points(w.shape[1])
    parts = quantize_weighted(
        target[restore].T, config.scheme, group_size, importance / importance.max(), zero_points=zero_points
    ).unpack()

    grid = GRIDS[SCHEMES[config.scheme].weight_type](parts)
    groups = (order // (group_size or len(order))).tolist()
    feedback = factor.div_(factor.diagonal().clone()).T
    return parts | {"values": grid.encode(_round_columns(target, feedback, grid, groups)[restore]).T}


def _round_columns(target: Tensor, feedback: Tensor, grid: Grid, groups: list[int]) -> Tensor:
    """The `[K, N]` `target`, which becomes its error, in steps. Row k of `feedback` weighs the errors after k."""
    rounded, steps = torch.empty_like(target), grid.steps.unbind()
    for stop in range(len(target), 0, -_BATCH):
        start = max(stop - _BATCH, 0)
        torch.addmm(target[start:stop], feedback[start:stop, stop:], target[stop:], out=rounded[start:stop])
        for k in reversed(range(start, stop)):
            column, step = rounded[k].addmv_(target[k + 1 : stop].T, feedback[k, k + 1 : stop]), steps[groups[k]]
            target[k].addcmul_(grid.round_(column.div_(step), groups[k]), step, value=-1)
    return rounded
