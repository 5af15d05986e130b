"""One vLLM engine on a DeepSeek model, and the work that is measured on it."""

import itertools
import pkgutil
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from ..engine import NO_WARMUP, greedy, run_steps
from ..timer import Timer
from .faults import FAULTS
from .models import CONFIGS, text_config
from .results import OTHER_CHUNK, SHARD, STOCK, USUAL

BATCHES, CONTEXT, CHUNK = (32, 1), 32768, 8192
_TIMED_STEPS, _PROMPT_RUNS, _MAX_STEPS = 48, 5, 1024
# The contexts of the comparison. V4.1's consumers have a choice of candidates only after 16,384 tokens.
_COMPARED_CONTEXTS = {"v32": 8192, SHARD: 8192, "v4": 8192, "v41": 24576}
_COMPARED_ROWS, _COMPARED_REQUESTS, _COMPARED_STEPS = 4096, 6, 128
# For a batch of 32, and the windows and compressor states of a chunk.
_CACHE_GIB = {"v32": 4, SHARD: 1, "v4": 4, "v41": 4}


def register_model(config: dict[str, Any]) -> None:
    """Otherwise vLLM starts another interpreter to look at the class."""
    (name,) = config["architectures"]
    module = {"glm_moe_dsa": "deepseek_v32"}.get(config["model_type"], config["model_type"])
    ModelRegistry.register_model(name, pkgutil.resolve_name(f"vllm.models.{module}:{name}"))


