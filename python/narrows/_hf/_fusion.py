"""Decides which of a model's modules are fused. They keep their names, their children and their states."""

from collections import Counter

from torch import nn

from narrows._hf._experts import route_by_ids
from narrows._hf._fused_block import fuse_blocks
from narrows._hf._fused_group import find_group, fuse_group
from narrows._hf._fusion_table import PRE_NORM_DECODERS
from narrows._hf._mixin import original_class
from narrows.checkpoint._heap import release_freed_memory
from narrows.nn._fused_linear import Projection


def fuse_projections(model: nn.Module) -> None:
    """Fuses every group of `Projection`s whose weights can be joined, and then the blocks around them."""
    users = Counter(id(module._matrix) for module in model.modules() if isinstance(module, Projection))
    for module in model.modules():
        route_by_ids(module)
        group = find_group(module)
        # Joining would copy a weight that is tied to another.
        if group and all(users[id(getattr(module, name)._matrix)] == 1 for name in group.layers):
            fuse_group(module, group)
            release_freed_memory()
    for module in model.modules() if users else ():
        if original_class(module).__name__ in PRE_NORM_DECODERS.values() and "forward" not in vars(module):
            fuse_blocks(module)
