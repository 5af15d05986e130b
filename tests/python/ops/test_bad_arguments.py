"""Each bad argument raises ValueError, with a message that names it, what was expected and what came."""

import math
import re

import pytest
import torch
from support.tensors import FP8
from support.weights import random_parts

from narrows import (
    QuantizedWeight,
    WeightBuilder,
    dequantize,
    from_nz,
    linear,
    nn,
    pack_weight,
    quantize,
    quantize_weight,
    scaled_mm,
    to_nz,
    which_kernel,
)


def floats(*shape):
    return torch.ones(shape)


def codes(*shape):
    return torch.ones(shape, dtype=torch.int8)


def freed(tensor):
    """As offloading libraries leave a parameter."""
    tensor.untyped_storage().resize_(0)
    return tensor


def weight(kind="w8a8_dynamic", shape=(4, 64), **changes):
    return pack_weight(**{**random_parts(kind, shape, torch.get_default_device()), **changes})


def product(**changes):
    return scaled_mm(**{"a": codes(2, 8), "b": codes(3, 8), "a_scale": floats(2), "b_scale": floats(3), **changes})


def cat(*parts):
    return QuantizedWeight.cat(parts)


def builder(**changes):
    return WeightBuilder(**{"scheme": "w8a8_dynamic", "splits": [2, 3], "in_features": 64, **changes})


