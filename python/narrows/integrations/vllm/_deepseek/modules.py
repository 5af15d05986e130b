"""What shortens the steps around our linear layers. vLLM does not compile these models."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.utils.multi_stream_utils import maybe_execute_in_parallel
from vllm.utils.torch_utils import aux_stream

from narrows._ops.fused_quantize import gated_quantize
from narrows.integrations.vllm._linear import as_input, input_scheme

# With more, one projection fills the GPU.
_MAX_OVERLAPPED_TOKENS = 256


def all_of(model: nn.Module, kind: type) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, kind)]


def fuse_activations(model: nn.Module, mlp_type: type) -> None:
    for mlp in all_of(model, mlp_type):
        mlp.act_fn = _GatedActivation(mlp.act_fn, mlp.down_proj)


class _GatedActivation(nn.Module):
    def __init__(self, stock: nn.Module, consumer: nn.Module) -> None:
        super().__init__()
        self.stock, self._limit = stock, getattr(stock, "swiglu_limit", None)
        # The consumer has no weight yet, and must not become a submodule.
        self._scheme = functools.cache(lambda: input_scheme(consumer))

    def forward(self, gate_up: Tensor) -> Any:
        if (scheme := self._scheme()) is None:
            return self.stock(gate_up)
        return as_input(gated_quantize(gate_up, scheme, limit=self._limit), gate_up.dtype)


class Overlap:
    """Two layers that are called in turn on one input. The first call runs both, on two streams, if `is_wanted`."""

    def __init__(self, first: nn.Module, second: nn.Module, is_wanted: Callable[[], bool]) -> None:
        self._first, self._second, self._is_wanted = first.forward, second.forward, is_wanted
        self._stream, self._result = aux_stream(), None
        self._events = [torch.cuda.Event() if self._stream is not None else None for _ in range(2)]
        first.forward, second.forward = self._run_both, self._take_result

    def _run_both(self, x: Tensor) -> Any:
        if len(x) > _MAX_OVERLAPPED_TOKENS or not self._is_wanted():
            return self._first(x)
        calls = (functools.partial(self._first, x), functools.partial(self._second, x))
        result, self._result = maybe_execute_in_parallel(*calls, *self._events, self._stream)
        return result

    def _take_result(self, x: Tensor) -> Any:
        result, self._result = self._result, None
        return self._second(x) if result is None else result
