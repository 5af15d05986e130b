"""The format of the compressed-tensors library, which vLLM and transformers read. See docs/checkpoints.md."""

import re
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows._ops.weight import GROUP_SIZES, SCALE_BLOCK, QuantizedWeight
from narrows.checkpoint._entries import FLOATS, LazyTensor, LazyWeight, layer_of, some
from narrows.checkpoint._files import CONFIG
from narrows.checkpoint._format import Draft, Reader, Writer
from narrows.checkpoint._layer import (
    FINITE,
    INT8,
    ONE_ELEMENT,
    POSITIVE,
    ZERO,
    StoredLayer,
    block_grid,
    by_channel,
)
from narrows.checkpoint._nibbles import join_nibbles, split_nibbles

_PACKED = "pack-quantized"
_PLAIN = ("int-quantized", "float-quantized", "naive-quantized")
_CODES_A_WORD = 8
# Packed codes are offset by 8, so flipping each one's top bit gives two's complement. 0x88 as an int8.
_TOP_BITS = -0x78


class _Arguments(NamedTuple):
    """How weights or activations are quantized, with the library's field names and defaults."""

    type: str = "int"
    num_bits: int = 8
    strategy: str = "tensor"
    dynamic: bool = False
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[int, ...] | None = None

    @staticmethod
    def parse(given: object) -> "_Arguments | None":
        if not isinstance(given, dict):
            return None
        fields = {name: given[name] for name in _Arguments._fields if given.get(name) is not None}
        if "group_size" in fields:
            fields.setdefault("strategy", "channel" if fields["group_size"] == -1 else "group")
        if fields.get("strategy") != "group":
            fields.pop("group_size", None)
        if isinstance(fields.get("block_structure"), list):
            fields["block_structure"] = tuple(fields["block_structure"])
        return _Arguments(**fields)

    def __str__(self) -> str:
        kind = f"{'dynamic' if self.dynamic else 'static'} {'' if self.symmetric else 'a'}symmetric"
        size = self.group_size or self.block_structure
        return f"{kind} {self.type}{self.num_bits} by {self.strategy}{f' of {size}' if size else ''}"


class _Group(NamedTuple):
    scheme: str
    weights: _Arguments
    inputs: _Arguments
    format: str


_INT8_TOKENS = _Arguments(strategy="token", dynamic=True)
_FP8_TOKENS = _INT8_TOKENS._replace(type="float")
_INT8_CHANNELS = _Arguments(strategy="channel")
# How each scheme is written. Grouped W4A8 changes the weights' strategy.
_GROUPS = {
    group.scheme: group
    for group in (
        _Group("w8a8_dynamic", _INT8_CHANNELS, _INT8_TOKENS, "int-quantized"),
        _Group("w8a8_static", _INT8_CHANNELS, _Arguments(symmetric=False), "int-quantized"),
        _Group("w4a8_dynamic", _Arguments("int", 4, "channel"), _INT8_TOKENS, _PACKED),
        _Group("fp8_per_tensor", _Arguments("float"), _FP8_TOKENS, "float-quantized"),
        _Group("fp8_per_channel", _Arguments("float", 8, "channel"), _FP8_TOKENS, "float-quantized"),
        _Group(
            "fp8_block",
            _Arguments("float", 8, "block", block_structure=(SCALE_BLOCK, SCALE_BLOCK)),
            _FP8_TOKENS._replace(strategy="group", group_size=SCALE_BLOCK),
            "float-quantized",
        ),
    )
}


def _scheme_of(weights: _Arguments, inputs: _Arguments) -> str | None:
    """Reading takes more than is written: one int8 scale for all rows, and FP8 activations of any kind."""
    if weights == _Arguments():
        weights = _INT8_CHANNELS
    elif weights.num_bits == 4 and weights.group_size in GROUP_SIZES:
        weights = weights._replace(strategy="channel", group_size=None)
    if inputs == _Arguments():
        inputs = inputs._replace(symmetric=False)
    for group in _GROUPS.values():
        if weights == group.weights and (inputs == group.inputs or inputs[:2] == group.inputs[:2] == ("float", 8)):
            return group.scheme
    return None


