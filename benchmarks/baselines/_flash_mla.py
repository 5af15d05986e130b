"""FlashMLA, as a baseline of `sparse_mla`. A call is given as that operator's keyword arguments."""

from functools import cache, partial
from typing import Any

import torch

from narrows.bench import _baselines
from narrows.bench._case import Baseline
from narrows.bench._sparse_mla import MODELS, Case, draw_calls, output_error
from narrows.bench._sparse_mla_baselines import checked, sources
from narrows.bench._timer import Call

_Arguments = dict[str, Any]

_PACKAGES = ("sgl-flash-mla",)
_SAME = Baseline("flash_mla", "FlashMLA on the same caches, with its plan made beforehand", _PACKAGES)
_NEAREST = Baseline(
    "flash_mla_nearest", "FlashMLA's nearest case: at least 64 heads, and v4_fp8_split for v41", _PACKAGES
)
_VALUE_DIMS = 512


class Attention:
    """Times each of FlashMLA's cases once, since one may be the nearest to several of ours."""

    def __init__(self, device: torch.device) -> None:
        self._time = cache(partial(_time, device=device))

    def times(self, case: Case) -> dict[Baseline, float]:
        nearest = _nearest(case)
        us = _baselines.attempt(_SAME, partial(self._time, nearest))
        return {_SAME if nearest == case else _NEAREST: us} if us else {}


def _nearest(case: Case) -> Case:
    """On Hopper it has no V4.1 formats, and no fewer than 64 heads."""
    caches = MODELS["v4_fp8_split"][1] if case.sources == MODELS["v41"][1] else case.sources
    return case._replace(heads=max(case.heads, 64), sources=caches)


def _time(case: Case, device: torch.device) -> float | None:
    arguments, _ = draw_calls(case, device)

    def make() -> list[Call]:
        import flash_mla

        if arguments[0]["kv_format"] is None:
            return [partial(_prefill, flash_mla, call) for call in arguments]
        plan, _ = flash_mla.get_mla_metadata()
        return [partial(_decode, flash_mla, call, case.queries, plan) for call in arguments]

    calls = checked(_SAME, make, arguments[-1], output_error)
    return _baselines.times(_baselines.time_beside({}, calls, device, evict=True)).get(_SAME)


def _prefill(flash_mla: Any, call: _Arguments) -> Any:
    operands = (call["q"], call["kv"].flatten(0, 1)[:, None], call["indices"][:, None], call["softmax_scale"])
    # The Hopper kernels are the ones that the package calls legacy.
    return flash_mla.flash_mla_sparse_fwd(*operands, attn_sink=call["sinks"], use_legacy=True)[0]


def _decode(flash_mla: Any, call: _Arguments, queries: int, plan: Any) -> Any:
    """The first call fills `plan`."""
    options = {"softmax_scale": call["softmax_scale"], "attn_sink": call["sinks"], "use_legacy": True}
    names = (("k_cache", "indices"), ("extra_k_cache", "extra_indices_in_kvcache"))
    for (cache_name, indices_name), (pages, indices, _) in zip(names, sources(call), strict=False):
        options |= {cache_name: pages[:, :, None], indices_name: indices.unflatten(0, (-1, queries))}
    out, _ = flash_mla.flash_mla_with_kvcache(
        call["q"].unflatten(0, (-1, queries)),
        block_table=None,
        cache_seqlens=None,
        head_dim_v=_VALUE_DIMS,
        tile_scheduler_metadata=plan,
        **options,
    )
    return out.flatten(0, 1)
