"""What the CPU's GEMMs of float activations promise beyond the tolerances of all devices."""

import pytest
import torch
from support.products import check_linear
from support.tensors import FLOAT_TYPES, FP8, assert_same
from support.weights import FLOAT_INPUT_KINDS, random_parts

import narrows

every_kind = pytest.mark.parametrize("kind", [*FLOAT_INPUT_KINDS, "mxfp4_fp8"])


@every_kind
def test_a_token_has_the_same_bits_in_any_batch(kind):
    weight = narrows.pack_weight(**random_parts(kind, (37, 300), "cpu"))
    x = torch.randn(131, weight.shape[1])
    assert "reference" not in narrows.which_kernel(narrows.linear, x, weight)
    whole = narrows.linear(x, weight)
    for count in (*range(1, 10), 33, 49, 50, 66):
        assert_same(narrows.linear(x[-count:], weight), whole[-count:])


@pytest.mark.parametrize("kind", FLOAT_INPUT_KINDS)
@pytest.mark.parametrize("m", [1, 2, 7])
@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2], ids=str)
def test_activations_of_any_size_and_outliers_lose_nothing(kind, m, dtype):
    """Where an outlier meets a weight of zero, the result is that of the small activations alone."""
    parts = random_parts(kind, (300, 32), "cpu")
    x = torch.randn(m, parts["values"].shape[1])
    x[:, 5] = 1e9
    for size in (1e-25, 1, 1e22):
        check_linear((x * size).to(dtype), parts)


@pytest.mark.parametrize("m", [1, 3])
def test_every_nvfp4_code_and_scale_is_exact(m):
    scales = torch.arange(127, dtype=torch.uint8).view(FP8)[:, None].expand(-1, 2)
    codes = (torch.arange(32, dtype=torch.int8) % 16).expand(127, -1)
    weight = narrows.pack_weight(codes, torch.ones(1), "nvfp4", group_scale=scales)
    got = torch.cat([narrows.linear(rows, weight) for rows in torch.eye(32).split(m)])
    assert torch.equal(got, weight.dequantize().T)


@pytest.mark.parametrize("kind", FLOAT_INPUT_KINDS)
@pytest.mark.parametrize("m", [1, 7])
def test_each_activation_keeps_its_bits_among_others_of_every_size(kind, m):
    parts = random_parts(kind, (300, 256), "cpu")
    x = torch.randn(m, parts["values"].shape[1])
    check_linear(x * 2.0 ** torch.randint(-40, 40, x.shape), parts)
    check_linear(x * (torch.rand(x.shape) < 0.03) * 2.0 ** torch.randint(-12, 0, x.shape), parts)


@pytest.mark.parametrize("m", [1, 5])
def test_the_largest_nvfp4_products_do_not_overflow(m):
    """Just under the value at which a chunk takes the next power of two, times codes of 6 and -6."""
    codes = torch.tensor([7, 15], dtype=torch.int8)[:, None].repeat(1, 64)
    weight = narrows.pack_weight(codes, torch.ones(1), "nvfp4", group_scale=torch.ones(2, 4))
    for value in (2 - 2**-5, 2 - 2**-6 - 2**-12, 2 - 2**-12):
        for x in (torch.full((m, 64), value), torch.full((m, 64), -value)):
            assert torch.equal(narrows.linear(x, weight), x[:, :2] * torch.tensor([384, -384]))
