"""The routed experts of a mixture-of-experts block."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from narrows._native import flag, real
from narrows._ops.host_weight import HostWeight
from narrows._ops.moe import fused_moe
from narrows._ops.schemes import SCHEMES
from narrows._ops.weight import QuantizedWeight, join_rows, pack_weight, quantize_weight, stack_experts
from narrows.nn._linear import Linear
from narrows.nn._module import QuantizedModule

# The layers of one expert, by the parameter of transformers' experts that holds them.
PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# The activations that `swiglu` computes, as `fused_moe` names them.
SWIGLUS = ("silu", "swiglu_oai")
_OAI_ALPHA = 1.702
_FLOAT_STATE = ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")
# With this many tokens an expert, nearly all experts are read, and those with several tiles of tokens more than once.
_TOKENS_TO_COPY = 64


class Experts(QuantizedModule):
    """Computes `narrows.fused_moe`, for inference only, with the attributes and the call of transformers' experts.

    `.to()`, `state_dict()` and `load_state_dict()` work as for `narrows.nn.Linear`.

    Args:
        gate_up_proj: `[E, 2I, H]`, the gate's rows first, in any scheme but "w8a8_static".
        down_proj: `[E, H, I]`, likewise, on the same device.

    The other arguments are those of `fused_moe`.
    """

    _WEIGHTS: ClassVar = {name: f"{name}." for name in PROJECTIONS}
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def __init__(
        self,
        gate_up_proj: QuantizedWeight,
        down_proj: QuantizedWeight,
        *,
        swiglu_limit: float | None = None,
        activation: str = "silu",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        weights_on_input: bool = False,
    ) -> None:
        super().__init__()
        for name, weight in zip(PROJECTIONS, (gate_up_proj, down_proj), strict=True):
            if not isinstance(weight, QuantizedWeight) or len(weight.shape) != 3 or SCHEMES[weight.scheme].is_static:
                found = weight if isinstance(weight, QuantizedWeight) else type(weight).__name__
                raise ValueError(f"Experts: {name} must be a QuantizedWeight [E, N, K] that is not static, got {found}")
        count, hidden, intermediate = down_proj.shape
        if (gate_up_proj.shape, gate_up_proj.device) != ((count, 2 * intermediate, hidden), down_proj.device):
            raise ValueError(
                f"Experts: gate_up_proj must be [E, 2I, H] and down_proj [E, H, I], on one device, "
                f"got {gate_up_proj} and {down_proj}"
            )
        if swiglu_limit is not None and not real("Experts: swiglu_limit", swiglu_limit) > 0:
            raise ValueError(f"Experts: swiglu_limit must be positive or None, got {swiglu_limit}")
        self.gate_up_proj = gate_up_proj
        self.down_proj = down_proj
        self.swiglu_limit = swiglu_limit
        self.activation = activation
        self.weights_on_input = flag("weights_on_input", weights_on_input)
        self._register_bias("Experts", "gate_up_bias", gate_up_bias, gate_up_proj)
        self._register_bias("Experts", "down_bias", down_bias, down_proj)

    @property
    def num_experts(self) -> int:
        return self.down_proj.shape[0]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`[T, H]`, and ids and weights `[T, k]`. The ids come first, unlike in `fused_moe`."""
        return fused_moe(
            hidden_states,
            _for_pairs(self.gate_up_proj, top_k_index),
            _for_pairs(self.down_proj, top_k_index),
            top_k_weights,
            top_k_index,
            swiglu_limit=self.swiglu_limit,
            activation=self.activation,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            weights_on_input=self.weights_on_input,
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}0.down_proj.values" in state_dict:
            self._stack_state(state_dict, prefix)
        if self.activation == "swiglu_oai" and all(prefix + key in state_dict for key in _FLOAT_STATE):
            self._quantize_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _stack_state(self, state: dict[str, Any], prefix: str) -> None:
        """Migrates format version 1, in which experts with biases have the state of `SeparateExperts`."""
        layers, keys = {}, []
        for name, parameter, _, _ in expert_layers(self.num_experts, ""):
            scheme, start = SCHEMES[self._scheme_of(parameter)], f"{prefix}{name}."
            parts = {part: state[start + part] for part in (*scheme.parts, "bias") if start + part in state}
            if not {"values", "scale"} <= parts.keys():
                return  # torch then reports the keys that are missing.
            keys += [start + part for part in parts]
            if not scheme.is_per_tensor and parts["scale"].ndim == 0:  # Stacking made it one for each row.
                parts["scale"] = parts["scale"].expand(len(parts["values"]))
            bias = parts.pop("bias", None)
            layers[name] = Linear(pack_weight(scheme=scheme.name, **parts), bias)
        if (stacked := stack_layers(layers)) is not None:
            for key in keys:
                del state[key]
            state.update(stacked.state_dict(prefix=prefix))

    def _quantize_state(self, state: dict[str, Any], prefix: str) -> None:
        """Migrates format version 1, in which gpt-oss's experts stayed float: `[E, K, N]`, with alternating N."""
        for name, projections in PROJECTIONS.items():
            old, parts = self._stored(name), len(projections)
            stored = (state.pop(prefix + key).to(old.device) for key in (name, f"{name}_bias"))
            w, bias = (torch.cat([x[..., part::parts] for part in range(parts)], -1) for x in stored)
            groups = old.unpack().get("group_scale")
            size = None if groups is None else old.shape[2] // groups.shape[2]
            weight = quantize_weight(w.mT, old.scheme, group_size=size)
            state.update({f"{prefix}{name}.{key}": part for key, part in weight.unpack().items() if key != "scheme"})
            state[prefix + name.replace("_proj", "_bias")] = bias

    def extra_repr(self) -> str:
        count, hidden, intermediate = self.down_proj.shape
        schemes = "/".join(dict.fromkeys([self.gate_up_proj.scheme, self.down_proj.scheme]))
        limit = "" if self.swiglu_limit is None else f", swiglu_limit={self.swiglu_limit}"
        gating = ("" if self.activation == "silu" else f", activation={self.activation}") + limit
        return f"num_experts={count}, hidden={hidden}, intermediate={intermediate}, scheme={schemes}{gating}"


