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

from torch import Tensor, nn

from narrows.nn._projection import Projection, are_fused, drop_product, fuse, with_product
from narrows.nn._subclass import Mixin, mix_in, original_class

_GROUPS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))


class Group(NamedTuple):
    """Layers that a module calls on its first argument."""

    argument: str
    layers: tuple[str, ...]


def fuse_projections(model: nn.Module) -> None:
    """Fuses every group of `Projection`s whose weights can be joined."""
    users = Counter(id(module._matrix) for module in model.modules() if isinstance(module, Projection))
    for module in model.modules():
        group = _find_group(module)
        # Joining would copy a weight that is tied to another.
        if group and all(users[id(layer._matrix)] == 1 for layer in _layers(module, group)) and _join(module, group):
            if not isinstance(module, Fused):
                module.register_load_state_dict_post_hook(_join_again)  # type: ignore[no-untyped-call]
            mix_in(module, Fused)
            vars(module)["_fused"] = group


class Fused(Mixin):
    """Makes one product for a group before the module's own `forward` runs."""

    _fused: Group

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        layers = _layers(self, self._fused)
        if not are_fused(layers):  # The user has replaced one.
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        x = with_product(args[0] if args else kwargs.pop(self._fused.argument), layers)
        try:
            return super().forward(x, *args[1:], **kwargs)  # type: ignore[misc]
        finally:
            drop_product(x)

    def _apply(self: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[misc]
        _join_again(self)
        return self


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
    forward = original_class(module).forward
    if "forward" in vars(module) or not forward.__module__.startswith("transformers.models."):
        return None
    for names in _GROUPS:
        if all(isinstance(module._modules.get(name), Projection) for name in names):
            argument = _common_input(forward, names)
            return None if argument is None else Group(argument, names)
    return None


@functools.cache
def _common_input(forward: Callable[..., Any], names: tuple[str, ...]) -> str | None:
    """The name of `forward`'s first argument, if all that its source does with the layers is to call them on that.

    Fused layers give the right result for any input. But one that is called alone pays for the whole group, so those
    of an attention that may read an encoder's states, or of one that first transforms its input, are better apart.
    """
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(forward)))))
    except OSError:  # transformers was installed without its source.
        return None
    _self, argument, *_others = inspect.signature(forward).parameters
    uses = [node for node in nodes if isinstance(node, ast.Attribute) and node.attr in names]
    wanted = {f"self.{name}({argument})" for name in names}
    calls = [node for node in nodes if isinstance(node, ast.Call) and node.func in uses and ast.unparse(node) in wanted]
    if not len(uses) == len(calls) == len(names):
        return None
    writes = (n for n in nodes if isinstance(n, ast.Name) and n.id == argument and isinstance(n.ctx, ast.Store))
    return argument if all(write.lineno >= call.lineno for write in writes for call in calls) else None
