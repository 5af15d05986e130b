"""Each operator's host time on a GPU, in microseconds a call: in all, and with no allocation and no launch.

    PYTHONPATH=tests/python python benchmarks/host_time.py build/test/benchmarks/tuning/libnarrows_dry.so

The calls are the tests' random ones, made contiguous. The library is a copy of the bindings in which launches and
scratch allocations can be turned off, and results are handed out again from a list, so nothing is subtracted.
"""

import argparse
import contextlib
import ctypes
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch
import tvm_ffi

CALLS = 100
ROUNDS = 7


def microseconds(call: Callable[[], object]) -> float:
    """The best of several rounds, each too short to fill the stream's queue."""
    rounds = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        rounds.append(time.perf_counter() - start)
    return min(rounds) / CALLS * 1e6


@contextlib.contextmanager
def allocating_with(new_empty: Callable[..., torch.Tensor], empty_like: Callable[..., torch.Tensor]) -> Iterator[None]:
    with mock.patch.object(torch.Tensor, "new_empty", new_empty), mock.patch.object(torch, "empty_like", empty_like):
        yield


def dry_microseconds(call: Callable[[], object], library: ctypes.CDLL) -> float:
    results: list[torch.Tensor] = []

    def recording(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def record(*arguments: object, **options: object) -> torch.Tensor:
            results.append(allocate(*arguments, **options))
            return results[-1]

        return record

    with allocating_with(recording(torch.Tensor.new_empty), recording(torch.empty_like)):
        call()
    recorded = itertools.cycle(results)

    def reuse(*_sizes: object, dtype: object = None, memory_format: object = None) -> torch.Tensor:
        return next(recorded)

    library.narrows_set_dry(True)
    with allocating_with(reuse, reuse):
        taken = microseconds(call)
    library.narrows_set_dry(False)
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", help="libnarrows_dry.so")
    parser.add_argument("--draws", type=int, default=9, help="random calls of each operator")
    options = parser.parse_args()
    with mock.patch.object(tvm_ffi, "load_module", return_value=tvm_ffi.load_module(options.library)):
        from support.operators import OPERATORS
    library = ctypes.CDLL(options.library)

    print("| Operator | Whole, median | Host alone, median | Host alone, slowest |\n| --- | --- | --- | --- |")
    for name, operator in OPERATORS.items():
        if operator.loads:
            continue
        whole, dry = [], []
        for seed in range(options.draws):
            drawn = operator.draw(seed, "cuda").items()
            arguments = {key: x.contiguous() if isinstance(x, torch.Tensor) else x for key, x in drawn}
            call = partial(operator.function, **arguments)
            whole.append(microseconds(call))
            dry.append(dry_microseconds(call, library))
        print(f"| `{name}` | {statistics.median(whole):.1f} | {statistics.median(dry):.1f} | {max(dry):.1f} |")


if __name__ == "__main__":
    main()
