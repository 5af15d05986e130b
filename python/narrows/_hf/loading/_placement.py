"""Decides whether a model fits, and which of its experts stay in host memory."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from narrows._hf._bytes import format_bytes
from narrows._ops.host_weight import HostWeight
from narrows._ops.schemes import bytes_per_element
from narrows.checkpoint._entries import LazyWeight
from narrows.nn._module import weight_places

# Stacking a block's experts holds its layers, their joined copies and the stack.
_BLOCKS_WHILE_STACKING = 2.5
# The least share of a GPU that is kept from experts, for caches and activations.
_RESERVED_SHARE = 0.05
_MEMINFO = Path("/proc/meminfo")
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


class Sizes(NamedTuple):
    """The bytes of a model's weights."""

    # What has to be on the model's device.
    fixed: int
    # The quantized routed experts of each block.
    experts: Sequence[int] = ()
    # What is in host memory in any case.
    host: int = 0


class Placement:
    """Raises ValueError, with the sizes, if the model `name` cannot fit. Make it before any weight is on the device.

    Args:
        max_gpu_memory: The bytes that the weights may take on a GPU. None leaves room to load and to run.
    """

    def __init__(self, name: str, sizes: Sizes, device: torch.device, max_gpu_memory: int | None = None) -> None:
        experts = sum(sizes.experts)
        # What the GPU has left for experts.
        self._room = math.inf
        if device.type == "cpu":
            _check_host(name, sizes.fixed + experts + sizes.host, "its weights", is_pinned=False)
            self.offloaded = 0
            return
        free, total = gpu_memory(device)
        limit = free if max_gpu_memory is None else min(free, max_gpu_memory)
        if sizes.fixed > limit:
            which = "its weights other than quantized experts" if experts else "its weights"
            bound = f"{format_bytes(free)} are free" if limit == free else f"the limit is {format_bytes(limit)}"
            raise ValueError(f"{name} does not fit {device}: {which} take {format_bytes(sizes.fixed)}, and {bound}")
        reserve = int(max(_BLOCKS_WHILE_STACKING * max(sizes.experts, default=0), _RESERVED_SHARE * total))
        self._room = room = max((free - reserve if max_gpu_memory is None else limit) - sizes.fixed, 0)
        # About the bytes of experts that go to host memory.
        self.offloaded = max(experts - room, 0)
        if self.offloaded:
            rest = f"beside {format_bytes(sizes.fixed + room)} on {device}, its other weights"
            _check_host(name, self.offloaded + sizes.host, rest, is_pinned=True)
        if self.offloaded and max_gpu_memory is None:
            logging.getLogger(__name__).warning(
                "%s does not fit %s, so about %s of its %s of experts stay in host memory, which is slower",
                *(name, device, format_bytes(self.offloaded), format_bytes(experts)),
            )

    def place(self, experts: nn.Module) -> None:
        """Takes each block's experts as soon as they are built on the device. Weights that do not fit leave it."""
        for module, name in weight_places(experts):
            weight = getattr(module, name)
            if weight.nbytes <= self._room:
                self._room -= weight.nbytes
            else:
                setattr(module, name, HostWeight(weight))


def packed_bytes(weight: LazyWeight) -> int:
    """The memory of a weight's codes and scales, without any padding."""
    return int(math.prod(weight.shape) * bytes_per_element(weight.scheme, weight.group_size, weight.has_zero_points))


def gpu_memory(device: torch.device) -> tuple[int, int]:
    """The free bytes, with those that torch has cached, and the total."""
    free, total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device), total


def host_memory(*, with_swap: bool) -> float:
    """The bytes that this process could still get, or infinity where Linux does not tell."""
    if not _MEMINFO.exists():
        return math.inf
    fields = {name: int(kib) << 10 for name, kib in re.findall(r"^(\w+): *(\d+) kB", _MEMINFO.read_text(), re.M)}
    limits = [int(text) for path in _CGROUP_LIMITS if path.exists() and (text := path.read_text().strip()).isdecimal()]
    return min([fields.get("MemAvailable", math.inf), *limits]) + (fields.get("SwapFree", 0) if with_swap else 0)


def _check_host(name: str, needed: int, what: str, *, is_pinned: bool) -> None:
    if needed > (available := host_memory(with_swap=not is_pinned)):
        raise ValueError(
            f"{name} does not fit in host memory: {what} take {format_bytes(needed)}, "
            f"and {format_bytes(int(available))} are available"
        )
