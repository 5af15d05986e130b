"""Loads a checkpoint as named tensors, for any architecture."""

import os

import torch
from torch import Tensor

from narrows._devices import resolve_device
from narrows._ops.weight import QuantizedWeight
from narrows.checkpoint._entries import LazyWeight


def load_weights(
    path_or_hub_id: str | os.PathLike[str], *, device: torch.device | str | int | None = None
) -> dict[str, Tensor | QuantizedWeight]:
    """Reads a checkpoint, float or in any of the quantized formats of docs/checkpoints.md, and hides which it was.

    A quantized layer L becomes "L.weight", a QuantizedWeight, and perhaps "L.bias", so that
    `linear(x, w["L.weight"], w.get("L.bias"))` is the layer. Other tensors keep their names and types. Nothing is
    fused, so experts come one by one. A layer that is incomplete, inconsistent or unsupported raises ValueError.

    Args:
        path_or_hub_id: A folder, or the name of a model on the Hugging Face Hub.
        device: None means CUDA if there is a GPU, and otherwise the CPU.
    """
    target = resolve_device(device)

    # Imported here, since the operators do not need the Hub's client.
    from narrows.checkpoint._files import Files
    from narrows.checkpoint._progress import progress
    from narrows.checkpoint._read import Checkpoint, raise_first

    contents = Checkpoint(Files(path_or_hub_id)).contents()
    raise_first(contents.faults.values())
    return {
        name: entry.read(target) if isinstance(entry, LazyWeight) else entry.read().to(target)
        for name, entry in progress(contents.entries.items(), "Loading weights")
    }
