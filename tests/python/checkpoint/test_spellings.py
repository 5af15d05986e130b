"""The many ways in which published checkpoints say the same thing, and what a save keeps of them."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import (
    FP8,
    ascend_dynamic,
    ascend_static,
    compressed_tensors,
    config_group,
    packed_words,
    plain,
    stored_tensors,
)

import narrows
from narrows.checkpoint._files import Files
from narrows.checkpoint._format import Draft
from narrows.checkpoint._read import Checkpoint
from narrows.checkpoint._write import find_writer, new_folder, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:narrows leaves attention")

BLOCK = "model.layers.0"
KEY = f"{BLOCK}.self_attn.k_proj"
FLOAT8 = {"type": "float"}
STATIC = {"dynamic": False, "strategy": "tensor"}
INT8 = compressed_tensors(config_group({}))
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def named(layer, parts):
    return {f"{layer}.{part}": tensor for part, tensor in parts.items()}


def store(folder, tensors, settings=None, **config):
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings} | config))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def changed(encode, **changes):
    """Each change is a function of the layer's tensors, or None to remove one."""

    def changed_encode(w):
        layer = encode(w)
        tensors = layer.tensors | {name: change and change(layer.tensors) for name, change in changes.items()}
        return layer._replace(tensors={name: tensor for name, tensor in tensors.items() if tensor is not None})

    return changed_encode


def uncompressed(encode):
    def uncompressed_encode(w):
        layer = encode(w)
        return layer._replace(tensors=layer.tensors | {"weight": w})

    return uncompressed_encode


def group(weights, inputs=None, **others):
    return compressed_tensors(config_group(weights, inputs), **others)


def targeting(*targets):
    return compressed_tensors(config_group({}, targets=targets))


def without(settings, *keys):
    return {key: value for key, value in settings.items() if key not in keys}


def int4(size):
    return {"num_bits": 4, "strategy": "group", "group_size": size}


def blocks(structure):
    return FLOAT8 | {"strategy": "block", "block_structure": structure}


