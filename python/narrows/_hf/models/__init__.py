"""Adapters for the architectures that run more than their linear layers and experts on narrows' operators."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from narrows._hf._mixin import Mixin

# By model_type, a module with a function `adapt(model)`. They are imported when needed, since they import transformers.
_ADAPTERS = {"deepseek_v32": "narrows._hf.models.deepseek_v32._adapter"}


def adapt_model(model: Any) -> None:
    """Applies the adapter for a loaded transformers model in place, if its architecture has one."""
    if name := _ADAPTERS.get(model.config.model_type):
        importlib.import_module(name).adapt(model)


class AdaptedModel(Mixin):
    """What an adapter that replaces a model's attention tells the `GraphDecoder`."""

    def _runs_own_attention(self) -> bool:
        """Whether a plain decode step would now take the adapter's attention, which appends to its cache layer."""
        raise NotImplementedError

    def _pack_weights(self) -> Callable[[], AbstractContextManager[None]]:
        """Copies weights into the layouts of fused operators. The model uses the copies inside the result's context."""
        raise NotImplementedError
