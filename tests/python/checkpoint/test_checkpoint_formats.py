"""load_weights and load_model on quantized checkpoints, sound and broken."""

import json
import pickle
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import (
    FP8,
    ascend_dynamic,
    ascend_static,
    ascend_w4a8,
    compressed_tensors,
    config_group,
    edit_json,
    edit_tensors,
    packed_words,
    plain,
    same_weights,
    stored_tensors,
    write,
)
from support.tiny_models import logits, relative_error, tiny_model

import narrows

QUERY = "model.layers.1.self_attn.q_proj"
DESCRIPTION = "quant_model_description.json"
EXPERT_STACKS = ("experts.gate_up_proj", "experts.down_proj")
FLOAT8 = {"type": "float"}
STATIC = {"dynamic": False, "strategy": "tensor"}
INT4_GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 64}
BLOCKS = {"type": "float", "strategy": "block", "block_structure": [128, 128]}

# The scheme, each layer's encoder, and the quantization_config.
VARIANTS = {
    "W8A8_DYNAMIC": ("w8a8_dynamic", ascend_dynamic, None),
    "W8A8_MIX": ("w8a8_dynamic", partial(ascend_dynamic, kind="W8A8_MIX"), None),
    "WFP8AFP8_DYNAMIC": ("fp8_per_channel", partial(ascend_dynamic, kind="WFP8AFP8_DYNAMIC"), None),
    "W8A8": ("w8a8_static", ascend_static, None),
    "W8A8S": ("w8a8_static", partial(ascend_static, kind="W8A8S", as_bits=True), None),
    "W4A8": ("w4a8_dynamic", partial(ascend_w4a8, group=64), None),
    "W4A8 by channel": ("w4a8_dynamic", ascend_w4a8, None),
    "W4A8 unpacked": ("w4a8_dynamic", partial(ascend_w4a8, packed=False, group=32), None),
    "int8": ("w8a8_dynamic", plain(127, weight_zero_point=0), compressed_tensors(config_group({}))),
    "int8 by tensor": ("w8a8_dynamic", plain(127, None), compressed_tensors(config_group({"strategy": "tensor"}))),
    "static": ("w8a8_static", plain(127, input_scale=0.03), compressed_tensors(config_group({}, STATIC))),
    "static with zero point": (
        "w8a8_static",
        plain(127, input_scale=0.03, input_zero_point=9.0),
        compressed_tensors(config_group({}, STATIC | {"symmetric": False})),
    ),
    "int4": ("w4a8_dynamic", plain(7, columns=64), compressed_tensors(config_group(INT4_GROUPS))),
    "packed": (
        "w4a8_dynamic",
        packed_words(64),
        compressed_tensors(config_group(INT4_GROUPS, format="pack-quantized")),
    ),
    "float8": (
        "fp8_per_channel",
        plain(448),
        compressed_tensors(config_group(FLOAT8, FLOAT8), layout="naive-quantized"),
    ),
    "float8 by tensor": (
        "fp8_per_tensor",
        plain(448, None, input_scale=1e-9),
        compressed_tensors(config_group(FLOAT8 | STATIC, FLOAT8 | STATIC), layout="float-quantized"),
    ),
    "float8 blocks": (
        "fp8_block",
        plain(448, 128, 128),
        compressed_tensors(config_group(BLOCKS, FLOAT8), layout="float-quantized"),
    ),
    "fp8": ("fp8_per_tensor", plain(448, None, input_scale=1e-9), {"quant_method": "fp8"}),
    "fp8 by channel": ("fp8_per_channel", plain(448), {"quant_method": "fp8"}),
    "fp8 blocks": (
        "fp8_block",
        plain(448, 128, 128, "weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
    ),
}


def write_variant(folder, variant, **options):
    _, encode, settings = VARIANTS[variant]
    return write(folder, lambda _layer: encode, settings, **options)


def load(folder, **options):
    return narrows.load_model(folder, **{"device": "cpu", **options})


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_loads_its_values(variant, device, tmp_path):
    written, scheme = write_variant(tmp_path, variant), VARIANTS[variant][0]
    weights = narrows.load_weights(tmp_path, device=device)
    for name, real in written.real.items():
        assert (weights[name].scheme, weights[name].device.type) == (scheme, device)
        assert relative_error(weights[name].dequantize().cpu(), real) < 1e-6
    floats = written.model.state_dict()
    assert torch.equal(weights["model.norm.weight"].cpu(), floats["model.norm.weight"])
    assert all(name in floats or scheme == "w8a8_static" for name in weights)

    x = torch.randn(9, 128)
    y = narrows.linear(x.to(device), weights[f"{QUERY}.weight"], weights[f"{QUERY}.bias"])
    assert relative_error(y.cpu(), written.model.get_submodule(QUERY)(x)) < 0.04
    model = load(tmp_path, device=device)
    assert sum(isinstance(module, narrows.nn.Linear) for module in model.modules()) == 14
    assert "quantization_config" not in model.config.to_dict()
    # A static step that suits the norms' outputs is coarse for the other inputs.
    assert relative_error(logits(model), logits(written.model)) < (0.2 if scheme == "w8a8_static" else 0.06)


@pytest.mark.parametrize("variant", ["W8A8", "W8A8S"])
def test_a_static_layer_computes_what_ascend_does(variant, device, tmp_path):
    write_variant(tmp_path, variant)
    stored = {name.removeprefix(f"{QUERY}."): tensor for name, tensor in stored_tensors(tmp_path).items()}
    x = torch.randn(9, 128)
    codes = ((x / stored["input_scale"]).round() + stored["input_offset"]).clamp(-128, 127).long()
    product = stored["deq_scale"] if variant == "W8A8" else stored["deq_scale"].int().view(torch.float32)
    want = (codes @ stored["weight"].long().T + stored["quant_bias"]) * product.double()
    layer = load(tmp_path, device=device, dtype="bfloat16").get_submodule(QUERY)
    assert layer.bias.dtype == torch.float32
    assert relative_error(layer(x.to(device)).cpu(), want) < 1e-6


def write_layer(folder, tensors, settings):
    """One layer, of no architecture."""
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    save_file({f"layer.{part}": tensor for part, tensor in tensors.items()}, folder / "model.safetensors")
    return narrows.load_weights(folder, device="cpu")["layer.weight"]


def test_the_low_half_of_a_byte_is_the_even_row(tmp_path):
    tensors = {"weight": torch.tensor([[0x9F]], dtype=torch.uint8).view(torch.int8), "weight_scale": torch.ones(2, 1)}
    description = {"model_quant_type": "W8A8", "layer.weight": "W4A8_DYNAMIC"}
    assert write_layer(tmp_path, tensors, description).dequantize().tolist() == [[-1], [-7]]


def test_packed_words_may_end_in_padding(tmp_path):
    layer = packed_words()(torch.randn(3, 13))
    settings = compressed_tensors(config_group({"num_bits": 4}), layout="pack-quantized")
    assert torch.equal(write_layer(tmp_path, layer.tensors, settings).dequantize(), layer.real)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_block_scales_may_be_exponents(tmp_path, dtype):
    exponents = torch.tensor([[124, 128]], dtype=torch.uint8).view(dtype)
    tensors = {"weight": torch.ones(1, 129).to(FP8), "weight_scale_inv": exponents}
    assert write_layer(tmp_path, tensors, VARIANTS["fp8 blocks"][2]).dequantize()[0, -2:].tolist() == [0.125, 2]


def test_both_w4a8_layouts_agree_on_one_and_two_ranks(tmp_path):
    w, x = torch.randn(16, 512), torch.randn(3, 512)
    x[:, [0, 256]] = 5
    results = []
    for packed in (False, True):
        tensors = ascend_w4a8(w, packed=packed, group=128).tensors
        weight = write_layer(tmp_path, tensors, {"model_quant_type": "", "layer.weight": "W4A8_DYNAMIC"})
        halves = [narrows.linear(x.chunk(2, 1)[rank], weight.shard("row", rank, 2)) for rank in range(2)]
        results += [narrows.linear(x, weight), sum(halves)]
    assert max(relative_error(result, results[0]) for result in results) < 1e-6


def test_a_name_beats_an_expression_which_beats_a_class(tmp_path):
    def encoder_of(layer):
        if layer.endswith("o_proj"):
            return None
        return plain(448) if layer == QUERY else packed_words(64) if "self_attn" in layer else plain(127)

    groups = [
        config_group(FLOAT8, FLOAT8, [QUERY], format="float-quantized"),
        config_group(INT4_GROUPS, targets=["re:.*self_attn", "re:mlp"], format="pack-quantized"),
        config_group({}, format="int-quantized"),
    ]
    write(tmp_path, encoder_of, compressed_tensors(*groups, layout="mixed-precision", ignore=["re:.*o_proj$"]))
    block = load(tmp_path).model.layers[1]
    schemes = [layer.weight.scheme for layer in (block.self_attn.q_proj, block.self_attn.k_proj, block.mlp.up_proj)]
    assert schemes == ["fp8_per_channel", "w4a8_dynamic", "w8a8_dynamic"]
    assert type(block.self_attn.o_proj) is torch.nn.Linear


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_smoothing_may_add_biases_to_norms_and_layers(tmp_path, device, dtype):
    block = "model.layers.0"
    sizes = {"model.norm": 128, f"{block}.input_layernorm": 128, f"{block}.mlp.up_proj": 192, "lm_head": 258}
    biases = {f"{name}.bias": torch.randn(size) / 2 for name, size in sizes.items()}
    written = write_variant(tmp_path, "W8A8_DYNAMIC", family="llama", extra=biases)
    for name in sizes:
        written.model.get_submodule(name).register_forward_hook(lambda _, __, y, name=name: y + biases[f"{name}.bias"])
    model = load(tmp_path, device=device, dtype=dtype)
    assert relative_error(logits(model), logits(written.model)) < 0.01
    assert biases.keys() <= model.state_dict().keys()


@pytest.mark.parametrize("variant", ["W4A8", "packed", "fp8", "fp8 blocks"])
@pytest.mark.parametrize(("family", "names"), [("qwen3_moe", ("gate_proj", "up_proj")), ("mixtral", ("w1", "w3"))])
def test_experts_are_stacked_with_their_own_scales(variant, family, names, device, tmp_path):
    written = write_variant(tmp_path, variant, family=family, num_hidden_layers=1)
    assert sum(f".{names[1]}.weight" in name for name in narrows.load_weights(tmp_path)) >= 3
    got, want = (model.model.layers[0].mlp.experts for model in (load(tmp_path, device=device), written.model))
    assert isinstance(got, narrows.nn.Experts)
    for name in ("gate_up_proj", "down_proj"):
        assert relative_error(getattr(got, name).dequantize().cpu(), getattr(want, name)) < 1e-6
    inputs = (torch.randn(6, 128), torch.randint(3, (6, 2)), torch.rand(6, 2))
    assert relative_error(got(*(tensor.to(device) for tensor in inputs)).cpu(), want(*inputs)) < 0.08


def test_experts_stack_when_only_some_share_a_scale(tmp_path):
    written = write_variant(tmp_path, "fp8", family="qwen3_moe", num_hidden_layers=1)
    expert = "model.layers.0.mlp.experts.1"
    stored = stored_tensors(tmp_path)
    edit_tensors(
        tmp_path, {f"{expert}.up_proj.{p}": stored[f"{expert}.gate_proj.{p}"] for p in ("weight", "weight_scale")}
    )
    gate, up = load(tmp_path).model.layers[0].mlp.experts.gate_up_proj.dequantize()[1].chunk(2)
    assert torch.equal(gate, up)
    assert torch.equal(gate, written.real[f"{expert}.gate_proj.weight"])


@pytest.mark.parametrize(
    ("encoder_of", "has_bias"),
    [
        (lambda layer: ascend_static if "down" not in layer else ascend_dynamic, False),
        (lambda layer: ascend_w4a8 if ".2." in layer else ascend_dynamic, False),
        (lambda layer: None if "down" in layer else ascend_dynamic, False),
        (lambda _layer: ascend_dynamic, True),
        (lambda layer: None if "experts" in layer else ascend_dynamic, True),
    ],
    ids=["static", "mixed", "partly float", "bias", "float with bias"],
)
def test_experts_may_be_static_mixed_or_biased(encoder_of, has_bias, device, tmp_path):
    bias = torch.randn(128) / 50 * has_bias
    extra = {"model.layers.0.mlp.experts.1.down_proj.bias": bias} if has_bias else {}
    written = write(tmp_path / "in", encoder_of, family="qwen3_moe", extra=extra, num_hidden_layers=1)
    model = load(tmp_path / "in", device=device)
    x, ids, weights = torch.randn(6, 128), torch.randint(-1, 4, (6, 3)), torch.rand(6, 3)
    want = written.model.model.layers[0].mlp.experts(x, ids.clamp(min=0), weights * (ids >= 0))
    want += (weights * (ids == 1)).sum(1, keepdim=True) * bias
    got = model.model.layers[0].mlp.experts(x.to(device), ids.to(device), weights.to(device))
    assert relative_error(got.cpu(), want) < 0.03
    model.save_pretrained(tmp_path / "out")
    assert relative_error(logits(load(tmp_path / "out", device=device)), logits(model)) < 1e-5


def test_a_layer_that_the_model_reads_as_a_matrix_is_dequantized(tmp_path):
    written = write_variant(tmp_path, "fp8 blocks", family="deepseek_v3")
    name = "model.layers.0.self_attn.kv_b_proj.weight"
    assert torch.equal(load(tmp_path).get_parameter(name), written.real[name])


@pytest.mark.parametrize("tied", [False, True])
def test_the_output_head_may_be_quantized(tmp_path, tied):
    head = plain(127)(torch.randn(258, 128))
    settings = compressed_tensors(config_group({}), ignore=[])
    extra = {f"lm_head.{part}": tensor for part, tensor in head.tensors.items()}
    write(tmp_path, lambda _layer: plain(127), settings, extra=extra, tie_word_embeddings=tied)
    assert torch.equal(load(tmp_path).lm_head.weight.dequantize(), head.real)


@pytest.mark.parametrize(("variant", "part"), [("W8A8", "kv_cache_scale"), ("int8", "k_scale"), ("fp8", "kv_scale")])
def test_cache_scales_are_skipped_with_one_warning_and_saved_again(tmp_path, variant, part):
    extra = {f"model.layers.{index}.self_attn.k_proj.{part}": torch.ones(1) for index in range(2)}
    write_variant(tmp_path, variant, extra=extra)
    if variant == "W8A8":
        edit_json(tmp_path / DESCRIPTION, **dict.fromkeys(extra, "C8"))
    with pytest.warns(UserWarning, match=r"skips model.layers.0.self_attn.k\S*_scale") as warnings:
        model = load(tmp_path)
    assert len(warnings) == 1
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path)
    kept = [name for name in stored_tensors(tmp_path) if name.endswith((".k_scale", ".kv_cache_scale"))]
    assert len(kept) == 2


