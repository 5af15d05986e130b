"""Runs a function on a side stream and in a CUDA graph."""

import torch

from support.tensors import assert_same, bits

# Clock cycles. Long enough for the host to queue what follows, so that the kernels run with no gap between them.
HOLD = 10_000_000


def check_side_stream_and_graph(function, inputs, new_inputs):
    """Work that strays to another stream reads the old inputs, and a wait for the GPU fails the capture."""
    want_old, want_new = function(*inputs), function(*new_inputs)
    live = [tensor.clone() for tensor in inputs]
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(HOLD // 4)
        load(live, new_inputs)
        assert_all_same(function(*live), want_new)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            captured = function(*live)
        finally:
            graph.capture_end()
        for values, want in [(inputs, want_old), (new_inputs, want_new), (inputs, want_old)]:
            load(live, values)
            graph.replay()
            assert_all_same(captured, want)


def load(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        bits(target).copy_(bits(source))


def assert_all_same(got, want):
    for pair in zip(got, want, strict=True):
        assert_same(*pair)
