"""From one scheme to another."""

from typing import Any

import torch
from torch import Tensor

from narrows._ops.quant_config import QuantConfig
from narrows._ops.schemes import E2M1_MAGNITUDES, SCHEMES, SchemeDescriptor
from narrows._ops.weight import QuantizedWeight, pack_weight, stack_experts


def requantize(weight: QuantizedWeight, config: QuantConfig, name: str) -> QuantizedWeight:
    """The weight of the layer `name` in the scheme of `config`.

    Where that scheme can hold the same codes and scales, no value changes, and the groups and zero points stay as they
    are, whatever `config` says of them. Otherwise the real values are quantized anew.
    """
    source, target = SCHEMES[weight.scheme], SCHEMES[config.scheme]
    if source is target:
        return weight
    is_stack = len(weight.shape) == 3
    if may_hold(target, source):
        parts = _same_values(weight.unpack(), weight.shape, source, target)
        if parts is not None:
            parts["scheme"] = target.name
            return pack_weight(**parts)
    if not is_stack:
        return config.quantize(name, weight.dequantize())
    # All the experts in float32 would take up to eight times the weight's memory.
    stack = weight.unpack()
    experts = (
        pack_weight(**{key: part if key in ("scheme", "columns") else part[expert] for key, part in stack.items()})
        for expert in range(weight.shape[0])
    )
    return stack_experts([config.quantize(name, expert.dequantize()) for expert in experts])


def may_hold(target: SchemeDescriptor, source: SchemeDescriptor, *, is_plain: bool = True) -> bool:
    """Whether every code of the source's type is one of the target's. A plain weight has no zero points or order."""
    codes_fit = target.is_integer == source.is_integer and target.weight_bits >= source.weight_bits
    return codes_fit and (is_plain or target.allows_zero_points)


def _same_values(
    parts: dict[str, Any], shape: tuple[int, ...], source: SchemeDescriptor, target: SchemeDescriptor
) -> dict[str, Any] | None:
    """The parts for `target`, or None if it cannot hold the scales."""
    parts = {key: part for key, part in parts.items() if not key.startswith("input_")}
    if not may_hold(target, source, is_plain=not parts.keys() & {"zero_point", "group_index"}):
        return None
    if "group_scale" in parts:
        if target.group_sizes != source.group_sizes:
            return None
        if target.is_fp8:
            magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=torch.float32, device=parts["values"].device)
            codes = torch.cat([magnitudes, -magnitudes]).to(torch.float8_e4m3fn).view(torch.uint8)
            parts["values"] = codes[parts["values"].int()].view(torch.float8_e4m3fn)
        return parts
    if source.is_integer:
        return parts
    return None if "columns" in parts else _finer_fp8_scales(parts, shape, source, target)


def _finer_fp8_scales(
    parts: dict[str, Any], shape: tuple[int, ...], source: SchemeDescriptor, target: SchemeDescriptor
) -> dict[str, Any] | None:
    *experts, rows, columns = shape
    scale: Tensor = parts["scale"]
    if source.is_per_tensor and not target.group_sizes:
        grid = [-(-rows // target.block_rows), *([-(-columns // target.block_columns)] if target.has_blocks else [])]
        return parts | {"scale": scale.reshape(*experts, *[1] * len(grid)).expand(*experts, *grid).contiguous()}
    # The groups of fp8_block32 take only powers of two, which DeepSeek's blocks have.
    if not (source.has_blocks and target.group_sizes) or (scale.frexp().mantissa != 0.5).any():
        return None
    size = target.group_sizes[0]
    if columns % size:
        return None
    if scale.shape[-2] != rows:
        scale = scale.repeat_interleave(source.block_rows, -2)[..., :rows, :]
    group_scale = scale.repeat_interleave(source.block_columns // size, -1)[..., : columns // size]
    return parts | {"scale": scale.new_ones(1), "group_scale": group_scale}
