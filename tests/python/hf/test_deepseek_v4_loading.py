"""Reading DeepSeek V4 and V4.1: what is refused, Engram's constants and tables, and the commands."""

import copy
import dataclasses
import functools
import json
from pathlib import Path

import pytest
import torch
from support.tensors import assert_same
from support.v4_checkpoint import TinyCheckpoint

import narrows
from narrows._hf.models.deepseek_v4._architecture import EngramSizes
from narrows._hf.models.deepseek_v4._engram import bucket_sizes, multipliers

tiny = functools.cache(TinyCheckpoint)
IDS = torch.tensor([[5, 90, 262, 17]])


def editable(kind):
    checkpoint = copy.copy(tiny(kind))
    checkpoint.tensors, checkpoint.config = dict(checkpoint.tensors), copy.deepcopy(checkpoint.config)
    checkpoint.settings = checkpoint.config.get("text_config", checkpoint.config)
    return checkpoint


def logits(folder, device):
    return narrows.load_model(folder, device=device)(IDS.to(device)).logits


def test_the_constants_of_the_published_engram():
    shape = {"max_ngram": 4, "heads": 8, "head_dim": 256, "pad_token": 2}
    sizes = EngramSizes(rows={1: 384006168, 14: 384016682}, buckets=16_000_000, mapped_vocabulary=99092, **shape)
    assert bucket_sizes(sizes).flatten()[[0, 23, 24, 47]].tolist() == [16000057, 16000463, 16000477, 16000889]
    assert multipliers(sizes).tolist() == [
        [76632096046245, 4839876093313, 35959672319349, 73987337458391],
        [67716810739261, 51510806800915, 30921347202721, 82619226485591],
    ]
    with pytest.raises(ValueError, match="gives layer 1 384006168 rows"):
        bucket_sizes(dataclasses.replace(sizes, rows={1: 384006169}))


def test_the_token_map_merges_spellings(tmp_path):
    mapped = narrows.load_model(tiny("v41").write(tmp_path), device="cpu").model.engram._token_map
    tokenizer = tiny("v41").tokenizer
    groups = [["a", "A", " a", " A"], ["ab", "AB", " ab"], ["e", "é"], [" ", "  ", "\n", "\t"], ["\x1c"], ["<pad>"]]
    numbers = [{int(mapped[tokenizer.encode(text).ids]) for text in group} for group in groups]
    assert all(len(found) == 1 for found in numbers)
    assert len(set.union(*numbers)) == len(groups)
    assert torch.equal(mapped[: tokenizer.get_vocab_size()], tiny("v41").token_map)


def test_tables_that_do_not_fit_stay_mapped(tmp_path, device, monkeypatch):
    def is_mapped():
        return str(tmp_path) in Path("/proc/self/maps").read_text()

    in_memory = narrows.load_model(tiny("v41").write(tmp_path), device=device)
    assert not is_mapped()
    monkeypatch.setattr("narrows._hf.models.deepseek_v4._load.host_memory", lambda **_: 1000)
    mapped = narrows.load_model(tmp_path, device=device)
    assert is_mapped()
    assert_same(*(model(IDS.to(device)).logits for model in (mapped, in_memory)))


def test_a_model_that_cannot_fit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("narrows._hf.loading._placement.host_memory", lambda **_: 1000)
    with pytest.raises(ValueError, match=r"does not fit in host memory: its weights take \d"):
        narrows.load_model(tiny("v4").write(tmp_path), device="cpu")


def test_the_other_spellings_of_msmodelslim(tmp_path, device):
    checkpoint = editable("w8a8")
    want = logits(checkpoint.write(tmp_path), device)
    checkpoint.tensors, checkpoint.description = (
        {f"model.{name.replace('.weight_scale', '.scale')}": value for name, value in names.items()}
        for names in (checkpoint.tensors, checkpoint.description)
    )
    assert_same(logits(checkpoint.write(tmp_path), device), want)


