"""`narrows quantize --calibration`, and `narrows perplexity --reference`."""

import json
import weakref

import pytest
import torch
import transformers
from support.calibration import TEXT, uneven_model, with_outliers
from support.checkpoints import library_model, linear_weights, same_weights
from support.cli import TEMPLATE, assert_refused, save
from support.multimodal import multimodal_model
from support.tiny_models import byte_tokenizer, logits, relative_error, tiny_model

import narrows
from narrows._hf.calibration import _from_checkpoint
from narrows._hf.calibration._text import calibration_windows
from narrows.checkpoint import _write

W4A8 = "w4a8_dynamic"


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT[:700])
    return tmp_path / "text.txt"


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "float", uneven_model("qwen2"))


def windows(path, limit=None, **tokenizer_options):
    config = transformers.LlamaConfig(hidden_size=128, max_position_embeddings=128)
    return [each.tolist() for each in calibration_windows(path, byte_tokenizer(**tokenizer_options), config, limit)]


@pytest.mark.parametrize(
    ("family", "scheme", "dtype"),
    [
        ("qwen2", W4A8, torch.bfloat16),
        ("qwen2", "w8a8_static", torch.float32),
        ("gemma2", W4A8, torch.float32),
        ("gpt2", W4A8, torch.float32),
        ("mixtral", W4A8, torch.float32),
        ("granitemoe", "w8a8_static", torch.float32),
        ("llama4_text", W4A8, torch.float32),
        ("zamba2", W4A8, torch.float32),
        ("qwen3_vl", W4A8, torch.float32),
    ],
)
@pytest.mark.filterwarnings("ignore:narrows cannot quantize")
def test_the_command_writes_what_quantize_model_gives(run, tmp_path, text_file, device, family, scheme, dtype):
    model = with_outliers(multimodal_model(family) if family == "qwen3_vl" else tiny_model(family))
    folder = save(tmp_path / "float", model.to(dtype))
    options = ["--scheme", scheme, "--calibration", text_file, "--device", device]
    status, _, err = run("quantize", folder, tmp_path / "out", *options)
    assert status == 0, err
    assert f"calibrating on 700 tokens, on {device}" in err
    model = narrows.load_model(folder, device="cpu")
    narrows.quantize_model(model, scheme, calibration=text_file, calibration_device=device)
    model.save_pretrained(tmp_path / "want")
    assert same_weights(*(narrows.load_model(tmp_path / name, device="cpu") for name in ("out", "want")))


@pytest.mark.parametrize("options", [["w4a16", "--zero-points"], ["nvfp4"], ["mxfp4"]], ids=" ".join)
def test_the_library_reads_calibrated_narrow_scales(run, tmp_path, text_file, folder, options):
    out = tmp_path / "out"
    status, _, err = run("quantize", folder, out, "--scheme", *options, "--group-size", 32, "--calibration", text_file)
    assert status == 0, err
    theirs = library_model(out)
    for name, weight in linear_weights(narrows.load_model(out, device="cpu")).items():
        assert ("zero_point" in weight.unpack()) == ("--zero-points" in options)
        assert torch.equal(theirs.get_submodule(name).weight.float(), weight.dequantize())


@pytest.mark.parametrize(("scheme", "dynamic"), [(W4A8, W4A8), ("w8a8_static", "w8a8_dynamic")])
def test_the_head_is_quantized_with_no_data(run, tmp_path, folder, text_file, scheme, dynamic):
    options = ["--scheme", scheme, "--calibration", text_file, "--quantize-head", "--device", "cpu"]
    assert run("quantize", folder, tmp_path / "out", *options)[0] == 0
    model = narrows.load_model(folder, device="cpu")
    want = narrows.quantize_weight(model.lm_head.weight, dynamic).dequantize()
    narrows.quantize_model(model, scheme, calibration=text_file, calibration_device="cpu", quantize_head=True)
    assert torch.equal(model.lm_head.weight.dequantize(), want)
    model.save_pretrained(tmp_path / "want")
    assert same_weights(*(narrows.load_model(tmp_path / name, device="cpu") for name in ("out", "want")))


@pytest.mark.parametrize("scheme", [W4A8, "w8a8_static"])
def test_both_formats_hold_the_result_and_transformers_runs_it(run, tmp_path, folder, text_file, scheme):
    for name in ("compressed-tensors", "msmodelslim"):
        options = ["--scheme", scheme, "--calibration", text_file, "--format", name, "--skip", "layers.1.mlp"]
        assert run("quantize", folder, tmp_path / name, *options)[0] == 0
    ours, ascend = (narrows.load_model(tmp_path / name, device="cpu") for name in ("compressed-tensors", "msmodelslim"))
    theirs = library_model(tmp_path / "compressed-tensors")
    for name, weight in linear_weights(ours).items():
        assert relative_error(theirs.get_submodule(name).weight, weight.dequantize()) < 1e-6
        assert relative_error(ascend.get_submodule(name).weight.dequantize(), weight.dequantize()) < 1e-6
    assert relative_error(logits(theirs), logits(ours)) < 0.05
    assert relative_error(logits(ascend), logits(ours)) < 0.05