def _parse_group(given: dict[str, Any], default_format: object) -> _Group | str:
    """The group, or what narrows cannot run in it."""
    weights, inputs = _Arguments.parse(given.get("weights")), _Arguments.parse(given.get("input_activations"))
    scheme = _scheme_of(weights, inputs) if weights and inputs else None
    if weights is None or inputs is None or scheme is None:
        return f"weights that are {weights or 'float'} with activations that are {inputs or 'float'}"
    if given.get("output_activations"):
        return "output_activations"
    layout = given.get("format") or default_format
    if layout not in _PLAIN and (layout, scheme) != (_PACKED, "w4a8_dynamic"):
        return f"the format {layout} for {scheme}"
    return _Group(scheme, weights, inputs, str(layout))


class _Patterns:
    """Exact names, `re:` expressions and class names, in the library's order of precedence."""

    def __init__(self, patterns: object) -> None:
        if not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
            raise ValueError(f"targets and ignore in quantization_config must be lists of strings, got {patterns!r}")
        self._names: set[str] = set(patterns)
        try:
            self._expressions = {text: re.compile(text[3:]) for text in sorted(patterns) if text.startswith("re:")}
        except re.error as error:
            raise ValueError(f"quantization_config has the invalid expression {error.pattern!r}: {error}") from None

    def best(self, layer: str) -> str | None:
        """The pattern that decides for a linear layer."""
        if layer in self._names:
            return layer
        matches = (text for text, expression in self._expressions.items() if expression.match(layer))
        return next(matches, "Linear" if "Linear" in self._names else None)


class CompressedTensorsReader(Reader):
    name = "compressed-tensors"

    def __init__(self, settings: dict[str, Any]) -> None:
        for key in ("sparsity_config", "transform_config"):
            if settings.get(key):
                raise ValueError(f"quantization_config has a {key}, which narrows does not support")
        if (status := settings.get("quantization_status")) != "compressed":
            raise ValueError(f"quantization_status is {status!r}, and narrows loads only 'compressed'")
        groups = settings.get("config_groups")
        if not isinstance(groups, dict) or not all(isinstance(group, dict) for group in groups.values()):
            raise ValueError("config_groups in quantization_config must map names to objects")
        self._ignored = _Patterns(settings.get("ignore") or [])
        self._groups = {name: _parse_group(group, settings.get("format")) for name, group in groups.items()}
        for group in groups.values():
            _Patterns(group.get("targets"))
        self._group_names = {target: name for name, group in groups.items() for target in group["targets"]}
        self._targets = _Patterns(list(self._group_names))

    def read_layer(self, layer: StoredLayer) -> LazyWeight | None:
        layer.skip_with_warning("k_scale", "v_scale")
        # Only the model knows a layer's class, so its tensors tell whether a group for `Linear` can apply.
        weight = layer.unclaimed.get("weight")
        if not layer.unclaimed.keys() & {"weight_packed", "weight_scale"} and (not weight or weight.dtype in FLOATS):
            return None
        target = self._targets.best(layer.name)
        if target is None or self._ignored.best(layer.name):
            raise layer.refusal("quantization_config leaves it float, but it has codes or scales")
        group = self._groups[self._group_names[target]]
        if isinstance(group, str):
            raise layer.refusal(f"narrows does not support {group}")
        return _read_layer(layer, group)

    def other_faults(self, tensors: Collection[str]) -> dict[str, str]:
        """A group that quantizes activations alone leaves no mark on the tensors."""
        return {
            name: f"{name} in quantization_config has {group}, which narrows does not support"
            for name, group in self._groups.items()
            if isinstance(group, str)
        }


def _read_layer(layer: StoredLayer, group: _Group) -> LazyWeight:
    if group.format == _PACKED:
        values, shape = _take_packed(layer)
    else:
        values = layer.take("weight", [torch.int8 if group.weights.type == "int" else torch.float8_e4m3fn])
        shape = values.shape
    parts = {"values": values, **_take_scales(layer, group.weights, shape), **_take_inputs(layer, group)}

    def decode(values: Tensor, **others: Tensor) -> dict[str, Tensor]:
        if group.format == _PACKED:
            values = split_nibbles(values.view(torch.int8) ^ _TOP_BITS, 1)[:, : shape[1]]
        if group.scheme in ("fp8_per_tensor", "fp8_block"):
            return {"values": values, **others}
        return by_channel(values, **others)

    return layer.weight(group.scheme, shape, parts, decode)


