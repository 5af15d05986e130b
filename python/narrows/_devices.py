"""Turns what a user calls a device into one that the kernels run on."""

import torch


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """None means CUDA if there is a GPU, and otherwise the CPU. Raises ValueError for a device that is not there."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be cpu, cuda or cuda:N, got {str(device)!r}")
    if resolved.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (resolved.index or 0) not in range(count):
        raise ValueError(
            f"the device {device} is not available: torch sees {count} CUDA GPU{'' if count == 1 else 's'}"
        )
    return torch.device("cuda", torch.cuda.current_device() if resolved.index is None else resolved.index)


def has_pdl(device: torch.device) -> bool:
    """Whether a Triton kernel on it may take part in programmatic dependent launch."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
