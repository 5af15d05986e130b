"""Reading GPTQ, AWQ, and the weight-only, FP4 and microscaled layers of the other formats."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from support import packed_checkpoints as packed
from support.checkpoints import FP8, compressed_tensors, config_group, edit_tensors, plain
from support.packed_checkpoints import ascend_weight_only, awq, gptq, mxfp4, mxfp8, nvfp4, weight_only

import narrows
from narrows.checkpoint._files import Files
from narrows.checkpoint._read import Checkpoint

E8M0 = torch.float8_e8m0fnu
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}
DEEPSEEK = {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MX = {"type": "float", "strategy": "group", "group_size": 32}
NV = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
EXPERTS = "model.layers.0.mlp.experts"


def store(folder, tensors, settings, layer="layer.", **config):
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings} | config))
    save_file({layer + name: t.contiguous().clone() for name, t in tensors.items()}, folder / "model.safetensors")
    return folder


def load(folder, device="cpu"):
    return narrows.load_weights(folder, device=device)["layer.weight"]


def floats_in(weights, layout="pack-quantized"):
    return compressed_tensors(config_group(weights, input_activations=None), layout=layout)


def int_groups(bits=4, size=64, **others):
    return floats_in({"num_bits": bits, "strategy": "group", "group_size": size} | others)


def ascend(kind, **others):
    return {"model_quant_type": kind, "layer.weight": kind} | others


# The encoder, its settings, and the weight's scheme, group size and optional parts.
CASES = {
    "gptq": (gptq(), GPTQ, "w4a16", 64, "zero_point"),
    "gptq v2": (gptq(version=2), GPTQ | {"checkpoint_format": "gptq_v2"}, "w4a16", 64, "zero_point"),
    "gptq 8 bits": (gptq(8), GPTQ | {"bits": 8}, "w8a16", 64, "zero_point"),
    "gptq 8 bits v2": (gptq(8, version=2), GPTQ | {"bits": 8, "format": "gptq_v2"}, "w8a16", 64, "zero_point"),
    "gptq symmetric": (gptq(symmetric=True), GPTQ | {"sym": True}, "w4a16", 64, ""),
    "gptq symmetric, called asymmetric": (gptq(symmetric=True), GPTQ, "w4a16", 64, ""),
    "gptq symmetric v2, called v1": (gptq(symmetric=True, version=2), GPTQ | {"sym": True}, "w4a16", 64, ""),
    "gptq by channel": (gptq(8, -1, symmetric=True), GPTQ | {"bits": 8, "group_size": -1}, "w8a16", None, ""),
    "gptq by channel with zeros": (gptq(4, -1), GPTQ | {"group_size": -1}, "w4a16", 64, "zero_point"),
    "gptq with a short group": (gptq(4, 128), GPTQ | {"group_size": 128}, "w4a16", 64, "zero_point"),
    "gptq groups of 16": (gptq(4, 16), GPTQ | {"group_size": 16}, "w4a16", 16, "zero_point group_index"),
    "gptq of another width and size": (gptq(8, 32), GPTQ, "w8a16", 32, "zero_point"),
    "desc_act": (gptq(shuffled=True), GPTQ | {"desc_act": True}, "w4a16", 64, "zero_point group_index"),
    "desc_act, large groups": (
        gptq(4, 512, shuffled=True),
        GPTQ | {"group_size": 512},
        "w4a16",
        512,
        "zero_point group_index",
    ),
    "awq": (awq(), AWQ, "w4a16", 64, "zero_point"),
    "awq symmetric": (awq(symmetric=True), AWQ, "w4a16", 64, ""),
    "awq by channel": (awq(-1), AWQ | {"group_size": -1}, "w4a16", 64, "zero_point"),
    "w4a16": (weight_only(), int_groups(), "w4a16", 64, ""),
    "w8a16 by channel": (weight_only(8, -1), floats_in({}), "w8a16", None, ""),
    "w8a16 unpacked": (plain(127), floats_in({}, "int-quantized"), "w8a16", None, ""),
    "w8a16 by tensor": (plain(127, None), floats_in({"strategy": "tensor"}, "int-quantized"), "w8a16", None, ""),
    "w8a16 zeros": (weight_only(8, symmetric=False), int_groups(8, symmetric=False), "w8a16", 64, "zero_point"),
    "unpacked zeros": (
        weight_only(symmetric=False, packed_points=False),
        int_groups(symmetric=False),
        "w4a16",
        64,
        "zero_point",
    ),
    "zeros by channel": (
        weight_only(4, -1, symmetric=False),
        int_groups(4, -1, symmetric=False),
        "w4a16",
        64,
        "zero_point",
    ),
    "weight_g_idx": (weight_only(shuffled=True), int_groups(actorder="group"), "w4a16", 64, "group_index"),
    "preset": (weight_only(4, 128), compressed_tensors(config_groups={"W4A16": ["Linear"]}), "w4a16", 64, ""),
    "nvfp4": (nvfp4(modelopt=False), compressed_tensors(config_group(NV, NV | {"dynamic": "local"})), "nvfp4", 16, ""),
    "mxfp4 with fp4 inputs": (mxfp4(), compressed_tensors(config_group(*[MX | {"num_bits": 4}] * 2)), "mxfp4", 32, ""),
    "mxfp4 with fp8 inputs": (mxfp4(), compressed_tensors(config_group(MX | {"num_bits": 4}, MX)), "mxfp4_fp8", 32, ""),
    "mxfp8": (mxfp8(), compressed_tensors(config_group(MX, MX), layout="mxfp8-quantized"), "fp8_block32", 32, ""),
    "modelopt nvfp4": (nvfp4(modelopt=True), MODELOPT, "nvfp4", 16, ""),
    "modelopt mixed": (nvfp4(modelopt=True), MODELOPT | {"quant_algo": "MIXED_PRECISION"}, "nvfp4", 16, ""),
    "modelopt mxfp8": (mxfp8(), MODELOPT | {"quant_algo": "MXFP8"}, "fp8_block32", 32, ""),
    "deepseek experts": (mxfp4("weight", "scale", (torch.int8, E8M0)), DEEPSEEK, "mxfp4_fp8", 32, ""),
    "deepseek nvfp4": (nvfp4(modelopt=True), DEEPSEEK, "nvfp4", 16, ""),
    "deepseek blocks": (mxfp8((32, 32), "scale", E8M0), DEEPSEEK, "fp8_block32", 32, ""),
    "deepseek rows": (mxfp8((1, 32), "scale", E8M0), DEEPSEEK, "fp8_block32", 32, ""),
    "blocks of 64": (
        mxfp8((64, 64), "scale", torch.float32),
        DEEPSEEK | {"weight_block_size": [64, 64]},
        "fp8_block32",
        32,
        "",
    ),
    "ascend w8a16": (ascend_weight_only(8, -1, packed=False, symmetric=True), ascend("W8A16"), "w8a16", None, ""),
    "ascend w8a16 groups": (
        ascend_weight_only(8, 64, packed=False),
        ascend("W8A16", version="1.0.0"),
        "w8a16",
        64,
        "zero_point",
    ),
    "ascend w4a16 old": (ascend_weight_only(4, -1, packed=False), ascend("W4A16"), "w4a16", 64, "zero_point"),
    "ascend w4a16": (
        ascend_weight_only(4, -1, packed=True),
        ascend("W4A16", version="1.0.0"),
        "w4a16",
        64,
        "zero_point",
    ),
    "ascend w4a16 groups": (
        ascend_weight_only(4, 32, packed=True),
        ascend("W4A16", version="1.0.0"),
        "w4a16",
        32,
        "zero_point",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_layer_has_the_files_values(tmp_path, device, case):
    encode, settings, scheme, group_size, optional = CASES[case]
    layer = encode(torch.randn(40, 576) / 50)
    weight = load(store(tmp_path, layer.tensors, settings), device)
    assert torch.equal(weight.dequantize().cpu(), layer.real)
    assert weight.scheme == scheme
    assert weight.unpack().keys() & {"zero_point", "group_index"} == set(optional.split())
    entry = Checkpoint(Files(tmp_path)).contents().entries["layer.weight"]
    assert (entry.shape, entry.scheme, entry.has_zero_points) == (weight.shape, scheme, "zero_point" in optional)
    assert (entry.group_size, entry.has_group_index) == (group_size, "group_index" in optional)


@pytest.mark.parametrize("shape", [(8, 8), (13, 45), (8, 300)])
@pytest.mark.parametrize("bits", [4, 8])
def test_packed_codes_and_zero_points_may_end_in_padding(tmp_path, shape, bits):
    layer = weight_only(bits, -1, symmetric=False)(torch.randn(shape))
    assert torch.equal(
        load(store(tmp_path, layer.tensors, int_groups(bits, -1, symmetric=False))).dequantize(), layer.real
    )
    layer = gptq(bits, -1)(torch.randn(shape))
    assert torch.equal(
        load(store(tmp_path, layer.tensors, GPTQ | {"bits": bits, "group_size": -1})).dequantize(), layer.real
    )


def test_gptqs_first_version_borrows_across_a_word(tmp_path):
    """The zero points are 0, 5 and six of 8, stored as 15, 3 and six of 7."""
    tensors = {
        "qweight": torch.zeros(4, 8).int(),
        "qzeros": torch.tensor([[0x7777773F]]).int(),
        "scales": torch.ones(1, 8),
    }
    assert load(store(tmp_path, tensors, GPTQ | {"group_size": 32})).dequantize()[:, 0].tolist() == [0, -5] + [-8] * 6


def test_a_layer_with_central_zero_points_still_joins_its_asymmetric_neighbours(tmp_path):
    layers = {"a": awq(symmetric=True), "b": awq()}
    tensors = {
        f"{n}.{part}": t for n, encode in layers.items() for part, t in encode(torch.randn(8, 128)).tensors.items()
    }
    weights = narrows.load_weights(store(tmp_path, tensors, AWQ, ""), device="cpu")
    assert narrows.QuantizedWeight.cat(weights.values()).shape == (16, 128)


def test_uncompressed_weights_are_rounded_with_their_zero_points_and_order(tmp_path):
    layer = weight_only(symmetric=False, shuffled=True, packed_points=False)(torch.randn(8, 256))
    tensors = {part: tensor for part, tensor in layer.tensors.items() if part != "weight_packed"}
    settings = int_groups(symmetric=False) | {"quantization_status": "frozen", "format": "dense"}
    assert torch.equal(load(store(tmp_path, tensors | {"weight": layer.real}, settings)).dequantize(), layer.real)


@pytest.mark.parametrize(
    ("encode", "file", "settings", "weights"),
    [
        (gptq(version=2), "quantize_config.json", GPTQ | {"checkpoint_format": "gptq_v2"}, "model"),
        (gptq(), "quantize_config.json", {"bits": 4, "group_size": 64}, "gptq_model-4bit-64g"),
        (awq(), "quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True}, "model"),
        (nvfp4(modelopt=True), "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "model"),
    ],
)
def test_the_settings_may_be_in_a_file_of_their_own(tmp_path, encode, file, settings, weights):
    layer = encode(torch.randn(8, 128))
    store(tmp_path, layer.tensors, None)
    (tmp_path / "model.safetensors").rename(tmp_path / f"{weights}.safetensors")
    (tmp_path / file).write_text(json.dumps(settings))
    assert torch.equal(load(tmp_path).dequantize(), layer.real)
    if "checkpoint_format" in settings:
        assert torch.equal(load(store(tmp_path, layer.tensors, GPTQ)).dequantize(), layer.real)


def test_a_float_model_with_a_stale_settings_file_is_float(tmp_path):
    (store(tmp_path, {"weight": torch.ones(2, 2)}, None) / "quantize_config.json").write_text(json.dumps(GPTQ))
    assert not Checkpoint(Files(tmp_path)).is_quantized


@pytest.mark.parametrize(
    ("encode", "settings", "changes", "message"),
    [
        (gptq(), GPTQ | {"bits": 3}, {}, "gptq with 4 or 8 bits, got 3"),
        (gptq(), GPTQ | {"group_size": 0}, {}, "group_size must be positive"),
        (gptq(), GPTQ | {"checkpoint_format": "marlin"}, {}, "'marlin'"),
        (gptq(), GPTQ | {"is_marlin_format": True}, {}, "'marlin'"),
        (gptq(), GPTQ | {"adapter": {"name": "lora"}}, {}, "adapter"),
        (gptq(), GPTQ, {"qzeros": None}, "lacks layer.qzeros"),
        (gptq(), GPTQ, {"qzeros": lambda t: t[:, :3]}, "layer: qzeros has shape"),
        (gptq(), GPTQ, {"qweight": lambda t: t[:, :8]}, "layer: qweight has shape"),
        (gptq(), GPTQ, {"scales": lambda t: t[[0, 1, 1]]}, "layer: its scales are for 3 groups"),
        (gptq(), GPTQ, {"scales": lambda t: t / 0}, "layer: .*finite"),
        (gptq(), GPTQ, {"g_idx": lambda t: t + 1}, "layer.g_idx must hold group numbers from 0 to 1"),
        (gptq(), None, {}, "holds layer.qweight, but no quantized"),
        (awq(), AWQ | {"version": "GEMV"}, {}, "'GEMV'"),
        (awq(), AWQ | {"bits": 8}, {}, "awq with 4 bits, got 8"),
        (awq(), AWQ, {"qzeros": None}, "lacks layer.qzeros"),
        (awq(), AWQ, {"qweight": lambda t: t.T}, "layer: qweight has shape"),
        (weight_only(), int_groups(3), {}, "layer: .*packed int3"),
        (weight_only(), int_groups(symmetric=False), {}, "lacks layer.weight_zero_point"),
        (weight_only(symmetric=False), int_groups(), {}, "layer.weight_zero_point must be all zero"),
        (nvfp4(modelopt=True), MODELOPT, {"pre_quant_scale": torch.ones(128)}, "layer: .*pre_quant_scale"),
        (nvfp4(modelopt=True), MODELOPT, {"weight_scale_2": None}, "lacks layer.weight_scale_2"),
        (nvfp4(modelopt=True), MODELOPT | {"quantized_layers": {"layer": {"quant_algo": "W4A8_AWQ"}}}, {}, "W4A8_AWQ"),
        (nvfp4(modelopt=False), floats_in(NV), {"weight_global_scale": torch.zeros(1)}, "must be finite and positive"),
        (gptq(shuffled=True), GPTQ | {"desc_act": True}, {"g_idx": None}, "layer: desc_act.*lacks the g_idx"),
        (mxfp4("weight"), DEEPSEEK, {"weight_scale": lambda t: t | 255}, "layer: .*powers of two"),
    ],
)
def test_what_is_broken_or_unsupported_is_refused_by_name(tmp_path, encode, settings, changes, message):
    store(tmp_path, encode(torch.randn(32, 128)).tensors, settings)
    edit_tensors(tmp_path, {f"layer.{part}": change for part, change in changes.items()})
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def store_gpt_oss(folder, experts=3, hidden=96, inner=64):
    """Returns the real values and the biases of each stack."""
    tensors, real = {}, {}
    for name, shape in {"gate_up_proj": (experts, 2 * inner, hidden), "down_proj": (experts, hidden, inner)}.items():
        (codes, values), (scales, spread) = packed.fp4_bytes(shape), packed.exponents(shape, (1, 32))
        real[name] = values * spread, torch.randn(shape[:2]).bfloat16()
        tensors |= {
            f"{name}_blocks": codes.unflatten(2, (-1, 16)),
            f"{name}_scales": scales,
            f"{name}_bias": real[name][1],
        }
    store(folder, tensors, {"quant_method": "mxfp4"}, f"{EXPERTS}.")
    return real


def test_gpt_oss_gives_each_experts_gate_up_and_down(tmp_path, device):
    real = store_gpt_oss(tmp_path)
    weights = narrows.load_weights(tmp_path, device=device)
    assert len(weights) == 18
    cuts = {"gate": ("gate_up", slice(0, None, 2)), "up": ("gate_up", slice(1, None, 2)), "down": ("down", slice(None))}
    for expert in range(3):
        for name, (stack, rows) in cuts.items():
            layer, (values, bias) = f"{EXPERTS}.{expert}.{name}_proj", real[f"{stack}_proj"]
            assert weights[f"{layer}.weight"].scheme == "mxfp4"
            assert torch.equal(weights[f"{layer}.weight"].dequantize().cpu(), values[expert, rows])
            assert torch.equal(weights[f"{layer}.bias"].cpu(), bias[expert, rows])


def test_one_expert_is_read_without_the_rest_of_its_stack(tmp_path):
    real = store_gpt_oss(tmp_path, experts=16)
    checkpoint = Checkpoint(Files(tmp_path))
    only_rows = {name: replace(tensor, read=None) for name, tensor in checkpoint.stored_tensors().items()}
    entry = checkpoint.decode(only_rows).entries[f"{EXPERTS}.9.down_proj.weight"]
    assert torch.equal(entry.read(torch.device("cpu")).dequantize(), real["down_proj"][0][9])


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("scales", None, "lacks .*down_proj_scales"),
        ("scales", lambda t: t[:2], r"down_proj_scales has shape \(2,"),
        ("bias", lambda t: t[:, :5], "down_proj_bias has shape"),
        ("blocks", lambda t: t.flatten(2), "down_proj_blocks has shape"),
    ],
)
def test_gpt_oss_stacks_must_fit_each_other(tmp_path, part, change, message):
    store_gpt_oss(tmp_path)
    edit_tensors(tmp_path, {f"{EXPERTS}.down_proj_{part}": change})
    with pytest.raises(ValueError, match=message):
        narrows.load_weights(tmp_path, device="cpu")


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_nvfp4_experts(tmp_path, transposed):
    """ModelOpt stores Llama 4's with both codes and scales transposed."""
    tensors, real = {}, {}
    for name, shape in {"gate_up_proj": (2, 64, 96), "down_proj": (2, 96, 32)}.items():
        layer = nvfp4(modelopt=True)(torch.empty(shape))
        real[name] = layer.real
        for part, tensor in layer.tensors.items():
            tensors[name if part == "weight" else f"{name}_{part}"] = (
                tensor.mT if transposed and tensor.ndim else tensor
            )
    weights = narrows.load_weights(store(tmp_path, tensors, MODELOPT, f"{EXPERTS}."), device="cpu")
    assert torch.equal(weights[f"{EXPERTS}.1.up_proj.weight"].dequantize(), real["gate_up_proj"][1, 32:])
    assert torch.equal(weights[f"{EXPERTS}.1.down_proj.weight"].dequantize(), real["down_proj"][1])


