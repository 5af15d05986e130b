"""What torch offers in place of `sparse_mla`. A call is given as that operator's keyword arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrows._ops.cache import read_cache
from narrows.bench import _baselines
from narrows.bench._case import Baseline
from narrows.bench._timer import Call

_Arguments = dict[str, Any]
# Of an output for these arguments
_Error = Callable[[_Arguments, Tensor], float]

SOURCE_ARGUMENTS = (("kv", "indices", "kv_format"), ("compressed_kv", "compressed_indices", "compressed_format"))
_AT_ONCE = Baseline(
    "torch_widened",
    "gather, matmul, softmax and matmul in eager torch, on caches that are already floats",
    is_slow=True,
)
_BY_ROW = Baseline("torch_widened_by_row", "the same a row at a time, so that the gathered entries stay in the cache")
_VALUE_DIMS = 512
_ERROR_LIMIT = 0.03
# Each is so many kernels that more would only take longer to capture.
_GPU_EAGER_CALLS = 4
# Rows whose entries torch gathers at a time
_CHUNK_ROWS = 512


def sources(arguments: _Arguments) -> list[list[Any]]:
    """Each cache with its indices and its format."""
    return [[arguments[name] for name in names] for names in SOURCE_ARGUMENTS if names[0] in arguments]


def checked(
    baseline: Baseline, make: Callable[[], list[Call]], last: _Arguments, error: _Error
) -> _baselines.BaselineCalls:
    return _baselines.checked(baseline, lambda: _baselines.Contender(make(), partial(error, last), _ERROR_LIMIT))


def torch_calls(calls: list[_Arguments], error: _Error) -> _baselines.BaselineCalls:
    q = calls[0]["q"]
    calls = calls[:_GPU_EAGER_CALLS] if q.is_cuda else calls
    found = checked(_AT_ONCE, partial(_eager_calls, calls, _CHUNK_ROWS), calls[-1], error)
    if not q.is_cuda and len(q) > 1:
        found |= checked(_BY_ROW, partial(_eager_calls, calls, 1), calls[-1], error)
    return found


def _eager_calls(calls: list[_Arguments], chunk: int) -> list[Call]:
    """The caches are joined into one, so that a single gather serves."""
    device = calls[0]["q"].device
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    slots = calls[0]["kv"].shape[:2].numel()
    everything = torch.arange(slots, device=device)
    entries = torch.cat([read_cache(cache, everything, format=name) for cache, _, name in sources(calls[0])]).to(dtype)

    def attend(q: Tensor, indices: Tensor, sinks: Tensor | None) -> Tensor:
        chosen = entries.index_select(0, indices.flatten()).view(*indices.shape, -1)
        logits = q @ chosen.mT
        out = logits.softmax(-1) @ chosen[..., :_VALUE_DIMS]
        return out if sinks is None else out.mul_((logits.float().logsumexp(-1) - sinks).sigmoid()[..., None])

    def attend_in_chunks(q: Tensor, indices: Tensor, sinks: Tensor | None) -> Tensor:
        parts = [attend(*pair, sinks) for pair in zip(q.split(chunk), indices.split(chunk), strict=True)]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def joined_indices(call: _Arguments) -> Tensor:
        return torch.cat([indices + number * slots for number, (_, indices, _) in enumerate(sources(call))], 1)

    return [
        partial(attend_in_chunks, call["q"].to(dtype) * call["softmax_scale"], joined_indices(call), call["sinks"])
        for call in calls
    ]
