"""A model without its weights: which tensors it needs, and what checkpoints call them."""

import copy
import functools
import json
import re
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion
from transformers.initialization import meta_device_safe_creation_ops
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from narrows._hf._replace import takes_bias
from narrows._hf._select import float_weight, is_experts, is_linear
from narrows.checkpoint._entries import layer_of
from narrows.checkpoint._files import CONFIG
from narrows.checkpoint._read import Checkpoint
from narrows.nn._experts import PROJECTIONS, expert_layers

# A config can name a kernel repository on the Hub in either of these.
OWN_KERNELS = {"attn_implementation": None, "experts_implementation": None}
_CAUSAL_MODELS: Any = MODEL_FOR_CAUSAL_LM_MAPPING
_NUMBERED_PROJECTION = re.compile(r"(?<=\d\.)w[123](?=\.\w+$)")
_PROJECTION_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def read_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    """The config of the causal language model in a checkpoint."""
    name, model_type = checkpoint.files.name, checkpoint.config.get("model_type")
    known = isinstance(model_type, str) and model_type in CONFIG_MAPPING
    if not known or CONFIG_MAPPING[str(model_type)] not in _CAUSAL_MODELS:
        raise ValueError(
            f"{name} has the model_type {model_type!r}, which is not a causal language model of transformers; "
            "narrows runs no code from a checkpoint"
        )
    # AutoConfig applies its rules for older configs only to a file, and only to one without a byte-order mark.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(checkpoint.config))
        try:
            config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise ValueError(f"{CONFIG} of {name} is not valid: {error}") from error
    # Of a model that also takes images or sound, the causal LM may be the text part alone.
    if _CAUSAL_MODELS[type(config)].config_class is config.sub_configs.get("text_config"):
        return config.get_text_config()
    return config


def context_length(config: PreTrainedConfig) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    return positions if positions > 0 else sys.maxsize


class MetaModel:
    """A model on the meta device.

    A slot is the model's name for a tensor that a checkpoint may fill: one of its own, the weight of one expert's
    layer as in "mlp.experts.3.up_proj.weight", or a bias that outlier smoothing can add.
    """

    def __init__(self, model_class: Any, config: PreTrainedConfig, dtype: torch.dtype) -> None:
        self.dtype = dtype
        with torch.device("meta"), meta_device_safe_creation_ops():
            self.model = model_class._from_config(copy.deepcopy(config), dtype=dtype, **OWN_KERNELS)
        self.tensors: dict[str, Tensor] = self.model.state_dict()
        self.ties: dict[str, str] = self.model.all_tied_weights_keys
        modules = dict(self.model.named_modules(remove_duplicate=False))
        self.linear_layers = {name: module for name, module in modules.items() if is_linear(module)}
        self.experts = {
            name: list(expert_layers(len(module.down_proj), f"{name}."))
            for name, module in modules.items()
            if is_experts(module)
        }
        self._expert_weights = self._expert_slots()
        weights = {f"{name}.weight": module.weight for name, module in modules.items() if takes_bias(module)}
        biases = {f"{layer_of(slot)}.bias": weight for slot, weight in (weights | self._expert_weights).items()}
        self.added_biases = biases.keys()
        self.shapes = {slot: tuple(tensor.shape) for slot, tensor in (self.tensors | self._expert_weights).items()}
        self.shapes |= {slot: tuple(weight.shape[:1]) for slot, weight in biases.items()}

        transforms = get_model_conversion_mapping(self.model)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self.converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]

    @staticmethod
    def of(checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> "MetaModel":
        config: Any = read_config(checkpoint)
        try:
            return MetaModel(_CAUSAL_MODELS[type(config)], config, dtype or config.dtype or torch.float32)
        except Exception as error:
            raise ValueError(f"{CONFIG} of {checkpoint.files.name} is not valid: {error}") from error

    def locate(self, name: str) -> tuple[str, str | None]:
        """The model's name for a stored tensor, and the pattern of the converter that it has to pass, if any."""
        renamed, _ = rename_source_key(name, self._renamings, [])
        prefix = self.model.base_model_prefix
        spelled_out = _NUMBERED_PROJECTION.sub(lambda match: _PROJECTION_NAMES[match[0]], renamed)
        slot, _ = rename_source_key(spelled_out, [], [], prefix, self.shapes)
        if f"{layer_of(slot)}.weight" in self._expert_weights:
            return slot, None
        slot, pattern = rename_source_key(renamed, [], self.converters, prefix, self.shapes)
        return (name, None) if slot not in self.shapes and name in self.shapes else (slot, pattern)

    def stored_name(self, slot: str) -> str | None:
        """What the architecture's checkpoints call a slot, or None if they hold it in another form."""
        if slot in self.added_biases:
            weight = self._stored_names.get(f"{layer_of(slot)}.weight")
            return weight and f"{layer_of(weight)}.bias"
        return self._stored_names.get(slot)

    def stored_forms(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Some of the model's tensors, renamed, split or joined as its checkpoints hold them."""
        forms: dict[str, Tensor] = revert_weight_conversion(self.model, dict(tensors))
        return forms

    def quantized_shape(self, slot: str) -> tuple[int, ...]:
        layer = self.linear_layers.get(layer_of(slot))
        return self.shapes[slot] if layer is None else tuple(float_weight(layer).shape)

    def without_excused(self, missing: Iterable[str] = (), unused: Iterable[str] = ()) -> set[str]:
        """Drops the tensors that the architecture can do without, or knows to be surplus."""
        report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unused))
        self.model._adjust_missing_and_unexpected_keys(report)
        return {*report.missing_keys, *(name for name in report.unexpected_keys if not self._predicts_ahead(name))}

    def _predicts_ahead(self, name: str) -> bool:
        """Layers past the last one are multi-token prediction heads."""
        layer = re.search(r"\blayers\.(\d+)\.", name)
        count = getattr(self.model.config.get_text_config(), "num_hidden_layers", None)
        return bool(layer and count and int(layer[1]) >= count)

    def _expert_slots(self) -> dict[str, Tensor]:
        slots: dict[str, Tensor] = {}
        for name, layers in self.experts.items():
            one = {key: self.tensors[f"{name}.{key}"][0].chunk(len(parts))[0] for key, parts in PROJECTIONS.items()}
            slots |= {f"{layer}.weight": one[parameter] for layer, parameter, *_ in layers}
        return slots

    @functools.cached_property
    def _stored_names(self) -> dict[str, str]:
        places = {name: self.locate(name) for name in self.stored_forms(self.tensors)}
        return {slot: name for name, (slot, pattern) in places.items() if pattern is None}
