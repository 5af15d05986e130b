"""Weights that are packed for a GPU and lie in pinned host memory, where its kernels and the CPU's read them."""

import contextlib
import ctypes
import mmap
import weakref
from typing import Any

import torch
from torch import Tensor

from narrows._ops.weight import QuantizedWeight

_HUGE_PAGE = 2 << 20


class HostWeight(QuantizedWeight):
    """The same weight, which still counts as on its GPU and takes none of that GPU's memory.

    What is made from it, as by `shard` or by pickling, is an ordinary weight.
    """

    __slots__ = ("_pinned",)

    def __init__(self, weight: QuantizedWeight) -> None:
        self._pinned, storage = _allocate_mapped(weight.nbytes, weight.device)
        self._pinned.copy_(weight._storage)
        _assign(self, weight, storage)

    def copy_to_gpu(self) -> QuantizedWeight:
        """An ordinary weight, for later work on the current stream. The host does not wait for the copy."""
        weight = object.__new__(QuantizedWeight)
        _assign(weight, self, self._pinned.to(self.device, non_blocking=True, copy=True))
        return weight


def _assign(target: QuantizedWeight, source: QuantizedWeight, storage: Tensor) -> None:
    for slot in set(QuantizedWeight.__slots__) - {"__weakref__"}:
        setattr(target, slot, storage if slot == "_storage" else getattr(source, slot))


def _allocate_mapped(nbytes: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The same bytes as a tensor on the CPU and as one on the GPU. They stay pinned for as long as the second lives.

    torch's `pin_memory` would round the size up to a power of two, and never give the memory back.
    """
    pinned = _allocate_huge_pages(nbytes)
    with torch.cuda.device(device):
        mapping = _Mapping(pinned, device)
        mapped = torch.as_tensor(mapping, device=device)
    if mapped.data_ptr() != mapping.address:
        raise RuntimeError(f"torch copied the pinned memory to {device}, and did not map it")
    return pinned, mapped


def _allocate_huge_pages(nbytes: int) -> Tensor:
    """Huge pages are quicker to pin, and spare the GPU's TLB."""
    size = nbytes + 2 * _HUGE_PAGE if nbytes >= _HUGE_PAGE else nbytes
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # A forked process would get a copy of every pinned page at once.
    for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK):
        with contextlib.suppress(OSError):
            memory.madvise(advice)
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE if size > nbytes else 0
    # Not a slice, since torch asks at the start of a tensor's storage whether it is pinned.
    data = torch.frombuffer(memory, dtype=torch.uint8, count=nbytes, offset=start)
    data[:: mmap.PAGESIZE] = 0  # On all of torch's threads, where pinning would fault the pages in on one.
    return data


class _Mapping:
    """Pins a tensor, and shows it to torch as the GPU's memory."""

    def __init__(self, data: Tensor, device: torch.device) -> None:
        runtime: Any = torch.cuda.cudart()
        if error := int(runtime.cudaHostRegister(data.data_ptr(), data.nbytes, 0)):
            raise RuntimeError(f"cannot pin {data.nbytes} bytes of host memory: {torch.cuda.CudaError(error)}")
        weakref.finalize(self, _unpin, data, device).atexit = False
        self.address = _device_address(data.data_ptr())
        interface = {"shape": (data.nbytes,), "typestr": "|u1", "data": (self.address, False), "version": 2}
        self.__cuda_array_interface__ = interface


def _device_address(pinned: int) -> int:
    """Most systems use the host's own address, but not all."""
    address = ctypes.c_uint64()
    driver = ctypes.CDLL("libcuda.so.1")
    if error := driver.cuMemHostGetDevicePointer_v2(ctypes.byref(address), ctypes.c_void_p(pinned), 0):
        raise RuntimeError(f"the GPU cannot address pinned host memory: CUDA driver error {error}")
    return address.value


def _unpin(data: Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(data.data_ptr())
