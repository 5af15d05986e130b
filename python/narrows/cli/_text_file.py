"""Reads the first tokens of a text file, and little more of it than they take."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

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


def _read(file: TextIO, characters: int) -> str:
    try:
        text = file.read(characters)
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise ValueError(f"{file.name} is not UTF-8 text (it has the byte 0x{byte:02x}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{file.name} is not UTF-8 text (it has zero bytes, as UTF-16 does); save it as UTF-8")
    return text
