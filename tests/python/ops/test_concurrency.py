"""Calls from several threads, each with a stream of its own on a GPU, give the bits of calls in turn."""

import contextlib
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support.graphs import HOLD, assert_all_same
from support.operators import OPERATORS
from support.products import backends, random_operands

import narrows

THREADS = 4
AT_RUN_TIME = [name for name, operator in OPERATORS.items() if not operator.loads]


def shared_calls(names, device, seeds=range(3)):
    """They share their inputs, weights and plans, and each has its own copy of a cache that it writes."""

    def call(operator, arguments):
        return operator.run(operator.private(arguments))

    return [partial(call, OPERATORS[name], OPERATORS[name].draw(seed, device)) for name in names for seed in seeds]


@contextlib.contextmanager
def own_stream(device):
    """It starts late, so that the kernels of all threads are queued and then run together."""
    if device == "cpu":
        yield
        return
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(HOLD)
        yield
        torch.cuda.current_stream().synchronize()


def check_at_once(calls, device, rounds):
    """The calls in turn come last, so that they warm nothing up."""
    barrier = threading.Barrier(THREADS)
    if device == "cuda":
        torch.cuda.synchronize()

    def work(thread):
        later = random.Random(thread).choices(calls, k=len(calls) * (rounds - 1))
        with own_stream(device):
            barrier.wait(timeout=60)
            return [(call, call()) for call in calls + later]

    with ThreadPoolExecutor(THREADS) as pool:
        results = [result for own in pool.map(work, range(THREADS)) for result in own]
    want = {call: call() for call in calls}
    for call, got in results:
        assert_all_same(got, want[call])


@pytest.mark.parametrize("name", OPERATORS)
def test_one_operator(device, name):
    check_at_once(shared_calls([name], device), device, rounds=4)


def test_all_operators_together(device):
    check_at_once(shared_calls(OPERATORS, device, [3]), device, rounds=3)


def test_each_thread_has_its_own_back_end(device):
    def product(backend, operands):
        with narrows.gemm_backend(backend):
            assert narrows.which_kernel("scaled_mm", *operands).startswith(backend)
            return [narrows.scaled_mm(*operands)]

    forms = [random_operands(form, 64, 128, 256, device) for form in ("int8", "fp8_block")]
    calls = [partial(product, name, x) for x in forms for name in ["reference", *backends(narrows.scaled_mm, *x)]]
    check_at_once(calls, device, rounds=4)


def test_first_calls_of_a_process(device):
    """Runs this file, where the threads race to set up each operator."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__, device], check=True, timeout=300, env=environment)


def test_capture_beside_eager_calls(gpu):
    calls = shared_calls(AT_RUN_TIME, gpu, range(2))
    want = [call() for call in calls]
    torch.cuda.synchronize()
    started, captured = threading.Event(), threading.Event()

    def call_eagerly():
        started.set()
        with torch.cuda.stream(torch.cuda.Stream()):
            while not captured.is_set():
                for call, tensors in zip(calls, want, strict=True):
                    assert_all_same(call(), tensors)

    graph = torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as pool:
        try:
            # In the default mode, CUDA would refuse the other thread's allocations and waits.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                eager = pool.submit(call_eagerly)
                started.wait()
                got = [call() for call in calls * 4]
            for _ in range(3):
                graph.replay()
        finally:
            captured.set()
        eager.result()
    for pair in zip(got, want * 4, strict=True):
        assert_all_same(*pair)


if __name__ == "__main__":
    for name in OPERATORS:
        check_at_once(shared_calls([name], sys.argv[1], [4]), sys.argv[1], rounds=1)
