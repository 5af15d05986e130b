"""GPTQ's and AWQ's formats, which store a layer transposed, as `qweight`, `qzeros` and `scales`."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from narrows.checkpoint._entries import FLOATS, LazyTensor, LazyWeight
from narrows.checkpoint._files import AWQ_CONFIG, GPTQ_CONFIG, Files
from narrows.checkpoint._format import Reader
from narrows.checkpoint._integers import (
    WEIGHT_ONLY,
    WORD_BITS,
    packed_codes,
    read_integers,
    signed_fields,
    take_group_index,
)
from narrows.checkpoint._layer import StoredLayer
from narrows.checkpoint._tensors import INDEX, SINGLE

# A 1 in each field of a word, by bits a field.
_ONES = {4: 0x11111111, 8: 0x01010101}
_LOW_NIBBLES = 0x0F0F0F0F
# The field of an AWQ word that holds each of its eight rows.
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]


class TransposedReader(Reader):
    has_quantized_layers = True
    # The file that holds the settings too, or in old checkpoints alone.
    settings_file: ClassVar[str]

    def __init__(self, bits: Any, group_size: Any, *, is_symmetric: bool, widths: tuple[int, ...]) -> None:
        if type(bits) is not int or bits not in widths:
            raise ValueError(f"narrows reads {self.name} with {' or '.join(map(str, widths))} bits, got {bits!r:.200}")
        if type(group_size) is not int or not (group_size == -1 or 0 < group_size < 2**31):
            raise ValueError(f"{self.name}'s group_size must be positive or -1, got {group_size!r:.200}")
        self._bits, self._is_symmetric = bits, is_symmetric
        self._group_size = None if group_size == -1 else group_size
        # What each word of `qzeros` holds in a symmetric file.
        self._symmetric_word = _ONES[bits] << (bits - 1)
        self._is_examined = is_symmetric

    def declared_scheme(self) -> tuple[str | None, int | None]:
        return WEIGHT_ONLY[self._bits], self._group_size

    def prepare(self, layers: Sequence[StoredLayer]) -> None:
        """Some tools call every file asymmetric, and zero points cost speed. The first layer usually decides."""
        if not self._is_examined:
            stored = (layer.unclaimed["qzeros"] for layer in layers if "qzeros" in layer.unclaimed)
            self._is_symmetric, self._is_examined = all(map(self._is_centered, stored)), True

    def _is_centered(self, zeros: LazyTensor) -> bool:
        if zeros.remote or zeros.dtype != torch.int32:
            return False
        return bool((zeros.read().long() % 2**WORD_BITS == self._symmetric_word).all())

    def _size_of_groups(self, layer: StoredLayer, columns: int, groups: int) -> int:
        """Some layers may have another size than the settings give."""
        for size in (self._group_size or columns, columns // groups if columns % groups == 0 else 0):
            if size and -(-columns // size) == groups:
                return size
        raise layer.refusal(f"its scales are for {groups} groups, which do not fit its {columns} columns")


class GptqReader(TransposedReader):
    name = "gptq"
    settings_file = GPTQ_CONFIG

    def __init__(self, settings: dict[str, Any]) -> None:
        bits, size = settings.get("bits"), settings.get("group_size", -1)
        super().__init__(bits, size, is_symmetric=bool(settings.get("sym", True)), widths=tuple(WEIGHT_ONLY))
        layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        layout = "marlin" if settings.get("is_marlin_format") else str(layout).lower()
        if layout not in ("gptq", "gptq_v2"):
            raise ValueError(f"GPTQ's checkpoint_format is {layout!r:.200}, and narrows reads only gptq and gptq_v2")
        for key in ("adapter", "rotation"):
            if settings.get(key):
                raise ValueError(f"GPTQ's settings ask for the {key} {settings[key]!r:.200}, which narrows lacks")
        self._is_first_version = layout == "gptq"
        self._is_shuffled = bool(settings.get("desc_act")) and not settings.get("static_groups")
        self._symmetric_word -= _ONES[self._bits] if self._is_first_version else 0
        self._stem = str(settings.get("model_file_base_name") or f"gptq_model-{bits}bit-{size}g")

    def weights_file(self, files: Files) -> str:
        """AutoGPTQ had a name of its own."""
        names = files.matching(f"*{SINGLE}", f"*{INDEX}")
        own = [name for name in (self._stem + INDEX, self._stem + SINGLE) if name in names]
        has_standard = f"model{SINGLE}" in names or f"model{INDEX}" in names
        return own[0] if own and not has_standard else super().weights_file(files)

    def read_layer(self, layer: StoredLayer) -> LazyWeight | None:
        layer.set_aside_attention_scales()
        if not _is_quantized(layer):
            return None
        scales = layer.take("scales", FLOATS)
        groups, rows = scales.shape
        bits = self._bits_of(layer, rows)
        per_word = WORD_BITS // bits
        words = layer.take("qweight", [torch.int32])
        if words.shape[1] != rows:
            raise layer.refusal(f"qweight has shape {words.shape}, but scales has {rows} columns")
        columns = words.shape[0] * per_word
        # GPTQModel pads the last word.
        if (index := layer.unclaimed.get("g_idx")) and index.shape and 0 < columns - index.shape[0] < per_word:
            columns = index.shape[0]
        size = self._size_of_groups(layer, columns, groups)
        if self._is_shuffled and groups > 1 and index is None:
            raise layer.refusal("desc_act shuffles its columns among the groups, and it lacks the g_idx that says how")
        parts = {
            "words": words,
            "scales": scales,
            "zeros": layer.take("qzeros", [torch.int32], [(groups, -(-rows // per_word))]),
            "group_index": take_group_index(layer, "g_idx", columns, groups, size),
        }

        def decode(words: Tensor, scales: Tensor, zeros: Tensor) -> dict[str, Tensor]:
            points = signed_fields(zeros, bits)[:, :rows]
            # A symmetric file that stores the true zero points is of the second version, whatever it is labelled.
            if self._is_first_version and (points.any() or not self._is_symmetric):
                points = signed_fields(zeros + _ONES[bits], bits)[:, :rows]
            codes = packed_codes(words.T.contiguous(), bits, columns)
            return {"values": codes, "group_scale": scales.T, "zero_point": points.T}

        return read_integers(layer, bits, (rows, columns), size, parts, decode, is_symmetric=self._is_symmetric)

    def _bits_of(self, layer: StoredLayer, rows: int) -> int:
        """GPTQModel's `dynamic` setting gives some layers another width, which their zero points show."""
        zeros = layer.unclaimed.get("qzeros")
        if zeros is None or len(zeros.shape) != 2 or zeros.shape[1] == -(-rows * self._bits // WORD_BITS):
            return self._bits
        if (bits := zeros.shape[1] * WORD_BITS / rows) not in WEIGHT_ONLY:
            raise layer.refusal(f"qzeros has shape {zeros.shape}, which is not that of 4 or 8 bits for {rows} rows")
        return int(bits)


class AwqReader(TransposedReader):
    name = "awq"
    settings_file = AWQ_CONFIG

    def __init__(self, settings: dict[str, Any]) -> None:
        bits = settings.get("bits", settings.get("w_bit", 4))
        size = settings.get("group_size", settings.get("q_group_size", 128))
        super().__init__(bits, size, is_symmetric=not settings.get("zero_point", True), widths=(4,))
        self._needs_zeros = not self._is_symmetric
        for key in ("version", "format", "checkpoint_format"):
            if str(settings.get(key) or "gemm").lower() != "gemm":
                raise ValueError(f"AWQ's {key} is {settings[key]!r:.200}, and narrows reads only gemm")
        if str(settings.get("backend")).lower() == "llm-awq":
            raise ValueError("AWQ's backend is 'llm-awq', whose layout narrows does not read")

    def read_layer(self, layer: StoredLayer) -> LazyWeight | None:
        layer.set_aside_attention_scales()
        if layer.unclaimed.keys() == {"scales"}:
            raise layer.refusal("narrows does not support AWQ's scaled activation functions")
        if not _is_quantized(layer):
            return None
        words, scales = layer.take("qweight", [torch.int32]), layer.take("scales", FLOATS)
        (groups, rows), columns = scales.shape, words.shape[0]
        if words.shape[1] * len(_AWQ_FIELDS) != rows or columns % 2:
            raise layer.refusal(f"qweight has shape {words.shape}, which does not fit scales of shape {scales.shape}")
        size = self._size_of_groups(layer, columns, groups)
        parts: dict[str, LazyTensor] = {"words": words, "scales": scales}
        if "qzeros" in layer.unclaimed or self._needs_zeros:
            parts["zeros"] = layer.take("qzeros", [torch.int32], [(groups, words.shape[1])])
        return read_integers(layer, 4, (rows, columns), size, parts, _decode_awq, is_symmetric=self._is_symmetric)


def _is_quantized(layer: StoredLayer) -> bool:
    return bool(layer.unclaimed.keys() & {"qweight", "qzeros", "g_idx"})


def _decode_awq(words: Tensor, scales: Tensor, zeros: Tensor | None = None) -> dict[str, Tensor]:
    # Each byte gets one row's codes for two columns. One set of words holds the even fields, and the other the odd.
    even, odd = words[0::2], words[1::2]
    low = (even & _LOW_NIBBLES) | ((odd << 4) & ~_LOW_NIBBLES)
    high = ((even >> 4) & _LOW_NIBBLES) | (odd & ~_LOW_NIBBLES)
    pairs = torch.stack([low.T, high.T]).contiguous().view(torch.uint8)
    # Byte 2a + b of set h in word w is row 8w + 4b + 2h + a.
    values = pairs.view(2, words.shape[1], -1, 2, 2).permute(1, 4, 0, 3, 2).reshape(scales.shape[1], -1)
    parts = {"values": values ^ 0x88, "group_scale": scales.T}
    if zeros is not None:
        parts["zero_point"] = signed_fields(zeros, 4).view(len(zeros), -1, 8)[..., _AWQ_FIELDS].flatten(1).T
    return parts
