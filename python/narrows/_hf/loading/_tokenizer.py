"""Loads a checkpoint's tokenizer and processor."""

import contextlib
import copy
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, TokenizersBackend

from narrows.checkpoint._companions import preprocessing_files
from narrows.checkpoint._files import CONFIG, Files

_SERIALIZED = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_PROCESSOR_TEMPLATE = "chat_template.json"


def load_tokenizer(files: Files, config: PreTrainedConfig) -> Any:
    with _copies(files, config, "tokenizer") as folder:
        tokenizer = _auto_tokenizer(folder, config, files.name)
        if not isinstance(limit := tokenizer.model_max_length, int | float):
            raise ValueError(f"it must have a number as model_max_length, got {limit!r:.200}")
        if files.find(_SERIALIZED) and _drops_spaces(tokenizer):
            tokenizer = TokenizersBackend.from_pretrained(folder)
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{files.name} has no tokenizer files")
    # Older multimodal models keep their template where only the processor would look for it.
    if files.find(_PROCESSOR_TEMPLATE):
        tokenizer.chat_template = files.read_json(_PROCESSOR_TEMPLATE).get("chat_template") or tokenizer.chat_template
    if _only_template_adds_start(tokenizer):
        tokenizer.add_bos_token = True
    return tokenizer


def load_processor(files: Files, config: PreTrainedConfig) -> Any:
    """What turns images and text into the model's inputs."""
    from transformers import AutoProcessor  # Text alone need not wait for it.

    with _copies(files, config, "processor") as folder:
        processor = AutoProcessor.from_pretrained(folder, config=config, trust_remote_code=False)
        if files.find(_SERIALIZED) and hasattr(processor, "tokenizer") and _drops_spaces(processor.tokenizer):
            processor.tokenizer = TokenizersBackend.from_pretrained(folder)
    if not hasattr(processor, "image_processor"):
        raise ValueError(f"{files.name} takes no images, or lacks the files of its image processor")
    return processor


def correct_tokenizer_class(files: Files, config: PreTrainedConfig, out: Path) -> None:
    """Rewrites the copy in `out` of a class that is right only under its repository's name."""
    settings = files.read_json(_SETTINGS) if files.find(_SETTINGS) else {}
    if not str(settings.get("tokenizer_class")).startswith("LlamaTokenizer") or not files.find(_SERIALIZED):
        return
    is_wrong = False
    # One that does not load here is copied as it is.
    with contextlib.suppress(ValueError), _copies(files, config, "tokenizer") as folder:
        is_wrong = _drops_spaces(_auto_tokenizer(folder, config, ""))
    if is_wrong:
        (out / _SETTINGS).write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}, indent=2))


def _auto_tokenizer(folder: str, config: PreTrainedConfig, name: str) -> Any:
    """transformers corrects the tokenizers of some repositories by their `name`."""
    config = copy.copy(config)
    config.name_or_path = name
    return AutoTokenizer.from_pretrained(folder, config=config, mistral_format=False, trust_remote_code=False)


def _only_template_adds_start(tokenizer: Any) -> bool:
    """As in Gemma 4's chat models, which need their start token before plain text too."""
    start = tokenizer.bos_token
    if not start or not tokenizer.chat_template or tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]:
        return False
    try:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": "a"}], add_generation_prompt=True, tokenize=False
        )
    except Exception:  # A chat template can raise anything, and plain text does not need it.
        return False
    # Some models name as their start token the one that starts each turn.
    return bool(text.startswith(start) and text.count(start) == 1)


def _drops_spaces(tokenizer: Any) -> bool:
    """DeepSeek's distilled models name `LlamaTokenizer` for a byte-level vocabulary, which lacks that class's space."""
    ids = tokenizer.convert_tokens_to_ids(tokenizer.tokenize("a b"))
    return None in ids or " " not in tokenizer.decode(ids)


@contextlib.contextmanager
def _copies(files: Files, config: PreTrainedConfig, part: str) -> Iterator[str]:
    """A folder to load `part` from. Its files are of the model's revision, and have no byte-order mark."""
    names = preprocessing_files(files)
    # Where mistral-common is installed, this file would select its tokenizer, which has no chat template.
    names = [name for name in names if name != "tekken.json" or _SERIALIZED not in names]
    with tempfile.TemporaryDirectory() as folder:
        files.copy(names, Path(folder))
        # By these, transformers corrects a processor's tokenizer and Mistral's regular expression.
        settings = {"model_type": config.model_type, "transformers_version": config.transformers_version}
        Path(folder, CONFIG).write_text(json.dumps(settings))
        try:
            yield folder
        except Exception as error:  # The tokenizers library raises the base class.
            raise ValueError(f"cannot load the {part} of {files.name}: {error}") from error
