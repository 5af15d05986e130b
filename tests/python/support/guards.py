"""Notices a write outside an operator's results."""

import contextlib
import math
from unittest import mock

import torch

from support.tensors import bits

_BAND_BYTES = 256
_POISON = 0xFF


def _memory(tensor):
    """All the bytes of its storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class Guards(contextlib.ExitStack):
    """Inside the block, results lie between bands of poison. `check` looks at those, and at the arguments' memory."""

    def __init__(self, arguments):
        super().__init__()
        self._tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor) and not x.is_meta}
        self._before = {name: _memory(tensor).clone() for name, tensor in self._tensors.items()}
        self._results = []

    def __enter__(self):
        # A TorchFunctionMode would send the operators through the dispatcher, and then not see their allocations.
        for owner, name in ((torch.Tensor, "new_empty"), (torch, "empty_like"), (torch, "empty")):
            self.enter_context(mock.patch.object(owner, name, self._guarded(getattr(owner, name))))
        return self

    def _guarded(self, allocate):
        return lambda *arguments, **options: self._between_bands(allocate(*arguments, **options))

    def _between_bands(self, result):
        if result.is_meta:
            return result
        size = math.prod(result.shape) * result.element_size()
        memory = torch.full([size + 2 * _BAND_BYTES], _POISON, dtype=torch.uint8, device=result.device)
        self._results.append(memory)
        return memory[_BAND_BYTES:-_BAND_BYTES].view(result.dtype).view(result.shape).detach()

    def check(self, written=()):
        """The elements of the `written` arguments may have changed, and nothing else."""
        for memory in self._results:
            assert (memory[:_BAND_BYTES] == _POISON).all(), "a write before a result"
            assert (memory[-_BAND_BYTES:] == _POISON).all(), "a write after a result"
        for name, tensor in self._tensors.items():
            changed = _memory(tensor) != self._before[name]
            if name in written and tensor.numel():
                elements = changed.view(tensor.dtype)
                bits(elements.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())).zero_()
            assert not changed.any(), f"a write to {name}, or beside it"
