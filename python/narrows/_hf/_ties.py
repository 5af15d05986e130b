"""Ends the tie between a model's output head and its embeddings, once the head has a weight of its own.

Under a config that still tied them, vLLM and transformers would put the embeddings in the head's place.
"""

import copy
from collections.abc import Mapping
from typing import Any

_SETTING = "tie_word_embeddings"


def untie_head(model: Any, head: str) -> None:
    """Changes the model's config in place."""
    ties, key = model.all_tied_weights_keys, f"{head}.weight"
    if tied := [target for target, source in ties.items() if key in (target, source)]:
        _untie(model.config)
        for target in tied:
            del ties[target]


def untied_config(config: Any) -> Any:
    return _untie(copy.deepcopy(config))


def untied_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As `untied_config`, for what config.json holds."""
    text = settings.get("text_config")
    return {**settings, _SETTING: False, **({"text_config": untied_settings(text)} if isinstance(text, dict) else {})}


def _untie(config: Any) -> Any:
    for part in (config, config.get_text_config()):
        setattr(part, _SETTING, False)
    return config
