"""narrows quantize and narrows inspect."""

import json
import re
import shutil
from dataclasses import replace

import huggingface_hub
import pytest
import torch
import transformers
from support.checkpoints import ascend_static, ascend_w4a8, edit_json, edit_tensors, same_weights, stored_tensors, write
from support.cli import assert_refused
from support.tiny_models import byte_tokenizer, logits, relative_error, tiny_model

import narrows
from narrows._ops.quant_config import QuantConfig

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture
def folder(tmp_path):
    tiny_model().bfloat16().save_pretrained(tmp_path / "float")
    return tmp_path / "float"


@pytest.fixture
def mixed(tmp_path):
    def encoder_of(layer):
        return ascend_static if "self_attn" in layer else lambda w, _bias: ascend_w4a8(w, group=64)

    write(tmp_path / "mixed", encoder_of, family="qwen3_moe")
    return tmp_path / "mixed"


@pytest.mark.parametrize(
    ("family", "format", "scheme"),
    [
        ("qwen2", "compressed-tensors", "fp8_block"),
        ("mixtral", "compressed-tensors", "fp8_per_tensor"),
        ("granitemoe", "msmodelslim", "w4a8_dynamic"),
    ],
)
def test_quantize_writes_what_quantize_model_gives(run, tmp_path, device, family, format, scheme):
    model, out = tiny_model(family).bfloat16(), tmp_path / "new" / "modèle [1]"
    model.save_pretrained(tmp_path / "float", max_shard_size="200KB")
    options = ["--scheme", scheme, "--format", format, "--group-size", 32, "--device", device]
    status, text, err = run(
        "quantize", tmp_path / "float", out, *options, "--skip", "*.o_proj", "--skip", "*.0.*.q_proj"
    )
    assert status == 0
    assert all(re.match("narrows: warning: (transformers|vLLM|vllm-ascend) cannot", line) for line in err.splitlines())
    assert re.fullmatch(rf"wrote .*modèle \[1\]: [\d.]+ kB of weights in the {format} format\n", text)
    narrows.quantize_model(model, scheme, group_size=32, skip=["*.o_proj", "*.0.*.q_proj"])
    assert same_weights(narrows.load_model(out, device="cpu"), model)
    assert {tensor.dtype for name, tensor in stored_tensors(out).items() if "scale" in name} == {torch.float32}
    assert list(out.parent.iterdir()) == [out]


def test_the_tokenizer_comes_along_and_the_result_generates(run, folder, tmp_path):
    byte_tokenizer(chat_template={"default": "{{ messages[0].content }}", "other": "x"}).save_pretrained(folder)
    (folder / "pytorch_model.bin").write_bytes(b"not copied")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert run("quantize", folder, tmp_path / "out", "--scheme", "w8a8_dynamic")[0] == 0
    files = [{path.relative_to(root) for path in root.rglob("*")} for root in (folder, tmp_path / "out")]
    assert [str(path) for path in files[0] ^ files[1]] == ["pytorch_model.bin"]
    prompt = ["Hi", "--max-new-tokens", 4, "--dtype", "bfloat16"]
    status, text, err = run("generate", tmp_path / "out", *prompt)
    assert (status, text) == run("generate", folder, *prompt, "--scheme", "w8a8_dynamic")[:2]
    assert "w8a8_dynamic with bfloat16" in err
    assert "fp8_block" in run("generate", tmp_path / "out", *prompt, "--scheme", "fp8_block")[2]


