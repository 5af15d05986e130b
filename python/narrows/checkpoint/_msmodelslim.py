"""The format of msmodelslim, Huawei's quantizer for Ascend NPUs. See docs/checkpoints.md."""

import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from narrows._ops.schemes import SCHEMES
from narrows._ops.weight import QuantizedWeight
from narrows.checkpoint._entries import FLOATS, LazyTensor, LazyWeight, layer_of, some
from narrows.checkpoint._files import CONFIG, Files
from narrows.checkpoint._format import Draft, Reader, Writer
from narrows.checkpoint._integers import read_integers
from narrows.checkpoint._layer import FINITE, INT8, ONE_ELEMENT, POSITIVE, ZERO, StoredLayer, by_channel
from narrows.checkpoint._nibbles import join_nibbles, split_nibbles
from narrows.checkpoint._tensors import INDEX, SINGLE, two_checkpoints, whole_checkpoint

DESCRIPTION = "quant_model_description.json"
_OLD_DESCRIPTIONS = "quant_model_description_*.json"
_WEIGHTS = "quant_model_weight*"
FILES = (DESCRIPTION, _OLD_DESCRIPTIONS, _WEIGHTS + SINGLE, _WEIGHTS + INDEX)

_TYPES = {
    "w8a8_dynamic": "W8A8_DYNAMIC",
    "w8a8_static": "W8A8",
    "w4a8_dynamic": "W4A8_DYNAMIC",
    "fp8_per_channel": "WFP8AFP8_DYNAMIC",
    "w8a16": "W8A16",
    "w4a16": "W4A16",
}
# Ascend runs such a layer dynamically for a prompt, and statically, with these tensors, to decode.
_MIXED = "W8A8_MIX"
STATIC_PARTS = ("input_scale", "input_offset", "deq_scale", "quant_bias")
_SCHEMES = {kind: scheme for scheme, kind in _TYPES.items()} | {
    _MIXED: "w8a8_dynamic",
    "W8A8S": "w8a8_static",
    "W8A8FP8_DYNAMIC": "fp8_per_channel",
}
# The KV cache's and attention's own scales.
_UNAPPLIED_TYPES = ("C8", "FAQUANT")
_UNAPPLIED_SETTINGS = ("kv_cache_type", "kv_quant_type", "fa_quant_type", "is_rot_used")
# The weights that transformers writes.
_STANDARD_WEIGHTS = (f"model{SINGLE}", f"model{INDEX}", "pytorch_model.bin", "pytorch_model.bin.index.json")
# A norm's last name, and the names of the layers beside it that read its output.
_ATTENTION_INPUTS = (
    r"\w*(attn|attention)\.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa|w[qkv]|\w*qkv\w*|query_key_value|W_pack|c_attn)"
)
_MLP_INPUTS = r"(mlp|feed_forward|ffn|\w*moe)\.(?!(.*\.)?(down_proj|w2|c_proj|dense_4h_to_h|fc2)$).*"
_NORM_READERS = {
    **dict.fromkeys(("input_layernorm", "attention_norm", "attn_norm", "ln_1"), _ATTENTION_INPUTS),
    **dict.fromkeys(("post_attention_layernorm", "ffn_norm", "ln_2"), _MLP_INPUTS),
    "q_a_layernorm": r"q_b_proj|indexer\.wq_b",
    "kv_a_layernorm": r"kv_b_proj",
}
# Ascend cuts these layers along K, and takes a column of `scale_bias` for each of up to 16 ranks.
_ROW_PARALLEL = ("o_proj", "down_proj", "w2")
_MOST_RANKS = 16


def find_description(files: Files) -> dict[str, Any] | None:
    file = _only(files, DESCRIPTION) or _only(files, _OLD_DESCRIPTIONS)
    return None if file is None else files.read_json(file)


def _only(files: Files, pattern: str) -> str | None:
    found = files.matching(pattern)
    if len(found) > 1:
        raise ValueError(
            f"{files.name} has several files named {pattern}, so it is unclear which to read: {some(found)}"
        )
    return found[0] if found else None


