"""Cases of `engram_lookup` on a GPU, from an FP8 table in pinned host memory. The roofline is the host link."""

import contextlib
import mmap
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrows._ops.engram import engram_lookup
from narrows.bench import _baselines, _engram, _shapes, _timer
from narrows.bench._case import Baseline, Outcome, Result

_GATHER = Baseline(
    "gather_and_copy",
    "index_select into pinned buffers on all of torch's threads, and their copy to the GPU, by the wall clock; "
    "neither the ids' way to the host nor decoding",
)
_PIECES = 32


def _cases(device: torch.device) -> dict[str, int]:
    counts = _shapes.MEMORY_BOUND_TOKENS if device.type == "cuda" else ()
    return {f"engram_lookup/pinned_fp8/T{tokens}_R{_shapes.PINNED_ROWS}": tokens for tokens in counts}


def case_ids(device: torch.device) -> list[str]:
    return list(_cases(device))


def measure(wanted: Collection[str], device: torch.device) -> Iterator[Result]:
    cases = {case_id: tokens for case_id, tokens in _cases(device).items() if case_id in wanted}
    if not cases:
        return
    codes, scales = _engram.random_table("fp8", 1, device)
    with _pinned_like(codes) as pinned_codes, _pinned_like(scales) as pinned_scales:
        table = pinned_codes, pinned_scales
        _fill(table, device)
        piece = pinned_codes.chunk(_PIECES)[0]
        bytes_per_us = piece.nbytes / _timer.time_calls([partial(piece.to, device, non_blocking=True)], device)
        for case_id, tokens in cases.items():
            yield _measure(case_id, tokens, table, bytes_per_us, device)


@contextlib.contextmanager
def _pinned_like(row: Tensor) -> Iterator[Tensor]:
    """Pinning huge pages that exist takes a fifth of the time of `pin_memory=True`, and they are given back."""
    memory = mmap.mmap(-1, _shapes.PINNED_ROWS * row.nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    data = torch.frombuffer(memory, dtype=torch.uint8)
    data[:: mmap.PAGESIZE] = 0
    runtime: Any = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(data.data_ptr(), data.nbytes, 0))
    try:
        yield data.view(row.dtype).view(_shapes.PINNED_ROWS, -1)
    finally:
        torch.cuda.synchronize(row.device)
        runtime.cudaHostUnregister(data.data_ptr())


def _fill(table: Sequence[Tensor], device: torch.device) -> None:
    """The GPU draws it piece by piece, which is much quicker than the host."""
    for pieces in zip(*(part.chunk(_PIECES) for part in table), strict=True):
        for piece, values in zip(pieces, _engram.random_table("fp8", len(pieces[0]), device), strict=True):
            piece.copy_(values)


def _gather_and_copy(
    table: Sequence[Tensor], buffers: Sequence[Tensor], device: torch.device, ids: Tensor
) -> list[Tensor]:
    gathered = []
    for part, buffer in zip(table, buffers, strict=True):
        torch.index_select(part.view(torch.int64), 0, ids, out=buffer.view(torch.int64))
        gathered.append(buffer.to(device, non_blocking=True))
    torch.cuda.synchronize(device)
    return gathered


def _measure(case_id: str, tokens: int, table: Sequence[Tensor], bytes_per_us: float, device: torch.device) -> Result:
    count = tokens * _engram.TOKEN_ROWS
    buffers = [torch.empty(count, part.shape[1], dtype=part.dtype, pin_memory=True) for part in table]
    nbytes = sum(buffer.nbytes for buffer in buffers)
    batches = _timer.cold_copies(lambda: torch.randint(len(table[0]), (count,), dtype=torch.int32), nbytes)
    calls = [partial(engram_lookup, ids.to(device), *table) for ids in batches]
    ours = _timer.time_each({"": calls}, device, evict=True)[""]
    gather = partial(_gather_and_copy, table, buffers, device)
    baselines = _baselines.time_beside({}, {_GATHER: [partial(gather, ids) for ids in batches]}, torch.device("cpu"))
    error = float((ours.output != _engram.decode(*gather(batches[-1]))).float().mean())
    return Result(
        case_id,
        Outcome.checked(ours.us, error, 0),
        _baselines.times(baselines),
        nbytes / bytes_per_us,
        fetched_rows=count,
    )
