"""The settings by which a whole model's weights are quantized."""

from dataclasses import dataclass

import torch
from torch import Tensor

from narrows._ops.schemes import GROUP_SIZES
from narrows._ops.weight import QuantizedWeight, quantize_weight


@dataclass
class QuantConfig:
    """How to quantize each layer. A bad scheme or group size raises ValueError here, before any work is done."""

    scheme: str
    group_size: int | None

    def __post_init__(self) -> None:
        row = torch.zeros(1, GROUP_SIZES[0], dtype=torch.float32, device="cpu")
        self.scheme = quantize_weight(row, self.scheme, group_size=self.group_size).scheme

    def group_size_for(self, columns: int) -> int | None:
        """The largest allowed group that divides K."""
        return next((size for size in GROUP_SIZES if size <= (self.group_size or 0) and columns % size == 0), None)

    def quantize(self, name: str, weight: Tensor) -> QuantizedWeight:
        """Quantizes the `[..., N, K]` weight of the layer `name`."""
        try:
            return quantize_weight(weight, self.scheme, group_size=self.group_size_for(weight.shape[-1]))
        except ValueError as error:
            raise ValueError(f"cannot quantize {name}: {error}") from None
