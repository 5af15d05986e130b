"""Sizes of memory, as people write them."""

import re

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b", re.IGNORECASE)


def format_bytes(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.{2 if count < 10 * size else 1}f} {unit}"
    return f"{count / 1e3:.1f} kB"


def parse_bytes(name: str, size: int | str) -> int:
    """Of a count of bytes, or a string such as "40GB" or "1.5 GiB"."""
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        power = " kmgt".index((match[2] or " ").lower())
        return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    if type(size) is not int or size < 0:
        raise ValueError(f"{name} must be a number of bytes, or a size such as '40GB' or '40GiB', got {size!r}")
    return size
