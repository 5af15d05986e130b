"""Rows of `sparse_mla` in slot mode: prefill from a bfloat16 cache, and decoding from quantized ones."""

from collections.abc import Collection, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._ops.cache import read_cache, write_cache
from narrows._ops.sparse_mla import sparse_mla
from narrows.bench import _peers, _shapes, _sparse_mla_peers, _timer
from narrows.bench._formulas import relative_error
from narrows.bench._machine import floor_us
from narrows.bench._row import Outcome, Row

_VALUE_DIMS = 512
_PAGE = 64
_TOKEN_BYTES = {"v32_fp8": 656, "v4_fp8_split": 584, "v41_fp8": 528, "v41_fp4": 288}
_CHECKED_ROWS = 16
_ERROR_LIMIT = 5e-3
_CPU_FORMATS = (None, "v41_fp8", "v41_fp4")


class _Source(NamedTuple):
    """A row attends to `terms` slots, which are sorted random ones, or else a window at a random place."""

    format: str | None
    terms: int
    window: bool = False


class _Case(NamedTuple):
    rows: int
    heads: int
    dims: int
    slots: int
    sources: tuple[_Source, ...]
    sinks: bool
    batch_invariant: bool = False
    # Rows to a sequence, which matter only to a peer
    queries: int = 1


# The key size, the sources and whether there are sinks.
_MODELS = {
    "v32_fp8": (576, (_Source("v32_fp8", 2048),), False),
    "v4_fp8_split": (512, (_Source("v4_fp8_split", 128, True), _Source("v4_fp8_split", 512)), True),
    "v41": (512, (_Source("v41_fp8", 128, True), _Source("v41_fp4", 512)), True),
}


def _cpu_cases() -> dict[str, _Case]:
    heads, topk, slots, row_counts = _shapes.SPARSE_MLA_CPU
    cases = {}
    for name in _CPU_FORMATS:
        for rows in row_counts:
            case = _Case(rows, heads, _VALUE_DIMS, slots, (_Source(name, topk),), sinks=False)
            cases[f"sparse_mla/{name or 'bf16'}/H{heads}_D{_VALUE_DIMS}_top{topk}_Q{rows}"] = case
    return cases


def _cases(device: torch.device) -> dict[str, _Case]:
    if device.type == "cpu":
        return _cpu_cases()
    cases = {}
    for heads, dims, topk, rows in _shapes.SPARSE_MLA_PREFILL:
        case = _Case(rows, heads, dims, _shapes.SPARSE_MLA_PREFILL_SLOTS, (_Source(None, topk),), sinks=True)
        cases[f"sparse_mla/bf16/H{heads}_D{dims}_top{topk}_Q{rows}"] = case
    for model, heads in _shapes.SPARSE_MLA_DECODE:
        dims, sources, sinks = _MODELS[model]
        for batch, queries in _shapes.SPARSE_MLA_BATCHES:
            case = _Case(batch * queries, heads, dims, _shapes.SPARSE_MLA_DECODE_SLOTS, sources, sinks, queries=queries)
            cases[f"sparse_mla/{model}/H{heads}_B{batch}_S{queries}"] = case
            if (model, heads) in _shapes.SPARSE_MLA_INVARIANT:
                cases[f"sparse_mla/{model}/H{heads}_B{batch}_S{queries}_invariant"] = case._replace(
                    batch_invariant=True
                )
    return cases


def row_ids(device: torch.device) -> list[str]:
    return list(_cases(device))


def measure(wanted: Collection[str], device: torch.device) -> Iterator[Row]:
    @lru_cache
    def time_flash_mla(case: _Case) -> float | None:
        return _peers.attempt(_sparse_mla_peers.FLASH_MLA, partial(_time_flash_mla, case, device))

    for row_id, case in _cases(device).items():
        if row_id in wanted:
            row = _measure(row_id, case, device)
            nearest = _nearest_in_flash_mla(case)
            if device.type == "cuda" and not case.batch_invariant and (us := time_flash_mla(nearest)):
                row.peers[_sparse_mla_peers.FLASH_MLA if nearest == case else _sparse_mla_peers.NEAREST] = us
            yield row


def _nearest_in_flash_mla(case: _Case) -> _Case:
    """On Hopper it has no V4.1 formats, and no fewer than 64 heads."""
    sources = _MODELS["v4_fp8_split"][1] if case.sources == _MODELS["v41"][1] else case.sources
    return case._replace(heads=max(case.heads, 64), sources=sources)


