"""torch's linear layers in the places of ours, fused in the same way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrows._hf._convert import replace_module
from narrows._hf._fusion import fuse_projections
from narrows._hf._select import float_weight, is_linear, select_layers
from narrows.nn._fused_linear import Projection


class _Packed(NamedTuple):
    shape: torch.Size
    codes: Any


class _TorchLinear(Projection):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._matrix = float_weight(layer)
        self.bias = layer._parameters.get("bias")

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(self._matrix, Tensor):
            return nn.functional.linear(x, self._matrix, bias)
        # The call that torch.ao.nn.quantized.dynamic.Linear makes.
        y: Tensor = torch.ops.quantized.linear_dynamic(x, self._matrix.codes, reduce_range=True)
        return y if bias is None else y.add_(bias)

    @staticmethod
    def _join(layers: Sequence["_TorchLinear"]) -> Tensor:
        return torch.cat([layer._matrix for layer in layers])


def fuse_floats(model: nn.Module) -> None:
    for name in select_layers(model):
        if is_linear(layer := model.get_submodule(name)):
            replace_module(model, name, _TorchLinear(layer))
    fuse_projections(model)


def quantize_dynamic(model: nn.Module) -> None:
    """torch.ao's dynamic int8, with a scale for each output channel, in the layers that `quantize_model` takes."""
    fuse_floats(model)
    layers = [module for module in model.modules() if isinstance(module, _TorchLinear)]
    packed = {matrix: _pack(matrix) for matrix in {layer._matrix for layer in layers}}
    for layer in layers:
        layer._matrix = packed[layer._matrix]


def _pack(weight: Tensor) -> _Packed:
    scale = weight.abs().amax(1).clamp(min=torch.finfo(weight.dtype).tiny) / 127
    codes = torch.quantize_per_channel(weight, scale, torch.zeros_like(scale, dtype=torch.int64), 0, torch.qint8)
    return _Packed(weight.shape, torch.ops.quantized.linear_prepack(codes, None))
