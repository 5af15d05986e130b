"""Runs a causal model of transformers in steps that a CUDA graph can hold."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from narrows._hf import _fused_group
from narrows._hf._compat import CACHE_ARGUMENT, count_kv_cache_layers, replace_attention
from narrows._hf._fused_block import FusedBlock
from narrows._hf._hooks import has_user_hooks
from narrows._hf._select import decoder_lists
from narrows._hf.generation._compile import compiled
from narrows._hf.generation._direct_step import DirectStep, has_direct_step
from narrows._hf.generation._static_cache import StaticLayer, static_attention
from narrows._hf.models import AdaptedModel


def has_static_steps(model: Any) -> bool:
    """Whether a `GraphDecoder` can run the model, and on a GPU, whether a CUDA graph can hold its step."""
    # A graph replays kernels, so a hook or a patched `forward` would run only once, at the capture.
    if any(map(has_user_hooks, model.modules())) or _count_layers(model) == 0:
        return False
    return not (model.device.type == "cuda" and _waits_for_gpu(model))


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
    config = model.config.get_text_config()
    if "longrope" in str(getattr(config, "rope_parameters", None)):
        return 0  # Past some length, all the keys are made again with other angles.
    return config.num_hidden_layers if _has_own_attention(model) else count_kv_cache_layers(model)


def _has_own_attention(model: Any) -> bool:
    return isinstance(model, AdaptedModel) and model._runs_own_attention()


class GraphDecoder:
    """A static cache of `length` tokens for `batch` sequences of one length, for a model that has static steps.

    `step` reads `tokens` and `position`, which the caller writes in place. Use it under `torch.inference_mode`, and
    leave the model as it is meanwhile: like a CUDA graph, a decoder does not follow changes to the weights.
    """

    def __init__(self, model: Any, batch: int, length: int) -> None:
        self.model = model
        self.length = length
        self.tokens = torch.zeros(batch, 1, dtype=torch.int64, device=model.device)
        self.position = torch.zeros(1, dtype=torch.int64, device=model.device)
        self._layers = [StaticLayer(batch, length) for _ in range(_count_layers(model))]
        # A captured graph reads its tables, so it outlives `compiled`.
        self._direct_step: DirectStep | None = None
        self._is_direct = False
        self._cache = Cache(layers=list(self._layers))
        replaced = functools.partial(replace_attention, model, *static_attention(model.config))
        self._context = model._pack_weights() if _has_own_attention(model) else replaced
        self.prefill(self.tokens[:1])  # Allocates the cache.
        if not all(layer.is_initialized for layer in self._layers):
            raise RuntimeError(f"this {type(model).__name__} did not write to the cache that it was given")

    def prefill(self, prompt: Tensor) -> Tensor:
        """Starts every sequence with the `[1, T]` prompt. Returns the `[1, V]` logits of the next token."""
        return self._run(prompt, torch.arange(prompt.shape[1], device=prompt.device), None)

    def step(self) -> Tensor:
        """Puts `tokens` at `position`. Returns the `[batch, V]` logits of the next ones."""
        if self._is_direct and self._direct_step is not None:
            return self._direct_step(self.tokens, self.position)
        return self._run(self.tokens, self.position, self.position)

    def grow(self, length: int) -> None:
        for layer in self._layers:
            layer.grow(length)
        self.length, self._direct_step = length, None

    @contextlib.contextmanager
    def compiled(self) -> Iterator[None]:
        """Makes `step` a `DirectStep` if the model has one. Otherwise the blocks run through torch.compile."""
        if self._direct_step is None and has_direct_step(self.model, self.length):
            self._direct_step = DirectStep(self.model, self._layers, self.length)
        blocks, self._is_direct = self._blocks(), True
        is_fast = _fused_group.has_fused_kernels(self.model.get_input_embeddings().weight)
        methods = ["_run" if is_fast and isinstance(block, FusedBlock) else "forward" for block in blocks]
        for block, method, layer in zip(blocks, methods, self._layers, strict=False):
            vars(block)[method] = functools.partial(self._call_compiled, block, method, _OneLayer(layer))
        try:
            yield
        finally:
            self._is_direct = False
            for block, method in zip(blocks, methods, strict=True):
                del vars(block)[method]

    def _run(self, ids: Tensor, positions: Tensor, place: Tensor | None) -> Tensor:
        for layer in self._layers:
            layer.position = place
        inputs = {"input_ids": ids, "position_ids": positions[None], CACHE_ARGUMENT: self._cache}
        with self._context():
            logits: Tensor = self.model(**inputs, use_cache=True, logits_to_keep=1).logits
        return logits[:, -1]

    def _blocks(self) -> list[nn.Module]:
        """One for each layer of the cache, or none if the model is not built so."""
        wanted = [{index} for index in range(len(self._layers))]
        for blocks in decoder_lists(self.model):
            if list(map(_cache_indices, blocks)) == wanted:
                return list(blocks)
        return []

    def _call_compiled(self, block: nn.Module, method: str, layer: "_OneLayer", *args: Any, **kwargs: Any) -> Any:
        def narrowed(value: Any) -> Any:
            return layer if value is self._cache else value

        if method == "_run" and args[1] is None:  # Zeros let the first block share the others' code.
            args = (args[0], torch.zeros_like(args[0]))
        options = {name: narrowed(value) for name, value in kwargs.items()}
        return compiled(_call)(block, method, *map(narrowed, args), **options)


class _OneLayer:
    """Stands for the cache in one block. torch.compile would specialize on the block's index in the real one."""

    def __init__(self, layer: StaticLayer) -> None:
        self._layer = layer

    def append(self, *states: Tensor) -> tuple[Tensor, ...]:
        return self._layer.append(*states)

    def update(self, keys: Tensor, values: Tensor, *_index: Any, **_options: Any) -> tuple[Tensor, ...]:
        return self._layer.append(keys, values)


def _cache_indices(block: nn.Module) -> set[Any]:
    return {getattr(module, "layer_idx", None) for module in block.modules()} - {None}


def _call(module: nn.Module, method: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(module), method)(module, *args, **kwargs)
