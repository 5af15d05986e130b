"""The files that belong to a model besides its weights and its config.

A quantized folder is often published, and its source folder may hold anything, such as access tokens or training
scripts. So a file is taken for its exact name, or because a config refers to it, and never for resembling one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from narrows.checkpoint._files import Files

_CONFIGS = (
    "tokenizer_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
_PREPROCESSING = (
    *_CONFIGS,
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    # The vocabularies of the tokenizers that causal models use: BPE and WordPiece, SentencePiece, and tiktoken.
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "emoji.json", "dict.txt", "normalizer.json"),
    *("tokenizer.model", "tokenizer.model.v[0-9]", "spiece.model", "spm.model", "sentencepiece.model"),
    *("sentencepiece.bpe.model", "source.spm", "target.spm", "prophetnet.tokenizer"),
    *("tekken.json", "tiktoken.model", "*.tiktoken"),
)
_LICENSE = re.compile(r"(LICEN[CS]E(-(MODEL|CODE|APACHE|MIT))?|MODEL_LICENSE|NOTICE|USE_POLICY)(\.txt|\.md)?", re.I)
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from\s+\.(?:(\w+)\s+import|\s+import\s+(\([^)]*\)|.*))", re.MULTILINE)


def preprocessing_files(files: Files) -> list[str]:
    """Those of the tokenizer and the processor."""
    # A tokenizer may list a file for each release of transformers, such as "tokenizer.4.0.0.json".
    listed = _read_config(files, "tokenizer_config.json").get("fast_tokenizer_files") or ()
    return files.matching(*_PREPROCESSING) + [name for name in files.matching("tokenizer.*.json") if name in listed]


def companion_files(files: Files) -> list[str]:
    """What a quantized copy of a model needs. narrows never runs the code among it."""
    licenses = [name for name in files.matching("*") if _LICENSE.fullmatch(name)]
    return [*preprocessing_files(files), *files.matching("generation_config.json"), *licenses, *_code_files(files)]


def _code_files(files: Files) -> list[str]:
    """The modules that an `auto_map` names, and those that they import from their own folder."""
    present, found = set(files.matching("*.py")), []
    wanted = [module for name in ("config.json", *_CONFIGS) for module in _mapped_modules(_read_config(files, name))]
    while wanted:
        if (file := f"{wanted.pop()}.py") in present and file not in found:
            found.append(file)
            for module, names in _RELATIVE_IMPORT.findall(files.require(file).read_text("utf-8-sig", "replace")):
                wanted += [module] if module else re.findall(r"(?:^|[,(])\s*(\w+)", names)
    return found


def _mapped_modules(value: Any, is_mapped: bool = False) -> Iterator[str]:
    """An `auto_map` may lie in a nested config, and holds "module.Class" or lists of them."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _mapped_modules(item, is_mapped or key == "auto_map")
    elif is_mapped:
        names = value if isinstance(value, list) else [value]
        yield from (name.rpartition(".")[0] for name in names if isinstance(name, str))


def _read_config(files: Files, name: str) -> dict[str, Any]:
    return files.read_json(name) if files.find(name) else {}
