"""Whatever stops a save, the folder holds the old checkpoint or the new one, and the user's other files."""

import errno
import itertools
import json
import os
import resource
import shutil
import signal
import sys
import traceback
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.checkpoints import same_weights
from support.tiny_models import tiny_model

import narrows
from narrows.checkpoint._entries import LazyTensor, LazyWeight
from narrows.checkpoint._files import Files
from narrows.checkpoint._format import Draft
from narrows.checkpoint._write import find_writer, new_folder, updated_folder, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "os.chmod", "fcntl.flock")
# A format, and the size of a shard.
SINGLE, SHARDED, ASCEND = ("compressed-tensors", 10**9), ("compressed-tensors", 1), ("msmodelslim", 1)


def save(path, number, layout=SINGLE, into=updated_folder):
    """Every file of this checkpoint tells its number."""
    values = torch.ones(2, 8, dtype=torch.int8)
    weight = narrows.pack_weight(values, torch.full((2,), float(number)), "w8a8_dynamic")
    entries = {
        "layer.weight": LazyWeight((2, 8), weight.scheme, lambda _device: weight),
        "norm.weight": LazyTensor.of(torch.tensor([float(number)])),
    }
    with into(path) as folder:
        (folder / "generation_config.json").write_text(json.dumps({"number": number}))
        draft = Draft({"number": number}, entries, {}, ())
        write_checkpoint(folder, draft, find_writer(layout[0]), torch.device("cpu"), layout[1])


def number_in(path):
    weights, files = narrows.load_weights(path, device="cpu"), Files(path)
    (number,) = {
        weights["layer.weight"].dequantize()[0, 0].item(),
        weights["norm.weight"].item(),
        *(files.read_json(file)["number"] for file in ("config.json", "generation_config.json")),
    }
    return number


def number_for_others(path):
    """As a program that knows nothing of narrows' saves finds it."""
    numbers = {json.loads(file.read_text())["number"] for file in path.glob("*config.json") if file.is_file()}
    for file in filter(os.path.isfile, path.glob("*.safetensors")):
        numbers |= {t.flatten()[0].item() for name, t in load_file(file).items() if name.endswith("scale")}
        numbers |= {t.item() for name, t in load_file(file).items() if name == "norm.weight"}
    (number,) = numbers
    return number


def in_child(work, stop=None, step=0, *, links=True):
    """Runs `work` in a fork, and calls `stop` before its file operation number `step`. Returns whether it ended."""
    steps = itertools.count()

    def hook(event, arguments):
        if not links and event in ("os.link", "os.symlink"):
            raise OSError(errno.EPERM, "no links here")
        if stop and (event in CHANGES or (event == "open" and arguments[2] & os.O_CREAT)) and next(steps) == step:
            stop()

    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            sys.addaudithook(hook)
            work()
            os._exit(0 if not stop or next(steps) <= step else 1)
        except (KeyboardInterrupt, OSError):
            os._exit(1)
        finally:
            traceback.print_exc()
            os._exit(2)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 1, -signal.SIGKILL)
    return status == 0


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    signal.raise_signal(signal.SIGINT)


def fill_the_disk():
    raise OSError(errno.ENOSPC, "no space left")


@pytest.mark.parametrize(
    ("stop", "old", "new", "links"),
    [
        (kill, SINGLE, ASCEND, True),
        (kill, SHARDED, SINGLE, True),
        (kill, SHARDED, ASCEND, False),
        (interrupt, SINGLE, SINGLE, True),
        (fill_the_disk, SINGLE, SINGLE, False),
    ],
)
def test_a_save_stopped_at_each_file_operation(tmp_path, stop, old, new, links):
    save(tmp_path, 1, old)
    (tmp_path / "notes.txt").write_text("mine")
    clean, seen = sorted(tmp_path.iterdir()), []
    for step in itertools.count():
        ended = in_child(lambda: save(tmp_path, 2, new), stop, step, links=links)
        seen.append(number_in(tmp_path))
        if links or (tmp_path / "config.json").exists():
            assert number_for_others(tmp_path) == seen[-1]
        # The next save clears up.
        save(tmp_path, 1, old)
        assert sorted(tmp_path.iterdir()) == clean
        assert not any(path.is_symlink() for path in tmp_path.iterdir())
        if ended:
            break
    assert seen[-1] == 2
    assert seen.count(1) > 5 < seen.count(2)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("links", [True, False])
def test_a_save_killed_while_it_clears_up_after_another(tmp_path, links):
    save(tmp_path, 1, SHARDED)
    for number, step in enumerate([step for first in range(12, 48, 6) for step in (first, 3, 4, 6)], 2):
        before = number_in(tmp_path)
        in_child(lambda: save(tmp_path, number, (SINGLE, ASCEND, SHARDED)[number % 3]), kill, step, links=links)  # noqa: B023
        assert number_in(tmp_path) in (before, number)