CASES = {
    "dtype must be int8, int4, fp8, hifloat8, mxfp8 or mxfp4, got 'int3'": lambda: quantize(floats(2), "int3"),
    "dtype must be ... got 'torch.int8'": lambda: quantize(floats(2), torch.int8),
    "x must be float32, bfloat16 or float16, got int8": lambda: quantize(codes(2), "int8"),
    "x has the unsupported type float64": lambda: quantize(floats(2).double(), "int8"),
    "x must have at least one axis": lambda: quantize(floats(), "int8"),
    "x may have at most 10 axes": lambda: quantize(floats(*[1] * 11), "int8"),
    "x must be even for int4, got [2, 3]": lambda: quantize(floats(2, 3), "int4"),
    "x must be a multiple of 32 for mxfp8, got [48]": lambda: quantize(floats(48), "mxfp8"),
    "granularity must be ... got 0": lambda: quantize(floats(2), "int8", granularity=0),
    "granularity must be ... got 'column'": lambda: quantize(floats(2), "int8", granularity="column"),
    "granularity must be ... got (2, -1)": lambda: quantize(floats(2, 2), "int8", granularity=(2, -1)),
    "granularity must be ... got True": lambda: quantize(floats(2), "int8", granularity=True),
    "granularity needs two axes in x, got [4]": lambda: quantize(floats(4), "int8", granularity=(2, 2)),
    "granularity must be left unset for mxfp4": lambda: quantize(floats(32), "mxfp4", granularity=32),
    "scale_dtype must be float32 or float16, got bfloat16": lambda: quantize(floats(2), "fp8", scale_dtype="bfloat16"),
    "scale_dtype must be None for mxfp8": lambda: quantize(floats(32), "mxfp8", scale_dtype="float32"),
    "round_scale_up needs float32": lambda: quantize(floats(2), "fp8", scale_dtype="float16", round_scale_up=True),
    "round_scale_up must keep their defaults": lambda: quantize(floats(2), "fp8", floats(), round_scale_up=True),
    "scale cannot be given for mxfp8": lambda: quantize(floats(32), "mxfp8", floats(1)),
    "scale must have shape [2], got [2, 1]": lambda: quantize(floats(2, 4), "int8", floats(2, 1)),
    "scale must be float32, bfloat16 or float16, got int8": lambda: quantize(floats(2, 4), "int8", codes(2)),
    "scale must be a tensor, got float": lambda: quantize(floats(2), "int8", 0.5),
    "zero_point needs a given scale": lambda: quantize(floats(2), "int8", None, codes()),
    "zero_point is for int8 only, got fp8": lambda: quantize(floats(2), "fp8", floats(), codes()),
    "zero_point must have shape [2], got [1]": lambda: quantize(floats(2, 4), "int8", floats(2), codes(1)),
    "values must be float8_e4m3fn, got int8": lambda: dequantize(codes(2, 4), floats(2), "fp8"),
    "scale must have shape [2, 2], got [2]": lambda: dequantize(codes(2, 4), floats(2), "int8", granularity=2),
    "scale must be uint8 or ... got float32": lambda: dequantize(floats(32).to(FP8), floats(1), "mxfp8"),
    "out_dtype must be ... got 'half'": lambda: dequantize(codes(4), floats(), "int8", out_dtype="half"),
    "out_dtype must be ... got int32": lambda: dequantize(codes(4), floats(), "int8", out_dtype=torch.int32),
    "x must have one-byte or two-byte elements, got float32": lambda: to_nz(floats(2, 2)),
    "x must have at least two axes, got [4]": lambda: to_nz(codes(4)),
    "x must be [1, 2, 16, 32] to give the shape [17, 2]": lambda: from_nz(codes(1, 1, 16, 32), shape=(17, 2)),
    "shape must be the (R, C) ... got (2,)": lambda: from_nz(codes(1, 1, 16, 32), shape=(2,)),
    "shape must be the (R, C) ... got (2, -1)": lambda: from_nz(codes(1, 1, 16, 32), shape=(2, -1)),
    "a must be int8 or float8_e4m3fn, got float32": lambda: product(a=floats(2, 8)),
    "b must be int8, got float8_e4m3fn": lambda: product(b=floats(3, 8).to(FP8)),
    "a must be [M, K] ... got [8]": lambda: product(a=codes(8)),
    "a must be [M, K] with K at least 1, got [2, 0]": lambda: product(a=codes(2, 0), b=codes(3, 0)),
    "b must be [N, 8] ... got [8, 3]": lambda: product(b=codes(8, 3)),
    "a_scale must be float32, got float16": lambda: product(a_scale=floats(2).half()),
    "b_scale must have shape [3] or one element, got [2]": lambda: product(b_scale=floats(2)),
    "two axes for FP8 only, got [2, 1] and [3]": lambda: product(a_scale=floats(2, 1)),
    "b_scale must have shape [1, 1], got [3]": lambda: product(
        a=floats(2, 8).to(FP8), b=floats(3, 8).to(FP8), a_scale=floats(2, 1)
    ),
    "a_scale must be a tensor, got float": lambda: product(a_scale=1.0),
    "bias must have shape [3], got [1, 3]": lambda: product(bias=floats(1, 3)),
    "bias must be float32, bfloat16 or float16, got int8": lambda: product(bias=codes(3)),
    "out_dtype must be ... got int8": lambda: product(out_dtype=torch.int8),
    "x must be [..., 64], got [2, 63]": lambda: linear(floats(2, 63), weight()),
    "x must be [..., 64], got []": lambda: linear(floats(), weight()),
    "linear: x must be float32, bfloat16 or float16, got int8": lambda: linear(codes(64), weight()),
    "weight must be a QuantizedWeight, got Tensor": lambda: linear(floats(64), floats(4, 64)),
    "weight must be one matrix [N, K], got [2, 4, 64]": lambda: linear(floats(64), weight(shape=(2, 4, 64))),
    "bias must have shape [4], got [5]": lambda: linear(floats(64), weight(), floats(5)),
    "'w8a8' is ambiguous: choose w8a8_dynamic or w8a8_static": lambda: quantize_weight(floats(2, 2), "w8a8"),
    "scheme must be one of w8a8_dynamic, ... got 'awq'": lambda: quantize_weight(floats(2, 2), "awq"),
    "w8a8_static needs calibration data": lambda: quantize_weight(floats(2, 2), "w8a8_static"),
    "w must be [N, K] or [E, N, K] ... got [4]": lambda: quantize_weight(floats(4), "fp8_block"),
    "no empty axis, got [0, 4]": lambda: quantize_weight(floats(0, 4), "fp8_block"),
    "w must be finite, got a NaN": lambda: quantize_weight(floats(2, 128) * math.nan, "w4a8_dynamic"),
    "w must be finite, ... infinity": lambda: quantize_weight(floats(2, 2) * math.inf, "fp8_per_tensor"),
    "group_size must be 32, 64, 128 or 256, got 16": lambda: builder(scheme="w4a8_dynamic", group_size=16),
    "group_size must divide K = 96, got 128": lambda: quantize_weight(floats(2, 96), "w4a8_dynamic"),
    "pack_weight: values must be float8_e4m3fn, got int8": lambda: weight("fp8_block", values=codes(4, 64)),
    "values must lie in -8 to 7": lambda: weight("w4a8_dynamic", values=codes(4, 64) * 8),
    "values may have at most 131071 columns": lambda: weight(shape=(1, 131_072)),
    "scale must have shape [4], got [4, 1]": lambda: weight(scale=floats(4, 1)),
    "scale must be finite": lambda: weight(scale=floats(4) * math.nan),
    "group_scale is for w4a8_dynamic, w4a16, ... only, got w8a8_dynamic": lambda: weight(group_scale=floats(4, 1)),
    "group_scale must cut K = 64 into ... got shape [4, 4]": lambda: weight("w4a8_dynamic", group_scale=floats(4, 4)),
    "group_scale must be finite": lambda: weight("w4a8_dynamic", group_scale=floats(4, 1) * math.inf),
    "w8a8_static needs an input_scale": lambda: weight("w8a8_static", input_scale=None),
    "input_scale is for w8a8_static only": lambda: weight(input_scale=floats()),
    "input_scale must be finite and positive, got 0": lambda: weight("w8a8_static", input_scale=floats() * 0),
    "input_scale must have one element, got [64]": lambda: weight("w8a8_static", input_scale=floats(64)),
    "input_zero_point must be an integer ... got 0.5": lambda: weight("w8a8_static", input_zero_point=floats() / 2),
    "input_zero_point must be a tensor, got int": lambda: weight("w8a8_static", input_zero_point=3),
    "columns is only for fp8_block": lambda: weight(columns=torch.tensor([0, 8])),
    "columns must be a range within 0 to 64, got 8 to 65": lambda: weight("fp8_block", columns=torch.tensor([8, 65])),
    "parts must be one or more QuantizedWeight": cat,
    "parts must share a scheme, got w8a8_dynamic and fp8_block": lambda: cat(weight(), weight("fp8_block")),
    "parts may differ in N only, got [4, 64] and [4, 32]": lambda: cat(weight(), weight(shape=(4, 32))),
    "share a group size ... got 0 and 32": lambda: cat(weight("w4a8_dynamic"), weight("w4a8_dynamic-int-32")),
    "must have a multiple of 128 rows, got 4": lambda: cat(weight("fp8_block"), weight("fp8_block")),
    "must share their input_scale": lambda: cat(weight("w8a8_static"), weight("w8a8_static", input_scale=floats())),
    "share ... input_zero_point": lambda: cat(weight("w8a8_static"), weight("w8a8_static", input_zero_point=None)),
    "mode must be 'column' or 'row', got 'expert'": lambda: weight().shard("expert", 0, 2),
    "rank must be 0 to 1, got 2": lambda: weight().shard("row", 2, 2),
    "world_size must be at least 1, got 0": lambda: weight().shard("row", 0, 0),
    "world_size must divide the 64 columns, got 3": lambda: weight().shard("row", 0, 3),
    "world_size must divide the 1 rows, got 2": lambda: weight().shard("column", 0, 2, splits=[1, 3]),
    "splits must add up to N = 4, got 2": lambda: weight().shard("column", 0, 2, splits=[2]),
    "splits is for column shards only": lambda: weight().shard("row", 0, 2, splits=[32, 32]),
    "splits must be one or more positive row counts, got [2, 0]": lambda: builder(splits=[2, 0]),
    "num_experts must be positive or None, got 0": lambda: builder(num_experts=0),
    "part must be 0 to 1, got 2": lambda: builder().add(floats(2, 64), 2),
    "expert must be None, got 0": lambda: builder().add(floats(2, 64), expert=0),
    "expert must be 0 to 3, got None": lambda: builder(num_experts=4).add(floats(2, 64)),
    "w for part 1 must be ... (3, 64), got ... (2, 64)": lambda: builder().add(floats(2, 64), 1),
    "missing part 0, part 1": lambda: builder().finish(),
    "x must be a tensor, got list": lambda: linear([1.0], weight()),
    "x must be a tensor, got tuple": lambda: quantize((1.0,), "int8"),
    "x must be a tensor, got NoneType": lambda: to_nz(None),
    "x must be a tensor, got int": lambda: from_nz(1, shape=(1, 1)),
    "x must be a tensor, got float": lambda: which_kernel("linear", 1.0, weight()),
    "a must be a tensor, got list": lambda: product(a=[[1]]),
    "b must be a tensor, got list": lambda: which_kernel("scaled_mm", codes(1, 1), [[1]], floats(), floats()),
    "b_scale must be a tensor, got NoneType": lambda: product(b_scale=None),
    "bias must be a tensor, got float": lambda: linear(floats(64), weight(), 1.0),
    "bias must be a tensor, got list": lambda: nn.Linear(weight(), [1.0] * 4),
    "zero_point must be a tensor, got int": lambda: dequantize(codes(4), floats(), "int8", 3),
    "values must be a tensor, got list": lambda: weight(values=[[1]]),
    "group_scale must be a tensor, got float": lambda: weight("w4a8_dynamic", group_scale=1.0),
    "w must be a tensor, got list": lambda: quantize_weight([[1.0]], "fp8_block"),
    "w must be a tensor, got NoneType": lambda: builder().add(None),
    "x must be on the CPU or on a CUDA device, got meta": lambda: linear(floats(64).to("meta"), weight()),
    "bias must be on the CPU or on a CUDA device, got meta": lambda: product(bias=floats(3).to("meta")),
    "w must be on the CPU ... got meta": lambda: quantize_weight(floats(2, 2).to("meta"), "fp8_block"),
    "x must be a dense tensor, got torch.sparse_coo": lambda: linear(floats(2, 64).to_sparse(), weight()),
    "x must hold data": lambda: linear(freed(floats(2, 64)), weight()),
    "device must be cpu, cuda or cuda:N, got 'meta'": lambda: weight().to("meta"),
    "device must be ... got 'torch.float16'": lambda: weight().to(torch.float16),
    "device must be ... got 'gpu'": lambda: builder(device="gpu"),
    "group_size must be an integer, got '64'": lambda: quantize_weight(floats(2, 64), "w4a8_dynamic", group_size="64"),
    "rank must be an integer, got 0.0": lambda: weight().shard("row", 0.0, 2),
    "world_size must fit in 64 bits": lambda: weight().shard("row", 0, 2**63),
    "splits must be a sequence of integers, got 2": lambda: weight().shard("column", 0, 2, splits=2),
    "each of splits must be an integer, got 2.0": lambda: builder(splits=[2.0, 3]),
    "in_features must be an integer, got 64.0": lambda: builder(in_features=64.0),
    "num_experts must be an integer, got 2.0": lambda: builder(num_experts=2.0),
    "part must be an integer, got 1.0": lambda: builder().add(floats(3, 64), 1.0),
}


@pytest.mark.parametrize("message", CASES, ids=range(len(CASES)))
def test_message(device, message):
    """An ellipsis between spaces stands for any text."""
    with torch.device(device), pytest.raises(ValueError, match=".*".join(map(re.escape, message.split(" ... ")))):
        CASES[message]()
