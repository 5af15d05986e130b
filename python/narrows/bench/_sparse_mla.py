"""Cases of `sparse_mla` in slot mode: prefill and decoding, from bfloat16 and quantized caches."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._ops.cache import read_cache, write_cache
from narrows._ops.sparse_mla import sparse_mla
from narrows.bench import _baselines, _checkout, _shapes, _sparse_mla_baselines, _timer
from narrows.bench._case import Outcome, Result
from narrows.bench._formulas import relative_error
from narrows.bench._machine import roofline_us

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


class Case(NamedTuple):
    rows: int
    heads: int
    dims: int
    slots: int
    sources: tuple[_Source, ...]
    sinks: bool
    batch_invariant: bool = False
    # Rows to a sequence, which matter only to a baseline
    queries: int = 1


# The key size, the sources and whether there are sinks.
MODELS = {
    "v32_fp8": (576, (_Source("v32_fp8", 2048),), False),
    "v4_fp8_split": (512, (_Source("v4_fp8_split", 128, True), _Source("v4_fp8_split", 512)), True),
    "v41": (512, (_Source("v41_fp8", 128, True), _Source("v41_fp4", 512)), True),
}


def _cpu_cases() -> dict[str, Case]:
    heads, topk, slots, row_counts = _shapes.SPARSE_MLA_CPU
    cases = {}
    for name in _CPU_FORMATS:
        for rows in row_counts:
            case = Case(rows, heads, _VALUE_DIMS, slots, (_Source(name, topk),), sinks=False)
            cases[f"sparse_mla/{name or 'bf16'}/H{heads}_D{_VALUE_DIMS}_top{topk}_Q{rows}"] = case
    return cases


def _cases(device: torch.device) -> dict[str, Case]:
    if device.type == "cpu":
        return _cpu_cases()
    cases = {}
    for heads, dims, topk, rows in _shapes.SPARSE_MLA_PREFILL:
        case = Case(rows, heads, dims, _shapes.SPARSE_MLA_PREFILL_SLOTS, (_Source(None, topk),), sinks=True)
        cases[f"sparse_mla/bf16/H{heads}_D{dims}_top{topk}_Q{rows}"] = case
    for model, heads, rows in _shapes.SPARSE_MLA_QUANTIZED_PREFILL:
        dims, sources, sinks = MODELS[model]
        case = Case(rows, heads, dims, _shapes.SPARSE_MLA_PREFILL_SLOTS, sources, sinks)
        cases[f"sparse_mla/{model}/H{heads}_Q{rows}"] = case
    for model, heads in _shapes.SPARSE_MLA_DECODE:
        dims, sources, sinks = MODELS[model]
        for batch, queries in _shapes.SPARSE_MLA_BATCHES:
            case = Case(batch * queries, heads, dims, _shapes.SPARSE_MLA_DECODE_SLOTS, sources, sinks, queries=queries)
            cases[f"sparse_mla/{model}/H{heads}_B{batch}_S{queries}"] = case
            if (model, heads) in _shapes.SPARSE_MLA_INVARIANT:
                cases[f"sparse_mla/{model}/H{heads}_B{batch}_S{queries}_invariant"] = case._replace(
                    batch_invariant=True
                )
    return cases


def case_ids(device: torch.device) -> list[str]:
    return list(_cases(device))


def measure(wanted: Collection[str], device: torch.device) -> Iterator[Result]:
    libraries = [kind(device) for kind in _checkout.other_libraries("SPARSE_MLA")] if device.type == "cuda" else []
    for case_id, case in _cases(device).items():
        if case_id in wanted:
            result = _measure(case_id, case, device)
            for library in [] if case.batch_invariant else libraries:
                result.baselines.update(library.times(case))
            yield result


def _make_cache(case: Case, name: str | None, device: torch.device) -> Tensor:
    x = torch.randn(case.slots, case.dims, dtype=torch.bfloat16, device=device)
    if name is None:
        return x.view(-1, _PAGE, case.dims)
    cache = torch.empty(case.slots // _PAGE, _PAGE, _TOKEN_BYTES[name], dtype=torch.uint8, device=device)
    write_cache(x, cache, torch.arange(case.slots, device=device), format=name)
    return cache


def _draw_indices(case: Case, source: _Source, device: torch.device) -> Tensor:
    """No index is listed twice in a row."""
    shape = (case.rows, 1 if source.window else source.terms)
    starts = torch.randint(case.slots - source.terms + 1, shape, dtype=torch.int32, device=device).sort().values
    return starts + torch.arange(source.terms, dtype=torch.int32, device=device)


def _draw_call(case: Case, caches: list[Tensor]) -> dict[str, Any]:
    """Calls share the caches. Those for decoding are so large that each call's slots are cold."""
    device = caches[0].device
    arguments = {
        "q": torch.randn(case.rows, case.heads, case.dims, dtype=torch.bfloat16, device=device),
        "softmax_scale": case.dims**-0.5,
        "sinks": torch.randn(case.heads, device=device) if case.sinks else None,
        "batch_invariant": case.batch_invariant,
    }
    for names, source, cache in zip(_sparse_mla_baselines.SOURCE_ARGUMENTS, case.sources, caches, strict=False):
        arguments.update(zip(names, (cache, _draw_indices(case, source, device), source.format), strict=True))
    return arguments


