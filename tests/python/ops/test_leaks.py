"""Calls, refused ones included, grow neither host nor device memory. `--calls 10000` makes more of them."""

import ctypes
import gc
import itertools
import sys
import threading

import pytest
import torch
from support.mistakes import make_mistakes
from support.operators import OPERATORS
from support.operators.common import Draw, tensors_in
from support.products import backends, random_operands

import narrows


class HeapCounts(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "rest", "top")
    )


@pytest.fixture(scope="module")
def memory_in_use():
    """Bytes on the C heap, Python's small objects, and bytes on the GPU."""
    heap_counts = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    heap_counts.restype = HeapCounts

    def measure():
        gc.collect()
        heap = heap_counts()
        return heap.uordblks + heap.hblkhd, sys.getallocatedblocks(), torch.cuda.memory_allocated()

    gc.freeze()  # Collections then skip torch's own objects, and are quick.
    yield measure
    gc.unfreeze()


def leaks(call, count, memory_in_use):
    """A leak grows in every period, and a cache only until it is full. The smallest block of the heap has 32 bytes."""
    period, before = count // 4, memory_in_use()
    growths = []
    for _ in range(4):
        for _ in range(period):
            call()
        after = memory_in_use()
        growths.append([new - old for new, old in zip(after, before, strict=True)])
        before = after
    heap, objects, on_device = map(min, zip(*growths, strict=True))
    return heap >= 16 * period or objects >= period // 2 or on_device > 0


def is_refused(operator, arguments):
    try:
        operator.function(**arguments)
    except ValueError:
        return True
    return False


@pytest.mark.parametrize("name", OPERATORS)
def test_calls(device, name, memory_in_use, request):
    operator = OPERATORS[name]
    draws = [operator.complete(operator.draw(seed, device)) for seed in range(6)]
    valid = min(draws, key=lambda arguments: sum(x.numel() for x in tensors_in(list(arguments.values()))))

    def spoiled(seed):
        arguments = operator.private(valid)
        make_mistakes(Draw(seed, device), arguments, draws[0])
        return arguments

    refused = (arguments for arguments in map(spoiled, range(100)) if is_refused(operator, arguments))
    turns = itertools.cycle(list(itertools.islice(refused, 5)))

    def call():
        """With new tensor objects, so that one that is held on to shows."""
        for arguments in (valid, next(turns)):
            is_refused(operator, {key: x.detach() if torch.is_tensor(x) else x for key, x in arguments.items()})

    assert not leaks(call, request.config.getoption("calls"), memory_in_use)


def test_threads_that_end(device, memory_in_use):
    """Each thread remembers its launch plans. Even idle threads move the heap by a kilobyte, so this takes many."""
    operands = random_operands("fp8_block", 64, 128, 256, device)

    def multiply(backend):
        with narrows.gemm_backend(backend):
            narrows.scaled_mm(*operands)

    def in_a_thread(backend):
        thread = threading.Thread(target=multiply, args=[backend])
        thread.start()
        thread.join()

    for backend in backends(narrows.scaled_mm, *operands):
        assert not leaks(lambda backend=backend: in_a_thread(backend), 2000, memory_in_use)


def test_a_leak_would_show(device, memory_in_use):
    x, kept = torch.ones(4, device=device), []
    assert leaks(lambda: kept.append(x.detach()), 400, memory_in_use)
