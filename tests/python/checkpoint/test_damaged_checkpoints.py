"""A damaged checkpoint loads right or raises ValueError, soon and in little memory. `--seeds 0:2000` tries more."""

import contextlib
import io
import resource
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import packed_checkpoints as packed
from support.checkpoints import (
    ascend_dynamic,
    ascend_static,
    ascend_w4a8,
    compressed_tensors,
    config_group,
    edit_json,
    edit_tensors,
    packed_words,
    plain,
    stored_tensors,
    write,
)
from support.damage import damage
from support.tiny_models import logits, relative_error, tiny_model
from support.v4_checkpoint import TinyCheckpoint

import narrows
from narrows.cli import _COMMANDS, _parser

_SECONDS, _BYTES = 20, 2 * 2**30
_SMALL = {"num_hidden_layers": 1, "intermediate_size": 128}
_INT4 = {"num_bits": 4, "strategy": "group", "group_size": 64}
_FP8_BLOCKS = {"type": "float", "strategy": "block", "block_structure": [128, 128]}
_MX = {"type": "float", "strategy": "group", "group_size": 32}
_NV = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_STATIC = {"dynamic": False, "strategy": "tensor", "symmetric": False}


def encoded(encode, settings=None, family="qwen2"):
    return lambda folder: write(folder, lambda _layer: encode, settings, family=family, **_SMALL)


def compressed(encode, weights, inputs=None, family="qwen2", **others):
    return encoded(encode, compressed_tensors(config_group(weights, inputs, **others)), family)


def sharded(folder):
    tiny_model("mixtral", **_SMALL).save_pretrained(folder, max_shard_size="500KB")


def uncompressed(folder):
    """Float weights beside their scales."""
    settings = compressed_tensors(config_group(_INT4, input_activations=None), quantization_status="frozen")
    edit_tensors(folder, encoded(plain(7, columns=64), settings)(folder).real)


def stacked(folder):
    tiny_model("llama4_text", **_SMALL).save_pretrained(folder)
    for name, stack in stored_tensors(folder).items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            layers = [plain(448)(matrix.T).tensors for matrix in stack]
            codes, scales = (torch.stack([layer[part] for layer in layers]) for part in ("weight", "weight_scale"))
            edit_tensors(folder, {name: codes.mT, f"{name}_scale": scales})
    edit_json(folder / "config.json", quantization_config={"quant_method": "fbgemm_fp8"})


def gpt_oss(folder):
    tiny_model("gpt_oss", **_SMALL).save_pretrained(folder)
    tensors = load_file(path := folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        parts = packed.mxfp4("blocks", "scales")(tensors.pop(name).mT).tensors
        tensors |= {f"{name}_blocks": parts["blocks"].unflatten(2, (-1, 16)), f"{name}_scales": parts["scales"]}
    save_file(tensors, path)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})


CHECKPOINTS = {
    "float shards": sharded,
    "msmodelslim dynamic": encoded(partial(ascend_dynamic, kind="W8A8_MIX")),
    "msmodelslim static": encoded(ascend_static),
    "msmodelslim w4a8": encoded(partial(ascend_w4a8, group=32), family="qwen3_moe"),
    "msmodelslim w4a16": encoded(packed.ascend_weight_only(4, 32, packed=True)),
    "compressed static": compressed(plain(127, input_scale=0.03, input_zero_point=9.0), {}, _STATIC),
    "compressed w4a8": compressed(packed_words(64), _INT4, format="pack-quantized", targets=["re:.*_proj"]),
    "compressed blocks": compressed(plain(448, 128, 128), _FP8_BLOCKS, {"type": "float"}),
    "compressed w4a16": compressed(
        packed.weight_only(symmetric=False, shuffled=True),
        _INT4 | {"symmetric": False, "actorder": "group"},
        input_activations=None,
    ),
    "compressed nvfp4": compressed(packed.nvfp4(modelopt=False), _NV, _NV | {"dynamic": "local"}, "qwen3_moe"),
    "compressed mxfp8": compressed(packed.mxfp8(), _MX, _MX),
    "uncompressed": uncompressed,
    "fp8": encoded(plain(448, 128, 128, "weight_scale_inv"), {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "stacked": stacked,
    "modelopt": encoded(packed.nvfp4(modelopt=True), {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "gptq": encoded(
        packed.gptq(shuffled=True),
        {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "desc_act": True},
    ),
    "awq": encoded(packed.awq(), {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}, "mixtral"),
    "gpt-oss": gpt_oss,
    "deepseek v4": lambda folder: TinyCheckpoint("v4").write(folder),
    "deepseek v4.1": lambda folder: TinyCheckpoint("v41").write(folder),
}


@contextlib.contextmanager
def limits():
    """Of processor time, and of memory beyond what the process has."""
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    memory = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (pages * resource.getpagesize() + _BYTES, memory[1]))
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"it took more than {_SECONDS} s"))
    signal.setitimer(signal.ITIMER_PROF, _SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, memory)


def unless_refused(load, folder):
    with contextlib.suppress(ValueError):
        return load(folder, device="cpu")
    return None


def command(*arguments):
    """Returns its refusal, if any. `main` would also turn other errors into a message."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            _COMMANDS[arguments[0]].run(_parser().parse_args(map(str, arguments)))
    except ValueError as error:
        return str(error)
    return None


def values_of(weights):
    return {name: each.dequantize() for name, each in weights.items() if isinstance(each, narrows.QuantizedWeight)}


def check(folder, done, sound_values, sound_logits):
    refusal, model = command("inspect", folder), unless_refused(narrows.load_model, folder)
    assert refusal is None or ("would not load" in refusal and model is None), refusal
    for name, values in values_of(unless_refused(narrows.load_weights, folder) or {}).items():
        if not done.changes_weights and name in sound_values and values.shape == sound_values[name].shape:
            assert relative_error(values, sound_values[name]) < 1e-6, name
    models = [] if model is None else [model]
    if command("quantize", folder, folder / "converted", "--scheme", "w8a16", "--device", "cpu") is None:
        models.append(narrows.load_model(folder / "converted", device="cpu"))
    for got in (logits(each, 4) for each in models):
        # Other settings may round the activations in another way.
        assert done.changes_weights or done.changes_model or relative_error(got, sound_logits) < 0.1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_damaged_checkpoint_loads_right_or_is_refused(kind, tmp_path, request):
    sound, folder = tmp_path / "sound", tmp_path / "damaged"
    CHECKPOINTS[kind](sound)
    values = values_of(unless_refused(narrows.load_weights, sound) or {})
    want = logits(narrows.load_model(sound, device="cpu"), 4)
    for seed in request.config.getoption("seeds"):
        shutil.rmtree(folder, ignore_errors=True)
        done = damage(shutil.copytree(sound, folder), f"{kind} {seed}")
        print(f"seed {seed}: {done.description}")
        with limits():
            check(folder, done, values, want)
