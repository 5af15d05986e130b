"""The KV cache of sparse attention, as layers that stand in transformers' `DynamicCache` and `StaticCache`.

`generate` and the user go on holding transformers' cache object, and crop, reorder or reset it through its public
methods. What a layer stores is narrows' alone.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, StaticCache

from narrows._hf._compat import CacheLayerMixin

LATENT_DIM, ROPE_DIM, INDEX_DIM = 512, 64, 128


class _SparseLayer(CacheLayerMixin):
    """Three tensors `[B, 1, T, width]`.

    Attributes:
        keys: A token's latent and its rotary key, in the model's type.
        values: The int8 codes of its index key.
        scales: The float32 scale of those codes.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False
    keys: Tensor
    values: Tensor

    def __init__(self, batch: int, length: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.values, self.scales = (
            torch.zeros(batch, 1, length, width, dtype=kind, device=device)
            for width, kind in ((LATENT_DIM + ROPE_DIM, dtype), (INDEX_DIM, torch.int8), (1, torch.float32))
        )
        self.is_initialized = True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The constructor has allocated the tensors."""

    def update(self, *_args: Any, **_options: Any) -> NoReturn:
        """What transformers' own attention calls."""
        raise ValueError("dense attention cannot go on from a cache that sparse attention has filled; use a new cache")

    def _map(self, function: Callable[[Tensor], Tensor]) -> None:
        self.keys, self.values, self.scales = function(self.keys), function(self.values), function(self.scales)


class _DynamicLayer(_SparseLayer):
    def append(self, keys: Tensor, values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Adds a step's tokens, and returns all that the layer holds."""
        if self.get_seq_length():
            pairs = ((self.keys, keys), (self.values, values), (self.scales, scales))
            keys, values, scales = (torch.cat(pair, 2) for pair in pairs)
        self.keys, self.values, self.scales = keys, values, scales
        return keys, values, scales

    def get_seq_length(self) -> int:
        return self.keys.shape[2]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens: int) -> None:
        """Removes `-tokens`. A positive number is the length to keep, as in transformers 5.17."""
        self._map(lambda tensor: tensor[:, :, : tokens or None])

    def reset(self) -> None:
        self._map(lambda tensor: tensor[:, :, :0].clone())

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map(lambda tensor: tensor[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda tensor: tensor.repeat_interleave(repeats, 0))


class _StaticLayer(_SparseLayer):
    """Its tensors keep their addresses, and its length is on the device, so that a CUDA graph can hold a step."""

    is_compileable = True

    def __init__(self, batch: int, length: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(batch, length, dtype, device)
        self._length = torch.zeros((), dtype=torch.int64, device=device)
        if not torch.compiler.is_compiling():
            for tensor in (self.keys, self.values, self.scales, self._length):
                torch._dynamo.mark_static_address(tensor)

    def append(self, keys: Tensor, values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Adds a step's tokens, and returns the whole tensors."""
        positions = torch.arange(keys.shape[2], device=keys.device) + self._length
        self._length.add_(keys.shape[2])
        for stored, new in ((self.keys, keys), (self.values, values), (self.scales, scales)):
            stored.index_copy_(2, positions, new)
        return self.keys, self.values, self.scales

    def get_seq_length(self) -> Any:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_max_length(self) -> int:
        return self.keys.shape[2]

    def crop(self, tokens: int) -> None:
        self._length.copy_(self._length.clamp(max=tokens) if tokens > 0 else (self._length + tokens).clamp(min=0))

    def reset(self) -> None:
        self._length.zero_()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._map(lambda tensor: tensor.copy_(tensor[beam_idx]))


def is_sparse(cache: Cache) -> bool:
    """Whether the layers are these, or the `GraphDecoder`'s."""
    return len(cache.layers) > 0 and hasattr(cache.layers[0], "append")


def why_not_convertible(cache: Cache) -> str | None:
    if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
        return "the cache is no plain DynamicCache or StaticCache"
    # A static cache's length is a tensor, on which a compiled model cannot branch.
    if cache.is_initialized and (torch.compiler.is_compiling() or cache.get_seq_length() > 0):
        return "dense attention has already filled the cache"
    return None


def convert(cache: Cache, layers: int, batch: int, dtype: torch.dtype, device: torch.device) -> None:
    """Replaces the layers of an empty cache."""
    kind, length = (_StaticLayer, cache.get_max_length()) if isinstance(cache, StaticCache) else (_DynamicLayer, 0)
    cache.layers = [kind(batch, length, dtype, device) for _ in range(layers)]
