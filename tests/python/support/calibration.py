"""Models and tokens on which calibration has something to find."""

import torch

from support.tiny_models import relative_error, tiny_model

TEXT = "".join(f"Line {number} has {number * number} words.\n" for number in range(60))


def tokens(rows=6, seed=0):
    """Of so few kinds that the activations are far from white."""
    return torch.randint(20, 32, (rows, 128), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def with_outliers(model):
    """Makes the channels of every norm, and the rows of every layer, differ in size as a trained model's do."""
    for name, parameter in model.named_parameters():
        if "norm" in name and name.endswith(".weight"):
            parameter += torch.randn_like(parameter).mul(0.7).exp() - 1
        elif name.endswith(("v_proj.weight", "up_proj.weight", "up_proj")):
            parameter *= torch.randn_like(parameter[..., :1]).mul(0.7).exp()
    return model


def uneven_model(family="llama", **options):
    return with_outliers(tiny_model(family, **options))


@torch.no_grad()
def error(model, original):
    """Of the logits, on tokens that calibration has not seen."""
    got, want = (each(tokens(2, seed=1).to(each.device), use_cache=False).logits.cpu() for each in (model, original))
    return relative_error(got, want)
