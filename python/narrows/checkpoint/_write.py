"""Writes a checkpoint shard by shard."""

import contextlib
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from narrows.checkpoint import _msmodelslim
from narrows.checkpoint._atomic import new_folder as new_folder
from narrows.checkpoint._atomic import refuse_existing as refuse_existing
from narrows.checkpoint._atomic import replace_files
from narrows.checkpoint._compressed_tensors.writer import CompressedTensorsWriter
from narrows.checkpoint._entries import LazyTensor, LazyWeight, layer_of, schemes_of, some
from narrows.checkpoint._files import AWQ_CONFIG, CONFIG, GPTQ_CONFIG, MODELOPT_CONFIG, Files
from narrows.checkpoint._format import Draft, Writer
from narrows.checkpoint._progress import progress
from narrows.checkpoint._read import Checkpoint
from narrows.checkpoint._tensors import INDEX, SINGLE, read_index

# A shard waits in memory until it is full.
SHARD_BYTES = 2 * 10**9
# compressed-tensors 0.21 refuses files that have one, and so does vLLM.
_GROUP_INDEX = "it has a group_index, as GPTQ's activation order gives; `narrows quantize --scheme` quantizes it anew"
_WRITERS: dict[str, type[Writer]] = {
    writer.name: writer for writer in (CompressedTensorsWriter, _msmodelslim.MsmodelslimWriter)
}
_STALE_FILES = (
    f"model{SINGLE}",
    f"model{INDEX}",
    f"model-[0-9]*-of-*[0-9]{SINGLE}",
    MODELOPT_CONFIG,
    GPTQ_CONFIG,
    AWQ_CONFIG,
    *_msmodelslim.FILES,
)


def find_writer(name: str) -> type[Writer]:
    if name not in _WRITERS:
        raise ValueError(f"format must be {' or '.join(_WRITERS)}, got {name!r}")
    return _WRITERS[name]


def write_checkpoint(
    folder: Path, draft: Draft, kind: type[Writer], device: torch.device, shard_bytes: int, *, replaces: bool = False
) -> int:
    """Fills a folder from `new_folder` or `updated_folder`, and returns the size of the tensors.

    A checkpoint that `replaces` another may be all that remains of it, and so must hold every unapplied tensor.
    """
    _check_schemes(draft, kind)
    writer, shards = kind(draft), _Shards(folder, shard_bytes)
    written: set[str] = set()
    for name, entry in progress(draft.entries.items(), "Writing weights"):
        if isinstance(entry, LazyWeight) and layer_of(name) not in written:
            written.update(layers := writer.together(layer_of(name)))
            for tensors in _encode(writer, layers, device):
                shards.add(tensors)
        elif isinstance(entry, LazyTensor) and not writer.omits(name):
            shards.add({name: entry.read()})
    kept = {name: tensor.read() for name, tensor in draft.unapplied.tensors.items() if writer.keeps(name)}
    shards.add(kept)
    if dropped := draft.unapplied.tensors.keys() - kept.keys():
        problem = f"the {writer.name} format has no place for {some(dropped)}"
        if replaces:
            raise ValueError(f"{problem}, so it cannot replace a checkpoint; write it to a new folder")
        warnings.warn(problem, stacklevel=1)
    shards.finish(writer.stem)
    for file, content in writer.describe().items():
        _write_json(folder / file, content)
    return shards.total_bytes


def _check_schemes(draft: Draft, kind: type[Writer]) -> None:
    """Refuses what shows without reading a weight."""
    schemes = schemes_of(draft.entries)
    if kind.schemes and not schemes and not draft.unapplied.tensors:
        raise ValueError("the model has no quantized layer")
    for scheme in schemes:
        kind.check_scheme(scheme)
    for name, entry in draft.entries.items():
        if isinstance(entry, LazyWeight) and entry.has_group_index:
            raise _refusal(kind.name, layer_of(name), _GROUP_INDEX)


def _encode(writer: Writer, layers: list[str], device: torch.device) -> Iterator[dict[str, Tensor]]:
    weights = {layer: cast(LazyWeight, writer.draft.entries[f"{layer}.weight"]).read(device) for layer in layers}
    unpacked = {layer: weight.unpack() for layer, weight in weights.items()}
    for layer, parts in unpacked.items():
        if "columns" in parts:
            raise _refusal(writer.name, layer, "it is a shard that was cut inside a group or block")
        if "group_index" in parts:
            raise _refusal(writer.name, layer, _GROUP_INDEX)
    writer.prepare(unpacked)
    for layer, parts in unpacked.items():
        try:
            tensors = writer.encode(layer, weights[layer], parts)
        except ValueError as error:
            raise _refusal(writer.name, layer, str(error)) from None
        yield {f"{layer}.{part}": tensor for part, tensor in tensors.items()}


def _refusal(format_name: str, layer: str, reason: str) -> ValueError:
    return ValueError(f"the {format_name} format cannot hold {layer}: {reason}")


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


class _Shards:
    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self.total_bytes = 0
        self._folder = folder
        self._limit = shard_bytes
        self._waiting: dict[str, Tensor] = {}
        self._waiting_bytes = 0
        # The tensors' names in each file. The files are named by number until their count is known.
        self._written: list[list[str]] = []

    def add(self, tensors: dict[str, Tensor]) -> None:
        """Keeps the tensors of a layer in one file."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._waiting and tensors and self._waiting_bytes + size > self._limit:
            self._flush()
        for name, tensor in tensors.items():
            # safetensors refuses tensors that share memory.
            self._waiting[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self._waiting_bytes += size
        self.total_bytes += size

    def finish(self, stem: str) -> None:
        self._flush()
        count = len(self._written)
        weight_map: dict[str, str] = {}
        for index, names in enumerate(self._written):
            file = stem + SINGLE if count == 1 else f"{stem}-{index + 1:05}-of-{count:05}{SINGLE}"
            (self._folder / str(index)).rename(self._folder / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1:
            content = {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map}
            _write_json(self._folder / (stem + INDEX), content)

    def _flush(self) -> None:
        path = self._folder / str(len(self._written))
        try:
            save_file(self._waiting, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write the weights: {error}") from None
        # safetensors lets only the owner read its files.
        path.chmod(self._folder.stat().st_mode & 0o666)
        self._written.append(list(self._waiting))
        self._waiting, self._waiting_bytes = {}, 0


def updated_folder(path: Path) -> contextlib.AbstractContextManager[Path]:
    """Gives a folder to fill, whose files replace the checkpoint in `path` as one if all goes well. Others stay."""
    if path.is_dir() and (found := Files(path).matching(f"consolidated*{SINGLE}")):
        raise ValueError(f"{path} holds {some(found)}, which vLLM would read in place of the new weights")
    return replace_files(path, CONFIG, lambda: _checkpoint_files(Files(path)))


def _checkpoint_files(files: Files) -> list[str]:
    """The weights and the settings of any earlier checkpoint, which a program might read with the new ones."""
    names = files.matching(*_STALE_FILES)
    # A broken checkpoint names nothing, and is no reason to stop a save.
    with contextlib.suppress(ValueError):
        weights = Checkpoint(files).weights_file
        if weights not in names and weights in files.matching(f"*{SINGLE}", f"*{INDEX}"):
            names.append(weights)
    for index in [name for name in names if name.endswith(INDEX)]:
        with contextlib.suppress(ValueError):
            names += set(read_index(files, index).values()) & set(files.matching(f"*{SINGLE}"))
    return names
