"""Tiny checkpoints in the four-bit formats that people download, written from the formats' definitions."""

import json

import torch
from safetensors.torch import save_file
from support import checkpoints as stored
from support.tiny_models import tiny_model

_GROUP = 64
_E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def _words(fields, order=range(8)):
    """Eight neighbours along the last axis in each int32."""
    return (fields.long().unflatten(-1, (-1, 8))[..., list(order)] * 16 ** torch.arange(8)).sum(-1).int()


def _integers(w, index=None):
    """Unsigned codes `[N, K]`, zero points and scales `[N, groups]`, and the real values. No zero point is 0."""
    index = torch.arange(w.shape[1]) // _GROUP if index is None else index
    groups = w[:, index.argsort()].unflatten(1, (-1, _GROUP))
    scale = ((groups.amax(2) - groups.amin(2)) / 15).half()
    zeros = (-groups.amin(2) / scale).round().clamp(1, 15)
    codes = (w / scale[:, index] + zeros[:, index]).round().clamp(0, 15)
    return codes, zeros, scale, (codes - zeros[:, index]) * scale[:, index]


def gptq(*, desc_act):
    def encode(w, bias=None):
        # Layers with the same input have the same order.
        index = torch.arange(w.shape[1])
        index = (index * 37 % len(index) if desc_act else index) // _GROUP
        codes, zeros, scale, real = _integers(w, index)
        tensors = {"qweight": _words(codes).T, "qzeros": _words(zeros.T - 1), "scales": scale.T, "g_idx": index.int()}
        # AutoGPTQ gives every layer a bias.
        return stored.Layer(tensors | ({"bias": torch.zeros(len(w)).half()} if bias is None else {}), real)

    return encode, {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "sym": False, "desc_act": desc_act}


def _awq(w, _bias=None):
    codes, zeros, scale, real = _integers(w)
    tensors = {"qweight": _words(codes.T, _AWQ_ORDER), "qzeros": _words(zeros.T, _AWQ_ORDER), "scales": scale.T}
    return stored.Layer(tensors, real)


def _fp4(w, scale):
    """The bytes of the nearest codes, and the real values."""
    steps = scale.repeat_interleave(w.shape[-1] // scale.shape[-1], -1)
    codes = ((w / steps)[..., None] - _E2M1).abs().argmin(-1)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8), _E2M1[codes] * steps


def _nvfp4(w):
    steps = w.unflatten(1, (-1, 16)).abs().amax(2) / 6
    whole = steps.max() / 448
    scale = (steps / whole).to(stored.FP8)
    return *_fp4(w, scale.float() * whole), scale, whole


def _modelopt(w, _bias=None):
    codes, real, scale, whole = _nvfp4(w)
    tensors = {"weight": codes, "weight_scale": scale, "weight_scale_2": whole, "input_scale": torch.tensor(0.01)}
    return stored.Layer(tensors, real)


def _compressed_nvfp4(w, _bias=None):
    codes, real, scale, whole = _nvfp4(w)
    return stored.Layer({"weight_packed": codes, "weight_scale": scale, "weight_global_scale": 1 / whole[None]}, real)


def _mxfp4(w):
    exponents = (w.unflatten(-1, (-1, 32)).abs().amax(-1) / 6).log2().ceil()
    return *_fp4(w, exponents.exp2()), (exponents + 127).to(torch.uint8)


def _compressed_mxfp4(w, _bias=None):
    codes, real, scale = _mxfp4(w)
    return stored.Layer({"weight_packed": codes, "weight_scale": scale}, real)


def _weight_only(layout, **weights):
    group = stored.config_group({"num_bits": 4, "strategy": "group"} | weights, input_activations=None)
    return stored.compressed_tensors(group, layout=layout)


_NVFP4 = {"type": "float", "strategy": "tensor_group", "group_size": 16}
_MODELOPT = {"quant_algo": "NVFP4", "producer": {"name": "modelopt"}, "ignore": ["lm_head"]}
# An encoder, and the checkpoint's quantization_config.
FORMATS = {
    "gptq": gptq(desc_act=False),
    "gptq_desc_act": gptq(desc_act=True),
    "awq": (_awq, {"quant_method": "awq", "bits": 4, "group_size": _GROUP, "zero_point": True, "version": "gemm"}),
    "compressed_w4a16": (stored.packed_words(_GROUP), _weight_only("pack-quantized", group_size=_GROUP)),
    "compressed_nvfp4": (_compressed_nvfp4, _weight_only("nvfp4-pack-quantized", **_NVFP4)),
    "compressed_mxfp4": (_compressed_mxfp4, _weight_only("mxfp4-pack-quantized", type="float", group_size=32)),
    "modelopt_nvfp4": (_modelopt, {"quant_method": "modelopt", **_MODELOPT}),
}


def float_gpt_oss(**options):
    """Its experts matter, and are large enough to be clamped."""
    model = tiny_model("gpt_oss", **options)
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            parameter.data.normal_(std=4 / model.config.hidden_size**0.5 if name.endswith("gate_up_proj") else 0.02)
        if name.endswith("proj_bias"):
            parameter.data.normal_()
    return model


def write_gpt_oss(folder, model):
    """Stores the experts of `model` in MXFP4, and rounds them to those values."""
    model.save_pretrained(folder)
    tensors = dict(model.state_dict())
    for name in [name for name in tensors if name.endswith("_proj")]:
        codes, real, scale = _mxfp4(tensors[name].mT)
        tensors.pop(name).copy_(real.mT)
        tensors |= {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scale}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    stored.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})


def move_settings_to_modelopts_file(folder):
    """As its early versions save them."""
    config = json.loads((folder / "config.json").read_text())
    settings = config.pop("quantization_config")
    own = {"producer": settings["producer"], "quantization": {"quant_algo": settings["quant_algo"], "group_size": 16}}
    (folder / "hf_quant_config.json").write_text(json.dumps(own))
    (folder / "config.json").write_text(json.dumps(config))
