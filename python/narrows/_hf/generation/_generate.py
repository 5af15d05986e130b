"""Generates one sequence at a time, from a static cache where the model allows it, and on a GPU in a CUDA graph."""

import functools
import warnings
from collections.abc import Callable, Mapping
from subprocess import CalledProcessError
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria

from narrows._hf._mixin import original_class
from narrows._hf.generation._cpu_blocks import cpu_blocks
from narrows._hf.generation._cpu_decoder import CpuDecoder
from narrows._hf.generation._cuda_graph import capture
from narrows._hf.generation._finite import check_finite
from narrows._hf.generation._graph_decoder import GraphDecoder, has_static_steps

# Attention reads all of a static cache, so it starts with room for no more new tokens than this.
_FIRST_ROOM = 1024
_CPU_GROWTH = 64
# Options of a generation config under which the model sees more than one sequence that grows by a token.
_OTHER_PASSES = ("guidance_scale", "prefill_chunk_size", "prompt_lookup_num_tokens", "token_healing")

Decoder = GraphDecoder | CpuDecoder


def make_decoder(model: Any, batch: int, length: int) -> Decoder:
    """For a model that has static steps."""
    blocks = cpu_blocks(model) if batch == 1 and model.device.type == "cpu" else None
    return GraphDecoder(model, batch, length) if blocks is None else CpuDecoder(model, blocks, length)


class Generator:
    """Runs `generate` of a transformers model, and keeps the cache and the graph from one call to the next.

    Use it under `torch.inference_mode`, and leave the model as it is between calls.
    """

    def __init__(self, model: Any, tokenizer: Any, *, compile: bool) -> None:
        self._model, self._tokenizer, self._compile = model, tokenizer, compile
        self._is_gpu = model.device.type == "cuda"
        self._decoder: Decoder | None = None
        self._step: Callable[[], Tensor]

    def prepare(self, inputs: Mapping[str, Any], max_new_tokens: int) -> bool:
        """Allocates, compiles and captures ahead of `generate`. Returns whether these inputs get a static cache."""
        with self._on_device():
            # An image changes the positions and masks of its prompt, in ways that only the model's own code knows.
            if inputs.keys() - {"input_ids", "attention_mask"} or not self._has_static_steps:
                return False
            self._reserve(inputs["input_ids"].shape[1] + (min(max_new_tokens, _FIRST_ROOM) if self._is_gpu else 1))
        return True

    def generate(self, inputs: Mapping[str, Any], streamer: Any, *, max_new_tokens: int, **sampling: Any) -> None:
        """Puts the prompt and then each new token to a streamer of transformers.

        Raises ValueError if the logits are not finite.

        Args:
            inputs: The model's arguments for one prompt without padding, on its device.
            streamer: Has `put` and `end`.
            max_new_tokens: The limit.
            sampling: Options of a generation config. The model's own config gives the others.
        """
        model = self._model
        options = {**inputs, **sampling, "max_new_tokens": max_new_tokens, "num_beams": 1, "num_return_sequences": 1}
        # `generate` hands its tokenizer to no custom loop, and so could not build this criterion itself.
        stop_strings, options["stop_strings"] = model.generation_config.stop_strings, None
        criteria = [StopStringCriteria(self._tokenizer, stop_strings)] if stop_strings else []
        options["stopping_criteria"] = StoppingCriteriaList(criteria)
        with self._on_device():
            if self.prepare(inputs, max_new_tokens):
                loop = functools.partial(self._decode, streamer)
                # Without these two, `generate` would allocate a cache of its own.
                model.generate(**options, custom_generate=loop, use_cache=False, cache_implementation=None)
                return
            # The check reads a result on the host, which a model that transformers compiled could not.
            with model.register_forward_hook(lambda _model, _inputs, out: check_finite(model, out.logits[:, -1])):
                # Fine-tuning often leaves `use_cache` off in a config.
                options |= {"use_cache": True, "disable_compile": True}
                model.generate(**options, streamer=streamer, tokenizer=self._tokenizer)

    @functools.cached_property
    def _has_static_steps(self) -> bool:
        model = self._model
        has_other_passes = any(getattr(model.generation_config, name, None) for name in _OTHER_PASSES)
        is_plain = original_class(model).generate is GenerationMixin.generate and not has_other_passes
        return is_plain and has_static_steps(model)

    def _on_device(self) -> torch.cuda.device:
        return torch.cuda.device(self._model.device if self._is_gpu else -1)

    def _decode(
        self,
        streamer: Any,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **_unused: Any,
    ) -> Tensor:
        """A `custom_generate` loop. `generate` has turned the options into its processors and criteria."""
        decoder = self._decoder
        assert decoder is not None
        streamer.put(input_ids.cpu())
        logits = decoder.prefill(input_ids)
        while True:
            scores = logits_processor(input_ids, logits.to(torch.float32, copy=True))
            token = _sample(scores) if generation_config.do_sample else scores.argmax(-1, keepdim=True)
            input_ids = torch.cat([input_ids, token], 1)
            is_last = stopping_criteria(input_ids, None)
            # The first wait for the GPU, so that all of the above was launched while the step ran.
            check_finite(model, logits)
            chosen = token[0].cpu()
            if is_last:
                streamer.put(chosen)
                streamer.end()
                return input_ids
            decoder.tokens.copy_(token)
            decoder.position.fill_(input_ids.shape[1] - 1)
            self._reserve(input_ids.shape[1])
            logits = self._step()
            streamer.put(chosen)  # While the step runs.

    def _reserve(self, tokens: int) -> None:
        if self._decoder is not None and tokens <= self._decoder.length:
            return
        # On a GPU each length is compiled, so few are used, and torch's cache on disk serves later runs.
        # A `CpuDecoder` reads only what its cache holds, so room costs it nothing.
        doubles = self._is_gpu or isinstance(self._decoder, CpuDecoder)
        length = 1 << (tokens - 1).bit_length() if doubles else tokens + -tokens % _CPU_GROWTH
        if self._decoder is None:
            self._decoder = make_decoder(self._model, 1, length)
        else:
            self._decoder.grow(length)
        decoder = self._decoder
        self._step = self._capture_step(decoder) if self._is_gpu and isinstance(decoder, GraphDecoder) else decoder.step

    def _capture_step(self, decoder: GraphDecoder) -> Callable[[], Tensor]:
        if self._compile:
            try:
                with decoder.compiled():
                    return capture(decoder.step)
            # Triton raises the first three for want of itself, a C compiler, or Python's headers.
            except (ImportError, RuntimeError, CalledProcessError, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                warnings.warn(f"decoding without torch.compile: {str(error).splitlines()[0]}", stacklevel=1)
                self._compile = False
        return capture(decoder.step)


def _sample(scores: Tensor) -> Tensor:
    """An exponential race, as in `torch.multinomial`, which would abort the GPU's context on a NaN."""
    chances = scores.softmax(-1)
    return (chances / torch.empty_like(chances).exponential_()).argmax(-1, keepdim=True)
