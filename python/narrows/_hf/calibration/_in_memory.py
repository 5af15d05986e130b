"""Calibrates a model that is in memory, for `quantize_model`."""

import contextlib
import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from narrows._devices import resolve_device
from narrows._hf._select import Selection
from narrows._hf.calibration._calibrate import Calibration
from narrows._hf.calibration._settings import Settings
from narrows._hf.calibration._text import Data, calibration_windows
from narrows._hf.loading._origin import origin_of
from narrows._hf.loading._tokenizer import load_tokenizer
from narrows._native import integer
from narrows._ops.quant_config import QuantConfig
from narrows._ops.weight import QuantizedWeight
from narrows.checkpoint._entries import layer_of
from narrows.checkpoint._files import Files, HubOptions


@dataclass
class _Calibrated(QuantConfig):
    """Hands out finished weights by their layers' names, and quantizes any other layer with no data."""

    weights: dict[str, QuantizedWeight]

    def quantize(self, name: str, weight: Tensor) -> QuantizedWeight:
        return self.weights.pop(name).to(weight.device) if name in self.weights else super().quantize(name, weight)


class Calibrator:
    """Takes the arguments of `quantize_model`, checks them and reads the text."""

    def __init__(
        self,
        model: Any,
        scheme: str,
        group_size: int | None,
        data: Data,
        tokenizer: Any,
        tokens: int | None,
        device: torch.device | str | int | None,
        *,
        zero_points: bool,
    ) -> None:
        self._model, self._settings = model, Settings(scheme, group_size, zero_points=zero_points)
        self.dynamic_scheme = self._settings.dynamic.scheme
        if not hasattr(model, "get_decoder"):
            raise ValueError(f"calibration needs a transformers model, got a {type(model).__name__}")
        if tokenizer is None and isinstance(data, str | os.PathLike):
            tokenizer = _load_tokenizer(model)
        limit = None if tokens is None else integer("calibration_tokens", tokens)
        self._windows = calibration_windows(data, tokenizer, model.config, limit)
        self._device = model.device if device is None and model.device.type == "cuda" else resolve_device(device)

    def run(self, selection: Selection) -> QuantConfig:
        """Smooths the model's norms and biases, and returns what gives the weights that go with them.

        Results wait in host memory until the last block is done, so that a failure leaves the model as it was.
        """
        model = self._model
        chosen = {layer for layers in selection.values() for layer in layers}
        calibration = Calibration(model, chosen, self._settings, origin_of(model).unapplied)
        results: dict[str, QuantizedWeight | Tensor] = {}
        with _evaluating(model):
            for block in calibration.run(self._windows, self._device, lambda x: copy.deepcopy(model.get_submodule(x))):
                results |= {key: value.to("cpu") for key, value in block.items()}
        weights = {}
        for key, value in results.items():
            if isinstance(value, Tensor):
                # A new tensor, since the old one may be mapped from a file or shared with a copy of the model.
                parameter = model.get_parameter(key)
                parameter.data = value.to(parameter.device)
            else:
                weights[layer_of(key)] = value
        config = self._settings.dynamic
        return _Calibrated(config.scheme, config.group_size, weights, zero_points=config.zero_points)


def _load_tokenizer(model: Any) -> Any:
    if not (name := model.config.name_or_path):
        raise ValueError("the model came with no tokenizer files, so pass a `tokenizer` for the calibration text")
    # Where transformers loaded the model, its config has the revision.
    revision = None if Path(name).is_dir() else getattr(model.config, "_commit_hash", None)
    try:
        return load_tokenizer(Files(name, origin_of(model).hub or HubOptions(revision)), model.config)
    except ValueError as error:
        raise ValueError(f"{error}, so pass a `tokenizer` for the calibration text") from error


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
