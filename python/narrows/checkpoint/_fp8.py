"""FP8 checkpoints in which a layer is quantized exactly when its weight is E4M3.

Hugging Face's `fp8`, FBGEMM's and ModelOpt's differ only in their settings and in what they call the scales.
"""

from typing import Any

import torch
from torch import Tensor

from narrows._ops.schemes import SCALE_BLOCK
from narrows.checkpoint._entries import FLOATS, LazyTensor, LazyWeight
from narrows.checkpoint._format import Reader
from narrows.checkpoint._layer import FINITE, ONE_ELEMENT, StoredLayer, block_grid, by_channel
from narrows.checkpoint._stacked import FUSED

# All of these multiply the codes, the one with "inv" in its name too.
_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
_INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")
_SQUARE = (SCALE_BLOCK, SCALE_BLOCK)
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MIXED_PRECISION")


class Fp8Reader(Reader):
    name = "fp8"
    has_quantized_layers = True

    def __init__(self, settings: dict[str, Any]) -> None:
        self._block = settings.get("weight_block_size")

    def declared_scheme(self) -> tuple[str | None, int | None]:
        return "fp8_per_channel" if self._block is None else "fp8_block", None

    def read_layer(self, layer: StoredLayer) -> LazyWeight | None:
        layer.set_aside_attention_scales()
        weight = layer.unclaimed.get("weight")
        if weight is None:
            return None
        for part in _INPUT_SCALES:
            layer.set_aside(part, layer.full_name("input_scale"))
        layer.skip("input_scale_ub")
        stored = [part for part in _SCALES if part in layer.unclaimed]
        if stored and weight.dtype in (torch.int8, torch.uint8):
            raise layer.refusal("its weight is packed FP4, which narrows does not support")
        if weight.dtype != torch.float8_e4m3fn:
            return None
        values = layer.take("weight", [torch.float8_e4m3fn])
        part = stored[0] if stored else "weight_scale" if self._block is None else "weight_scale_inv"
        if self._block is not None and not is_supported_block(self._block):
            raise layer.refusal(
                f"weight_block_size is {self._block}, and narrows needs a width that is a multiple of {SCALE_BLOCK}"
            )
        shapes = [*channel_shapes(layer, values.shape), *ONE_ELEMENT]
        found = layer.unclaimed[part].shape if stored else ()
        if self._block is None:
            is_block = found not in shapes and len(found) > 1
        else:  # Some layers may have one scale all the same.
            is_block = found == block_grid(values.shape, self._block) or found not in ONE_ELEMENT
        if is_block:
            return read_blocks(layer, values, part, self._block or _SQUARE)
        return read_channels(layer, values, part, shapes)


class FbgemmReader(Fp8Reader):
    name = "fbgemm_fp8"


class ModelOptReader(Fp8Reader):
    name = "modelopt"

    def __init__(self, settings: dict[str, Any]) -> None:
        inner = settings.get("quantization")
        algorithm = (inner if isinstance(inner, dict) else settings).get("quant_algo")
        if algorithm is not None and str(algorithm).upper() not in _MODELOPT_ALGORITHMS:
            raise ValueError(f"ModelOpt's quant_algo is {algorithm!r}, and narrows supports only its FP8 ones")
        super().__init__({})


def is_supported_block(block: Any) -> bool:
    """Whether scales for such blocks can be repeated to give those of `fp8_block`."""
    is_pair = isinstance(block, list | tuple) and [type(side) for side in block] == [int, int]
    return is_pair and 0 < min(block) <= max(block) < 2**31 and block[1] % SCALE_BLOCK == 0


def channel_shapes(layer: StoredLayer, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Scales by row. A stacked expert may instead have one for its gate and one for its up."""
    halves = [(2,), (2, 1)] if layer.stack and layer.name.endswith(FUSED) else []
    return [(shape[0], 1), shape[:1], *halves]


def read_channels(layer: StoredLayer, values: LazyTensor, part: str, shapes: list[tuple[int, ...]]) -> LazyWeight:
    """FP8 with one scale, or one for each row."""
    parts = {"values": values, "scale": _take_scale(layer, part, shapes)}
    if parts["scale"].shape in ONE_ELEMENT:
        return layer.weight("fp8_per_tensor", values.shape, parts)
    return layer.weight("fp8_per_channel", values.shape, parts, by_channel)


def read_blocks(layer: StoredLayer, values: LazyTensor, part: str, block: tuple[int, ...]) -> LazyWeight:
    """Blocks that are no multiple of 128 rows high get a scale for each row."""
    rows, columns = values.shape
    grid = block_grid(values.shape, block)
    shapes = [grid, (grid[0], 1, grid[1], 1)]
    height = block[0]
    if layer.stack and layer.name.endswith(FUSED) and 2 * -(-rows // 2 // height) != grid[0]:
        # The gate and the up may each have begun a new block.
        shapes.append((grid[0] + 1, grid[1]))
    stored = _take_scale(layer, part, shapes)
    parts = 2 if stored.shape[0] != grid[0] else 1
    step = SCALE_BLOCK if height % SCALE_BLOCK == 0 and parts == 1 else 1

    def decode(values: Tensor, scale: Tensor) -> dict[str, Tensor]:
        down = torch.arange(0, rows // parts, step, device=scale.device) // height
        across = torch.arange(0, columns, SCALE_BLOCK, device=scale.device) // block[1]
        return {"values": values, "scale": scale.reshape(parts, -1, grid[1])[:, down][..., across].flatten(0, 1)}

    return layer.weight("fp8_block", values.shape, {"values": values, "scale": stored}, decode)


def _take_scale(layer: StoredLayer, part: str, shapes: list[tuple[int, ...]]) -> LazyTensor:
    """Bytes are E8M0 exponents."""
    layer.skip_zero_point()
    if (stored := layer.unclaimed.get(part)) and stored.dtype in (torch.uint8, torch.float8_e8m0fnu):
        layer.unclaimed[part] = LazyTensor(stored.shape, torch.float32, lambda: _powers(stored.read()), stored.remote)
    return layer.take(part, FLOATS, shapes, FINITE)


def _powers(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()
