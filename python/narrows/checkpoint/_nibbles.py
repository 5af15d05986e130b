"""Four-bit codes in two's complement, two to a byte, with the even one in the low half."""

import torch
from torch import Tensor


def split_nibbles(packed: Tensor, axis: int) -> Tensor:
    """An int8 matrix with `axis` twice as long."""
    return torch.stack([packed << 4, packed], axis + 1).bitwise_right_shift_(4).flatten(axis, axis + 1)


def join_nibbles(codes: Tensor, axis: int) -> Tensor:
    even, odd = torch.unflatten(codes, axis, (-1, 2)).unbind(axis + 1)
    return (even & 15) | (odd << 4)
