"""Finds a checkpoint's format, and what it holds."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from narrows.checkpoint._compressed_tensors.reader import CompressedTensorsReader
from narrows.checkpoint._entries import Contents, LazyTensor, Unapplied, layer_of, some
from narrows.checkpoint._files import CONFIG, MODELOPT_CONFIG, Files
from narrows.checkpoint._format import Reader
from narrows.checkpoint._fp8 import FbgemmReader, Fp8Reader, ModelOptReader
from narrows.checkpoint._gpt_oss import GptOssReader
from narrows.checkpoint._gptq_awq import AwqReader, GptqReader
from narrows.checkpoint._json import check_config_size
from narrows.checkpoint._layer import StoredLayer
from narrows.checkpoint._msmodelslim import DESCRIPTION, STATIC_PARTS, MsmodelslimReader, find_description
from narrows.checkpoint._stacked import StackedExperts
from narrows.checkpoint._tensors import INDEX, SINGLE, open_tensors, standard_weights

_SETTINGS = "quantization_config"
# Early compressed-tensors exports use the second.
_SETTINGS_KEYS = (_SETTINGS, "compression_config")
# By quant_method, in lower case and with hyphens.
_READERS: dict[str, Callable[[dict[str, Any]], Reader]] = {
    "compressed-tensors": CompressedTensorsReader,
    "sparseml": CompressedTensorsReader,
    "fp8": Fp8Reader,
    "mxfp8": Fp8Reader,
    "fbgemm-fp8": FbgemmReader,
    "modelopt": ModelOptReader,
    "modelopt-fp4": ModelOptReader,
    "modelopt-mixed": ModelOptReader,
    "mxfp4": GptOssReader,
    "gptq": GptqReader,
    "awq": AwqReader,
}
# narrows scales activations dynamically or not at all, which loses no accuracy, so it skips these in silence.
_INPUT_SCALES = (*STATIC_PARTS, "input_global_scale")
# The formats that may have settings in a file of their own.
_WITH_FILES = (GptqReader, AwqReader)


class Checkpoint:
    """Reads only JSON until `contents` is called, so that a mistake shows before any weight is downloaded."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self._config_version = self._find_config_version()
        # The float model's config.
        self.config = files.read_json(CONFIG)
        self.config.pop("quantize", None)
        self._named_weights = self.config.pop("transformers_weights", None)
        found = [section.pop(key, None) for section in _sections(self.config) for key in _SETTINGS_KEYS]
        check_config_size(f"{CONFIG} of {files.name}", self.config)
        self._reader = _choose_reader(files, next(filter(None, found), None))

    @property
    def format(self) -> str:
        return self._reader.name

    @property
    def is_quantized(self) -> bool:
        return self._reader.has_quantized_layers

    @property
    def declared_scheme(self) -> tuple[str | None, int | None]:
        return self._reader.declared_scheme()

    @property
    def weights_file(self) -> str:
        """The file that holds or lists the weights."""
        return str(self._named_weights or self._reader.weights_file(self.files))

    def require_float(self) -> None:
        if self.is_quantized:
            raise ValueError(
                f"{self.files.name} is already quantized, in the {self.format} format, and a scheme needs a float model"
            )

    def contents(self, *, download: bool = True) -> Contents:
        """Reads the headers, and checks the values of scales and zero points in the files that are on this machine.

        A fault in a file raises ValueError. One in a layer is left to the caller, who may not need that layer.
        """
        contents = self.decode(self.stored_tensors(download=download))
        if skipped := [name for name in contents.unapplied.tensors if name.rpartition(".")[2] not in _INPUT_SCALES]:
            warnings.warn(f"narrows leaves attention and its cache float, and skips {some(skipped)}", stacklevel=1)
        return contents

    def stored_tensors(self, *, download: bool = True) -> dict[str, LazyTensor]:
        tensors = open_tensors(self.files, self.weights_file, download=download)
        # The files are open now, and a later save cannot change what they give.
        if self._find_config_version() != self._config_version:
            raise ValueError(f"a save replaced {self.files.name} while it was being read; load it again")
        return tensors

    def decode(self, tensors: dict[str, LazyTensor], *, whole: bool = True) -> Contents:
        """What tensors in this checkpoint's format stand for: all of a model's, or else those of some layers."""
        sections = [self.config.get("text_config"), *_sections(self.config)]
        sizes = (section.get("hidden_size") for section in sections if isinstance(section, dict))
        experts = StackedExperts(next(filter(None, sizes), None))
        layers = _layers(dict(tensors), self._reader, experts)
        self._reader.prepare(layers)
        contents, unapplied = Contents(), dict[str, LazyTensor]()
        for layer in layers:
            try:
                contents.entries |= experts.split_fused(layer, layer.entries(self._reader.read_layer(layer)))
            except ValueError as error:
                contents.faults[layer.name] = str(error)
            unapplied |= layer.unapplied
        contents.unapplied = Unapplied(unapplied, self.format)
        if whole:
            contents.faults |= {n: f for n, f in self._reader.other_faults(tensors).items() if n not in contents.faults}
            contents.unapplied.settings = self._reader.unapplied_settings(unapplied)
        return contents

    def _find_config_version(self) -> tuple[int, int] | None:
        stat = self.files.local_stat(CONFIG)
        return None if stat is None else (stat.st_ino, stat.st_mtime_ns)


