"""Writes compressed-tensors checkpoints."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from narrows._ops.schemes import SCALE_BLOCK, SCHEMES
from narrows._ops.weight import QuantizedWeight
from narrows.checkpoint._compressed_tensors.groups import GROUPS, NAME, PACKED, Arguments, Group
from narrows.checkpoint._entries import LazyTensor, LazyWeight, layer_of, some
from narrows.checkpoint._files import CONFIG
from narrows.checkpoint._format import Draft, Writer
from narrows.checkpoint._integers import TOP_BITS
from narrows.checkpoint._layer import ATTENTION_SCALES, ATTENTION_ZERO_POINTS, ONE_ELEMENT, block_grid
from narrows.checkpoint._nibbles import join_nibbles

_CODES_A_WORD = 8
_STATIC_FP8 = Arguments("float")


class CompressedTensorsWriter(Writer):
    name = NAME
    stem = "model"
    schemes = tuple(GROUPS)[:6]

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self._layers: dict[Group, list[str]] = {}
        self._input_scales: set[str] = set()
        # A checkpoint with these would load in vLLM and transformers, which drop them, and give wrong results.
        biases = ((name, draft.entries[name]) for name in draft.added_biases)
        if needed := [name for name, bias in biases if isinstance(bias, LazyTensor) and bias.read().any()]:
            raise ValueError(
                f"the {self.name} format cannot hold {some(needed)}, which the architecture lacks; write msmodelslim"
            )

    def encode(self, layer: str, weight: QuantizedWeight, parts: dict[str, Any]) -> dict[str, Tensor]:
        scheme, group, scale = SCHEMES[weight.scheme], GROUPS[weight.scheme], parts["scale"]
        input_scale = self.draft.unapplied.tensors.get(f"{layer}.input_scale")
        if scheme.is_fp8 and not scheme.has_blocks and input_scale and input_scale.shape in ONE_ELEMENT:
            # vLLM runs static experts only with per-tensor scales, which joining gate and up repeated for each row.
            if (scale == scale.flatten()[0]).all():
                group, scale = GROUPS["fp8_per_tensor"], scale.flatten()[0]
            group = group._replace(inputs=_STATIC_FP8)
        if scheme.is_fp8:
            self._input_scales.add(f"{layer}.input_scale")
        if "group_scale" in parts:
            scale = scale[:, None] * parts["group_scale"]
            size = weight.shape[1] // scale.shape[1]
            group = group._replace(weights=group.weights._replace(strategy="group", group_size=size))
        elif scheme.has_blocks:
            scale = _square_blocks(scale, weight.shape)
        else:
            scale = scale[..., None]
        self._layers.setdefault(group, []).append(layer)
        tensors = _pack(parts["values"]) if group.format == PACKED else {"weight": parts["values"]}
        if scheme.is_static:
            tensors["input_scale"] = parts["input_scale"].reshape(1)
            tensors["input_zero_point"] = parts["input_zero_point"].reshape(1).to(torch.int8)
        return tensors | {"weight_scale": scale}

    def omits(self, name: str) -> bool:
        return name in self.draft.added_biases

    def keeps(self, name: str) -> bool:
        return name in self._input_scales or name.rpartition(".")[2] in (*ATTENTION_SCALES, *ATTENTION_ZERO_POINTS)

    def describe(self) -> dict[str, dict[str, Any]]:
        # The commonest group targets the class, and the others name their layers.
        groups = sorted(self._layers, key=lambda group: -len(self._layers[group]))
        targets = [["Linear"], *(self._with_model_names(self._layers[group]) for group in groups[1:])]
        # In vLLM the output head is no Linear.
        if groups and (head := self.draft.head) in self._layers[groups[0]]:
            targets[0] += self._with_model_names([head])
        formats = {group.format for group in groups} or {"dense"}
        settings = {
            "quant_method": self.name,
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {
                f"group_{index}": {
                    "targets": targets[index],
                    "weights": group.weights._asdict(),
                    "input_activations": group.inputs and group.inputs._asdict(),
                    "format": group.format,
                }
                for index, group in enumerate(groups)
            },
            "ignore": self._with_model_names(self._float_layers()),
        }
        return {CONFIG: self.draft.config | {"quantization_config": settings | self._kv_cache_settings()}}

    def _kv_cache_settings(self) -> dict[str, Any]:
        """The other formats' cache scales are for FP8, with one scale a layer."""
        unapplied = self.draft.unapplied
        if unapplied.format == self.name and unapplied.settings:
            return unapplied.settings
        has_scales = any(name.endswith(".k_scale") for name in unapplied.tensors)
        return {"kv_cache_scheme": _STATIC_FP8._asdict()} if has_scales else {}

    def _float_layers(self) -> set[str]:
        """The model's linear layers, tied ones included, and whatever an engine may take for one, such as a router."""
        weights = {layer_of(name): entry for name, entry in self.draft.entries.items() if name.endswith(".weight")}
        layers = {*self.draft.layer_names.values(), *(layer for layer in weights if len(weights[layer].shape) == 2)}
        return {layer for layer in layers if not isinstance(weights.get(layer), LazyWeight)}

    def _with_model_names(self, layers: Collection[str]) -> list[str]:
        """transformers matches the names of its modules, and serving engines match those in the files."""
        stored = set(layers)
        return sorted(stored | {name for name, layer in self.draft.layer_names.items() if layer in stored})


def _pack(codes: Tensor) -> dict[str, Tensor]:
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[1] % _CODES_A_WORD), value=-8)
    words = (join_nibbles(padded, 1) ^ TOP_BITS[4]).view(torch.int32)
    return {"weight_packed": words, "weight_shape": torch.tensor(codes.shape)}


def _square_blocks(scale: Tensor, shape: tuple[int, ...]) -> Tensor:
    """An fp8_block weight that was joined or cut inside a block has a scale for each row."""
    if scale.shape == block_grid(shape):
        return scale
    if not torch.equal(scale[::SCALE_BLOCK].repeat_interleave(SCALE_BLOCK, 0)[: len(scale)], scale):
        raise ValueError(f"its scales change inside a block of {SCALE_BLOCK} rows")
    return scale[::SCALE_BLOCK]
