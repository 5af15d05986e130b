"""Whole vLLM engines, each in a new process: on the GPU if there is one, and otherwise with torch_worker.py."""

import contextlib
import json
import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import httpx
import pytest
import torch

ON_GPU = torch.cuda.device_count() > 0
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
PROMPTS = [list(range(3, 3 + 5 * length, 5)) for length in (4, 40, 13)]
_PATIENCE_SECONDS = 900
_CPU_ENVIRONMENT = {
    # With no GPU visible, vLLM trusts that Triton will find a driver later.
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
_NO_WARMUP = json.dumps({f"enable_{x}": False for x in ("jit_warmup", "cutedsl_warmup", "flashinfer_autotune")})
_OPTIONS = [
    *("--quantization", "narrows", "--served-model-name", "model", "--kernel-config", _NO_WARMUP),
    *("--max-model-len", "128", "--max-num-seqs", "4", "--max-num-batched-tokens", "32"),
    *("--kv-cache-memory-bytes", "100000000"),
]
_CPU_OPTIONS = ["--worker-cls", "torch_worker.Worker", "--compilation-config", '{"custom_ops": ["none"]}']
# Other processes may share the GPU.
_GPU_OPTIONS = ["--gpu-memory-utilization", "0.02"]


def in_new_process(function, *arguments, **environment):
    """The module of `function` must not import vLLM when it is imported, since that fixes the platform."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        child = pool.submit(_prepare, environment).result()
        try:
            return pool.submit(function, *arguments).result()
        finally:
            os.kill(child, signal.SIGKILL)  # An engine can hang in its exit handlers.


def _prepare(environment):
    os.environ.update(environment, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    if ON_GPU:
        del os.environ["VLLM_TARGET_DEVICE"]
    else:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", VLLM_CPU_OMP_THREADS_BIND="nobind")
    return os.getpid()


def start_engine(folder, **options):
    """On a GPU with vLLM's default compilation and CUDA graphs."""
    from vllm import LLM, ModelRegistry

    # Otherwise vLLM starts another interpreter to look at the class.
    for module, name in {"qwen3": "Qwen3ForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}.items():
        ModelRegistry.register_model(name, pkgutil.resolve_name(f"vllm.model_executor.models.{module}:{name}"))
    settings = {"quantization": "narrows", "dtype": "bfloat16", "skip_tokenizer_init": True}
    settings |= {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 32, "enable_prefix_caching": False}
    settings |= {"kv_cache_memory_bytes": 2**23, "gpu_memory_utilization": 0.02}
    settings["kernel_config"] = {f"enable_{x}": False for x in ("jit_warmup", "cutedsl_warmup", "flashinfer_autotune")}
    if not ON_GPU:
        settings |= {"worker_cls": "torch_worker.Worker", "enforce_eager": True}
        settings["compilation_config"] = {"custom_ops": ["none"]}
    return LLM(str(folder), **settings | options)


def complete(engine, prompts=PROMPTS, **options):
    """For each prompt, each step's token and the log-probabilities of the likeliest ones.

    The requests share steps, and one is too long for a single step.
    """
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=4, temperature=0, logprobs=20, ignore_eos=True, detokenize=False)
    requests = engine.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False, **options)
    return [
        [
            (token, {each: entry.logprob for each, entry in likeliest.items()})
            for token, likeliest in zip(output.token_ids, output.logprobs, strict=True)
        ]
        for output in (request.outputs[0] for request in requests)
    ]


def error(completions, reference):
    """The RMS error of the log-probabilities against a transformers model's, over their standard deviation."""
    errors = []
    for prompt, steps in zip(PROMPTS, completions, strict=True):
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + [token for token, _ in steps]])).logits[0, len(prompt) - 1 : -1]
        for want, (_, got) in zip(logits.float().log_softmax(-1), steps, strict=True):
            errors.append((torch.tensor(list(got.values())) - want[list(got)]) / want.std())
    return torch.cat(errors).square().mean().sqrt().item()


@contextlib.contextmanager
def serve(tmp_path, model, *options, on_gpu=False):
    """Gives a client of the server, which listens on a socket in `tmp_path`."""
    socket, log = tmp_path / "socket", tmp_path / "server.log"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--uds", socket, *_OPTIONS, *options]
    command += _GPU_OPTIONS if on_gpu else _CPU_OPTIONS
    environment = os.environ | ({} if on_gpu else _CPU_ENVIRONMENT)
    if on_gpu:
        del environment["VLLM_TARGET_DEVICE"]
    transport = httpx.HTTPTransport(uds=str(socket))
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True) as server,
        httpx.Client(transport=transport, base_url="http://localhost", timeout=_PATIENCE_SECONDS) as client,
    ):
        try:
            _wait_for(server, client)
            yield client
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            print(log.read_text())


def _wait_for(server, client):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            client.get("/health").raise_for_status()
            return
        time.sleep(1)
    pytest.fail("the server did not start")
