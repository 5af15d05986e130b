"""One vLLM engine in this process, and the work that is measured on it."""

import contextlib
import itertools
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

from .timer import Timer

BATCHES = (1, 32, 128)
PROMPT = 4096
# A decoding request has a prompt of _CONTEXT tokens. It is timed after _SETTLING_STEPS, when all prompts have run.
_CONTEXT, _SETTLING_STEPS, _TIMED_STEPS, _SPARE_STEPS = 128, 16, 48, 8
_PROMPT_RUNS = 15
NO_WARMUP = {f"enable_{x}": False for x in ("jit_warmup", "cutedsl_warmup", "flashinfer_autotune")}


class Engine:
    def __init__(self) -> None:
        # Otherwise vLLM starts another interpreter to look at the class.
        for architecture in (Qwen3ForCausalLM, Qwen3MoeForCausalLM):
            ModelRegistry.register_model(architecture.__name__, architecture)
        self._request_ids = itertools.count()

    def start(self, folder: Path, config: dict[str, Any], options: dict[str, Any]) -> None:
        """With vLLM's default compilation and CUDA graphs."""
        self._vocabulary = config["vocab_size"]
        token_bytes = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
        graphs = {"decode_cudagraph_capture_request_sizes": BATCHES, "prefill_cudagraph_capture_token_sizes": [128]}
        settings = {
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_model_len": PROMPT + 1,
            "max_num_batched_tokens": PROMPT,
            "max_num_seqs": max(BATCHES),
            # The engines share the GPU. vLLM checks the fraction against the free memory, and then takes the bytes.
            "gpu_memory_utilization": 0.02,
            "kv_cache_memory_bytes": token_bytes * max(BATCHES) * 2 * _CONTEXT,
            "compilation_config": {name: list(sizes) for name, sizes in graphs.items()},
            "kernel_config": NO_WARMUP,
        }
        self._llm = LLM(str(folder), **settings | options)
        (self._model,) = self._llm.apply_model(lambda model: model)

    def warm_up(self) -> None:
        """Runs each case once, so that nothing is left to compile."""
        for batch in BATCHES:
            with self._decoding(batch):
                pass
        self._run_prompts(1)
        torch.cuda.empty_cache()

    def log_probabilities(self) -> dict[str, list[float]]:
        """Of tokens that are the same for every engine: 4,088 in prompts, and 1,024 in decode steps."""
        outputs = [self._generate([prompt], greedy(1, prompt_logprobs=0))[0] for prompt in self._prompts(8, 512)]
        prefill = [
            given[token].logprob
            for output in outputs
            for token, given in zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
        ]
        # A request may only repeat one token. vLLM reports the probability that it had before that restriction.
        prompts, decode = self._prompts(128, 16), []
        for first in range(0, len(prompts), 32):
            tokens = range(first, first + 32)
            forced = [greedy(9, logprobs=0, allowed_token_ids=[token]) for token in tokens]
            for token, output in zip(tokens, self._generate(prompts[first : first + 32], forced), strict=True):
                decode += [given[token].logprob for given in output.outputs[0].logprobs[1:]]
        return {"prefill": prefill, "decode": decode}

    def times(self) -> dict[str, dict[str, float]]:
        """By case: the GPU time of all layers, and the wall time of a whole step of the engine."""
        results = {}
        for batch in BATCHES:
            timer = _graph_timer()
            with self._decoding(batch), timer.running():
                run_steps(self._llm.llm_engine, _TIMED_STEPS)
            if timer.calls != _TIMED_STEPS:
                raise RuntimeError(f"{_TIMED_STEPS} decode steps replayed {timer.calls} CUDA graphs")
            with self._decoding(batch):
                results[f"decode_B{batch}"] = {
                    "us": timer.median_us(),
                    "wall_us": run_steps(self._llm.llm_engine, _TIMED_STEPS),
                }
        wall_us, timer = self._run_prompts(3), self._prompt_timer()
        with timer.running():
            self._run_prompts(_PROMPT_RUNS)
        if timer.calls != _PROMPT_RUNS:
            raise RuntimeError(f"{_PROMPT_RUNS} prompts took {timer.calls} forward passes")
        return results | {f"prefill_T{PROMPT}": {"us": timer.median_us(), "wall_us": wall_us}}

    def start_profiler(self) -> None:
        Timer.start_profiler()

    def timelines(self) -> dict[str, str]:
        """By case."""
        results = {}
        for batch in BATCHES:
            with self._decoding(batch):
                results[f"decode_B{batch}"] = _graph_timer().timeline(lambda: run_steps(self._llm.llm_engine, 3))
        return results | {f"prefill_T{PROMPT}": self._prompt_timer().timeline(lambda: self._run_prompts(2))}

    def _prompt_timer(self) -> Timer:
        return Timer(self._model, "forward", delay_ms=25)

    def _prompts(self, count: int, length: int) -> list[dict[str, list[int]]]:
        tokens = random.Random(f"{count} {length}")
        return [{"prompt_token_ids": tokens.choices(range(self._vocabulary), k=length)} for _ in range(count)]

    def _generate(self, prompts: list[dict[str, list[int]]], sampling: Any) -> Any:
        return self._llm.generate(prompts, sampling, use_tqdm=False)

    def _run_prompts(self, count: int) -> float:
        prompts, start = self._prompts(count, PROMPT), time.perf_counter()
        for prompt in prompts:
            self._generate([prompt], greedy(1))
        return 1e6 * (time.perf_counter() - start) / count

    @contextlib.contextmanager
    def _decoding(self, batch: int) -> Iterator[None]:
        """Meanwhile each step of the engine decodes `batch` requests."""
        engine, length = self._llm.llm_engine, _SETTLING_STEPS + _TIMED_STEPS + _SPARE_STEPS
        for prompt in self._prompts(batch, _CONTEXT):
            engine.add_request(f"decode-{next(self._request_ids)}", prompt, greedy(length))
        run_steps(self._llm.llm_engine, _SETTLING_STEPS)
        yield
        if engine.get_num_unfinished_requests() != batch:
            raise RuntimeError("requests ended while they were timed")
        while engine.has_unfinished_requests():
            engine.step()


def _graph_timer() -> Timer:
    return Timer(torch.cuda.CUDAGraph, "replay", delay_ms=1)


def greedy(tokens: int, **options: Any) -> Any:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, **options)


def run_steps(engine: Any, count: int) -> float:
    """The wall time of a step, in microseconds."""
    start = time.perf_counter()
    for _ in range(count):
        engine.step()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start) / count
