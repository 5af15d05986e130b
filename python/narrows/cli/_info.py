"""Show the version, the devices, and the kernels in use."""

import argparse
from importlib import metadata

import torch

import narrows
from narrows._native import library
from narrows._ops.schemes import DYNAMIC_SCHEMES
from narrows.cli._common import print_table, why_unusable

_FEATURES = 4096
_TOKEN_COUNTS = (1, 512)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has none."""


def run(arguments: argparse.Namespace) -> None:
    print(f"narrows {narrows.__version__}, built {'with' if library.built_with_cuda() else 'without'} CUDA")
    print(f"torch {torch.__version__}, transformers {metadata.version('transformers')}")
    facts = f"instruction set {library.cpu_instruction_set()}, threads {torch.get_num_threads()}"
    _describe(torch.device("cpu"), facts)
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        facts = f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        _describe(torch.device("cuda", index), facts)


def _describe(device: torch.device, facts: str) -> None:
    print(f"\n{device}: {facts}")
    if reason := why_unusable(device):
        print(f"cannot be used: {reason}")
        return
    if device.type == "cuda":
        print(f"kernel family {library.gpu_family(device.index)}")
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    matrix = torch.zeros(_FEATURES, _FEATURES, dtype=dtype, device=device)
    rows = []
    for scheme in DYNAMIC_SCHEMES:
        weight = narrows.quantize_weight(matrix, scheme)
        rows.append([scheme, *(_kernel(matrix[:count], weight) for count in _TOKEN_COUNTS)])
    print_table([f"linear, N = K = {_FEATURES}", *(f"M = {count}" for count in _TOKEN_COUNTS)], rows)


def _kernel(x: torch.Tensor, weight: narrows.QuantizedWeight) -> str:
    try:
        return narrows.which_kernel("linear", x, weight)
    except ValueError as error:  # NARROWS_GEMM forces a back end that cannot serve this call.
        return f"none: {error}"
