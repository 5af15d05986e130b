"""The loop over a checkpoint's layers."""

import ctypes
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

_Item = TypeVar("_Item")
_SECONDS_BETWEEN_TRIMS = 0.1
# Only glibc has it.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_last_trim = 0.0


def progress(items: Collection[_Item], title: str) -> Iterator[_Item]:
    """Shows a bar, which follows the switch of transformers' own, and hands freed memory back as it goes."""
    for item in tqdm(items, desc=title) if items else ():  # type: ignore[no-untyped-call]
        yield item
        release_freed_memory()


def release_freed_memory() -> None:
    """Call this after each layer. It does nothing if it has just run.

    Each layer's temporaries leave holes in the heap between the weights that stay. glibc keeps those resident, and
    they can add up to most of a model's size.
    """
    global _last_trim
    if _malloc_trim is not None and time.monotonic() - _last_trim > _SECONDS_BETWEEN_TRIMS:
        _malloc_trim(ctypes.c_size_t(0))
        _last_trim = time.monotonic()
