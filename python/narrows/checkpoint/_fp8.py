"""Hugging Face's `fp8` format, in which a layer is quantized exactly when its weight is E4M3."""

from typing import Any

import torch
from torch import Tensor

from narrows._ops.weight import SCALE_BLOCK
from narrows.checkpoint._entries import FLOATS, LazyWeight
from narrows.checkpoint._format import Reader
from narrows.checkpoint._layer import FINITE, ONE_ELEMENT, StoredLayer, block_grid, by_channel


class Fp8Reader(Reader):
    name = "fp8"

    def __init__(self, settings: dict[str, Any]) -> None:
        self._block = settings.get("weight_block_size")

    def read_layer(self, layer: StoredLayer) -> LazyWeight | None:
        layer.skip_with_warning("k_scale", "v_scale", "kv_scale")
        if "weight" not in layer.unclaimed or layer.unclaimed["weight"].dtype != torch.float8_e4m3fn:
            return None
        values = layer.take("weight", [torch.float8_e4m3fn])
        layer.skip("input_scale")
        if self._block is None:
            rows = values.shape[0]
            scale = layer.take("weight_scale", FLOATS, [(rows, 1), (rows,), *ONE_ELEMENT], FINITE)
            parts = {"values": values, "scale": scale}
            if scale.shape in ONE_ELEMENT:
                return layer.weight("fp8_per_tensor", values.shape, parts)
            return layer.weight("fp8_per_channel", values.shape, parts, by_channel)
        if self._block != [SCALE_BLOCK, SCALE_BLOCK]:
            raise layer.refusal(
                f"weight_block_size is {self._block}, and narrows supports only [{SCALE_BLOCK}, {SCALE_BLOCK}]"
            )
        # Despite its name, this scale multiplies the codes.
        types = (*FLOATS, torch.float8_e8m0fnu, torch.uint8)
        scale = layer.take("weight_scale_inv", types, [block_grid(values.shape)], FINITE)
        return layer.weight("fp8_block", values.shape, {"values": values, "scale": scale}, _decode_blocks)


def _decode_blocks(values: Tensor, scale: Tensor) -> dict[str, Tensor]:
    return {"values": values, "scale": scale if scale.dtype in FLOATS else scale.view(torch.float8_e8m0fnu).float()}
