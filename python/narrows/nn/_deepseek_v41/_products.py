"""The GEMMs of the matrices that DeepSeek V4 and V4.1 keep in floats."""

import torch
from torch import Tensor

# Most CPUs have no bfloat16 arithmetic. With more rows than this, widening the weight first repays itself.
_NARROW_CPU_ROWS = 8


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x · Wᵀ in the type of `x`, for matrices or for batches of them."""
    if x.is_cuda or x.shape[-2] <= _NARROW_CPU_ROWS:
        return x @ weight.mT
    return (x.float() @ weight.float().mT).to(x.dtype)


def unrounded_product(x: Tensor, weight: Tensor) -> Tensor:
    """x · Wᵀ in float32."""
    if x.is_cuda and weight.dtype == x.dtype:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return x.float() @ weight.float().T  # torch has that GEMM only on GPUs.


def grouped_product(x: Tensor, weight: Tensor) -> Tensor:
    """`[rows, groups, inputs]` to `[rows, outputs]`, where each group has its own share of the outputs."""
    return product(x.transpose(0, 1), weight.unflatten(0, (x.shape[1], -1))).transpose(0, 1).flatten(1)
