"""The choice of who computes a matrix product."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.products import FORMS, expect_product, expect_scaled_mm, random_operands
from support.tensors import activations
from support.weights import MAIN_KINDS, applied_weight, random_parts, real_activations

import narrows


@pytest.fixture(autouse=True)
def _no_inherited_choice(monkeypatch):
    monkeypatch.delenv("NARROWS_GEMM", raising=False)


def backend_in_use(device="cpu"):
    return narrows.which_kernel("scaled_mm", *random_operands("int8", 32, 64, 128, device)).split("/")[0]


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("m", [1, 33, 300])
def test_unforced_and_reference_results(device, backend, m):
    with narrows.gemm_backend(backend):
        for form in FORMS:
            operands = random_operands(form, m, 32, 272, device)
            assert expect_scaled_mm(*operands).fault(narrows.scaled_mm(*operands), torch.bfloat16) is None
        for kind in MAIN_KINDS:
            parts, x = random_parts(kind, (32, 256), device), activations((m, 256), device)
            # The reference kernel multiplies by the CPU's weights on both devices.
            weight = applied_weight(parts, x.cpu() if backend == "reference" else x)
            expected = expect_product(x, parts, real_activations(x, parts), weight, None)
            assert expected.fault(narrows.linear(x, narrows.pack_weight(**parts)), x.dtype) is None


def test_environment_variable(device, monkeypatch):
    for backend in ["reference", "native"]:
        monkeypatch.setenv("NARROWS_GEMM", backend)
        assert backend_in_use(device) == backend
    for unforced in ["auto", ""]:
        monkeypatch.setenv("NARROWS_GEMM", unforced)
        assert backend_in_use(device) == "native"
    monkeypatch.setenv("NARROWS_GEMM", "fast")
    with pytest.raises(ValueError, match="NARROWS_GEMM must be auto, native, cublaslt or reference, got 'fast'"):
        backend_in_use(device)


def test_context_manager_nests_and_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("NARROWS_GEMM", "reference")
    with narrows.gemm_backend("native"):
        assert backend_in_use() == "native"
        with pytest.raises(KeyError), narrows.gemm_backend("reference"):
            raise KeyError(backend_in_use())
        with pytest.raises(ValueError, match="got 'fast'"), narrows.gemm_backend("fast"):
            pass
        assert backend_in_use() == "native"
    assert backend_in_use() == "reference"


def test_choice_belongs_to_its_thread():
    with narrows.gemm_backend("reference"), ThreadPoolExecutor(1) as pool:
        assert (backend_in_use(), pool.submit(backend_in_use).result()) == ("reference", "native")


def test_which_kernel_takes_functions_and_names(device):
    x, weight = torch.ones(3, 64, device=device), narrows.pack_weight(**random_parts("fp8_block", (8, 64), device))
    assert narrows.which_kernel(narrows.linear, x, weight) == narrows.which_kernel("linear", x, weight, bias=None)
    with pytest.raises(ValueError, match=r"x must be \[..., 64\]"):
        narrows.which_kernel("linear", x[:, 1:], weight)
    with pytest.raises(ValueError, match=r"op must be one of .*, got 'load_model'"):
        narrows.which_kernel("load_model", x)


def test_cublaslt_says_why_it_refuses(device):
    weight = narrows.pack_weight(**random_parts("w4a8_dynamic-int-128", (128, 256), device))
    reason = "the tensors are on the CPU" if device == "cpu" else r"\w+"
    with narrows.gemm_backend("cublaslt"), pytest.raises(ValueError, match=f"cannot serve this call: {reason}"):
        narrows.linear(torch.ones(32, 256, device=device), weight)


@pytest.mark.parametrize("scheme", ["w8a8_dynamic", "fp8_per_tensor", "fp8_per_channel"])
@pytest.mark.parametrize("m", [1, 128])
def test_cublaslt_serves_ordinary_layers(gpu, scheme, m):
    weight = narrows.pack_weight(**random_parts(scheme, (1024, 512), gpu))
    with narrows.gemm_backend("cublaslt"):
        kernel = narrows.which_kernel("linear", activations((m, 512), gpu, torch.bfloat16), weight)
    assert kernel.startswith("cublaslt/")


def test_cublaslt_can_start_inside_a_graph_capture(gpu):
    program = """
import torch, narrows
weight = narrows.quantize_weight(torch.randn(4096, 512, device="cuda"), "fp8_block")
x = torch.randn(512, 512, device="cuda", dtype=torch.bfloat16)
graph = torch.cuda.CUDAGraph()
with narrows.gemm_backend("cublaslt"):
    with torch.cuda.graph(graph):
        y = narrows.linear(x, weight)
    graph.replay()
    print(torch.equal(y, narrows.linear(x, weight)))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.stdout.strip() == "True", result.stderr
