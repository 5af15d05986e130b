"""The quantized counterpart of torch.nn.Linear."""

from typing import ClassVar

import torch
from torch import Tensor

from narrows._native import check_optional_tensors
from narrows._ops.linear import linear
from narrows._ops.weight import QuantizedWeight
from narrows.nn._module import QuantizedModule


class Linear(QuantizedModule):
    """Computes `narrows.linear(x, weight, bias)`, for inference only.

    `.to(device)` repacks the weight, and `.to(dtype)` converts the bias alone. `state_dict()` holds the bias and the
    tensors of `weight.unpack()`, so it loads into a layer of the same scheme and shape on any device.

    Args:
        weight: `[out_features, in_features]`.
        bias: A float `[out_features]` on the weight's device.
    """

    _WEIGHTS: ClassVar = {"weight": ""}

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None = None) -> None:
        super().__init__()
        if not isinstance(weight, QuantizedWeight) or len(weight.shape) != 2:
            found = weight if isinstance(weight, QuantizedWeight) else type(weight).__name__
            raise ValueError(f"Linear: weight must be a QuantizedWeight [N, K], got {found}")
        check_optional_tensors(bias=bias)
        if bias is not None and (
            bias.shape != weight.shape[:1] or bias.device != weight.device or not bias.is_floating_point()
        ):
            raise ValueError(
                f"Linear: bias must be a float {weight.shape[:1]} on {weight.device}, "
                f"got {bias.dtype} {tuple(bias.shape)} on {bias.device}"
            )
        self.weight = weight
        self.bias: Tensor | None
        self.register_parameter("bias", None if bias is None else torch.nn.Parameter(bias.detach(), False))

    @property
    def in_features(self) -> int:
        return self.weight.shape[1]

    @property
    def out_features(self) -> int:
        return self.weight.shape[0]

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"scheme={self.weight.scheme}"
        )
