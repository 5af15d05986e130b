"""The compiled library, and the checks that turn Python arguments into what it takes."""

from collections.abc import Iterable
from importlib import resources
from numbers import Real
from operator import index
from typing import Any

import torch
import tvm_ffi

library: Any = tvm_ffi.load_module(str(resources.files("narrows") / "libnarrows_ffi.so"))


def check_tensors(**arguments: object) -> None:
    """Names an argument that the library cannot view, such as a plain number in place of a scale, or a meta tensor."""
    for name, argument in arguments.items():
        if not isinstance(argument, torch.Tensor):
            raise ValueError(f"{name} must be a tensor, got {type(argument).__name__}") from None
        if argument.device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name} must be on the CPU or on a CUDA device, got {argument.device}") from None
        if argument.layout != torch.strided:
            raise ValueError(f"{name} must be a dense tensor, got {argument.layout}") from None


def check_optional_tensors(**arguments: object) -> None:
    check_tensors(**{name: argument for name, argument in arguments.items() if argument is not None})


def integer(name: str, argument: Any) -> int:
    """A plain int that fits the library's 64 bits, from anything that can be an index, such as a NumPy integer."""
    try:
        value = index(argument)
    except TypeError:
        raise ValueError(f"{name} must be an integer, got {argument!r}") from None
    if value.bit_length() > 63:
        raise ValueError(f"{name} must fit in 64 bits, got {value}")
    return value


def integers(name: str, argument: Any) -> tuple[int, ...]:
    if not isinstance(argument, Iterable) or getattr(argument, "ndim", 1) == 0:
        raise ValueError(f"{name} must be a sequence of integers, got {argument!r}")
    return tuple(integer(f"each of {name}", element) for element in argument)


def real(name: str, argument: Any) -> float:
    """A plain float, from any real number."""
    if type(argument) is float:  # The abstract class is slow to ask.
        return argument
    if not isinstance(argument, Real):
        raise ValueError(f"{name} must be a number, got {argument!r}")
    try:
        return float(argument)
    except OverflowError:
        raise ValueError(f"{name} must fit in a float") from None


def flag(name: str, argument: Any) -> bool:
    """A plain bool, from anything that equals one. A string such as "false" would otherwise count as true."""
    if argument is True or argument is False:
        return argument
    if getattr(argument, "ndim", 0) or argument not in (0, 1):
        raise ValueError(f"{name} must be True or False, got {argument!r}")
    return bool(argument)


def optional_name(name: str, argument: Any) -> str | None:
    if argument is None or isinstance(argument, str):
        return argument
    raise ValueError(f"{name} must be a string or None, got {argument!r}")


_FLOAT_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def float_type(argument: str, dtype: torch.dtype | str) -> torch.dtype:
    """A torch dtype, given as itself or by its name."""
    if isinstance(dtype, torch.dtype):
        return dtype
    if not isinstance(dtype, str) or dtype not in _FLOAT_TYPES:
        raise ValueError(f"{argument} must be float32, bfloat16 or float16, got {dtype!r}")
    return _FLOAT_TYPES[dtype]
