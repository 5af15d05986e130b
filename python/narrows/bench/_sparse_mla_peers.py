"""What torch and FlashMLA offer in place of `sparse_mla`. A call is given as that operator's keyword arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrows._ops.cache import read_cache
from narrows.bench import _peers
from narrows.bench._row import Peer
from narrows.bench._timer import Call

_Arguments = dict[str, Any]
# Of an output for these arguments
_Error = Callable[[_Arguments, Tensor], float]

SOURCE_ARGUMENTS = (("kv", "indices", "kv_format"), ("compressed_kv", "compressed_indices", "compressed_format"))
FLASH_MLA = Peer("flash_mla", "FlashMLA on the same caches, with its plan made beforehand", ("sgl-flash-mla",))
NEAREST = Peer(
    "flash_mla_nearest", "FlashMLA's nearest case: at least 64 heads, and v4_fp8_split for v41", FLASH_MLA.packages
)
_AT_ONCE = Peer(
    "torch_widened",
    "gather, matmul, softmax and matmul in eager torch, on caches that are already floats",
    is_slow=True,
)
_BY_ROW = Peer("torch_widened_by_row", "the same a row at a time, so that the gathered entries stay in the cache")
_VALUE_DIMS = 512
_ERROR_LIMIT = 0.03
# Each is so many kernels that more would only take longer to capture.
_GPU_EAGER_CALLS = 4
# Rows whose entries torch gathers at a time
_CHUNK_ROWS = 512


def sources(arguments: _Arguments) -> list[list[Any]]:
    """Each cache with its indices and its format."""
    return [[arguments[name] for name in names] for names in SOURCE_ARGUMENTS if names[0] in arguments]


def _checked(peer: Peer, make: Callable[[], list[Call]], last: _Arguments, error: _Error) -> _peers.PeerCalls:
    return _peers.checked(peer, lambda: _peers.Contender(make(), partial(error, last), _ERROR_LIMIT))


def torch_calls(calls: list[_Arguments], error: _Error) -> _peers.PeerCalls:
    q = calls[0]["q"]
    calls = calls[:_GPU_EAGER_CALLS] if q.is_cuda else calls
    found = _checked(_AT_ONCE, partial(_eager_calls, calls, _CHUNK_ROWS), calls[-1], error)
    if not q.is_cuda and len(q) > 1:
        found |= _checked(_BY_ROW, partial(_eager_calls, calls, 1), calls[-1], error)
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


def flash_mla_calls(calls: list[_Arguments], queries: int, error: _Error) -> _peers.PeerCalls:
    """`queries` is the number of rows to a sequence."""

    def make() -> list[Call]:
        import flash_mla

        if calls[0]["kv_format"] is None:
            return [partial(_prefill, flash_mla, call) for call in calls]
        plan, _ = flash_mla.get_mla_metadata()
        return [partial(_decode, flash_mla, call, queries, plan) for call in calls]

    return _checked(FLASH_MLA, make, calls[-1], error)


def _prefill(flash_mla: Any, call: _Arguments) -> Any:
    operands = (call["q"], call["kv"].flatten(0, 1)[:, None], call["indices"][:, None], call["softmax_scale"])
    # The Hopper kernels are the ones that the package calls legacy.
    return flash_mla.flash_mla_sparse_fwd(*operands, attn_sink=call["sinks"], use_legacy=True)[0]


def _decode(flash_mla: Any, call: _Arguments, queries: int, plan: Any) -> Any:
    """The first call fills `plan`."""
    options = {"softmax_scale": call["softmax_scale"], "attn_sink": call["sinks"], "use_legacy": True}
    names = (("k_cache", "indices"), ("extra_k_cache", "extra_indices_in_kvcache"))
    for (cache_name, indices_name), (cache, indices, _) in zip(names, sources(call), strict=False):
        options |= {cache_name: cache[:, :, None], indices_name: indices.unflatten(0, (-1, queries))}
    out, _ = flash_mla.flash_mla_with_kvcache(
        call["q"].unflatten(0, (-1, queries)),
        block_table=None,
        cache_seqlens=None,
        head_dim_v=_VALUE_DIMS,
        tile_scheduler_metadata=plan,
        **options,
    )
    return out.flatten(0, 1)
