"""One rank's share of a stored layer, which may be quantized or float."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from narrows._ops.schemes import SCHEMES
from narrows._ops.weight import QuantizedWeight, join_rows, pack_weight
from narrows.nn._linear import Linear


class Piece(NamedTuple):
    weight: QuantizedWeight | Tensor
    bias: Tensor | None

    def rows(self, first: int, count: int) -> Piece:
        """The layer that gives `count` of this one's outputs."""
        bias = None if self.bias is None else self.bias[first : first + count]
        if isinstance(self.weight, Tensor):
            return Piece(self.weight[first : first + count].clone(), bias)
        if count == (total := self.weight.shape[0]):
            return self
        step = math.gcd(first, count, total)
        steps = range(first // step, (first + count) // step)
        return Piece(functools.reduce(join_rows, (self.weight.shard("column", i, total // step) for i in steps)), bias)

    def columns(self, rank: int, world_size: int) -> Piece:
        """The layer that takes one rank's share of the inputs. The ranks' sum has the bias once."""
        bias = self.bias if rank == 0 else None
        if isinstance(self.weight, Tensor):
            return Piece(self.weight.chunk(world_size, 1)[rank].clone(), bias)
        return self if world_size == 1 else Piece(self.weight.shard("row", rank, world_size), bias)

    def joinable(self) -> Piece:
        """With a per-tensor scale repeated for each row.

        Joining keeps one scale only if the parts happen to have the same, and reloaded weights might not.
        """
        if isinstance(self.weight, Tensor) or not SCHEMES[self.weight.scheme].is_per_tensor:
            return self
        parts = self.weight.unpack()
        scale = parts["scale"].expand(self.weight.shape[0])
        return Piece(pack_weight(parts["values"], scale, "fp8_per_channel"), self.bias)

    def module(self, like: Tensor) -> nn.Module:
        """A float weight takes the type and the device of `like`."""
        if isinstance(self.weight, QuantizedWeight):
            return Linear(self.weight, None if self.bias is None else self.bias.to(torch.float32, copy=True))
        module = nn.Linear(self.weight.shape[1], self.weight.shape[0], bias=False, device="meta")
        module.weight = nn.Parameter(self.weight.to(like), requires_grad=False)
        return module


def fuse(pieces: Sequence[Piece]) -> list[Piece]:
    """Joins neighbours along N wherever that changes no value."""
    if len(pieces) > 1:
        pieces = [piece.joinable() for piece in pieces]
    fused = [pieces[0]]
    for piece in pieces[1:]:
        joined = _joined(fused[-1], piece)
        fused[-1:] = [fused[-1], piece] if joined is None else [joined]
    return fused


def _joined(first: Piece, second: Piece) -> Piece | None:
    if isinstance(first.weight, Tensor) or isinstance(second.weight, Tensor):
        return None
    try:
        weight = join_rows(first.weight, second.weight)
    except ValueError:  # Their schemes, group sizes or static input scales differ.
        return None
    if first.bias is None and second.bias is None:
        return Piece(weight, None)
    biases = [
        torch.zeros(piece.weight.shape[0], device=weight.device) if piece.bias is None else piece.bias
        for piece in (first, second)
    ]
    return Piece(weight, torch.cat([bias.float() for bias in biases]))
