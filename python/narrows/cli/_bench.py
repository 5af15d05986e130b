"""Time the operators, or a whole model, beside their baselines."""

import argparse
from pathlib import Path

from narrows.cli._common import add_device, choose_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", nargs="?", metavar="OP", help="which benchmark to run (default: all)")
    results = parser.add_mutually_exclusive_group()
    results.add_argument("--json", type=Path, metavar="FILE", help="add the results to FILE, keeping its other cases")
    results.add_argument("--show", type=Path, metavar="FILE", help="time nothing, and print FILE as Markdown tables")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="with --show, also draw the results in SVG")
    parser.add_argument(
        "--no-baselines", "--no-peers", action="store_true", help="time only narrows, which is much quicker"
    )
    parser.add_argument(
        "--model",
        metavar="MODEL",
        help="for the cases of `model`: a float model, or random weights in the shape qwen3-14b (the default on a "
        "GPU), llama-3-8b, llama-3.2-1b, smollm2-135m (the default on the CPU), deepseek-v4-flash or "
        "deepseek-v41-flash-cut",
    )
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    import narrows.bench

    if arguments.show is not None:
        narrows.bench.show(arguments.show, arguments.op, arguments.chart)
        return
    if arguments.chart is not None:
        raise ValueError("bench: --chart draws recorded results, so it needs --show FILE")
    with narrows.bench.with_baselines(not arguments.no_baselines):
        narrows.bench.run(arguments.op, arguments.json, choose_device(arguments.device), arguments.model)
