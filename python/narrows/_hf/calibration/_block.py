"""Calibrates one decoder block: each layer in turn, on what the quantized layers before it give."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from narrows._hf._experts import build_experts, expert_stacks
from narrows._hf._select import float_weight, is_linear
from narrows._hf.calibration._layers import quantize_layers
from narrows._hf.calibration._moments import Moments
from narrows._hf.calibration._replay import Replay
from narrows._hf.calibration._routed import quantize_experts, routed_tokens
from narrows._hf.calibration._settings import Settings
from narrows._hf.calibration._smoothing import LinearSource, NormSource, Source
from narrows._hf.calibration._smoothing_table import Rule
from narrows._ops.weight import QuantizedWeight
from narrows.nn._linear import Linear

# By key: the quantized weights, and the norms' weights and the biases that smoothing has changed.
Results = dict[str, QuantizedWeight | Tensor]


class BlockCalibration:
    """Works on a copy of a block, which it leaves quantized.

    Args:
        name: The block's, in the model. Layers go by their full names.
        chosen: The layers to quantize.
        rules: The smoothing that the block allows.
        dtypes: The types in which the model holds the block's parameters, by their names in the block.
    """

    def __init__(
        self,
        name: str,
        block: nn.Module,
        chosen: Collection[str],
        settings: Settings,
        rules: Sequence[Rule],
        dtypes: Mapping[str, torch.dtype],
    ) -> None:
        self._prefix, self._block, self._chosen = f"{name}.", block, chosen
        self._settings, self._rules, self._dtypes = settings, rules, dtypes
        self._layers: dict[str, nn.Module] = {}
        self._changed: list[str] = []

    def run(self, floats: Replay, quantized: Replay) -> Results:
        """Takes the activations of the float model and of the quantized one through the block."""
        steps = self._record(floats)
        while steps:
            names, inputs = steps.pop(0)
            if is_linear(self._module(names[0])):
                self._quantize_linear(names, inputs, quantized)
            else:
                self._quantize_experts(names[0], quantized)
        quantized.advance(self._block)
        weights = {f"{name}.weight": layer.weight for name, layer in self._layers.items() if isinstance(layer, Linear)}
        changed = {key: self._block.get_parameter(key).detach().to("cpu", self._dtypes[key]) for key in self._changed}
        return {**weights, **{self._prefix + key: tensor for key, tensor in changed.items()}}

    def _record(self, floats: Replay) -> list[tuple[list[str], list[Tensor]]]:
        """The modules to quantize in the order of their calls, with their inputs. Those that share them are grouped."""
        inputs: dict[str, list[Tensor]] = {}
        # Within one window, by the identity of a tensor that this keeps alive.
        copies: dict[int, tuple[Tensor, Tensor]] = {}

        def keep(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            calls = inputs.setdefault(name, [])
            if is_linear(module):
                x, *_ = *args, *kwargs.values()
                if id(x) not in copies:
                    copies[id(x)] = x, x.reshape(-1, x.shape[-1]).to("cpu", copy=True)
                calls.append(copies[id(x)][1])

        names = list(self._modules_to_quantize())
        with contextlib.ExitStack() as hooks:
            for name in names:
                hooks.enter_context(self._module(name).register_forward_pre_hook(partial(keep, name), with_kwargs=True))
            floats.advance(self._block, copies.clear)
        groups: dict[object, list[str]] = {}
        for name in dict.fromkeys([*inputs, *names]):
            groups.setdefault(tuple(map(id, inputs.get(name, ()))) or name, []).append(name)
        return [(group, inputs.get(group[0], [])) for group in groups.values()]

    def _modules_to_quantize(self) -> Iterator[str]:
        for name, module in self._block.named_modules(prefix=self._prefix[:-1]):
            layers = [name] if is_linear(module) else [x for stack in expert_stacks(name, module) for x in stack.layers]
            if any(layer in self._chosen for layer in layers):
                yield name

    def _quantize_linear(self, names: list[str], float_inputs: list[Tensor], replay: Replay) -> None:
        modules = {name: self._module(name) for name in names}
        weights = {name: float_weight(module) for name, module in modules.items()}
        columns = weights[names[0]].shape[1]
        moments = Moments(columns, weights[names[0]].device)
        # A layer behind a router sees other tokens in the two models, so it is fitted to the float model's alone.
        sees_every_token = [len(x) for x in float_inputs] == [len(window) for window in replay.windows]
        for window, x_float in enumerate(float_inputs):
            found = replay.arguments_of(modules[names[0]], self._block, window) if sees_every_token else []
            if found and found[0].numel() == x_float.numel():
                moments.add(found[0].reshape(-1, columns), x_float)
            else:
                moments.add(x_float)
        for name, weight in quantize_layers(weights, moments, self._settings, self._source_of(names)).items():
            self._layers[name] = Linear(weight, modules[name]._parameters.get("bias"))
            self._block.set_submodule(name.removeprefix(self._prefix), self._layers[name])

    def _quantize_experts(self, name: str, replay: Replay) -> None:
        experts = self._module(name)
        found = (replay.arguments_of(experts, self._block, window) for window in range(len(replay.windows)))
        calls = [routed_tokens(experts, arguments) for arguments in found if arguments]
        layers = quantize_experts(name, experts, calls, self._chosen, self._settings)
        self._layers |= layers
        joined = build_experts(experts, {layer.removeprefix(f"{name}."): module for layer, module in layers.items()})
        self._block.set_submodule(name.removeprefix(self._prefix), joined)

    def _source_of(self, names: list[str]) -> Source | None:
        """What to smooth the input of these layers into, if all that read it are among them."""
        rule = next((rule for rule in self._rules if {self._prefix + x for x in rule.targets} == set(names)), None)
        if rule is None:
            return None
        module = self._block.get_submodule(rule.source)
        if isinstance(module, Linear) and self._prefix + rule.source in self._layers:
            self._changed += [] if module.bias is None else [f"{rule.source}.bias"]
            owner = self._block.get_submodule(rule.source.rpartition(".")[0])
            return LinearSource(module, getattr(owner, "num_key_value_groups", 1), getattr(owner, "head_dim", 1))
        if type(module).__name__.endswith("RMSNorm") and type(module).__module__.startswith("transformers."):
            self._changed.append(key := f"{rule.source}.weight")
            return NormSource(module, rule.offset, self._dtypes[key])
        return None

    def _module(self, name: str) -> nn.Module:
        return self._block.get_submodule(name.removeprefix(self._prefix))
