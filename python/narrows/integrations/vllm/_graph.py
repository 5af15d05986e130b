"""Reads and edits the graphs of ATen operators that Inductor gives to its post-grad passes."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg

_aten = torch.ops.aten
_RESHAPES = (
    *(_aten.reshape.default, _aten.view.default, _aten._unsafe_view.default),
    *(_aten.unsqueeze.default, _aten.squeeze.dim, _aten.squeeze.dims),
)


def value(node: Node) -> Tensor:
    """A tensor with the node's shape and type, and no data."""
    fake: Tensor = node.meta["val"]
    return fake


def arguments(node: Node) -> dict[str, Any]:
    """Those of a call of a torch operator, by name and with the defaults."""
    parameters = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def call(graph: Graph, function: Any, *args: Any) -> Node:
    """Adds a node at the graph's insertion point."""
    node = graph.call_function(function, args)
    node.meta["val"] = function(*map_arg(args, value))
    return node


def unpack(node: Node) -> list[Node]:
    return [call(node.graph, operator.getitem, node, index) for index in range(len(node.meta["val"]))]


def are_alike(first: Node, second: Node) -> bool:
    a, b = value(first), value(second)
    return (a.dtype, a.device, a.ndim) == (b.dtype, b.device, b.ndim) and _are_equal(a.shape, b.shape)


def can_reshape_to(node: Node) -> bool:
    """Whether `reshape` can give this node's shape, of which -1 can stand for only one symbolic size."""
    *leading, columns = value(node).shape
    return isinstance(columns, int) and sum(not isinstance(size, int) for size in leading) <= 1


def reshape(node: Node, shape: Sequence[Any]) -> Node:
    if value(node).ndim == len(shape) and _are_equal(value(node).shape, shape):
        return node
    return call(node.graph, _aten.reshape.default, node, [size if isinstance(size, int) else -1 for size in shape])


def as_matrix(node: Node) -> Node:
    return node if value(node).ndim == 2 else reshape(node, (-1, value(node).shape[-1]))


def before_reshapes(node: Node) -> list[Node]:
    """The node, and the nodes with the same rows that it is reshaped from. The one that computes them is last."""
    chain = [node]
    while _is_reshape(chain[-1]):
        chain.append(chain[-1].all_input_nodes[0])
    return chain


def match(pattern: Any, given: Any, inputs: dict[Node, Node]) -> bool:
    """Whether `given` is computed just as `pattern` is in its own graph. Fills in what the pattern's inputs are."""
    if isinstance(pattern, Node):
        if not isinstance(given, Node):
            return False
        if pattern.op == "placeholder":
            return inputs.setdefault(pattern, given) is given
        if given.target != pattern.target or given.kwargs != pattern.kwargs:
            return False
        return match(pattern.args, given.args, inputs)
    if isinstance(pattern, tuple | list):
        is_like = isinstance(given, tuple | list) and len(given) == len(pattern)
        return is_like and all(match(*pair, inputs) for pair in zip(pattern, given, strict=True))
    return bool(pattern == given)


def _is_reshape(node: Node) -> bool:
    if node.target not in (*_RESHAPES, _aten.select.int):
        return False
    before, after = value(node.all_input_nodes[0]), value(node)
    sizes = [(*each.shape[-1:], each.numel()) for each in (before, after)]
    return before.ndim > 0 and after.ndim > 0 and _are_equal(*sizes)


def _are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return statically_known_true(sym_eq(tuple(first), tuple(second)))
