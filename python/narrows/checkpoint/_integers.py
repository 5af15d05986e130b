"""Integer weights with 16-bit activations, whose groups may be of any size and in any order."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from narrows._ops.schemes import GROUP_SIZES
from narrows.checkpoint._entries import LazyTensor, LazyWeight
from narrows.checkpoint._layer import StoredLayer, by_channel
from narrows.checkpoint._nibbles import split_nibbles

WORD_BITS = 32
# By bits a code.
WEIGHT_ONLY = {4: "w4a16", 8: "w8a16"}
# Packed fields are offset by half their range, so flipping each one's top bit gives two's complement.
TOP_BITS = {4: -0x78, 8: -0x80}
_LARGEST_GROUP = max(GROUP_SIZES)


def packed_codes(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row of int32 words, as `pack_weight` takes them: two to a byte if it can."""
    if bits == 8 or count % 2:
        return signed_fields(words, bits)[:, :count]
    return _flipped(words, bits).view(torch.uint8)[:, : count // 2]


def signed_fields(words: Tensor, bits: int) -> Tensor:
    """The fields of each row of int32 words, as int8, less half their range."""
    return split_nibbles(_flipped(words, bits), 1) if bits == 4 else _flipped(words, bits)


def _flipped(words: Tensor, bits: int) -> Tensor:
    # The view needs a stride of 1, which `contiguous` does not give to a single column.
    return words.flatten().contiguous().view(torch.int8).view(len(words), -1) ^ TOP_BITS[bits]


def take_group_index(layer: StoredLayer, part: str, columns: int, groups: int, size: int) -> LazyTensor | None:
    """Each column's group, or None if there is none or they are in order. -1 stands for an index never filled in."""
    if part not in layer.unclaimed:
        return None
    stored = layer.take(part, (torch.int32, torch.int64), [(columns,)])
    if stored.remote:
        return stored
    index = stored.read()
    if (index == -1).all() or (index == torch.arange(columns, device=index.device) // size).all():
        return None
    if index.min() < 0 or index.max() >= groups:
        raise ValueError(f"{layer.full_name(part)} must hold group numbers from 0 to {groups - 1}")
    return stored


def read_integers(
    layer: StoredLayer,
    bits: int,
    shape: tuple[int, ...],
    size: int,
    parts: Mapping[str, LazyTensor | None],
    decode: Callable[..., dict[str, Tensor]],
    *,
    is_symmetric: bool,
) -> LazyWeight:
    """A weight in groups of `size` columns, of which the last may be short.

    `decode` gives `values`, `group_scale`, and perhaps `scale` and `zero_point`, as `pack_weight` takes them but for
    the size of the groups. A part named `group_index` passes it by. Weights that are joined or stacked must all have
    zero points or all lack them, so those that are all zero are dropped only from a file that `is_symmetric`.
    """
    columns = shape[1]
    size = min(size, columns)
    fitting = next((side for side in GROUP_SIZES if size % side == 0 and columns % side == 0), None)

    def regroup(group_index: Tensor | None = None, **stored: Tensor) -> dict[str, Tensor]:
        groups = decode(**stored)
        values, scale = groups.pop("values"), groups.pop("scale", None)
        if is_symmetric and "zero_point" in groups and not groups["zero_point"].any():
            del groups["zero_point"]
        if size == columns and "zero_point" not in groups:
            return by_channel(values, groups["group_scale"])
        others = {"values": values, "scale": groups["group_scale"].new_ones(1) if scale is None else scale}
        if group_index is None and fitting is not None:
            repeats = size // fitting
        else:
            in_order = torch.arange(columns, device=values.device) // size
            others["group_index"], repeats = _within_limit(in_order if group_index is None else group_index)
        if repeats > 1:
            count = None if "group_index" in others else columns * repeats // size
            groups = {name: part.repeat_interleave(repeats, 1)[:, :count] for name, part in groups.items()}
        return groups | others

    present = {name: part for name, part in parts.items() if part is not None}
    by_row = size == columns and is_symmetric
    has_group_index = not by_row and ("group_index" in present or fitting is None)
    return layer.weight(
        WEIGHT_ONLY[bits],
        shape,
        present,
        regroup,
        group_size=None if by_row else size if has_group_index else fitting,
        has_group_index=has_group_index,
        has_zero_points=not is_symmetric,
    )


def _within_limit(index: Tensor) -> tuple[Tensor, int]:
    """Cuts every group into as many as the largest needs to fit `pack_weight`. Gives the new index and that number."""
    index = index.long()
    sizes = torch.bincount(index)
    pieces = -(-int(sizes.max()) // _LARGEST_GROUP)
    if pieces == 1:
        return index, 1
    # Where each column lies among the columns of its group.
    place = index.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[index]
    return index * pieces + place // _LARGEST_GROUP, pieces
