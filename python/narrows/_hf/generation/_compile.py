"""torch.compile for the parts of a step."""

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` takes its module as an argument, so that modules of one kind share their code."""
    return torch.compile(function, fullgraph=True, dynamic=False)
