"""Options and output that several subcommands share."""

import argparse
import errno
import warnings
from collections.abc import Iterable, Sequence

import torch
from rich import box
from rich.console import Console
from rich.table import Table

import narrows
from narrows._devices import resolve_device
from narrows._hf._bytes import parse_bytes
from narrows._ops.schemes import GROUP_SIZES
from narrows.cli._terminal import one_line


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, got {text!r}")
    return int(text)


def _group_size(text: str) -> int | None:
    choices = {**{str(size): size for size in sorted(GROUP_SIZES)}, "none": None}
    if text.lower() not in choices:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(choices)}, got {text!r}")
    return choices[text.lower()]


def _memory(text: str) -> int:
    try:
        return parse_bytes("it", text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a size such as 40GB or 40GiB, got {text!r}") from None


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", help="cpu, cuda or cuda:N (default: cuda if narrows runs on it)")


def add_group_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--group-size",
        type=_group_size,
        default=128,
        metavar="G",
        help="weights that share a scale in w4a8_dynamic, w4a16 and w8a16: 32, 64, 128 (default), 256, or none",
    )


def add_zero_points(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--zero-points", action="store_true", help="give each group of w4a16 and w8a16 a zero point")


def add_quantize_head(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quantize-head",
        action=argparse.BooleanOptionalAction,
        help="also quantize lm_head, in the same scheme (default: float, but int8 for `generate --scheme` on the CPU)",
    )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add_group_size(parser)
    add_zero_points(parser)
    add_quantize_head(parser)
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="type of the activations and float layers (default: float32 on the CPU, the model's own on a GPU)",
    )
    add_device(parser)
    parser.add_argument(
        "--max-gpu-memory",
        type=_memory,
        metavar="SIZE",
        help="for the weights, as in 40GB; the other experts stay in host memory (default: most of what is free)",
    )


def why_unusable(device: torch.device) -> str | None:
    """Why this build's kernels cannot run on a device, or None if they can."""
    try:
        narrows.quantize(torch.ones(1, device=device), "int8")
    except (ValueError, RuntimeError) as error:
        return str(error)
    return None


def choose_device(name: str | None) -> torch.device:
    """The device that was asked for; or by default the GPU, if the kernels run on it."""
    device = resolve_device(name)
    reason = why_unusable(device)
    if reason is None:
        return device
    if name is not None or device.type == "cpu":
        raise ValueError(reason)
    warnings.warn(f"using the CPU: {reason}", stacklevel=1)
    return torch.device("cpu")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError(errno.EPIPE)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, numeric: bool = False) -> None:
    """Prints plain text, each row on one line however narrow the terminal is."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if numeric and index else "left")
    for row in rows:
        table.add_row(*map(one_line, row))
    _Console(markup=False, emoji=False, highlight=False, width=1000).print(table)
