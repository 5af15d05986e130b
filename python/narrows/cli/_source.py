"""The model that a command line names."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import narrows
from narrows._hf.models import own_loader
from narrows._ops.quant_config import QuantConfig
from narrows._ops.schemes import SCHEMES, canonical_scheme
from narrows.cli._common import choose_device

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from narrows.checkpoint._read import Checkpoint

_DEFAULT_HEAD_SCHEME = "w8a8_dynamic"


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or the name of a model on the Hugging Face Hub")
    parser.add_argument("--revision", metavar="R", help="a branch, tag or commit of a model on the Hub (default: main)")


class Source:
    """Checks the options and reads the config and tokenizer, so that a mistake shows before any weight is loaded."""

    def __init__(self, arguments: argparse.Namespace, schemes: Sequence[str]) -> None:
        self._group_size: int | None = arguments.group_size
        self._zero_points: bool = arguments.zero_points
        if not [scheme for scheme in schemes if self._quant_config(scheme).zero_points] and self._zero_points:
            allowed = " or ".join(name for name, scheme in SCHEMES.items() if scheme.allows_zero_points)
            raise ValueError(f"--zero-points needs a --scheme of {allowed}")
        self.device = choose_device(arguments.device)
        self.name: str = arguments.model
        self._revision: str | None = arguments.revision
        self._quantize_head: bool | None = arguments.quantize_head
        self._max_gpu_memory: int | None = arguments.max_gpu_memory
        # Most CPUs have no bfloat16 arithmetic, and are several times slower in it.
        self._dtype: str | None = arguments.dtype or ("float32" if self.device.type == "cpu" else None)

        # Imported here, since these take seconds and `--help` and `info` do not need them.
        from narrows._hf.loading._config import context_length, read_config
        from narrows._hf.loading._tokenizer import load_tokenizer

        checkpoint = open_checkpoint(arguments)
        if self._quantize_head and checkpoint.is_quantized and not schemes:
            raise ValueError(f"{self.name} is already quantized, so --quantize-head needs a --scheme")
        if own_loader(checkpoint):  # Such a model has one type on every device.
            self._dtype = arguments.dtype
        self.is_quantized = checkpoint.is_quantized
        self._files = checkpoint.files
        self._config = config = read_config(checkpoint)
        self.vocabulary: int | None = getattr(config.get_text_config(), "vocab_size", None)
        self.context_length = context_length(config)
        self.tokenizer = load_tokenizer(self._files, config)

    def check_tokens(self, tokens: list[int]) -> None:
        if self.vocabulary is not None and max(tokens, default=0) >= self.vocabulary:
            raise ValueError(
                f"the tokenizer of {self.name} gave the token {max(tokens)}, but the model has only {self.vocabulary}"
            )

    def load(self, scheme: str | None) -> PreTrainedModel:
        return self._load(scheme, quantize_head=bool(self._quantize_head and scheme))

    def load_for_decoding(self, scheme: str | None) -> PreTrainedModel:
        """On the CPU a float head can be half of what a step reads, so there it is int8 by default."""
        from narrows._hf.generation._shared_head import quantize_and_share_head

        # A quantized checkpoint's own head may be quantized too, and only the loader requantizes.
        is_tied = getattr(self._config, "tie_word_embeddings", False)
        requantizes_head = self._quantize_head and self.is_quantized and not is_tied
        if self.device.type != "cpu" or scheme is None or self._quantize_head is False or requantizes_head:
            return self.load(scheme)
        model = self._load(scheme, quantize_head=False)
        config = self._quant_config(scheme if self._quantize_head else _DEFAULT_HEAD_SCHEME)
        if not quantize_and_share_head(model, config) and self._quantize_head:
            warnings.warn(f"narrows cannot quantize the head of {self.name}, which stays as it is", stacklevel=1)
        return model

    def _quant_config(self, scheme: str) -> QuantConfig:
        """Of several schemes, those that can have zero points get them."""
        zero_points = self._zero_points and SCHEMES[canonical_scheme(scheme)].allows_zero_points
        return QuantConfig(scheme, self._group_size, zero_points=zero_points)

    def _load(self, scheme: str | None, *, quantize_head: bool) -> PreTrainedModel:
        return narrows.load_model(
            self.name,
            scheme=scheme,
            group_size=self._group_size,
            zero_points=scheme is not None and self._quant_config(scheme).zero_points,
            quantize_head=quantize_head,
            dtype=self._dtype,
            device=self.device,
            max_gpu_memory=self._max_gpu_memory,
            revision=self._revision,
        )

    def load_processor(self) -> Any:
        from narrows._hf.loading._tokenizer import load_processor

        return load_processor(self._files, self._config)


def open_checkpoint(arguments: argparse.Namespace) -> Checkpoint:
    from transformers.utils import logging

    from narrows.checkpoint._files import Files, HubOptions
    from narrows.checkpoint._read import Checkpoint

    # What transformers would log, the commands either check themselves or do not depend on.
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    return Checkpoint(Files(arguments.model, HubOptions(revision=arguments.revision)))
