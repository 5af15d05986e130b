"""Recovers W4A8's integer group scales from the products that this format stores, so that it keeps its fast kernel."""

import torch
from torch import Tensor

from narrows.checkpoint._layer import by_channel

# What a row's largest group scale may be. Those up to 16 fit int8 with any code, and msmodelslim's own reach 17.
_LARGEST = (*range(16, 0, -1), 17)
_TRIAL_ROWS = 8


def in_two_levels(values: Tensor, scale: Tensor, group_scale: Tensor) -> dict[str, Tensor]:
    """A `decode` that splits `group_scale` if every row of it is one float times small integers, to the last bit."""
    # Other programs' scales almost never are, which a few rows show.
    if _row_scales(group_scale[:_TRIAL_ROWS]) is None or (found := _row_scales(group_scale)) is None:
        return by_channel(values, scale, group_scale=group_scale)
    return {"values": values, "scale": found, "group_scale": (group_scale / found[:, None]).round()}


def _row_scales(products: Tensor) -> Tensor | None:
    scales, amax = products.new_zeros(len(products)), products.abs().amax(1)
    rows = torch.arange(len(products), device=products.device)
    for largest in _LARGEST:
        # The product was rounded, so its factor is the quotient or one of the floats next to that.
        quotient = (amax[rows].double() / largest).float()
        trials = torch.stack([quotient, quotient.nextafter(2 * quotient), quotient.nextafter(0 * quotient)], 1)
        wanted = products[rows, None]
        fits = ((wanted / trials[..., None]).round() * trials[..., None] == wanted).all(2)
        scales[rows] = trials.gather(1, fits.byte().argmax(1, keepdim=True))[:, 0]
        if not len(rows := rows[~fits.any(1)]):
            return scales
    return None
