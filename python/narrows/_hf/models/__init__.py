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


def own_loader(checkpoint: Any) -> Any:
    """For a model that narrows builds itself, the module with its `read_config`, `examine` and `load`. Else None."""
    config = checkpoint.config
    # transformers keeps the V4s that it saved itself, which have other settings, and those of other head sizes.
    is_published = "compress_ratios" in config and (config.get("head_dim"), config.get("index_head_dim")) == (512, 128)
    is_v4 = config.get("model_type") == "deepseek_v4" and checkpoint.format in ("fp8", "modelopt", "msmodelslim")
    if (is_v4 and is_published) or config.get("model_type") == "deepseek_v41":
        return importlib.import_module("narrows._hf.models.deepseek_v4._load")
    return None


class AdaptedModel(Mixin):
    """What an adapter that replaces a model's attention offers the `GraphDecoder` and calibration."""

    def _runs_own_attention(self) -> bool:
        """Whether a plain decode step would now take the adapter's attention, which appends to its cache layer."""
        raise NotImplementedError

    def _with_stock_attention(self) -> AbstractContextManager[None]:
        """Inside it, the model runs transformers' own attention."""
        raise NotImplementedError

    def _pack_weights(self) -> Callable[[], AbstractContextManager[None]]:
        """Copies weights into the layouts of fused operators. The model uses the copies inside the result's context."""
        raise NotImplementedError
