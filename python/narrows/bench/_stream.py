"""Rows of operators that are bound by memory, whose peer is their own formula in torch."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows.bench import _peers, _shapes, _timer
from narrows.bench._machine import floor_us
from narrows.bench._row import Outcome, Peer, Row

_Outputs = Tensor | tuple[Tensor, ...]

_EAGER = Peer("torch", "the same formula in eager torch")


class Work(NamedTuple):
    """Two functions of `inputs` that must give the same bytes, but for a share of `limit`.

    The floor is to write those bytes and to read `bytes_read`.
    """

    ours: Callable[..., _Outputs]
    formula: Callable[..., _Outputs]
    inputs: Sequence[Tensor]
    bytes_read: int
    limit: float = 0
    # In place of the share of bytes that differ.
    error: Callable[[Any, Any], float] | None = None


class Streams:
    """The rows of some cases, each of which makes its work from random bfloat16 `[tokens, channels]`."""

    def __init__(self, cases: Mapping[str, Callable[[Tensor], Work]], widths: Mapping[str, int] | None = None) -> None:
        """`widths` names the cases whose channels are fixed. Narrow ones also get more tokens, to fill a GPU."""
        self._cases = cases
        self._widths = widths or {}

    def row_ids(self, device: torch.device) -> list[str]:
        return [row_id for row_id, _, _ in self._rows(device)]

    def measure(self, wanted: Collection[str], device: torch.device) -> Iterator[Row]:
        for row_id, make_work, shape in self._rows(device):
            if row_id in wanted:
                yield _measure(row_id, make_work(torch.randn(shape, dtype=torch.bfloat16, device=device)), device)

    def _rows(self, device: torch.device) -> Iterator[tuple[str, Callable[[Tensor], Work], tuple[int, int]]]:
        for name, make_work in self._cases.items():
            channels = self._widths.get(name, _shapes.CHANNELS)
            more = (_shapes.NARROW_STREAM_TOKENS,) if channels < _shapes.CHANNELS and device.type == "cuda" else ()
            for tokens in (*_shapes.STREAM_TOKENS, *more):
                yield f"{name}/T{tokens}_K{channels}", make_work, (tokens, channels)


def _measure(row_id: str, work: Work, device: torch.device) -> Row:
    nbytes = sum(tensor.nbytes for tensor in work.inputs)
    formulas: dict[Peer, Callable[..., _Outputs]] = {}
    if device.type == "cpu":
        formulas[_EAGER] = work.formula
    elif compiled := _peers.attempt(_peers.COMPILED, lambda: _compile(work)):
        formulas[_peers.COMPILED] = compiled
    # Each has its own copies, since a function may write into them.
    ours = _cold_calls(work.ours, work.inputs, nbytes)
    peers: _peers.PeerCalls = {peer: _cold_calls(formula, work.inputs, nbytes) for peer, formula in formulas.items()}
    timings = _peers.time_beside({None: ours}, peers, device, evict=len(ours) == _timer.MAX_COPIES)

    expected = work.formula(*work.inputs)
    error = (work.error or _share_of_other_bytes)(timings[None].output, expected)
    return Row(
        row_id,
        Outcome.checked(timings[None].us, error, work.limit),
        _peers.times(timings),
        floor_us(device, work.bytes_read + _bytes(expected).numel()),
    )


def _cold_calls(function: Callable[..., _Outputs], inputs: Sequence[Tensor], nbytes: int) -> list[_timer.Call]:
    return _timer.cold_copies(lambda: functools.partial(function, *(tensor.clone() for tensor in inputs)), nbytes)


def _compile(work: Work) -> Callable[..., _Outputs]:
    compiled = _peers.compiled(work.formula)
    compiled(*work.inputs)
    return compiled


def _share_of_other_bytes(got: _Outputs, expected: _Outputs) -> float:
    differs = _bytes(got) != _bytes(expected)
    return int(differs.count_nonzero()) / differs.numel()


def _bytes(outputs: _Outputs) -> Tensor:
    tensors = outputs if isinstance(outputs, tuple) else (outputs,)
    return torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])
