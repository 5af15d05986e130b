"""Runs a causal model of transformers in steps that a CUDA graph can hold."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, StaticCache, cache_utils

from narrows._hf._select import decoder_lists
from narrows._hf.generation._static_cache import IMPLEMENTATION, StaticLayer
from narrows._hf.models.deepseek_v32._metadata import SPARSE

_PLAIN_LAYERS = (cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer)


def has_static_steps(model: Any) -> bool:
    """Whether a `GraphDecoder` can run the model, and on a GPU, whether a CUDA graph can hold its step."""
    return _count_layers(model) > 0 and not (model.device.type == "cuda" and _waits_for_gpu(model))


def _waits_for_gpu(model: Any) -> bool:
    """Whether a step reads a result on the host, as a rope that follows the length does. No graph can hold that."""
    decoder, mode = GraphDecoder(model, 1, 16), torch.cuda.get_sync_debug_mode()
    decoder.step()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        decoder.step()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return False


def _count_layers(model: Any) -> int:
    """The layers of the model's cache, or 0 if a `StaticLayer` cannot stand for each."""
    if not model._can_compile_fullgraph or model._is_stateful or not model._supports_attention_backend:
        return 0
    if "longrope" in str(getattr(model.config.get_text_config(), "rope_parameters", None)):
        return 0  # Past some length, all the keys are made again with other angles.
    layers = StaticCache(model.config, max_cache_len=1).layers
    kinds = (cache_utils.StaticIndexedLayer,) if model.config._attn_implementation == SPARSE else _PLAIN_LAYERS
    return len(layers) if all(type(layer) in kinds for layer in layers) else 0


class GraphDecoder:
    """A static cache of `length` tokens for `batch` sequences of one length, for a model that has static steps.

    `step` reads `tokens` and `position`, which the caller writes in place. Use it under `torch.inference_mode`.
    """

    def __init__(self, model: Any, batch: int, length: int) -> None:
        self.model = model
        self.length = length
        self.tokens = torch.zeros(batch, 1, dtype=torch.int64, device=model.device)
        self.position = torch.zeros(1, dtype=torch.int64, device=model.device)
        self._layers = [StaticLayer(batch, length) for _ in range(_count_layers(model))]
        self._cache = Cache(layers=list(self._layers))
        self.prefill(self.tokens[:1])  # Allocates the cache.

    def prefill(self, prompt: Tensor) -> Tensor:
        """Starts every sequence with the `[1, T]` prompt. Returns the `[1, V]` logits of the next token."""
        return self._run(prompt, torch.arange(prompt.shape[1], device=prompt.device), None)

    def step(self) -> Tensor:
        """Puts `tokens` at `position`. Returns the `[batch, V]` logits of the next ones."""
        return self._run(self.tokens, self.position, self.position)

    def grow(self, length: int) -> None:
        for layer in self._layers:
            layer.grow(length)
        self.length = length

    @contextlib.contextmanager
    def compiled(self) -> Iterator[None]:
        """Runs the decoder blocks through torch.compile. Blocks of one kind share their code, so one is compiled."""
        blocks = self._blocks()
        for block, layer in zip(blocks, self._layers, strict=False):
            vars(block)["forward"] = functools.partial(self._call_compiled, block, _OneLayer(layer))
        try:
            yield
        finally:
            for block in blocks:
                del vars(block)["forward"]

    def _run(self, ids: Tensor, positions: Tensor, place: Tensor | None) -> Tensor:
        for layer in self._layers:
            layer.position = place
        config = self.model.config.get_text_config()
        original = config._attn_implementation
        config._attn_implementation = IMPLEMENTATION if original == "sdpa" else original
        try:
            inputs = {"position_ids": positions[None], "past_key_values": self._cache, "use_cache": True}
            # The class's, since this decoder may itself stand in for the instance's.
            logits: Tensor = _forward(self.model, ids, **inputs, logits_to_keep=1).logits
        finally:
            config._attn_implementation = original
        return logits[:, -1]

    def _blocks(self) -> list[nn.Module]:
        """One for each layer of the cache, or none if the model is not built so."""
        wanted = [{index} for index in range(len(self._layers))]
        for blocks in decoder_lists(self.model):
            if list(map(_cache_indices, blocks)) == wanted:
                return list(blocks)
        return []

    def _call_compiled(self, block: nn.Module, layer: "_OneLayer", *args: Any, **kwargs: Any) -> Any:
        def narrowed(value: Any) -> Any:
            return layer if value is self._cache else value

        return _compiled_forward()(block, *map(narrowed, args), **{name: narrowed(v) for name, v in kwargs.items()})


class _OneLayer:
    """Stands for the cache in one block. torch.compile would specialize on the block's index in the real one."""

    def __init__(self, layer: StaticLayer) -> None:
        self._layer = layer

    def update(self, keys: Tensor, values: Tensor, *_index: Any, **_options: Any) -> tuple[Tensor, Tensor]:
        return self._layer.update(keys, values)

    def update_indexer(self, keys: Tensor, _index: int) -> Tensor:
        return self._layer.update_indexer(keys)


def _cache_indices(block: nn.Module) -> set[Any]:
    return {getattr(module, "layer_idx", None) for module in block.modules()} - {None}


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


@functools.cache
def _compiled_forward() -> Callable[..., Any]:
    return torch.compile(_forward, fullgraph=True, dynamic=False)
