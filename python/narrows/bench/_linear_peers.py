"""What torch offers in place of `linear`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._ops.quantize import Granularity, quantize
from narrows.bench._row import Peer
from narrows.bench._timer import cold_copies

# From a copy of the weight to the product with activations that were prepared beforehand.
_Product = Callable[[Any], Tensor]

_GROUP = 128
_INT4_MAX_TOKENS = 128


class LinearPeer(NamedTuple):
    """`copies` takes the float weight. `product` takes the activations, and gives None if it does not serve so many."""

    peer: Peer
    copies: Callable[[Tensor], list[Any]]
    product: Callable[[Tensor], _Product | None]
    scheme_prefix: str = ""


def _clones(*tensors: Tensor) -> list[list[Tensor]]:
    return cold_copies(lambda: [tensor.clone() for tensor in tensors], sum(tensor.nbytes for tensor in tensors))


def _quantized_copies(dtype: str, granularity: Granularity, w: Tensor) -> list[list[Tensor]]:
    """Column-major codes `[K, N]`, and their scales as `[blocks of K, blocks of N]`."""
    values, scale = quantize(w, dtype, granularity=granularity)
    return [
        [tensor.t() for tensor in copy] for copy in _clones(values, scale if scale.ndim == 2 else scale.view(-1, 1))
    ]


def _float_product(x: Tensor) -> _Product:
    return lambda weight: torch.nn.functional.linear(x, weight[0])


def _int8_product(x: Tensor) -> _Product | None:
    if len(x) <= 16:
        return None
    codes = quantize(x, "int8").values
    return lambda weight: torch._int_mm(codes, weight[0])


def _fp8_product(x: Tensor, *, granularity: Granularity = "row", fast: bool = False) -> _Product:
    codes, scale = quantize(x, "fp8", granularity=granularity)
    column_major = scale.t().contiguous().t() if scale.ndim == 2 else scale.view(-1, 1)
    return lambda weight: torch._scaled_mm(
        codes, weight[0], column_major, weight[1], out_dtype=torch.bfloat16, use_fast_accum=fast
    )


def _fp8_block_product(x: Tensor) -> _Product | None:
    # cuBLASLt needs each column of scales to start at a multiple of 16 bytes.
    return None if len(x) % 4 else _fp8_product(x, granularity=_GROUP)


def _int4_copies(w: Tensor) -> list[list[Tensor]]:
    values, scale = quantize(w, "int4", granularity=_GROUP)
    # torch's codes are offset by 8, with the even element in the high half of a byte.
    unsigned = values ^ 0x88
    packed = torch._convert_weight_to_int4pack(unsigned << 4 | unsigned >> 4, 8)
    scales_and_zeros = torch.stack((scale.t(), torch.zeros_like(scale.t())), -1)
    return _clones(packed, scales_and_zeros.bfloat16().contiguous())


def _int4_product(x: Tensor) -> _Product | None:
    # A kernel for decoding, which reads the weight again for every 16 tokens.
    if len(x) > _INT4_MAX_TOKENS:
        return None
    return lambda weight: torch._weight_int4pack_mm(x, weight[0], _GROUP, weight[1])


def _dynamic_int8_copies(w: Tensor) -> list[Any]:
    codes = torch.quantize_per_tensor(w, float(w.abs().max()) / 127, 0, torch.qint8)
    return cold_copies(lambda: torch.ops.quantized.linear_prepack(codes, None), w.numel())


def _dynamic_int8_product(x: Tensor) -> _Product:
    # The call that torch.ao.nn.quantized.dynamic.Linear makes.
    return partial(torch.ops.quantized.linear_dynamic, x, reduce_range=True)


_NO_QUANTIZATION = "of activations that were quantized beforehand"
_FAST = "fast accumulation, which loses accuracy"

PEERS = {
    "cuda": (
        LinearPeer(Peer("bfloat16", "torch's linear, with nothing quantized"), _clones, _float_product),
        LinearPeer(
            Peer("int_mm", f"torch._int_mm {_NO_QUANTIZATION}, into int32 with no scales"),
            partial(_quantized_copies, "int8", "row"),
            _int8_product,
            "w8a8",
        ),
        LinearPeer(
            Peer("scaled_mm_row", f"row-wise torch._scaled_mm {_NO_QUANTIZATION}"),
            partial(_quantized_copies, "fp8", "row"),
            _fp8_product,
            "fp8_per",
        ),
        LinearPeer(
            Peer("scaled_mm_row_fast", f"row-wise torch._scaled_mm {_NO_QUANTIZATION}, with {_FAST}"),
            partial(_quantized_copies, "fp8", "row"),
            partial(_fp8_product, fast=True),
            "fp8_per",
        ),
        LinearPeer(
            Peer("scaled_mm_tensor_fast", f"torch._scaled_mm {_NO_QUANTIZATION} with one scale, and {_FAST}"),
            partial(_quantized_copies, "fp8", "tensor"),
            partial(_fp8_product, granularity="tensor", fast=True),
            "fp8_per_tensor",
        ),
        LinearPeer(
            Peer("scaled_mm_block", f"block-wise torch._scaled_mm {_NO_QUANTIZATION}"),
            partial(_quantized_copies, "fp8", (_GROUP, _GROUP)),
            _fp8_block_product,
            "fp8_block",
        ),
        LinearPeer(
            Peer("int4_weight_only", "torch._weight_int4pack_mm, whose activations stay bfloat16"),
            _int4_copies,
            _int4_product,
            "w4a8",
        ),
    ),
    "cpu": (
        LinearPeer(Peer("float32", "torch's linear, with nothing quantized"), _clones, _float_product),
        LinearPeer(
            Peer("dynamic_int8", "torch.ao's dynamic linear, with its quantization of activations to 7 bits"),
            _dynamic_int8_copies,
            _dynamic_int8_product,
        ),
    ),
}
