"""Calibrates a float checkpoint while it is being written, with one block in memory at a time."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from narrows._hf._select import text_decoder
from narrows._hf.calibration._block import Results
from narrows._hf.calibration._calibrate import Calibration
from narrows._hf.calibration._settings import Settings
from narrows._hf.loading._load_plan import LoadPlan
from narrows._ops.weight import QuantizedWeight
from narrows.checkpoint._entries import Entries, LazyTensor, LazyWeight, layer_of


def calibrate_lazily(
    floats: LoadPlan, quantized: LoadPlan, settings: Settings, windows: Sequence[Tensor], device: torch.device
) -> LoadPlan:
    """Gives the same bits as `quantize_model`. Read the entries in their order, and each quantized one only once.

    Args:
        floats: The plan of the checkpoint.
        quantized: What `quantize_lazily` makes of it for `settings.dynamic`.
    """
    model = copy.deepcopy(floats.meta.model).eval()
    chosen = {layer_of(key) for key, entry in quantized.placed.items() if isinstance(entry, LazyWeight)}
    calibration = Calibration(model, chosen, settings, floats.contents.unapplied)

    def blocks() -> Iterator[Results]:
        _fill_outside_blocks(model, floats, calibration.all_blocks)
        yield from calibration.run(windows, device, partial(_read_block, model, floats, device))

    results = _Pending(blocks(), len(calibration.blocks))
    entries: Entries = {}
    for index, block in enumerate(calibration.blocks):
        changing = calibration.keys_that_may_change(block)
        for key in (key for key in quantized.placed if key.startswith(f"{block}.")):
            entry, name = quantized.placed[key], quantized.sources[key][0]
            if isinstance(entry, LazyWeight):
                scheme = settings.scheme if layer_of(key) in floats.meta.linear_layers else entry.scheme
                entries[name] = dataclasses.replace(
                    entry, scheme=scheme, read=partial(results.weight, index, key, entry.read)
                )
            elif key in changing:
                entries[name] = dataclasses.replace(entry, read=partial(results.tensor, index, key, entry.read))
    others = {name: entry for name, entry in quantized.contents.entries.items() if name not in entries}
    return LoadPlan(quantized.meta, dataclasses.replace(quantized.contents, entries=entries | others))


class _Pending:
    """Calibrates blocks as their tensors are asked for. `otherwise` gives one for which calibration has no result."""

    def __init__(self, blocks: Iterator[Results], count: int) -> None:
        self._blocks, self._count, self._done = blocks, count, 0
        self._results: Results = {}
        self._taken: set[str] = set()

    def weight(
        self, block: int, key: str, otherwise: Callable[[torch.device], QuantizedWeight], device: torch.device
    ) -> QuantizedWeight:
        if key in self._taken:
            raise RuntimeError(f"the calibrated {key} was read twice, and is no longer in memory")
        self._taken.add(key)
        self._reach(block)
        return cast(QuantizedWeight, self._results.pop(key)).to(device) if key in self._results else otherwise(device)

    def tensor(self, block: int, key: str, otherwise: Callable[[], Tensor]) -> Tensor:
        self._reach(block)
        return cast(Tensor, self._results[key]) if key in self._results else otherwise()

    def _reach(self, block: int) -> None:
        while self._done <= block:
            results = next(self._blocks)
            self._results |= results
            results.clear()  # The generator still refers to it.
            self._done += 1
        if self._done == self._count:
            next(self._blocks, None)  # This ends the progress bar, and gives any warning.


def _fill_outside_blocks(model: Any, plan: LoadPlan, blocks: Sequence[str]) -> None:
    """Computes the buffers that no checkpoint holds, and reads the decoder's embeddings and the like."""
    for key, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer.is_meta:
            _assign(model, key, torch.zeros_like(buffer, device="cpu"))
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
    decoder, head = text_decoder(model), model.get_output_embeddings()
    in_blocks = tuple(f"{block}." for block in blocks)
    for name, module in model.named_modules():
        if module is decoder:
            for key in module.state_dict(prefix=name and f"{name}."):
                if not key.startswith(in_blocks) and model.get_submodule(layer_of(key)) is not head:
                    _fill(model, key, plan, key, torch.device("cpu"))


def _read_block(model: nn.Module, plan: LoadPlan, device: torch.device, name: str) -> nn.Module:
    block = copy.deepcopy(model.get_submodule(name))
    for key in block.state_dict():
        _fill(block, key, plan, f"{name}.{key}", device)
    return block


def _fill(module: nn.Module, name: str, plan: LoadPlan, key: str, device: torch.device) -> None:
    """Gives the module's tensor `name` the checkpoint's value for `key`, if there is one."""
    ties = plan.meta.ties
    tied = (other for other in (key, *ties, *ties.values()) if ties.get(other, other) == ties.get(key, key))
    entry = (
        plan.stacked(key) if key in plan.meta.stacks else next((plan.placed[x] for x in tied if x in plan.placed), None)
    )
    if isinstance(entry, LazyTensor):
        _assign(module, name, entry.read().to(device, plan.meta.tensors[key].dtype, copy=True))


def _assign(module: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, part = name.rpartition(".")
    holder = module.get_submodule(owner)
    setattr(holder, part, nn.Parameter(tensor, requires_grad=False) if part in holder._parameters else tensor)
