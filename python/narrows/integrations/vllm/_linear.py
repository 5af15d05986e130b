"""vLLM's linear layers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.linear import LinearMethodBase, RowParallelLinear

from narrows._ops.linear import accepts_quantized, linear
from narrows._ops.quantize import Quantized
from narrows.integrations.vllm._layers import PiecewiseMethod, dummy_weight, placeholder
from narrows.integrations.vllm._pieces import Piece, fuse
from narrows.integrations.vllm._source import receive
from narrows.nn._linear import Linear


class NarrowsLinearMethod(PiecewiseMethod, LinearMethodBase):  # type: ignore[misc]
    """Serves one layer, and gives it `parts`: modules whose outputs lie side by side. Usually there is just one."""

    _ATTRIBUTE = "parts"

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self._start(layer)
        self._batch_invariant = envs.VLLM_BATCH_INVARIANT
        self._sizes, self._rows = output_partition_sizes, sum(output_partition_sizes)
        load = functools.partial(self._load, layer, extra_weight_attrs["weight_loader"])
        layer.register_parameter("weight", placeholder(input_size_per_partition, params_dtype, load))

    def _load(
        self, layer: Any, loader: Callable[..., None], param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any
    ) -> None:
        shape = tuple(loaded_weight.shape)
        misfit = ValueError(f"{layer.prefix} cannot take a weight of shape {shape}")
        if shape[1:] != (layer.input_size,):
            raise misfit
        # vLLM's own loader places the row numbers, which shows the rows that this rank keeps and where they go.
        sources = nn.Parameter(torch.full((self._rows,), -1, device="cpu"), requires_grad=False)
        sources.output_dim = 0  # type: ignore[attr-defined]
        try:
            loader(sources, torch.arange(shape[0], device="cpu"), *args, **kwargs)
        except (AssertionError, RuntimeError) as error:
            raise misfit from error
        whole = self._receive(layer, loaded_weight)
        # The pieces are kept by their first row in this rank's output.
        for target, first, count in _runs(sources):
            self._pieces[target] = whole.rows(first, count)
        if self._shortfall() is None:
            self._finish(layer)

    def _receive(self, layer: Any, loaded_weight: Tensor) -> Piece:
        whole = Piece(*receive(self._name, loaded_weight, self._recipe, layer.weight.device))
        if layer.bias is not None:  # vLLM loads that one and passes it to `apply`.
            whole = whole._replace(bias=None)
        return whole.columns(layer.tp_rank, layer.tp_size) if isinstance(layer, RowParallelLinear) else whole

    def _shortfall(self) -> str | None:
        filled = sum(piece.weight.shape[0] for piece in self._pieces.values())
        return None if filled == self._rows else f"fills only {filled} of the {self._rows} rows of {self._name}"

    def _build(self, layer: Any, pieces: dict[Any, Piece]) -> nn.Module:
        parts = fuse([pieces[row] for row in sorted(pieces)])
        # The groups of DeepSeek V4's wo_a have their own inputs.
        if (groups := getattr(layer, "n_local_groups", 1)) > 1:
            (whole,), height = parts, self._rows // groups
            parts = [whole.rows(first, height) for first in range(0, self._rows, height)]
        return nn.ModuleList(piece.module(layer.weight) for piece in parts)

    def _load_dummy_weights(self, layer: Any) -> None:
        for index, rows in enumerate(self._sizes):
            self._pieces[index] = self._receive(layer, dummy_weight((rows, layer.input_size), layer.weight))
        self._finish(layer)

    def apply(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        """`x` is a float tensor, or comes from `as_input`."""
        if isinstance(x, QuantizedActivation):
            x = Quantized(x.data, x.scale)
        first = layer.parts[0]
        if len(layer.parts) == 1 and (bias is None or isinstance(first, Linear)):
            return self.multiply(layer, first, x, bias)
        out = torch.cat([self.multiply(layer, part, x) for part in layer.parts], -1)
        return out if bias is None else out + bias

    def multiply(self, layer: Any, part: nn.Module, x: Tensor | Quantized, bias: Tensor | None = None) -> Tensor:
        if not isinstance(part, Linear):
            out: Tensor = part(x)
            return out
        out_dtype = layer.weight.dtype if isinstance(x, Quantized) else None
        bias = part.bias if bias is None else bias
        return linear(x, part.weight, bias, out_dtype=out_dtype, batch_invariant=self._batch_invariant)


def input_scheme(layer: Any) -> str | None:
    """The scheme in which a loaded layer of vLLM's takes a `Quantized`, or None if it needs floats."""
    parts = layer.parts if isinstance(layer.quant_method, NarrowsLinearMethod) else ()
    schemes = {p.weight.scheme if isinstance(p, Linear) and accepts_quantized(p.weight) else None for p in parts}
    return schemes.pop() if len(schemes) == 1 else None


def as_input(x: Quantized, dtype: torch.dtype) -> Any:
    """What vLLM's layers pass on to `apply`. Only our method gets it, so it needs none of vLLM's keys for formats."""
    return QuantizedActivation(x.values, x.scale, dtype, x.values.shape, quant_key=None)


def _runs(sources: Tensor) -> Iterator[tuple[int, int, int]]:
    """(index, value, length) of each run of consecutive numbers. -1 belongs to none."""
    shifts = torch.where(sources < 0, torch.iinfo(torch.int64).min, sources - torch.arange(len(sources), device="cpu"))
    index = 0
    for length in shifts.unique_consecutive(return_counts=True)[1].tolist():
        if sources[index] >= 0:
            yield index, int(sources[index]), length
        index += length
