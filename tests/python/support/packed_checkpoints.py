"""Layers in the weight-only and FP4 checkpoint formats, written from the formats' definitions.

Each encoder takes a float weight for its shape and size, and gives a `Layer` of random codes.
"""

import math

import torch

from support.checkpoints import FP8, Layer

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def words(fields, bits, order=None):
    """Packs the last axis of unsigned fields into int32. Field i of a word is its element `order[i]`."""
    count = 32 // bits
    fields = torch.nn.functional.pad(fields.long(), (0, -fields.shape[-1] % count)).unflatten(-1, (-1, count))
    return sum(fields[..., place] * 2 ** (bits * i) for i, place in enumerate(order or range(count))).int()


def integers(w, bits, group, *, symmetric, shuffled=False):
    """Unsigned codes and zero points, scales, each column's group, and the real values."""
    rows, columns = w.shape
    group = columns if group == -1 else group
    shape = (rows, math.ceil(columns / group))
    codes = torch.randint(2**bits, w.shape)
    points = torch.full(shape, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, shape)
    scales = ((torch.rand(shape) + 0.5) * w.std() * 3 / 2**bits).half()
    index = (torch.randperm(columns) if shuffled else torch.arange(columns)) // group
    return codes, points, scales, index.int(), (codes - points[:, index]) * scales.float()[:, index]


def gptq(bits=4, group=64, *, version=1, symmetric=False, shuffled=False):
    def encode(w, _bias=None):
        codes, points, scales, index, real = integers(w, bits, group, symmetric=symmetric, shuffled=shuffled)
        zeros = words(points.T, bits).long()
        if version == 1:
            zeros -= 0x11111111 if bits == 4 else 0x01010101
        tensors = {"qweight": words(codes, bits).T, "qzeros": zeros.int(), "scales": scales.T, "g_idx": index}
        return Layer(tensors, real)

    return encode


def awq(group=64, *, symmetric=False):
    def encode(w, _bias=None):
        codes, points, scales, _, real = integers(w, 4, group, symmetric=symmetric)
        packed = {"qweight": words(codes.T, 4, AWQ_ORDER), "qzeros": words(points.T, 4, AWQ_ORDER)}
        return Layer(packed | {"scales": scales.T}, real)

    return encode


def weight_only(bits=4, group=64, *, symmetric=True, shuffled=False, packed_points=True):
    """For compressed-tensors."""

    def encode(w, _bias=None):
        codes, points, scales, index, real = integers(w, bits, group, symmetric=symmetric, shuffled=shuffled)
        tensors = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(w.shape)}
        if not symmetric:
            signed = (points - 2 ** (bits - 1)).to(torch.int8)
            tensors["weight_zero_point"] = words(points.T, bits).T if packed_points else signed
        return Layer(tensors | ({"weight_g_idx": index} if shuffled else {}), real)

    return encode


def ascend_weight_only(bits, group, *, packed, symmetric=False):
    def encode(w, _bias=None):
        codes, points, scales, _, real = integers(w, bits, group, symmetric=symmetric)
        codes, points = codes - 2 ** (bits - 1), points - 2 ** (bits - 1)
        if packed:
            codes = codes[:, 1::2] * 16 + codes[:, ::2] % 16 if group == -1 else codes[1::2] * 16 + codes[::2] % 16
        tensors = {"weight": codes.to(torch.int8), "weight_scale": scales, "weight_offset": points.half()}
        return Layer(tensors, real, f"W{bits}A16")

    return encode


def fp4_bytes(shape):
    codes = torch.randint(16, shape)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8), E2M1[codes]


def exponents(shape, block):
    """E8M0 bytes, and each element's scale."""
    stored = torch.randint(118, 122, (*shape[:-2], math.ceil(shape[-2] / block[0]), math.ceil(shape[-1] / block[1])))
    spread = (stored - 127.0).exp2().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return stored.to(torch.uint8), spread[..., : shape[-2], : shape[-1]]


def mxfp4(codes="weight_packed", scales="weight_scale", types=(torch.uint8, torch.uint8)):
    def encode(w, _bias=None):
        (packed, values), (stored, spread) = fp4_bytes(w.shape), exponents(w.shape, (1, 32))
        return Layer({codes: packed.view(types[0]), scales: stored.view(types[1])}, values * spread)

    return encode


def mxfp8(block=(1, 32), scales="weight_scale", scale_type=torch.uint8):
    def encode(w, _bias=None):
        codes, (stored, spread) = (torch.randn(w.shape) * 2).to(FP8), exponents(w.shape, block)
        stored = (stored - 127.0).exp2() if scale_type == torch.float32 else stored.view(scale_type)
        return Layer({"weight": codes, scales: stored}, codes.float() * spread)

    return encode


def nvfp4(*, modelopt):
    def encode(w, _bias=None):
        packed, values = fp4_bytes(w.shape)
        groups = (torch.rand(*w.shape[:-1], w.shape[-1] // 16) * 400 + 40).to(FP8)
        real, size = values * groups.float().repeat_interleave(16, -1), torch.tensor(3e4) * (1 + torch.rand(()))
        if modelopt:
            tensors = {"weight": packed, "weight_scale_2": 1 / size, "input_scale": torch.tensor(0.25)}
        else:
            tensors = {
                "weight_packed": packed,
                "weight_global_scale": size[None],
                "input_global_scale": torch.tensor([4.0]),
            }
        return Layer(tensors | {"weight_scale": groups}, real * (1 / size))

    return encode
