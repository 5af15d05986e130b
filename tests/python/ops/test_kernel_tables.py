"""which_kernel, available_kernels and force_kernel, over every operator's kernel table."""

import threading

import pytest
import torch
from support.operators import OPERATORS
from support.operators.common import tensors_in

import narrows

WITH_A_TABLE = [name for name, operator in OPERATORS.items() if not operator.loads]


def snapshot(arguments):
    tensors = [x for x in tensors_in(list(arguments.values())) if x.numel()]
    return [x.contiguous().flatten().view(torch.uint8).clone() for x in tensors]


@pytest.mark.parametrize("name", WITH_A_TABLE)
def test_every_available_kernel_is_right(name, device):
    operator = OPERATORS[name]
    tried = set()
    for seed in range(4):
        arguments = operator.draw(seed, device)
        default = narrows.which_kernel(name, **arguments)
        kernels = narrows.available_kernels(name, **arguments)
        assert (default == "none") == (not kernels)
        labels = []
        for kernel in kernels:
            with narrows.force_kernel(name, kernel):
                labels.append(narrows.which_kernel(name, **arguments))
                operator.check(arguments)
        assert len(set(labels)) == len(labels)
        assert not labels or default in labels
        tried.update(kernels)
    assert tried


@pytest.mark.parametrize("name", WITH_A_TABLE)
def test_a_query_writes_nothing(name, device):
    for seed in range(4):
        arguments = OPERATORS[name].draw(seed, device)
        before = snapshot(arguments)
        narrows.available_kernels(name, **arguments)
        assert all(map(torch.equal, before, snapshot(arguments)))


@pytest.mark.parametrize("name", WITH_A_TABLE)
def test_an_unknown_kernel_is_refused_with_the_choices(name, device):
    calls = (OPERATORS[name].draw(seed, device) for seed in range(8))
    arguments = next(call for call in calls if narrows.which_kernel(name, **call) != "none")
    best = narrows.available_kernels(name, **arguments)[0]
    with narrows.force_kernel(name, "sm75"), pytest.raises(ValueError, match=f"one of .*{best}.*, got 'sm75'"):
        OPERATORS[name].function(**arguments)


def test_a_kernel_of_the_other_device_is_refused(device):
    logits = torch.randn(4, 8, device=device)
    other, reason = ("cpu", "on a GPU") if device == "cuda" else ("cuda", "on the CPU|must be one of")
    with narrows.force_kernel(narrows.moe_route, other), pytest.raises(ValueError, match=reason):
        narrows.moe_route(logits, top_k=2)


def test_forcing_nests_and_keeps_to_one_operator_and_thread():
    x, weight = torch.randn(4, 64), narrows.quantize_weight(torch.randn(8, 64), "w8a8_dynamic")

    def backend():
        return narrows.which_kernel("linear", x, weight).split("/")[0]

    with narrows.gemm_backend("native"), narrows.force_kernel("linear", "reference"):
        assert backend() == "reference"
        assert narrows.which_kernel("quantize", x, "int8").startswith("native/")
        with narrows.force_kernel("linear", "cpu"):
            assert backend() == "native"
        assert backend() == "reference"
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.append(narrows.which_kernel("quantize", x, "int8")))
        with narrows.force_kernel("quantize", "reference"):
            thread.start()
            thread.join()
        assert elsewhere[0].startswith("native/")


def test_a_failed_query_leaves_later_calls_running():
    x, weight = torch.randn(4, 64), narrows.quantize_weight(torch.randn(8, 64), "w8a8_dynamic")
    want = narrows.linear(x, weight)
    with pytest.raises(ValueError, match="x must be"):
        narrows.which_kernel("linear", x[:, 1:], weight)
    assert torch.equal(narrows.linear(-x, weight), -want)