FOLDED = {"config_groups": {"R1": {"apply": [{"location": "weight_input"}, {"location": "weight_output"}]}}}
ATTENTION = config_group({}, FLOAT8 | STATIC, ["LlamaAttention"]) | {"weights": None}
# The scheme, the layer's encoder, and the quantization_config.
SPELLINGS = {
    "frozen": ("w8a8_dynamic", plain(127), INT8 | {"quantization_status": "frozen", "format": "dense"}),
    "bare": ("w8a8_dynamic", plain(127), without(INT8, "quantization_status", "format", "quant_method", "ignore")),
    "underscore": ("w8a8_dynamic", plain(127), INT8 | {"quant_method": "Compressed_Tensors"}),
    "nested": ("w8a8_dynamic", plain(127), {"quantization_config": INT8, "sparsity_config": {"format": "dense"}}),
    "folded transforms": ("w8a8_dynamic", plain(127), INT8 | {"transform_config": FOLDED, "sparsity_config": {}}),
    "preset": ("fp8_per_channel", plain(448), compressed_tensors(config_groups={"fp8_dynamic": ["Linear"]})),
    "capitals": ("w8a8_dynamic", plain(127), group({"type": "INT", "strategy": "CHANNEL"}, {"strategy": "Token"})),
    "one group": ("w8a8_dynamic", plain(127), group({"strategy": "group", "group_size": -1})),
    "dynamic by tensor": ("w8a8_dynamic", plain(127, input_scale=0.1), group({}, {"strategy": "tensor"})),
    "attention group": ("w8a8_dynamic", plain(127), compressed_tensors(config_group({}), ATTENTION)),
    "unused group": (
        "w8a8_dynamic",
        plain(127),
        compressed_tensors(config_group({}), config_group({}, targets=["mtp.fc"], input_activations=None)),
    ),
    "cache as outputs": (
        "fp8_per_channel",
        plain(448, output_scale=0.1),
        compressed_tensors(config_group(FLOAT8, FLOAT8, output_activations=FLOAT8 | STATIC)),
    ),
    "other class": ("w8a8_dynamic", plain(127), targeting("FalconLinear")),
    "fused target": ("w8a8_dynamic", plain(127), targeting("re:.*qkv_proj$")),
    "six bits": ("w8a8_dynamic", plain(31), group({"num_bits": 6})),
    "three bits": ("w4a8_dynamic", plain(3, columns=128), group(int4(128) | {"num_bits": 3})),
    "int4 by tensor": ("w4a8_dynamic", plain(7, None), group({"num_bits": 4, "strategy": "tensor"})),
    "groups of 96": ("w4a8_dynamic", plain(7, columns=96), group(int4(96))),
    "groups of 384": ("w4a8_dynamic", plain(7, columns=384), group(int4(384))),
    "no weight_shape": ("w4a8_dynamic", changed(packed_words(64), weight_shape=None), group(int4(64))),
    "groups in order": (
        "w4a8_dynamic",
        changed(packed_words(64), weight_g_idx=lambda _: torch.arange(384, dtype=torch.int32) // 64),
        group(int4(64) | {"actorder": "weight"}, layout="pack-quantized"),
    ),
    "packed int8": (
        "w8a8_dynamic",
        changed(plain(127), weight=None, weight_packed=lambda t: (t["weight"].short() + 128).byte().view(torch.int32)),
        group({}, layout="pack-quantized"),
    ),
    "uncompressed int8": ("w8a8_dynamic", uncompressed(plain(127)), INT8 | {"quantization_status": "frozen"}),
    "uncompressed int4": ("w4a8_dynamic", uncompressed(plain(7, columns=64)), group(int4(64), layout="dense")),
    "uncompressed FP8": (
        "fp8_block",
        uncompressed(plain(448, 128, 128)),
        group(blocks([128, 128]), FLOAT8, layout="dense"),
    ),
    "128x128": ("fp8_block", plain(448, 128, 128), group(blocks("128x128"), FLOAT8)),
    "FP8 groups": ("fp8_block", plain(448, 1, 128), group(FLOAT8 | {"strategy": "group", "group_size": 128}, FLOAT8)),
    "blocks of 64x128": ("fp8_block", plain(448, 64, 128), FP8_BLOCKS | {"weight_block_size": [64, 128]}),
    "blocks of 256x256": ("fp8_block", plain(448, 256, 256), FP8_BLOCKS | {"weight_block_size": [256, 256]}),
    "blocks unstated": ("fp8_block", plain(448, 128, 128, "weight_scale_inv"), {"quant_method": "FP8"}),
    "scale": ("fp8_block", plain(448, 128, 128, "scale"), FP8_BLOCKS),
    "one scale among blocks": ("fp8_per_tensor", plain(448, None, None, "weight_scale_inv"), FP8_BLOCKS),
    "Mistral": (
        "fp8_per_tensor",
        plain(448, None, None, "weight_scale_inv", activation_scale=0.1),
        {"quant_method": "fp8", "weight_block_size": None},
    ),
    "FBGEMM": ("fp8_per_channel", plain(448, input_scale_ub=1200.0), {"quant_method": "fbgemm_fp8"}),
    "ModelOpt": (
        "fp8_per_tensor",
        plain(448, None, input_scale=0.1),
        {"quant_method": "modelopt", "quant_algo": "FP8"},
    ),
    "ModelOpt blocks": (
        "fp8_block",
        changed(plain(448, 128, 128), weight_scale=lambda t: t["weight_scale"][:, None, :, None]),
        {"quantization": {"quant_algo": "FP8_PB_WO"}},
    ),
    "ascend": ("w8a8_dynamic", ascend_dynamic, {"quant_method": "ascend", f"{KEY}.weight": "w8a8_dynamic"}),
    "W8A8FP8_DYNAMIC": (
        "fp8_per_channel",
        lambda w: ascend_dynamic(w, kind="FP8"),
        {f"{KEY}.weight": "W8A8FP8_DYNAMIC"},
    ),
    "unsigned deq_scale": (
        "w8a8_static",
        changed(lambda w: ascend_static(w, as_bits=True), deq_scale=lambda t: t["deq_scale"].view(torch.uint64)),
        {f"{KEY}.weight": "W8A8"},
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_same_values(tmp_path, device, name):
    scheme, encode, settings = SPELLINGS[name]
    layer = encode(torch.randn(320, 384) * torch.logspace(0, 1, 384) * torch.logspace(0, 1, 320)[:, None])
    weights = narrows.load_weights(store(tmp_path, named(KEY, layer.tensors), settings), device=device)
    assert weights.keys() <= {f"{KEY}.weight", f"{KEY}.bias"}
    assert weights[f"{KEY}.weight"].scheme == scheme
    torch.testing.assert_close(weights[f"{KEY}.weight"].dequantize().cpu(), layer.real, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "config",
    [
        {"compression_config": INT8},
        {"text_config": {"compression_config": INT8}},
        {"thinker_config": {"text_config": {"quantization_config": INT8}}},
    ],
)
def test_the_settings_may_be_elsewhere_in_the_config(tmp_path, config):
    checkpoint = Checkpoint(Files(store(tmp_path, named(KEY, plain(127)(torch.randn(4, 8)).tensors), **config)))
    assert checkpoint.contents().entries[f"{KEY}.weight"].scheme == "w8a8_dynamic"
    assert "config_groups" not in json.dumps(checkpoint.config)


def test_modelopt_may_have_a_file_of_its_own(tmp_path):
    store(tmp_path, named(KEY, plain(448, None)(torch.randn(4, 8)).tensors))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert narrows.load_weights(tmp_path)[f"{KEY}.weight"].scheme == "fp8_per_tensor"


@pytest.mark.parametrize(
    "settings",
    [{"sparsity_config": {"format": "dense"}}, compressed_tensors(config_groups=None, kv_cache_scheme=FLOAT8)],
)
def test_a_checkpoint_with_no_quantized_layer_takes_a_scheme(tmp_path, settings):
    assert not Checkpoint(Files(store(tmp_path, {f"{KEY}.weight": torch.ones(4, 8)}, settings))).is_quantized


def stack(layers, part, transposed):
    tensors = torch.stack([layer.tensors[part] for layer in layers])
    return tensors.mT if transposed and tensors.ndim == 3 else tensors


@pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
@pytest.mark.parametrize("width", [128, 192, 256])
@pytest.mark.parametrize(
    ("encode", "settings", "codes", "scale"),
    [
        (plain(448, 128, 128), FP8_BLOCKS, "", "_scale_inv"),
        (plain(448, None), {"quant_method": "modelopt"}, "", "_weight_scale"),
        (plain(448), {"quant_method": "fbgemm_fp8"}, "", "_scale"),
        (plain(127), targeting(r"re:.*experts\.\d+\.(gate|up|down)_proj"), ".weight", ".weight_scale"),
        (plain(7, columns=64), group(int4(64)), "", "_scale"),
    ],
    ids=["blocks", "tensors", "rows", "int8", "groups"],
)
def test_stacked_experts_come_one_by_one(tmp_path, encode, settings, codes, scale, width, transposed):
    block, tensors, want = f"{BLOCK}.mlp.experts", {}, {}
    for name, shape in {"gate_up_proj": (2 * width, 256), "down_proj": (256, width)}.items():
        layers = [encode(torch.randn(shape) * torch.logspace(0, 1, shape[1])) for _ in range(3)]
        tensors[f"{block}.{name}{codes}"] = stack(layers, "weight", transposed)
        tensors[f"{block}.{name}{scale}"] = stack(layers, "weight_scale", transposed)
        parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
        for expert, layer in enumerate(layers):
            want |= {
                f"{block}.{expert}.{p}.weight": w for p, w in zip(parts, layer.real.chunk(len(parts)), strict=True)
            }
    weights = narrows.load_weights(store(tmp_path, tensors, settings), device="cpu")
    assert weights.keys() == want.keys()
    for name, weight in weights.items():
        torch.testing.assert_close(weight.dequantize(), want[name], rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("block", "scale", "gate", "up"),
    [
        (None, torch.tensor(3.0), 3, 3),
        (None, torch.tensor([[1.0, 2], [3, 4]]), 3, 4),
        ([128, 128], torch.tensor([[1.0, 1, 2, 2], [3, 3, 4, 4]])[..., None], 3, 4),
    ],
    ids=["one for all", "one a half", "blocks a half"],
)
def test_a_stack_may_scale_its_halves_apart(tmp_path, block, scale, gate, up):
    tensors = {"gate_up_proj": torch.ones(2, 384, 128).to(FP8), "gate_up_proj_scale": scale}
    tensors |= {"down_proj": torch.ones(2, 128, 192).to(FP8), "down_proj_scale": torch.ones(2)}
    settings = {"quant_method": "fp8", "weight_block_size": block}
    weights = narrows.load_weights(store(tmp_path, named("experts", tensors), settings), device="cpu")
    got = [weights[f"experts.1.{half}_proj.weight"].dequantize().unique().tolist() for half in ("gate", "up")]
    assert got == [[gate], [up]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"down_proj_scale": None}, r"lacks experts.0.down_proj.weight_scale"),
        ({"down_proj_scale": torch.ones(3)}, r"experts.0.down_proj.weight_scale has shape \(3,\)"),
        ({"down_proj": torch.ones(3, 8, 4).to(FP8)}, "stacks of one size"),
        ({"down_proj": torch.ones(2, 8, 5).to(FP8)}, "lack a down_proj that fits"),
        ({"gate_up_proj": None, "gate_up_proj_scale": None}, "lack a down_proj that fits"),
        ({"down_proj_bias": torch.ones(2, 8)}, "with biases"),
        ({"down_proj_scale_2": torch.ones(2)}, "holds experts.0.down_proj.scale_2"),
        ({"1.up_proj.weight": torch.ones(4, 8)}, "both alone and in a stack"),
    ],
)
def test_a_wrong_stack_is_refused(tmp_path, changes, message):
    tensors = {"gate_up_proj": torch.ones(2, 8, 8).to(FP8), "down_proj": torch.ones(2, 8, 4).to(FP8)}
    tensors |= {"gate_up_proj_scale": torch.ones(2), "down_proj_scale": torch.ones(2)} | changes
    store(tmp_path, {f"experts.{n}": t for n, t in tensors.items() if t is not None}, {"quant_method": "fp8"})
    with pytest.raises(ValueError, match=message):
        narrows.load_weights(tmp_path)


