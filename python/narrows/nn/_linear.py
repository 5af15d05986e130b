"""The quantized counterpart of torch.nn.Linear."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from narrows._ops.linear import linear
from narrows._ops.weight import QuantizedWeight, slice_rows
from narrows.nn._fused_linear import Projection
from narrows.nn._module import QuantizedModule


class Linear(QuantizedModule, Projection):
    """Computes `narrows.linear(x, weight, bias)`, for inference only.

    `.to(device)` repacks the weight, and `.to(dtype)` converts the bias alone. `state_dict()` holds the bias and the
    tensors of `weight.unpack()`, so it loads into a layer of the same scheme and shape on any device.

    Args:
        weight: `[out_features, in_features]`.
        bias: A float `[out_features]` on the weight's device.
    """

    _WEIGHTS: ClassVar = {"weight": ""}
    _matrix: QuantizedWeight

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None = None) -> None:
        super().__init__()
        if not isinstance(weight, QuantizedWeight) or len(weight.shape) != 2:
            found = weight if isinstance(weight, QuantizedWeight) else type(weight).__name__
            raise ValueError(f"Linear: weight must be a QuantizedWeight [N, K], got {found}")
        self.weight = weight
        self._register_bias("Linear", "bias", bias, weight)

    @property
    def weight(self) -> QuantizedWeight:
        """Of a layer that is fused with others, a new copy of its own rows."""
        rows = self._rows
        return self._matrix if rows is None else slice_rows(self._matrix, rows.start, rows.stop, self._scheme)

    @weight.setter
    def weight(self, weight: QuantizedWeight) -> None:
        if not isinstance(weight, QuantizedWeight):
            raise ValueError(f"Linear: weight must be a QuantizedWeight, got {type(weight).__name__}")
        self._matrix, self._rows, self._scheme = weight, None, weight.scheme

    def _stored(self, name: str) -> QuantizedWeight:
        return self._matrix

    def _scheme_of(self, name: str) -> str:
        return self._scheme

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return linear(x, self._matrix, bias)

    @staticmethod
    def _join(layers: Sequence["Linear"]) -> QuantizedWeight:
        return QuantizedWeight.cat(layer.weight for layer in layers)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"scheme={self._scheme}"
        )
