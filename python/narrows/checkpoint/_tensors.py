"""The tensors in a checkpoint's safetensors files, each read when it is needed."""

import functools
import mmap
import os
import resource
import warnings
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from narrows.checkpoint._entries import LazyTensor, some
from narrows.checkpoint._files import Files, refuse_lfs_pointer

SINGLE = ".safetensors"
INDEX = ".safetensors.index.json"
_MAX_SHARDS = 10_000
_MAX_NAME_BYTES = 255
_OTHER_OPEN_FILES = 512
_TYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


def standard_weights(files: Files) -> str:
    """The file that holds or lists the weights, under transformers' names.

    A save by transformers leaves the other of the two behind. It then reads the single file and vLLM the index, so
    one of them gets the older model.
    """
    single, index = f"model{SINGLE}", f"model{INDEX}"
    found = files.matching(single, index)
    if not found:
        raise ValueError(files.lacks(f"{single} or {index}") + "; narrows reads only safetensors weights")
    if len(found) == 1:
        return found[0]
    shards = whole_checkpoint(files, index)
    if shards and single not in shards:
        raise two_checkpoints(files, single, index)
    return index if len(shards) > 1 else single


def whole_checkpoint(files: Files, weights: str) -> set[str]:
    """The files that a weights file or an index stands for, or none unless they are all there."""
    try:
        shards = set(read_index(files, weights).values()) if weights.endswith(".json") else {weights}
    except ValueError:
        return set()
    return shards if all(files.is_remote(shard) or files.find(shard) for shard in shards) else set()


def two_checkpoints(files: Files, first: str, second: str) -> ValueError:
    return ValueError(
        f"{files.name} holds two checkpoints, in {first} and {second}, so it is unclear which to read; "
        "remove the older one's files"
    )


def open_tensors(files: Files, weights: str, *, download: bool) -> dict[str, LazyTensor]:
    """Reads the headers of the file `weights`, or of those that it lists if it is an index."""
    _check_inside(files, weights, "the config")
    listed = read_index(files, weights) if weights.endswith(INDEX) else {}
    tensors: dict[str, LazyTensor] = {}
    shards = sorted(set(listed.values())) or [weights]
    _allow_open_files(2 * len(shards) + _OTHER_OPEN_FILES)
    for file in shards:
        for name, tensor in _remote(files, file) if files.is_remote(file) and not download else _local(files, file):
            if name in tensors and name not in listed:
                raise ValueError(f"{files.name} holds the tensor {name} in two files, one of them {file}")
            # Of two copies, the index says which counts.
            if name not in tensors or listed[name] == file:
                tensors[name] = tensor
    if absent := listed.keys() - tensors.keys():
        raise ValueError(f"{files.name} lacks {some(absent)}, which {weights} lists")
    return tensors


def _allow_open_files(count: int) -> None:
    """Every shard stays open twice, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))


def read_index(files: Files, index: str) -> dict[str, str]:
    weight_map = files.read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise ValueError(f"{index} of {files.name} has no weight_map")
    shards = {str(file) for file in weight_map.values()}
    if len(shards) > _MAX_SHARDS:
        raise ValueError(f"{index} of {files.name} lists more than {_MAX_SHARDS:,} files")
    for shard in shards:
        _check_inside(files, shard, index)
    return {name: str(file) for name, file in weight_map.items()}


def _check_inside(files: Files, file: str, source: str) -> None:
    if len(file.encode(errors="replace")) > _MAX_NAME_BYTES:
        raise ValueError(f"{source} of {files.name} has a file name of more than {_MAX_NAME_BYTES} bytes")
    if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
        raise ValueError(f"{source} of {files.name} names {file}, which is outside the folder")


class _OpenFile:
    """A safetensors file, which stays the same one even if a save replaces it."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        try:
            # A lasting memory map would keep every weight that was read in the process's resident memory.
            self._opened = safe_open(path, framework="pt", backend="pread")
        except SafetensorError as error:
            refuse_lfs_pointer(path)
            raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from None

    def tensors(self) -> Iterator[tuple[str, LazyTensor]]:
        for name in self._opened.keys():  # noqa: SIM118
            yield name, self._tensor(name)

    def _tensor(self, name: str) -> LazyTensor:
        header = self._opened.get_slice(name)
        shape, dtype = tuple(header.get_shape()), _torch_type(name, header.get_dtype())
        read, read_rows, memory_map = (partial(how, name) for how in (self._opened.get_tensor, self._rows, self._map))
        return LazyTensor(shape, dtype, read, read_rows=read_rows, memory_map=memory_map)

    def _rows(self, name: str, start: int, stop: int) -> Tensor:
        """Without a memory map, the library reads all of a tensor for each slice of it."""
        with safe_open(f"/dev/fd/{self._file.fileno()}", framework="pt", backend="mmap") as mapped:
            rows: Tensor = mapped.get_slice(name)[start:stop]
            return rows.clone()

    def _map(self, name: str) -> Tensor:
        """For scattered reads. The library's map is writable, which Linux may refuse if it is larger than memory."""
        names, tensor = self._opened.offset_keys(), self._tensor(name)
        # The format allows no gap between the tensors or after them.
        rest = sum(self._tensor(later).nbytes for later in names[names.index(name) :])
        offset = os.fstat(self._file.fileno()).st_size - rest
        lead = offset % mmap.ALLOCATIONGRANULARITY
        memory = mmap.mmap(self._file.fileno(), lead + tensor.nbytes, access=mmap.ACCESS_READ, offset=offset - lead)
        memory.madvise(mmap.MADV_RANDOM)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            return torch.frombuffer(memory, dtype=tensor.dtype, offset=lead).view(tensor.shape)


def _local(files: Files, file: str) -> Iterator[tuple[str, LazyTensor]]:
    return _OpenFile(files.require(file)).tensors()


def _remote(files: Files, file: str) -> Iterator[tuple[str, LazyTensor]]:
    downloaded = functools.cache(lambda: dict(_local(files, file)))

    def read(name: str) -> Tensor:
        return downloaded()[name].read()

    for name, header in files.remote_header(file).tensors.items():
        yield name, LazyTensor(tuple(header.shape), _torch_type(name, header.dtype), partial(read, name), remote=True)


def _torch_type(name: str, stored: str) -> torch.dtype:
    if stored not in _TYPES:
        raise ValueError(f"{name} has the type {stored}, which narrows does not support")
    return _TYPES[stored]
