"""Turns a checkpoint's tensors into those of the float checkpoint that it stands for, as vLLM's models expect."""

from collections.abc import Hashable, Iterable, Iterator

import torch
from torch import Tensor
from vllm.logger import init_logger

from narrows.checkpoint._entries import FLOATS, Contents, LazyTensor, LazyWeight, layer_of, some
from narrows.checkpoint._progress import progress
from narrows.checkpoint._read import Checkpoint, raise_first
from narrows.integrations.vllm._source import METHOD, StoredWeight

_CACHE_SCALES = (".k_scale", ".v_scale", ".q_scale")
_INPUT_SCALES = (".input_scale", ".input_global_scale")
# vLLM's models have no place for the rotation that msmodelslim stores for a prediction head.
_UNUSED = ("rot.weight",)
_LLAMA4_STACKS = (".feed_forward.experts.gate_up_proj", ".feed_forward.experts.down_proj")
# Marks the tensors of `from_files`, which a reload also passes through `from_tensors`.
_DECODED = "_narrows_decoded"
# vLLM shows only the loggers below its own.
logger = init_logger(f"vllm.{METHOD}")


def decode(checkpoint: Checkpoint, tensors: dict[str, LazyTensor]) -> Contents:
    """vLLM keeps Engram's tables as they are stored, and each rank reads only its part of them."""
    tables = {name: tensor for name, tensor in tensors.items() if _is_table(name)}
    contents = checkpoint.decode({name: tensor for name, tensor in tensors.items() if name not in tables})
    raise_first(contents.faults.values())
    contents.entries |= tables
    return contents


class WeightStream:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, *, fp8_cache: bool) -> None:
        self._checkpoint, self._dtype, self._fp8_cache = checkpoint, dtype, fp8_cache
        tensors = checkpoint.stored_tensors()
        contents = decode(checkpoint, tensors)
        self._contents: Contents | None = contents
        self._signatures = {name: _signature(entry) for name, entry in contents.entries.items()}
        # The stored tensors that must be decoded, by the name of those that are decoded together.
        unapplied = set(contents.unapplied.tensors.values())
        self._optional = {name for name, tensor in tensors.items() if tensor in unapplied}
        groups: dict[str, dict[str, torch.dtype]] = {}
        for name in tensors.keys() - self._optional:
            groups.setdefault(_group_of(name), {})[name] = tensors[name].dtype
        self._groups = {
            group: types
            for group, types in groups.items()
            if any(contents.entries.get(n) is not tensors[n] for n in types)
        }
        self._waiting: dict[str, dict[str, LazyTensor]] = {}
        self._float_biases: dict[str, LazyTensor] = {}
        others = [name for name in contents.unapplied.tensors if not name.endswith((*_CACHE_SCALES, *_INPUT_SCALES))]
        if fp8_cache and others:
            logger.warning("vLLM's FP8 cache has no use for %s, so narrows skips them.", some(others))

    @property
    def was_read(self) -> bool:
        return self._contents is None

    def differences(self, new: "WeightStream") -> list[str]:
        """The tensors that `new` cannot overwrite in place. A tied head may be left out."""
        names = self._signatures.keys() - ({"lm_head.weight"} - new._signatures.keys())
        return [name for name in names if self._signatures[name] != new._signatures.get(name)]

    def from_files(self) -> Iterator[tuple[str, Tensor]]:
        """Can be run once, after which the files are closed."""
        contents, self._contents = self._contents, None
        assert contents is not None
        for name, tensor in self._present(contents, "Loading weights"):
            setattr(tensor, _DECODED, True)
            yield name, tensor

    def from_tensors(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Decodes what a trainer sends in the checkpoint's format. One layer's tensors may span several calls."""
        for name, tensor in weights:
            if hasattr(tensor, _DECODED):
                yield name, tensor
            elif name in self._optional:
                unapplied = self._checkpoint.decode({name: LazyTensor.of(tensor)}, whole=False).unapplied
                yield from self._present(Contents(unapplied=unapplied))
            elif name in self._groups.get(_group_of(name), ()):
                yield from self._add(name, tensor)
            else:
                # The sender may reuse its buffer before a bias is looked at again.
                entry = LazyTensor.of(tensor.clone() if name.endswith(".bias") else tensor)
                yield from self._present(Contents({name: entry}))

    def check_complete(self) -> None:
        waiting, self._waiting = self._waiting, {}
        if absent := [name for group in waiting for name in self._groups[group].keys() - waiting[group].keys()]:
            raise ValueError(f"the new weights lack {some(absent)}")

    def take_float_biases(self) -> dict[str, LazyTensor]:
        """Those of the layers that have become float ones since the last call. A quantized weight carries its own."""
        biases, self._float_biases = self._float_biases, {}
        return biases

    def _add(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        group = _group_of(name)
        if tensor.dtype in FLOATS and self._groups[group][name] not in FLOATS:
            raise ValueError(
                f"the new {name} is float, and vLLM must start on a float checkpoint to take float weights"
            )
        self._waiting.setdefault(group, {})[name] = LazyTensor.of(tensor.clone())
        if len(self._waiting[group]) == len(self._groups[group]):
            contents = self._checkpoint.decode(self._waiting.pop(group), whole=False)
            raise_first(contents.faults.values())
            yield from self._present(contents)

    def _present(self, contents: Contents, title: str | None = None) -> Iterator[tuple[str, Tensor]]:
        entries = contents.entries
        biases = {layer_of(n): e for n, e in entries.items() if n.endswith(".bias") and isinstance(e, LazyTensor)}
        dequantized: set[str] = set()
        # In order of name, a layer's pieces follow each other even if they are in several files.
        # Llama 4's loader takes no single expert after a stack of them.
        names = sorted(entries.keys() - _UNUSED, key=lambda name: (name.endswith(_LLAMA4_STACKS), name))
        for name in progress(names, title) if title else names:
            if isinstance(entry := entries[name], LazyWeight):
                yield name, StoredWeight(layer_of(name), entry, biases.get(layer_of(name)), self._dtype, dequantized)
            else:
                yield name, entry.memory_map() if entry.memory_map and _is_table(name) else entry.read()
        for name, scale in contents.unapplied.tensors.items() if self._fp8_cache else ():
            if name.endswith(_CACHE_SCALES):
                # Of scales for each head, the largest clips none, and FP8 keeps its precision for the smaller values.
                yield name, scale.read().float().amax()
        self._float_biases |= {
            f"{layer}.bias": bias
            for layer, bias in biases.items()
            if layer in dequantized or not isinstance(entries.get(f"{layer}.weight"), LazyWeight)
        }
        if dequantized:
            logger.warning("This model needs float weights for %s, so narrows dequantized them.", some(dequantized))


def _is_table(name: str) -> bool:
    return ".engram.embed." in name


def _group_of(name: str) -> str:
    return layer_of(name).removesuffix(".module")


def _signature(entry: LazyTensor | LazyWeight) -> Hashable:
    if isinstance(entry, LazyTensor):
        return entry.shape
    return entry.shape, entry.scheme, entry.group_size, entry.has_zero_points, entry.has_group_index
