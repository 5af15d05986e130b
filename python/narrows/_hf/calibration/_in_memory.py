"""Calibrates a model that is in memory, for `quantize_model`."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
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
from narrows._hf.models import AdaptedModel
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

    def run(
        self, selection: Selection, groups: Sequence[list[str]], replace: Callable[[list[str], QuantConfig], None]
    ) -> None:
        """Calibrates the model, and then calls `replace` for each group of modules, with what gives their weights.

        Results wait in host memory until the last block is done. Each block's smoothed norms and biases then go in
        together with its layers, so that a failure leaves every block as it was or finished.
        """
        model = self._model
        chosen = {layer for layers in selection.values() for layer in layers}
        calibration = Calibration(model, chosen, self._settings, origin_of(model).unapplied)
        weights: dict[str, QuantizedWeight] = {}
        smoothed: list[dict[str, Tensor]] = []
        attention = model._with_stock_attention() if isinstance(model, AdaptedModel) else contextlib.nullcontext()
        with _evaluating(model), attention:
            for block in calibration.run(self._windows, self._device, lambda x: copy.deepcopy(model.get_submodule(x))):
                weights |= {layer_of(key): x.to("cpu") for key, x in block.items() if not isinstance(x, Tensor)}
                smoothed.append({key: x.to("cpu") for key, x in block.items() if isinstance(x, Tensor)})
        dynamic = self._settings.dynamic
        config = _Calibrated(dynamic.scheme, dynamic.group_size, weights, zero_points=dynamic.zero_points)
        for name, tensors in zip(calibration.blocks, smoothed, strict=True):
            inside = [group for group in groups if group[0].startswith(f"{name}.")]
            groups = [group for group in groups if not group[0].startswith(f"{name}.")]
            with _undone_on_failure(model, chain(*inside), tensors):
                for key, value in tensors.items():
                    # A new tensor, since the old one may be mapped from a file or shared with a copy of the model.
                    parameter = model.get_parameter(key)
                    parameter.data = value.to(parameter.device)
                for group in inside:
                    replace(group, config)
        for group in groups:
            replace(group, config)


@contextlib.contextmanager
def _undone_on_failure(model: nn.Module, module_names: Iterable[str], keys: Iterable[str]) -> Iterator[None]:
    modules = {name: model.get_submodule(name) for name in module_names}
    values = {key: model.get_parameter(key).data for key in keys}
    try:
        yield
    except BaseException:
        for name, module in modules.items():
            model.set_submodule(name, module)
        for key, value in values.items():
            model.get_parameter(key).data = value
        raise


def _load_tokenizer(model: Any) -> Any:
    if not (name := model.config.name_or_path):
        raise ValueError("the model came with no tokenizer files, so pass a `tokenizer` for the calibration text")
    # Where transformers loaded the model, its config has the revision.
    revision = None if Path(name).is_dir() else getattr(model.config, "_commit_hash", None)
    hub = origin_of(model).hub or HubOptions(revision)
    try:
        files = Files(name, hub)
        # A trainer saves its checkpoints in subfolders, and may leave the tokenizer above them.
        if hub.subfolder and not files.matching("tokenizer*"):
            files = Files(name, hub._replace(subfolder=""))
        return load_tokenizer(files, model.config)
    except (ValueError, OSError) as error:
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