def test_only_the_models_own_files_come_along(run, folder, tmp_path):
    byte_tokenizer().save_pretrained(folder)
    edit_json(folder / "config.json", auto_map={"AutoModel": "modeling_own.Model", "Other": "../outside.Model"})
    own = {
        **dict.fromkeys(["special_tokens_map.json", "preprocessor_config.json", "chat_template.json"], "{}"),
        **dict.fromkeys(["tokenizer.model", "merges.txt", "LICENSE", "NOTICE.txt", "helper.py", "other.py"], ""),
        "modeling_own.py": "from .helper import a\nfrom . import other as b\nimport train\n",
    }
    foreign = ["hf_tokens.json", "api_tokens.json", "tokenizer_notes.txt", "tokenizer.json.bak", "vocab_private.csv"]
    foreign += ["classifier.model", "backup.codes", "my_chat_template_draft.txt", "train.py", "LICENSE_KEY", ".env"]
    foreign += ["secret_processor_config.json", "additional_chat_templates/tokens.json", "../outside.py"]
    (folder / "additional_chat_templates").mkdir()
    for name, content in (own | dict.fromkeys(foreign, "{}")).items():
        (folder / name).write_text(content)
    assert run("quantize", folder, tmp_path / "out", "--scheme", "w8a8_dynamic")[0] == 0
    usual = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert {path.name for path in (tmp_path / "out").rglob("*")} == usual | own.keys()


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_skip_takes_each_name_that_inspect_prints(run, tmp_path, family):
    tiny_model(family).save_pretrained(tmp_path / "float")

    def schemes(name):
        return dict(line.split()[:2] for line in run("inspect", tmp_path / name)[1].splitlines() if "{0-1}" in line)

    names = [name for name in schemes("float") if name.endswith(("k_proj", "down_proj", "w2"))]
    options = [part for name in names for part in ("--skip", name)]
    assert run("quantize", tmp_path / "float", tmp_path / "out", "--scheme", "fp8_per_channel", *options)[0] == 0
    assert len(names) == 2
    floats = {name for name, scheme in schemes("out").items() if scheme == "float32" and not name.endswith(".gate")}
    assert floats == set(names)


