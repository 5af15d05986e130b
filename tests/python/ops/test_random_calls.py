"""Seeded calls of every operator with random mistakes. Each is refused, or is right, or is unspecified and harmless.

`--seeds 1000:9000` runs other seeds, and `--only-safety` leaves out the comparisons, for runs under a sanitizer.
"""

import collections
import faulthandler
import inspect
import sys

import pytest
import torch
from support.guards import Guards
from support.mistakes import make_mistakes, make_wild
from support.operators import OPERATORS
from support.operators.common import Draw
from support.tensors import FLOAT_TYPES

import narrows

CALLS_A_SEED = 8
HANG_SECONDS = 60
INDEXED = [
    *("moe_route", "fused_moe", "write_cache", "read_cache", "compress_kv", "mla_preprocess", "engram_hash"),
    *("engram_lookup", "indexer_topk", "indexer_plan", "prepare_indices", "sparse_mla", "sparse_mla_plan"),
    "batched_moe",
]


def describe(argument):
    if isinstance(argument, torch.Tensor):
        return f"{argument.dtype} {list(argument.shape)}, strides {argument.stride()}, on {argument.device}"
    return repr(argument)[:80]


def outcome(operator, arguments, compares):
    guards = Guards(arguments)
    try:
        with guards:
            operator.function(**arguments)
    except ValueError:
        guards.check()
        return "refused"
    guards.check(operator.writes)
    arguments = {name: x.detach() if isinstance(x, torch.nn.Parameter) else x for name, x in arguments.items()}
    return "right" if compares and operator.check(arguments) else "unspecified"


def count_nonfinite(arguments):
    floats = [x for x in arguments.values() if isinstance(x, torch.Tensor) and x.dtype in FLOAT_TYPES]
    return sum(int((~x.isfinite()).sum()) for x in floats if not x.is_meta)


@pytest.fixture
def try_calls(device, request):
    """Spoils each seed's call in several ways, and counts the outcomes."""
    compares = not request.config.getoption("only_safety")

    def run(operator, spoil):
        outcomes, faults = collections.Counter(), []
        for seed in request.config.getoption("seeds"):
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
            valid, other = (operator.complete(operator.draw(each, device)) for each in (seed, seed + 1))
            for number in range(CALLS_A_SEED):
                arguments = operator.private(valid)
                notes = spoil(Draw(seed * CALLS_A_SEED + number, device), arguments, other)
                # The operators' own tests say what becomes of NaN and infinity.
                is_tame = count_nonfinite(arguments) <= count_nonfinite(valid)
                try:
                    outcomes[outcome(operator, arguments, compares and is_tame)] += 1
                except Exception as error:
                    given = "".join(f"\n    {name}: {describe(x)}" for name, x in arguments.items() if x is not None)
                    faults.append((f"seed {seed}, {notes}: {error!r:.300}{given}", error))
        print(operator.name, dict(outcomes))
        if faults:
            raise AssertionError("\n".join(text for text, _ in faults[:20])) from faults[0][1]

    yield run
    faulthandler.cancel_dump_traceback_later()


def test_the_table_has_every_operator():
    """Classes are results, or are reached through MlaWeights, build_weight, shard and cat."""
    functions = {name for name in narrows.__all__ if inspect.isfunction(getattr(narrows, name))}
    others = {"load_model", "load_weights", "quantize_model", "gemm_backend"}
    others |= {"which_kernel", "available_kernels", "force_kernel", "indexer_scratch_bytes", "sparse_mla_scratch_bytes"}
    assert functions - set(OPERATORS) == others


@pytest.mark.parametrize("name", OPERATORS)
def test_valid_calls_are_right(device, name, request):
    for seed in request.config.getoption("seeds"):
        assert OPERATORS[name].check(OPERATORS[name].draw(seed, device)), f"seed {seed}"


@pytest.mark.parametrize("name", OPERATORS)
def test_mistakes(try_calls, name):
    try_calls(OPERATORS[name], make_mistakes)


@pytest.mark.parametrize("name", INDEXED)
def test_wild_lengths_pages_and_indices(try_calls, name):
    try_calls(OPERATORS[name], lambda draw, arguments, _: make_wild(draw, arguments))
