"""`vllm serve`: the server, scheduler, KV cache and workers are vLLM's own.

On the CPU, torch_worker.py replaces a few of its kernels.
"""

from functools import partial

import pytest
import torch
from engines import ON_GPU, serve
from four_bits import FORMATS, float_gpt_oss, write_gpt_oss
from support import checkpoints as stored
from support.tiny_models import tiny_model

import narrows
from narrows.cli import main

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def completion_error(client, reference, *, is_right=True):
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
            assert want.argmax() in tokens or not is_right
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


def write_four_bits(folder, name):
    """Returns the dequantized model, and the server's options. The head sizes are those of the real models."""
    if name != "gpt_oss":
        encode, settings = FORMATS[name]
        model = stored.write(folder, lambda _: encode, settings, family="qwen3", hidden_size=256, head_dim=128).model
        if name.startswith("gptq"):  # These come in float16, for which not every build has FlashAttention.
            return model, ["--dtype", "float16", *(["--attention-backend", "TRITON_ATTN"] if ON_GPU else [])]
        return model, ["--dtype", "bfloat16"]
    model = float_gpt_oss(hidden_size=320, intermediate_size=320, head_dim=64)
    for index, layer in enumerate(model.model.layers):  # In bfloat16, a close choice of experts may go either way.
        layer.mlp.router.bias.data[index::2] -= 100
    write_gpt_oss(folder, model)
    return model, ["--dtype", "bfloat16"]


@pytest.mark.parametrize("name", ["gptq_desc_act", "modelopt_nvfp4", "gpt_oss"])
def test_a_four_bit_checkpoint_answers_as_the_dequantized_model_does(tmp_path, name):
    """On the GPU if there is one, with vLLM's default compilation and CUDA graphs."""
    model, options = write_four_bits(tmp_path / "model", name)
    options += ["--skip-tokenizer-init", *([] if ON_GPU else ["--enforce-eager"])]
    with serve(tmp_path, tmp_path / "model", *options, on_gpu=ON_GPU) as client:
        error = completion_error(client, model)
        for parameter_name, parameter in model.named_parameters():
            if parameter_name.endswith(("down_proj", "down_proj.weight")):
                parameter.data.neg_()
        error_of_another_model = completion_error(client, model, is_right=False)
    print(f"{name}: error {error:.4f}, and {error_of_another_model:.4f} against a model with other weights")
    assert error < 0.04
    assert error_of_another_model > 0.25


@pytest.mark.hub
def test_smollm2_answers_from_a_checkpoint(tmp_path):
    folder = tmp_path / "model"
    assert main(["quantize", SMOLLM2, str(folder), "--scheme", "w8a8_dynamic", "--device", "cpu"]) == 0
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    request = {"model": "model", "messages": messages, "max_tokens": 10, "temperature": 0}
    with serve(tmp_path, folder, "--enforce-eager") as client:
        answer = client.post("/v1/chat/completions", json=request).raise_for_status().json()
    assert "Paris" in answer["choices"][0]["message"]["content"]
