"""The loop over a checkpoint's layers."""

from collections.abc import Collection, Iterator
from typing import TypeVar

from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from narrows.checkpoint._heap import release_freed_memory

_Item = TypeVar("_Item")


def progress(items: Collection[_Item], title: str) -> Iterator[_Item]:
    """Shows a bar, which follows the switch of transformers' own, and hands freed memory back as it goes."""
    for item in tqdm(items, desc=title) if items else ():  # type: ignore[no-untyped-call]
        yield item
        release_freed_memory()