def _sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """A config and those nested in it, such as its text_config, outermost first."""
    sections = [config]
    for section in sections:
        sections += [value for key, value in section.items() if isinstance(value, dict) and key not in _SETTINGS_KEYS]
    return sections


def _choose_reader(files: Files, settings: Any) -> Reader:
    if (description := find_description(files)) is not None:
        return MsmodelslimReader(description)
    if settings is None:
        return _reader_without_settings(files)
    if not isinstance(settings, dict):
        raise ValueError(f"{_SETTINGS} of {files.name} must be an object, got {settings!r:.200}")
    if "model_quant_type" in settings or any(key.endswith(".weight") for key in settings):
        return MsmodelslimReader(settings)
    method = settings.get("quant_method")
    if reader := _READERS.get(str(method).lower().replace("_", "-")):
        own = [kind.settings_file for kind in _WITH_FILES if kind is reader and files.matching(kind.settings_file)]
        return reader(files.read_json(own[0]) | settings if own else settings)
    if method is not None:
        raise ValueError(
            f"{files.name} has the quant_method {method!r}, and narrows reads only compressed-tensors, fp8, "
            "fbgemm_fp8, modelopt, mxfp4, gptq, awq and msmodelslim"
        )
    if settings.keys() & {"quant_algo", "quantization"}:
        return ModelOptReader(settings)
    if settings.keys() & {"config_groups", "sparsity_config", _SETTINGS}:
        return CompressedTensorsReader(settings)
    raise ValueError(f"{files.lacks(DESCRIPTION)}, and its {_SETTINGS} has no quant_method")


def _reader_without_settings(files: Files) -> Reader:
    if files.matching(MODELOPT_CONFIG):
        return ModelOptReader(files.read_json(MODELOPT_CONFIG))
    for kind in _WITH_FILES:
        if files.matching(kind.settings_file) and not _has_float_weights(files):
            return kind(files.read_json(kind.settings_file))
    return Reader()


def _has_float_weights(files: Files) -> bool:
    """A model that was dequantized or fine-tuned may still have the settings file of its quantized ancestor."""
    if not files.matching(f"model{SINGLE}", f"model{INDEX}"):
        return False
    return not any(name.endswith(".qweight") for name in open_tensors(files, standard_weights(files), download=False))


def _layers(tensors: dict[str, LazyTensor], reader: Reader, experts: StackedExperts) -> list[StoredLayer]:
    stacked = reader.take_layers(tensors) + experts.take_layers(tensors)
    layers: dict[str, dict[str, LazyTensor]] = {}
    for name, tensor in tensors.items():
        # Models recompute their rotary frequencies and tables.
        if not name.endswith(("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")):
            layer, _, part = name.rpartition(".")
            layers.setdefault(layer, {})[part] = tensor
    if twice := {layer_of(name) for name in layers} & {layer_of(layer.name) for layer in stacked}:
        raise ValueError(f"the checkpoint holds {some(twice)} both alone and in a stack")
    return [*(StoredLayer(name, parts) for name, parts in layers.items()), *stacked]


def raise_first(problems: Iterable[str]) -> None:
    for problem in problems:
        raise ValueError(problem)
