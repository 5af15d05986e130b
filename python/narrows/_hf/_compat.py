"""Everything that narrows takes from transformers' inner modules or private attributes, and every feature probe."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from transformers import GenerationMixin, StaticCache, cache_utils
from transformers.cache_utils import CacheLayerMixin as CacheLayerMixin
from transformers.integrations.sdpa_attention import sdpa_attention_forward as sdpa_attention_forward
from transformers.masking_utils import causal_mask_function as causal_mask_function
from transformers.masking_utils import sdpa_mask as sdpa_mask

# Generation.

# The keyword by which models take their cache. transformers 5.24 renamed it.
CACHE_ARGUMENT = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


def count_kv_cache_layers(model: Any) -> int:
    """The layers of a model's cache, if it can decode from a static cache of keys and values alone. Otherwise 0."""
    if not model._can_compile_fullgraph or model._is_stateful or not model.is_backend_compatible():
        return 0
    layers = StaticCache(model.config, max_cache_len=1).layers
    plain = (cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer)
    return len(layers) if all(type(layer) in plain for layer in layers) else 0


@contextlib.contextmanager
def replace_sdpa(model: Any, implementation: str) -> Iterator[None]:
    """Gives a model's text decoder another registered attention function, if it would use "sdpa".

    `set_attn_implementation` would visit every module, which takes too long for each step.
    """
    config = model.config.get_text_config()
    original = config._attn_implementation
    config._attn_implementation = implementation if original == "sdpa" else original
    try:
        yield
    finally:
        config._attn_implementation = original
