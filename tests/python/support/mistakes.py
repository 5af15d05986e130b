"""Random mistakes in a valid call. Some leave it valid, and some only make its result unspecified."""

import math

import numpy as np
import torch

from support.tensors import FLOAT_TYPES, FP8, LAYOUTS, bits, laid_out

INDEX_TYPES = [torch.int32, torch.int64]
_TYPES = [
    *FLOAT_TYPES,
    *INDEX_TYPES,
    *(torch.int8, torch.uint8, torch.int16, torch.uint32, torch.bool, torch.float64, torch.complex64),
    *(FP8, torch.float8_e5m2, torch.float8_e8m0fnu),
]
_WILD_INTEGERS = [-(2**31), -(2**31) + 1, -65, -2, -1, 0, 1, 2, 63, 64, 999, 2**16, 2**24, 2**30, 2**31 - 2, 2**31 - 1]
_WILD_LONGS = [-(2**63), -(2**32), 2**31, 2**32, 2**32 + 1, 2**56, 2**63 - 1]
_OTHERS = [None, "", "row", -1, 0.5, [1], (), (2, 3), {}, len]


def _sizes_near(size):
    return [0, 1, max(size - 1, 0), size + 1, size // 2, 2 * size, size + 8, size + 32]


def _resized(tensor, axis, size):
    """Cut short, or repeated."""
    if tensor.shape[axis] == 0:
        return tensor
    picks = torch.arange(size, device=tensor.device) % tensor.shape[axis]
    return bits(tensor).index_select(axis, picks).view(tensor.dtype)


def other_shape(draw, tensor):
    if tensor.ndim == 0 or draw.random() < 0.15:
        return tensor.unsqueeze(draw.randint(0, tensor.ndim))
    axis = draw.randrange(tensor.ndim)
    if draw.random() < 0.75 or not tensor.numel():
        return _resized(tensor, axis, draw.choice(_sizes_near(tensor.shape[axis])))
    return draw.pick(tensor.select(axis, 0), tensor.transpose(0, axis), tensor.flatten(), tensor[(0,) * tensor.ndim])


def other_type(draw, tensor):
    """Floats keep their values where they can."""
    dtype = draw.choice(_TYPES if draw.flip() else FLOAT_TYPES if tensor.is_floating_point() else INDEX_TYPES)
    return tensor.cpu().float().nan_to_num().to(dtype).to(tensor.device)


def other_strides(draw, tensor):
    return laid_out(tensor, draw.choice(LAYOUTS[1:]))


def overlapping(draw, tensor):
    """Broadcast along an axis, or with its slices closer than their size."""
    if not tensor.ndim:
        return tensor
    strides, axis = list(tensor.stride()), draw.randrange(tensor.ndim)
    strides[axis] = draw.pick(0, 0, strides[axis] // 2, min(strides[axis], 1))
    return tensor.as_strided(tensor.shape, strides)


def misaligned(draw, tensor):
    """At an address that is no multiple of the element size, which torch allows only on the CPU."""
    if tensor.is_cuda or not tensor.numel():
        return other_strides(draw, tensor)
    memory = bytearray(1) + bits(tensor).contiguous().numpy().tobytes()
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


def wild_indices(draw, tensor):
    values = _WILD_INTEGERS + (_WILD_LONGS if tensor.dtype == torch.int64 else [])
    result = tensor.cpu().flatten().clone()
    for _ in range(draw.pick(1, 1, 3, min(len(result), 300)) if len(result) else 0):
        place = draw.randrange(len(result))
        result[place] = draw.pick(draw.choice(values), int(result[place]) % 2**20 + draw.randint(-3, 3))
    return result.view(tensor.shape).to(tensor.device)


def wild_values(draw, tensor):
    """Wild indices, or random bits in place of some elements, which are often NaN or huge."""
    if tensor.dtype in INDEX_TYPES:
        return wild_indices(draw, tensor)
    if tensor.dtype not in FLOAT_TYPES:
        return tensor
    wild = torch.tensor([math.nan, math.inf, -math.inf])[torch.randint(3, tensor.shape)].to(tensor)
    return wild.where(torch.rand(tensor.shape).to(tensor.device) < draw.pick(0.01, 0.3, 1), tensor)


def no_plain_tensor(draw, tensor):
    elsewhere = tensor.cpu() if tensor.is_cuda else tensor.cuda() if torch.cuda.is_available() else None
    learnt = torch.nn.Parameter(tensor) if tensor.dtype in FLOAT_TYPES else None
    return draw.pick(elsewhere, elsewhere, learnt, tensor.to("meta"), draw.choice(_OTHERS))


_TENSOR_MISTAKES = [
    *[other_shape] * 3,
    *[other_type, other_strides, wild_values] * 2,
    *[overlapping, misaligned, no_plain_tensor],
]


def other_option(draw, option):
    if isinstance(option, tuple | list) and option and draw.random() < 0.8:
        place = draw.randrange(len(option))
        return (*option[:place], other_option(draw, option[place]), *option[place + 1 :])
    if isinstance(option, float) and draw.random() < 0.8:
        return draw.pick(0, -1.0, 0.25, math.nan, math.inf, -math.inf, 1e300, 10**400, np.float32(0.5))
    if type(option) in (int, type(None)) and draw.random() < 0.8:
        return draw.pick(*_sizes_near(option or 4), np.int64(2), draw.choice([*_WILD_INTEGERS, *_WILD_LONGS, 2**64]))
    return draw.pick(*_OTHERS, True, torch.ones(3), torch.int8)


def resize_together(draw, arguments):
    """All the axes that have one size get another, so that the shapes often still agree."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    old = draw.choice([size for tensor in tensors.values() for size in tensor.shape] or [0])
    new = draw.choice(_sizes_near(old))
    for name, tensor in tensors.items():
        for axis in [axis for axis, size in enumerate(tensor.shape) if size == old][:2]:
            arguments[name] = _resized(arguments[name], axis, new)
    return f"axes of {old} resized to {new}"


def make_mistakes(draw, arguments, others):
    """Changes `arguments`, which include the defaults, and says how. `others` are those of another valid call."""
    notes = [resize_together(draw, arguments)] if draw.random() < 0.2 else []
    tensors = [name for name, x in arguments.items() if isinstance(x, torch.Tensor)]
    for name in dict.fromkeys(draw.choice([*arguments, *tensors * 2]) for _ in range(draw.pick(1, 1, 2) - len(notes))):
        if draw.random() < 0.15:
            arguments[name], note = others[name], "from another call"
        elif name in tensors:
            mistake = draw.choice(_TENSOR_MISTAKES)
            arguments[name], note = mistake(draw, arguments[name]), mistake.__name__
        else:
            arguments[name], note = other_option(draw, arguments[name]), "other_option"
        notes.append(f"{name}: {note}")
    return notes


def make_wild(draw, arguments):
    """Changes only the values in length, page and index tensors."""
    names = [name for name, x in arguments.items() if isinstance(x, torch.Tensor) and x.dtype in INDEX_TYPES]
    chosen = draw.sample(names, draw.randint(1, len(names))) if names else []
    arguments |= {name: wild_indices(draw, arguments[name]) for name in chosen}
    return [f"{name}: wild_indices" for name in chosen]
