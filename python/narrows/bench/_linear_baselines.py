"""What torch offers in place of `linear`.

It has no kernel that quantizes activations, so `narrows.quantize` does that in each call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._ops.quantize import Granularity, quantize
from narrows.bench._baselines import LIMIT_4_BITS, LIMIT_8_BITS, Contender
from narrows.bench._case import Baseline
from narrows.bench._formulas import relative_error
from narrows.bench._timer import cold_clones, cold_copies

# From a copy of the weight to its GEMM with the activations.
Gemm = Callable[[Any], Tensor]

GROUP = 128
_CHECKED_TOKENS = 16


class LinearBaseline(NamedTuple):
    """`copies` takes the float weight, `gemm` the activations, and `serves` their number."""

    baseline: Baseline
    copies: Callable[[Tensor], list[Any]]
    gemm: Callable[[Tensor], Gemm]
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

        gemm = self.gemm(x)
        return Contender([partial(gemm, copy) for copy in copies], error, self.limit)


def quantized_copies(dtype: str, granularity: Granularity, w: Tensor) -> list[list[Tensor]]:
    """Column-major codes `[K, N]`, and their scales as `[blocks of K, blocks of N]`."""
    values, scale = quantize(w, dtype, granularity=granularity)
    copies = cold_clones(values, scale if scale.ndim == 2 else scale.view(-1, 1))
    return [[tensor.t() for tensor in copy] for copy in copies]


def _float_gemm(x: Tensor) -> Gemm:
    return lambda weight: torch.nn.functional.linear(x, weight[0])


def _int8_gemm(x: Tensor) -> Gemm:
    return lambda weight: torch._int_mm(quantize(x, "int8").values, weight[0])


def _scaled_mm(codes: Tensor, scale: Tensor, weight: list[Tensor], *, fast: bool = False) -> Tensor:
    return torch._scaled_mm(codes, weight[0], scale, weight[1], out_dtype=torch.bfloat16, use_fast_accum=fast)


def _fp8_row_gemm(x: Tensor, *, fast: bool = False) -> Gemm:
    def gemm(weight: list[Tensor]) -> Tensor:
        codes, scale = quantize(x, "fp8")
        return _scaled_mm(codes, scale.view(-1, 1), weight, fast=fast)

    return gemm


def _fp8_tensor_gemm(x: Tensor) -> Gemm:
    scale = quantize(x, "fp8", granularity="tensor").scale
    return lambda weight: _scaled_mm(
        quantize(x, "fp8", scale, granularity="tensor").values, scale.view(1, 1), weight, fast=True
    )


def scales_by_column(x: Tensor) -> Tensor:
    """Made beforehand, since an engine's quantizer writes them this way at no cost. Columns are 16-byte aligned."""
    scale = quantize(x, "fp8", granularity=GROUP).scale
    return torch.nn.functional.pad(scale.t(), (0, -len(x) % 4)).contiguous().t()[: len(x)]


def _fp8_block_gemm(x: Tensor) -> Gemm:
    scale = scales_by_column(x)
    return lambda weight: _scaled_mm(quantize(x, "fp8", granularity=GROUP).values, scale, weight)


def _int4_copies(w: Tensor) -> list[list[Tensor]]:
    values, scale = quantize(w, "int4", granularity=GROUP)
    # torch's codes are offset by 8, with the even element in the high half of a byte.
    unsigned = values ^ 0x88
    packed = torch._convert_weight_to_int4pack(unsigned << 4 | unsigned >> 4, 8)
    scales_and_zeros = torch.stack((scale.t(), torch.zeros_like(scale.t())), -1)
    return cold_clones(packed, scales_and_zeros.bfloat16().contiguous())


def _int4_gemm(x: Tensor) -> Gemm:
    return lambda weight: torch._weight_int4pack_mm(x, weight[0], GROUP, weight[1])


def _dynamic_int8_copies(w: Tensor) -> list[Any]:
    codes = torch.quantize_per_tensor(w, float(w.abs().max()) / 127, 0, torch.qint8)
    return cold_copies(lambda: torch.ops.quantized.linear_prepack(codes, None), w.numel())


def _dynamic_int8_gemm(x: Tensor) -> Gemm:
    # The call that torch.ao.nn.quantized.dynamic.Linear makes.
    return partial(torch.ops.quantized.linear_dynamic, x, reduce_range=True)


_FAST = "fast accumulation, which loses accuracy"
fp8_block_copies = partial(quantized_copies, "fp8", (GROUP, GROUP))

BASELINES = {
    "cuda": (
        LinearBaseline(Baseline("bfloat16", "torch's linear, with nothing quantized"), cold_clones, _float_gemm),
        LinearBaseline(
            Baseline("int_mm", "narrows.quantize, then torch._int_mm into int32 with no scales"),
            partial(quantized_copies, "int8", "row"),
            _int8_gemm,
            "w8a8",
            serves=lambda tokens: tokens > 16,
            applies_scales=False,
        ),
        LinearBaseline(
            Baseline("scaled_mm_row", "narrows.quantize, then row-wise torch._scaled_mm"),
            partial(quantized_copies, "fp8", "row"),
            _fp8_row_gemm,
            "fp8_per",
        ),
        LinearBaseline(
            Baseline("scaled_mm_row_fast", f"narrows.quantize, then row-wise torch._scaled_mm with {_FAST}"),
            partial(quantized_copies, "fp8", "row"),
            partial(_fp8_row_gemm, fast=True),
            "fp8_per",
        ),
        LinearBaseline(
            Baseline(
                "scaled_mm_tensor_fast", f"narrows.quantize by one given scale, then torch._scaled_mm with {_FAST}"
            ),
            partial(quantized_copies, "fp8", "tensor"),
            _fp8_tensor_gemm,
            "fp8_per_tensor",
        ),
        LinearBaseline(
            Baseline("scaled_mm_block", "narrows.quantize, then block-wise torch._scaled_mm"),
            fp8_block_copies,
            _fp8_block_gemm,
            "fp8_block",
            # cuBLASLt takes no padding between the columns of scales.
            serves=lambda tokens: tokens % 4 == 0,
        ),
        LinearBaseline(
            Baseline("int4_weight_only", "torch._weight_int4pack_mm, whose activations stay bfloat16"),
            _int4_copies,
            _int4_gemm,
            "w4a",
            # A kernel for decoding, which reads the weight again for every 16 tokens.
            serves=lambda tokens: tokens <= 128,
            limit=LIMIT_4_BITS,
        ),
    ),
    "cpu": (
        LinearBaseline(Baseline("float32", "torch's linear, with nothing quantized"), cold_clones, _float_gemm),
        LinearBaseline(
            Baseline("dynamic_int8", "torch.ao's dynamic linear, with its quantization of activations to 7 bits"),
            _dynamic_int8_copies,
            _dynamic_int8_gemm,
        ),
    ),
}
