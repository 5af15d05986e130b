"""The table's entries for quantization, NZ tiles and the making of weights."""

import torch

import narrows
from support import formats
from support.operators.common import Operator, specified_if, torch_type
from support.tensors import FLOAT_TYPES, FP8, assert_same, bits
from support.weights import (
    DYNAMIC_SCHEMES,
    KINDS,
    assert_same_parts,
    change_tensors,
    expected_parts,
    random_parts,
    real_weight,
)


def draw_quantize(draw):
    dtype = draw.choice(list(formats.LIMITS))
    x = draw.floats(*draw.pick((), (2,)), draw.tokens(), draw.pick(32, 96, 256, 1056))
    arguments = {"x": x, "dtype": dtype}
    if dtype in formats.MX_TYPES:
        return arguments | draw.some(round_scale_up=True)
    arguments["granularity"] = granularity = draw.pick(None, "row", "tensor", 32, 6, 128, (4, 32), (128, 128))
    given = {"scale": formats.group_amax(x, granularity) / 100}
    if dtype == "int8":
        given |= draw.some(zero_point=torch.randint_like(given["scale"], -9, 9).int())
    return arguments | draw.pick({}, {"scale_dtype": "float16"}, {"round_scale_up": True}, given)


def check_quantize(arguments):
    specified_if(arguments["scale"] is None or (arguments["scale"] > 0).all())
    result = narrows.quantize(**arguments)
    if not arguments["x"].numel():
        assert not result.values.numel()
        return
    for got, want in zip(result, formats.quantize(**arguments), strict=True):
        assert_same(got, want)


def draw_dequantize(draw):
    arguments = draw_quantize(draw)
    values, scale = formats.quantize(**arguments)
    shared = {name: arguments[name] for name in ("dtype", "zero_point", "granularity") if name in arguments}
    return {"values": values, "scale": scale, **shared, "out_dtype": draw.choice(FLOAT_TYPES)}


def check_dequantize(arguments):
    got = narrows.dequantize(**arguments)
    dtype = torch_type(arguments.pop("out_dtype"))
    assert_same(got, formats.real_values(**arguments).float().to(dtype))


def draw_to_nz(draw):
    x = draw.floats(*draw.pick((), (2,)), draw.tokens(), draw.pick(5, 32, 100))
    return {"x": x.to(draw.pick(torch.int8, FP8, torch.bfloat16))}


def check_to_nz(arguments):
    assert_same(bits(narrows.to_nz(**arguments)), formats.nz_tiles(arguments["x"]))


def draw_from_nz(draw):
    x = draw_to_nz(draw)["x"]
    return {"x": formats.nz_tiles(x).contiguous().view(x.dtype), "shape": tuple(x.shape[-2:])}


def check_from_nz(arguments):
    rows, columns = arguments["shape"]
    want = bits(arguments["x"]).movedim(-4, -2).flatten(-2).flatten(-3, -2)[..., :rows, :columns]
    assert_same(bits(narrows.from_nz(**arguments)), want)


def draw_quantize_weight(draw):
    w = draw.floats(*draw.pick((), (2,)), draw.pick(3, 40, 130), 256)
    return {"w": w, "scheme": draw.choice(DYNAMIC_SCHEMES), "group_size": draw.pick(None, 32, 128)}


def check_weight(weight, w, group_size):
    parts = weight.unpack() if w.ndim == 3 else change_tensors(weight.unpack(), lambda part: part[None])
    for expert, matrix in enumerate(w if w.ndim == 3 else w[None]):
        got = change_tensors(parts, lambda part, expert=expert: part[expert])
        assert_same_parts(got, expected_parts(matrix, weight.scheme, group_size))


def check_quantize_weight(arguments):
    check_weight(narrows.quantize_weight(**arguments), arguments["w"], arguments["group_size"])


def build_weight(scheme, splits, in_features, first, second, group_size=128, device=None):
    """WeightBuilder as one call."""
    builder = narrows.WeightBuilder(scheme, splits, in_features, group_size=group_size, device=device)
    builder.add(second, 1)
    builder.add(first, 0)
    return builder.finish()


def draw_build_weight(draw):
    pieces = {"first": draw.floats(5, 256), "second": draw.floats(130, 256)}
    sizes = {"splits": [5, 130], "in_features": 256}
    return {"scheme": draw.choice(DYNAMIC_SCHEMES), "device": draw.device} | sizes | pieces


def check_build_weight(arguments):
    weight = build_weight(**arguments)
    w = torch.cat([arguments[name].to(weight.device, torch.float32) for name in ("first", "second")])
    check_weight(weight, w, arguments["group_size"])


def draw_pack_weight(draw):
    return random_parts(draw.choice(KINDS), (*draw.pick((), (2,)), draw.pick(4, 40, 130), draw.pick(72, 256)), "cpu")


def check_pack_weight(arguments):
    weight = narrows.pack_weight(**arguments)
    parts = {name: part for name, part in arguments.items() if part is not None} | {"scheme": weight.scheme}
    if parts["values"].dtype == torch.uint8:
        parts["values"] = formats.decode(parts["values"], "int4").to(torch.int8)
    if weight.scheme == "fp8_per_tensor":
        parts["scale"] = parts["scale"].squeeze()
    assert_same(weight.dequantize(), real_weight(parts, torch.float32))


def draw_weight(draw):
    return narrows.pack_weight(**draw.placed(draw_pack_weight(draw)))


def shard(weight, mode, rank, world_size, splits=None):
    if not isinstance(weight, narrows.QuantizedWeight):
        raise ValueError("only a weight has this method")
    return weight.shard(mode, rank, world_size, splits=splits)


def draw_shard(draw):
    weight = draw_weight(draw)
    halves = {"mode": "column", "splits": [2, weight.shape[-2] - 2]}
    return {"weight": weight, "rank": draw.pick(0, 1), "world_size": 2} | draw.pick({"mode": "row"}, halves)


def check_shard(arguments):
    weight, mode, rank, world_size, splits = arguments.values()
    axis = -1 if mode == "row" else -2
    parts = weight.dequantize().split(list(splits or [weight.shape[axis]]), axis)
    want = torch.cat([part.tensor_split(world_size, axis)[rank] for part in parts], axis)
    assert_same(shard(**arguments).dequantize(), want)


def draw_cat(draw):
    kind = draw.choice(KINDS)
    return {"parts": [narrows.pack_weight(**draw.placed(random_parts(kind, (n, 256), "cpu"))) for n in (128, 9)]}


def check_cat(arguments):
    want = torch.cat([part.dequantize() for part in arguments["parts"]], -2)
    assert_same(narrows.QuantizedWeight.cat(**arguments).dequantize(), want)


OPERATORS = [
    Operator(narrows.quantize, draw_quantize, check_quantize),
    Operator(narrows.dequantize, draw_dequantize, check_dequantize),
    Operator(narrows.to_nz, draw_to_nz, check_to_nz),
    Operator(narrows.from_nz, draw_from_nz, check_from_nz),
    Operator(narrows.quantize_weight, draw_quantize_weight, check_quantize_weight, loads=True),
    Operator(narrows.pack_weight, draw_pack_weight, check_pack_weight, loads=True),
    Operator(build_weight, draw_build_weight, check_build_weight, loads=True),
    Operator(shard, draw_shard, check_shard, loads=True),
    Operator(narrows.QuantizedWeight.cat, draw_cat, check_cat, loads=True),
]
