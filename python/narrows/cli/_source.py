"""The model that a command line names."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import narrows
from narrows._ops.quant_config import QuantConfig
from narrows.cli._common import choose_device

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from narrows.checkpoint._files import Files
    from narrows.checkpoint._read import Checkpoint


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or the name of a model on the Hugging Face Hub")


class Source:
    """Checks the options and reads the config and tokenizer, so that a mistake shows before any weight is loaded."""

    def __init__(self, arguments: argparse.Namespace, schemes: Sequence[str]) -> None:
        for scheme in schemes:
            QuantConfig(scheme, arguments.group_size)
        self.device = choose_device(arguments.device)
        self._name: str = arguments.model
        self._group_size: int | None = arguments.group_size
        # Most CPUs have no bfloat16 arithmetic, and are several times slower in it.
        self._dtype: str | None = arguments.dtype or ("float32" if self.device.type == "cpu" else None)

        # Imported here, since these take seconds and `--help` and `info` do not need them.
        from narrows._hf.loading._config import context_length, read_config

        checkpoint = open_checkpoint(self._name)
        if schemes:
            checkpoint.require_float()
        self.is_quantized = checkpoint.is_quantized
        config = read_config(checkpoint)
        self._vocabulary: int | None = getattr(config.get_text_config(), "vocab_size", None)
        self.context_length = context_length(config)
        self.tokenizer = _load_tokenizer(checkpoint.files, config)

    def check_tokens(self, tokens: list[int]) -> None:
        if self._vocabulary is not None and max(tokens, default=0) >= self._vocabulary:
            raise ValueError(
                f"the tokenizer of {self._name} gave the token {max(tokens)}, but the model has only {self._vocabulary}"
            )

    def load(self, scheme: str | None) -> PreTrainedModel:
        return narrows.load_model(
            self._name, scheme=scheme, group_size=self._group_size, dtype=self._dtype, device=self.device
        )


def open_checkpoint(name: str) -> Checkpoint:
    from transformers.utils import logging

    from narrows.checkpoint._files import Files
    from narrows.checkpoint._read import Checkpoint

    # What transformers would log, the commands either check themselves or do not depend on.
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    return Checkpoint(Files(name))


def _load_tokenizer(files: Files, config: Any) -> Any:
    from transformers import AutoTokenizer

    from narrows.checkpoint._files import TOKENIZER_FILES

    with tempfile.TemporaryDirectory() as folder:
        files.copy(files.matching(*TOKENIZER_FILES), Path(folder))
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises the base class.
            raise ValueError(f"cannot load the tokenizer of {files.name}: {error}") from error
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{files.name} has no tokenizer files")
    return tokenizer
