"""Turns a checkpoint's JSON files into transformers' configs, and finds the class of its model."""

import json
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig

from narrows._hf.models import own_loader
from narrows.checkpoint._files import CONFIG, GENERATION_CONFIG, Files
from narrows.checkpoint._read import Checkpoint

_CAUSAL_MODELS: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
_MULTIMODAL_MODELS: Any = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING

_MAX_LAYERS = 1024
_MAX_EXPERTS = 4096
_MAX_EXPERTS_IN_ALL = 2**17
# transformers loops over these counts while it reads a config or builds a model, by the names of their settings.
_LIMITS = {
    re.compile(
        r"(num|n|encoder|decoder)_(\w+_)?(layers?|blocks|stages)|depths?|\w_cycles|attention_types|hybrid_\w*pattern"
    ): _MAX_LAYERS,
    re.compile(r"(\w+_)?(num|n)_(\w+_)?experts?"): _MAX_EXPERTS,
    re.compile(r"(\w+_)?(num|n)_(\w+_)?heads?"): 4096,
    re.compile(r"num_labels"): 2**15,
}
# The JSON types of the generation settings that transformers takes on trust.
_GENERATION_TYPES: dict[re.Pattern[str], tuple[type, ...]] = {
    re.compile(r"\w+_token_id|(max|min)_(length|new_tokens)|top_k|num_(beams|return_sequences)|\w+_ngram_size"): (int,),
    re.compile(r"temperature|(top|min|typical)_p|\w+tion_penalty|length_penalty|max_time"): (int, float),
    re.compile(r"do_sample|use_cache"): (bool, int),
}


def read_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    own = own_loader(checkpoint)
    return own.read_config(checkpoint) if own else parse_config(checkpoint.config, checkpoint.files.name)


def parse_config(settings: Mapping[str, Any], name: str) -> PreTrainedConfig:
    """The config of a causal or multimodal language model. `name` is the checkpoint's, for messages."""
    _check_counts(settings, name)
    model_type = _model_type(settings)
    if model_type is None or not _classes_of(CONFIG_MAPPING[model_type]):
        raise ValueError(
            f"{name} has the model_type {settings.get('model_type')!r}, which is not a causal language model of "
            f"transformers {transformers.__version__}; narrows runs no code from a checkpoint"
        )
    # AutoConfig applies its rules for older configs only to a file, and only to one without a byte-order mark.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps({**settings, "model_type": model_type}))
        try:
            config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            repair_config(config)
            _check_windows(config.get_text_config())
        except Exception as error:
            raise ValueError(f"{CONFIG} of {name} is not valid: {error}") from error
    return config


def model_classes(config: PreTrainedConfig) -> list[tuple[Any, PreTrainedConfig]]:
    """The class and the config of the whole model, and then of its text part if that is a model of its own."""
    classes = _classes_of(type(config))
    if config.is_encoder_decoder and type(config) not in _CAUSAL_MODELS:
        raise ValueError("it is that of an encoder-decoder model, and narrows loads only decoders")
    is_text = [each.config_class is config.sub_configs.get("text_config") for each in classes]
    return [(each, config.get_text_config() if text else config) for each, text in zip(classes, is_text, strict=True)]


def repair_config(config: Any) -> None:
    """Applies the settings of published configs that the oldest supported transformers reads past."""
    config = config.get_text_config()
    if config.model_type == "minimax_m2" and getattr(config, "rotary_dim", None):
        config.rope_parameters.setdefault("partial_rotary_factor", config.rotary_dim / config.head_dim)
    # The published size leaves out the query's own position.
    if config.model_type == "mimo_v2_flash" and getattr(config, "sliding_window_size", None):
        config.sliding_window = config.sliding_window_size + 1


def refuse_adapter(files: Files) -> None:
    """transformers applies an adapter that lies beside the weights, so those alone would give other logits."""
    if files.matching("adapter_config.json") and files.matching("adapter_model.*"):
        raise ValueError(
            f"{files.name} holds a PEFT adapter, which narrows does not apply; merge it into the weights, or keep it "
            "in a folder of its own"
        )


def context_length(config: PreTrainedConfig) -> int:
    """Model cards lengthen the context by RoPE scaling alone, and leave `max_position_embeddings` as it was."""
    config = config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or 0
    if positions <= 0:
        return sys.maxsize
    rope = getattr(config, "rope_parameters", None) or {}
    kind, factor = rope.get("rope_type"), rope.get("factor")
    unscaled = rope.get("original_max_position_embeddings") if kind == "yarn" else positions
    if kind in ("yarn", "dynamic") and all(isinstance(x, int | float) and 0 < x < 2**31 for x in (factor, unscaled)):
        return max(positions, int(rope["factor"] * unscaled))
    return positions


