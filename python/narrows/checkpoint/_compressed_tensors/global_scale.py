"""NVFP4's global scale, which this format stores as a divisor, and which vLLM wants equal in layers that it joins."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrows._ops.schemes import E2M1_MAGNITUDES
from narrows.checkpoint._entries import layer_of

_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_E4M3 = torch.finfo(torch.float8_e4m3fn)


def joined_layers(layer: str) -> list[str]:
    """The layers that engines run as one with `layer`, itself included, if the model has them."""
    last = layer.rpartition(".")[2]
    names = next((names for names in _JOINED if last in names), [last])
    return [layer.removesuffix(last) + name for name in names] if layer_of(layer) else [layer]


def share_global_scale(weights: Sequence[dict[str, Any]], *, may_round: bool = False) -> bool:
    """Gives all rows of unpacked weights one scale by moving powers of two into their group scales, if that changes
    no value. Returns whether they have one.

    With `may_round`, a group that is too small for the shared scale takes the smallest group scale and new codes.
    """
    scales = torch.cat([parts["scale"] for parts in weights])
    if (scales == scales[0]).all():
        return True
    if (scales.frexp().mantissa != scales[0].frexp().mantissa).any():
        return False
    # A group of zeros is the same under any scale.
    used = [(parts["values"] & 7).unflatten(1, (parts["group_scale"].shape[1], -1)).any(2) for parts in weights]
    moved = [parts["group_scale"].double() * (parts["scale"].double() / scales[0])[:, None] for parts in weights]
    largest = max(float((groups * mask).max()) for groups, mask in zip(moved, used, strict=True))
    # The smallest shared scale that clips nothing leaves the most room for small groups.
    factor = float(torch.tensor((largest or _E4M3.max) / _E4M3.max, dtype=torch.float64).log2().ceil().exp2())
    moved = [torch.where(mask, groups / factor, _E4M3.tiny) for groups, mask in zip(moved, used, strict=True)]
    # vLLM's Marlin kernel misreads subnormal scales.
    are_too_small = [bool(((groups != 0) & (groups < _E4M3.tiny)).any()) for groups in moved]
    if any(are_too_small) and not may_round:
        return False
    for parts, exact, is_too_small in zip(weights, moved, are_too_small, strict=True):
        groups = exact.clamp(min=_E4M3.tiny) if is_too_small else exact
        if is_too_small:
            parts["values"] = _shrunk(parts["values"], (exact / groups).float())
        parts.update(scale=torch.full_like(parts["scale"], float(scales[0]) * factor), group_scale=groups.float())
    return True


def _shrunk(codes: Tensor, ratios: Tensor) -> Tensor:
    """The nearest E2M1 codes to those of each group times its ratio."""
    magnitudes = ratios.new_tensor(E2M1_MAGNITUDES)
    wanted = magnitudes[(codes & 7).int()].unflatten(1, (ratios.shape[1], -1)) * ratios[..., None]
    nearest = torch.bucketize(wanted.flatten(1), (magnitudes[:-1] + magnitudes[1:]) / 2, out_int32=True)
    return (codes & 8) | nearest.to(codes.dtype)


def divisor_of(scale: Tensor) -> Tensor:
    """A float32 `[1]` whose reciprocal rounds to `scale`. Some floats have none, and get the nearest."""
    nearest = (1 / scale.double()).float().reshape(1)
    if not (nearest.isfinite() & (nearest > 0)).all():
        raise ValueError(f"its global scale {float(scale)} has no positive reciprocal")
    trials = torch.cat([nearest, nearest.nextafter(2 * nearest), nearest.nextafter(0 * nearest)])
    return trials[((1 / trials.double()).float() - scale).abs().argmin()].reshape(1)
