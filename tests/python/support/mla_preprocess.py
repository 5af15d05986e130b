"""Random MLA layers, and mla_preprocess in float64 with the roundings of its contract. Only `pack` calls narrows."""

from typing import NamedTuple

import torch

import narrows
from support import cache as model
from support.weights import applied_weight, random_parts, real_activations, real_weight, takes_floats


class Sizes(NamedTuple):
    hidden: int = 256
    rank: int = 128
    latent: int = 64
    rotary: int = 32
    heads: int = 3
    plain: int = 32
    value: int = 16


DEEPSEEK_V3 = Sizes(7168, 1536, 512, 64, 16, 128, 128)
GLM_5 = Sizes(6144, 2048, 512, 64, 8, 192, 256)


def _projection(kind, shape, dtype, device):
    """A matrix, or the arguments of pack_weight. Either roughly keeps the size of its input."""
    if kind == "float":
        return (torch.randn(shape, device=device) / shape[1] ** 0.5).to(dtype)
    parts = random_parts(kind, shape, device)
    parts["scale"] /= real_weight(parts, torch.float32).norm() / shape[0] ** 0.5
    return parts


def random_layer(sizes, down, up, dtype, device, *, biases=False, interleaved=True):
    """The arguments of MlaWeights, with quantized projections in their public form."""

    def normal(*shape):
        return torch.randn(shape, device=device)

    down_rows, up_rows = sizes.rank + sizes.latent + sizes.rotary, sizes.heads * (sizes.plain + sizes.rotary)
    layer = {
        "qkv_down": _projection(down, (down_rows, sizes.hidden), dtype, device),
        "q_norm": (1 + normal(sizes.rank) / 4).to(dtype),
        "q_up": _projection(up, (up_rows, sizes.rank), dtype, device),
        "kv_norm": 1 + normal(sizes.latent) / 4,
        "kv_up": (normal(sizes.heads * (sizes.plain + sizes.value), sizes.latent) / sizes.plain**0.5).to(dtype),
        "num_heads": sizes.heads,
        "kv_cache_scale": torch.tensor([0.02], device=device),
        "q_scale": (torch.rand(sizes.heads, device=device) / 50 + 0.015).to(dtype),
        "eps": 0.05 if biases else 1e-6,
        "rope_interleaved": interleaved,
    }
    if biases:
        layer |= {
            "q_norm_bias": normal(sizes.rank),
            "qkv_down_bias": normal(down_rows).to(dtype),
            "q_up_bias": normal(up_rows),
        }
    return layer


def pack(layer):
    return narrows.MlaWeights(
        **{name: narrows.pack_weight(**part) if isinstance(part, dict) else part for name, part in layer.items()}
    )


def int8(values):
    return values.float().half().double().clamp(-128, 127).round()


def project(x, weight, bias, dtype):
    if not isinstance(weight, dict) or takes_floats(weight):
        real = x.to(dtype).double()
    elif weight["scheme"] == "w8a8_static":
        scale, zero = weight["input_scale"].double(), weight["input_zero_point"].double()
        real = (int8(x.double() / scale + zero) - zero) * scale
    elif weight["scheme"] == "w8a8_dynamic":
        scale = x.double().abs().amax(1, keepdim=True) / 127
        real = int8((x.double() / scale).nan_to_num()) * scale
    else:
        real = real_activations(x.float(), weight)
    matrix = applied_weight(weight, x.to(dtype)) if isinstance(weight, dict) else weight.double()
    return (real @ matrix.T + (0 if bias is None else bias.double())).to(dtype)


def rotate(v, cos, sin, interleaved):
    """`v` is [N, heads, R], and the result is in the NeoX layout."""
    a, b = (v[..., 0::2].double(), v[..., 1::2].double()) if interleaved else v.double().chunk(2, -1)
    if cos is None:
        return torch.cat([a, b], -1).to(v.dtype)
    half = a.shape[-1]
    cos, sin = cos.double()[:, None], sin.double()[:, None]
    rotated = [a * cos[..., :half] - b * sin[..., :half], b * cos[..., -half:] + a * sin[..., -half:]]
    return torch.cat(rotated, -1).to(v.dtype)


class Expected(NamedTuple):
    q_latent: torch.Tensor
    q_rotary: torch.Tensor
    q_down: torch.Tensor
    latent: torch.Tensor  # In float64.
    k_rotary: torch.Tensor


def preprocess(hidden, layer, cos, sin):
    dtype, heads, rank, latent = hidden.dtype, layer["num_heads"], len(layer["q_norm"]), len(layer["kv_norm"])
    y = project(hidden, layer["qkv_down"], layer.get("qkv_down_bias"), dtype)
    rotary = y.shape[1] - rank - latent
    u = model.rms_norm(y[:, :rank], layer["q_norm"], layer["eps"]) + layer.get("q_norm_bias", 0)
    w = project(u, layer["q_up"], layer.get("q_up_bias"), dtype).unflatten(1, (heads, -1))
    keys = layer["kv_up"].unflatten(0, (heads, -1))[:, : w.shape[2] - rotary]
    return Expected(
        torch.einsum("nhp,hpl->nhl", w[..., :-rotary].double(), keys.double()).to(dtype),
        rotate(w[..., -rotary:], cos, sin, layer["rope_interleaved"]),
        u.to(dtype),
        model.rms_norm(y[:, rank:-rotary], layer["kv_norm"], layer["eps"]),
        rotate(y[:, None, -rotary:], cos, sin, layer["rope_interleaved"])[:, 0],
    )


def untiled(cache):
    """A cache in the "nz" layout, with its elements where their indices say."""
    blocks, size, width = cache.shape
    return cache.reshape(blocks, -1, size, 32 // cache.element_size()).transpose(1, 2).reshape(blocks, size, width)
