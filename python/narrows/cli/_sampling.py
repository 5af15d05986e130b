"""The options by which `generate` chooses each token."""

import argparse
import math
from collections.abc import Callable
from typing import Any

from narrows.cli._common import positive

# Dividing by a lower temperature could overflow the logits, and would pick the likeliest token anyway.
_MIN_TEMPERATURE = 1e-5
# Each option of sampling, and the value at which it changes nothing.
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": None}


def add_sampling(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "sampling",
        "Decoding is greedy unless --sample or one of the next four is given. The model's generation config then gives "
        "those that are left out.",
    )
    from_zero = _number("0 or more", lambda value: value >= 0)
    above_zero = _number("above 0", lambda value: value > 0)
    share = _number("from 0 to 1", lambda value: 0 <= value <= 1)
    group.add_argument("--sample", action="store_true", help="sample as the model's generation config says")
    group.add_argument("--temperature", type=from_zero, metavar="T", help="divides the logits; 0 is greedy")
    group.add_argument("--top-k", type=positive, metavar="K", help="keep the K likeliest tokens")
    group.add_argument("--top-p", type=share, metavar="P", help="keep the likeliest tokens that add up to P")
    group.add_argument("--min-p", type=share, metavar="P", help="keep those at least P times as likely as the best")
    group.add_argument("--repetition-penalty", type=above_zero, metavar="R", help="1 is none (default: the model's)")
    group.add_argument("--seed", type=_seed, metavar="N", help="makes sampling repeat (default: a new one each run)")


def sampling_options(arguments: argparse.Namespace, generation_config: Any) -> dict[str, Any]:
    """Arguments for transformers' `generate`."""
    penalty = {} if arguments.repetition_penalty is None else {"repetition_penalty": arguments.repetition_penalty}
    given = {name: value for name in _NEUTRAL if (value := getattr(arguments, name)) is not None}
    stored = {name: value for name in _NEUTRAL if (value := getattr(generation_config, name, None)) is not None}
    # All four are passed, since transformers would otherwise add a top_k of its own.
    options: dict[str, Any] = _NEUTRAL | stored | given
    if not (given or arguments.sample) or options["temperature"] < _MIN_TEMPERATURE:
        return {"do_sample": False, **penalty}
    return {**options, "do_sample": True, "temperature": float(options["temperature"]), **penalty}


def _number(expected: str, is_valid: Callable[[float], bool]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (math.isfinite(value := float(text)) and is_valid(value)):
            raise argparse.ArgumentTypeError(f"must be {expected}, got {text!r}")
        return value

    return number


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"must be a whole number below 2^64, got {text!r}")
    return int(text)
