"""A model without its weights: which tensors it needs, and what checkpoints call them."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from narrows._hf._compat import Conversions, build_on_meta, drop_ignored_keys
from narrows._hf._experts import expert_stacks
from narrows._hf._select import decoder_lists, find_head, float_weight, is_linear, takes_bias
from narrows.checkpoint._entries import layer_of

_NUMBERED_PROJECTION = re.compile(r"(?<=\d\.)w[123](?=\.\w+$)")
_PROJECTION_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
# Multi-token prediction heads: the settings that count them, the layers that only they have, and their names.
_HEAD_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules", "mtp_num_hidden_layers")
_HEAD_LAYERS = {"eh_proj", "enorm", "hnorm", "shared_head"}
# msmodelslim's rot.weight undoes, for the head alone, a rotation that it has folded into the other weights.
_HEAD_NAMES = re.compile(r"(^|\.)mtp(_\w+)?\.|^rot\.weight$")
# Masks and tables that a model computes from its config, and that no tensor of a checkpoint bounds.
_MAX_BUFFER_BYTES = 2**32


class MetaModel:
    """A model on the meta device.

    A key is the model's name for a tensor that a checkpoint may fill: one of its `state_dict()`, the weight or bias of
    one expert's layer as in "mlp.experts.3.up_proj.weight", or a bias that outlier smoothing can add.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.tensors: dict[str, Tensor] = model.state_dict()
        self.ties: dict[str, str] = dict(model.all_tied_weights_keys)
        self.conversions = Conversions(model)
        modules = dict(model.named_modules(remove_duplicate=False))
        self.linear_layers = {name: module for name, module in modules.items() if is_linear(module)}
        self.stacks = {stack.key: stack for name, module in modules.items() for stack in expert_stacks(name, module)}
        self._stack_of = {f"{layer}.weight": stack for stack in self.stacks.values() for layer in stack.layers}

        self.shapes = {key: tuple(tensor.shape) for key, tensor in self.tensors.items()}
        self.shapes |= {key: stack.layer_shape for key, stack in self._stack_of.items()}
        biased = [*(name for name, module in modules.items() if takes_bias(module)), *map(layer_of, self._stack_of)]
        biases = {f"{layer}.bias": self.shapes[f"{layer}.weight"][:1] for layer in biased}
        own = {f"{layer_of(key)}.bias" for key, stack in self._stack_of.items() if stack.has_bias}
        self.added_biases = biases.keys() - own
        self.shapes |= biases

    @staticmethod
    def build(model_class: Any, config: PreTrainedConfig, dtype: torch.dtype, stored: int | None = None) -> MetaModel:
        """`stored` is the number of tensors in the checkpoint. A model that needs far more is not built to its end."""
        with contextlib.nullcontext() if stored is None else _parameter_limit(stored):
            model = build_on_meta(model_class, config, dtype)
        meta = MetaModel(model)
        computed = sum(buffer.nbytes for key, buffer in model.named_buffers() if key not in meta.tensors)
        if computed > _MAX_BUFFER_BYTES:
            raise ValueError(f"it calls for {computed} bytes of masks and tables, and narrows takes at most 4 GiB")
        _check_rotary_dim(model)
        _check_routers(model)
        return meta

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.model.config.dtype
        return dtype

    @property
    def head_tie(self) -> tuple[str, str] | None:
        """The keys of the output head and of the embeddings, in either order, if the config ties them."""
        head = f"{find_head(self.model)}.weight"
        return next((pair for pair in self.ties.items() if head in pair), None)

    def locate(self, name: str) -> tuple[str, str | None]:
        """The key for a stored tensor, and the pattern of the converter that it has to pass, if any."""
        conversions = self.conversions
        renamed = conversions.rename(name)
        spelled_out = _NUMBERED_PROJECTION.sub(lambda match: _PROJECTION_NAMES[match[0]], renamed)
        key = conversions.fix_prefix(spelled_out, self.shapes)
        if f"{layer_of(key)}.weight" in self._stack_of:
            return key, None
        key, pattern = conversions.match(renamed)
        key = conversions.fix_prefix(key, self.shapes)
        # The load plan transposes experts itself.
        if key in self.stacks and pattern is not None and conversions.only_transposes(pattern):
            return key, None
        return (name, None) if key not in self.shapes and name in self.shapes else (key, pattern)

    def stored_name(self, key: str) -> str | None:
        """What the architecture's checkpoints call a key, or None if they hold it in another form."""
        if key in self.added_biases:
            weight = self._stored_names.get(f"{layer_of(key)}.weight")
            return weight and f"{layer_of(weight)}.bias"
        return self._stored_names.get(key)

    def quantized_shape(self, key: str) -> tuple[int, ...]:
        layer = self.linear_layers.get(layer_of(key))
        return self.shapes[key] if layer is None else tuple(float_weight(layer).shape)

    def required(self, missing: Collection[str]) -> set[str]:
        """Those of the `missing` keys that the architecture cannot do without."""
        return drop_ignored_keys(self.model, missing=missing)

    def unexplained(self, unused: Collection[str]) -> set[str]:
        """Those of the `unused` keys that belong to no prediction head, and that the architecture does not expect.

        Some architectures number their prediction heads after their blocks. Any other block beyond the config's depth
        is part of the model, and leaving it out would give wrong logits.
        """
        config = self.model.config.get_text_config()
        counts = (getattr(config, setting, None) for setting in _HEAD_COUNTS)
        declared = max((count for count in counts if isinstance(count, int)), default=0)
        beyond = {key: place for key in unused if (place := self._beyond_depth(key))}
        heads = {offset for offset, part in beyond.values() if offset < declared or part in _HEAD_LAYERS}
        others = [key for key in unused if key not in beyond and not _HEAD_NAMES.search(key)]
        blocks = {key for key, (offset, _) in beyond.items() if offset not in heads}
        return blocks | drop_ignored_keys(self.model, unexpected=others)

    def _beyond_depth(self, key: str) -> tuple[int, str] | None:
        """For a key in a block past the last: 0 for the first such block, and the name of the block's child."""
        if match := re.match(r"(.*?)\.(\d{1,9})\.([^.]*)", key):
            prefix = self.model.base_model_prefix
            for name in (match[1], f"{prefix}.{match[1]}", match[1].removeprefix(f"{prefix}.")):
                if int(match[2]) >= self._depths.get(name, float("inf")):
                    return int(match[2]) - self._depths[name], match[3]
        return None

    @functools.cached_property
    def _depths(self) -> dict[str, int]:
        lists = set(decoder_lists(self.model))
        return {name: len(module) for name, module in self.model.named_modules() if module in lists}

    @functools.cached_property
    def _stored_names(self) -> dict[str, str]:
        places = {name: self.locate(name) for name in self.conversions.revert(self.tensors)}
        return {key: name for name, (key, pattern) in places.items() if pattern is None}


