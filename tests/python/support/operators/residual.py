"""The table's entries for Engram and the hyper-connections."""

import torch

import narrows
from support import engram, hyper_connections
from support.operators.common import Operator, named, specified_if
from support.operators.sequences import check_starts
from support.tensors import FLOAT_TYPES


def draw_engram_hash(draw):
    lengths = [draw.pick(0, 1, 5, 20) for _ in range(3)]
    tensors = engram.draw_hash(lengths, "cpu", draw.pick((2, 3, 8), (1, 1, 3)), draw.pick(torch.int32, torch.int64), 2)
    return named(narrows.engram_hash, tensors[: draw.pick(4, 5)]) | {"pad_id": engram.PAD_ID}


def check_engram_hash(arguments):
    ids, starts, multipliers, sizes, history, pad_id = arguments.values()
    check_starts(starts, len(ids))
    largest = max([1, pad_id, *ids.tolist(), *([] if history is None else history.flatten().tolist())])
    specified_if(pad_id >= 0 and all(0 <= factor * largest < 2**63 for factor in multipliers.flatten().tolist()))
    specified_if(sizes.numel() and (sizes > 0).all() and (sizes.sum((1, 2)) < 2**31).all())
    engram.check_hash(ids, starts, multipliers, sizes, history, int(pad_id))


def draw_engram_lookup(draw):
    ids = torch.randint(-2, 33, (draw.tokens(), 3), dtype=draw.pick(torch.int32, torch.int64))
    table = engram.draw_table(30, draw.pick(32, 96, 256), draw.choice(engram.TABLES), "cpu")
    return named(narrows.engram_lookup, [ids, *table])


def draw_shape(draw):
    return (draw.tokens(), draw.pick(1, 3, 4, 4), draw.pick(8, 72, 512)), "cpu", draw.choice(FLOAT_TYPES)


def draw_engram_gate(draw):
    return named(narrows.engram_gate, engram.draw_gate(*draw_shape(draw))[: draw.pick(4, 5)])


def draw_hc_pre(draw):
    tensors = hyper_connections.draw(*draw_shape(draw), shifted=draw.flip())
    return named(narrows.hc_pre, tensors) | draw.some(sinkhorn_iters=3)


def check_hc_pre(arguments):
    tensors = [arguments.pop(name) for name in list(arguments)[:5]]
    hyper_connections.check_pre(*(tensor for tensor in tensors if tensor is not None), **arguments)


def draw_hc_post(draw):
    (tokens, streams, width), _, dtype = draw_shape(draw)
    return {
        "hidden": draw.floats(tokens, width, dtype=dtype),
        "residual": draw.floats(tokens, streams, width, dtype=dtype),
        "post": torch.rand(tokens, streams),
        "comb": torch.rand(tokens, streams, streams),
    }


OPERATORS = [
    Operator(narrows.engram_hash, draw_engram_hash, check_engram_hash),
    Operator(narrows.engram_lookup, draw_engram_lookup, lambda arguments: engram.check_lookup(**arguments)),
    Operator(narrows.engram_gate, draw_engram_gate, lambda arguments: engram.check_gate(*arguments.values())),
    Operator(narrows.hc_pre, draw_hc_pre, check_hc_pre),
    Operator(narrows.hc_post, draw_hc_post, lambda arguments: hyper_connections.check_post(**arguments)),
]
