"""Modules that hold quantized weights."""

from narrows.nn._experts import Experts
from narrows.nn._linear import Linear

__all__ = ["Experts", "Linear"]
