"""Asking which entry of an operator's kernel table serves a call, and forcing one."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from narrows._native import library
from narrows._ops.cache import read_cache, rope, write_cache
from narrows._ops.compressor import compress_kv
from narrows._ops.engram import engram_gate, engram_hash, engram_lookup
from narrows._ops.fused_quantize import gated_quantize, rms_norm_quantize
from narrows._ops.hyper_connections import hc_post, hc_pre
from narrows._ops.indexer import indexer_plan, indexer_topk, prepare_indices
from narrows._ops.linear import linear, scaled_mm
from narrows._ops.mla_preprocess import mla_preprocess
from narrows._ops.moe import batched_moe, fused_moe, moe_route
from narrows._ops.nz import from_nz, to_nz
from narrows._ops.quantize import dequantize, quantize
from narrows._ops.sparse_mla import sparse_mla, sparse_mla_plan

_Operator = Callable[..., Any]
_FUNCTIONS: tuple[_Operator, ...] = (
    *(linear, scaled_mm, fused_moe, batched_moe, moe_route),
    *(quantize, dequantize, rms_norm_quantize, gated_quantize, to_nz, from_nz),
    *(rope, write_cache, read_cache, compress_kv, mla_preprocess),
    *(indexer_plan, indexer_topk, prepare_indices, sparse_mla_plan, sparse_mla),
    *(engram_hash, engram_lookup, engram_gate, hc_pre, hc_post),
)
_OPERATORS = {function.__name__: function for function in _FUNCTIONS}
_thread = threading.local()


def _operator_name(caller: str, op: str | _Operator) -> str:
    for name, function in _OPERATORS.items():
        if op in (name, function):
            return name
    raise ValueError(f"{caller}: op must be one of {', '.join(sorted(_OPERATORS))}, got {op!r}")


def _dry_run(name: str, lists_available: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """The chosen kernel, and then the available ones if they were asked for."""
    library.begin_dry_run(name, lists_available)
    try:
        with torch.no_grad():
            _OPERATORS[name](*args, **kwargs)
    finally:
        answer = library.end_dry_run()
    return [str(kernel) for kernel in answer]


def which_kernel(op: str | _Operator, *args: Any, **kwargs: Any) -> str:
    """Names the kernel that `op(*args, **kwargs)` would use, or raises what that call would raise. It runs nothing.

    `op` is an operator, as the function or by name. The result starts with the back end and a slash, as in "native/".
    The rest is for people to read, and may change between releases. A call with nothing to compute gives "none".
    """
    return _dry_run(_operator_name("which_kernel", op), False, args, kwargs)[0]


def available_kernels(op: str | _Operator, *args: Any, **kwargs: Any) -> list[str]:
    """The names that `force_kernel` accepts for the call `op(*args, **kwargs)`, in the order of preference."""
    return _dry_run(_operator_name("available_kernels", op), True, args, kwargs)[1:]


@contextlib.contextmanager
def force_kernel(op: str | _Operator, name: str) -> Iterator[None]:
    """Makes this thread's calls of `op` use the entry `name` of its kernel table, inside a `with` block.

    A call that the entry cannot serve raises ValueError with the reason. For `op`, it overrides `gemm_backend`.
    """
    library.push_forced_kernel(_operator_name("force_kernel", op), str(name))
    try:
        yield
    finally:
        library.pop_forced_kernel()


@contextlib.contextmanager
def gemm_backend(name: str) -> Iterator[None]:
    """Chooses the back end of this thread's GEMMs inside a `with` block, whatever NARROWS_GEMM says.

    `name` is "auto", "native", "cublaslt" or "reference". A call that a forced back end cannot serve raises ValueError
    with the reason.
    """
    previous = getattr(_thread, "backend", None)
    library.set_gemm_backend(str(name))
    _thread.backend = name
    try:
        yield
    finally:
        _thread.backend = previous
        library.set_gemm_backend(previous)
