"""Loads a checkpoint as a transformers model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, cast

import torch

from narrows._devices import resolve_device
from narrows._hf._bytes import parse_bytes
from narrows._hf._skip import parse_skip
from narrows._hf.models import own_loader
from narrows._native import float_type
from narrows._ops.quant_config import QuantConfig

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_Device = torch.device | str | int
# The names by which transformers spreads a model over the devices.
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def load_model(
    path_or_hub_id: str | os.PathLike[str],
    *,
    scheme: str | None = None,
    group_size: int | None = 128,
    zero_points: bool = False,
    dtype: torch.dtype | str | None = None,
    device: _Device | None = None,
    skip: Iterable[str] = (),
    quantize_head: bool = False,
    max_gpu_memory: int | str | None = None,
    device_map: _Device | Mapping[str, _Device] | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    attn_implementation: str | Mapping[str, str] | None = None,
    revision: str | None = None,
    subfolder: str = "",
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    force_download: bool = False,
) -> PreTrainedModel:
    """Loads a causal or multimodal language model in eval mode, layer by layer, so the float model is never in memory.

    The checkpoint is float, or quantized in a format that `load_weights` reads. Only safetensors weights are read, and
    no code from the checkpoint runs. A missing, unused, misshapen or unsupported tensor raises ValueError, and so
    does a model that cannot fit.

    Args:
        path_or_hub_id: A folder, or the name of a model on the Hugging Face Hub.
        scheme: For a float checkpoint: gives the same bits as `quantize_model` with this, `group_size`,
            `zero_points`, `skip` and `quantize_head`. Of a quantized checkpoint, it requantizes the quantized layers.
        dtype: Of the activations and the layers that stay float. None means the one in the model's config.
        device: None means CUDA if there is a GPU, and otherwise the CPU.
        max_gpu_memory: What the weights may take on a GPU, in bytes or as in "40GiB". The quantized experts beyond that
            stay in host memory. None means what is free, less some room to load and to run.
        device_map: In place of `device`. This and the later arguments are those of transformers' `from_pretrained`,
            except that no layer can be offloaded.
    """
    config = None if scheme is None else QuantConfig(scheme, group_size, zero_points=zero_points)
    patterns = parse_skip(skip)
    if (patterns or quantize_head or zero_points) and config is None:
        option = "skip" if patterns else "quantize_head" if quantize_head else "zero_points"
        raise ValueError(f"{option} needs a scheme: without one, the model stays as it is stored")
    dtype = None if dtype in (None, "auto") else float_type("dtype", dtype)
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"dtype must be float32, bfloat16 or float16, got {dtype}")
    target, spread = _placement(device, device_map)
    gpu_bytes = None if max_gpu_memory is None else parse_bytes("max_gpu_memory", max_gpu_memory)
    if gpu_bytes is not None and target is None:
        raise ValueError("max_gpu_memory is for a model on one device; with a device_map, give max_memory")

    # Imported here, since these take seconds and the operators do not need them.
    from narrows._hf.loading._config import read_config, read_generation_config
    from narrows._hf.loading._from_plan import load_from_plan
    from narrows._hf.loading._load_plan import plan_load
    from narrows._hf.loading._origin import record_origin
    from narrows._hf.loading._quantize_on_load import quantize_lazily
    from narrows.checkpoint._files import Files, HubOptions
    from narrows.checkpoint._read import Checkpoint, raise_first

    files = Files(path_or_hub_id, HubOptions(revision, subfolder, token, cache_dir, local_files_only, force_download))
    checkpoint = Checkpoint(files)
    # What the JSON files can show comes before any weight is downloaded.
    if own := own_loader(checkpoint):
        if config is not None:
            raise ValueError(f"narrows runs {files.name} only as it is stored, so leave the scheme out")
        return cast("PreTrainedModel", own.load(checkpoint, target, spread, dtype, gpu_bytes))
    read_config(checkpoint)
    generation_config = read_generation_config(checkpoint)

    plan = plan_load(checkpoint, checkpoint.contents(), dtype)
    raise_first(plan.problems)
    model = load_from_plan(
        plan if config is None else quantize_lazily(plan, config, patterns, quantize_head=quantize_head),
        files.name,
        target,
        gpu_bytes,
        device_map=spread,
        max_memory=max_memory and dict(max_memory),
        attn_implementation=attn_implementation,
        generation_config=generation_config,
    )
    model.name_or_path = model.config.name_or_path = files.name
    record_origin(model, plan, checkpoint.format, checkpoint.config, files.pinned_options())
    return cast("PreTrainedModel", model)


def _placement(
    device: _Device | None, device_map: _Device | Mapping[str, _Device] | None
) -> tuple[torch.device | None, object]:
    """The one device for the model, or else the map for transformers."""
    if device_map is None:
        return resolve_device(device), None
    if device is not None:
        raise ValueError("give either device or device_map, not both")
    if isinstance(device_map, Mapping):
        return (resolve_device(device_map[""]), None) if device_map.keys() == {""} else (None, dict(device_map))
    return (None, device_map) if device_map in _STRATEGIES else (resolve_device(device_map), None)
