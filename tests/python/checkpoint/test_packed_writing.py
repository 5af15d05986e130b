"""Writing the weight-only and microscaled schemes, and agreement with the compressed-tensors library both ways."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import stored_tensors
from support.packed_checkpoints import nvfp4
from support.weights import random_parts

import narrows
from narrows.checkpoint._compressed_tensors.global_scale import divisor_of
from narrows.checkpoint._entries import LazyWeight
from narrows.checkpoint._files import Files
from narrows.checkpoint._format import Draft
from narrows.checkpoint._read import Checkpoint
from narrows.checkpoint._write import find_writer, new_folder, write_checkpoint

INTEGERS = ["w4a16", "w8a16", "w4a16-float-32", "w4a16-zeros-128", "w8a16-zeros-64"]
FLOATS = ["nvfp4", "mxfp4", "mxfp4_fp8", "fp8_block32"]


def storable(kind, device="cpu", shape=(22, 256), scale=2**-7):
    """With the one scale beside its group scales that a file can hold."""
    parts = random_parts(kind, shape, device)
    if "group_scale" in parts:
        parts["scale"] = torch.full((1,), scale, device=device)
    if kind == "nvfp4":
        parts["group_scale"] = parts["group_scale"].clamp(min=0.25)
    return narrows.pack_weight(**parts)


def save(out, weights, format="compressed-tensors", *, may_round=False, **config):
    entries = {f"{name}.weight": LazyWeight(w.shape, w.scheme, w.to) for name, w in weights.items()}
    with new_folder(out) as folder:
        device = next(iter(weights.values())).device
        write_checkpoint(
            folder, Draft(config, entries, {}, (), may_round=may_round), find_writer(format), device, 10**9
        )
    return out


def load(folder, layer="layer"):
    return narrows.load_weights(folder, device="cpu")[f"{layer}.weight"]


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("kind", "format"),
    [*((kind, "compressed-tensors") for kind in INTEGERS + FLOATS), *((kind, "msmodelslim") for kind in INTEGERS)],
)
def test_a_saved_weight_comes_back_as_it_was(tmp_path, device, kind, format):
    weight = storable(kind, device)
    back = load(save(tmp_path / "out", {"layer": weight}, format))
    assert (back.scheme, back.unpack().keys()) == (weight.scheme, weight.unpack().keys())
    assert torch.equal(back.dequantize(), weight.dequantize().cpu())


def test_two_levels_of_scales_survive_a_w4a16_file(tmp_path):
    weight = narrows.quantize_weight(torch.randn(16, 512), "w4a8_dynamic", group_size=32)
    back = load(save(tmp_path / "out", {"layer": narrows.pack_weight(**weight.unpack() | {"scheme": "w4a16"})}))
    assert not back.unpack()["group_scale"].frac().any()
    torch.testing.assert_close(back.dequantize(), weight.dequantize(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("scale", "dtype", "stored"),
    [
        (1, "float16", torch.float16),
        (1, "bfloat16", torch.bfloat16),
        (1 + 2**-10, "bfloat16", torch.float16),
        (0.1, None, torch.float32),
    ],
)
def test_scales_are_stored_in_the_smallest_exact_type(tmp_path, scale, dtype, stored):
    weight = narrows.pack_weight(torch.ones(2, 8, dtype=torch.int8), torch.full((2,), float(scale)), "w4a16")
    assert stored_tensors(save(tmp_path / "out", {"layer": weight}, dtype=dtype))["layer.weight_scale"].dtype == stored


def test_the_divisor_gives_the_global_scale_back_whenever_one_can():
    divisors = torch.rand(200) * 1e4 + 1
    assert all(1 / divisor_of(scale) == scale for scale in 1 / divisors)
    assert all(abs(1 / divisor_of(scale) / scale - 1) < 2e-7 for scale in divisors)


def test_joined_layers_get_one_global_scale(tmp_path, device):
    scales = {"a.q_proj": 3 / 64, "a.o_proj": 1.0, "a.k_proj": 3 / 256, "a.v_proj": 3 / 16, "b.q_proj": 1.0}
    weights = {name: storable("nvfp4", device, scale=scale) for name, scale in scales.items()}
    out = save(tmp_path / "out", weights)
    divisors = {name: float(stored_tensors(out)[f"{name}.weight_global_scale"]) for name in scales}
    assert divisors["a.q_proj"] == divisors["a.k_proj"] == divisors["a.v_proj"] != divisors["b.q_proj"] == 1
    assert all(torch.equal(load(out, name).dequantize(), w.dequantize().cpu()) for name, w in weights.items())


@pytest.mark.parametrize("other", [0.8, 2**-20])
def test_global_scales_that_cannot_be_equal_are_refused(tmp_path, other):
    weights = {"mlp.gate_proj": storable("nvfp4", scale=1.0), "mlp.up_proj": storable("nvfp4", scale=other)}
    with pytest.raises(ValueError, match=r"cannot hold mlp.gate_proj, mlp.up_proj: vLLM joins .* `narrows quantize`"):
        save(tmp_path / "out", weights)
    assert not list(tmp_path.iterdir())


def test_new_weights_round_their_smallest_groups_to_share_a_global_scale(tmp_path, device):
    large, small = torch.randn(2, 16, 64, device=device)
    small *= torch.logspace(-1, -7, 16, device=device)[:, None]
    weights = {name: narrows.quantize_weight(w, "nvfp4") for name, w in {"mlp.w1": large, "mlp.w3": small}.items()}
    out = save(tmp_path / "out", weights, may_round=True)
    stored = stored_tensors(out)
    assert stored["mlp.w1.weight_global_scale"] == stored["mlp.w3.weight_global_scale"]
    assert stored["mlp.w3.weight_scale"].float().min() == 2**-6
    assert torch.equal(load(out, "mlp.w1").dequantize(), weights["mlp.w1"].dequantize().cpu())
    # No value moves by more than half the largest step of E2M1, at the smallest group scale.
    error = (load(out, "mlp.w3").dequantize() - weights["mlp.w3"].dequantize().cpu()).abs().max()
    assert 0 < error <= 2**-6 / stored["mlp.w3.weight_global_scale"]


def test_the_scale_of_fp4_activations_is_kept(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_algo": "NVFP4"}}))
    tensors = nvfp4(modelopt=True)(torch.empty(8, 32)).tensors
    save_file({f"layer.{part}": tensor for part, tensor in tensors.items()}, tmp_path / "model.safetensors")
    contents = Checkpoint(Files(tmp_path)).contents()
    with new_folder(out := tmp_path / "out") as folder:
        draft = Draft({}, contents.entries, {}, (), contents.unapplied)
        write_checkpoint(folder, draft, find_writer("compressed-tensors"), torch.device("cpu"), 10**9, replaces=True)
    assert stored_tensors(out)["layer.input_global_scale"].tolist() == [4]
    inputs = settings_of(out)["config_groups"]["group_0"]["input_activations"]
    assert (inputs["num_bits"], inputs["dynamic"], inputs["strategy"]) == (4, "local", "tensor_group")
    assert torch.equal(load(out).dequantize(), load(tmp_path).dequantize())


@pytest.mark.parametrize(
    ("kind", "format", "message"),
    [
        ("w4a16-order-64", "compressed-tensors", "cannot hold layer: it has a group_index"),
        ("w4a16-order-64", "msmodelslim", "cannot hold layer: it has a group_index"),
        ("nvfp4", "compressed-tensors", "cannot hold layer: its rows have different global scales"),
        ("mxfp4", "compressed-tensors", "cannot hold layer: .* not a power of two"),
        ("mxfp4", "msmodelslim", "cannot hold mxfp4"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(tmp_path, kind, format, message):
    with pytest.raises(ValueError, match=message):
        save(tmp_path / "out", {"layer": narrows.pack_weight(**random_parts(kind, (8, 128), "cpu"))}, format)
    assert not list(tmp_path.iterdir())


def library_values(scheme, tensors):
    from compressed_tensors.compressors import BaseCompressor

    return BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)["weight"]


def assert_same_values(theirs, ours):
    """The library decodes to the type of the scales, and to bfloat16 where they are of 8 bits."""
    torch.testing.assert_close(theirs.float(), ours, rtol=torch.finfo(theirs.dtype).eps, atol=0)


@pytest.mark.parametrize("kind", INTEGERS + FLOATS)
def test_the_library_reads_what_narrows_writes(tmp_path, kind):
    library = pytest.importorskip("compressed_tensors")
    weight = storable(kind)
    out = save(tmp_path / "out", {"layer": weight})
    (scheme,) = library.QuantizationConfig.model_validate(settings_of(out)).config_groups.values()
    tensors = {name.removeprefix("layer."): tensor for name, tensor in stored_tensors(out).items()}
    theirs = library_values(scheme, tensors)
    assert torch.equal(theirs, weight.dequantize().to(theirs.dtype))


@pytest.mark.parametrize(
    ("preset", "changes", "scheme"),
    [
        ("W4A16", {}, "w4a16"),
        ("W4A16_ASYM", {"strategy": "channel", "group_size": None}, "w4a16"),
        ("W8A16", {}, "w8a16"),
        ("W8A16", {"symmetric": False}, "w8a16"),
        ("NVFP4A16", {}, "nvfp4"),
        ("MXFP4A16", {}, "mxfp4"),
        ("MXFP4", {}, "mxfp4"),
        ("MXFP4XFP8", {}, "mxfp4_fp8"),
        ("MXFP8", {}, "fp8_block32"),
    ],
)
def test_narrows_reads_what_the_library_writes(tmp_path, preset, changes, scheme):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    group = library.quantization.preset_name_to_scheme(preset, ["Linear"])
    group.weights = arguments = library.quantization.QuantizationArgs(**group.weights.model_dump() | changes)
    group.format = infer_module_format(torch.nn.Linear, group)
    w = torch.randn(20, 256)
    tensors = {"weight": w}
    if scheme == "nvfp4":
        tensors["weight_global_scale"] = generate_gparam(w.min(), w.max())
    low, high = w.unflatten(1, (-1, arguments.group_size or 256)).aminmax(dim=2)
    scale, zero_point = calculate_qparams(low, high, arguments, tensors.get("weight_global_scale"))
    tensors |= {"weight_scale": scale, "weight_zero_point": zero_point}
    tensors = BaseCompressor.get_value_from_registry(group.format).compress(tensors, group)
    settings = library.QuantizationConfig(config_groups={"group_0": group}, quantization_status="compressed")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings.model_dump(mode="json")}))
    save_file(
        {f"layer.{name}": tensor.contiguous() for name, tensor in tensors.items()}, tmp_path / "model.safetensors"
    )
    weight = load(tmp_path)
    assert weight.scheme == scheme
    assert (weight.dequantize() - w).norm() < 0.15 * w.norm()
    assert_same_values(library_values(group, tensors), weight.dequantize())
