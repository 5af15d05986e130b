"""Run each operator against its reference kernel, to confirm narrows on this device."""

import argparse
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from tqdm import tqdm

import narrows
from narrows._native import library
from narrows.cli._common import add_device, choose_device, print_table
from narrows.cli._selftest_cases import Case, cases


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    device = choose_device(arguments.device)
    if device.type == "cuda":
        print(f"{device}: {torch.cuda.get_device_name(device)}, kernel family {library.gpu_family(device.index)}")
    else:
        print(f"{device}: instruction set {library.cpu_instruction_set()}")
    torch.manual_seed(0)
    with torch.no_grad():
        progress = tqdm(cases(device), desc="Testing", unit="case", leave=False, disable=None)
        results = [(case.op, case.name, _error(case), case.limit) for case in progress]
    wrong = [(op, name, error, limit) for op, name, error, limit in results if not error <= limit]
    rows = []
    for op, group in itertools.groupby(results, key=lambda result: result[0]):
        errors = torch.tensor([error for _, _, error, _ in group])
        verdict = "WRONG" if any(op == result[0] for result in wrong) else "ok"
        rows.append([op, str(len(errors)), f"{errors.max():.1e}", verdict])
    print_table(["operator", "cases", "largest error", ""], rows, numeric=True)
    for op, name, error, limit in wrong:
        print(f"{op}, {name}: a relative error of {error:.1e}, over the limit of {limit:.1e}")
    if wrong:
        raise RuntimeError(f"selftest: {len(wrong)} of {len(results)} cases are wrong on {device}")
    print(f"All {len(results)} cases agree with the reference.")


def _error(case: Case) -> float:
    """The largest relative error of its results, in the L2 norm. A NaN in any of them gives NaN."""
    got = list(_tensors(case.call()))
    with narrows.force_kernel(case.op, "reference"):
        wanted = list(_tensors((case.reference or case.call)()))
    errors = [(ours - exact).norm() / exact.norm() for ours, exact in zip(got, wanted, strict=True)]
    return float(torch.stack(errors).max())


def _tensors(result: object) -> Iterator[Tensor]:
    if isinstance(result, Tensor):
        yield result.cpu().double()
    elif isinstance(result, tuple):
        for each in result:
            yield from _tensors(each)
