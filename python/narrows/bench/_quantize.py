"""Cases of `quantize` and `dequantize`."""

from functools import partial

import torch
from torch import Tensor

from narrows._ops.quantize import Granularity, dequantize, quantize
from narrows.bench._formulas import Formula, quantize_with_scale
from narrows.bench._memory_bound import MemoryBoundCases, Work


def _derived_scale(dtype: str, granularity: Granularity, x: Tensor) -> Work:
    # No code can be written until the last element that shares its scale has been read.
    passes = 2 if granularity == "tensor" else 1
    formula = Formula(dtype, granularity, x.device)
    return Work(partial(quantize, dtype=dtype, granularity=granularity), formula.quantize, [x], passes * x.nbytes)


def _given_scale(x: Tensor) -> Work:
    return Work(
        lambda x, scale: quantize(x, "int8", scale, granularity="tensor").values,
        quantize_with_scale,
        [x, torch.tensor([0.03], device=x.device)],
        x.nbytes,
    )


def _dequantize(dtype: str, granularity: Granularity, x: Tensor) -> Work:
    formula = Formula(dtype, granularity, x.device)
    codes = quantize(x, dtype, granularity=granularity)
    return Work(
        partial(dequantize, dtype=dtype, granularity=granularity, out_dtype=torch.bfloat16),
        lambda values, scale: formula.dequantize(values, scale).bfloat16(),
        codes,
        codes.values.nbytes + codes.scale.nbytes,
    )


CASES = MemoryBoundCases(
    {
        "quantize/int8_row": partial(_derived_scale, "int8", "row"),
        "quantize/int8_given": _given_scale,
        "quantize/int4_group128": partial(_derived_scale, "int4", 128),
        "quantize/fp8_tile128": partial(_derived_scale, "fp8", (128, 128)),
        "quantize/fp8_tensor": partial(_derived_scale, "fp8", "tensor"),
        "quantize/hifloat8_row": partial(_derived_scale, "hifloat8", "row"),
        "quantize/mxfp8": partial(_derived_scale, "mxfp8", None),
        "quantize/mxfp4": partial(_derived_scale, "mxfp4", None),
        "dequantize/int8_row": partial(_dequantize, "int8", "row"),
        "dequantize/fp8_tile128": partial(_dequantize, "fp8", (128, 128)),
        "dequantize/mxfp4": partial(_dequantize, "mxfp4", None),
    }
)
