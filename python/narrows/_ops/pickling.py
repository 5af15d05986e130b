"""`pickle.loads` cannot restore an FP8 tensor in torch 2.11, so pickles hold the bytes of one, and its type."""

import torch
from torch import Tensor


def to_bytes(tensor: Tensor) -> tuple[Tensor, torch.dtype]:
    """`view` of the one with the other gives `tensor` again."""
    is_narrow_float = tensor.is_floating_point() and tensor.element_size() == 1
    return tensor.detach().view(torch.uint8) if is_narrow_float else tensor, tensor.dtype
