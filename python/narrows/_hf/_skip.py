"""Matches the patterns of `skip` with the names of layers."""

import fnmatch
import itertools
import re
import warnings
from collections.abc import Iterable, Mapping

# Numbers as `narrows inspect` abbreviates them, such as {0-2,5}, after `fnmatch.translate` has escaped them.
_NUMBERS = re.compile(r"\\\{(\d{1,4}(?:(?:\\-|,)\d{1,4})*)\\\}")


def parse_skip(skip: str | Iterable[str]) -> tuple[str, ...]:
    patterns = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError(f"skip must be a string or several strings, got {skip!r}")
    return patterns


def skipped_layers(patterns: Iterable[str], names: Mapping[str, Iterable[str]], *, warns: bool = True) -> set[str]:
    """The layers that have a name which a pattern matches, or that lie in a module which it matches.

    Args:
        patterns: Glob patterns. One that matches no name from its start, such as "down_proj", matches after a dot.
        names: Each layer's names, in the model and in checkpoints.
        warns: Of a pattern that matches nothing.
    """
    layers_under: dict[str, list[str]] = {}
    for layer, aliases in names.items():
        for name in aliases:
            while name:
                layers_under.setdefault(name, []).append(layer)
                name = name.rpartition(".")[0]
    skipped: set[str] = set()
    for pattern in patterns:
        glob = pattern.removesuffix(".weight")
        found = _matching(glob, layers_under) or _matching(f"*.{glob}", layers_under)
        if warns and not found:
            warnings.warn(f"the skip pattern {pattern!r} matches no layer", stacklevel=4)
        skipped.update(layer for name in found for layer in layers_under[name])
    return skipped


def abbreviate_numbers(numbers: Iterable[int]) -> str:
    """Rising numbers as a pattern, such as "{0-2,5}"."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return "{" + ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs) + "}"


def _matching(glob: str, names: Iterable[str]) -> list[str]:
    return list(filter(re.compile(_NUMBERS.sub(_any_number, fnmatch.translate(glob))).match, names))


def _any_number(match: re.Match[str]) -> str:
    runs = [[int(end) for end in run.split(r"\-")] for run in match[1].split(",")]
    return "(?:" + "|".join(str(number) for run in runs for number in range(run[0], run[-1] + 1)) + ")"
