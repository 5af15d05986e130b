"""Which files of a folder are read, and the limits on them."""

import json
import os
import time

import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import compressed_tensors, config_group, plain

import narrows
from narrows.checkpoint._files import Files
from narrows.checkpoint._read import Checkpoint
from narrows.checkpoint._write import updated_folder

INDEX = "model.safetensors.index.json"
SHARD = "model-00001-of-00001.safetensors"
ASCEND = "quant_model_weights.safetensors"
DESCRIPTION = "quant_model_description.json"


def fill(folder, files):
    """In order of age. A number stands for weights with that value, and a list for an index."""
    for age, (name, content) in enumerate(({"config.json": {}} | files).items()):
        if isinstance(content, int):
            save_file({"x": torch.tensor([float(content)])}, folder / name)
        elif isinstance(content, list):
            (folder / name).write_text(json.dumps({"weight_map": {"x": content[0]}}))
        else:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        os.utime(folder / name, (age, age))
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {INDEX: [SHARD], "model.safetensors": 2},
        {"model.safetensors": 2, INDEX: ["model.safetensors"]},
        {INDEX: "broken", "model.safetensors": 2},
        {INDEX: [SHARD], DESCRIPTION: {}, ASCEND: 2},
        {INDEX: [ASCEND], DESCRIPTION: {}, ASCEND: 2},
        {DESCRIPTION: {}, "quant_model_weight_w8a8.safetensors": 1, ASCEND: 2, f"{ASCEND}.index.json": [ASCEND]},
        {"model.safetensors": 1, "mine.safetensors": 2, "config.json": {"transformers_weights": "mine.safetensors"}},
    ],
)
def test_what_is_left_of_another_checkpoint_is_passed_over(tmp_path, files):
    assert narrows.load_weights(fill(tmp_path, files))["x"].item() == 2


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": 1, SHARD: 2, INDEX: [SHARD]},
        {DESCRIPTION: {}, ASCEND: 1, "model.safetensors": 2},
        {DESCRIPTION: {}, ASCEND: 1, SHARD: 2, INDEX: [SHARD]},
        {DESCRIPTION: {}, ASCEND: 1, "pytorch_model.bin": 2},
        {DESCRIPTION: {}, ASCEND: 1, f"{ASCEND}.index.json": [ASCEND], "quant_model_weight_w8a8.safetensors": 2},
    ],
)
def test_two_whole_checkpoints_are_refused(tmp_path, files):
    with pytest.raises(ValueError, match="holds two checkpoints"):
        narrows.load_weights(fill(tmp_path, files))


def test_a_link_is_no_second_checkpoint(tmp_path):
    (fill(tmp_path, {DESCRIPTION: {}, ASCEND: 2}) / "model.safetensors").symlink_to(ASCEND)
    assert narrows.load_weights(tmp_path)["x"].item() == 2


@pytest.mark.parametrize("listed", ["a.safetensors", "b.safetensors"])
def test_the_index_chooses_between_two_copies_of_a_tensor(tmp_path, listed):
    for file in ("a.safetensors", "b.safetensors"):
        save_file({"x": torch.tensor([float(file == listed)]), file: torch.ones(1)}, tmp_path / file)
    fill(tmp_path, {INDEX: {"weight_map": {"x": listed} | {file.name: file.name for file in tmp_path.iterdir()}}})
    assert narrows.load_weights(tmp_path)["x"].item() == 1


def test_a_save_during_a_load_gives_no_mixture(tmp_path):
    fill(tmp_path, {"model.safetensors": 1})
    early, late = (Checkpoint(Files(tmp_path)) for _ in range(2))
    opened = early.contents()
    with updated_folder(tmp_path) as folder:
        fill(folder, {"model.safetensors": 2})
    assert opened.entries["x"].read().item() == 1
    with pytest.raises(ValueError, match="a save replaced"):
        late.contents()


@pytest.mark.parametrize(
    ("file", "make", "message"),
    [
        ("config.json", lambda: '{"x":' + "[" * 10**5 + "]" * 10**5 + "}", "more than 32 levels"),
        ("config.json", lambda: '{"x":' * 33 + "1" + "}" * 33, "more than 32 levels"),
        ("config.json", lambda: {"x": [0] * 200_001}, "a config of up to 200,000"),
        ("config.json", lambda: {"transformers_weights": "../model.safetensors"}, "outside the folder"),
        (DESCRIPTION, lambda: '{"x":[' + "0," * 4_000_001 + "0]}", "more than 4,000,000 values"),
        (INDEX, lambda: {"weight_map": {n: str(n) for n in range(10_001)}}, "more than 10,000 files"),
        (INDEX, lambda: ["x" * 300], "more than 255 bytes"),
    ],
)
def test_json_past_a_limit_is_refused(tmp_path, file, make, message):
    with pytest.raises(ValueError, match=message):
        narrows.load_weights(fill(tmp_path, {file: make()}))


def test_a_huge_json_file_is_not_read(tmp_path):
    os.truncate(fill(tmp_path, {}) / "config.json", 2**40)
    with pytest.raises(ValueError, match="reads JSON of up to"):
        narrows.load_weights(tmp_path)


@pytest.mark.parametrize(
    ("expression", "message"),
    [("(.*.*)*x", "ran past 1 s"), ("(" * 10**4 + ")" * 10**4, "invalid expression")],
    ids=["slow", "deep"],
)
def test_an_expression_cannot_hang_the_load(tmp_path, expression, message):
    settings = compressed_tensors(config_group({}), ignore=["re:lm_head", f"re:{expression}"])
    fill(tmp_path, {"config.json": {"quantization_config": settings}})
    tensors = plain(127)(torch.randn(4, 8)).tensors
    save_file({f"model.layers.0.self_attn.q_proj.{n}": t for n, t in tensors.items()}, tmp_path / "model.safetensors")
    start = time.monotonic()
    with pytest.raises(ValueError, match=message):
        narrows.load_weights(tmp_path)
    assert time.monotonic() - start < 30
