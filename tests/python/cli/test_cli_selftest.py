"""narrows selftest."""

import re

import pytest
import torch

import narrows
from narrows._ops.kernels import _OPERATORS
from narrows.cli import _selftest
from narrows.cli._selftest_cases import Case


def test_it_passes_with_every_operator(run, device):
    status, out, _ = run("selftest", "--device", device)
    assert status == 0, out
    tested = re.findall(r"^(\w+) +\d+ +\S+ +ok *$", out, re.MULTILINE)
    # The plans are tested through the calls that make their own.
    assert sorted(tested) == sorted(name for name in _OPERATORS if not name.endswith("_plan"))


@pytest.mark.parametrize("factor", [1.02, float("nan")])
def test_a_wrong_kernel_fails_it_by_name(run, monkeypatch, factor):
    x, weight = torch.randn(3, 64), narrows.quantize_weight(torch.randn(8, 64), "w8a8_dynamic")

    def spoiled():
        is_reference = narrows.which_kernel("linear", x, weight).startswith("reference")
        return x, narrows.linear(x, weight) * (1 if is_reference else factor)

    both = [Case("linear", "sound", lambda: narrows.linear(x, weight), 1e-2), Case("linear", "spoiled", spoiled, 1e-2)]
    monkeypatch.setattr(_selftest, "cases", lambda _device: both)
    status, out, errors = run("selftest", "--device", "cpu")
    assert status == 1
    assert "WRONG" in out
    assert "linear, spoiled: a relative error of" in out
    assert "sound" not in out
    assert "1 of 2 cases are wrong" in errors