def test_layers_of_different_schemes_are_not_joined(tmp_path, device):
    checkpoint = editable("w8a8")
    checkpoint.description = dict(checkpoint.description)
    want = logits(checkpoint.write(tmp_path), device)
    for layer in ("layers.2.attn.wkv", "layers.2.ffn.shared_experts.w3", "layers.2.ffn.shared_experts.w2"):
        checkpoint.tensors[f"{layer}.weight"] = checkpoint.values[f"{layer}.weight"].bfloat16()
        checkpoint.description[f"{layer}.weight"] = "FLOAT"
        del checkpoint.tensors[f"{layer}.weight_scale"], checkpoint.description[f"{layer}.weight_scale"]
    assert 0 < (logits(checkpoint.write(tmp_path), device) - want).norm() < 0.05 * want.norm()


@pytest.mark.parametrize(
    ("kind", "settings", "tensors", "message"),
    [
        ("v41", {"engram_rotation_config": {}}, {}, "msmodelslim copy of DeepSeek V4.1"),
        ("v41", {"engram_compressed_vocab_size": 5}, {}, "must be the model's own tokenizer"),
        ("v41", {"engram_vocab_size": 200}, {}, "engram_num_embeddings 660"),
        ("v41", {"kv_source_layer_ids": [2]}, {}, "kv_source_layers"),
        ("v41", {}, {"layers.1.engram.embed.scale": None}, "needs layers.1.engram.embed.scale"),
        ("v4", {"num_experts_per_tok": 9}, {}, "num_experts_per_tok must be an integer from 1 to 4"),
        ("v4", {"scoring_func": "tanh"}, {}, "scoring_func must be"),
        ("v4", {"compress_ratios": [0]}, {}, "an entry for each of the 3 layers"),
        ("v4", {}, {"hc_head_fn": None}, "lacks hc_head_fn"),
        ("v4", {}, {"layers.1.attn.wkv.scale": None}, "lacks layers.1.attn.wkv"),
        ("v4", {}, {"layers.0.attn_norm.bias": torch.zeros(128)}, "holds layers.0.attn_norm.bias, which"),
        ("v4", {}, {"norm.weight": torch.zeros(64)}, r"norm.weight has shape \(64,\)"),
        ("v4", {}, {"layers.0.ffn.gate.tid2eid": torch.full((272, 2), 4)}, "experts from 0 to 3"),
    ],
)
def test_faults_are_named(tmp_path, kind, settings, tensors, message):
    checkpoint = editable(kind)
    checkpoint.settings |= settings
    checkpoint.tensors = {name: value for name, value in (checkpoint.tensors | tensors).items() if value is not None}
    with pytest.raises(ValueError, match=message):
        narrows.load_model(checkpoint.write(tmp_path), device="cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float16"}, "bfloat16 only"),
        ({"scheme": "w8a8_dynamic"}, "leave the scheme out"),
        ({"device_map": {"model": "cpu", "lm_head": "cpu"}}, "one device"),
    ],
)
def test_options_that_do_not_apply_are_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        narrows.load_model(tiny("v4").write(tmp_path), **options)


@pytest.mark.parametrize("kind", ["v4", "v41"])
def test_the_commands(tmp_path, run, kind, device):
    folder, text = tiny(kind).write(tmp_path / kind), tmp_path / "text.txt"
    status, out, _ = run("inspect", folder, "--json")
    report = json.loads(out)
    assert (status, report["problems"]) == (0, [])
    assert report["bytes"] == pytest.approx(sum(tensor.nbytes for tensor in tiny(kind).tensors.values()), rel=1e-3)

    status, _, err = run("generate", folder, "ab a", "--max-new-tokens", 3, "--device", device)
    assert status == 0, err
    assert all(text in err for text in ("mxfp4_fp8", "new tokens: 3"))

    text.write_text("A short text.")
    status, out, err = run("perplexity", folder, text, "--device", device)
    assert status == 0, err
    ids = torch.tensor([tiny(kind).tokenizer.encode(text.read_text()).ids], device=device)
    want = narrows.load_model(folder, device=device)(ids, labels=ids).loss.exp()
    assert float(out.splitlines()[-1].split()[1]) == pytest.approx(float(want), rel=1e-3)


def test_inspect_lists_what_is_missing(tmp_path, run):
    (tiny("v41").write(tmp_path) / "tokenizer.json").unlink()
    status, out, _ = run("inspect", tmp_path)
    assert status == 1
    assert "engram.embed" in out
    assert "has no tokenizer.json" in out
