"""Faults to plant in the plug-in, which show that a comparison of log-probabilities would notice them."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import narrows

_PACKAGE = "narrows.integrations.vllm._deepseek"


@contextlib.contextmanager
def wrong_slot() -> Iterator[None]:
    """Attention reads the token before each selected one."""

    def attend(*arguments: Any, **options: Any) -> Any:
        name = "compressed_indices" if "sinks" in options else "indices"
        if (indices := options.get(name)) is not None:
            options[name] = torch.where(indices > 0, indices - 1, indices)
        return narrows.sparse_mla(*arguments, **options)

    with contextlib.ExitStack() as stack:
        for name in sys.modules.keys() & {f"{_PACKAGE}.v32", f"{_PACKAGE}.windowed"}:
            stack.enter_context(mock.patch.object(sys.modules[name], "sparse_mla", attend))
        yield


@contextlib.contextmanager
def stale_selection() -> Iterator[None]:
    """Each indexer but a step's first leaves the selection of the one before it."""
    from vllm.forward_context import get_forward_context

    indexer = sys.modules[f"{_PACKAGE}.indexer"]
    select = indexer.Selector.select
    last: dict[str, Any] = {"step": None}

    def stale(self: Any, q: Tensor, q_scale: Tensor | None, weights: Tensor, out: Tensor, **options: Any) -> None:
        select(self, q, q_scale, weights, out, **options)
        step, fresh = get_forward_context().attn_metadata, out[: len(q)].clone()
        if step is last["step"]:
            out[: len(q)] = last["selection"]
        last.update(step=step, selection=fresh)

    with mock.patch.object(indexer.Selector, "select", stale):
        yield


FAULTS = {"wrong_slot": wrong_slot, "stale_selection": stale_selection}
