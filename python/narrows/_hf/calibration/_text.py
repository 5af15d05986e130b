"""Turns a calibration file, or the user's tokens, into windows of tokens."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

from narrows._hf._text_file import cut_windows, open_text, read_lines, read_tokens
from narrows._hf.loading._config import context_length

Data = str | os.PathLike[str] | Tensor | Sequence[Sequence[int]]

_WINDOW = 1024
_JSON_LINES = (".jsonl", ".ndjson", ".json")
# The tokens that calibration needs, and takes by default, for each channel of the hidden state.
_FEWEST, _USUAL = 4, 32


def calibration_windows(data: Data, tokenizer: Any, config: Any, limit: int | None) -> list[Tensor]:
    """Of at most `limit` tokens in all. `config` is the model's, and `tokenizer` is needed for a file."""
    text_config = config.get_text_config()
    needed, length = _FEWEST * text_config.hidden_size, min(_WINDOW, context_length(config))
    limit = _USUAL * text_config.hidden_size if limit is None else limit
    if limit < needed:
        raise ValueError(f"calibrating this model needs at least {needed} tokens, and the limit is {limit}")
    if isinstance(data, str | os.PathLike):
        name, path = str(data), Path(data).expanduser()
        with open_text(path) as file:
            if path.suffix.lower() in _JSON_LINES:
                tokens = [token for record in _first(_records(file, tokenizer), limit) for token in record]
            else:
                tokens = read_tokens(file, tokenizer, limit)
        count, windows = len(tokens), cut_windows(tokens, length, tokenizer.bos_token_id)
    else:
        name, rows = "calibration", list(_first(_token_rows(data), limit))
        count, windows = sum(map(len, rows)), [window for row in rows for window in cut_windows(row, length, None)]
    if sum(map(len, windows)) < needed:
        raise ValueError(f"{name} has {count} tokens, and calibrating this model needs at least {needed}")
    for token in (int(extreme) for extreme in torch.cat(windows).aminmax()):
        if token not in range(text_config.vocab_size):
            raise ValueError(f"{name} has the token {token}, but the model has only {text_config.vocab_size}")
    return windows


def _first(rows: Iterable[list[int]], limit: int) -> Iterator[list[int]]:
    for row in rows:
        yield row[:limit]
        if (limit := limit - len(row)) <= 0:
            return


def _token_rows(data: Any) -> Iterator[list[int]]:
    for row in data if isinstance(data, Iterable) else [data]:
        tokens = row.tolist() if hasattr(row, "tolist") else row
        if not isinstance(tokens, list | tuple) or not all(type(token) is int for token in tokens):
            raise ValueError(f"calibration must be a file's path, or rows of token ids; got a row {str(row)[:40]!r}")
        yield list(tokens)


def _records(file: TextIO, tokenizer: Any) -> Iterator[list[int]]:
    for number, line in enumerate(read_lines(file), 1):
        if line.strip():
            try:
                yield _encode(json.loads(line), tokenizer)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} of {file.name} is not one JSON object: {error.msg}") from None
            except Exception as error:  # A chat template can raise anything.
                raise ValueError(f"line {number} of {file.name}: {error}") from error


def _encode(record: object, tokenizer: Any) -> list[int]:
    fields = record if isinstance(record, dict) else {}
    messages, text = fields.get("messages"), fields.get("text")
    if messages is not None:
        if not isinstance(messages, list) or not all(isinstance(each, dict) and "role" in each for each in messages):
            raise ValueError('"messages" must be a list of objects, each with a "role" and its "content"')
        if not tokenizer.chat_template:
            raise ValueError('the model has no chat template, so give "text" in place of "messages"')
        return list(tokenizer.apply_chat_template(messages, return_dict=False)) if messages else []
    if not isinstance(text, str):
        raise ValueError('it must be an object with a string "text" or a list "messages"')
    # Data sets often hold conversations to which the template has been applied, so special tokens stay special.
    return list(tokenizer(text)["input_ids"]) if text else []
