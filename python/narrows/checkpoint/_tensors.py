"""The tensors in a checkpoint's safetensors files, each read when it is needed."""

from collections.abc import Iterator
from functools import partial
from pathlib import PurePosixPath

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from narrows.checkpoint._entries import LazyTensor, some
from narrows.checkpoint._files import Files, refuse_lfs_pointer

SINGLE = ".safetensors"
INDEX = ".safetensors.index.json"
_TYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


def standard_weights(files: Files) -> str:
    """The file that holds or lists the weights, under transformers' names."""
    single, index = f"model{SINGLE}", f"model{INDEX}"
    for file in (single, index):
        if files.matching(file):
            return file
    raise ValueError(files.lacks(f"{single} or {index}") + "; narrows reads only safetensors weights")


def open_tensors(files: Files, weights: str, *, download: bool) -> dict[str, LazyTensor]:
    """Reads the headers of the file `weights`, or of those that it lists if it is an index."""
    listed = read_index(files, weights) if weights.endswith(INDEX) else {}
    tensors: dict[str, LazyTensor] = {}
    for file in sorted(set(listed.values())) or [weights]:
        for name, tensor in _remote(files, file) if files.is_remote(file) and not download else _local(files, file):
            if name in tensors:
                raise ValueError(f"{files.name} holds the tensor {name} in two files, one of them {file}")
            tensors[name] = tensor
    if absent := listed.keys() - tensors.keys():
        raise ValueError(f"{files.name} lacks {some(absent)}, which {weights} lists")
    return tensors


def read_index(files: Files, index: str) -> dict[str, str]:
    weight_map = files.read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise ValueError(f"{index} of {files.name} has no weight_map")
    for shard in {str(file) for file in weight_map.values()}:
        if PurePosixPath(shard).is_absolute() or ".." in PurePosixPath(shard).parts:
            raise ValueError(f"{index} of {files.name} names {shard}, which is outside the folder")
    return {name: str(file) for name, file in weight_map.items()}


def _open(files: Files, file: str) -> safe_open:
    path = files.require(file)
    try:
        # A memory map would keep every float weight that was read in the process's resident memory.
        return safe_open(path, framework="pt", backend="pread")
    except SafetensorError as error:
        refuse_lfs_pointer(path)
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from None


def _local(files: Files, file: str) -> Iterator[tuple[str, LazyTensor]]:
    opened = _open(files, file)
    for name in opened.keys():  # noqa: SIM118
        header = opened.get_slice(name)
        dtype = _torch_type(name, header.get_dtype())
        yield name, LazyTensor(tuple(header.get_shape()), dtype, partial(opened.get_tensor, name))


def _remote(files: Files, file: str) -> Iterator[tuple[str, LazyTensor]]:
    def read(name: str) -> Tensor:
        tensor: Tensor = _open(files, file).get_tensor(name)
        return tensor

    for name, header in files.remote_header(file).tensors.items():
        yield name, LazyTensor(tuple(header.shape), _torch_type(name, header.dtype), partial(read, name), remote=True)


def _torch_type(name: str, stored: str) -> torch.dtype:
    if stored not in _TYPES:
        raise ValueError(f"{name} has the type {stored}, which narrows does not support")
    return _TYPES[stored]