@pytest.mark.filterwarnings("ignore:narrows leaves attention")
def test_a_checkpoint_may_quantize_only_its_cache(tmp_path):
    settings = compressed_tensors(kv_cache_scheme=FLOAT8 | {"num_bits": 8, "strategy": "attn_head"})
    scales = {f"model.layers.0.self_attn.{kind}_scale": torch.rand(2, 1, 1) for kind in "kv"}
    write(tmp_path, lambda _layer: None, settings, extra=scales)
    for scheme in (None, "w8a8_dynamic"):
        load(tmp_path, scheme=scheme).save_pretrained(tmp_path)
        assert all(torch.equal(stored_tensors(tmp_path)[name], scale) for name, scale in scales.items())
        saved = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
        assert saved["kv_cache_scheme"] == settings["kv_cache_scheme"]


@pytest.mark.parametrize(("family", "block"), [("qwen3_moe", "mlp"), ("granitemoe", "block_sparse_moe")])
def test_stacked_experts_run_and_keep_their_static_scales(tmp_path, family, block):
    want = tiny_model(family, num_hidden_layers=1)
    want.save_pretrained(tmp_path)
    experts = next(module for name, module in want.named_modules() if name.endswith(".experts"))
    changes = dict.fromkeys(n for n in stored_tensors(tmp_path) if ".experts." in n or "put_linear" in n)
    names = ("input_linear.weight", "output_linear.weight") if family == "granitemoe" else EXPERT_STACKS
    for name, floats in zip(names, (experts.gate_up_proj, experts.down_proj), strict=True):
        layers = [plain(448, None)(matrix) for matrix in floats.detach()]
        floats.data = torch.stack([layer.real for layer in layers])
        stack = f"model.layers.0.{block}.{name}"
        changes[stack] = torch.stack([layer.tensors["weight"] for layer in layers])
        changes[f"{stack}_scale"] = torch.stack([layer.tensors["weight_scale"] for layer in layers])
        changes[stack.replace(".weight", "") + "_input_scale"] = torch.ones(len(layers))
    edit_tensors(tmp_path, changes)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    model = load(tmp_path)
    assert relative_error(logits(model), logits(want)) < 0.06
    model.save_pretrained(tmp_path)
    assert sum(name.endswith(".input_scale") for name in stored_tensors(tmp_path)) == 3 * len(layers)
    assert same_weights(load(tmp_path), model)