def _check_rotary_dim(model: Any) -> None:
    """A config keeps a setting that its class does not know, and the model then ignores it."""
    config = model.config.get_text_config()
    wanted = None if hasattr(type(config), "rotary_dim") else getattr(config, "rotary_dim", None)
    frequencies = getattr(getattr(model.get_decoder(), "rotary_emb", None), "inv_freq", None) if wanted else None
    if frequencies is not None and 2 * len(frequencies) != wanted:
        raise ValueError(f"its rotary_dim is {wanted}, and transformers' model rotates {2 * len(frequencies)} channels")


def _check_routers(model: nn.Module) -> None:
    for module in model.modules():
        top_k, experts = getattr(module, "top_k", None), getattr(module, "num_experts", None)
        if isinstance(top_k, int) and isinstance(experts, int) and experts > 0 and not 0 < top_k <= experts:
            raise ValueError(f"it sends each token to {top_k} of {experts} experts")


@contextlib.contextmanager
def _parameter_limit(stored: int) -> Iterator[None]:
    """The margin is for tensors that are tied, split on loading, or simply missing, which get better messages later."""
    remaining, thread = 8 * stored + 2000, threading.get_ident()

    def count(*_arguments: object) -> None:
        nonlocal remaining
        if threading.get_ident() == thread and (remaining := remaining - 1) < 0:
            raise ValueError(f"it calls for far more tensors than the {stored} that the checkpoint holds")

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield
