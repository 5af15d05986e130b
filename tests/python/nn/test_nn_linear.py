"""narrows.nn.Linear behaves like any other torch module."""

import copy
import io

import pytest
import torch
from support.tiny_models import SCHEMES
from support.weights import random_parts

import narrows

every_scheme = pytest.mark.parametrize("scheme", [*SCHEMES, "w8a8_static"])


def make_layer(scheme, device, *, shape=(40, 256), bias=True):
    w = torch.randn(shape, device=device)
    if scheme == "w8a8_static":
        weight = narrows.pack_weight(
            *narrows.quantize(w, "int8"),
            scheme,
            input_scale=torch.rand(1, device=device) / 100 + 0.02,
            input_zero_point=torch.randint(-9, 9, (1,), device=device),
        )
    else:
        weight = narrows.quantize_weight(w, scheme)
    return narrows.nn.Linear(weight, torch.randn(shape[0], device=device) if bias else None)


def weight_bytes(layer):
    parts = layer.weight.unpack()
    del parts["scheme"]
    return {name: part.flatten().view(torch.uint8).tolist() for name, part in parts.items()}


@every_scheme
@pytest.mark.parametrize("bias", [True, False])
def test_forward_is_linear(scheme, bias, device):
    layer = make_layer(scheme, device, bias=bias)
    x = torch.randn(2, 3, 256, device=device)
    assert torch.equal(layer(x), narrows.linear(x, layer.weight, layer.bias))
    assert repr(layer) == f"Linear(in_features=256, out_features=40, bias={bias}, scheme={scheme})"


@every_scheme
def test_a_new_dtype_changes_only_the_bias(scheme, device):
    layer = make_layer(scheme, device)
    before = weight_bytes(layer)
    for converted in (layer.double().half(), layer.to(torch.bfloat16)):
        assert weight_bytes(converted) == before
    assert layer.bias.dtype == layer(torch.randn(1, 256, device=device).bfloat16()).dtype == torch.bfloat16


@every_scheme
def test_a_new_device_repacks(scheme, gpu):
    layer = make_layer(scheme, "cpu")
    x = torch.randn(5, 256)
    before, want = weight_bytes(layer), layer(x)
    layer.to(gpu)
    assert layer.weight.device.type == layer.bias.device.type == "cuda"
    assert weight_bytes(layer) == before
    assert (layer(x.to(gpu)).cpu() - want).norm() <= 2e-3 * want.norm()
    assert torch.equal(layer.cpu()(x), want)


@every_scheme
def test_state_dict_holds_the_unpacked_tensors(scheme, device):
    layer = make_layer(scheme, device)
    state = layer.state_dict(prefix="up.")
    assert torch.equal(state.pop("up.bias"), layer.bias)
    as_bytes = {name.removeprefix("up."): part.flatten().view(torch.uint8).tolist() for name, part in state.items()}
    assert as_bytes == weight_bytes(layer)


@every_scheme
def test_a_saved_state_loads_on_any_device(scheme, device):
    source, target = (torch.nn.Sequential(make_layer(scheme, where)) for where in ("cpu", device))
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    target.load_state_dict(state)
    assert "0.values" in state
    assert target[0].weight.device.type == device
    assert weight_bytes(target[0]) == weight_bytes(source[0])
    assert torch.equal(target[0].bias.cpu(), source[0].bias)


@pytest.mark.parametrize(
    ("stored", "own"),
    [("w4a16-order-64", "w4a16"), ("w4a16-float-64", "w4a16-order-64"), ("nvfp4",) * 2, ("fp8_block32",) * 2],
)
def test_a_state_brings_its_own_groups(stored, own, device):
    source, target = (
        narrows.nn.Linear(narrows.pack_weight(**random_parts(kind, (40, 256), where)))
        for kind, where in ((stored, "cpu"), (own, device))
    )
    target.load_state_dict(source.state_dict())
    assert weight_bytes(target) == weight_bytes(copy.deepcopy(source).to(device)) == weight_bytes(source)


def test_a_shard_cut_inside_a_group_loads(device):
    source, target = (narrows.nn.Linear(make_layer("w4a8_dynamic", device).weight.shard("row", 1, 4)) for _ in range(2))
    target.load_state_dict(source.state_dict())
    assert torch.equal(target.weight.dequantize(), source.weight.dequantize())


def test_block_shards_load_whatever_the_form_of_their_scales(device):
    whole = make_layer("fp8_block", device, shape=(384, 256)).weight
    first, second = (narrows.nn.Linear(whole.shard("column", rank, 2)) for rank in range(2))
    assert first.state_dict()["scale"].shape != second.state_dict()["scale"].shape
    first.load_state_dict(second.state_dict())
    assert torch.equal(first.weight.dequantize(), whole.dequantize()[192:])


@every_scheme
def test_a_whole_state_loads_without_unpacking_the_old_weight(scheme, monkeypatch):
    source, target = (make_layer(scheme, "cpu") for _ in range(2))
    state = source.state_dict()
    monkeypatch.delattr(narrows.QuantizedWeight, "unpack")
    target.load_state_dict(state)
    assert torch.equal(target.weight.dequantize(), source.weight.dequantize())


def test_a_partial_state_keeps_the_other_tensors():
    layer = make_layer("w4a8_dynamic", "cpu")
    want = 2 * layer.weight.dequantize()
    result = layer.load_state_dict({"scale": 2 * layer.state_dict()["scale"]}, strict=False)
    assert sorted(result.missing_keys) == ["bias", "group_scale", "values"]
    assert torch.equal(layer.weight.dequantize(), want)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: torch.nn.Linear(256, 40), r'Missing key.*"values"(.|\n)*Unexpected key.*"weight"'),
        (lambda: make_layer("w4a8_dynamic", "cpu"), r'Unexpected key.*"group_scale"'),
        (lambda: make_layer("w8a8_dynamic", "cpu", shape=(40, 128)), r"values must have shape \(40, 256\)"),
        (lambda: make_layer("fp8_per_channel", "cpu"), r"cannot load the quantized weight.*int8"),
    ],
)
def test_another_layers_state_is_refused(other, message):
    with pytest.raises(RuntimeError, match=message):
        make_layer("w8a8_dynamic", "cpu").load_state_dict(other().state_dict())


def test_a_deep_copy_is_independent(device):
    layer = make_layer("w4a8_dynamic", device)
    x = torch.randn(3, 256, device=device)
    want = layer(x)
    twin = copy.deepcopy(layer)
    assert torch.equal(twin(x), want)
    twin.load_state_dict(make_layer("w4a8_dynamic", device).state_dict())
    assert not torch.equal(twin(x), want)
    assert torch.equal(layer(x), want)


@every_scheme
def test_compiles_to_one_graph_that_follows_new_weights(scheme, device):
    torch.compiler.reset()
    layer = make_layer(scheme, device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for rows in (1, 7, 20):
        x = torch.randn(rows, 256, device=device)
        assert torch.equal(compiled(x), layer(x))
        layer.load_state_dict(make_layer(scheme, device).state_dict())


def test_bad_arguments_are_named():
    weight = make_layer("w8a8_dynamic", "cpu").weight
    with pytest.raises(ValueError, match=r"weight must be a QuantizedWeight \[N, K\], got Tensor"):
        narrows.nn.Linear(torch.zeros(4, 4))
    with pytest.raises(ValueError, match=r"weight must be .* shape=\(2, 4, 4\)"):
        narrows.nn.Linear(narrows.quantize_weight(torch.zeros(2, 4, 4), "w8a8_dynamic"))
    with pytest.raises(ValueError, match=r"bias must be a float \(40,\).*\(39,\)"):
        narrows.nn.Linear(weight, torch.zeros(39))