@pytest.mark.parametrize(
    ("options", "is_refused"), [(["w4a8_dynamic"], True), (["w4a8_dynamic", "--group-size", "none"], False)]
)
def test_quantize_says_what_vllm_ascend_refuses(run, folder, tmp_path, options, is_refused):
    status, _, err = run("quantize", folder, tmp_path / "slim", "--format", "msmodelslim", "--scheme", *options)
    assert (status, "vllm-ascend cannot load W4A8 with group scales" in err) == (0, is_refused)
    assert "vllm-ascend" not in run("quantize", tmp_path / "slim", tmp_path / "other")[2]
    err = run("quantize", tmp_path / "other", tmp_path / "back", "--format", "msmodelslim")[2]
    assert ("vllm-ascend" in err) == is_refused


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", ["w8a8_dynamic"]),
        ("llama", ["w4a8_dynamic"]),
        ("llama", ["fp8_block"]),
        ("llama", ["w4a16", "--zero-points"]),
        ("llama", ["nvfp4"]),
        ("llama", ["fp8_block32"]),
        ("gpt2", ["w8a8_dynamic"]),
        ("qwen3_moe", ["w4a8_dynamic", "--group-size", "32"]),
        ("qwen3_moe", ["w8a16", "--group-size", "32"]),
        ("qwen3_moe", ["w4a16", "--group-size", "32", "--zero-points"]),
        ("qwen3_moe", ["w4a16", "--skip", "*.experts"]),
        ("qwen3_moe", ["nvfp4"]),
        ("qwen3_moe", ["mxfp4"]),
        ("qwen3_moe", ["fp8_block32"]),
        ("mixtral", ["fp8_block"]),
        ("gpt_oss", ["mxfp4"]),
        ("qwen3_moe", ["w8a8_dynamic"]),
        ("qwen3_moe", ["w4a8_dynamic"]),
        ("qwen3_moe", ["fp8_per_channel"]),
        ("qwen3_moe", ["w8a8_dynamic", "--skip", "*.experts"]),
        ("qwen3_moe", ["fp8_per_channel", "--skip", "*.experts"]),
        ("granitemoe", ["fp8_per_channel"]),
        ("granitemoe", ["w8a8_dynamic", "--skip", "*.experts"]),
        ("llama4_text", ["w8a8_dynamic"]),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value),
)
def test_quantize_says_when_transformers_cannot_run_the_result(run, tmp_path, family, options):
    tiny_model(family).bfloat16().save_pretrained(tmp_path / "float")
    status, _, err = run("quantize", tmp_path / "float", tmp_path / "out", "--scheme", *options)
    assert status == 0
    want = logits(narrows.load_model(tmp_path / "out", device="cpu"))
    try:
        works = relative_error(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")), want) < 0.1
    except Exception:
        works = False
    assert works == ("warning: transformers cannot" not in err)


@pytest.mark.parametrize("command", ["generate", "perplexity", "quantize", "inspect"])
def test_every_read_is_of_the_revision(run, folder, tmp_path, monkeypatch, command):
    """A cache of the Hub's in which the repository has only the branch v2."""
    byte_tokenizer().save_pretrained(folder)
    repository, commit = tmp_path / "cache" / "models--someone--model", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    arguments = {
        "generate": ["Hi", "--max-new-tokens", 1],
        "perplexity": [folder / "config.json", "--max-tokens", 9, "--scheme", "w8a8_dynamic"],
        "quantize": [tmp_path / "out", "--scheme", "w8a8_dynamic"],
        "inspect": [],
    }[command]
    assert run(command, "someone/model", *arguments)[0] == 1
    assert run(command, "someone/model", *arguments, "--revision", "v2")[0] == 0


def test_perplexity_scores_a_quantized_checkpoint_as_it_is(run, folder, tmp_path):
    byte_tokenizer().save_pretrained(folder)
    (text := tmp_path / "text.txt").write_text("Boats pass the narrows. " * 4)
    run("quantize", folder, tmp_path / "out", "--scheme", "fp8_block")
    scheme, perplexity, *_ = run("perplexity", folder, text, "--scheme", "fp8_block")[1].splitlines()[-1].split()
    (row,) = run("perplexity", tmp_path / "out", text)[1].splitlines()[2:]
    assert row.split()[:4] == [scheme, perplexity, "-", "-"]


def test_converting_changes_no_code(run, mixed, tmp_path):
    assert run("quantize", mixed, tmp_path / "there")[0] == 0
    assert run("quantize", tmp_path / "there", tmp_path / "back", "--format", "msmodelslim")[0] == 0
    old, new = stored_tensors(mixed), stored_tensors(tmp_path / "back")
    assert new.keys() == old.keys()
    assert all(torch.equal(new[name], old[name]) for name in old if name.endswith((".weight", ".quant_bias")))
    models = [narrows.load_model(tmp_path / name, device="cpu") for name in ("mixed", "there")]
    assert relative_error(*map(logits, models)) < 0.01


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("folder", [], "is a float model, so --scheme must be"),
        ("folder", ["--scheme", "fp8_block", "--format", "msmodelslim"], "msmodelslim format cannot hold fp8_block"),
        ("folder", ["--scheme", "w8a8_static"], "calibration"),
        ("folder", ["--scheme", "w8a8_dynamic", "--skip", "*"], "no float linear layer"),
        ("folder", ["--scheme", "w8a8_dynamic", "--format", "gguf"], "--format"),
        ("mixed", ["--scheme", "w8a8_static"], "already quantized, and w8a8_static needs --calibration"),
        ("mixed", ["--zero-points"], "leave --zero-points out"),
        ("folder", ["--scheme", "nvfp4", "--zero-points"], "zero_points"),
        ("folder", ["--scheme", "nvfp4", "--format", "msmodelslim"], "msmodelslim format cannot hold nvfp4"),
        ("folder", ["--scheme", "w8a8_dynamic", "--skip", "*.dwon_proj"], "'\\*.dwon_proj' matches no layer"),
        ("mixed", ["--skip", "*.o_proj"], "leave --skip out"),
    ],
)
def test_quantize_refuses_in_one_line_and_writes_nothing(run, request, tmp_path, source, options, message):
    source = request.getfixturevalue(source)
    assert_refused(run("quantize", source, tmp_path / "out", *options), message)
    assert list(tmp_path.iterdir()) == [source]