def smoothed(folder, norm, *, float_layer, original=1.0):
    tensors = {f"{norm}.module.weight": torch.full((8,), 2.0), f"{norm}.module.bias": torch.full((8,), 3.0)}
    tensors |= named(KEY, ascend_dynamic(torch.randn(8, 8)).tensors)
    description = dict.fromkeys(tensors, "W8A8") | {f"{KEY}.weight": "W8A8_DYNAMIC"}
    if original:
        tensors[f"{norm}.weight"] = torch.full((8,), original)
    return store(folder, tensors | {f"{float_layer}.weight": torch.ones(8, 8)}, description)


@pytest.mark.parametrize(
    ("norm", "float_layer", "original"),
    [
        (f"{BLOCK}.input_layernorm", f"{BLOCK}.self_attn.o_proj", 1.0),
        (f"{BLOCK}.input_layernorm", f"{BLOCK}.mlp.up_proj", 1.0),
        (f"{BLOCK}.input_layernorm", "model.layers.1.self_attn.q_proj", 1.0),
        (f"{BLOCK}.post_attention_layernorm", f"{BLOCK}.mlp.experts.1.down_proj", 1.0),
        (f"{BLOCK}.input_layernorm", f"{BLOCK}.self_attn.q_proj", 2.0),
        (f"{BLOCK}.input_layernorm", f"{BLOCK}.self_attn.q_proj", None),
        ("model.norm", "lm_head", 2.0),
    ],
)
def test_the_smoothed_norm_is_the_one_that_counts(tmp_path, norm, float_layer, original):
    weights = narrows.load_weights(smoothed(tmp_path, norm, float_layer=float_layer, original=original), device="cpu")
    got = {name: tensor.unique().item() for name, tensor in weights.items() if name.startswith(norm)}
    assert got == {f"{norm}.weight": 2, f"{norm}.bias": 3}


