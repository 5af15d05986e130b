"""`vllm serve`: the server, scheduler, KV cache and workers are vLLM's own, but for what torch_worker.py replaces."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import httpx
import pytest
import torch
from support import checkpoints as stored
from support.tiny_models import tiny_model

import narrows
from narrows.cli import main

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PATIENCE_SECONDS = 900
_ENVIRONMENT = {
    # With no GPU visible, vLLM trusts that Triton will find a driver later.
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "PYTHONPATH": str(Path(__file__).parent),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
_OPTIONS = [
    *("--quantization", "narrows", "--served-model-name", "model", "--worker-cls", "torch_worker.Worker"),
    *("--max-model-len", "128", "--max-num-seqs", "4", "--max-num-batched-tokens", "32"),
    *("--kv-cache-memory-bytes", "100000000", "--compilation-config", '{"custom_ops": ["none"]}'),
    # There is nothing for the interpreter to compile.
    *("--kernel-config", '{"enable_jit_warmup": false}'),
]


@contextlib.contextmanager
def serve(tmp_path, model, *options):
    """Gives a client of the server, which listens on a socket in `tmp_path`."""
    socket, log = tmp_path / "socket", tmp_path / "server.log"
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--uds", socket, *_OPTIONS, *options]
    transport = httpx.HTTPTransport(uds=str(socket))
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, env=os.environ | _ENVIRONMENT, stdout=output, stderr=output, start_new_session=True
        ) as server,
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


def completion_error(client, reference):
    """The worst step's error in the likeliest tokens, over the standard deviation of the logits.

    The requests share steps, and one is too long for a single step.
    """
    prompts = [list(range(3, 3 + 5 * length, 5)) for length in (4, 40, 13)]
    request = {"model": "model", "prompt": prompts, "max_tokens": 3, "temperature": 0, "logprobs": 20}
    request |= {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
    choices = client.post("/v1/completions", json=request).raise_for_status().json()["choices"]
    errors = []
    for prompt, choice in zip(prompts, choices, strict=True):
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + choice["token_ids"]])).logits[0, len(prompt) - 1 : -1].float()
        for want, got in zip(logits.log_softmax(-1), choice["logprobs"]["top_logprobs"], strict=True):
            tokens = [int(name.removeprefix("token_id:")) for name in got]
            assert want.argmax() in tokens
            errors.append((torch.tensor(list(got.values())) - want[tokens]).square().mean().sqrt() / want.std())
    return torch.stack(errors).max()


def test_a_checkpoint_with_experts_is_compiled_and_served_on_two_ranks(tmp_path):
    folder = tmp_path / "model"
    written = stored.write(folder, lambda _: stored.ascend_dynamic, family="qwen3_moe", num_hidden_layers=1)
    options = ("--tensor-parallel-size", "2", "--enable-expert-parallel", "--skip-tokenizer-init", "--dtype", "float32")
    with serve(tmp_path, folder, *options) as client:
        assert completion_error(client, written.model) < 0.08


def test_a_float_model_is_quantized_while_it_loads(tmp_path):
    """In one layer, since each further one amplifies the codes that another order of sums flips."""
    folder = tmp_path / "model"
    tiny_model("llama", num_hidden_layers=1).save_pretrained(folder)
    load = partial(narrows.load_model, folder, dtype="float32", device="cpu")
    options = ("--additional-config", '{"narrows": {"scheme": "w4a8_dynamic"}}', "--dtype", "float32")
    with serve(tmp_path, folder, "--enforce-eager", "--skip-tokenizer-init", *options) as client:
        assert completion_error(client, load(scheme="w4a8_dynamic")) < 0.02 < completion_error(client, load())


@pytest.mark.hub
def test_smollm2_answers_from_a_checkpoint(tmp_path):
    folder = tmp_path / "model"
    assert main(["quantize", SMOLLM2, str(folder), "--scheme", "w8a8_dynamic", "--device", "cpu"]) == 0
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    request = {"model": "model", "messages": messages, "max_tokens": 10, "temperature": 0}
    with serve(tmp_path, folder, "--enforce-eager") as client:
        answer = client.post("/v1/chat/completions", json=request).raise_for_status().json()
    assert "Paris" in answer["choices"][0]["message"]["content"]
