"""Rows of `sparse_mla` in slot mode: prefill from a bfloat16 cache, and decoding from quantized ones."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._ops.cache import read_cache, write_cache
from narrows._ops.sparse_mla import sparse_mla
from narrows.bench import _shapes, _timer
from narrows.bench._machine import floor_us
from narrows.bench._row import Outcome, Peer, Row

_VALUE_DIMS = 512
_PAGE = 64
_TOKEN_BYTES = {"v32_fp8": 656, "v4_fp8_split": 584, "v41_fp8": 528, "v41_fp4": 288}
_ARGUMENTS = (("kv", "indices", "kv_format"), ("compressed_kv", "compressed_indices", "compressed_format"))
_CHECKED_ROWS = 16
_ERROR_LIMIT = 5e-3
_CPU_FORMATS = (None, "v41_fp8", "v41_fp4")
_AT_ONCE = Peer(
    "torch_float32", "gather, matmul, softmax and matmul in eager torch, on a cache that is already float32"
)
_BY_ROW = Peer("torch_float32_by_row", "the same a row at a time, so that the gathered entries stay in the cache")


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
            case = _Case(batch * queries, heads, dims, _shapes.SPARSE_MLA_DECODE_SLOTS, sources, sinks)
            cases[f"sparse_mla/{model}/H{heads}_B{batch}_S{queries}"] = case
            if (model, heads) in _shapes.SPARSE_MLA_INVARIANT:
                cases[f"sparse_mla/{model}/H{heads}_B{batch}_S{queries}_invariant"] = case._replace(
                    batch_invariant=True
                )
    return cases


def row_ids(device: torch.device) -> list[str]:
    return list(_cases(device))


def measure(wanted: Collection[str], device: torch.device) -> Iterator[Row]:
    return (_measure(row_id, case, device) for row_id, case in _cases(device).items() if row_id in wanted)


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
    for names, source, cache in zip(_ARGUMENTS, case.sources, caches, strict=False):
        arguments.update(zip(names, (cache, _draw_indices(case, source, device), source.format), strict=True))
    return arguments


def _run(arguments: dict[str, Any]) -> tuple[dict[str, Any], Tensor]:
    """With its arguments, since on the CPU any call may be the last that is timed."""
    return arguments, sparse_mla(**arguments).out


def _error(arguments: dict[str, Any], out: Tensor) -> float:
    """Against float64, in some rows from the first to the last."""
    rows = torch.linspace(0, len(out) - 1, _CHECKED_ROWS, device=out.device).long()
    sources = [[arguments[name] for name in names] for names in _ARGUMENTS if names[0] in arguments]
    entries = torch.cat([read_cache(cache, slots[rows], format=name) for cache, slots, name in sources], 1).double()
    logits = arguments["q"][rows].double() @ entries.mT * arguments["softmax_scale"]
    lse = logits.logsumexp(-1)
    if arguments["sinks"] is not None:
        lse = lse.logaddexp(arguments["sinks"].double())
    want = (logits - lse[..., None]).exp() @ entries[..., :_VALUE_DIMS]
    return float((out[rows] - want).norm() / want.norm())


def _attend(q: Tensor, entries: Tensor, indices: Tensor) -> Tensor:
    chosen = entries.index_select(0, indices.flatten()).view(*indices.shape, -1)
    return (q @ chosen.mT).mul_(_VALUE_DIMS**-0.5).softmax(-1) @ chosen


def _attend_by_row(q: Tensor, entries: Tensor, indices: Tensor) -> Tensor:
    return torch.stack([_attend(query, entries, listed) for query, listed in zip(q, indices, strict=True)])


def _cpu_peers(case: _Case, calls: list[dict[str, Any]]) -> dict[Peer, list[_timer.Call]]:
    entries = read_cache(calls[0]["kv"], torch.arange(case.slots), format=calls[0]["kv_format"]).float()
    operands = [(call["q"].float(), entries, call["indices"]) for call in calls]
    formulas = {_AT_ONCE: _attend} | ({_BY_ROW: _attend_by_row} if case.rows > 1 else {})
    return {peer: [partial(formula, *each) for each in operands] for peer, formula in formulas.items()}


def _measure(row_id: str, case: _Case, device: torch.device) -> Row:
    caches = [_make_cache(case, source.format, device) for source in case.sources]
    nbytes = 2 * case.rows * case.heads * (case.dims + _VALUE_DIMS) + sum(
        min(case.rows * source.terms, case.slots) * cache[0, 0].nbytes
        for source, cache in zip(case.sources, caches, strict=True)
    )
    calls = _timer.cold_copies(partial(_draw_call, case, caches), nbytes)
    peers = _cpu_peers(case, calls) if device.type == "cpu" else {}
    ours: dict[Peer | None, list[_timer.Call]] = {None: [partial(_run, call) for call in calls]}
    timings = _timer.time_each(ours | peers, device, evict=True)
    flops = 2 * case.rows * case.heads * sum(source.terms for source in case.sources) * (case.dims + _VALUE_DIMS)
    outcome = Outcome.checked(timings[None].us, _error(*timings[None].output), _ERROR_LIMIT)
    # The CPU is bound by its arithmetic, for which there is no measured ceiling.
    floor = None if device.type == "cpu" else floor_us(device, nbytes, bfloat16_operations=flops)
    return Row(row_id, outcome, {peer: timings[peer].us for peer in peers}, floor)
