"""Write a quantized checkpoint of a float model, or convert a quantized one to another scheme or format."""

from __future__ import annotations

import argparse
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from narrows._hf._bytes import format_bytes
from narrows._hf.models import own_loader
from narrows._ops.quant_config import QuantConfig
from narrows._ops.schemes import DYNAMIC_SCHEMES, SCHEMES, canonical_scheme
from narrows.checkpoint._companions import companion_files
from narrows.checkpoint._entries import LazyWeight, schemes_of
from narrows.cli._calibration import CalibrationText, add_calibration
from narrows.cli._common import (
    add_device,
    add_group_size,
    add_quantize_head,
    add_zero_points,
    choose_device,
)
from narrows.cli._source import add_model, open_checkpoint
from narrows.cli._terminal import one_line, report

if TYPE_CHECKING:
    from narrows._hf.loading._load_plan import LoadPlan
    from narrows.checkpoint._read import Checkpoint

_NOT_GIVEN = object()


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
        help="leave out the layers that match, by the names that inspect prints, as in '*.down_proj'; may repeat",
    )
    add_calibration(parser)
    add_group_size(parser)
    add_zero_points(parser)
    add_quantize_head(parser)
    add_device(parser)
    # A quantized model keeps its groups where it can, unless the command line gives their size.
    parser.set_defaults(default_group_size=parser.get_default("group_size"), group_size=_NOT_GIVEN)


def run(arguments: argparse.Namespace) -> None:
    from narrows._hf.loading._config import read_config
    from narrows._hf.loading._tokenizer import correct_tokenizer_class
    from narrows.checkpoint._write import SHARD_BYTES, find_writer, new_folder, refuse_existing, write_checkpoint
    from narrows.cli._consumers import consumer_problems

    out, writer = arguments.out.expanduser(), find_writer(arguments.format)
    refuse_existing(out)
    arguments.has_group_size = arguments.group_size is not _NOT_GIVEN
    if not arguments.has_group_size:
        arguments.group_size = arguments.default_group_size
    if arguments.scheme is not None:
        writer.check_scheme(canonical_scheme(arguments.scheme))
    device = choose_device(arguments.device)
    checkpoint = open_checkpoint(arguments)
    if own_loader(checkpoint):
        raise ValueError(f"narrows runs {checkpoint.files.name} only as it is published, and cannot convert it")
    calibrates = arguments.calibration is not None or arguments.calibration_tokens is not None
    plan = _plan(checkpoint, arguments, CalibrationText(arguments, checkpoint, device) if calibrates else None)
    for problem in consumer_problems(plan, writer.name):
        report("warning", problem)
    draft = replace(plan.draft(checkpoint.config), may_round=True)
    with new_folder(out) as folder:
        checkpoint.files.copy(companion_files(checkpoint.files), folder)
        correct_tokenizer_class(checkpoint.files, read_config(checkpoint), folder)
        size = write_checkpoint(folder, draft, writer, device, SHARD_BYTES)
    print(f"wrote {one_line(out)}: {format_bytes(size)} of weights in the {writer.name} format")


def _plan(checkpoint: Checkpoint, arguments: argparse.Namespace, text: CalibrationText | None) -> LoadPlan:
    from narrows._hf._select import find_head
    from narrows._hf.loading._load_plan import plan_load
    from narrows._hf.loading._quantize_on_load import convert_other_layers, quantize_lazily
    from narrows.checkpoint._read import raise_first

    config = _quant_config(checkpoint, arguments) if text is None else text.settings.dynamic
    contents = checkpoint.contents()
    plan = plan_load(checkpoint, contents)
    # Layers that the model leaves out are copied too, so they must be sound as well.
    raise_first([*contents.faults.values(), *plan.problems])
    if config is None:
        if arguments.scheme is not None and schemes_of(contents.entries) != [canonical_scheme(arguments.scheme)]:
            name = checkpoint.files.name
            raise ValueError(
                f"{name} is already quantized, and {arguments.scheme} needs --calibration of a float model"
            )
        return convert_other_layers(plan)

    def must_change(entry: LazyWeight) -> bool:
        """No format that narrows writes holds an activation order."""
        columns, chooses_groups = entry.shape[1], SCHEMES[config.scheme].has_optional_groups
        has_other_groups = (
            chooses_groups and arguments.has_group_size and entry.group_size != config.group_size_for(columns)
        )
        return entry.has_group_index or has_other_groups or config.has_zero_points(columns) > entry.has_zero_points

    stored_head = plan.placed.get(f"{find_head(plan.meta.model)}.weight")
    head = bool(arguments.quantize_head) or (isinstance(stored_head, LazyWeight) and stored_head.has_group_index)
    # A misspelled pattern would write a checkpoint in which the layer that it meant is quantized.
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the skip pattern")
        try:
            quantized = quantize_lazily(plan, config, arguments.skip, quantize_head=head, must_change=must_change)
        except UserWarning as error:
            raise ValueError(f"{error}; `narrows inspect` lists their names") from None
    if checkpoint.is_quantized:
        return convert_other_layers(quantized, config, arguments.skip, must_change=must_change)
    return quantized if text is None else text.apply(plan, quantized)


def _quant_config(checkpoint: Checkpoint, arguments: argparse.Namespace) -> QuantConfig | None:
    """None if only the format changes. A static scheme cannot be made here, but a checkpoint may already have it."""
    name, scheme = checkpoint.files.name, arguments.scheme
    if not checkpoint.is_quantized and scheme is None:
        raise ValueError(f"{name} is a float model, so --scheme must be one of {', '.join(DYNAMIC_SCHEMES)}")
    if scheme is not None and not (checkpoint.is_quantized and SCHEMES[canonical_scheme(scheme)].is_static):
        return QuantConfig(scheme, arguments.group_size, zero_points=arguments.zero_points)
    given = {
        "--skip": arguments.skip,
        "--group-size": arguments.has_group_size,
        "--quantize-head": arguments.quantize_head,
        "--zero-points": arguments.zero_points,
    }
    for option in filter(given.get, given):
        raise ValueError(
            f"{name} is already quantized, and converting it changes no code; give a --scheme, or leave {option} out"
        )
    return None