class MsmodelslimReader(Reader):
    name = "msmodelslim"
    has_quantized_layers = True

    def __init__(self, description: dict[str, Any]) -> None:
        if isinstance(metadata := description.get("metadata"), dict) and "quarot" in metadata:
            raise ValueError("the description's metadata asks for quarot rotations at run time, which narrows lacks")
        self._description = description
        self._types = {name: kind.upper() if isinstance(kind, str) else "" for name, kind in description.items()}
        self._norm_faults: dict[str, str] = {}
        self._smoothed: set[str] = set()
        self._has_offsets: bool | None = None

    def declared_scheme(self) -> tuple[str | None, int | None]:
        schemes = [_SCHEMES[kind] for kind in self._types.values() if kind in _SCHEMES]
        return max(sorted(set(schemes)), key=schemes.count, default=None), self._description.get("group_size") or None

    def weights_file(self, files: Files) -> str:
        weights = _only(files, _WEIGHTS + INDEX) or _only(files, _WEIGHTS + SINGLE)
        if weights is None:
            return super().weights_file(files)
        _refuse_other_checkpoints(files, weights)
        return weights

    def prepare(self, layers: Sequence[StoredLayer]) -> None:
        """Old exports wrap a smoothed norm N. Its weight is then N.module.weight, and N.weight may be the original."""
        if self._has_offsets is None:
            weight_only = (layer for layer in layers if _is_weight_only(self._type_of(layer)))
            offsets = filter(None, (layer.unclaimed.get("weight_offset") for layer in weight_only))
            self._has_offsets = any(stored.remote or stored.read().float().any() for stored in offsets)
        by_name = {layer.name: layer for layer in layers}
        for wrapped in (layer for layer in layers if layer.name.endswith(".module")):
            weight, name = wrapped.unclaimed.get("weight"), layer_of(wrapped.name)
            if weight is None or len(weight.shape) != 1:
                continue
            self._smoothed.add(name)
            if name not in by_name:
                wrapped.name = name
                continue
            original = by_name[name].unclaimed.get("weight")
            if original is not None and _differ(original, weight) and (readers := self._float_readers(name, layers)):
                self._norm_faults[name] = (
                    f"cannot load {name}: its weight and module.weight differ, and it is unclear which of them the "
                    f"FLOAT layer {some(readers)} needs"
                )
            by_name[name].unclaimed |= wrapped.unclaimed
            wrapped.unclaimed = {}

    def read_layer(self, layer: StoredLayer) -> LazyWeight | None:
        layer.set_aside_attention_scales()
        for part in list(layer.unclaimed):
            if self._types.get(layer.full_name(part)) in _UNAPPLIED_TYPES:
                layer.set_aside(part)
        kind = self._type_of(layer)
        if kind == "FLOAT":
            return None
        if kind not in _SCHEMES:
            raise layer.refusal(f"its type is {kind}, and narrows supports only FLOAT, {', '.join(_SCHEMES)}")
        if _is_weight_only(kind):
            bits = SCHEMES[_SCHEMES[kind]].weight_bits
            is_packed = bits == 4 and "version" in self._description
            return _read_weight_only(layer, bits, is_packed=is_packed, has_offsets=bool(self._has_offsets))
        layer.skip("weight_offset", "offset", rule=ZERO)
        if kind == _MIXED:
            for part in STATIC_PARTS:
                layer.set_aside(part)
        return _READERS.get(_SCHEMES[kind], _read_dynamic)(layer, _SCHEMES[kind])

    def other_faults(self, tensors: Collection[str]) -> dict[str, str]:
        """A layer would load without a bias, an offset or its group scales, so only the description misses them."""
        absent = [name for name in self._types if name not in tensors and self._must_exist(name)]
        return self._norm_faults | {
            layer_of(name).removesuffix(".module"): f"the checkpoint lacks {name}, which its description lists"
            for name in absent
        }

    def unapplied_settings(self, tensors: Collection[str]) -> dict[str, Any]:
        return {
            key: value
            for key, value in self._description.items()
            if key in tensors or key in _UNAPPLIED_SETTINGS or key.endswith(".quant_type")
        }

    def _type_of(self, layer: StoredLayer) -> str:
        if layer.name in self._smoothed or layer_of(layer.name) in self._smoothed:
            return "FLOAT"
        names = (layer.full_name("weight"), *((layer.stack, f"{layer.stack}.weight") if layer.stack else ()))
        return next((self._types[name] for name in names if name in self._types), "FLOAT")

    def _float_readers(self, norm: str, layers: Sequence[StoredLayer]) -> list[str]:
        parent, _, last = norm.rpartition(".")
        if not any(part.isdigit() for part in parent.split(".")):  # The final norm.
            return [] if self._types.get("lm_head.weight", "FLOAT") != "FLOAT" else ["lm_head"]
        # Any matrix in the block may read a norm whose name says nothing.
        reads = re.compile(rf"{re.escape(parent)}\.(?:{_NORM_READERS.get(last, '.*')})").fullmatch
        return [
            layer.name
            for layer in layers
            if reads(layer.name)
            and any(len(tensor.shape) > 1 for tensor in layer.unclaimed.values())
            and self._type_of(layer) == "FLOAT"
        ]

    def _must_exist(self, name: str) -> bool:
        layer, _, part = name.rpartition(".")
        if name == "lm_head.weight" or layer in self._smoothed:
            return False
        scheme = _SCHEMES.get(self._types.get(f"{layer}.weight", ""))
        if scheme and SCHEMES[scheme].is_static and not layer.endswith(".module"):
            return part == "weight"
        return part in ("weight", "bias", "weight_offset", "weight_scale_second", "weight_offset_second")