@pytest.mark.parametrize(
    ("algorithm", "shape", "scheme"),
    [
        ("FP8", (), "fp8_per_tensor"),
        ("FP8_PER_CHANNEL_PER_TOKEN", (128,), "fp8_per_channel"),
        ("FP8_PB_WO", (1, 1, 2, 1), "fp8_block"),
    ],
)
def test_modelopts_fp8_kinds(tmp_path, algorithm, shape, scheme):
    codes = torch.randn(128, 256).to(FP8)
    store(tmp_path, {"weight": codes, "weight_scale": torch.full(shape, 0.25)}, MODELOPT | {"quant_algo": algorithm})
    assert (load(tmp_path).scheme, Checkpoint(Files(tmp_path)).declared_scheme[0]) == (scheme, scheme)
    assert torch.equal(load(tmp_path).dequantize(), codes.float() / 4)


def test_rows_and_maps_come_from_the_file_that_was_opened(tmp_path):
    tensors = {
        "a": torch.randn(70, 64),
        "b": torch.randn(5, 3).to(FP8),
        "c": torch.rand(9, 2).to(E8M0),
        "d": torch.arange(7),
    }
    stored = Checkpoint(Files(store(tmp_path, tensors, None, ""))).stored_tensors()
    (tmp_path / "model.safetensors").unlink()
    store(tmp_path, {"a": torch.zeros(70, 64)}, None, "")
    for name, tensor in tensors.items():
        assert torch.equal(stored[name].rows(2, 4).float(), tensor[2:4].float())
        assert torch.equal(stored[name].memory_map().float(), tensor.float())
