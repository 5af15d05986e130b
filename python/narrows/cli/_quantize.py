"""Write a quantized checkpoint of a float model, or convert a quantized one to another format."""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from narrows._ops.quant_config import QuantConfig
from narrows._ops.schemes import DYNAMIC_SCHEMES, SCHEMES, canonical_scheme
from narrows.cli._calibration import CalibrationText, add_calibration
from narrows.cli._common import add_device, add_group_size, add_quantize_head, choose_device, format_bytes
from narrows.cli._companions import companion_files
from narrows.cli._consumers import consumer_problems
from narrows.cli._source import add_model, open_checkpoint
from narrows.cli._terminal import one_line, report

if TYPE_CHECKING:
    from narrows._hf.loading._load_plan import LoadPlan
    from narrows.checkpoint._read import Checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder to write, which must not exist")
    parser.add_argument("--scheme", metavar="S", help=f"{', '.join(SCHEMES)}; needed for a float model")
    parser.add_argument(
        "--format",
        choices=("compressed-tensors", "msmodelslim"),
        default="compressed-tensors",
        help="(default: compressed-tensors)",
    )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave float the layers that match, by the names that inspect prints, as in '*.down_proj'; may repeat",
    )
    add_calibration(parser)
    add_group_size(parser)
    add_quantize_head(parser)
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    from narrows.checkpoint._write import SHARD_BYTES, find_writer, new_folder, refuse_existing, write_checkpoint

    out, writer = arguments.out.expanduser(), find_writer(arguments.format)
    refuse_existing(out)
    if arguments.scheme is not None:
        writer.check_scheme(canonical_scheme(arguments.scheme))
    device = choose_device(arguments.device)
    checkpoint = open_checkpoint(arguments)
    calibrates = arguments.calibration is not None or arguments.calibration_tokens is not None
    plan = _plan(checkpoint, arguments, CalibrationText(arguments, checkpoint, device) if calibrates else None)
    for problem in consumer_problems(plan, writer.name, None if checkpoint.is_quantized else arguments.group_size):
        report("warning", problem)
    with new_folder(out) as folder:
        checkpoint.files.copy(companion_files(checkpoint.files), folder)
        size = write_checkpoint(folder, plan.draft(checkpoint.config), writer, device, SHARD_BYTES)
    print(f"wrote {one_line(out)}: {format_bytes(size)} of weights in the {writer.name} format")


def _plan(checkpoint: Checkpoint, arguments: argparse.Namespace, text: CalibrationText | None) -> LoadPlan:
    from narrows._hf.loading._load_plan import plan_load
    from narrows._hf.loading._quantize_on_load import quantize_lazily
    from narrows.checkpoint._entries import schemes_of
    from narrows.checkpoint._read import raise_first

    name = checkpoint.files.name
    if not checkpoint.is_quantized and arguments.scheme is None:
        raise ValueError(f"{name} is a float model, so --scheme must be one of {', '.join(DYNAMIC_SCHEMES)}")
    if checkpoint.is_quantized and (arguments.skip or arguments.quantize_head):
        option = "--skip" if arguments.skip else "--quantize-head"
        raise ValueError(f"{name} is already quantized, and converting it changes no code; leave {option} out")
    scheme = arguments.scheme if text is None else text.settings.dynamic.scheme
    config = None if checkpoint.is_quantized else QuantConfig(scheme, arguments.group_size)
    contents = checkpoint.contents()
    plan = plan_load(checkpoint, contents)
    # Layers that the model leaves out are copied too, so they must be sound as well.
    raise_first([*contents.faults.values(), *plan.problems])
    if config is not None:
        # A misspelled pattern would write a checkpoint in which the layer that it meant is quantized.
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "the skip pattern")
            try:
                quantized = quantize_lazily(plan, config, arguments.skip, quantize_head=bool(arguments.quantize_head))
            except UserWarning as error:
                raise ValueError(f"{error}; `narrows inspect` lists their names") from None
        return quantized if text is None else text.apply(plan, quantized)
    schemes = schemes_of(contents.entries)
    if arguments.scheme is not None and schemes != [canonical_scheme(arguments.scheme)]:
        raise ValueError(
            f"{name} is already quantized, in {' and '.join(schemes)}, and converting it changes no code; "
            "leave --scheme out"
        )
    return plan
