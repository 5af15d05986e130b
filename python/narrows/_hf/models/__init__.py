"""Adapters for the architectures that run more than their linear layers and experts on narrows' operators."""

import importlib
from typing import Any

# By model_type, a module with a function `adapt(model)`. Each imports its architecture, which takes time.
_ADAPTERS = {"deepseek_v32": "narrows._hf.models.deepseek_v32._adapter"}


def adapt_model(model: Any) -> None:
    """Applies the adapter for a loaded transformers model in place, if its architecture has one."""
    if name := _ADAPTERS.get(model.config.model_type):
        importlib.import_module(name).adapt(model)