def _make_cache(case: _Case, name: str | None, device: torch.device) -> Tensor:
    x = torch.randn(case.slots, case.dims, dtype=torch.bfloat16, device=device)
    if name is None:
        return x.view(-1, _PAGE, case.dims)
    cache = torch.empty(case.slots // _PAGE, _PAGE, _TOKEN_BYTES[name], dtype=torch.uint8, device=device)
    write_cache(x, cache, torch.arange(case.slots, device=device), format=name)
    return cache


def _draw_indices(case: _Case, source: _Source, device: torch.device) -> Tensor:
    """No index is listed twice in a row."""
    shape = (case.rows, 1 if source.window else source.terms)
    starts = torch.randint(case.slots - source.terms + 1, shape, dtype=torch.int32, device=device).sort().values
    return starts + torch.arange(source.terms, dtype=torch.int32, device=device)


def _draw_call(case: _Case, caches: list[Tensor]) -> dict[str, Any]:
    """Calls share the caches. Those for decoding are so large that each call's slots are cold."""
    device = caches[0].device
    arguments = {
        "q": torch.randn(case.rows, case.heads, case.dims, dtype=torch.bfloat16, device=device),
        "softmax_scale": case.dims**-0.5,
        "sinks": torch.randn(case.heads, device=device) if case.sinks else None,
        "batch_invariant": case.batch_invariant,
    }
    for names, source, cache in zip(_sparse_mla_peers.SOURCE_ARGUMENTS, case.sources, caches, strict=False):
        arguments.update(zip(names, (cache, _draw_indices(case, source, device), source.format), strict=True))
    return arguments


def _run(arguments: dict[str, Any]) -> tuple[dict[str, Any], Tensor]:
    """With its arguments, since on the CPU any call may be the last that is timed."""
    return arguments, sparse_mla(**arguments).out


def _error(arguments: dict[str, Any], out: Tensor) -> float:
    """Against float64, in some rows from the first to the last."""
    rows = torch.linspace(0, len(out) - 1, _CHECKED_ROWS, device=out.device).long()
    sources = _sparse_mla_peers.sources(arguments)
    entries = torch.cat([read_cache(cache, slots[rows], format=name) for cache, slots, name in sources], 1).double()
    logits = arguments["q"][rows].double() @ entries.mT * arguments["softmax_scale"]
    lse = logits.logsumexp(-1)
    if arguments["sinks"] is not None:
        lse = lse.logaddexp(arguments["sinks"].double())
    want = (logits - lse[..., None]).exp() @ entries[..., :_VALUE_DIMS]
    return relative_error(out[rows], want)


def _draw_calls(case: _Case, device: torch.device) -> tuple[list[dict[str, Any]], int]:
    """The arguments of the timed calls, and the bytes that each must move."""
    caches = [_make_cache(case, source.format, device) for source in case.sources]
    nbytes = 2 * case.rows * case.heads * (case.dims + _VALUE_DIMS) + sum(
        min(case.rows * source.terms, case.slots) * pages[0, 0].nbytes
        for source, pages in zip(case.sources, caches, strict=True)
    )
    return _timer.cold_copies(partial(_draw_call, case, caches), nbytes), nbytes


def _time_flash_mla(case: _Case, device: torch.device) -> float | None:
    calls = _sparse_mla_peers.flash_mla_calls(_draw_calls(case, device)[0], case.queries, _error)
    return _peers.times(_peers.time_beside({}, calls, device, evict=True)).get(_sparse_mla_peers.FLASH_MLA)


def _measure(row_id: str, case: _Case, device: torch.device) -> Row:
    calls, nbytes = _draw_calls(case, device)
    peers = {} if case.batch_invariant else _sparse_mla_peers.torch_calls(calls, _error)
    timings = _peers.time_beside({None: [partial(_run, call) for call in calls]}, peers, device, evict=True)
    flops = 2 * case.rows * case.heads * sum(source.terms for source in case.sources) * (case.dims + _VALUE_DIMS)
    outcome = Outcome.checked(timings[None].us, _error(*timings[None].output), _ERROR_LIMIT)
    # The CPU is bound by its arithmetic, for which there is no measured ceiling.
    floor = None if device.type == "cpu" else floor_us(device, nbytes, bfloat16_operations=flops)
    return Row(row_id, outcome, _peers.times(timings), floor)