class Engine:
    def start(self, folder: Path, model: str, method: str, **options: Any) -> None:
        self._name, self._is_stock, self._request_ids = model, method == STOCK, itertools.count()
        self._vocabulary = text_config(CONFIGS[model])["vocab_size"]
        self._chunk = CHUNK // 8 if model == SHARD else CHUNK
        self._batches: tuple[int, ...] = () if model == SHARD else BATCHES
        register_model(CONFIGS[model])
        graphs = {
            "decode_cudagraph_capture_request_sizes": sorted(BATCHES),
            "prefill_cudagraph_capture_token_sizes": [],
        }
        settings = {
            "skip_tokenizer_init": True,
            "language_model_only": True,
            "enable_prefix_caching": False,
            "enable_trace_replay": True,
            "max_model_len": CONTEXT + 2 * _MAX_STEPS,
            "max_num_batched_tokens": self._chunk,
            "max_num_seqs": max(BATCHES) + 1,
            "kv_cache_dtype": "fp8_ds_mla",
            "gpu_memory_utilization": 0.02,
            "kv_cache_memory_bytes": _CACHE_GIB[model] << 30,
            "kernel_config": NO_WARMUP,
        }
        if model == SHARD:
            settings |= {"enforce_eager": True, "attention_config": {"sparse_mla_force_mqa": True}}
        else:
            settings["compilation_config"] = graphs
        if self._is_stock:
            _act_as_one_of_eight_ranks(model)
        else:
            settings["quantization"] = "narrows"
        self._llm = LLM(str(folder), **settings | options)
        self._engine = self._llm.llm_engine
        core = self._engine.engine_core.engine_core
        self._scheduler, self._runner = core.scheduler, core.model_executor.driver_worker.worker.model_runner

    def log_probabilities(self) -> dict[str, dict[str, list[float]]]:
        """By run and phase, of tokens that are the same in all."""
        runs = {USUAL: self._score()}
        if self._is_stock:
            with mock.patch.object(self._scheduler, "max_num_scheduled_tokens", self._chunk // 2):
                return runs | {OTHER_CHUNK: self._score()}
        # The graphs were captured without the fault.
        with mock.patch.object(self._runner.cudagraph_manager, "_graphs_captured", False):
            for name, fault in FAULTS.items():
                with fault():
                    runs[name] = self._score()
        return runs

    def warm_up(self) -> None:
        """Compiles what the timed steps need, and leaves the requests of the largest batch waiting."""
        self._run_prompts(1)
        self._decoding = self._start_decoding(max(self._batches), CONTEXT, _MAX_STEPS) if self._batches else []
        torch.cuda.empty_cache()

    def times(self) -> dict[str, dict[str, float]]:
        """By case: the GPU time of all layers, and the wall time of a whole step of the engine."""
        results = {}
        for case in self._decode_cases():
            timer = _graph_timer()
            with timer.running():
                run_steps(self._engine, _TIMED_STEPS)
            if timer.calls != _TIMED_STEPS:
                raise RuntimeError(f"{_TIMED_STEPS} decode steps replayed {timer.calls} CUDA graphs")
            results[case] = {"us": timer.median_us(), "wall_us": run_steps(self._engine, _TIMED_STEPS)}
        if self._name == "v32":  # One rank alone would score eight times the rows that it does among eight.
            return results
        wall_us, timer = self._run_prompts(2), self._prompt_timer()
        with timer.running():
            self._run_prompts(_PROMPT_RUNS)
        if timer.calls != _PROMPT_RUNS:
            raise RuntimeError(f"{_PROMPT_RUNS} prompts had {timer.calls} last chunks")
        return results | {f"prefill_T{CHUNK}": {"us": timer.median_us(), "wall_us": wall_us}}

    def start_profiler(self) -> None:
        Timer.start_profiler()
        self.warm_up()

    def timelines(self) -> dict[str, str]:
        results = {case: _graph_timer().timeline(lambda: run_steps(self._engine, 3)) for case in self._decode_cases()}
        return results | {f"prefill_T{CHUNK}": self._prompt_timer().timeline(lambda: self._run_prompts(1))}

    def _decode_cases(self) -> Iterator[str]:
        for batch in self._batches:
            self._engine.abort_request(self._decoding[batch:])
            run_steps(self._engine, 8)
            yield f"decode_B{batch}"
            if self._engine.get_num_unfinished_requests() != batch:
                raise RuntimeError("requests ended while they were timed")
        self._engine.abort_request(self._decoding)
        self._drain()

    def _prompt_timer(self) -> Timer:
        return Timer(self._runner.get_model(), "forward", delay_ms=60, every=CONTEXT // self._chunk)

    def _tokens(self, seed: object, count: int) -> list[int]:
        return random.Random(str(seed)).choices(range(3, self._vocabulary), k=count)

    def _run_prompts(self, count: int) -> float:
        """The wall time of a chunk."""
        prompt, start = {"prompt_token_ids": self._tokens("timed", CONTEXT)}, time.perf_counter()
        for _ in range(count):
            self._llm.generate([prompt], greedy(1), use_tqdm=False)
        return 1e6 * (time.perf_counter() - start) / (count * CONTEXT // self._chunk)

    def _add(self, prompt: list[int], sampling: SamplingParams) -> str:
        name = f"request-{next(self._request_ids)}"
        sampling.output_kind = RequestOutputKind.FINAL_ONLY
        self._engine.add_request(name, {"prompt_token_ids": prompt}, sampling)
        return name

    def _start_decoding(self, batch: int, context: int, steps: int, **options: Any) -> list[str]:
        """Runs the prompts of requests that then decode given tokens.

        One more prompt fills the last chunk, since vLLM compiles its GEMMs again for other numbers of rows.
        """
        names = []
        for index in range(batch):
            forced = greedy(steps, trace_decode_token_ids=self._tokens(("forced", index), steps), **options)
            names.append(self._add(self._tokens(index, context), forced))
        filler = self._add(self._tokens("filler", 2 * self._chunk), greedy(1))
        while self._scheduler.waiting:
            self._engine.step()
            if any(request.num_preemptions for request in self._scheduler.requests.values()):
                raise RuntimeError("the KV cache is too small")
        self._engine.abort_request([filler])
        return names

    def _drain(self) -> dict[str, Any]:
        outputs: dict[str, Any] = {}
        while self._engine.has_unfinished_requests():
            outputs |= {output.request_id: output for output in self._engine.step() if output.finished}
        return outputs

    def _score(self) -> dict[str, list[float]]:
        context = _COMPARED_CONTEXTS[self._name]
        prompt = self._tokens("compared", context)
        (output,) = self._llm.generate([{"prompt_token_ids": prompt}], greedy(1, prompt_logprobs=0), use_tqdm=False)
        scores = {"prefill": _chosen(prompt[-_COMPARED_ROWS:], output.prompt_logprobs[-_COMPARED_ROWS:])}
        if self._batches:
            names = self._start_decoding(_COMPARED_REQUESTS, context, 1 + _COMPARED_STEPS, logprobs=0)
            outputs = self._drain()
            completions = [outputs[name].outputs[0] for name in names]
            scores["decode"] = [x for each in completions for x in _chosen(each.token_ids, each.logprobs)[1:]]
        return scores


def _act_as_one_of_eight_ranks(model: str) -> None:
    """Where stock vLLM chooses other kernels on one rank than on eight."""
    if model == "v41":
        mock.patch("vllm.models.deepseek_v41.nvidia.quantization.mxfp8_linear_as_bf16", return_value=True).start()
    if model == SHARD:
        mock.patch("vllm.v1.attention.backends.mla.flashmla_sparse.MIN_HEADS_FOR_BF16_PREFILL", 129).start()


def _graph_timer() -> Timer:
    """Not of every CUDA graph, since V4.1 has one for its metadata too."""
    return Timer(CudaGraphManager, "run_fullgraph", delay_ms=1)


def _chosen(tokens: list[int], given: list[dict[int, Any]]) -> list[float]:
    return [step[token].logprob for token, step in zip(tokens, given, strict=True)]
