"""Cases of `indexer_topk`: decode over paged keys, and prefill over packed ones."""

from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._ops.indexer import indexer_topk
from narrows._ops.quantize import dequantize, quantize
from narrows.bench import _baselines, _indexer_baselines, _shapes, _timer
from narrows.bench._case import Baseline, Outcome, Result
from narrows.bench._machine import roofline_us

_HEAD_SIZE = 128
_PAGE = 64
_CANDIDATE_SIZE = 8
_CHECKED_ROWS = 4
# Of the largest score. Keys that are closer than this to the last kept one may fall on either side.
_ERROR_LIMIT = 1e-5
_FP8_TENSOR_CORE_LIMIT = 2**-10
# Scores that defeat a histogram or a running threshold, as functions of position / length.
_HARD_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "equal": torch.ones_like,
    "narrow": lambda places: 1 + torch.rand_like(places) / 1024,
    "rising": lambda places: places,
    "nan": lambda places: places * torch.nan,
}
# In an unequal batch, the first sequence is this many times as long as the others.
_INEQUALITY = 64
# Copies of a cache may hold this many times what the calls read of them.
_MAX_UNREAD = 32


class _Work(NamedTuple):
    dtype: str
    heads: int
    topk: int
    sequences: int
    queries: int
    keys: int
    # "consumer", "unequal" or one of _HARD_SCORES
    variant: str = ""

    @property
    def consumer(self) -> bool:
        return self.variant == "consumer"

    @property
    def case_id(self) -> str:
        rows = f"B{self.sequences}" if self.queries == 1 else f"Q{self.queries}"
        mode = f"_{self.variant}" if self.variant else ""
        return f"indexer_topk/{self.dtype}{mode}/H{self.heads}_top{self.topk}_{rows}_L{self.keys}"


def _all_work(device: torch.device) -> list[_Work]:
    sizes = _shapes.INDEXER_WORK[device.type]
    work = [_Work(dtype, *_shapes.INDEXER_V41, *size) for dtype in ("int8", "fp8", "mxfp4") for size in sizes]
    if device.type == "cuda":
        longest = max(keys for _, _, keys in sizes)
        work += [_Work("fp8", *_shapes.INDEXER_V32, *size) for size in sizes]
        work += [_Work("fp8", *case) for case in _shapes.INDEXER_SERVING]
        work += [_Work("mxfp4", *_shapes.INDEXER_V41, *size, "consumer") for size in sizes if size[-1] == longest]
        work += [_Work("fp8", *_shapes.INDEXER_V41, *size) for size in _shapes.INDEXER_LONG]
        work += [_Work("fp8", *_shapes.INDEXER_V41, *sizes[i], kind) for kind in _HARD_SCORES for i in (0, -2)]
        work.append(_Work("fp8", *_shapes.INDEXER_V41, *max(sizes), "unequal"))
    return work


def case_ids(device: torch.device) -> list[str]:
    return [work.case_id for work in _all_work(device)]


def measure(wanted: Collection[str], device: torch.device) -> Iterator[Result]:
    @cache
    def time_baselines(work: _Work) -> dict[Baseline, float]:
        return _Call(work, device).time_baselines()

    for work in _all_work(device):
        if work.case_id in wanted:
            has_baselines = device.type == "cuda" and work.variant in ("", "consumer") and _baselines.are_wanted()
            # The baselines take FP8 only, and search every key.
            baselines = time_baselines(work._replace(dtype="fp8", variant="")) if has_baselines else {}
            yield _Call(work, device).measure(baselines)


