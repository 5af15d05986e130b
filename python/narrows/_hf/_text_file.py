"""Reads the first tokens of a text file, and little more of it than they take, and cuts them into windows."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

_MIN_FIRST_READ, _MAX_FIRST_READ = 1 << 10, 1 << 20


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file reads with no byte-order mark and with Unix line ends."""
    try:
        file = path.open(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    with file:
        yield file


def read_tokens(file: TextIO, tokenizer: Any, limit: int | None) -> list[int]:
    """The first `limit` tokens of the whole text, or all."""

    def encode(text: str) -> list[int]:
        tokens: list[int] = tokenizer(text, split_special_tokens=True)["input_ids"]
        return tokens

    if limit is None:
        return encode(_read(file, -1))
    text = _read(file, min(max(limit, _MIN_FIRST_READ), _MAX_FIRST_READ))
    tokens = encode(text)
    # A cut can change the tokens before it. They stand once twice as much text gives the same ones.
    while more := _read(file, len(text)):
        text += more
        earlier, tokens = tokens, encode(text)
        if len(earlier) > limit and earlier[:limit] == tokens[:limit]:
            break
    return tokens[:limit]


def read_lines(file: TextIO) -> Iterator[str]:
    return iter(lambda: _checked(file, file.readline), "")


def cut_windows(tokens: list[int], length: int, start_token: int | None) -> list[Tensor]:
    """A model that starts every text with a special token needs it in every window, in place of the first."""
    windows = [window for window in torch.tensor(tokens, device="cpu").split(length) if len(window) > 1]
    for window in windows if tokens[:1] == [start_token] else ():
        window[0] = tokens[0]
    return windows


def _read(file: TextIO, characters: int) -> str:
    return _checked(file, lambda: file.read(characters))


def _checked(file: TextIO, read: Callable[[], str]) -> str:
    try:
        text = read()
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise ValueError(f"{file.name} is not UTF-8 text (it has the byte 0x{byte:02x}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{file.name} is not UTF-8 text (it has zero bytes, as UTF-16 does); save it as UTF-8")
    return text
