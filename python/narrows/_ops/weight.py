"""Quantized weights, repacked for their device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import tvm_ffi
from torch import Tensor

from narrows._devices import resolve_device
from narrows._native import integer, integers, library
from narrows._ops.dispatch import load_time_tensor, optional_load_time_tensors, traceable
from narrows._ops.pickling import to_bytes


class QuantizedWeight:
    """An immutable weight `[N, K]`, or `[E, N, K]` for experts. `quantize_weight` and `pack_weight` make one."""

    # Code that assigns to a layer's `weight.data` must fail, and not set an attribute that nothing reads.
    __slots__ = (
        "__weakref__",
        "_accepts_quantized",
        "_descriptor",
        "_native_descriptor",
        "_scheme",
        "_shape",
        "_storage",
    )

    def __init__(self, _packed: Sequence[Any]) -> None:
        storage, descriptor, scheme, shape = _packed
        self._storage: Tensor = torch.from_dlpack(storage)
        # torch.compile can follow only the plain tuple, and the library reads the other without converting it.
        self._descriptor = tuple(descriptor)
        self._native_descriptor = tvm_ffi.Shape(self._descriptor)
        self._scheme = str(scheme)
        self._shape = tuple(shape)
        self._accepts_quantized = bool(library.accepts_quantized(storage, self._native_descriptor))

    @property
    def scheme(self) -> str:
        """The scheme's canonical name."""
        return self._scheme

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def device(self) -> torch.device:
        return self._storage.device

    @property
    def nbytes(self) -> int:
        """The memory that the codes and scales take on the device."""
        return self._storage.numel()

    def dequantize(self) -> Tensor:
        """The real values, in float32."""
        return _dequantize_weight(*weight_arguments("weight", self), self._shape)

    def unpack(self) -> dict[str, Any]:
        """The arguments of `pack_weight` that give this weight: `scheme`, and tensors for the rest."""
        parts = library.unpack_weight(self._storage, self._native_descriptor)
        tensors = {
            str(name): torch.tensor(tuple(part), device=self.device) if name == "columns" else torch.from_dlpack(part)
            for name, part in parts.items()
        }
        return {**tensors, "scheme": self._scheme}

    def to(self, device: torch.device | str | int) -> QuantizedWeight:
        """This weight, repacked for `device`."""
        target = resolve_device(device)
        if target == self.device:
            return self
        parts = self.unpack()
        return _repack({name: part.to(target) if isinstance(part, Tensor) else part for name, part in parts.items()})

    @staticmethod
    def cat(parts: Iterable[QuantizedWeight]) -> QuantizedWeight:
        """Joins weights along N without requantizing, or raises ValueError if their scales rule that out.

        Per-tensor scales that differ become per-channel scales.
        """
        if not isinstance(parts, Iterable):
            raise ValueError(f"cat: parts must be a sequence of QuantizedWeight, got {type(parts).__name__}")
        return _join(library.concat_weights, list(parts))

    def shard(self, mode: str, rank: int, world_size: int, *, splits: Sequence[int] | None = None) -> QuantizedWeight:
        """One rank's slice for tensor parallelism. Every element keeps its exact value, wherever the cut falls.

        Args:
            mode: "column" cuts N, so that the ranks' outputs are concatenated; "row" cuts K, so that they are summed.
            rank: From 0 to `world_size` - 1.
            world_size: Must divide what is cut.
            splits: For "column", the row counts of fused parts such as gate and up. Each part is cut alone.
        """
        if mode not in ("column", "row"):
            raise ValueError(f"shard: mode must be 'column' or 'row', got {mode!r}")
        sizes = tvm_ffi.Shape(() if splits is None else integers("splits", splits))
        cut = (mode == "row", integer("rank", rank), integer("world_size", world_size), sizes)
        return QuantizedWeight(library.shard_weight(self._storage, self._native_descriptor, *cut))

    def __repr__(self) -> str:
        return f"QuantizedWeight(scheme={self._scheme!r}, shape={self._shape}, device='{self.device}')"

    def __copy__(self) -> QuantizedWeight:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedWeight:
        return self

    def __reduce__(self) -> tuple[Callable[..., QuantizedWeight], tuple[Any, ...]]:
        parts = self.unpack()
        parts["values"], values_dtype = to_bytes(parts["values"])
        return _repack, (parts, values_dtype)


def _repack(parts: dict[str, Any], values_dtype: torch.dtype | None = None) -> QuantizedWeight:
    """Pickles refer to this function by name, and hold only the public form of a weight."""
    return pack_weight(**(parts if values_dtype is None else parts | {"values": parts["values"].view(values_dtype)}))


def _empty_floats(storage: Tensor, _descriptor: Sequence[int], shape: Sequence[int]) -> Tensor:
    return storage.new_empty(shape, dtype=torch.float32)


@traceable("dequantize_weight(Tensor storage, SymInt[] descriptor, SymInt[] shape) -> Tensor", _empty_floats)
def _dequantize_weight(storage: Tensor, descriptor: Sequence[int], shape: Sequence[int]) -> Tensor:
    out = _empty_floats(storage, descriptor, shape)
    library.dequantize_weight(storage, descriptor, out)
    return out


def weight_arguments(name: str, weight: object) -> tuple[Tensor, Sequence[int]]:
    """The storage and the descriptor by which a traceable operator takes a weight."""
    if not isinstance(weight, QuantizedWeight):
        raise ValueError(f"{name} must be a QuantizedWeight, got {type(weight).__name__}")
    return weight._storage, weight._descriptor if torch.compiler.is_dynamo_compiling() else weight._native_descriptor


