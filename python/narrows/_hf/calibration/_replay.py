"""Runs one decoder block at a time, with the arguments that its own model would give it.

For each call the decoder runs from its start, so masks, positions and whatever else an architecture passes are right.
The blocks before the one in hand do no work: they return what the last of them returned when it was in hand.
"""

import contextlib
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_HOST = torch.device("cpu")


class _Reached(Exception):
    """Ends a forward pass at a module, and carries the module's arguments."""


class Replay:
    """The activations of all the windows between two blocks, in host memory."""

    def __init__(
        self, decoder: Any, blocks: Sequence[nn.Module], windows: Sequence[Tensor], device: torch.device
    ) -> None:
        self.windows = windows
        self._decoder, self._blocks, self._device = decoder, blocks, device
        self._position = 0
        self._outputs: list[Any] = [None] * len(windows)
        # Mappings that blocks fill for later ones, such as Gemma 4's shared keys and values, by their keywords.
        self._shared: list[dict[str, Any]] = [{} for _ in windows]

    def arguments_of(self, module: nn.Module, block: nn.Module, window: int) -> list[Any]:
        """Runs `block`, in the place of the one in hand, as far as its `module`. Empty if it never gets there."""

        def stop(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            raise _Reached(*args, *kwargs.values())

        with module.register_forward_pre_hook(stop, with_kwargs=True):
            try:
                self._run(block, window)
            except _Reached as reached:
                return list(reached.args)
        return []

    def is_skipped(self) -> bool:
        """Whether text goes past the block in hand, as it does Llama 3.2 Vision's cross-attention."""
        return self._position > 0 and self._reach_block(0, passes_later=True) is None

    def skip(self) -> None:
        self._position += 1

    def advance(self, block: nn.Module, after_window: Callable[[], None] = lambda: None) -> None:
        """Runs `block` in the place of the one in hand, and goes on to the next."""
        for window in range(len(self.windows)):
            self._outputs[window] = _moved(self._run(block, window), _HOST)
            after_window()
        self._position += 1

    def _run(self, block: nn.Module, window: int) -> Any:
        args, kwargs = self._block_arguments(window)
        dtype = torch.float32 if self._device == _HOST else None
        shared = self._shared[window]
        # No block has run in this pass, so a mapping that blocks fill is still empty.
        empty = {key: value for key, value in kwargs.items() if isinstance(value, MutableMapping) and not value}
        kwargs = _moved(kwargs, self._device, dtype) | {key: shared.setdefault(key, empty[key]) for key in empty}
        # The hooks of the block itself have run in the decoder.
        return block.forward(*_moved(args, self._device, dtype), **kwargs)

    def _block_arguments(self, window: int) -> tuple[Any, ...]:
        if (arguments := self._reach_block(window, passes_later=False)) is None:
            name = type(self._decoder).__name__
            raise ValueError(f"cannot calibrate a {name}, which leaves out block {self._position}")
        return arguments

    def _reach_block(self, window: int, *, passes_later: bool) -> tuple[Any, ...] | None:
        """The positional and the keyword arguments of the block in hand, if the decoder calls it."""
        device = self._decoder.get_input_embeddings().weight.device

        def stop(*args: Any, **kwargs: Any) -> None:
            raise _Reached(args, kwargs)

        # A copy, since a block may add to its input in place.
        output = _moved(self._outputs[window], device, copy=True)
        count = len(self._blocks) if passes_later else self._position + 1
        forwards: list[Callable[..., Any]] = [lambda *_args, **_kwargs: output] * count
        forwards[self._position] = stop
        with _standing_in(self._blocks, forwards):
            try:
                self._decoder(input_ids=self.windows[window][None].to(device), use_cache=False)
            except _Reached as reached:
                return reached.args
        return None


@contextlib.contextmanager
def _standing_in(blocks: Sequence[nn.Module], forwards: Sequence[Callable[..., Any]]) -> Iterator[None]:
    """Gives the first blocks these methods. The others must not be called."""

    def refuse(*_args: Any, **_kwargs: Any) -> None:
        raise ValueError("cannot calibrate a model that calls its blocks out of order")

    patches = [vars(block).get("forward") for block in blocks]
    try:
        for index, block in enumerate(blocks):
            vars(block)["forward"] = forwards[index] if index < len(forwards) else refuse
        yield
    finally:
        for block, patch in zip(blocks, patches, strict=True):
            vars(block).pop("forward", None)
            if patch is not None:
                vars(block)["forward"] = patch


def _moved(value: Any, device: torch.device, dtype: torch.dtype | None = None, *, copy: bool = False) -> Any:
    """With the tensors in `value` on `device`, and with the floats among them as `dtype`."""
    if isinstance(value, Tensor):
        return value.to(device, dtype if value.is_floating_point() else None, copy=copy)
    if type(value) in (tuple, list):
        return type(value)(_moved(each, device, dtype, copy=copy) for each in value)
    if type(value) is dict:
        return {key: _moved(each, device, dtype, copy=copy) for key, each in value.items()}
    return value
