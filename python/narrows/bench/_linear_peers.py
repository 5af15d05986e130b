"""What torch, DeepGEMM and Humming offer in place of `linear`.

torch and DeepGEMM have no kernel that quantizes activations, so `narrows.quantize` does it for them in each call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._ops.quantize import Granularity, quantize
from narrows.bench import _humming
from narrows.bench._formulas import relative_error
from narrows.bench._peers import LIMIT_4_BITS, LIMIT_8_BITS, Contender
from narrows.bench._row import Peer
from narrows.bench._timer import cold_clones, cold_copies

# From a copy of the weight to its product with the activations.
_Product = Callable[[Any], Tensor]

_GROUP = 128
_CHECKED_TOKENS = 16


class LinearPeer(NamedTuple):
    """`copies` takes the float weight, `product` the activations, and `serves` their number."""

    peer: Peer
    copies: Callable[[Tensor], list[Any]]
    product: Callable[[Tensor], _Product]
    scheme_prefix: str = ""
    serves: Callable[[int], bool] = lambda _tokens: True
    limit: float = LIMIT_8_BITS
    applies_scales: bool = True

    def contender(self, x: Tensor, w: Tensor, copies: list[Any]) -> Contender:
        def error(y: Tensor) -> float:
            last = x[-_CHECKED_TOKENS:]
            y = y[-len(last) :, : len(w)]
            if not self.applies_scales:
                y = y * quantize(last, "int8").scale[:, None] * quantize(w, "int8").scale
            return relative_error(y, last @ w.T)

        product = self.product(x)
        return Contender([partial(product, copy) for copy in copies], error, self.limit)


def _quantized_copies(dtype: str, granularity: Granularity, w: Tensor) -> list[list[Tensor]]:
    """Column-major codes `[K, N]`, and their scales as `[blocks of K, blocks of N]`."""
    values, scale = quantize(w, dtype, granularity=granularity)
    copies = cold_clones(values, scale if scale.ndim == 2 else scale.view(-1, 1))
    return [[tensor.t() for tensor in copy] for copy in copies]


def _float_product(x: Tensor) -> _Product:
    return lambda weight: torch.nn.functional.linear(x, weight[0])


def _int8_product(x: Tensor) -> _Product:
    return lambda weight: torch._int_mm(quantize(x, "int8").values, weight[0])


def _scaled_mm(codes: Tensor, scale: Tensor, weight: list[Tensor], *, fast: bool = False) -> Tensor:
    return torch._scaled_mm(codes, weight[0], scale, weight[1], out_dtype=torch.bfloat16, use_fast_accum=fast)


def _fp8_row_product(x: Tensor, *, fast: bool = False) -> _Product:
    def product(weight: list[Tensor]) -> Tensor:
        codes, scale = quantize(x, "fp8")
        return _scaled_mm(codes, scale.view(-1, 1), weight, fast=fast)

    return product


def _fp8_tensor_product(x: Tensor) -> _Product:
    scale = quantize(x, "fp8", granularity="tensor").scale
    return lambda weight: _scaled_mm(
        quantize(x, "fp8", scale, granularity="tensor").values, scale.view(1, 1), weight, fast=True
    )


def _scales_by_column(x: Tensor) -> Tensor:
    """Made beforehand, since an engine's quantizer writes them this way at no cost. Columns are 16-byte aligned."""
    scale = quantize(x, "fp8", granularity=_GROUP).scale
    return torch.nn.functional.pad(scale.t(), (0, -len(x) % 4)).contiguous().t()[: len(x)]


def _fp8_block_product(x: Tensor) -> _Product:
    scale = _scales_by_column(x)
    return lambda weight: _scaled_mm(quantize(x, "fp8", granularity=_GROUP).values, scale, weight)


def _deep_gemm_product(x: Tensor) -> _Product:
    import deep_gemm

    deep_gemm.set_pdl(True)
    scale = _scales_by_column(x)

    def product(weight: list[Tensor]) -> Tensor:
        codes, y = quantize(x, "fp8", granularity=_GROUP).values, x.new_empty(len(x), weight[0].shape[1])
        deep_gemm.fp8_gemm_nt((codes, scale), (weight[0].t(), weight[1].t()), y, compiled_dims="nk")
        return y

    return product