def join_rows(*parts: QuantizedWeight) -> QuantizedWeight:
    """As `QuantizedWeight.cat`, also where a part ends inside a block of scales."""
    return _join(library.concat_any_rows, parts)


def stack_experts(experts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    return _join(library.stack_weights, experts)


def slice_rows(joined: QuantizedWeight, start: int, stop: int, scheme: str) -> QuantizedWeight:
    """Undoes `QuantizedWeight.cat` for one part, which had `scheme`."""
    return QuantizedWeight(library.slice_rows(joined._storage, joined._native_descriptor, start, stop - start, scheme))


def dequantize_rows(weight: QuantizedWeight, rows: Tensor) -> Tensor:
    """`weight.dequantize()[rows]`, on the CPU."""
    out = torch.empty(rows.numel(), weight.shape[-1], dtype=torch.float32, device="cpu")
    library.dequantize_rows(weight._storage, weight._native_descriptor, rows.flatten().long(), out)
    return out.view(*rows.shape, out.shape[1])


def _join(function: Callable[..., Any], parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    if not parts or not all(isinstance(part, QuantizedWeight) for part in parts):
        raise ValueError(f"cat: parts must be one or more QuantizedWeight, got {[type(p).__name__ for p in parts]}")
    storages = [part._storage for part in parts]
    return QuantizedWeight(function(storages[0], storages, [part._native_descriptor for part in parts]))


def quantize_weight(
    w: Tensor, scheme: str, *, group_size: int | None = 128, zero_points: bool = False
) -> QuantizedWeight:
    """Quantizes a finite float `[N, K]` or `[E, N, K]` on its device, each expert alone.

    For four-bit codes it searches each group's scale, with no data. `quantize_model` can calibrate instead.

    Args:
        w: float32, bfloat16 or float16.
        scheme: "w8a8_dynamic", "w4a8_dynamic", "w4a16", "w8a16", "nvfp4", "mxfp4", "mxfp4_fp8", "fp8_per_tensor",
            "fp8_per_channel", "fp8_block" or "fp8_block32". K must be a multiple of 16 for "nvfp4", and of 32 for the
            MXFP4 schemes and "fp8_block32".
        group_size: For "w4a8_dynamic", "w4a16" and "w8a16": 32, 64, 128 or 256, dividing K, or None for one scale an
            output channel. Other schemes ignore it.
        zero_points: For "w4a16" and "w8a16" with a `group_size`: gives each group a zero point.
    """
    w = load_time_tensor("w", w)
    group_size = None if group_size is None else integer("group_size", group_size)
    return QuantizedWeight(library.quantize_weight(w, str(scheme), group_size, None, bool(zero_points)))


def quantize_weighted(
    w: Tensor, scheme: str, group_size: int | None, importance: Tensor, *, zero_points: bool = False
) -> QuantizedWeight:
    """As `quantize_weight`. Where that searches for scales, `importance` `[K]` weights each column's squared error."""
    return QuantizedWeight(library.quantize_weight(w, scheme, group_size, importance, zero_points))


def pack_weight(
    values: Tensor,
    scale: Tensor,
    scheme: str,
    *,
    group_scale: Tensor | None = None,
    input_scale: Tensor | None = None,
    input_zero_point: Tensor | None = None,
    columns: Tensor | None = None,
    zero_point: Tensor | None = None,
    group_index: Tensor | None = None,
) -> QuantizedWeight:
    """Repacks finished codes and scales for their device, and changes no value. Experts put E before every shape.

    Args:
        values: int8 or float8_e4m3fn `[N, K]`. As int8, INT4 codes are -8 to 7 and E2M1 codes 0 to 15. Both may also
            come two to a byte, as uint8 `[N, K/2]`.
        scale: `[N]`; one element for "fp8_per_tensor"; `[ceil(N/128), ceil(K/128)]` for "fp8_block", or
            `[N, ceil(K/128)]` for a shard that was cut inside a block. Beside a `group_scale`, one element serves
            all rows.
        scheme: A scheme of `quantize_weight`, or "w8a8_static".
        group_scale: `[N, K/g]`, in any float type. The integer schemes take finite values, with g one of 32, 64, 128
            and 256. "nvfp4" needs E4M3 values with g = 16. The MXFP4 schemes and "fp8_block32" need E8M0 values with
            g = 32, and the latter also takes `[ceil(N/32), K/32]`.
        input_scale: For "w8a8_static", which needs it: one positive element.
        input_zero_point: For "w8a8_static": one integer from -128 to 127. Defaults to 0.
        columns: Two integers, from `unpack` of a shard that was cut inside a group or block: the weight is
            `values[:, first:last]`, and the other columns only pad it to the edges.
        zero_point: For "w4a16" and "w8a16": integers in the codes' range, of the shape of `group_scale`.
        group_index: For "w4a16" and "w8a16", but not for experts: each column's group `[K]`, as in GPTQ's activation
            order. A group may have up to 256 columns.
    """
    values, scale = load_time_tensor("values", values), load_time_tensor("scale", scale)
    group_scale, input_scale, input_zero_point, columns = optional_load_time_tensors(
        group_scale=group_scale, input_scale=input_scale, input_zero_point=input_zero_point, columns=columns
    )
    zero_point, group_index = optional_load_time_tensors(zero_point=zero_point, group_index=group_index)
    if columns is not None and (columns.shape != (2,) or columns.is_floating_point()):
        raise ValueError(f"pack_weight: columns must hold two integers, got {columns}")
    span = None if columns is None else tvm_ffi.Shape(tuple(columns.tolist()))
    return QuantizedWeight(
        library.pack_weight(
            values, scale, str(scheme), group_scale, input_scale, input_zero_point, span, zero_point, group_index
        )
    )