def _run(arguments: dict[str, Any]) -> tuple[dict[str, Any], Tensor]:
    """With its arguments, since on the CPU any call may be the last that is timed."""
    return arguments, sparse_mla(**arguments).out


def output_error(arguments: dict[str, Any], out: Tensor) -> float:
    """Against float64, in some rows from the first to the last."""
    rows = torch.linspace(0, len(out) - 1, _CHECKED_ROWS, device=out.device).long()
    sources = _sparse_mla_baselines.sources(arguments)
    entries = torch.cat([read_cache(cache, slots[rows], format=name) for cache, slots, name in sources], 1).double()
    logits = arguments["q"][rows].double() @ entries.mT * arguments["softmax_scale"]
    lse = logits.logsumexp(-1)
    if arguments["sinks"] is not None:
        lse = lse.logaddexp(arguments["sinks"].double())
    want = (logits - lse[..., None]).exp() @ entries[..., :_VALUE_DIMS]
    return relative_error(out[rows], want)


def draw_calls(case: Case, device: torch.device) -> tuple[list[dict[str, Any]], int]:
    """The arguments of the timed calls, and the bytes that each must move."""
    caches = [_make_cache(case, source.format, device) for source in case.sources]
    nbytes = 2 * case.rows * case.heads * (case.dims + _VALUE_DIMS) + sum(
        min(case.rows * source.terms, case.slots) * pages[0, 0].nbytes
        for source, pages in zip(case.sources, caches, strict=True)
    )
    return _timer.cold_copies(partial(_draw_call, case, caches), nbytes), nbytes


def _measure(case_id: str, case: Case, device: torch.device) -> Result:
    calls, nbytes = draw_calls(case, device)
    baselines = {} if case.batch_invariant else _sparse_mla_baselines.torch_calls(calls, output_error)
    timings = _baselines.time_beside({None: [partial(_run, call) for call in calls]}, baselines, device, evict=True)
    flops = 2 * case.rows * case.heads * sum(source.terms for source in case.sources) * (case.dims + _VALUE_DIMS)
    outcome = Outcome.checked(timings[None].us, output_error(*timings[None].output), _ERROR_LIMIT)
    # The CPU is bound by its arithmetic, for which there is no measured ceiling.
    roofline = None if device.type == "cpu" else roofline_us(device, nbytes, bfloat16_operations=flops)
    return Result(case_id, outcome, _baselines.times(timings), roofline)
