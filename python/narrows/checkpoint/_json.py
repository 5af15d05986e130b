"""Reads JSON within limits that are far above any real checkpoint, so that an absurd file is refused in seconds."""

import json
from pathlib import Path
from typing import Any

_MAX_BYTES = 256 * 2**20
_MAX_VALUES = 4_000_000
_MAX_CONTAINERS = 1_000_000
_MAX_DEPTH = 32
# transformers copies a config many times over. Its quantization settings, which may list every tensor, do not count.
_MAX_CONFIG_VALUES = 200_000


def read_object(path: Path) -> dict[str, Any]:
    if (size := path.stat().st_size) > _MAX_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, and narrows reads JSON of up to {_MAX_BYTES:,}")
    data = path.read_bytes()
    # Counting punctuation takes a small part of the time and memory that parsing would.
    if data.count(b",") > _MAX_VALUES or data.count(b"[") + data.count(b"{") > _MAX_CONTAINERS:
        raise ValueError(f"{path} has more than {_MAX_VALUES:,} values or {_MAX_CONTAINERS:,} lists and objects")
    too_deep = ValueError(f"{path} is nested more than {_MAX_DEPTH} levels deep")
    try:
        content = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
    if len(_values_by_depth(content)) > _MAX_DEPTH:
        raise too_deep
    return content


def check_config_size(name: str, config: dict[str, Any]) -> None:
    if (count := sum(_values_by_depth(config))) > _MAX_CONFIG_VALUES:
        raise ValueError(f"{name} has {count:,} values, and narrows reads a config of up to {_MAX_CONFIG_VALUES:,}")


def _values_by_depth(content: dict[str, Any]) -> list[int]:
    counts = []
    level: list[Any] = [content]
    while level:
        counts.append(sum(map(len, level)))
        values = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        level = [value for value in values if isinstance(value, (dict, list))]
    return counts