@pytest.mark.parametrize(
    ("norm", "float_layer"),
    [
        (f"{BLOCK}.input_layernorm", f"{BLOCK}.self_attn.q_proj"),
        (f"{BLOCK}.post_attention_layernorm", f"{BLOCK}.mlp.gate"),
        (f"{BLOCK}.other_norm", f"{BLOCK}.other"),
        ("model.norm", "lm_head"),
    ],
)
def test_a_float_layer_behind_two_norms_is_refused(tmp_path, norm, float_layer):
    with pytest.raises(ValueError, match=f"{norm}: its weight and module.weight differ.*{float_layer}"):
        narrows.load_weights(smoothed(tmp_path, norm, float_layer=float_layer))


def converted(source, format):
    contents = Checkpoint(Files(source)).contents()
    with new_folder(source / "out") as folder:
        draft = Draft({}, contents.entries, {}, (), contents.unapplied)
        write_checkpoint(folder, draft, find_writer(format), torch.device("cpu"), 10**9)
    return source / "out"


@pytest.mark.parametrize(
    "names",
    [
        ("k_scale", "v_scale"),
        ("k_proj.k_scale", "v_proj.v_scale"),
        ("k_proj.output_scale", "v_proj.output_scale"),
        ("k_cache.scale", "v_cache.scale"),
        ("kv_scale",),
    ],
)
def test_a_save_keeps_the_calibrated_scales(tmp_path, names):
    tensors = named(KEY, plain(448, None, input_scale=0.5)(torch.randn(8, 8)).tensors)
    tensors |= {f"{BLOCK}.self_attn.{name}": torch.tensor(index + 2.0) for index, name in enumerate(names)}
    out = converted(store(tmp_path, tensors, {"quant_method": "fp8"}), "compressed-tensors")
    saved = stored_tensors(out)
    assert [saved[f"{BLOCK}.self_attn.{kind}_scale"].item() for kind in "kv"] == [2, len(names) + 1]
    assert saved[f"{KEY}.input_scale"].item() == 0.5
    settings = json.loads((out / "config.json").read_text())["quantization_config"]
    for arguments in (settings["kv_cache_scheme"], settings["config_groups"]["group_0"]["input_activations"]):
        assert (FLOAT8 | STATIC).items() <= arguments.items()