def read_generation_config(checkpoint: Checkpoint) -> GenerationConfig:
    """Older checkpoints have the generation settings in their config."""
    files = checkpoint.files
    if files.find(GENERATION_CONFIG):
        return parse_generation_config(files.read_json(GENERATION_CONFIG), f"{GENERATION_CONFIG} of {files.name}")
    try:
        settings = GenerationConfig.from_model_config(dict(checkpoint.config)).to_dict()
    except Exception as error:
        raise ValueError(f"the generation settings in {CONFIG} of {files.name} are not valid: {error}") from error
    return parse_generation_config(settings, f"{CONFIG} of {files.name}")


def parse_generation_config(settings: dict[str, Any], name: str) -> GenerationConfig:
    for key, value in settings.items():
        types = next((types for pattern, types in _GENERATION_TYPES.items() if pattern.fullmatch(key)), None)
        values = value if isinstance(value, list) and key.endswith("_token_id") else [value]
        if types and value is not None and any(type(each) not in types for each in values):
            raise ValueError(f"{name} is not valid: {key} must be of the type {types[-1].__name__}, got {value!r}")
    try:
        return GenerationConfig.from_dict(settings)
    except Exception as error:
        raise ValueError(f"{name} is not valid: {error}") from error


def _classes_of(config_class: type) -> list[Any]:
    mappings = (_MULTIMODAL_MODELS, _CAUSAL_MODELS)
    return list(dict.fromkeys(mapping[config_class] for mapping in mappings if config_class in mapping))


def _model_type(settings: Mapping[str, Any]) -> str | None:
    """An unknown type, such as Kimi K2's, stands for that of the class in `architectures`, as it does in vLLM."""
    model_type, names, code = (settings.get(key) for key in ("model_type", "architectures", "auto_map"))
    if isinstance(model_type, str) and model_type in CONFIG_MAPPING:
        return model_type
    if not isinstance(names, list) or len(names) != 1 or not re.fullmatch(r"[A-Z]\w+For\w+", str(names[0])):
        return None
    config_class = getattr(getattr(transformers, names[0], None), "config_class", None)
    if config_class is None:
        return None
    # Code of the checkpoint's own, under other names, is another architecture.
    classes = [code.get(key) for key in ("AutoConfig", "AutoModelForCausalLM")] if isinstance(code, dict) else []
    if any(each and str(each).rpartition(".")[2] not in (config_class.__name__, names[0]) for each in classes):
        return None
    return str(config_class.model_type)


def _check_windows(config: PreTrainedConfig) -> None:
    """transformers takes any size, and fails in the first call. Some configs have 0 or -1 where no layer uses it."""
    for key, kind in (("sliding_window", "sliding_attention"), ("attention_chunk_size", "chunked_attention")):
        size, kinds = getattr(config, key, None), getattr(config, "layer_types", None)
        if isinstance(size, int) and size < 1 and (kinds is None or kind in kinds):
            raise ValueError(f"{key} must be at least 1, got {size}")


def _check_counts(settings: Mapping[str, Any], name: str) -> None:
    largest = dict.fromkeys(_LIMITS, 1)
    for key, count in _counts(settings):
        for pattern, limit in _LIMITS.items():
            if len(key) < 100 and pattern.fullmatch(key):
                largest[pattern] = max(largest[pattern], count)
                if count > limit:
                    raise ValueError(f"{CONFIG} of {name} has {key} = {count}, and narrows takes at most {limit}")
    layers, experts, *_ = largest.values()
    if layers * experts > _MAX_EXPERTS_IN_ALL:
        raise ValueError(
            f"{CONFIG} of {name} has {layers} layers of {experts} experts, and narrows takes at most "
            f"{_MAX_EXPERTS_IN_ALL} experts in all"
        )


def _counts(value: object, key: str = "") -> Iterator[tuple[str, int]]:
    """The integers of a config and its sub-configs, by the names of their settings. A pattern has a letter a layer."""
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from _counts(each, name)
    elif isinstance(value, list):
        for each in value:
            yield from _counts(each, key)
    elif isinstance(value, int):
        yield key, value
    elif isinstance(value, str) and key.endswith("pattern"):
        yield key, len(value)
