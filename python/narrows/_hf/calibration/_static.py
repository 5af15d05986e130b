"""Chooses the one scale and zero point of a static layer's inputs."""

import torch
from torch import Tensor

from narrows._hf.calibration._moments import Moments

# A layer stays dynamic if a static scale would put more noise than this into its output, relative to its size.
_MAX_NOISE = 0.1
# The range that the codes cover, over the range that was seen.
_HEADROOM = 1.25


def input_quantization(w: Tensor, moments: Moments) -> dict[str, Tensor] | None:
    """Arguments of `pack_weight` that clip none of the inputs seen, or None if those would be too coarse."""
    step = _step(moments.low, moments.high)
    columns = w.square().sum(0)
    signal = columns @ moments.hessian.diagonal() / moments.tokens
    if not 0 < step.square() / 12 * columns.sum() <= _MAX_NOISE**2 * signal:
        return None
    return {"input_scale": step, "input_zero_point": (-_HEADROOM * moments.low.min() / step).round() - 128}


def rounding_noise(w: Tensor, moments: Moments, factors: Tensor) -> float:
    """Proportional to the variance that int8 inputs and weights add to the output, after smoothing by `factors`."""
    smoothed = w * factors
    of_inputs = _step(moments.low / factors, moments.high / factors).square() * smoothed.square().sum()
    mean_squares = moments.hessian.diagonal() / factors.square() / moments.tokens
    of_weights = torch.sum((smoothed.abs().amax(1) / 127).square()) * mean_squares.sum()
    return float(of_inputs + of_weights)


def _step(low: Tensor, high: Tensor) -> Tensor:
    return _HEADROOM * (high.max() - low.min()) / 255
