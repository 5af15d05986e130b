"""Makes the key of vLLM's compile cache depend on what narrows puts into the graph.

The graph holds each weight's descriptor as a constant, so one that was compiled for other weights would misread their
bytes. vLLM's key has the model's path and its config, and nothing of a quantization method. So we add to the config.
"""

import hashlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import nn

from narrows.integrations.vllm._layers import layout


def add_description(hf_config: Any, model: str) -> None:
    """Before loading: narrows' version, and the schemes of an msmodelslim folder, which its config.json lacks."""
    descriptions = sorted(Path(model).glob("quant_model_description*.json"))
    hf_config.narrows_description = _digest(version("narrows").encode(), *(file.read_bytes() for file in descriptions))


def add_layout(model: nn.Module, vllm_config: Any) -> None:
    """After loading: what only the values decide, such as which projections could be joined and which have biases."""
    digest = _digest(repr(sorted(layout(model).items())).encode())
    # The parts of a multimodal model are compiled with copies of the config.
    for config in (vllm_config, *(getattr(module, "vllm_config", None) for module in model.modules())):
        if config is not None:
            config.model_config.hf_config.narrows_layout = digest


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()
