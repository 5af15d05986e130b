"""Changes the modules of a model in place."""

from __future__ import annotations

import os
from typing import Any

from torch import Tensor, nn

from narrows._hf._mixin import Mixin, mix_in
from narrows.nn._module import quantized_weights

_FORWARD_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def replace_module(model: nn.Module, name: str, new: nn.Module) -> None:
    """Puts a quantized module in the place of a float one, whose mode and forward hooks it takes."""
    old = model.get_submodule(name)
    for hooks in _FORWARD_HOOKS:
        # The same dicts, so that the hooks' handles still remove them.
        setattr(new, hooks, getattr(old, hooks))
    model.set_submodule(name, new.train(old.training))
    while name:
        name = name.rpartition(".")[0]
        owner = model.get_submodule(name)
        if hasattr(type(owner), "get_memory_footprint"):
            mix_in(owner, QuantizedModel)


def takes_bias(module: nn.Module) -> bool:
    """Whether `add_bias` can serve a module: a linear layer or a norm that has no bias."""
    weight, kind = module._parameters.get("weight"), type(module).__name__
    is_norm = "Norm" in kind and "Gated" not in kind and weight is not None and weight.ndim == 1
    return (isinstance(module, nn.Linear) or is_norm) and getattr(module, "bias", None) is None


def add_bias(module: nn.Module, bias: Tensor) -> None:
    if isinstance(module, nn.Linear | nn.LayerNorm):
        bias = bias.to(module.weight.dtype)
    else:
        module.register_forward_hook(_add_bias, prepend=True)
    vars(module).pop("bias", None)
    module.register_parameter("bias", nn.Parameter(bias, requires_grad=False))


def _add_bias(norm: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    """The bias may be float32 in a 16-bit model."""
    return (output + norm.get_parameter("bias")).to(output.dtype)


class QuantizedModel(Mixin):
    """Overrides the methods of a transformers model that would overlook quantized weights."""

    # The format that `save_pretrained` writes unless it is told otherwise.
    _checkpoint_format = "compressed-tensors"

    def get_memory_footprint(self: Any, return_buffers: bool = True) -> int:
        floats: int = super().get_memory_footprint(return_buffers)  # type: ignore[misc]
        return floats + sum(weight.nbytes for weight in quantized_weights(self))

    def save_pretrained(
        self: Any,
        save_directory: str | os.PathLike[str],
        *,
        format: str | None = None,
        max_shard_size: int | str | None = None,
        safe_serialization: bool = True,
    ) -> None:
        """Writes a checkpoint that `narrows.load_model` reads. A failure leaves the folder's files as they were.

        Args:
            save_directory: A checkpoint that is already there is replaced, and other files stay.
            format: "compressed-tensors" or "msmodelslim". None means the first, unless the model came from the second.
            max_shard_size: In bytes, or a string such as "500MB". None means 2 GB.
            safe_serialization: Ignored, as it is by transformers: the files are always safetensors.
        """
        from narrows._hf.loading._save import save_model

        save_model(self, save_directory, self._checkpoint_format if format is None else format, max_shard_size)
