"""Sampling and conversations in narrows generate, and what reaches a terminal."""

import io
import logging
import os
import pty
import sys

import pytest
import torch
from support.checkpoints import edit_json
from support.cli import TEMPLATE, assert_refused, save
from support.tiny_models import byte_tokenizer, tiny_model

import narrows
from narrows._hf._bytes import format_bytes
from narrows._hf.generation._generate import Generator
from narrows.cli import _inspect
from narrows.nn._module import weight_bytes

# As Llava's does, it prints nothing of a message that is a plain string.
PARTS_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% for part in m.content | selectattr('type', 'equalto', 'text') %}"
    "{{ part.text }}{% endfor %}{% endfor %}[bot]"
)


@pytest.fixture
def model():
    return tiny_model(initializer_range=0.2)


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that reaches the model."""
    seen, generate = [], Generator.generate

    def recorded(self, inputs, *arguments, **options):
        seen.append(byte_tokenizer().decode(inputs["input_ids"][0]))
        generate(self, inputs, *arguments, **options)

    monkeypatch.setattr(Generator, "generate", recorded)
    return seen


def always_say(folder, character):
    edit_json(folder / "generation_config.json", sequence_bias=[[byte_tokenizer()(character).input_ids, 1000.0]])


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (["--temperature", 3], {"temperature": 3.0}),
        (["--top-k", 3, "--repetition-penalty", 2], {"top_k": 3, "repetition_penalty": 2.0}),
        (["--top-p", 0.5], {"top_p": 0.5}),
        (["--min-p", 0.3], {"min_p": 0.3}),
        (["--sample"], {}),
        (["--temperature", 0, "--top-k", 3], {"do_sample": False}),
        ([], {"do_sample": False}),
    ],
)
def test_sampling_is_that_of_transformers(run, tmp_path, model, arguments, options):
    model.generation_config.update(do_sample=True, temperature=1.5)
    folder, tokenizer = save(tmp_path, model), byte_tokenizer()
    torch.manual_seed(7)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": 12} | options
    want = model.generate(**tokenizer("Hi", return_tensors="pt"), **options)[0, 2:]
    got = run("generate", folder, *arguments, "--seed", 7, "--device", "cpu", "Hi", "--max-new-tokens", 12)
    assert got[:2] == (0, tokenizer.decode(want, skip_special_tokens=True) + "\n")


def test_only_a_seed_makes_samples_repeat(run, tmp_path, model, device):
    command = ["generate", save(tmp_path, model), "Hi", "--temperature", 5, "--max-new-tokens", 16, "--no-compile"]
    command += ["--device", device]
    assert run(*command)[1] != run(*command)[1]
    assert run(*command, "--seed", 1)[1] == run(*command, "--seed", 1)[1]


@pytest.mark.parametrize("template", [TEMPLATE, PARTS_TEMPLATE])
def test_a_conversation_carries_its_history(run, tmp_path, model, prompts, monkeypatch, template, device):
    always_say(save(tmp_path, model, chat_template=template), "a")
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffHi\r\n\n  \nMore"))
    options = ["--max-new-tokens", 2, "--system", "Be", "--device", device, "--no-compile"]
    assert run("generate", tmp_path, *options)[:2] == (0, "aa\naa\n")
    assert prompts == ["[system]Be[user]Hi[bot]", "[system]Be[user]Hi[assistant]aa[user]More[bot]"]


@pytest.mark.parametrize(
    ("answer", "shown", "kept"),
    [
        (
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Paris.</s>",
            "analysis: Hm.\nfinal: Paris.\n",
            "Paris.",
        ),
        ("<|channel|>analysis<|message|>Cut sh", "analysis: Cut sh\n", ""),
        ("Paris.", "Paris.\n", "Paris."),
    ],
)
def test_reasoning_on_a_channel_is_shown_apart_and_not_kept(run, tmp_path, model, monkeypatch, answer, shown, kept):
    marks = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
    model.resize_token_embeddings(264, mean_resizing=False)
    save(tmp_path, model, chat_template=TEMPLATE, extra_special_tokens=marks)
    tokenizer, prompts = byte_tokenizer(extra_special_tokens=marks), []

    def recite(_self, inputs, streamer, **_options):
        prompts.append(tokenizer.decode(inputs["input_ids"][0]))
        for tokens in (inputs["input_ids"], *torch.tensor(tokenizer.encode(answer)).split(1)):
            streamer.put(tokens)
        streamer.end()

    monkeypatch.setattr(Generator, "generate", recite)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\nMore"))
    assert run("generate", tmp_path, "--device", "cpu")[:2] == (0, shown * 2)
    assert prompts[1] == f"[user]Hi[assistant]{kept}[user]More[bot]"


def test_only_the_default_limit_of_new_tokens_warns(run, tmp_path):
    model = tiny_model(num_hidden_layers=1, max_position_embeddings=512)
    command = ["generate", save(tmp_path, model), "Hi", "--scheme", "w8a8_dynamic", "--device", "cpu"]
    assert "warning: stopped after 256 tokens; --max-new-tokens allows more" in run(*command)[2]
    assert "warning" not in run(*command, "--max-new-tokens", 256)[2]


@pytest.mark.parametrize(
    "rope",
    [{"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128}, {"type": "dynamic", "factor": 2.0}],
)
def test_rope_scaling_lengthens_the_context(run, tmp_path, model, rope):
    edit_json(save(tmp_path, model) / "config.json", rope_scaling=rope, rope_parameters=None)
    status, _, err = run("generate", tmp_path, "x" * 253, "--scheme", "w8a8_dynamic", "--device", "cpu")
    assert status == 0
    assert "new tokens: 3," in err
    assert "the model's context of 256 tokens" in err


def test_a_config_that_turns_the_cache_off_still_gets_one(run, tmp_path, monkeypatch):
    model = tiny_model()
    model.generation_config.update(use_cache=False)
    lengths, forward = [], torch.nn.Embedding.forward
    monkeypatch.setattr(Generator, "_has_static_steps", False)
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda self, x: lengths.append(x.numel()) or forward(self, x))
    assert run("generate", save(tmp_path, model), "Hi", "--max-new-tokens", 3, "--device", "cpu")[0] == 0
    assert lengths[-3:] == [2, 1, 1]


def test_a_stored_head_is_requantized_on_request(run, tmp_path, model):
    source, folder, options = save(tmp_path / "float", model), tmp_path / "int8", ["--quantize-head", "--device", "cpu"]
    assert run("quantize", source, folder, "--scheme", "w8a8_dynamic", *options)[0] == 0
    status, _, err = run("generate", folder, "Hi", "--max-new-tokens", 1, "--scheme", "w4a16", *options)
    want = narrows.load_model(folder, scheme="w4a16", quantize_head=True, device="cpu")
    assert status == 0
    assert "warning" not in err
    assert f"{format_bytes(weight_bytes(want))} of weights" in err


def test_a_conversation_never_drops_its_start(run, tmp_path, model, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{'x' * 60}\n" * 2))
    status, _, err = run("generate", save(tmp_path, model, chat_template=TEMPLATE), "--max-new-tokens", 1)
    assert status == 1
    assert "narrows: error: the conversation has" in err


def test_a_template_that_would_drop_a_message_is_refused(run, tmp_path, model):
    save(tmp_path, model, chat_template="{{ messages[-1].content }}")
    assert_refused(run("generate", tmp_path, "Hi", "--system", "Be brief"), "takes a system message")
    save(tmp_path, model, chat_template="[bot]")
    assert_refused(run("generate", tmp_path, "Hi"), "leaves the user's message out")


def test_the_template_of_an_older_processor_counts(run, tmp_path, model, prompts):
    (save(tmp_path, model) / "chat_template.json").write_text("{}")
    edit_json(tmp_path / "chat_template.json", chat_template=PARTS_TEMPLATE)
    assert run("generate", tmp_path, "Hi", "--max-new-tokens", 1)[0] == 0
    assert prompts == ["[user]Hi[bot]"]


@pytest.mark.parametrize(("character", "shown"), [("\x1b", rb"\x1b"), ("\r", rb"\r"), ("\a", rb"\x07"), ("\t", b"\t")])
def test_a_terminal_gets_no_control_character_from_a_model(run, tmp_path, model, monkeypatch, character, shown):
    always_say(save(tmp_path, model), character)
    command = ["generate", tmp_path, "Hi", "--max-new-tokens", 2, "--device", "cpu"]
    assert run(*command)[1] == character * 2 + "\n"
    reader, writer = pty.openpty()
    with os.fdopen(reader, "rb"), os.fdopen(writer, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        assert run(*command)[0] == 0
        text = b""
        while not text.endswith(b"\n"):
            text += os.read(reader, 100)
    assert text == shown * 2 + b"\r\n"


def test_no_log_and_no_error_carries_a_control_character(run, monkeypatch, caplog):
    name = "a\x1b[2J\x9b\u202eb"

    def fail(_arguments):
        logging.getLogger("library").error("cannot read %s", name)
        raise TypeError(name)

    monkeypatch.setattr(_inspect, "run", fail)
    assert run("inspect", "model") == (1, "", "narrows: error: TypeError: a\\x1b[2J\\x9b\\u202eb\n")
    assert caplog.messages == ["cannot read a\\x1b[2J\\x9b\\u202eb"]