def test_one_block_is_in_memory_at_a_time(run, tmp_path, text_file, monkeypatch):
    folder = save(tmp_path / "float", tiny_model(num_hidden_layers=3))
    floats, written, seen = [], [], []
    read_block, encode = _from_checkpoint._read_block, _write._encode

    def watched_read(*arguments):
        seen.append((sum(each() is not None for each in floats), len(written)))
        block = read_block(*arguments)
        floats.extend(map(weakref.ref, block.parameters()))
        return block

    monkeypatch.setattr(_from_checkpoint, "_read_block", watched_read)
    monkeypatch.setattr(_write, "_encode", lambda *arguments: written.append(arguments[1]) or encode(*arguments))
    assert run("quantize", folder, tmp_path / "out", "--scheme", W4A8, "--calibration", text_file)[0] == 0
    assert seen == [(0, 0), (0, 7), (0, 14)]


def test_text_as_windows_saves_it_gives_the_same_tokens(text_file):
    want = windows(text_file, add_bos_token=True)
    assert [(window[0], len(window)) for window in want] == [(256, 128)] * 5 + [(256, 61)]
    text_file.write_text(TEXT[:700], encoding="utf-8-sig", newline="\r\n")
    assert windows(text_file, add_bos_token=True) == want


def test_json_lines_hold_text_or_messages(tmp_path, text_file):
    chat = [{"role": "user", "content": "Héllo\u2028"}, {"role": "assistant", "content": TEXT[:300]}]
    records = [{"text": TEXT[:300], "id": 1}, {"text": ""}, {"messages": chat}, {"text": "end", "messages": None}]
    path = tmp_path / "data.JSONL"
    lines = (json.dumps(record, ensure_ascii=False) for record in records)
    path.write_text("\n\n".join(lines) + "\n \n", encoding="utf-8-sig", newline="\r\n")
    text_file.write_text(f"{TEXT[:300]}[user]Héllo\u2028[assistant]{TEXT[:300]}end", encoding="utf-8")
    assert windows(path, chat_template=TEMPLATE) == windows(text_file)
    # Reading stops at the limit.
    path.write_text(json.dumps({"text": TEXT}) + "\nnot JSON")
    assert sum(map(len, windows(path, 520))) == 520


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", None, "cannot read .*a.txt: No such file"),
        ("a.txt", b"", "a.txt has 0 tokens, and calibrating this model needs at least 512"),
        ("a.txt", b"word " * 100, "a.txt has 500 tokens, and calibrating this model needs at least 512"),
        ("a.txt", TEXT.encode("utf-16"), "not UTF-8 text"),
        ("a.jsonl", '{"text": "é"}'.encode("cp1252"), "not UTF-8 text"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3 of .*a.jsonl is not one JSON object"),
        ("a.json", b'[{"text": "a"}]', 'line 1 of .*an object with a string "text" or a list "messages"'),
        ("a.jsonl", b'{"prompt": "a"}', 'an object with a string "text" or a list "messages"'),
        ("a.jsonl", b'{"messages": ["a"]}', '"messages" must be a list of objects'),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "has no chat template"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_before_any_weight_is_read(run, tmp_path, folder, name, content, message):
    (folder / "model.safetensors").unlink()
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert_refused(
        run("quantize", folder, tmp_path / "out", "--scheme", W4A8, "--calibration", tmp_path / name), message
    )
    assert not (tmp_path / "out").exists()


def test_options_that_do_not_go_together(run, tmp_path, folder, text_file):
    out, text = tmp_path / "out", ["--calibration", text_file]
    assert_refused(run("quantize", folder, out, *text), "--scheme must be one of w8a8_dynamic, w8a8_static, w4a8")
    assert_refused(run("quantize", folder, out, "--scheme", "fp8_block", *text), "takes no calibration")
    assert_refused(run("quantize", folder, out, "--scheme", "w8a8_static"), "needs calibration data")
    assert_refused(run("quantize", folder, out, "--scheme", W4A8, "--calibration-tokens", 600), "needs --calibration")
    assert run("quantize", folder, out, "--scheme", W4A8)[0] == 0
    assert_refused(run("quantize", out, tmp_path / "again", *text), "needs the float model")


def test_perplexity_compares_a_checkpoint_with_its_original(run, tmp_path, folder, text_file, device):
    out, options = tmp_path / "out", [text_file, "--device", device]
    assert run("quantize", folder, out, "--scheme", "w8a8_dynamic")[0] == 0
    want = run("perplexity", folder, *options, "--scheme", "w8a8_dynamic")[1]
    assert run("perplexity", out, *options, "--reference", folder)[:2] == (0, want)

    # The original's own head gives its logits.
    other = uneven_model("qwen2")
    status, table, _ = run("perplexity", out, *options, "--reference", save(tmp_path / "other", other))
    ids = torch.tensor(byte_tokenizer()(TEXT[:700]).input_ids).split(128)
    with torch.no_grad():
        theirs, ours = (
            torch.cat([model(window[None]).logits[0, :-1] for window in ids]).log_softmax(1)
            for model in (other, narrows.load_model(out, device="cpu"))
        )
    divergence = (theirs.exp() * (theirs - ours)).sum(1).mean().item()
    assert (status, float(table.splitlines()[3].split()[2])) == (0, pytest.approx(divergence, rel=0.01))

    assert_refused(run("perplexity", folder, *options, "--reference", folder), "is a float one")
    assert_refused(run("perplexity", out, *options, "--reference", out), "must be a float model")
    larger = save(tmp_path / "larger", tiny_model(vocab_size=300))
    assert_refused(run("perplexity", out, *options, "--reference", larger), "their vocabularies differ")
