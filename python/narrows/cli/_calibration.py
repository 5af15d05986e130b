"""The calibration options of `quantize`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from narrows.cli._common import positive
from narrows.cli._source import Source

if TYPE_CHECKING:
    from narrows._hf.loading._load_plan import LoadPlan
    from narrows.checkpoint._read import Checkpoint


def add_calibration(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--calibration",
        type=Path,
        metavar="TEXT_FILE",
        help="fit an integer or FP4 scheme's weights to the model's activations on this UTF-8 text, or on a "
        ".jsonl file with text or messages on each line; w8a8_static needs it",
    )
    parser.add_argument(
        "--calibration-tokens",
        type=positive,
        metavar="N",
        help="use at most the first N tokens of it (default: 32 times the model's hidden size)",
    )


class CalibrationText:
    """Checks the options and reads the text, so that a mistake shows before any weight is read."""

    def __init__(self, arguments: argparse.Namespace, checkpoint: Checkpoint, device: torch.device) -> None:
        from narrows._hf.calibration._settings import CALIBRATED_SCHEMES, Settings
        from narrows._hf.calibration._text import calibration_windows
        from narrows._hf.loading._config import read_config

        if arguments.calibration is None:
            raise ValueError("--calibration-tokens needs --calibration")
        if checkpoint.is_quantized:
            raise ValueError(f"{checkpoint.files.name} is already quantized, and --calibration needs the float model")
        if arguments.scheme is None:
            raise ValueError(f"with --calibration, --scheme must be one of {', '.join(CALIBRATED_SCHEMES)}")
        self.settings = Settings(arguments.scheme, arguments.group_size, zero_points=arguments.zero_points)
        self._device = device
        own = {"dtype": None, "device": str(device), "zero_points": False, "max_gpu_memory": None}
        source = Source(argparse.Namespace(**vars(arguments) | own), [])
        config, limit = read_config(checkpoint), arguments.calibration_tokens
        self._windows = calibration_windows(arguments.calibration, source.tokenizer, config, limit)

    def apply(self, floats: LoadPlan, quantized: LoadPlan) -> LoadPlan:
        from narrows._hf.calibration._from_checkpoint import calibrate_lazily

        plan = calibrate_lazily(floats, quantized, self.settings, self._windows, self._device)
        print(f"calibrating on {sum(map(len, self._windows))} tokens, on {self._device}", file=sys.stderr)
        return plan
