"""compressed-tensors stores the product of W4A8's two scales, which loading splits again."""

import pytest
import torch

from narrows.checkpoint._compressed_tensors.levels import in_two_levels


def decode(products):
    values = torch.zeros(len(products), 1, dtype=torch.int8, device=products.device)
    return in_two_levels(values, torch.ones(1, device=products.device), products)


@pytest.mark.parametrize("groups", [1, 2, 9])
def test_products_of_integers_are_split_to_the_last_bit(device, groups):
    integers = (torch.rand(4000, groups) * torch.randint(1, 18, (4000, 1))).ceil().clamp(min=1)
    products = (torch.randn(4000, 1).mul(3).exp() * integers).to(device)
    products[0] = 2.0**-126
    parts = decode(products)
    assert set(parts["group_scale"].unique().tolist()) <= set(range(1, 18))
    assert torch.equal(parts["scale"][:, None] * parts["group_scale"], products)
    # Only 17 can overflow int8, so it must not appear where it was not.
    assert (parts["group_scale"].amax(1).cpu() <= integers.amax(1).clamp(min=16)).all()


@pytest.mark.parametrize("row", [0, 30])
def test_any_other_scales_stay_as_they_are(device, row):
    products = torch.randint(1, 17, (32, 4), device=device) / 64
    products[row, 1] *= 1 + 2**-20
    parts = decode(products)
    assert torch.equal(parts["group_scale"], products)
    assert (parts["scale"] == 1).all()
