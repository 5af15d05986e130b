"""`requantize`, which `load_model`, `narrows quantize` and the vLLM plug-in share."""

import pytest
import torch
from support.weights import random_parts

import narrows
from narrows._ops.quant_config import QuantConfig
from narrows._ops.requantize import requantize

SHAPES = [(136, 256), (3, 40, 256)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        ("w4a16-float-32", "w4a8_dynamic"),
        ("w4a16", "w4a8_dynamic"),
        ("w4a8_dynamic-int-64", "w4a16"),
        ("w4a16-order-64", "w8a16"),
        ("w4a16-zeros-32", "w4a16"),
        ("mxfp4", "mxfp4_fp8"),
        ("mxfp4_fp8", "mxfp4"),
        ("mxfp4", "fp8_block32"),
        ("w8a8_dynamic", "w8a16"),
        ("w8a8_static", "w8a16"),
        ("w8a8_static", "w8a8_dynamic"),
        ("w8a16", "w8a8_dynamic"),
        ("fp8_per_tensor", "fp8_per_channel"),
        ("fp8_per_tensor", "fp8_block"),
    ],
)
def test_a_scheme_that_holds_the_codes_and_scales_changes_no_value(kind, scheme, shape, device):
    weight = narrows.pack_weight(**random_parts(kind, shape, device))
    result = requantize(weight, QuantConfig(scheme, 128), "layer")
    assert (result.scheme, result.device) == (scheme, weight.device)
    assert torch.equal(result.dequantize(), weight.dequantize())


@pytest.mark.parametrize("shape", [(136, 160), (2, 136, 160)])
def test_blocks_with_powers_of_two_become_smaller_blocks(shape, device):
    parts = random_parts("fp8_block", shape, device)
    weight = narrows.pack_weight(**parts | {"scale": torch.randint_like(parts["scale"], -9, 0).exp2()})
    result = requantize(weight, QuantConfig("fp8_block32", 128), "layer")
    assert result.scheme == "fp8_block32"
    assert torch.equal(result.dequantize(), weight.dequantize())


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        ("w4a16-zeros-32", "w4a8_dynamic"),
        ("w8a16-float-32", "w8a8_dynamic"),
        ("w8a8_dynamic", "w4a8_dynamic"),
        ("fp8_block", "w4a16"),
        ("fp8_block", "fp8_block32"),
        ("fp8_per_channel", "fp8_per_tensor"),
        ("nvfp4", "mxfp4"),
        ("mxfp4", "fp8_block"),
    ],
)
def test_other_weights_are_quantized_from_their_values(kind, scheme, shape, device):
    weight = narrows.pack_weight(**random_parts(kind, shape, device))
    result = requantize(weight, QuantConfig(scheme, 64), "layer")
    assert result.scheme == scheme
    assert torch.equal(
        result.dequantize(), narrows.quantize_weight(weight.dequantize(), scheme, group_size=64).dequantize()
    )


def test_a_shard_cut_inside_a_group_keeps_its_values(device):
    weight = narrows.pack_weight(**random_parts("w4a16-float-32", (8, 96), device)).shard("row", 1, 2)
    assert torch.equal(requantize(weight, QuantConfig("w4a8_dynamic", 128), "layer").dequantize(), weight.dequantize())


def test_a_refusal_names_the_layer():
    weight = narrows.quantize_weight(torch.ones(4, 40), "fp8_per_channel")
    with pytest.raises(ValueError, match=r"cannot quantize mlp\.up"):
        requantize(weight, QuantConfig("mxfp4", 128), "mlp.up")