def test_a_save_keeps_the_input_scale_of_a_weight_in_blocks(tmp_path):
    parts = {"weight": torch.randn(128, 256).to(torch.float8_e4m3fn), "weight_scale_inv": torch.ones(1, 2)}
    tensors = named(KEY, parts | {"input_scale": torch.tensor(0.5)})
    source = store(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    out = converted(source, "compressed-tensors")
    assert stored_tensors(out)[f"{KEY}.input_scale"].item() == 0.5
    assert torch.equal(narrows.load_weights(out, device="cpu")[f"{KEY}.weight"].dequantize(), parts["weight"].float())


def test_a_save_keeps_what_only_ascend_applies(tmp_path):
    tensors = named(KEY, ascend_dynamic(torch.randn(8, 8)).tensors)
    extra = {f"{KEY}.kv_cache_scale": torch.rand(8), "rot.weight": torch.randn(8, 8)}
    kept = {f"{KEY}.kv_cache_scale": "C8", "kv_cache_type": "C8", "is_rot_used": True}
    out = converted(store(tmp_path, tensors | extra, {f"{KEY}.weight": "W8A8_DYNAMIC"} | kept), "msmodelslim")
    assert all(torch.equal(stored_tensors(out)[name], tensor) for name, tensor in extra.items())
    assert kept.items() <= json.loads((out / "quant_model_description.json").read_text()).items()
    with pytest.warns(UserWarning, match="no place for .*kv_cache_scale"):
        converted(out, "compressed-tensors")