def _refuse_other_checkpoints(files: Files, weights: str) -> None:
    """Other programs leave this format's files behind when they save, and so do the tool's own generations."""
    own = whole_checkpoint(files, weights)
    own_stats = [stat for stat in map(files.local_stat, own) if stat is not None]
    for other in files.matching(*_STANDARD_WEIGHTS, _WEIGHTS + SINGLE):
        # The tool copies the float model's index without its shards, and users link one name to another.
        shards = set() if other in own else whole_checkpoint(files, other) - own
        stats = [files.local_stat(shard) for shard in shards]
        rivals = [s for s in stats if s is None or not any(os.path.samestat(s, mine) for mine in own_stats)]
        if other not in _STANDARD_WEIGHTS:
            # Shards that were cut from a single file may lie beside it.
            rivals = [s for s in rivals if s and own_stats and all(s.st_mtime > mine.st_mtime for mine in own_stats)]
        if rivals:
            raise two_checkpoints(files, weights, other)


def _differ(first: LazyTensor, second: LazyTensor) -> bool:
    """By more than their types' rounding. Files that are not here yet are taken on trust."""
    if first.remote or second.remote:
        return False
    return first.shape != second.shape or not torch.allclose(first.read().float(), second.read().float(), rtol=2**-7)


def _read_dynamic(layer: StoredLayer, scheme: str) -> LazyWeight:
    values = layer.take("weight", [torch.float8_e4m3fn if SCHEMES[scheme].is_fp8 else torch.int8])
    scale = layer.take("weight_scale", FLOATS, [(values.shape[0], 1), values.shape[:1], *ONE_ELEMENT], FINITE)
    return layer.weight(scheme, values.shape, {"values": values, "scale": scale}, by_channel)


def _read_w4a8(layer: StoredLayer, scheme: str) -> LazyWeight:
    values = layer.take("weight", [torch.int8])
    stored_rows, columns = values.shape
    shapes = [(2 * stored_rows, 1), (stored_rows, 1), (2 * stored_rows,), (stored_rows,)]
    scale = layer.take("weight_scale", FLOATS, shapes, FINITE)
    rows = scale.shape[0]
    parts = {"values": values, "scale": scale}
    if layer.unclaimed.keys() & {"weight_scale_second", "weight_offset_second"}:
        parts["group_scale"] = layer.take_group_scale("weight_scale_second", rows, columns)
    layer.skip("weight_offset_second", rule=ZERO)
    layer.skip("scale_bias")

    def decode(values: Tensor, **scales: Tensor) -> dict[str, Tensor]:
        return by_channel(values if rows == stored_rows else split_nibbles(values, 0), **scales)

    return layer.weight(scheme, (rows, columns), parts, decode)


def _is_weight_only(kind: str) -> bool:
    return kind in _SCHEMES and SCHEMES[_SCHEMES[kind]].activation_type is None


