"""An entry of the table of operators, and what the entries share."""

import contextlib
import inspect
import random
from collections.abc import Callable
from typing import NamedTuple

import torch

import narrows
from support.tensors import FLOAT_TYPES, activations


class UnspecifiedError(Exception):
    """The values in the call's tensors are such that the operator may return anything."""


def specified_if(condition):
    if not condition:
        raise UnspecifiedError


class Draw(random.Random):
    """The choices that make one call. Tensors are drawn on the CPU, so a seed gives the same call on each device."""

    def __init__(self, seed, device):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.device = device

    def pick(self, *choices):
        return self.choice(choices)

    def flip(self):
        return self.random() < 0.5

    def some(self, **arguments):
        return {name: argument for name, argument in arguments.items() if self.flip()}

    def tokens(self):
        return self.pick(1, 3, 7, 18, 70, 150)

    def floats(self, *shape, dtype=None):
        return activations(shape, "cpu", dtype or self.choice(FLOAT_TYPES))

    def placed(self, arguments):
        return {name: x.to(self.device) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}


class Operator(NamedTuple):
    function: Callable
    # From a Draw to the arguments by name.
    make: Callable
    # Calls the operator with these arguments, all named and in order, and compares it with independent maths.
    compare: Callable
    # The arguments that it changes in place.
    writes: tuple[str, ...] = ()
    # It runs when a model is loaded, and may wait for the device.
    loads: bool = False

    @property
    def name(self):
        return self.function.__name__

    def draw(self, seed, device):
        draw = Draw(seed, device)
        return draw.placed(self.make(draw))

    def complete(self, arguments):
        """With the defaults."""
        bound = inspect.signature(self.function).bind(**arguments)
        bound.apply_defaults()
        return dict(bound.arguments)

    def private(self, arguments):
        """With copies of what the call changes."""
        return arguments | {name: arguments[name].clone() for name in self.writes if arguments.get(name) is not None}

    def run(self, arguments):
        """Every tensor that the call returns or changes."""
        return tensors_in([self.function(**arguments), *map(arguments.get, self.writes)])

    def check(self, arguments):
        """Whether the result is specified. If so, it is right."""
        with contextlib.suppress(UnspecifiedError):
            self.compare(self.private(self.complete(arguments)))
            return True
        return False


def tensors_in(result):
    """Those that hold a result's meaning. Packed MLA weights have padding, and show theirs through mla_preprocess."""
    if isinstance(result, torch.Tensor):
        return [result]
    if isinstance(result, tuple | list):
        return [tensor for part in result for tensor in tensors_in(part)]
    if isinstance(result, narrows.QuantizedWeight):
        return tensors_in([part for _, part in sorted(result.unpack().items())])
    return [result._storage] if isinstance(result, narrows.IndexerPlan | narrows.SparseMlaPlan) else []


def named(function, values):
    """The first arguments of `function`."""
    return dict(zip(inspect.signature(function).parameters, values, strict=False))


def torch_type(dtype):
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def assert_near(got, want, limit):
    """The relative L2 error of each slice along the first axis."""
    assert got.shape == want.shape
    specified_if(want.isfinite().all())
    error, size = (x.unsqueeze(-1).flatten(1).norm(dim=1) for x in (got.double() - want.double(), want.double()))
    assert (error <= limit * size + 1e-6).all(), f"relative errors of up to {(error / size).max():.3g}"