def test_quantize_never_overwrites(run, folder, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("absent")
    for out in (folder, folder / "config.json", tmp_path / "empty", tmp_path / "link"):
        assert_refused(run("quantize", folder, out, "--scheme", "w8a8_dynamic"), "already exists")


def test_an_interrupted_run_leaves_nothing(run, folder, tmp_path, monkeypatch):
    quantize, seen = QuantConfig.quantize, []

    def interrupted(self, name, weight):
        if name == UP:
            seen.extend(path.name for path in tmp_path.glob(".*/*/*"))
            raise KeyboardInterrupt
        return quantize(self, name, weight)

    monkeypatch.setattr(QuantConfig, "quantize", interrupted)
    monkeypatch.setattr("narrows.checkpoint._write.SHARD_BYTES", 10**5)
    assert run("quantize", folder, tmp_path / "out", "--scheme", "w8a8_dynamic")[0] == 130
    # What a run that was killed would leave: shards that were written as it went, and no config.
    assert {"0", "1"} <= set(seen)
    assert "config.json" not in seen
    assert list(tmp_path.iterdir()) == [folder]


def test_inspect_shows_each_layer_and_the_size(run, mixed):
    status, text, _ = run("inspect", mixed, "--json")
    report = json.loads(text)
    assert (status, report["format"], report["model_type"], report["problems"]) == (0, "msmodelslim", "qwen3_moe", [])
    layers = {layer["name"]: layer for layer in report["layers"]}
    assert layers["lm_head"]["scheme"] == "float32"
    name = "model.layers.1.mlp.experts.3.up_proj"
    size = sum(tensor.nbytes for key, tensor in stored_tensors(mixed).items() if key.startswith(name))
    want = {"scheme": "w4a8_dynamic", "group_size": 64, "shape": [64, 128], "bits_per_weight": size / 1024}
    assert layers[name] == {"name": name, "bytes": size, "zero_points": False, "activation_order": False, **want}
    assert report["bytes"] == sum(tensor.nbytes for tensor in stored_tensors(mixed).values())

    status, text, _ = run("inspect", mixed)
    assert text.startswith("format: msmodelslim\n")
    assert re.search(
        r"^model.layers.\{0-1\}.mlp.experts.\{0-3\}.up_proj +w4a8_dynamic, groups of 64 +64 x 128", text, re.M
    )
    assert text.endswith("no problems found\n")


def test_inspect_lists_every_problem_as_plain_text(run, mixed):
    layer = "model.layers.0.self_attn"
    changes = {
        f"{layer}.q_proj.deq_scale": None,
        "model.layers.1.mlp.experts.0.up_proj.weight_offset": torch.ones(64, 1),
        f"{layer}.k_norm.weight": torch.ones(3),
        "lm_head.weight": None,
        "[red]\x1b[2J.weight": torch.ones(1, 1),
    }
    edit_tensors(mixed, changes)
    status, text, err = run("inspect", mixed)
    problems = [line for line in text.splitlines() if line.startswith("problem: ")]
    assert (status, len(problems)) == (1, len(changes))
    assert all(any(ascii(name)[1:-1] in problem for problem in problems) for name in changes)
    assert "\x1b" not in text
    assert re.fullmatch(r"narrows: error: .* would not load: .* \(and 4 more\)\n", err)


def test_inspect_reports_broken_files_and_unknown_architectures(run, folder):
    def report():
        status, text, _ = run("inspect", folder, "--json")
        assert status == 1
        return json.loads(text)

    edit_json(folder / "config.json", model_type="custom", architectures=None)
    assert len(report()["layers"]) == 16
    assert "'custom'" in report()["problems"][0]
    (folder / "model.safetensors").write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS pointer" in report()["problems"][0]
    (folder / "config.json").unlink()
    assert "has no config.json" in report()["problems"][0]


def test_inspect_reads_no_codes_and_no_float_weights(run, mixed, monkeypatch):
    from narrows.checkpoint import _tensors

    read, real = [], _tensors._local

    def watched(files, file):
        for name, tensor in real(files, file):
            yield (
                name,
                replace(
                    tensor, read=lambda name=name, tensor=tensor: read.append(name) or tensor.read(), read_rows=None
                ),
            )

    monkeypatch.setattr(_tensors, "_local", watched)
    assert run("inspect", mixed)[0] == 0
    assert read
    assert not [name for name in read if name.endswith(".weight")]


@pytest.mark.hub
def test_inspect_downloads_no_weights(run, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    status, text, _ = run("inspect", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert status == 0
    assert "134,515,008 parameters, 16.00 bits per weight" in text
    assert not list(tmp_path.rglob("*.safetensors"))
