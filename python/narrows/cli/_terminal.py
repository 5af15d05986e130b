"""Keeps text from a model or a checkpoint from acting on the terminal."""

import contextlib
import logging
import re
import sys
from collections.abc import Iterator
from typing import Any

# The C0 and C1 controls but tab and newline, and the marks that reorder a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape(text: str) -> str:
    """Prose, with its control characters spelled out as in a Python string."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: object) -> str:
    """A name or a message on one line, with all that is not printable spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(str(text).split()))


def report(kind: str, message: object) -> None:
    print(f"narrows: {kind}: {one_line(message)}", file=sys.stderr)


@contextlib.contextmanager
def escaped_logs() -> Iterator[None]:
    """Covers the libraries that log through handlers of their own, as transformers and the Hub's client do."""
    make_record = logging.getLogRecordFactory()

    def make_escaped_record(*args: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*args, **options)
        try:
            message = record.getMessage()
        except (TypeError, ValueError):  # Its arguments do not fit its format.
            message = f"{record.msg} {record.args}"
        record.msg, record.args, record.exc_info = escape(message), (), None
        return record

    logging.setLogRecordFactory(make_escaped_record)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)
