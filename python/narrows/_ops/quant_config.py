"""The settings by which a whole model's weights are quantized."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from narrows._ops.schemes import GROUP_SIZES, SCHEMES
from narrows._ops.weight import QuantizedWeight, quantize_weight


@dataclass
class QuantConfig:
    """How to quantize each layer. A bad scheme or group size raises ValueError here, before any work is done."""

    scheme: str
    group_size: int | None
    zero_points: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        row = torch.zeros(1, GROUP_SIZES[0], dtype=torch.float32, device="cpu")
        self.scheme = quantize_weight(row, self.scheme, group_size=self.group_size, zero_points=self.zero_points).scheme

    def group_size_for(self, columns: int) -> int | None:
        """The scheme's only group size, or else its largest that divides K and is at most `group_size`, if any."""
        sizes = SCHEMES[self.scheme].group_sizes
        if len(sizes) == 1:
            return sizes[0]
        return next((size for size in sizes if size <= (self.group_size or 0) and columns % size == 0), None)

    def has_zero_points(self, columns: int) -> bool:
        """A weight with one scale an output channel is symmetric."""
        return self.zero_points and self.group_size_for(columns) is not None

    def quantize(self, name: str, weight: Tensor) -> QuantizedWeight:
        """Quantizes the `[..., N, K]` weight of the layer `name`."""
        group_size, zero_points = self.group_size_for(weight.shape[-1]), self.has_zero_points(weight.shape[-1])
        try:
            return quantize_weight(weight, self.scheme, group_size=group_size, zero_points=zero_points)
        except ValueError as error:
            raise ValueError(f"cannot quantize {name}: {error}") from None
