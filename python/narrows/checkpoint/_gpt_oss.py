"""gpt-oss's format: MXFP4 experts in stacks, with biases, and with gate and up in alternate rows."""

import re
from typing import Any

from torch import Tensor

from narrows.checkpoint._entries import LazyTensor, LazyWeight
from narrows.checkpoint._format import Reader
from narrows.checkpoint._fp4 import MX_GROUP, read_mxfp4
from narrows.checkpoint._layer import FUSED, StoredLayer
from narrows.checkpoint._stacked import MAX_EXPERTS

_CODES = re.compile(rf"(.+)\.({FUSED}|down_proj)_blocks")
_EVERY_ROW = slice(None)
_PROJECTIONS = {
    FUSED: {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)},
    "down_proj": {"down_proj": _EVERY_ROW},
}


class GptOssReader(Reader):
    name = "mxfp4"
    has_quantized_layers = True

    def __init__(self, settings: dict[str, Any]) -> None:
        """The settings only list the float layers, which the tensors show too."""

    def declared_scheme(self) -> tuple[str | None, int | None]:
        return "mxfp4", MX_GROUP

    def take_layers(self, tensors: dict[str, LazyTensor]) -> list[StoredLayer]:
        layers = []
        for match in filter(None, map(_CODES.fullmatch, list(tensors))):
            stack = f"{match[1]}.{match[2]}"
            parts = _take_stack(tensors, stack)
            for expert in range(parts["blocks"].shape[0]):
                for projection, rows in _PROJECTIONS[match[2]].items():
                    pieces = {part: _piece(tensor, expert, rows) for part, tensor in parts.items()}
                    layers.append(StoredLayer(f"{match[1]}.{expert}.{projection}", pieces, stack=stack))
        # An expert's layers follow each other, as in other formats.
        return sorted(layers, key=lambda layer: (layer.stack.rpartition(".")[0], int(layer.name.split(".")[-2])))

    def read_layer(self, layer: StoredLayer) -> LazyWeight | None:
        layer.set_aside_attention_scales()
        return read_mxfp4(layer, "mxfp4", "blocks", "scales") if "blocks" in layer.unclaimed else None


def _take_stack(tensors: dict[str, LazyTensor], stack: str) -> dict[str, LazyTensor]:
    parts = {part: tensors.pop(name) for part in ("blocks", "scales", "bias") if (name := f"{stack}_{part}") in tensors}
    if "scales" not in parts:
        raise ValueError(f"the checkpoint lacks {stack}_scales")
    shape, halves = parts["blocks"].shape, 2 if stack.endswith(FUSED) else 1
    if len(shape) != 4 or 0 in shape or shape[0] > MAX_EXPERTS or shape[1] % halves or shape[3] != MX_GROUP // 2:
        raise ValueError(
            f"{stack}_blocks has shape {shape}, not (experts, {'2 * ' * (halves - 1)}rows, groups, {MX_GROUP // 2}) "
            f"with up to {MAX_EXPERTS} experts"
        )
    for part, expected in (("scales", shape[:3]), ("bias", shape[:2])):
        if part in parts and parts[part].shape != expected:
            raise ValueError(f"{stack}_{part} has shape {parts[part].shape}, not {expected}")
    return parts


def _piece(stack: LazyTensor, expert: int, rows: slice) -> LazyTensor:
    """Some rows of one expert, with the groups of a row of codes joined."""
    rest = (stack.shape[2] * stack.shape[3],) if len(stack.shape) == 4 else stack.shape[2:]
    shape = (len(range(stack.shape[1])[rows]), *rest)

    def read() -> Tensor:
        return stack.rows(expert, expert + 1)[0, rows].reshape(shape).contiguous()

    return LazyTensor(shape, stack.dtype, read, stack.remote)
