"""From a layer's hidden states to the queries and the cache of multi-head latent attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import tvm_ffi
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from narrows._native import flag, integer, library, real
from narrows._ops.dispatch import check_traceable_targets, load_time_tensor, optional_load_time_tensors, traceable
from narrows._ops.weight import QuantizedWeight

_Projection = Tensor | QuantizedWeight


class MlaPreprocessResult(NamedTuple):
    """`q_rope` is None without a `rope_cache`, and `q_down` is None unless it was asked for."""

    q: Tensor
    q_rope: Tensor | None
    q_down: Tensor | None


class MlaWeights:
    """One layer's immutable weights for `mla_preprocess`, checked and repacked for their device.

    With T the type of `kv_up`, a projection is a `QuantizedWeight` of any scheme or a matrix of T, and a vector is T or
    float32. D, Q and L are multiples of 64, and P and R of 32.

    Args:
        qkv_down: `[Q + L + R, D]`: the rows of `q_a_proj` and then of `kv_a_proj_with_mqa`, or those two as a pair.
        q_norm: `[Q]`, the weight of `q_a_layernorm`.
        q_up: `[H * (P + R), Q]`, `q_b_proj`.
        kv_norm: `[L]`, the weight of `kv_a_layernorm`.
        kv_up: bfloat16 or float16 `[H * (P + V), L]`, `kv_b_proj`. Its value rows are not used.
        num_heads: H, on this device.
        q_norm_bias: `[Q]`.
        qkv_down_bias: `[Q + L + R]`.
        q_up_bias: `[H * (P + R)]`.
        kv_cache_scale: `[1]`, for an int8 cache: the value of one step of its codes.
        q_scale: `[H]`, for an int8 cache: the same for each head's query.
        eps: Of both norms.
        rope_interleaved: Whether the weights keep the members of a rotary pair next to each other, as DeepSeek's do.
    """

    def __init__(
        self,
        qkv_down: _Projection | Sequence[_Projection],
        q_norm: Tensor,
        q_up: _Projection,
        kv_norm: Tensor,
        kv_up: Tensor,
        *,
        num_heads: int,
        q_norm_bias: Tensor | None = None,
        qkv_down_bias: Tensor | None = None,
        q_up_bias: Tensor | None = None,
        kv_cache_scale: Tensor | None = None,
        q_scale: Tensor | None = None,
        eps: float = 1e-6,
        rope_interleaved: bool = True,
    ) -> None:
        down = _projection("qkv_down", _fuse(qkv_down) if isinstance(qkv_down, Sequence) else qkv_down)
        q_up = _projection("q_up", q_up)
        q_norm, kv_norm, kv_up = map(load_time_tensor, ("q_norm", "kv_norm", "kv_up"), (q_norm, kv_norm, kv_up))
        optional = {
            "q_norm_bias": q_norm_bias,
            "qkv_down_bias": qkv_down_bias,
            "q_up_bias": q_up_bias,
            "kv_cache_scale": kv_cache_scale,
            "q_scale": q_scale,
        }
        heads = integer("num_heads", num_heads)
        eps, rope_interleaved = real("eps", eps), flag("rope_interleaved", rope_interleaved)
        storage, descriptor = library.pack_mla_weights(
            *(*_projection_arguments(down), *_projection_arguments(q_up), q_norm, kv_norm, kv_up, heads),
            *(*optional_load_time_tensors(**optional), eps, rope_interleaved),
        )
        rotary = down.shape[0] - len(q_norm) - len(kv_norm)
        self._sizes = (heads, len(q_norm), len(kv_norm), rotary)
        # Pickles must not hold a packed layout, so the float arguments are kept, in host memory.
        key_rows = kv_up.unflatten(0, (heads, -1))[:, : q_up.shape[0] // heads - rotary].flatten(0, 1)
        arguments: dict[str, Any] = {"qkv_down": down, "q_norm": q_norm, "q_up": q_up, "kv_norm": kv_norm, **optional}
        arguments |= {"kv_up": key_rows, "num_heads": heads, "eps": eps, "rope_interleaved": rope_interleaved}
        self._arguments = {
            name: x.detach().to("cpu", copy=True) if isinstance(x, Tensor) else x for name, x in arguments.items()
        }
        # As in QuantizedWeight, torch.compile gets plain tuples, and eager calls what the library reads directly.
        self._traced = (torch.from_dlpack(storage), tuple(descriptor), *_if_quantized(down), *_if_quantized(q_up))
        self._native = tuple(map(_to_native, self._traced))

    def __copy__(self) -> MlaWeights:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> MlaWeights:
        return self

    def __reduce__(self) -> tuple[Callable[..., MlaWeights], tuple[Any, ...]]:
        # The empty tensor stands for the device, so that torch.load's map_location can move it.
        return _repack, (self._arguments, self._traced[0].new_empty(0))


def _to_native(part: Tensor | tuple[int, ...] | None) -> object:
    if part is None:
        return None
    return tvm_ffi.Shape(part) if isinstance(part, tuple) else tvm_ffi.from_dlpack(part)


def _repack(arguments: dict[str, Any], like: Tensor) -> MlaWeights:
    """Pickles refer to this function by name."""
    moved: dict[str, Any] = {name: x.to(like.device) for name, x in arguments.items() if isinstance(x, _Projection)}
    return MlaWeights(**arguments | moved)


def _fuse(pair: Sequence[_Projection]) -> _Projection:
    quantized = [part for part in pair if isinstance(part, QuantizedWeight)]
    floats = [part for part in pair if isinstance(part, Tensor)]
    if len(pair) == len(quantized) == 2:
        try:
            return QuantizedWeight.cat(quantized)
        except ValueError as error:
            raise ValueError(f"MlaWeights: the pair in qkv_down cannot be fused: {error}") from None
    kinds = {(part.ndim, part.shape[1:], part.dtype, part.device) for part in floats}
    if len(pair) == len(floats) == 2 and len(kinds) == 1 and floats[0].ndim == 2:
        return torch.cat(floats)
    found = [(getattr(part, "dtype", type(part).__name__), *getattr(part, "shape", ())) for part in pair]
    raise ValueError(
        f"MlaWeights: a pair in qkv_down must be two QuantizedWeight, or two matrices of one width, type and device, "
        f"got {found}"
    )


def _projection(name: str, projection: _Projection) -> _Projection:
    return projection if isinstance(projection, QuantizedWeight) else load_time_tensor(name, projection)


def _projection_arguments(projection: _Projection) -> tuple[Tensor, Sequence[int] | None]:
    if isinstance(projection, QuantizedWeight):
        return projection._storage, projection._native_descriptor
    return projection, None


def _if_quantized(projection: _Projection) -> tuple[Tensor | None, tuple[int, ...]]:
    return (projection._storage, projection._descriptor) if isinstance(projection, QuantizedWeight) else (None, ())


# The results are arguments, because torch.compile lets no operator both change a tensor and return an optional one.
_mla_preprocess = traceable(
    "mla_preprocess(Tensor hidden, Tensor(a!) kv_cache, Tensor(b!)? rope_cache, Tensor? cos, Tensor? sin, "
    "Tensor slot_mapping, str cache_layout, Tensor storage, SymInt[] descriptor, Tensor? qkv_down, "
    "SymInt[] down_descriptor, Tensor? q_up, SymInt[] up_descriptor, Tensor(c!) q, Tensor(d!)? q_rope, "
    "Tensor(e!)? q_down) -> ()",
    lambda _hidden, kv_cache, rope_cache, *_: check_traceable_targets("kv_cache", kv_cache, "rope_cache", rope_cache),
    internal=["storage", "qkv_down", "q_up", "q", "q_rope", "q_down"],
)(library.mla_preprocess)


def mla_preprocess(
    hidden: Tensor,
    weights: MlaWeights,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    slot_mapping: Tensor | None = None,
    kv_cache: Tensor | None = None,
    rope_cache: Tensor | None = None,
    *,
    cache_layout: str = "row",
    return_q_down: bool = False,
) -> MlaPreprocessResult:
    """Projects, normalizes and rotates a layer's tokens, stores their keys, and returns their absorbed queries.

    The cache's format follows from its tensors, and the queries are split in the same way. Rotated pairs come out in
    halves. Neither the layer's input norm nor the softmax scale is applied.

    Args:
        hidden: `[N, D]` of the weights' type T.
        weights: The layer's.
        cos: T or float32 `[N, R]`, or `[N, R/2]` for two equal halves, already looked up by position. None for no
            rotation.
        sin: The same.
        slot_mapping: Required: int32 or int64 `[N]`. A slot outside the cache writes nothing.
        kv_cache: Required: T `[blocks, S, L + R]`, or uint8 `[blocks, S, 656]` in the format "v32_fp8". With a
            `rope_cache`, T or int8 `[blocks, S, L]`. Blocks are contiguous, and may lie any distance apart.
        rope_cache: T `[blocks, S, R]`.
        cache_layout: "row", or with a `rope_cache` "nz", Ascend's tiled order within each block.
        return_q_down: Whether to return the low-rank query after its norm, `[N, Q]`, as the indexer needs it.

    Returns:
        `q` is `[N, H, L + R]` of T. With a `rope_cache` it is `[N, H, L]` of the type of `kv_cache`, and `q_rope` is
        `[N, H, R]`.
    """
    if not isinstance(weights, MlaWeights):
        raise ValueError(f"mla_preprocess: weights must be an MlaWeights, got {type(weights).__name__}")
    if not (isinstance(hidden, Tensor) and isinstance(kv_cache, Tensor)):
        name, value = ("kv_cache", kv_cache) if isinstance(hidden, Tensor) else ("hidden", hidden)
        raise ValueError(f"mla_preprocess: {name} must be a tensor, got {type(value).__name__}")
    heads, rank, latent, rotary = weights._sizes
    shape = hidden.shape
    tokens = shape[0] if len(shape) == 2 else 0
    if rope_cache is None:
        q, q_rope = hidden.new_empty(tokens, heads, latent + rotary), None
    else:
        q = hidden.new_empty(tokens, heads, latent, dtype=torch.int8 if kv_cache.dtype is torch.int8 else None)
        q_rope = hidden.new_empty(tokens, heads, rotary)
    q_down = hidden.new_empty(tokens, rank) if flag("return_q_down", return_q_down) else None
    packed = weights._traced if is_dynamo_compiling() else weights._native
    _mla_preprocess(hidden, kv_cache, rope_cache, cos, sin, slot_mapping, str(cache_layout), *packed, q, q_rope, q_down)
    return MlaPreprocessResult(q, q_rope, q_down)
