"""Answers in gpt-oss's harmony format, which has the reasoning and the reply as messages on different channels.

<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...<|return|>
"""

from typing import Any

_MARKS = ("<|start|>", "<|channel|>", "<|message|>")
_FINAL = "<|channel|>final<|message|>"


def has_channels(tokenizer: Any) -> bool:
    return set(_MARKS).issubset(tokenizer.get_added_vocab())


def reply(tokenizer: Any, tokens: list[int]) -> str:
    """The text of an answer that a chat template takes back as the assistant's message."""
    if has_channels(tokenizer) and tokenizer.convert_tokens_to_ids("<|channel|>") in tokens:
        final = tokenizer.encode(_FINAL, add_special_tokens=False)
        ends = [end for end in range(len(final), len(tokens) + 1) if tokens[end - len(final) : end] == final]
        tokens = tokens[ends[-1] :] if ends else []
    text: str = tokenizer.decode(tokens, skip_special_tokens=True)
    return text


class ChannelLabels:
    """Starts each message on a new line, with its channel's name."""

    def __init__(self, tokenizer: Any) -> None:
        self._start, self._channel, self._message = tokenizer.convert_tokens_to_ids(list(_MARKS))
        self._line_break, self._colon = (tokenizer.encode(text, add_special_tokens=False) for text in ("\n", ": "))
        self._is_role = False

    def shown(self, token: int) -> list[int]:
        """The tokens to print for the answer's next one."""
        if token == self._start:
            self._is_role = True
            return list(self._line_break)
        if token in (self._channel, self._message):
            self._is_role = False
        if token == self._message:
            return list(self._colon)
        return [] if self._is_role else [token]