def _humming_product(x: Tensor) -> _Product:
    return lambda layer: layer(x, **_humming.options(layer, len(x), "dense"))


def _int4_copies(w: Tensor) -> list[list[Tensor]]:
    values, scale = quantize(w, "int4", granularity=_GROUP)
    # torch's codes are offset by 8, with the even element in the high half of a byte.
    unsigned = values ^ 0x88
    packed = torch._convert_weight_to_int4pack(unsigned << 4 | unsigned >> 4, 8)
    scales_and_zeros = torch.stack((scale.t(), torch.zeros_like(scale.t())), -1)
    return cold_clones(packed, scales_and_zeros.bfloat16().contiguous())


def _int4_product(x: Tensor) -> _Product:
    return lambda weight: torch._weight_int4pack_mm(x, weight[0], _GROUP, weight[1])


def _dynamic_int8_copies(w: Tensor) -> list[Any]:
    codes = torch.quantize_per_tensor(w, float(w.abs().max()) / 127, 0, torch.qint8)
    return cold_copies(lambda: torch.ops.quantized.linear_prepack(codes, None), w.numel())


def _dynamic_int8_product(x: Tensor) -> _Product:
    # The call that torch.ao.nn.quantized.dynamic.Linear makes.
    return partial(torch.ops.quantized.linear_dynamic, x, reduce_range=True)


_FAST = "fast accumulation, which loses accuracy"
_fp8_block_copies = partial(_quantized_copies, "fp8", (_GROUP, _GROUP))

PEERS = {
    "cuda": (
        LinearPeer(Peer("bfloat16", "torch's linear, with nothing quantized"), cold_clones, _float_product),
        LinearPeer(
            Peer("int_mm", "narrows.quantize, then torch._int_mm into int32 with no scales"),
            partial(_quantized_copies, "int8", "row"),
            _int8_product,
            "w8a8",
            serves=lambda tokens: tokens > 16,
            applies_scales=False,
        ),
        LinearPeer(
            Peer("scaled_mm_row", "narrows.quantize, then row-wise torch._scaled_mm"),
            partial(_quantized_copies, "fp8", "row"),
            _fp8_row_product,
            "fp8_per",
        ),
        LinearPeer(
            Peer("scaled_mm_row_fast", f"narrows.quantize, then row-wise torch._scaled_mm with {_FAST}"),
            partial(_quantized_copies, "fp8", "row"),
            partial(_fp8_row_product, fast=True),
            "fp8_per",
        ),
        LinearPeer(
            Peer("scaled_mm_tensor_fast", f"narrows.quantize by one given scale, then torch._scaled_mm with {_FAST}"),
            partial(_quantized_copies, "fp8", "tensor"),
            _fp8_tensor_product,
            "fp8_per_tensor",
        ),
        LinearPeer(
            Peer("scaled_mm_block", "narrows.quantize, then block-wise torch._scaled_mm"),
            _fp8_block_copies,
            _fp8_block_product,
            "fp8_block",
            # cuBLASLt takes no padding between the columns of scales.
            serves=lambda tokens: tokens % 4 == 0,
        ),
        LinearPeer(
            Peer("int4_weight_only", "torch._weight_int4pack_mm, whose activations stay bfloat16"),
            _int4_copies,
            _int4_product,
            "w4a8",
            # A kernel for decoding, which reads the weight again for every 16 tokens.
            serves=lambda tokens: tokens <= 128,
            limit=LIMIT_4_BITS,
        ),
        LinearPeer(
            Peer("deep_gemm", "narrows.quantize, then DeepGEMM's block-wise FP8 product", ("sgl-deep-gemm",)),
            _fp8_block_copies,
            _deep_gemm_product,
            "fp8",
        ),
        *(
            LinearPeer(
                Peer(f"humming_{form.name}", "Humming's layer, with its own quantization", _humming.PACKAGES),
                partial(_humming.layer_copies, form),
                _humming_product,
                form.scheme_prefix,
                limit=form.limit,
            )
            for form in _humming.FORMS
        ),
    ),
    "cpu": (
        LinearPeer(Peer("float32", "torch's linear, with nothing quantized"), cold_clones, _float_product),
        LinearPeer(
            Peer("dynamic_int8", "torch.ao's dynamic linear, with its quantization of activations to 7 bits"),
            _dynamic_int8_copies,
            _dynamic_int8_product,
        ),
    ),
}
