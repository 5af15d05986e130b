"""The methods of a transformers model that have to know of quantized weights."""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

from torch import Tensor, nn

from narrows._hf._mixin import Mixin, mix_in
from narrows.nn._module import QuantizedModule, quantized_weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class ModelMethods(Mixin):
    """Mixed into every transformers model that narrows loads or quantizes."""

    def get_memory_footprint(self: Any, return_buffers: bool = True) -> int:
        floats: int = super().get_memory_footprint(return_buffers)  # type: ignore[misc]
        return floats + sum(weight.nbytes for weight in quantized_weights(self))

    def num_parameters(self: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        floats: int = super().num_parameters(only_trainable, exclude_embeddings)  # type: ignore[misc]
        return floats + (0 if only_trainable else sum(math.prod(weight.shape) for weight in quantized_weights(self)))

    def save_pretrained(
        self: Any,
        save_directory: str | os.PathLike[str],
        *,
        format: str | None = None,
        max_shard_size: int | str | None = None,
        state_dict: Mapping[str, Tensor] | None = None,
        is_main_process: bool = True,
        safe_serialization: bool = True,
    ) -> None:
        """Writes a checkpoint that `narrows.load_model` reads, or raises ValueError before it writes.

        Whatever stops the save, the folder then loads as the model that it held before or as this one.

        Args:
            save_directory: A checkpoint that is already there is replaced, and other files stay.
            format: "compressed-tensors" or "msmodelslim". None means the first, unless the model is float, or came
                from the second and has only its schemes.
            max_shard_size: In bytes, or a string such as "500MB". None means 2 GB.
            state_dict: Of a float model, the tensors to write in place of its own.
            is_main_process: If False, nothing is written.
            safe_serialization: Ignored, as it is by transformers: the files are always safetensors.
        """
        from narrows._hf._compat import has_adapter
        from narrows._hf.loading._save import save_model

        if has_adapter(self) and not quantized_weights(self):
            # This writes the adapter's own two files, and no checkpoint.
            super().save_pretrained(save_directory, is_main_process, state_dict)  # type: ignore[misc]
        elif is_main_process:
            save_model(self, save_directory, format, max_shard_size, state_dict)


def is_pretrained_model(module: nn.Module) -> TypeGuard[PreTrainedModel]:
    base = _pretrained_model_class()
    return base is not None and isinstance(module, base)


def _pretrained_model_class() -> Any:
    """None until the program has imported it, which takes seconds."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


class _SaveRedirect:
    """Sends transformers' `save_pretrained` to ours for any model that holds a quantized module.

    `quantize_model(model.model)` and `block.up_proj = narrows.nn.Linear(...)` never show narrows the outer model.
    transformers would save its `state_dict()` as a float checkpoint that nothing loads, and it overwrites the config
    before it calls on any layer, so a layer cannot refuse in time. Hence `PreTrainedModel.save_pretrained` is wrapped,
    but only in a program that puts a quantized module into another module.
    """

    def __init__(self) -> None:
        self._is_needed = self._is_installed = False

    def __call__(self, _parent: nn.Module, _name: str, child: nn.Module | None) -> None:
        self._is_needed = self._is_needed or isinstance(child, QuantizedModule)
        if not self._is_needed or self._is_installed or (base := _pretrained_model_class()) is None:
            return
        self._is_installed, original = True, base.save_pretrained

        @functools.wraps(original)
        def save_pretrained(model: Any, *arguments: Any, **options: Any) -> Any:
            if isinstance(model, ModelMethods) or not quantized_weights(model):
                return original(model, *arguments, **options)
            mix_in(model, ModelMethods)
            return model.save_pretrained(*arguments, **options)

        base.save_pretrained = save_pretrained


nn.modules.module.register_module_module_registration_hook(_SaveRedirect())
