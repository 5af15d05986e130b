"""vLLM's CUTLASS GEMMs, as baselines of `linear`. `narrows.quantize` quantizes their activations in each call."""

import functools
import importlib.metadata
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from narrows._ops.quantize import quantize
from narrows.bench._case import Baseline
from narrows.bench._linear_baselines import GROUP, Gemm, LinearBaseline, fp8_block_copies, quantized_copies


@functools.cache
def _cutlass_scaled_mm() -> Callable[..., None]:
    """Loads vLLM's kernels alone. Importing vllm would change Inductor's settings, and so the other baselines."""
    folder = Path(str(importlib.metadata.distribution("vllm").locate_file("vllm")))
    torch.ops.load_library(folder / "_C_stable_libtorch.abi3.so")
    operator: Callable[..., None] = torch.ops._C.cutlass_scaled_mm
    return operator


def _scaled_mm(x: Tensor, codes: Tensor, scale: Tensor, weight: list[Tensor]) -> Tensor:
    y = x.new_empty(len(x), weight[0].shape[1])
    _cutlass_scaled_mm()(y, codes, weight[0], scale, weight[1], None)
    return y


def _row_gemm(dtype: str, x: Tensor) -> Gemm:
    def gemm(weight: list[Tensor]) -> Tensor:
        codes, scale = quantize(x, dtype)
        return _scaled_mm(x, codes, scale.view(-1, 1), weight)

    return gemm


def _block_gemm(x: Tensor) -> Gemm:
    # By column, as vLLM's own quantizer writes them
    scale = quantize(x, "fp8", granularity=GROUP).scale.t().contiguous().t()
    return lambda weight: _scaled_mm(x, quantize(x, "fp8", granularity=GROUP).values, scale, weight)


def _baseline(name: str, kind: str) -> Baseline:
    return Baseline(f"vllm_cutlass_{name}", f"narrows.quantize, then vLLM's CUTLASS GEMM in {kind}", ("vllm",))


LINEAR = (
    LinearBaseline(
        _baseline("int8", "int8, with row scales"),
        functools.partial(quantized_copies, "int8", "row"),
        functools.partial(_row_gemm, "int8"),
        "w8a8",
    ),
    LinearBaseline(
        _baseline("fp8", "FP8, with row scales"),
        functools.partial(quantized_copies, "fp8", "row"),
        functools.partial(_row_gemm, "fp8"),
        "fp8_per",
    ),
    LinearBaseline(
        _baseline("fp8_block", "FP8, with block scales"),
        fp8_block_copies,
        _block_gemm,
        "fp8_block",
    ),
)