class _Call:
    """A case's random arguments."""

    def __init__(self, work: _Work, device: torch.device) -> None:
        self._work, self._device = work, device
        rows, pages = work.sequences * work.queries, work.sequences * work.keys // _PAGE
        starts = torch.arange(work.sequences + 1, dtype=torch.int32, device=device)
        self._seq_lens = [work.keys] + [work.keys // (_INEQUALITY if work.variant == "unequal" else 1)] * (
            work.sequences - 1
        )
        lengths: dict[str, Any] = {"seq_lens": starts.new_tensor(self._seq_lens), "cu_seqlens_q": starts * work.queries}
        if work.queries == 1:
            self._k = self._random(pages, _PAGE)
            table = torch.randperm(pages, dtype=torch.int32, device=device).view(work.sequences, -1)
            self._options: dict[str, Any] = {"block_table": table}
        else:
            self._k = self._random(pages * _PAGE)
            self._options = {"cu_seqlens_k": starts * work.keys}
        self._q = self._random(rows, work.heads)
        self._weights = torch.randn(rows, work.heads, device=device)
        self._options |= {"topk": work.topk, **lengths}
        if work.variant in _HARD_SCORES:
            self._make_scores(_HARD_SCORES[work.variant](torch.arange(work.keys, device=device) / work.keys))
        if work.consumer:
            source = self._run(self._random(rows, work.heads), self._k, num_candidates=_shapes.INDEXER_CANDIDATES)
            self._options["candidates"] = source.candidates

    def _random(self, *shape: int) -> tuple[Tensor, Tensor]:
        x = torch.randn(*shape, _HEAD_SIZE, dtype=torch.bfloat16, device=self._device)
        return quantize(x, self._work.dtype, scale_dtype="float16" if self._work.dtype == "int8" else None)

    def _make_scores(self, pattern: Tensor) -> None:
        """With equal codes and positive weights, a row's scores are a multiple of the keys' scales."""
        codes, scale = self._k
        codes.copy_(codes.flatten(0, -2)[0].clone())
        self._weights.abs_()
        if self._work.queries == 1:
            scale[self._options["block_table"]] = pattern.view(-1, _PAGE)
        else:
            scale.copy_(pattern)

    def _run(self, q: tuple[Tensor, Tensor], k: tuple[Tensor, Tensor], **options: Any) -> Any:
        return indexer_topk(q[0], k[0], self._weights, q[1], k[1], **self._options, **options)

    def _widened(self, row: int) -> tuple[Tensor, Tensor]:
        """A row's query and the keys that it sees, in float32."""
        work, (codes, scale) = self._work, self._k
        if work.queries == 1:
            pages = self._options["block_table"][row, : self._seq_lens[row] // _PAGE]
            keys = dequantize(codes.view(torch.uint8)[pages].view(codes.dtype), scale[pages], work.dtype).flatten(0, 1)
        else:
            keys = dequantize(codes, scale, work.dtype)[: work.keys - work.queries + row + 1]
        return dequantize(self._q[0][row], self._q[1][row], work.dtype), keys

    def _shortfall(self, row: int, indices: Tensor) -> float:
        """How far the worst kept key scores below the true cut, as a share of the largest score."""
        q, keys = self._widened(row)
        scores = ((keys.double() @ q.double().T).relu_() @ self._weights[row].double()).nan_to_num(-1)
        largest = scores.abs().max()
        if self._work.consumer:
            runs = torch.arange(len(scores), device=self._device) // _CANDIDATE_SIZE
            scores[torch.isin(runs, self._options["candidates"][row], invert=True)] = -torch.inf
        if len(indices[(indices >= 0) & (indices < len(scores))].unique()) != len(indices):
            return torch.inf
        return float((scores.topk(len(indices)).values[-1] - scores[indices].min()) / largest)

    def _error(self, indices: Tensor) -> float:
        checked = {(len(indices) - 1) * i // (_CHECKED_ROWS - 1) for i in range(_CHECKED_ROWS)}
        return max(self._shortfall(row, indices[row]) for row in checked)

    def _baseline_calls(self) -> _baselines.BaselineCalls:
        work, table = self._work, self._options.get("block_table")
        search = _indexer_baselines.Search(self._q, self._k, self._weights, table, work.keys, work.topk, work.dtype)
        return _indexer_baselines.calls(search, self._error)

    def time_baselines(self) -> dict[Baseline, float]:
        return _baselines.times(_baselines.time_beside({}, self._baseline_calls(), self._device))

    def measure(self, baselines: dict[Baseline, float]) -> Result:
        """`baselines` were timed beforehand. On the CPU they take turns with the operator instead."""
        work, rows = self._work, len(self._weights)
        searched = sum(self._seq_lens) // work.sequences - (work.queries - 1) // 2
        if work.consumer:
            searched = min(searched, _shapes.INDEXER_CANDIDATES * _CANDIDATE_SIZE)
        stored = sum(part.nbytes for part in self._k)
        nbytes = stored * min(searched * work.queries, work.keys) // work.keys

        def copy() -> tuple[Tensor, Tensor]:
            return self._k[0].clone(), self._k[1].clone()

        caches = (
            _timer.cold_copies(copy, max(nbytes, stored // _MAX_UNREAD))
            if work.queries == 1
            else [copy() for _ in range(_indexer_baselines.PREFILL_CALLS)]
        )
        ours = [partial(self._run, self._q, k) for k in caches]
        contenders = self._baseline_calls() if self._device.type == "cpu" else {}
        timings = _baselines.time_beside({None: ours}, contenders, self._device)

        error = self._error(timings[None].output.indices)
        limit = _FP8_TENSOR_CORE_LIMIT if self._device.type == "cuda" and work.dtype != "int8" else _ERROR_LIMIT
        return Result(
            work.case_id,
            Outcome.checked(timings[None].us, error, limit),
            baselines | _baselines.times(timings),
            roofline_us(self._device, nbytes, 2 * rows * work.heads * _HEAD_SIZE * searched),
        )
