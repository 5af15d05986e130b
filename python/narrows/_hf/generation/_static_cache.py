"""A cache of fixed size for transformers' models, and an attention over it that does not repeat KV heads."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from narrows._hf._compat import CacheLayerMixin, causal_mask_function, sdpa_attention_forward, sdpa_mask

_IMPLEMENTATION = "narrows_static"
_WITH_SINKS = "narrows_static_sinks"
_QUERIES_AT_ONCE = 512
_CUDNN_WIDTH = 128


class StaticLayer(CacheLayerMixin):
    """Keeps every token, also under a sliding window, so that no step depends on a count that the host keeps."""

    is_compileable = True
    is_sliding = False

    def __init__(self, batch: int, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._batch, self._length = batch, length
        # Where a step's token goes, as `[1]`. None while the model reads a prompt, which starts at 0.
        self.position: Tensor | None = None
        # Each is `[batch, heads, length, width]`: the keys and values, or whatever an adapter's attention appends.
        self._tensors: tuple[Tensor, ...] = ()

    def lazy_initialization(self, *states: Tensor) -> None:
        self._tensors = tuple(x.new_zeros(self._batch, x.shape[1], self._length, x.shape[3]) for x in states)
        self.keys, self.values, *_ = self._tensors
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any) -> Any:
        return self.append(key_states, value_states)

    def append(self, *states: Tensor) -> tuple[Tensor, ...]:
        """Stores a step's token and returns the whole tensors, or stores a prompt and returns it."""
        if self.position is not None:
            for stored, new in zip(self._tensors, states, strict=True):
                stored.index_copy_(2, self.position, new)
            return self._tensors
        if not self.is_initialized:
            self.lazy_initialization(*states)
        for stored, new in zip(self._tensors, states, strict=True):
            stored[:, :, : new.shape[2]] = new
        return states

    def grow(self, length: int) -> None:
        self._tensors = tuple(nn.functional.pad(x, (0, 0, 0, length - self._length)) for x in self._tensors)
        self.keys, self.values, *_ = self._tensors
        self._length = length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length if self.position is None else self._length, 0

    def get_seq_length(self) -> Any:
        return 0 if self.position is None else self.position[0]

    def get_max_length(self) -> int:
        return self._length


def static_attention(config: Any) -> tuple[str, str]:
    """The attention that a model uses by default, and the one here that takes its place."""
    return ("eager", _WITH_SINKS) if config.model_type == "gpt_oss" else ("sdpa", _IMPLEMENTATION)


def _mask(**options: Any) -> Tensor | None:
    """None for a plain causal prompt. Otherwise floats, to which every layer's attention would convert booleans."""
    is_prompt = 1 < options["q_length"] == options["kv_length"]
    if is_prompt and options["mask_function"] is causal_mask_function and options["allow_is_causal_skip"]:
        return None
    return _float_mask(**options)


def _float_mask(**options: Any) -> Tensor:
    """transformers' own copies a constant from the host, which no CUDA graph can hold."""
    seen: Any = sdpa_mask(**{**options, "allow_is_causal_skip": False})
    return torch.full_like(seen, torch.finfo(options["dtype"]).min, dtype=options["dtype"]).masked_fill_(seen, 0)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Given a mask, transformers would copy the whole cache for each of the heads that share it."""
    batch, heads, queries, width = query.shape
    if queries > 1 or attention_mask is None or attention_mask.shape[1] > 1 or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # Only cuDNN takes both a mask and shared heads on a GPU. Elsewhere such heads become the queries of one.
    has_cudnn = query.is_cuda and query.dtype != torch.float32 and width == value.shape[-1] <= _CUDNN_WIDTH
    if not has_cudnn:
        query = query.reshape(batch, key.shape[1], -1, width)
    out = nn.functional.scaled_dot_product_attention(
        query, key, value, attention_mask, scale=options.get("scaling"), enable_gqa=has_cudnn
    )
    return out.reshape(batch, 1, heads, -1), None


def _attend_with_sinks(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """gpt-oss's attention. The heads that share a KV head are the rows of one product."""

    def attend(q: Tensor, mask: Tensor) -> Tensor:
        rows, shared = q.shape[:3], key.shape[:2]
        logits = (q.reshape(*shared, -1, q.shape[3]) @ key.mT).view(*rows, -1).float() * options["scaling"] + mask
        sinks = options["s_aux"].float().view(1, -1, 1, 1).expand(*rows, 1)
        weights = torch.cat([logits, sinks], 3).softmax(3)[..., :-1].to(value.dtype)
        return (weights.reshape(*shared, -1, key.shape[2]) @ value).view(*rows, -1).transpose(1, 2)

    chunks = zip(query.split(_QUERIES_AT_ONCE, 2), attention_mask.split(_QUERIES_AT_ONCE, 2), strict=True)
    return torch.cat([attend(*chunk) for chunk in chunks], 1), None


AttentionInterface.register(_WITH_SINKS, _attend_with_sinks)
AttentionMaskInterface.register(_WITH_SINKS, _float_mask)
AttentionInterface.register(_IMPLEMENTATION, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
