"""Finds a checkpoint's format, and what it holds."""

import warnings
from collections.abc import Iterable
from typing import Any

from narrows.checkpoint._compressed_tensors import CompressedTensorsReader
from narrows.checkpoint._entries import Contents, LazyTensor, some
from narrows.checkpoint._files import CONFIG, Files
from narrows.checkpoint._format import Reader
from narrows.checkpoint._fp8 import Fp8Reader
from narrows.checkpoint._layer import StoredLayer
from narrows.checkpoint._msmodelslim import DESCRIPTION, MsmodelslimReader, find_description
from narrows.checkpoint._tensors import open_tensors

_SETTINGS = "quantization_config"


class Checkpoint:
    """Reads only JSON until `contents` is called, so that a mistake shows before any weight is downloaded."""

    def __init__(self, files: Files) -> None:
        self.files = files
        # The float model's config.
        self.config = files.read_json(CONFIG)
        for key in ("quantize", "transformers_weights"):
            self.config.pop(key, None)
        sections = [self.config, *(section for section in self.config.values() if isinstance(section, dict))]
        found = [section.pop(_SETTINGS, None) for section in sections]
        self._reader = _choose_reader(files, next(filter(None, found), None))

    @property
    def format(self) -> str:
        return self._reader.name

    @property
    def is_quantized(self) -> bool:
        return type(self._reader) is not Reader

    def require_float(self) -> None:
        if self.is_quantized:
            raise ValueError(
                f"{self.files.name} is already quantized, in the {self.format} format, and a scheme needs a float model"
            )

    def contents(self, *, download: bool = True) -> Contents:
        """Reads the headers, and checks the values of scales and zero points in the files that are on this machine.

        A fault in a file raises ValueError. One in a layer is left to the caller, who may not need that layer.
        """
        tensors = open_tensors(self.files, self._reader.weights_file(self.files), download=download)
        contents, unapplied = Contents(), []
        for layer in _layers(tensors):
            try:
                contents.entries |= layer.entries(self._reader.read_layer(layer))
            except ValueError as error:
                contents.faults[layer.name] = str(error)
            unapplied += layer.unapplied
        for name, fault in self._reader.other_faults(tensors).items():
            contents.faults.setdefault(name, fault)
        if unapplied:
            warnings.warn(f"narrows leaves attention and its cache float, and skips {some(unapplied)}", stacklevel=1)
        return contents


def _choose_reader(files: Files, settings: Any) -> Reader:
    if (description := find_description(files)) is not None:
        return MsmodelslimReader(description)
    if settings is None:
        return Reader()
    if not isinstance(settings, dict):
        raise ValueError(f"{_SETTINGS} of {files.name} must be an object, got {settings!r}")
    if "model_quant_type" in settings:
        return MsmodelslimReader(settings)
    method = settings.get("quant_method")
    for reader in (CompressedTensorsReader, Fp8Reader):
        if method == reader.name:
            return reader(settings)
    if method is None:
        raise ValueError(f"{files.lacks(DESCRIPTION)}, and its {_SETTINGS} has no quant_method")
    raise ValueError(
        f"{files.name} has the quant_method {method!r}, and narrows reads only compressed-tensors, fp8 and msmodelslim"
    )


def _layers(tensors: dict[str, LazyTensor]) -> list[StoredLayer]:
    layers: dict[str, dict[str, LazyTensor]] = {}
    for name, tensor in tensors.items():
        # Models recompute their rotary frequencies.
        if not name.endswith("rotary_emb.inv_freq"):
            layer, _, part = name.rpartition(".")
            layers.setdefault(layer, {})[part] = tensor
    return [StoredLayer(name, parts) for name, parts in layers.items()]


def raise_first(problems: Iterable[str]) -> None:
    for problem in problems:
        raise ValueError(problem)
