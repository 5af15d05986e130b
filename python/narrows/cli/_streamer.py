"""Prints generated text as it comes, and times it."""

import sys
import time
from typing import Any

import torch
from torch import Tensor
from transformers import TextStreamer

from narrows.cli._channels import ChannelLabels, has_channels
from narrows.cli._terminal import escape


class TimedStreamer(TextStreamer):
    """Keeps the new `tokens`, and notes in `times` when each arrived. A file or a pipe gets the text unchanged."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.tokens: list[int] = []
        self.times: list[float] = []
        self._labels = ChannelLabels(tokenizer) if has_channels(tokenizer) else None

    def put(self, value: Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.tokens += value.flatten().tolist()
            self.times += [time.perf_counter()] * value.numel()
            if self._labels:
                shown = [each for token in value.flatten().tolist() for each in self._labels.shown(token)]
                value = torch.tensor(shown, dtype=torch.int64)
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(escape(text) if sys.stdout.isatty() else text, stream_end)