def test_a_prediction_head_may_have_any_type(tmp_path):
    name = "model.layers.2.mlp.up_proj.weight"
    write_variant(tmp_path, "W8A8_DYNAMIC", extra={name: torch.ones(2, 2, dtype=torch.int8)})
    edit_json(tmp_path / DESCRIPTION, **{name: "W8A8SC"})
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=1)
    model = load(tmp_path)
    assert len(model.model.layers) == 2
    with pytest.raises(ValueError, match=r"saving would lose a layer .* W8A8SC"):
        model.save_pretrained(tmp_path / "out")
    with pytest.raises(ValueError, match="W8A8SC"):
        narrows.load_weights(tmp_path)


def test_each_generation_of_file_names_loads_alike(tmp_path):
    folder = tmp_path / "modèle [1]"
    write_variant(folder, "W8A8")
    want, tensors = load(folder), stored_tensors(folder)
    (folder / "unrelated.safetensors").write_bytes(b"not read")
    edit_json(folder / "config.json", quantize="w8a8", quantization_config={"kv_quant_type": None})
    old = (folder / DESCRIPTION).rename(folder / "quant_model_description_w8a8.json")
    old.write_text(json.dumps(json.loads(old.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    (folder / "quant_model_weights.safetensors").rename(tmp_path / "blob")
    (folder / "quant_model_weight_w8a8.safetensors").symlink_to("../blob")
    assert same_weights(load(folder), want)

    # Each layer's tensors span both shards.
    shards = {
        name: f"quant_model_weights-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(tensors)
    }
    for shard in set(shards.values()):
        save_file({name: tensor for name, tensor in tensors.items() if shards[name] == shard}, folder / shard)
    with pytest.raises(ValueError, match=r"several files named quant_model_weight\*.safetensors"):
        load(folder)
    (folder / "quant_model_weights.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert same_weights(load(folder), want)
    (folder / "quant_model_description_w4a8.json").write_text("{}")
    with pytest.raises(ValueError, match="several files named quant_model_description"):
        load(folder)


def ones(tensor):
    return torch.ones_like(tensor)


@pytest.mark.parametrize(
    ("variant", "part", "change", "message"),
    [
        ("W8A8_DYNAMIC", "weight", None, "lacks {}.weight"),
        ("W8A8_DYNAMIC", "weight", torch.Tensor.float, "{}.weight has the type float32, not int8"),
        ("W8A8_DYNAMIC", "weight_scale", None, "lacks {}.weight_scale"),
        ("W8A8_DYNAMIC", "weight_scale", torch.ones(128, 2), r"{}.weight_scale has shape \(128, 2\), not \(128, 1\)"),
        ("W8A8_DYNAMIC", "weight_scale", lambda scale: scale / 0, "{}.weight_scale must be finite"),
        ("W8A8_DYNAMIC", "weight_offset", ones, "{}.weight_offset must be all zero"),
        ("W8A8_DYNAMIC", "bias", None, "lacks {}.bias"),
        ("W8A8_DYNAMIC", "bias", torch.ones(1), r"{}.bias has shape \(1,\)"),
        ("W8A8_DYNAMIC", "deq_scale", torch.ones(128), "holds {}.deq_scale, which a w8a8_dynamic layer does not use"),
        ("W8A8", "quant_bias", None, "lacks {}.quant_bias"),
        ("W8A8", "input_scale", torch.zeros(1), "{}.input_scale must be finite and positive"),
        ("W8A8", "input_offset", torch.tensor([0.5]), "{}.input_offset must be an integer"),
        ("W4A8", "weight_scale_second", None, "lacks {}.weight_scale_second"),
        ("W4A8", "weight_scale_second", torch.ones(128, 8), r"{}.weight_scale_second has shape \(128, 8\)"),
        ("W4A8", "weight_offset_second", ones, "{}.weight_offset_second must be all zero"),
        ("W4A8 unpacked", "weight", lambda codes: 9 * ones(codes), "cannot load {}: .*-8 to 7"),
        ("int8", "weight_scale", None, "lacks {}.weight_scale"),
        ("int8", "weight_zero_point", ones, "{}.weight_zero_point must be all zero"),
        ("static", "input_scale", None, "lacks {}.input_scale"),
        ("static", "input_zero_point", torch.ones(1), "{}.input_zero_point must be all zero"),
        ("static with zero point", "input_zero_point", None, "lacks {}.input_zero_point"),
        ("packed", "weight_packed", None, "lacks {}.weight_packed"),
        ("packed", "weight_shape", torch.tensor([128, 64]), "cannot load {}: weight_packed has shape"),
        ("packed", "weight_scale", torch.ones(128, 4), r"{}.weight_scale has shape \(128, 4\), not \(128, 2\)"),
        ("packed", "weight_g_idx", torch.zeros(128), "{}.weight_g_idx must be in order"),
        ("fp8 blocks", "weight_scale_inv", None, "lacks {}.weight_scale_inv"),
        ("fp8 blocks", "weight_scale_inv", torch.ones(128, 1), r"{}.weight_scale_inv has shape \(128, 1\)"),
        ("fp8 blocks", "weight", torch.Tensor.bfloat16, "holds {}.weight_scale_inv, but no quantized"),
        ("fp8", "weight", torch.zeros(128, 128).to(torch.float8_e5m2), "{}.weight has the type F8_E5M2"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, variant, part, change, message):
    write_variant(tmp_path, variant)
    edit_tensors(tmp_path, {f"{QUERY}.{part}": change})
    for function in (narrows.load_weights, narrows.load_model):
        with pytest.raises(ValueError, match=message.format(QUERY)):
            function(tmp_path)


def test_a_quantized_weight_must_have_the_shape_of_the_config(tmp_path):
    write_variant(tmp_path, "W4A8")
    edit_json(tmp_path / "config.json", intermediate_size=96)
    with pytest.raises(
        ValueError, match=r"down_proj.weight has shape \(128, 192\), but the config calls for \(128, 96\)"
    ):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{QUERY}.weight": "W8A8SC"}, f"cannot load {QUERY}: its type is W8A8SC"),
        ({f"{QUERY}.weight": "FLOAT"}, f"{QUERY}.weight has the type int8"),
        ({f"{QUERY}.weight": "W4A8_DYNAMIC"}, f"cannot load {QUERY}: .*-8 to 7"),
        ({"model.norm.bias": "FLOAT"}, "lacks model.norm.bias, which its description lists"),
        ({"metadata": {"quarot": {}}}, "quarot"),
    ],
)
def test_a_wrong_description_is_refused(tmp_path, changes, message):
    write_variant(tmp_path, "W8A8_DYNAMIC")
    edit_json(tmp_path / DESCRIPTION, **changes)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (compressed_tensors(config_group(FLOAT8, input_activations=None)), "layer: .* activations that are float"),
        (compressed_tensors(config_group({"symmetric": False})), "layer: .*asymmetric int8 by channel"),
        (compressed_tensors(config_group({}, {"symmetric": False})), "layer: .*asymmetric int8 by token"),
        (compressed_tensors(config_group({}, FLOAT8)), "layer: .*float8 by token"),
        (compressed_tensors(config_group(INT4_GROUPS | {"group_size": 16})), "layer: .*int4 by group of 16"),
        (compressed_tensors(config_group(BLOCKS | {"block_structure": [48, 48]}, FLOAT8)), "layer: .*by block"),
        (compressed_tensors(config_group({}, output_activations={"num_bits": 8})), "output_activations"),
        (compressed_tensors(config_group({}), config_group({}, targets=["x"]) | {"weights": None}), "group_1"),
        (compressed_tensors(config_group({}), layout="marlin-24"), "marlin-24"),
        (compressed_tensors(config_group({}), ignore=["re:lay"]), "layer: quantization_config leaves it float"),
        (compressed_tensors(config_group({}, targets=["other"])), "layer: quantization_config leaves it float"),
        (compressed_tensors(config_group({}, targets=[1])), "lists of strings"),
        (compressed_tensors(config_group({}), ignore=["re:("]), "invalid expression"),
        (compressed_tensors(config_group({}), sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (
            compressed_tensors(
                config_group({}), transform_config={"config_groups": {"R4": {"apply": [{"location": "input"}]}}}
            ),
            "transform_config .* at run time",
        ),
        (compressed_tensors(config_group({}), transform_config=[1]), "transform_config .* not valid"),
        (compressed_tensors(config_groups=[1]), "config_groups"),
        (compressed_tensors(config_groups={"W4AFP8": ["Linear"]}), "layer: .*the preset W4AFP8"),
        (compressed_tensors(config_group({}), layout="lut-b"), "lut-b"),
        *(({"quant_method": method}, f"quant_method '{method}'") for method in ("bitsandbytes", "quark")),
        ({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}, "INT4_AWQ"),
        ({"quant_method": "fp8"}, r"layer.weight_scale has shape \(4, 1\), not \(4, 4\)"),
        (None, "layer.weight has the type int8"),
    ],
)
def test_unsupported_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        write_layer(tmp_path, plain(127)(torch.randn(4, 64)).tensors, settings)


def test_other_fp8_blocks_are_refused(tmp_path):
    tensors = plain(448, 64, 64, "weight_scale_inv")(torch.randn(64, 64)).tensors
    with pytest.raises(ValueError, match=r"layer: weight_block_size is \[48, 48\]"):
        write_layer(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [48, 48]})
    with pytest.raises(ValueError, match=r"layer\.weight_scale_inv must be powers of two"):
        write_layer(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [64, 64]})


def test_biased_experts_are_stacked_and_saved_one_by_one(device, tmp_path):
    prefix, sizes = "model.layers.0.mlp.experts", {"0.up_proj": 64, "2.gate_proj": 64, "3.down_proj": 128}
    extra = {f"{prefix}.{layer}.bias": torch.randn(size) for layer, size in sizes.items()}
    write(tmp_path, lambda _layer: ascend_dynamic, family="qwen3_moe", extra=extra, num_hidden_layers=1)
    model = load(tmp_path, device=device)
    up, gate, down = extra.values()
    gate_up_bias, down_bias = torch.zeros(2, 4, 128)
    gate_up_bias[0, 64:], gate_up_bias[2, :64], down_bias[3] = up, gate, down
    assert torch.equal(model.get_submodule(prefix).gate_up_bias.cpu(), gate_up_bias)
    assert torch.equal(model.get_submodule(prefix).down_bias.cpu(), down_bias)
    model.save_pretrained(tmp_path)
    assert all(torch.equal(stored_tensors(tmp_path)[name], bias) for name, bias in extra.items())
