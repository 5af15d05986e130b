"""Adds methods to one module by giving it a subclass of the same name.

Methods bound to the instance would keep it alive in a reference cycle.
"""

import functools
from typing import Any, SupportsIndex


class Mixin:
    """The base of the classes that `mix_in` takes. The module still copies and pickles."""

    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _new, type(self).__bases__, self.__getstate__()


def mix_in(module: Any, mixin: type) -> None:
    if not isinstance(module, mixin):
        bases = type(module).__bases__ if isinstance(module, Mixin) else (type(module),)
        module.__class__ = _subclass(mixin, *bases)


def original_class(module: Any) -> Any:
    return type(module).__bases__[-1] if isinstance(module, Mixin) else type(module)


@functools.cache
def _subclass(*bases: type) -> Any:
    """Of mixins and, last, the original class. transformers looks classes up by their names, so those stay."""
    base = bases[-1]
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base.__name__, bases, names)


def _new(*bases: type) -> Any:
    """Pickles refer to this function by name."""
    return object.__new__(_subclass(*bases))
