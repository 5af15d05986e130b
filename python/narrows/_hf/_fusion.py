"""Fuses q, k and v, and gate and up, in transformers' modules. The layers keep their names, and are still called."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import textwrap
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrows._hf._mixin import Mixin, mix_in, original_class
from narrows._ops.linear import swiglu_linear
from narrows.nn._fused_linear import Projection, are_fused, drop_product, fuse, joint_product, with_product
from narrows.nn._linear import Linear

_GROUPS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))
_GATED_MLP = "self.down_proj(self.act_fn(self.gate_proj({0})) * self.up_proj({0}))"
_SILU = ("SiLU", "SiLUActivation")


class Group(NamedTuple):
    """Layers that a module calls on its first argument."""

    argument: str
    layers: tuple[str, ...]
    # Whether the module computes _GATED_MLP and nothing else.
    is_gated_mlp: bool


def fuse_projections(model: nn.Module) -> None:
    """Fuses every group of `Projection`s whose weights can be joined."""
    users = Counter(id(module._matrix) for module in model.modules() if isinstance(module, Projection))
    for module in model.modules():
        group = _find_group(module)
        # Joining would copy a weight that is tied to another.
        if group and all(users[id(layer._matrix)] == 1 for layer in _layers(module, group)) and _join(module, group):
            if not isinstance(module, Fused):
                module.register_load_state_dict_post_hook(_join_again)
            mix_in(module, Fused)
            vars(module)["_fused"] = group


class Fused(Mixin):
    """Makes one product for a group before the module's own `forward` runs."""

    _fused: Group

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        layers = _layers(self, self._fused)
        if not are_fused(layers):  # The user has replaced one.
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        x = args[0] if args else kwargs.pop(self._fused.argument)
        if self._fused.is_gated_mlp and _can_fuse_swiglu(self, x):
            return swiglu_linear(joint_product(x, layers), self.down_proj.weight, self.down_proj.bias)
        x = with_product(x, layers)
        try:
            return super().forward(x, *args[1:], **kwargs)  # type: ignore[misc]
        finally:
            drop_product(x)

    def _apply(self: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[misc]
        _join_again(self)
        return self


def _can_fuse_swiglu(mlp: Any, x: Tensor) -> bool:
    """Whether `swiglu_linear` has a fast kernel, and nobody would miss the calls of the modules that it replaces."""
    if not x.is_cuda or x.dtype == torch.float32 or type(mlp.act_fn).__name__ not in _SILU:
        return False
    parts = (mlp.gate_proj, mlp.up_proj, mlp.act_fn, mlp.down_proj)
    is_watched = any(part._forward_pre_hooks or part._forward_hooks or "forward" in vars(part) for part in parts)
    return not is_watched and type(mlp.down_proj) is Linear and mlp.down_proj._scheme != "w8a8_static"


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


def _find_group(module: nn.Module) -> Group | None:
    for names in _GROUPS:
        if all(isinstance(module._modules.get(name), Projection) for name in names):
            forward = original_class(module).forward
            is_stock = "forward" not in vars(module) and forward.__module__.startswith("transformers.models.")
            return _read_group(forward, names) if is_stock else None
    return None


@functools.cache
def _read_group(forward: Callable[..., Any], names: tuple[str, ...]) -> Group | None:
    """The group, if all that the source of `forward` does with the layers is to call them on its first argument.

    Fused layers give the right result for any input. But one that is called alone pays for the whole group, so those
    of an attention that may read an encoder's states, or of one that first transforms its input, are better apart.
    """
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(forward))).body[0]
    except OSError:  # transformers was installed without its source.
        return None
    nodes = list(ast.walk(function))
    _self, argument, *_others = inspect.signature(forward).parameters
    uses = [node for node in nodes if isinstance(node, ast.Attribute) and node.attr in names]
    wanted = {f"self.{name}({argument})" for name in names}
    calls = [node for node in nodes if isinstance(node, ast.Call) and node.func in uses and ast.unparse(node) in wanted]
    if not len(uses) == len(calls) == len(names):
        return None
    writes = (n for n in nodes if isinstance(n, ast.Name) and n.id == argument and isinstance(n.ctx, ast.Store))
    if any(write.lineno < call.lineno for write in writes for call in calls):
        return None
    mlp = _GATED_MLP.format(argument)
    is_gated_mlp = ast.unparse(function.body) in (f"return {mlp}", f"down_proj = {mlp}\nreturn down_proj")
    return Group(argument, names, is_gated_mlp)