def _read_weight_only(layer: StoredLayer, bits: int, *, is_packed: bool, has_offsets: bool) -> LazyWeight:
    """The offsets are zero points. Packed codes share a byte along N if there are groups, and otherwise along K."""
    values, scales = layer.take("weight", [torch.int8]), layer.take("weight_scale", FLOATS)
    (rows, groups), columns = scales.shape, values.shape[1]
    is_packed_by_rows = bits == 4 and rows == 2 * values.shape[0]
    if is_packed and groups == 1 and not is_packed_by_rows:
        values, columns = values.viewed_as(torch.uint8), 2 * columns
    if (rows != values.shape[0] and not is_packed_by_rows) or columns % groups:
        raise layer.refusal(f"weight has shape {values.shape}, which does not fit weight_scale's {scales.shape}")
    parts = {"values": values, "scales": scales}
    if has_offsets:
        parts["zero_point"] = layer.take(
            "weight_offset", (*FLOATS, torch.int8, torch.int32, torch.int64), [scales.shape]
        )
    layer.skip("weight_offset", rule=ZERO)

    def decode(values: Tensor, scales: Tensor, **others: Tensor) -> dict[str, Tensor]:
        return {"values": split_nibbles(values, 0) if is_packed_by_rows else values, "group_scale": scales, **others}

    return read_integers(layer, bits, (rows, columns), columns // groups, parts, decode, is_symmetric=not has_offsets)


def _read_static(layer: StoredLayer, scheme: str) -> LazyWeight:
    """Ascend computes (Σ xq·q + quant_bias) · deq_scale, with the zero point's term and the bias in quant_bias."""
    values = layer.take("weight", [torch.int8])
    rows = values.shape[:1]
    input_scale = layer.take("input_scale", FLOATS, ONE_ELEMENT, POSITIVE)
    zero_point = layer.take("input_offset", (*FLOATS, torch.int8, torch.int32), ONE_ELEMENT, INT8)
    product = layer.take("deq_scale", (torch.float32, torch.int64, torch.uint64), [rows], FINITE)
    quant_bias = layer.take("quant_bias", [torch.int32], [rows])
    layer.skip("weight_scale", "bias")

    def read_bias() -> Tensor:
        return (quant_bias.read() + _zero_point_term(values.read(), zero_point.read())).float() * _bits(product.read())

    def decode(product: Tensor, input_scale: Tensor, **others: Tensor) -> dict[str, Tensor]:
        return {"scale": _bits(product) / input_scale.flatten(), "input_scale": input_scale, **others}

    layer.derive_bias(quant_bias, read_bias)
    parts = {"values": values, "product": product, "input_scale": input_scale, "input_zero_point": zero_point}
    return layer.weight(scheme, values.shape, parts, decode)


_READERS = {"w4a8_dynamic": _read_w4a8, "w8a8_static": _read_static}


def _bits(deq_scale: Tensor) -> Tensor:
    """The low half of an int64 deq_scale is the bit pattern of a float32."""
    return deq_scale if deq_scale.is_floating_point() else deq_scale.view(torch.int64).int().view(torch.float32)


def _zero_point_term(values: Tensor, zero_point: Tensor) -> Tensor:
    return zero_point.flatten().long() * values.sum(1, dtype=torch.int32).long()


class MsmodelslimWriter(Writer):
    """Writes the current generation of the format."""

    name = MsmodelslimReader.name
    stem = "quant_model_weights"
    schemes = tuple(_TYPES)

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self._types: dict[str, str] = {}
        self._group_sizes: Counter[int] = Counter()

    def encode(self, layer: str, weight: QuantizedWeight, parts: dict[str, Any]) -> dict[str, Tensor]:
        if SCHEMES[weight.scheme].is_static:
            tensors = self._encode_static(layer, parts)
        elif _is_weight_only(_TYPES[weight.scheme]):
            tensors = self._encode_weight_only(weight, parts)
        else:
            scale = parts["scale"][:, None]
            tensors = {"weight": parts["values"], "weight_scale": scale, "weight_offset": torch.zeros_like(scale)}
            if SCHEMES[weight.scheme].weight_bits == 4:
                tensors |= self._encode_w4a8(layer, weight, parts)
        is_mixed = f"{layer}.deq_scale" in self.draft.unapplied.tensors
        if is_mixed and weight.scheme != _SCHEMES[_MIXED]:
            raise ValueError(f"it was {_MIXED}, whose static scales do not fit a {weight.scheme} weight")
        self._types |= {f"{layer}.{part}": _MIXED if is_mixed else _TYPES[weight.scheme] for part in tensors}
        return tensors

    def omits(self, name: str) -> bool:
        weight = self.draft.entries.get(f"{layer_of(name)}.weight")
        return name in self.draft.added_biases and isinstance(weight, LazyWeight) and SCHEMES[weight.scheme].is_static

    def keeps(self, name: str) -> bool:
        return self.draft.unapplied.format == self.name

    def describe(self) -> dict[str, dict[str, Any]]:
        floats = {name: "FLOAT" for name in self.draft.entries if not self.omits(name)}
        summary = {
            "version": "1.0.0",
            "model_quant_type": Counter(self._types.values() or ["FLOAT"]).most_common(1)[0][0],
            "group_size": max(self._group_sizes, key=self._group_sizes.__getitem__, default=0),
            "metadata": {},
            "optional": {},
        }
        unapplied = self.draft.unapplied.settings if self.draft.unapplied.format == self.name else {}
        return {DESCRIPTION: floats | self._types | summary | unapplied, CONFIG: self.draft.config}

    def _encode_w4a8(self, layer: str, weight: QuantizedWeight, parts: dict[str, Any]) -> dict[str, Tensor]:
        rows, columns = weight.shape
        if rows % 2:
            raise ValueError(f"its rows are packed in pairs, and it has {rows}")
        slices = weight.dequantize().tensor_split(_MOST_RANKS if layer.rpartition(".")[2] in _ROW_PARALLEL else 1, 1)
        tensors = {
            "weight": join_nibbles(parts["values"], 0),
            "scale_bias": 8 * torch.stack([part.sum(1) for part in slices], 1),
        }
        if (group_scale := parts.get("group_scale")) is not None:
            self._group_sizes[columns // group_scale.shape[1]] += 1
            tensors["weight_scale_second"] = group_scale
            tensors["weight_offset_second"] = torch.zeros_like(group_scale, dtype=torch.int64)
        return tensors

    def _encode_weight_only(self, weight: QuantizedWeight, parts: dict[str, Any]) -> dict[str, Tensor]:
        values, scales = parts["values"], parts["scale"][:, None] * parts.get("group_scale", 1)
        if has_groups := scales.shape[1] > 1:
            self._group_sizes[weight.shape[1] // scales.shape[1]] += 1
        if SCHEMES[weight.scheme].weight_bits == 4:
            axis = 0 if has_groups else 1
            if weight.shape[axis] % 2:
                raise ValueError(
                    f"its {('rows', 'columns')[axis]} are packed in pairs, and it has {weight.shape[axis]}"
                )
            values = join_nibbles(values, axis)
        offsets = parts["zero_point"].float() if "zero_point" in parts else torch.zeros_like(scales)
        return {"weight": values, "weight_scale": scales, "weight_offset": offsets}

    def _encode_static(self, layer: str, parts: dict[str, Any]) -> dict[str, Tensor]:
        product = parts["scale"] * parts["input_scale"]
        quant_bias = -_zero_point_term(parts["values"], parts["input_zero_point"]).double()
        if isinstance(bias := self.draft.entries.get(f"{layer}.bias"), LazyTensor):
            wide = bias.read().to(product.device, torch.float64)
            quant_bias += torch.where(wide == 0, 0, wide / product).round()
        if not (quant_bias.abs() < 2**31).all():
            raise ValueError("its bias is too large for the int32 quant_bias")
        is_bfloat16 = (self.draft.config.get("dtype") or self.draft.config.get("torch_dtype")) == "bfloat16"
        return {
            "weight": parts["values"],
            "input_scale": parts["input_scale"].reshape(1),
            "input_offset": parts["input_zero_point"].reshape(1),
            "deq_scale": product if is_bfloat16 else product.view(torch.uint32).long(),
            "quant_bias": quant_bias.int(),
        }