def _take_packed(layer: StoredLayer) -> tuple[LazyTensor, tuple[int, ...]]:
    words = layer.take("weight_packed", [torch.int32])
    stated = layer.take("weight_shape", (torch.int64, torch.int32), [(2,)])
    rows, columns = (words.shape[0], words.shape[1] * _CODES_A_WORD) if stated.remote else stated.read().tolist()
    if words.shape != (rows, -(-columns // _CODES_A_WORD)):
        raise layer.refusal(f"weight_packed has shape {words.shape}, but weight_shape is {(rows, columns)}")
    return words, (rows, columns)


def _take_scales(layer: StoredLayer, weights: _Arguments, shape: tuple[int, ...]) -> dict[str, LazyTensor]:
    layer.skip("weight_zero_point", rule=ZERO)
    rows, columns = shape
    if weights.group_size is not None:
        group_scale = layer.take_group_scale("weight_scale", rows, columns, [weights.group_size])
        return {"scale": LazyTensor.of(torch.ones(1, dtype=torch.float32, device="cpu")), "group_scale": group_scale}
    shapes = {"tensor": ONE_ELEMENT, "channel": ((rows, 1), (rows,)), "block": (block_grid(shape),)}[weights.strategy]
    return {"scale": layer.take("weight_scale", FLOATS, shapes, FINITE)}


def _take_inputs(layer: StoredLayer, group: _Group) -> dict[str, LazyTensor]:
    parts = {}
    if group.scheme == "w8a8_static":
        parts["input_scale"] = layer.take("input_scale", FLOATS, ONE_ELEMENT, POSITIVE)
        if not group.inputs.symmetric:
            types = (torch.int8, torch.int32, *FLOATS)
            parts["input_zero_point"] = layer.take("input_zero_point", types, ONE_ELEMENT, INT8)
    elif group.inputs.type == "float":
        layer.skip("input_scale")
    layer.skip("input_zero_point", rule=ZERO)
    return parts


class CompressedTensorsWriter(Writer):
    name = CompressedTensorsReader.name
    stem = "model"
    schemes = tuple(_GROUPS)

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self._layers: dict[_Group, list[str]] = {}
        if draft.added_biases:
            warnings.warn(
                f"the architecture has no {some(draft.added_biases)}, so in the {self.name} format other programs "
                "than narrows will drop or refuse them",
                stacklevel=1,
            )

    def encode(self, layer: str, weight: QuantizedWeight, parts: dict[str, Any]) -> dict[str, Tensor]:
        group, scale = _GROUPS[weight.scheme], parts["scale"]
        if "group_scale" in parts:
            scale = scale[:, None] * parts["group_scale"]
            size = weight.shape[1] // scale.shape[1]
            group = group._replace(weights=group.weights._replace(strategy="group", group_size=size))
        elif weight.scheme == "fp8_block":
            scale = _square_blocks(scale, weight.shape)
        else:
            scale = scale[..., None]
        self._layers.setdefault(group, []).append(layer)
        tensors = _pack(parts["values"]) if group.format == _PACKED else {"weight": parts["values"]}
        if weight.scheme == "w8a8_static":
            tensors["input_scale"] = parts["input_scale"].reshape(1)
            tensors["input_zero_point"] = parts["input_zero_point"].reshape(1).to(torch.int8)
        return tensors | {"weight_scale": scale}

    def describe(self) -> dict[str, dict[str, Any]]:
        # The commonest group targets the class, and the others name their layers.
        groups = sorted(self._layers, key=lambda group: -len(self._layers[group]))
        targets = [["Linear"], *(self._with_model_names(self._layers[group]) for group in groups[1:])]
        formats = {group.format for group in groups}
        settings = {
            "quant_method": self.name,
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {
                f"group_{index}": {
                    "targets": targets[index],
                    "weights": group.weights._asdict(),
                    "input_activations": group.inputs._asdict(),
                    "format": group.format,
                }
                for index, group in enumerate(groups)
            },
            "ignore": self._with_model_names(self._float_layers()),
        }
        return {CONFIG: self.draft.config | {"quantization_config": settings}}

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
    words = (join_nibbles(padded, 1) ^ _TOP_BITS).view(torch.int32)
    return {"weight_packed": words, "weight_shape": torch.tensor(codes.shape)}


def _square_blocks(scale: Tensor, shape: tuple[int, ...]) -> Tensor:
    """An fp8_block weight that was joined or cut inside a block has a scale for each row."""
    if scale.shape == block_grid(shape):
        return scale
    if not torch.equal(scale[::SCALE_BLOCK].repeat_interleave(SCALE_BLOCK, 0)[: len(scale)], scale):
        raise ValueError(f"its scales change inside a block of {SCALE_BLOCK} rows")
    return scale[::SCALE_BLOCK]
