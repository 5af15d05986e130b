"""Fuses q, k and v, and gate and up, in transformers' modules. The layers keep their names, and are still called."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrows._hf._fusion_table import FUSED_CLASSES
from narrows._hf._hooks import is_hooked
from narrows._hf._mixin import Mixin, mix_in, original_class
from narrows._ops.fused_quantize import gated_quantize
from narrows._ops.linear import accepts_quantized, linear
from narrows.nn._fused_linear import (
    Projection,
    are_fused,
    attach_output,
    carried_output,
    detach_output,
    fuse,
    fused_output,
)
from narrows.nn._linear import Linear

_GATE_UP = ("gate_proj", "up_proj")
_GROUPS = (("q_proj", "k_proj", "v_proj"), _GATE_UP, ("w1", "w3"))
_CLASS_NAMES = {name for names in FUSED_CLASSES.values() for name in names}
# As `gated_quantize` names them, by their classes in torch and transformers.
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu", "GELUTanh": "gelu_tanh"}


class Group(NamedTuple):
    """Layers that a module calls on its first argument."""

    argument: str
    layers: tuple[str, ...]
    # The `forward` of the module's class, if it computes `down_proj(act_fn(gate_proj(x)) * up_proj(x))` and no more.
    gated_mlp: Callable[..., Any] | None


def fuse_group(module: nn.Module, group: Group) -> None:
    """Does nothing if the layers' weights cannot be joined."""
    if _join(module, group):
        if not isinstance(module, Fused):
            module.register_load_state_dict_post_hook(_join_again)
        mix_in(module, Fused)
        vars(module)["_fused"] = group


class Fused(Mixin):
    """Runs one GEMM for a group before the module's own `forward` runs."""

    _fused: Group

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (layers := shared_layers(self)):
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        x = args[0] if args else kwargs.pop(self._fused.argument)
        if has_fused_kernels(x) and is_plain_mlp(self):
            return gated_down(self, fused_output(x, layers))
        if carried_output(x, layers[0]) is None:
            x = attach_output(x, layers, fused_output(x, layers))
        try:
            return super().forward(x, *args[1:], **kwargs)  # type: ignore[misc]
        finally:
            detach_output(x)

    def _apply(self: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[misc]
        _join_again(self)
        return self


def has_fused_kernels(x: Tensor) -> bool:
    """Whether `rms_norm_quantize` and `gated_quantize` are fast for such a tensor."""
    return x.is_cuda and x.dtype in (torch.bfloat16, torch.float16)


def shared_layers(module: Any) -> list[Any]:
    """The layers of a module for which one GEMM can stand now, or none."""
    layers = [getattr(module, name) for name in module._fused.layers] if isinstance(module, Fused) else []
    # The user may have replaced a layer. And a hook may write to the input, which the next layer must then see.
    return layers if are_fused(layers) and not any(is_hooked(layer) for layer in layers) else []


def is_plain_mlp(mlp: Any) -> bool:
    """Whether `gated_down` computes what the module does now, and nobody would miss the calls that it replaces."""
    if mlp._fused.gated_mlp is not original_class(mlp).forward or type(mlp.act_fn).__name__ not in _ACTIVATIONS:
        return False
    is_patched = not type(mlp.act_fn).forward.__module__.startswith(("torch.", "transformers."))
    if is_patched or is_hooked(mlp.act_fn) or is_hooked(mlp.down_proj):
        return False
    return type(mlp.gate_proj) is Linear and type(mlp.up_proj) is Linear and type(mlp.down_proj) is Linear


def activation_of(mlp: Any) -> str:
    """Of a plain MLP, as the operators name it."""
    return _ACTIVATIONS[type(mlp.act_fn).__name__]


def gated_down(mlp: Any, gate_up: Tensor) -> Tensor:
    """The rest of a plain MLP after its first GEMM."""
    weight = mlp.down_proj.weight
    if not accepts_quantized(weight):
        gate, up = gate_up.chunk(2, -1)
        return linear(mlp.act_fn(gate) * up, weight, mlp.down_proj.bias)
    quantized = gated_quantize(gate_up, weight.scheme, activation=activation_of(mlp), prefetch=weight)
    return linear(quantized, weight, mlp.down_proj.bias, out_dtype=gate_up.dtype)


def _join_again(module: Any, _keys: object = None) -> None:
    """A layer that moves or loads takes a weight of its own. Pickles refer to this function by name."""
    _join(module, module._fused)


def _join(module: nn.Module, group: Group) -> bool:
    layers = _layers(module, group)
    alike = all(isinstance(layer, Projection) for layer in layers) and len({x.bias is None for x in layers}) == 1
    if alike and not are_fused(layers):
        with contextlib.suppress(ValueError):
            fuse(layers)
    return are_fused(layers)


def _layers(module: nn.Module, group: Group) -> list[Any]:
    return [getattr(module, name) for name in group.layers]


def find_group(module: nn.Module) -> Group | None:
    kind = original_class(module)
    if kind.__name__ not in _CLASS_NAMES or "forward" in vars(module):
        return None
    if not kind.forward.__module__.startswith("transformers.models."):
        return None
    for names in _GROUPS:
        if all(isinstance(module._modules.get(name), Projection) for name in names):
            _self, argument, *_others = inspect.signature(kind.forward).parameters
            is_gated_mlp = names == _GATE_UP and _is_gated_mlp(kind.forward)
            return Group(argument, names, kind.forward if is_gated_mlp else None)
    return None


def _is_gated_mlp(forward: Callable[..., Any]) -> bool:
    """Tries a `forward` on a stand-in that has only the four children, so that a clamp or a scale in it shows."""
    values = torch.tensor([-1e4, -3, -0.5, 0.25, 2, 1e4], dtype=torch.float64, device="cpu")
    gate, up = torch.cartesian_prod(values, values).T[:, None, None]
    mlp = SimpleNamespace(gate_proj=gate.add, up_proj=up.add, act_fn=lambda x: 2 * x, down_proj=lambda x: 3 * x)
    x = torch.ones_like(gate)
    try:
        return torch.equal(forward(mlp, x), 3 * (2 * (gate + x) * (up + x)))
    except AttributeError:
        return False
