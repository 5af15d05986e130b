"""Puts a static cache, and on a GPU a CUDA graph, under transformers' `generate`."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput

from narrows._hf.generation._graph_decoder import GraphDecoder, has_static_steps

# Attention reads all of a static cache, so it starts with room for no more new tokens than this.
_FIRST_ROOM = 1024
_CPU_GROWTH = 64
# Options of a generation config under which the model sees more than one sequence that grows by a token.
_OTHER_PASSES = ("guidance_scale", "prefill_chunk_size", "prompt_lookup_num_tokens", "token_healing")


@contextlib.contextmanager
def static_decoding(model: Any, prompt_tokens: int, new_tokens: int, *, compile: bool) -> Iterator[dict[str, Any]]:
    """Gives the arguments to add to one `model.generate` of one sequence: none, if the model cannot decode so."""
    is_gpu = model.device.type == "cuda"
    with torch.cuda.device(model.device if is_gpu else -1):
        if any(getattr(model.generation_config, name, None) for name in _OTHER_PASSES) or not has_static_steps(model):
            yield {}
            return
        first_room = min(new_tokens, _FIRST_ROOM) if is_gpu else 1
        vars(model)["forward"] = _Forward(model, prompt_tokens, first_room, compile=compile)
        try:
            yield {"use_cache": False, "cache_implementation": None}  # So generate keeps no cache of its own.
        finally:
            del vars(model)["forward"]


class _Forward:
    """Stands for the model's `forward`, and takes the whole sequence each time."""

    def __init__(self, model: Any, prompt_tokens: int, room: int, *, compile: bool) -> None:
        self._prompt_tokens = prompt_tokens
        self._compile = compile
        self._is_gpu = model.device.type == "cuda"
        self._decoder = GraphDecoder(model, 1, self._cache_length(prompt_tokens + room))
        self._step = self._prepare_step()

    def __call__(self, input_ids: Tensor, **_unused: Any) -> CausalLMOutput:
        decoder, length = self._decoder, input_ids.shape[1]
        if length == self._prompt_tokens:
            return _output(decoder.prefill(input_ids))
        decoder.tokens.copy_(input_ids[:, -1:])
        decoder.position.fill_(length - 1)
        if length > decoder.length:
            decoder.grow(self._cache_length(length))
            self._step = self._prepare_step()
        return _output(self._step())

    def _cache_length(self, tokens: int) -> int:
        """On a GPU each length is compiled, so few are used, and torch's cache on disk serves later runs."""
        return 1 << (tokens - 1).bit_length() if self._is_gpu else tokens + -tokens % _CPU_GROWTH

    def _prepare_step(self) -> Callable[[], Tensor]:
        if not self._is_gpu:
            return self._decoder.step
        if self._compile:
            try:
                with self._decoder.compiled():
                    return _capture(self._decoder.step)
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                warnings.warn(f"decoding without torch.compile: {str(error).splitlines()[0]}", stacklevel=1)
                self._compile = False
        return _capture(self._decoder.step)


def _output(logits: Any) -> CausalLMOutput:
    return CausalLMOutput(logits=logits[:, None])


def _capture(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A step may run twice: it writes the same entries again."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # Compiling, loading kernels and making this stream's workspaces must precede the capture.
    with torch.cuda.graph(graph, stream=stream):
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay
