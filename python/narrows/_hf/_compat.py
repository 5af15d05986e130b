"""Everything that narrows takes from transformers' inner modules or private attributes, and every feature probe."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedConfig, StaticCache, cache_utils, core_model_loading
from transformers.cache_utils import CacheLayerMixin as CacheLayerMixin
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps as ConversionOps
from transformers.initialization import meta_device_safe_creation_ops
from transformers.integrations.sdpa_attention import sdpa_attention_forward as sdpa_attention_forward
from transformers.masking_utils import causal_mask_function as causal_mask_function
from transformers.masking_utils import sdpa_mask as sdpa_mask
from transformers.utils.hub import convert_file_size_to_int as convert_file_size_to_int
from transformers.utils.quantization_config import QuantizationConfigMixin as QuantizationConfigMixin

# Loading and saving.

# A config can name a kernel repository on the Hub in either of these. None means transformers' default.
DEFAULT_KERNELS: dict[str, Any] = {"attn_implementation": None, "experts_implementation": None}


def build_on_meta(model_class: Any, config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    with torch.device("meta"), meta_device_safe_creation_ops():
        return model_class._from_config(copy.deepcopy(config), dtype=dtype, **DEFAULT_KERNELS)


def drop_ignored_keys(model: Any, missing: Iterable[str] = (), unexpected: Iterable[str] = ()) -> set[str]:
    """The keys that remain after those that the architecture declares it can do without."""
    report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
    model._adjust_missing_and_unexpected_keys(report)
    return {*report.missing_keys, *report.unexpected_keys}


def has_adapter(model: Any) -> bool:
    """Whether `add_adapter` or `load_adapter` was called, after which `save_pretrained` writes the adapter alone."""
    return bool(model._hf_peft_config_loaded)


def undo_rescaling(model: Any) -> None:
    """RWKV divides some of its weights in place when it first runs, and would do so again after a save and a load."""
    for module in model.modules():
        if getattr(module, "layers_are_rescaled", False):
            training, module.training = module.training, True
            module._rescale_layers()
            module.training = training


def reset_conversions(model: Any) -> None:
    """Makes transformers use the architecture's default conversions, and not those of the last load."""
    vars(model).pop("_weight_conversions", None)


class Conversions:
    """How transformers renames, splits and joins a checkpoint's tensors for one model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, core_model_loading.WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, core_model_loading.WeightConverter)]

    def rename(self, name: str) -> str:
        return core_model_loading.rename_source_key(name, self._renamings, [])[0]

    def fix_prefix(self, key: str, keys: dict[str, Any]) -> str:
        """Adds or removes the base model's prefix, if that gives one of `keys`."""
        return core_model_loading.rename_source_key(key, [], [], self._model.base_model_prefix, keys)[0]

    def match(self, renamed: str) -> tuple[str, str | None]:
        """The first key that a renamed tensor goes to, and the pattern of the converter that takes it there, if any."""
        return core_model_loading.rename_source_key(renamed, [], self._converters)

    def only_transposes(self, pattern: str) -> bool:
        return all(isinstance(op, core_model_loading.Transpose) for op in self._converter(pattern).operations)

    def convert(self, key: str, sources: Iterable[tuple[str, str, Callable[[], Tensor]]]) -> dict[str, Tensor]:
        """The tensors, by key, that come of the `(name, pattern, read)` which `match` sends to `key`."""
        converter: Any = None
        for name, pattern, read in sources:
            converter = converter or copy.deepcopy(self._converter(pattern))
            converter.add_tensor(key, name, pattern, read)
        return dict(converter.convert(key, model=self._model, config=self._model.config))

    def revert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Some of the model's tensors as the architecture's checkpoints hold them."""
        return dict(core_model_loading.revert_weight_conversion(self._model, dict(tensors)))

    def _converter(self, pattern: str) -> Any:
        return next(converter for converter in self._converters if pattern in converter.source_patterns)


# Generation.

# The keyword by which models take their cache. transformers 5.24 renamed it.
CACHE_ARGUMENT = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


def count_kv_cache_layers(model: Any) -> int:
    """The layers of a model's cache, if it can decode from a static cache of keys and values alone. Otherwise 0."""
    if not model._can_compile_fullgraph or getattr(model, "_is_stateful", False) or not model.is_backend_compatible():
        return 0
    layers = StaticCache(model.config, max_cache_len=1).layers
    plain = (cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer)
    return len(layers) if all(type(layer) in plain for layer in layers) else 0


@contextlib.contextmanager
def replace_attention(model: Any, usual: str, implementation: str) -> Iterator[None]:
    """Gives a model's text decoder another registered attention function, if it would use the `usual` one.

    `set_attn_implementation` would visit every module, which takes too long for each step.
    """
    config = model.config.get_text_config()
    original = config._attn_implementation
    config._attn_implementation = implementation if original == usual else original
    try:
        yield
    finally:
        config._attn_implementation = original
