"""Whole decoder blocks and their attention on the CPU, for `narrows generate`. See docs/decoder.md."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import tvm_ffi
from torch import Tensor

from narrows._native import library
from narrows._ops.weight import QuantizedWeight

_PAGE_TOKENS = 32


class Projection(NamedTuple):
    weight: QuantizedWeight
    bias: Tensor | None = None


class Router(NamedTuple):
    weight: Tensor
    top_k: int
    normalize: bool


class Block(NamedTuple):
    """As the C++ `DecoderBlock`."""

    attention_norm: Tensor
    mlp_norm: Tensor
    qkv: Projection
    attention_out: Projection
    gate_up: Projection
    down: Projection
    router: Router | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    window: int | None = None


class KvCache(NamedTuple):
    """`[..., pages, H_kv, D, 32]` and `[..., pages, H_kv, 32, D]`."""

    keys: Tensor
    values: Tensor

    @staticmethod
    def empty(blocks: int, tokens: int, kv_heads: int, dim: int, dtype: torch.dtype) -> "KvCache":
        start = (blocks, -(-tokens // _PAGE_TOKENS), kv_heads)
        tails = ((dim, _PAGE_TOKENS), (_PAGE_TOKENS, dim))
        return KvCache(*(torch.empty(*start, *tail, dtype=dtype, device="cpu") for tail in tails))


def gqa_attention(
    qkv: Tensor,
    cache: KvCache,
    position: int,
    cos: Tensor,
    sin: Tensor,
    *,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    softmax_scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """Appends `[T, (H + 2 H_kv) · D]` to one block's cache, and returns `[T, H · D]`."""
    out = qkv.new_empty(len(qkv), max(qkv.shape[-1] - 2 * cache.keys.shape[1:3].numel(), 0))
    library.gqa_attention(qkv, *cache, position, cos, sin, out, q_norm, k_norm, eps, softmax_scale, window)
    return out


class DecoderBlocks:
    """Calls `decoder_blocks`. It converts the blocks' hundreds of tensors for the library only once."""

    def __init__(
        self, blocks: Iterable[Block], *, eps: float, softmax_scale: float | None = None, activation: str = "silu"
    ) -> None:
        self._blocks = tvm_ffi.convert([_fields(block) for block in blocks])
        self._options = (eps, softmax_scale, activation)

    def __call__(self, x: Tensor, cache: KvCache, position: int, cos: Tensor, sin: Tensor, outputs: int = 1) -> Tensor:
        """Runs the float32 `[T, W]` tokens at `position`, and returns the hidden states of the last `outputs`."""
        out = x.new_empty(outputs, x.shape[-1])
        library.decoder_blocks(self._blocks, x, *cache, position, cos, sin, out, *self._options)
        return out


def _fields(value: Any) -> Any:
    if isinstance(value, Projection):
        return [value.weight._storage, value.weight._native_descriptor, _fields(value.bias)]
    if isinstance(value, tuple):
        return [_fields(field) for field in value]
    return value.detach().contiguous() if isinstance(value, Tensor) else value
