"""Loads a checkpoint as a transformers model."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import torch

from narrows._devices import resolve_device
from narrows._native import float_type
from narrows._ops.quant_config import QuantConfig

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def load_model(
    path_or_hub_id: str | os.PathLike[str],
    *,
    scheme: str | None = None,
    group_size: int | None = 128,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
) -> PreTrainedModel:
    """Loads a causal language model in eval mode, layer by layer, so that the float model is never in memory.

    The checkpoint is float, or quantized in a format that `load_weights` reads. Only safetensors weights are read, and
    no code from the checkpoint runs. A missing, unused, misshapen or unsupported tensor raises ValueError.

    Args:
        path_or_hub_id: A folder, or the name of a model on the Hugging Face Hub.
        scheme: For a float checkpoint: gives the same bits as `quantize_model` with this and `group_size`.
        dtype: Of the activations and the layers that stay float. None means the one in the model's config.
        device: None means CUDA if there is a GPU, and otherwise the CPU.
    """
    recipe = None if scheme is None else QuantConfig(scheme, group_size)
    dtype = None if dtype is None else float_type("dtype", dtype)
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"dtype must be float32, bfloat16 or float16, got {dtype}")
    device = resolve_device(device)

    # Imported here, since these take seconds and the operators do not need them.
    from narrows._hf.loading._pretrained import load_pretrained
    from narrows.checkpoint._files import Files
    from narrows.checkpoint._read import Checkpoint

    return load_pretrained(Checkpoint(Files(path_or_hub_id)), recipe, dtype, device)
