"""FP8 checkpoints in which a layer is quantized exactly when its weight is E4M3.

Hugging Face's `fp8`, FBGEMM's and ModelOpt's differ only in their settings and in what they call the scales. Some
of them hold FP4 layers too, whose weights are bytes.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from narrows._ops.schemes import SCALE_BLOCK, SCHEMES
from narrows.checkpoint._entries import FLOATS, LazyTensor, LazyWeight
from narrows.checkpoint._format import Reader
from narrows.checkpoint._fp4 import BYTES, MX_GROUP, NVFP4_GROUP, read_mxfp4, read_nvfp4
from narrows.checkpoint._layer import EXPONENTS, FINITE, ONE_ELEMENT, StoredLayer, block_grid, by_channel, unit_scale

# All of these multiply the codes, the one with "inv" in its name too.
_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
_INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")
_SQUARE = (SCALE_BLOCK, SCALE_BLOCK)
# ModelOpt's values of quant_algo, and the scheme and group size that each declares.
_MODELOPT_ALGORITHMS = {
    "FP8": ("fp8_per_tensor", None),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8_per_channel", None),
    "FP8_PB_WO": ("fp8_block", None),
    "MXFP8": ("fp8_block32", MX_GROUP),
    "NVFP4": ("nvfp4", NVFP4_GROUP),
    "W4A16_NVFP4": ("nvfp4", NVFP4_GROUP),
}
_MODELOPT_MIXED = "MIXED_PRECISION"


class Fp8Reader(Reader):
    name = "fp8"
    has_quantized_layers = True

    def __init__(self, settings: dict[str, Any]) -> None:
        self._block = settings.get("weight_block_size")

    def declared_scheme(self) -> tuple[str | None, int | None]:
        scheme = "fp8_per_channel" if self._block is None else block_scheme(self._block)
        return scheme, MX_GROUP if scheme and SCHEMES[scheme].group_sizes else None

    def read_layer(self, layer: StoredLayer) -> LazyWeight | None:
        layer.set_aside_attention_scales()
        weight = layer.unclaimed.get("weight")
        if weight is None:
            return None
        stored = [part for part in _SCALES if part in layer.unclaimed]
        if stored and weight.dtype in BYTES:
            return self._read_fp4(layer, stored[0])
        for part in _INPUT_SCALES:
            layer.set_aside(part, layer.full_name("input_scale"))
        layer.skip("input_scale_ub")
        if weight.dtype != torch.float8_e4m3fn:
            return None
        values = layer.take("weight", [torch.float8_e4m3fn])
        part = stored[0] if stored else "weight_scale" if self._block is None else "weight_scale_inv"
        if self._block is not None and block_scheme(self._block) is None:
            raise layer.refusal(
                f"weight_block_size is {self._block}, and narrows needs a width that is a multiple of {MX_GROUP}"
            )
        shapes = [*channel_shapes(layer, values.shape), *ONE_ELEMENT]
        found = layer.unclaimed[part].shape if stored else ()
        # Whatever the settings say, a layer may have an E8M0 scale for every 32 elements of a row.
        is_mx = found == block_grid(values.shape, (1, MX_GROUP)) and layer.unclaimed[part].dtype in EXPONENTS
        if is_mx and (found not in shapes or self._block is not None):
            return read_blocks(layer, values, part, (1, MX_GROUP))
        if self._block is None:
            is_block = found not in shapes and len(found) > 1
        else:  # Some layers may have one scale all the same.
            is_block = found == block_grid(values.shape, self._block) or found not in ONE_ELEMENT
        if is_block:
            return read_blocks(layer, values, part, self._block or _SQUARE)
        return read_channels(layer, values, part, shapes)

    def _read_fp4(self, layer: StoredLayer, scales: str) -> LazyWeight:
        """DeepSeek's experts, or in NVIDIA's copies of its models, ModelOpt's."""
        if "weight_scale_2" in layer.unclaimed:
            return read_nvfp4(layer, "weight", "weight_scale_2", divides=False)
        return read_mxfp4(layer, "mxfp4_fp8", "weight", scales)


class FbgemmReader(Fp8Reader):
    name = "fbgemm_fp8"


