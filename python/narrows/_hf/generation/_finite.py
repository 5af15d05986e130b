"""Stops a command whose model gives logits that are not finite, and says what is likely to be wrong."""

import math
from typing import Any

import torch
from torch import Tensor

from narrows.nn._module import schemes_in


def check_finite(model: Any, logits: Tensor) -> None:
    """Raises ValueError for a NaN or +inf in `[..., V]` logits. A model may rule tokens out with -inf, but not all."""
    largest = logits.amax(-1)
    if not (math.isfinite(largest.item()) if largest.numel() == 1 else largest.isfinite().all()):
        kind = f" in {' and '.join(schemes)}" if (schemes := schemes_in(model)) else ""
        raise ValueError(f"the logits of the model{kind} are not finite: {_likely_cause(model)}")


def _likely_cause(model: Any) -> str:
    is_half = model.dtype == torch.float16
    advice = "float16 ends at 65504, so try --dtype bfloat16 or float32"
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not parameter.is_meta and not parameter.isfinite().all():
            if is_half and not parameter.isnan().any():
                return f"{name} holds an infinity; {advice}"
            return f"{name} holds a NaN or an infinity, so the checkpoint is damaged"
    if is_half:
        return f"its activations have probably overflowed; {advice}"
    return "the checkpoint probably has damaged weights or scales, or a wrong value in its config"
