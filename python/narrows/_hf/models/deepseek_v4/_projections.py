"""Linear layers that share an input and so one GEMM, and the steps before them that also quantize that input."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from narrows._ops.fused_quantize import gated_quantize, rms_norm_quantize
from narrows._ops.linear import accepts_quantized, linear
from narrows._ops.quantize import Quantized
from narrows._ops.schemes import SCHEMES
from narrows._ops.weight import QuantizedWeight, join_rows
from narrows.nn._deepseek_v41._products import product, unrounded_product
from narrows.nn._experts import swiglu
from narrows.nn._linear import Linear


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class Normalized(NamedTuple):
    """A norm's result, and the same as the next layer would quantize it, if that takes it so."""

    floats: Tensor
    quantized: Quantized | None


class FloatLinear(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = frozen(weight)

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight)


class UnroundedLinear(nn.Module):
    """Gives float32. The CPU has no such GEMM of bfloat16 operands, so there it holds its weight in float32."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = frozen(weight if weight.is_cuda else weight.float())

    def forward(self, x: Tensor) -> Tensor:
        return unrounded_product(x.flatten(0, -2), self.weight).view(*x.shape[:-1], len(self.weight))


class JoinedLinear(nn.Module):
    """Layers whose outputs lie side by side. They are one layer unless their schemes differ."""

    def __init__(self, weights: Sequence[Tensor | QuantizedWeight]) -> None:
        super().__init__()
        self.sizes = [weight.shape[0] for weight in weights]
        quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
        if len(quantized) == len(weights) > 1:
            with contextlib.suppress(ValueError):
                weights = [join_rows(*quantized)]
        self.layers = nn.ModuleList(Linear(w) if isinstance(w, QuantizedWeight) else FloatLinear(w) for w in weights)

    def _quantizing_weight(self) -> QuantizedWeight | None:
        """The one weight, if an earlier kernel can quantize its input."""
        layer, *others = self.layers
        if others or not isinstance(layer, Linear):
            return None
        weight = layer.weight
        return weight if accepts_quantized(weight) and not SCHEMES[weight.scheme].is_static else None

    def normalize(self, x: Tensor, norm_weight: Tensor, eps: float) -> Normalized:
        if (weight := self._quantizing_weight()) is None:
            return Normalized(nn.functional.rms_norm(x, x.shape[1:], norm_weight, eps), None)
        result = rms_norm_quantize(x, norm_weight, weight.scheme, eps=eps, keep_normalized=True, prefetch=weight)
        assert result.normalized is not None
        return Normalized(result.normalized, result.quantized)

    def activate(self, gate_up: Tensor, limit: float) -> Tensor | Quantized:
        if (weight := self._quantizing_weight()) is None:
            gate, up = gate_up.float().chunk(2, 1)
            return swiglu(gate, up, limit).to(gate_up.dtype)
        return gated_quantize(gate_up, weight.scheme, limit=limit, prefetch=weight)

    def forward(self, x: Tensor | Quantized | Normalized) -> Tensor:
        """Takes floats, or the result of this module's own `normalize` or `activate`."""
        if isinstance(x, Normalized):
            x = x.floats if x.quantized is None else x.quantized
        if isinstance(x, Quantized):
            weight = self._quantizing_weight()
            assert weight is not None
            return linear(x, weight, out_dtype=torch.bfloat16)
        outputs: list[Tensor] = [layer(x) for layer in self.layers]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
