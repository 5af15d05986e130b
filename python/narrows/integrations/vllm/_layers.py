"""What our linear layers and experts share: they take their weights in pieces, when loaded and when reloaded."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config

from narrows._ops.quant_config import QuantConfig
from narrows._ops.weight import QuantizedWeight, weight_arguments
from narrows.integrations.vllm._fusion import register_weight
from narrows.integrations.vllm._pieces import Piece
from narrows.nn._module import QuantizedModule, quantized_weights


class PiecewiseMethod:
    """Builds a layer's module as soon as its last piece arrives, so that the next layer reuses the pieces' memory.

    CUDA graphs and compiled code hold the addresses and the layout of the first module. A reload therefore builds a
    second one and copies its bytes into the first.
    """

    # The attribute of vLLM's layer that gets the module.
    _ATTRIBUTE: ClassVar[str]

    def __init__(self, name: str, recipe: QuantConfig | None, *args: Any) -> None:
        super().__init__(*args)
        self._name, self._recipe = name, recipe
        self._pieces: dict[Any, Piece] = {}
        self._module: nn.Module | None = None
        self._is_dummy = get_current_vllm_config().load_config.load_format == "dummy"

    def _start(self, layer: Any) -> None:
        _load_directly(layer)
        after_each_load(layer, functools.partial(self.process_weights_after_loading, layer))

    def _shortfall(self) -> str | None:
        """What the pieces at hand lack, or None if they are all there."""
        raise NotImplementedError

    def _build(self, layer: Any, pieces: dict[Any, Piece]) -> nn.Module:
        raise NotImplementedError

    def _load_dummy_weights(self, layer: Any) -> None:
        raise NotImplementedError

    def _finish(self, layer: Any) -> None:
        pieces, self._pieces = self._pieces, {}
        module = self._build(layer, pieces)
        _register_storages(module)
        if self._module is None:
            self._module = module
            for weight in quantized_weights(module):
                register_weight(weight)
        else:
            overwrite(self._name, self._module, module)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._module is None and self._is_dummy:
            self._load_dummy_weights(layer)
        if self._module is None or self._pieces:
            shortfall, self._pieces = self._shortfall(), {}
            raise ValueError(f"the checkpoint {shortfall}")
        # Not sooner, or vLLM would take the module's parameters for ones that the checkpoint failed to fill.
        setattr(layer, self._ATTRIBUTE, self._module)
        for module in self._module.modules():
            _load_directly(module)


def placeholder(columns: int, dtype: torch.dtype, weight_loader: object) -> nn.Parameter:
    """An empty parameter on the layer's device, by whose name vLLM's models find `weight_loader`."""
    parameter = nn.Parameter(torch.empty(0, columns, dtype=dtype), requires_grad=False)
    parameter.weight_loader = weight_loader  # type: ignore[attr-defined]
    return parameter


def dummy_weight(shape: tuple[int, int], like: Tensor) -> Tensor:
    """For `--load-format dummy`, in the range of vLLM's own."""
    return like.new_empty(shape).uniform_(-1e-3, 1e-3)


def after_each_load(module: Any, action: Callable[[], None]) -> None:
    """vLLM ends every load and reload by calling this method of each module that has it."""
    own = getattr(module, "process_weights_after_loading", None)

    def hook() -> None:
        action()
        if own is not None:
            own()

    module.process_weights_after_loading = hook


def layout(module: nn.Module) -> dict[str, Hashable]:
    """All that a traced graph assumes of the weights in a module."""
    return {name: description for name, (_, description) in _storages(module).items()}


def _load_directly(module: Any) -> None:
    """Keeps vLLM's layerwise reload from replacing the parameters, and from counting the elements copied to them."""
    module._skip_layerwise_reload = True


def _register_storages(root: nn.Module) -> None:
    """vLLM takes a model's parameters for its weights: those that deep sleep discards, or that it checksums."""
    for module in root.modules():
        for name in module._WEIGHTS if isinstance(module, QuantizedModule) else ():
            storage, _ = weight_arguments(name, getattr(module, name))
            module.register_parameter(f"packed_{name}", nn.Parameter(storage, requires_grad=False))


def _storages(root: nn.Module) -> dict[str, tuple[Tensor, Hashable]]:
    storages: dict[str, tuple[Tensor, Hashable]] = {
        name: (parameter.data, (tuple(parameter.shape), str(parameter.dtype)))
        for name, parameter in root.named_parameters()
    }
    for prefix, module in root.named_modules():
        for name in module._WEIGHTS if isinstance(module, QuantizedModule) else ():
            weight: QuantizedWeight = getattr(module, name)
            storage, descriptor = weight_arguments(name, weight)
            storages[f"{prefix}.{name}"] = storage, (weight.scheme, weight.shape, tuple(descriptor))
    return storages


def overwrite(name: str, old: nn.Module, new: nn.Module) -> None:
    """Copies the bytes of `new` into `old`."""
    targets, sources = _storages(old), _storages(new)
    # A layer is built without a bias that is all zero.
    for key in targets.keys() - sources.keys():
        if key.endswith("bias"):
            sources[key] = torch.zeros_like(targets[key][0]), targets[key][1]
    if layout(old) != {key: description for key, (_, description) in sources.items()}:
        raise ValueError(
            f"cannot reload {name} in place, since the new weights differ from the old in their scheme, in the kind "
            "of their scales, or in having a bias; restart vLLM with them"
        )
    for key, (source, _) in sources.items():
        targets[key][0].copy_(source)
