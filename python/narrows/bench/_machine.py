"""What a device is called, and the least time that it could take."""

import functools
import math
import platform
import re
from pathlib import Path
from typing import NamedTuple

import torch

from narrows._native import library
from narrows.bench._timer import cold_buffer, time_each


class _Ceilings(NamedTuple):
    bytes_per_us: float
    int8_operations_per_us: float = math.inf
    bfloat16_operations_per_us: float = math.inf


# Measured, and so below the data sheet's.
_KNOWN_CEILINGS = {"NVIDIA H100 80GB HBM3": _Ceilings(3.16e6, 1.56e9, 7.98e8)}


def device_name(device: torch.device) -> str:
    """Times from devices of one name are comparable, so it includes a CPU's thread count, or Hopper's other family."""
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        is_forced = torch.cuda.get_device_capability(index) == (9, 0) and library.gpu_family(index) != "sm90"
        return torch.cuda.get_device_name(index) + (" (sm80 family)" if is_forced else "")
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{model[1].strip() if model else platform.machine()} (threads: {torch.get_num_threads()})"


def roofline_us(device: torch.device, nbytes: int, int8_operations: int = 0, bfloat16_operations: int = 0) -> float:
    """The time to move `nbytes`, or to do the arithmetic if that is longer and the device's rate is known."""
    ceilings = _ceilings(device)
    arithmetic = (
        int8_operations / ceilings.int8_operations_per_us + bfloat16_operations / ceilings.bfloat16_operations_per_us
    )
    return max(nbytes / ceilings.bytes_per_us, arithmetic)


@functools.cache
def _ceilings(device: torch.device) -> _Ceilings:
    if known := _KNOWN_CEILINGS.get(device_name(device).partition(" (")[0]):
        return known
    buffer = cold_buffer(device)
    readers = time_each({"sum": [buffer.sum], "dot": [functools.partial(torch.dot, *buffer.chunk(2))]}, device)
    return _Ceilings(buffer.nbytes / min(timing.us for timing in readers.values()))