class ModelOptReader(Fp8Reader):
    name = "modelopt"

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__({})
        inner = settings.get("quantization")
        settings = inner if isinstance(inner, dict) else settings
        self._algorithm = str(settings.get("quant_algo") or "").upper()
        if self._algorithm not in ("", _MODELOPT_MIXED, *_MODELOPT_ALGORITHMS):
            raise ValueError(f"ModelOpt's quant_algo is {settings['quant_algo']!r:.200}, and {_modelopt_choices()}")
        layers = settings.get("quantized_layers")
        self._layer_algorithms = {
            name: str(layer["quant_algo"]).upper()
            for name, layer in (layers.items() if isinstance(layers, dict) else ())
            if isinstance(layer, dict) and layer.get("quant_algo")
        }

    def declared_scheme(self) -> tuple[str | None, int | None]:
        known = Counter(kind for kind in self._layer_algorithms.values() if kind in _MODELOPT_ALGORITHMS)
        algorithm = max(known, key=known.__getitem__, default=self._algorithm)
        return _MODELOPT_ALGORITHMS.get(algorithm) or super().declared_scheme()

    def read_layer(self, layer: StoredLayer) -> LazyWeight | None:
        if (algorithm := self._layer_algorithms.get(layer.name, "FP8")) not in _MODELOPT_ALGORITHMS:
            raise layer.refusal(f"its quant_algo is {algorithm:.200}, and {_modelopt_choices()}")
        if "pre_quant_scale" in layer.unclaimed:
            raise layer.refusal("it has a pre_quant_scale for its input, which narrows does not apply")
        return super().read_layer(layer)

    def _read_fp4(self, layer: StoredLayer, scales: str) -> LazyWeight:
        return read_nvfp4(layer, "weight", "weight_scale_2", divides=False)


def _modelopt_choices() -> str:
    return f"narrows supports only {', '.join(_MODELOPT_ALGORITHMS)} and a {_MODELOPT_MIXED} of them"


def block_scheme(block: Any) -> str | None:
    """The scheme whose scales those of such blocks can be repeated to give."""
    is_pair = isinstance(block, list | tuple) and [type(side) for side in block] == [int, int]
    if not is_pair or not 0 < min(block) <= max(block) < 2**31 or block[1] % MX_GROUP:
        return None
    return "fp8_block32" if block[1] % SCALE_BLOCK else "fp8_block"


def channel_shapes(layer: StoredLayer, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Scales by row. A stacked expert may instead have one for its gate and one for its up."""
    return [(shape[0], 1), shape[:1], *layer.half_shapes]


def read_channels(layer: StoredLayer, values: LazyTensor, part: str, shapes: list[tuple[int, ...]]) -> LazyWeight:
    """FP8 with one scale, or one for each row."""
    parts = {"values": values, "scale": _take_scale(layer, part, shapes)}
    if parts["scale"].shape in ONE_ELEMENT:
        return layer.weight("fp8_per_tensor", values.shape, parts)
    return layer.weight("fp8_per_channel", values.shape, parts, by_channel)


def read_blocks(layer: StoredLayer, values: LazyTensor, part: str, block: tuple[int, ...]) -> LazyWeight:
    """Blocks that are no multiple of 128 rows high get a scale for each row."""
    if block[1] % SCALE_BLOCK:
        return _read_narrow_blocks(layer, values, part, block)
    rows, columns = values.shape
    grid = block_grid(values.shape, block)
    shapes = [grid, (grid[0], 1, grid[1], 1)]
    height = block[0]
    if layer.half_shapes and 2 * -(-rows // 2 // height) != grid[0]:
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


def _read_narrow_blocks(layer: StoredLayer, values: LazyTensor, part: str, block: tuple[int, ...]) -> LazyWeight:
    rows, columns = values.shape
    if columns % MX_GROUP:
        raise layer.refusal(f"its {columns} columns are no multiple of {MX_GROUP}")
    layer.skip_zero_point()
    parts = {
        "values": values,
        "scale": unit_scale(),
        "blocks": layer.take_exponents(part, [block_grid(values.shape, block)]),
    }

    def decode(blocks: Tensor, **others: Tensor) -> dict[str, Tensor]:
        if tuple(block) not in ((1, MX_GROUP), (MX_GROUP, MX_GROUP)):
            down = torch.arange(rows, device=blocks.device) // block[0]
            across = torch.arange(0, columns, MX_GROUP, device=blocks.device) // block[1]
            blocks = blocks.float()[down][:, across]
        return {"group_scale": blocks, **others}

    return layer.weight("fp8_block32", values.shape, parts, decode, group_size=MX_GROUP)


def _take_scale(layer: StoredLayer, part: str, shapes: list[tuple[int, ...]]) -> LazyTensor:
    """Bytes are E8M0 exponents."""
    layer.skip_zero_point()
    if (stored := layer.unclaimed.get(part)) and stored.dtype in EXPONENTS:
        layer.unclaimed[part] = LazyTensor(stored.shape, torch.float32, lambda: _powers(stored.read()), stored.remote)
    return layer.take(part, FLOATS, shapes, FINITE)


def _powers(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()
