"""Presents quantized experts that are stored stacked, as 3-D tensors, as if they were stored one by one."""

import re
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from narrows._ops.weight import QuantizedWeight
from narrows.checkpoint._entries import Entries, Latest, LazyTensor, LazyWeight, layer_of
from narrows.checkpoint._layer import CODE_TYPES, FUSED, StoredLayer

MAX_EXPERTS = 2**14
# GraniteMoE has names of its own.
_RENAMED = {"input_linear": FUSED, "output_linear": "down_proj"}
# `experts.down_proj` or `experts.down_proj.weight`, and with it `experts.down_proj_scale` or the like.
_NAME = re.compile(r"(.+)\.((?:gate_up|gate|up|down)_proj|(?:in|out)put_linear)(?:[._](\w+))?")
_CODES = ("weight", "weight_packed")


class StackedExperts:
    def __init__(self, hidden_size: object) -> None:
        self._hidden_size = hidden_size
        self._fused: Latest[QuantizedWeight] = Latest()

    def take_layers(self, tensors: dict[str, LazyTensor]) -> list[StoredLayer]:
        """Removes the quantized stacks from `tensors`, and returns each expert's layers. Gate and up may be one."""
        blocks: dict[str, dict[str, dict[str, str]]] = {}
        for name in tensors:
            if match := _NAME.fullmatch(name):
                blocks.setdefault(match[1], {}).setdefault(match[2], {})[match[3] or "weight"] = name
        layers = []
        for block, names in blocks.items():
            stacks = {stored: {part: tensors[n] for part, n in parts.items()} for stored, parts in names.items()}
            if any(map(_is_quantized_stack, stacks.values())):
                layers += self._layers(block, {stored: parts for stored, parts in stacks.items() if _shape(parts)})
                for name in (n for stored in names if _shape(stacks[stored]) for n in names[stored].values()):
                    del tensors[name]
        return layers

    def split_fused(self, layer: StoredLayer, entries: Entries) -> Entries:
        """Cuts the entries of a layer from `take_layers` in two if it is both gate and up. The gate comes first."""
        if not layer.stack or not layer.name.endswith(FUSED):
            return entries
        layer.unapplied = {half: tensor for name, tensor in layer.unapplied.items() for half in _halves(name)}
        return {half: self._half(entry, i) for name, entry in entries.items() for i, half in enumerate(_halves(name))}

    def _half(self, whole: LazyTensor | LazyWeight, index: int) -> LazyTensor | LazyWeight:
        shape = (whole.shape[0] // 2, *whole.shape[1:])
        if isinstance(whole, LazyTensor):
            return LazyTensor(shape, whole.dtype, lambda: whole.read().chunk(2)[index], whole.remote)

        def read(device: torch.device) -> QuantizedWeight:
            return self._fused.get((whole, device), partial(whole.read, device)).shard("column", index, 2)

        return replace(whole, shape=shape, read=read, nbytes=whole.nbytes // 2)

    def _layers(self, block: str, stacks: dict[str, dict[str, LazyTensor]]) -> list[StoredLayer]:
        shapes = {_RENAMED.get(stored, stored): _shape(parts) for stored, parts in stacks.items()}
        count = next(iter(shapes.values()))[0]
        if count > MAX_EXPERTS or any(shape[0] != count or 0 in shape for shape in shapes.values()):
            raise ValueError(f"the experts in {block} must be stacks of one size, up to {MAX_EXPERTS}, got {shapes}")
        if any("bias" in parts for parts in stacks.values()):
            # gpt-oss has these, and its gate and up rows alternate, which only its own format tells.
            raise ValueError(f"narrows does not support the stacked quantized experts with biases in {block}")
        is_packed = any("weight_packed" in parts for parts in stacks.values())
        is_fp4 = any(parts["weight"].dtype == torch.uint8 for parts in stacks.values() if "weight" in parts)
        transposed = not is_packed and self._is_transposed(block, shapes, 2 if is_fp4 else 1)
        experts = block if block.endswith("experts") else f"{block}.experts"
        layers = []
        for expert in range(count):
            for stored, parts in stacks.items():
                rows = _shape(parts)[2 if transposed else 1]
                pieces = {
                    "weight_scale" if part == "scale" else "weight_scale_inv" if part == "scale_inv" else part: (
                        _piece(part, tensor, expert, count, rows if transposed else None)
                    )
                    for part, tensor in parts.items()
                }
                name = f"{experts}.{expert}.{_RENAMED.get(stored, stored)}"
                layers.append(StoredLayer(name, pieces, stack=f"{block}.{stored}"))
        return layers

    def _is_transposed(self, block: str, shapes: dict[str, tuple[int, ...]], per_byte: int) -> bool:
        """Whether a matrix is stored as `[K, N]`, as in Llama 4 and Qwen3-VL. `per_byte` codes along K share a byte."""
        down = shapes.get("down_proj", ())[1:]
        if down and FUSED in shapes:
            # [2I, H] with [H, I], or [H, 2I] with [I, H]: no sizes fit both.
            if shapes[FUSED][1:] == (2 * per_byte * down[1], down[0] // per_byte):
                return False
            if shapes[FUSED][1:] == (down[1] // per_byte, 2 * per_byte * down[0]):
                return True
        elif down and "up_proj" in shapes:
            return down[0] != self._hidden_size and down[1] == self._hidden_size
        raise ValueError(f"the experts in {block} lack a down_proj that fits an up_proj or a {FUSED}, got {shapes}")


def _piece(part: str, stack: LazyTensor, expert: int, count: int, rows: int | None) -> LazyTensor:
    """One expert's share of any tensor. `rows` is N for a transposed stack, and otherwise None."""
    if part == "weight_shape" and stack.shape == (3,):
        return LazyTensor((2,), stack.dtype, lambda: stack.read()[1:], stack.remote)
    if stack.shape[:1] != (count,):  # All the experts share it.
        return stack
    shape = stack.shape[1:]
    # FBGEMM keeps a column of scales as it is beside transposed codes.
    flip = rows is not None and len(shape) == 2 and (part in _CODES or shape != (rows, 1))

    def read() -> Tensor:
        piece = stack.rows(expert, expert + 1)[0]
        return piece.T.clone(memory_format=torch.contiguous_format) if flip else piece

    return LazyTensor(shape[::-1] if flip else shape, stack.dtype, read, stack.remote)


def _halves(name: str) -> list[str]:
    """The names that a tensor of a fused layer has in the gate and in the up."""
    layer, _, part = name.rpartition(".")
    return [f"{layer_of(layer)}.{half}.{part}" for half in ("gate_proj", "up_proj")]


def _shape(parts: dict[str, LazyTensor]) -> tuple[int, ...]:
    """Of a stack's codes or floats, and empty for what is no stack."""
    return next((parts[part].shape for part in _CODES if part in parts and len(parts[part].shape) == 3), ())


def _is_quantized_stack(parts: dict[str, LazyTensor]) -> bool:
    return bool(_shape(parts)) and ("weight_packed" in parts or parts["weight"].dtype in (*CODE_TYPES, torch.uint8))