def test_transformers_loads_a_folder_whose_save_was_killed(tmp_path):
    models = [tiny_model("llama", num_hidden_layers=layers) for layers in (1, 2)]
    for name, model in zip(("old", "new"), models, strict=True):
        model.save_pretrained(tmp_path / name, max_shard_size="1GB" if name == "old" else "1MB")

    def overwrite(path):
        with updated_folder(path) as folder:
            shutil.copytree(tmp_path / "new", folder, dirs_exist_ok=True)

    seen = set()
    for step in itertools.count(0, 3):
        path = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        if in_child(lambda: overwrite(path), kill, step):  # noqa: B023
            break
        if (path / "config.json").is_symlink():
            loaded = transformers.AutoModelForCausalLM.from_pretrained(path)
            assert same_weights(loaded, models[loaded.config.num_hidden_layers - 1])
            seen.add(loaded.config.num_hidden_layers)
    assert seen == {1, 2}


def test_weights_that_do_not_fit_the_disk(tmp_path):
    def save_with_little_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        save(tmp_path, 2)

    save(tmp_path, 1)
    before = sorted(tmp_path.iterdir())
    assert not in_child(save_with_little_room)
    assert (number_in(tmp_path), sorted(tmp_path.iterdir())) == (1, before)


def test_a_killed_first_save_leaves_no_checkpoint_or_a_whole_one(tmp_path):
    for step in itertools.count():
        path = tmp_path / str(step)
        if in_child(lambda: save(path, 1, SHARDED), kill, step):  # noqa: B023
            break
        if (path / "config.json").exists():
            assert number_in(path) == number_for_others(path) == 1


def test_killed_saves_to_new_folders_do_not_pile_up(tmp_path):
    for step in itertools.count():
        path = tmp_path / f"model{step}"
        ended = in_child(lambda: save(path, 1, SHARDED, new_folder), kill, step)  # noqa: B023
        assert not path.exists() or number_in(path) == 1
        assert len(list(tmp_path.glob(".*/unfinished"))) <= 1
        if ended:
            break
    assert not list(tmp_path.glob(".*/unfinished"))


@pytest.mark.parametrize("into", [updated_folder, new_folder])
def test_a_second_writer_is_refused(tmp_path, into):
    save(tmp_path / "first", 1)
    with into(tmp_path / "out") as folder:
        with pytest.raises(ValueError, match=r"another save into .*out is running"):
            save(tmp_path / "out", 2, into=into)
        save(tmp_path / "other", 3, into=into)
        shutil.copytree(tmp_path / "first", folder, dirs_exist_ok=True)
    assert [number_in(tmp_path / name) for name in ("out", "other")] == [1, 3]


def test_the_folder_stays_the_same_folder(tmp_path, monkeypatch):
    """As a mount point must. Here it is the current directory, and the target of a link."""
    save(tmp_path / "real", 1)
    (tmp_path / "link").symlink_to("real")
    monkeypatch.chdir(tmp_path / "real")
    here = Path()
    for number, path in enumerate((here, tmp_path / "link"), 2):
        save(path, number)
        assert number_in(here) == number_in(tmp_path / "link") == number
    assert (tmp_path / "link").is_symlink()


def test_files_that_are_links_keep_their_targets(tmp_path):
    """As in the Hub's cache, whose snapshots share files."""
    save(tmp_path / "blobs", 1)
    for step in itertools.count(0, 4):
        (path := tmp_path / str(step)).mkdir()
        for file in (tmp_path / "blobs").iterdir():
            (path / file.name).symlink_to(f"../blobs/{file.name}")
        ended = in_child(lambda: save(path, 2), kill, step)
        assert number_in(path) in (1, 2)
        if ended:
            break
    assert number_in(tmp_path / "blobs") == 1


def test_a_model_is_saved_over_the_files_that_it_maps(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    model, twin = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    narrows.quantize_model(model, "w8a8_dynamic").save_pretrained(tmp_path)
    assert same_weights(narrows.load_model(tmp_path, device="cpu"), model)
    assert same_weights(narrows.quantize_model(twin, "w8a8_dynamic"), model)


def test_the_old_shards_go_whatever_their_names(tmp_path):
    shards = ["layers-0.safetensors", "model.safetensors-00001-of-00002.safetensors"]
    for file in (*shards, "model-00001-of-000163.safetensors", "adapter_model.safetensors", "model-best.safetensors"):
        save_file({}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(shards))}))
    save(tmp_path, 1)
    kept = {path.stem for path in tmp_path.glob("*.safetensors*")}
    assert kept == {"model", "adapter_model", "model-best"}


def test_files_in_subfolders_are_replaced_too(tmp_path):
    for text in ("old", "new"):
        with updated_folder(tmp_path) as folder:
            (folder / "templates").mkdir()
            for file in ("config.json", "templates/tools.jinja", f"templates/{text}.jinja"):
                (folder / file).write_text(text)
    got = {path.stem: path.read_text() for path in (tmp_path / "templates").iterdir()}
    assert got == {"tools": "new", "new": "new", "old": "old"}
