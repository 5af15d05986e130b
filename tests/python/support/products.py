"""Matrix products in float64, the error that a kernel may add, and a check that runs every back end."""

from typing import NamedTuple

import torch

import narrows
from support import formats
from support.tensors import poisoned_allocations
from support.weights import applied_weight, random_codes, random_scales, real_activations, takes_floats

FORMS = ["int8", "fp8", "fp8_block"]

_INTEGER_LIMITS = {torch.float16: 5e-4, torch.bfloat16: 4e-3}
_FP8_LIMITS = {torch.float32: 2e-3, torch.float16: 2e-3, torch.bfloat16: 5e-3}
# Fewer results can all be sums that nearly cancel, which says nothing about a relative error.
_MIN_ELEMENTS_FOR_L2 = 64


class Expected(NamedTuple):
    value: torch.Tensor
    slack: torch.Tensor  # What summing may cost each element, before its final rounding.
    l2_limits: dict

    def rows(self, count):
        return Expected(self.value[:count], self.slack[:count], self.l2_limits)

    def fault(self, got, dtype):
        """What is wrong with `got`, or None. A norm alone would overlook a few bad elements in a large result."""
        if (got.shape, got.dtype) != (self.value.shape, dtype) or not got.is_contiguous():
            return f"got {got.dtype} with shape {tuple(got.shape)} and strides {got.stride()}"
        error = (got.double() - self.value).abs()
        info = torch.finfo(dtype)
        bad = ~(error <= self.slack + (self.value.abs() + info.tiny) * (info.eps / 2))
        count, l2 = torch.stack([bad.sum().double(), error.norm() / self.value.norm()]).tolist()
        if count:
            first, last = (tuple(index) for index in bad.nonzero()[[0, -1]].tolist())
            return (
                f"{count:.0f} of {tuple(got.shape)} {dtype} are off, from {first} to {last}; "
                f"the first is {got[first].item()}, not {self.value[first].item()}"
            )
        if got.numel() >= _MIN_ELEMENTS_FOR_L2 and l2 > self.l2_limits[dtype]:
            return f"relative L2 error {l2:.2e} in {tuple(got.shape)} {dtype}"
        return None


def expect(a, b, bias, *, fp8, float32_limit=1e-5):
    """a · bᵀ + bias for real values in float64."""
    value, size = a @ b.T, a.abs() @ b.abs().T
    if bias is not None:
        value, size = value + bias.double(), size + bias.double().abs()
    # One float32 rounding for each FP8 product or each group of 32 integers, and a few for the scales and the bias.
    # Hopper's FP8 tensor cores keep fewer bits than that.
    roundings = (b.shape[1] if fp8 else b.shape[1] // 32) + 8
    share = 2**-8 if fp8 and a.is_cuda else roundings * 2**-24
    return Expected(value, size * share, _FP8_LIMITS if fp8 else {**_INTEGER_LIMITS, torch.float32: float32_limit})


def expect_product(x, parts, a, b, bias):
    """For the real values `a` of `x`, and `b` from applied_weight."""
    if not takes_floats(parts):
        return expect(a, b, bias, fp8="fp8" in parts["scheme"])
    value, size = a @ b.T, a.abs() @ b.abs().T
    if bias is not None:
        value, size = value + bias.double(), size + bias.double().abs()
    slack = size * (b.shape[1] + 8) * 2**-23
    if x.is_cuda and x.dtype == torch.float16:  # Weights far below their row's largest scale are subnormal.
        slack += a.abs().sum(-1, keepdim=True) * b.abs().amax(1) * 2**-22
    return Expected(value, slack, {**_INTEGER_LIMITS, torch.float32: 2e-5})


def expect_linear(x, parts, bias=None):
    return expect_product(x, parts, real_activations(x, parts), applied_weight(parts, x), bias)


def expect_scaled_mm(a, b, a_scale, b_scale, bias=None):
    dtype = "int8" if a.dtype == torch.int8 else "fp8"
    a_unit, b_unit = (128, (128, 128)) if a_scale.ndim == 2 else ("row", "row")
    real_a = formats.real_values(a, a_scale, dtype, granularity=a_unit)
    real_b = formats.real_values(b, b_scale, dtype, granularity=b_unit)
    return expect(real_a, real_b, bias, fp8=dtype == "fp8", float32_limit=1e-6)


def random_operands(form, m, n, k, device):
    """The first four arguments of scaled_mm."""
    blocks = -(-k // 128)
    scale_shapes = [(m, blocks), (-(-n // 128), blocks)] if form == "fp8_block" else [(m,), (n,)]
    codes = [random_codes((rows, k), form, device) for rows in (m, n)]
    return *codes, *(random_scales(shape, device) for shape in scale_shapes)


def backends(op, *args, **kwargs):
    """Our own kernels, and cuBLASLt wherever it takes the call."""
    try:
        with narrows.gemm_backend("cublaslt"):
            narrows.which_kernel(op, *args, **kwargs)
    except ValueError as refusal:
        if "cublaslt kernel cannot serve" not in str(refusal):
            raise
        return ["native"]
    return ["native", "cublaslt"]


def results(op, *args, **kwargs):
    """Maps the name of each back end's kernel to its result."""
    found = {}
    for backend in backends(op, *args, **kwargs):
        with narrows.gemm_backend(backend), poisoned_allocations():
            found[narrows.which_kernel(op, *args, **kwargs)] = op(*args, **kwargs)
    return found


def faults(expected, op, *args, **kwargs):
    """One line for each back end whose result is wrong."""
    dtype = kwargs.get("out_dtype") or (torch.bfloat16 if op is narrows.scaled_mm else args[0].dtype)
    found = {kernel: expected.fault(got, dtype) for kernel, got in results(op, *args, **kwargs).items()}
    return [f"{kernel}, K = {args[0].shape[-1]}: {fault}" for kernel, fault in found.items() if fault]


def assert_no_faults(lines):
    assert not lines, "\n".join([f"{len(lines)} wrong results", *lines[:12]])


def check_scaled_mm(*args, **kwargs):
    assert_no_faults(faults(expect_scaled_mm(*args), narrows.scaled_mm, *args, **kwargs))


def check_linear(x, parts, bias=None):
    assert_no_faults(faults(expect_linear(x, parts, bias), narrows.linear, x, narrows.pack_weight(**parts), bias))
