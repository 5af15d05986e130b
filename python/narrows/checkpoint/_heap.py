"""Hands the memory that a load has freed back to the system."""

import ctypes
import time

_SECONDS_BETWEEN_TRIMS = 0.1
# Only glibc has it.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_last_trim = 0.0


def release_freed_memory() -> None:
    """Call this after each layer. It does nothing if it has just run.

    Each layer's temporaries leave holes in the heap between the weights that stay. glibc keeps those resident, and
    they can add up to most of a model's size.
    """
    global _last_trim
    if _malloc_trim is not None and time.monotonic() - _last_trim > _SECONDS_BETWEEN_TRIMS:
        _malloc_trim(ctypes.c_size_t(0))
        _last_trim = time.monotonic()