def _for_pairs(weight: QuantizedWeight, ids: Tensor) -> QuantizedWeight:
    """The GPU and the CPU read the chosen experts in host memory, unless copying all of them moves fewer bytes."""
    if not isinstance(weight, HostWeight) or torch.compiler.is_compiling():
        return weight
    return weight.copy_to_gpu() if ids.numel() >= _TOKENS_TO_COPY * weight.shape[0] else weight


class SeparateExperts(nn.Module):
    """Experts that `fused_moe` cannot serve, run one at a time. Its children have the names that checkpoints use.

    `activation` is one of `SWIGLUS`, or a module. With a module, an expert may also lack its `gate_proj`.
    """

    _swiglu = "silu"

    def __init__(
        self, layers: Mapping[str, nn.Module], swiglu_limit: float | None, activation: str | nn.Module = "silu"
    ) -> None:
        super().__init__()
        for name, layer in layers.items():
            expert, projection = name.split(".")
            if expert not in self._modules:
                self.add_module(expert, nn.Module())
            self.get_submodule(expert).add_module(projection, layer)
        self.swiglu_limit = swiglu_limit
        self.act_fn = None if isinstance(activation, str) else activation
        if isinstance(activation, str):
            self._swiglu = activation

    @property
    def activation(self) -> str | nn.Module:
        return self._swiglu if self.act_fn is None else self.act_fn

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        by_slot = hidden_states.new_zeros(*top_k_index.shape, hidden_states.shape[-1], dtype=torch.float32)
        for index in top_k_index.unique().tolist():
            expert: Any = self._modules.get(str(index))
            if expert is not None:
                tokens, slots = (top_k_index == index).nonzero(as_tuple=True)
                h = self._activate(expert, hidden_states[tokens])
                by_slot[tokens, slots] = top_k_weights[tokens, slots, None].float() * expert.down_proj(h)
        return by_slot.sum(1).to(hidden_states.dtype)

    def _activate(self, expert: Any, x: Tensor) -> Tensor:
        up = expert.up_proj(x)
        if self.act_fn is None:
            return swiglu(expert.gate_proj(x), up, self.swiglu_limit, self._swiglu)
        h: Tensor = self.act_fn(expert.gate_proj(x)) * up if hasattr(expert, "gate_proj") else self.act_fn(up)
        return h


def swiglu(gate: Tensor, up: Tensor, limit: float | None, activation: str = "silu") -> Tensor:
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return nn.functional.silu(gate) * up if activation == "silu" else gate * (_OAI_ALPHA * gate).sigmoid() * (up + 1)


def expert_layers(count: int, prefix: str) -> Iterator[tuple[str, str, int, int]]:
    """(name, parameter, expert, part) of each layer, as in (prefix + "3.up_proj", "gate_up_proj", 3, 1)."""
    for parameter, projections in PROJECTIONS.items():
        for expert in range(count):
            for part, projection in enumerate(projections):
                yield f"{prefix}{expert}.{projection}", parameter, expert, part


def join_experts(layers: Mapping[str, nn.Module], swiglu_limit: float | None, activation: str = "silu") -> nn.Module:
    """SwiGLU `Experts` of layers with names such as "3.up_proj"; or where they cannot be stacked, `SeparateExperts`."""
    stacked = stack_layers(layers, swiglu_limit=swiglu_limit, activation=activation)
    return stacked or SeparateExperts(layers, swiglu_limit, activation)


def stack_layers(layers: Mapping[str, Any], **options: Any) -> Experts | None:
    """`Experts` with these options, or None if the layers cannot be stacked."""
    if not all(isinstance(layer, Linear) for layer in layers.values()):
        return None
    gate, up, down = (
        [layers[f"{expert}.{name}"] for expert in range(len(layers) // 3)]
        for name in ("gate_proj", "up_proj", "down_proj")
    )
    try:
        gate_up = stack_experts([join_rows(g.weight, u.weight) for g, u in zip(gate, up, strict=True)])
        options |= {"gate_up_bias": _stack_biases(gate, up), "down_bias": _stack_biases(down)}
        return Experts(gate_up, stack_experts([layer.weight for layer in down]), **options)
    except ValueError:  # Their schemes or groups differ, or they are static or in activation order.
        return None


def _stack_biases(*projections: list[Linear]) -> Tensor | None:
    """`[E, N]`, with the projections side by side, and zeros for the layers that have no bias."""
    like = next((layer.bias for layers in projections for layer in layers if layer.bias is not None), None)
    if like is None:
        return None
    rows = ([torch.zeros_like(like) if x.bias is None else x.bias.detach() for x in layers] for layers in projections)
    return torch.cat([torch.stack(biases) for biases in rows], 1)
