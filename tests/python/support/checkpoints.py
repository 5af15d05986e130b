"""Quantized checkpoints of tiny models, written from the formats' definitions, and ways to compare models."""

import json
from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import narrows
from support.tiny_models import tiny_model

FP8 = torch.float8_e4m3fn


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def stored_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def edit_tensors(folder, changes):
    """In a folder with one weight file. None removes a tensor, and a function changes it."""
    (path,) = folder.glob("*.safetensors")
    tensors = load_file(path)
    tensors |= {name: change(tensors[name]) if callable(change) else change for name, change in changes.items()}
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items() if tensor is not None}, path)


class Layer(NamedTuple):
    tensors: dict
    # The values that the tensors stand for.
    real: torch.Tensor
    # For msmodelslim's description.
    kind: str = ""


def _codes(w, top, rows=1, columns=None):
    """Codes up to `top`, a scale for each tile, and the real values."""
    columns = columns or w.shape[1]
    scale = torch.nn.functional.max_pool2d(w.abs()[None], (rows, columns), ceil_mode=True)[0] / top
    scale = scale.bfloat16().float()
    spread = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(w), : w.shape[1]]
    scaled = (w / spread).clamp(-top, top)
    codes = scaled.to(FP8) if top == 448 else scaled.round().to(torch.int8)
    return codes, scale, codes.float() * spread


def ascend_dynamic(w, _bias=None, kind="W8A8_DYNAMIC"):
    codes, scale, real = _codes(w, 448 if "FP8" in kind else 127)
    tensors = {"weight": codes, "weight_scale": scale.bfloat16(), "weight_offset": torch.zeros_like(scale)}
    if kind == "W8A8_MIX":
        tensors = ascend_static(w).tensors | tensors
    return Layer(tensors, real, kind)


def ascend_static(w, bias=None, kind="W8A8", *, as_bits=False):
    codes, scale, real = _codes(w, 127)
    step, zero_point = 2**-5, -11
    product = scale[:, 0] * step
    tensors = {
        "weight": codes,
        "input_scale": torch.tensor([step]),
        "input_offset": torch.tensor([zero_point], dtype=torch.int8 if as_bits else torch.float16),
        "deq_scale": product.view(torch.int32).long() if as_bits else product,
        "quant_bias": ((0 if bias is None else bias / product) - zero_point * codes.sum(1)).round().int(),
    }
    return Layer(tensors, real, kind)


def ascend_w4a8(w, _bias=None, *, packed=True, group=None):
    codes, scale, real = _codes(w, 7, columns=group)
    tensors = {}
    if group:
        first = scale.amax(1, keepdim=True) / 16
        tensors["weight_scale_second"] = (scale / first).ceil()
        tensors["weight_offset_second"] = torch.zeros_like(scale, dtype=torch.int64)
        scale, real = first, codes * tensors["weight_scale_second"].repeat_interleave(group, 1) * first
    if packed:
        codes = (codes[1::2].int() * 16 + codes[0::2] % 16).to(torch.int8)
        tensors["scale_bias"] = 8 * real.unflatten(1, (16, -1)).sum(2)
    tensors |= {"weight": codes, "weight_scale": scale, "weight_offset": torch.zeros_like(scale)}
    return Layer(tensors, real, "W4A8_DYNAMIC")


def plain(top, rows=1, columns=None, scale_name="weight_scale", **others):
    """An encoder for compressed-tensors and `fp8`. Rows of None mean one scale for the whole weight."""

    def encode(w, _bias=None):
        codes, scale, real = _codes(w, top, rows or len(w), columns)
        tensors = {"weight": codes, scale_name: scale if rows else scale.flatten()}
        return Layer(tensors | {name: torch.tensor([value]) for name, value in others.items()}, real)

    return encode


def packed_words(group=None):
    def encode(w, _bias=None):
        codes, scale, real = _codes(w, 7, columns=group)
        nibbles = torch.nn.functional.pad(codes.long() + 8, (0, -w.shape[1] % 8)).unflatten(1, (-1, 8))
        words = (nibbles * 16 ** torch.arange(8)).sum(2).int()
        return Layer({"weight_packed": words, "weight_scale": scale, "weight_shape": torch.tensor(w.shape)}, real)

    return encode


def config_group(weights, inputs=None, targets=("Linear",), **others):
    """Of compressed-tensors. Both sides are int8 unless they say otherwise, and activations are by token."""
    common = {"type": "int", "num_bits": 8, "symmetric": True, "group_size": None, "block_structure": None}
    return {
        "targets": targets,
        "weights": common | {"dynamic": False, "strategy": "channel"} | weights,
        "input_activations": common | {"dynamic": True, "strategy": "token"} | (inputs or {}),
        **others,
    }


def compressed_tensors(*groups, layout="int-quantized", **others):
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ["lm_head"],
        **others,
    }


class Written(NamedTuple):
    # The float model with the real values of the quantized weights, and those weights by their stored names.
    model: torch.nn.Module
    real: dict


def write(folder, encoder_of, settings=None, *, family="qwen2", extra=None, **options):
    """`encoder_of(name)` gives the encoder of a layer in the blocks, or None. No `settings` means msmodelslim."""
    model = tiny_model(family, **options)
    model.save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in stored_tensors(folder).items()}
    real, kinds = {}, {}
    for name in [name for name in tensors if name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        layer = name.removesuffix(".weight")
        if encode := encoder_of(layer):
            encoded = encode(tensors.pop(name), tensors.get(f"{layer}.bias"))
            real[name] = encoded.real
            tensors |= {f"{layer}.{part}": tensor for part, tensor in encoded.tensors.items()}
            kinds |= {f"{layer}.{part}": encoded.kind for part in encoded.tensors}
    edit_tensors(folder, real)
    model = type(model).from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    tensors |= extra or {}
    if settings is None:
        description = dict.fromkeys(tensors, "FLOAT") | kinds | {"version": "1.0.0", "kv_quant_type": None}
        (folder / "quant_model_description.json").write_text(json.dumps(description))
    else:
        edit_json(folder / "config.json", quantization_config=settings)
    file = "quant_model_weights.safetensors" if settings is None else "model.safetensors"
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / file)
    return Written(model, real)


def same_weights(first, second):
    """Whether two models hold the same tensors, codes and scales included, bit for bit."""
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(_bits(ours[name]) == _bits(theirs[name]) for name in ours)


def _bits(tensor):
    return tensor.dtype, tensor.shape, tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def linear_weights(model):
    return {name: layer.weight for name, layer in model.named_modules() if isinstance(layer, narrows.nn.Linear)}


def library_model(folder):
    """The checkpoint in float32, as transformers and the compressed-tensors library decompress it."""
    pytest.importorskip("compressed_tensors")
    auto = transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    model.hf_quantizer.compressor.decompress_model(model)  # As its first call would.
    return model
