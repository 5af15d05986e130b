"""Random damage to a checkpoint's folder: to its JSON files, and to the names, shapes and types of its tensors."""

import json
import math
import random
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

_ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 4, 8, 16, 32, 33, 64, 128, 1000, 2**16, 10**6, 2**31, 2**63, 10**400),
    *(0.0, 0.5, -1.5, 4.0, 128.0, 1e-60, 1e300, math.inf, math.nan),
    *("", " ", "x", "4", "128x128", "0x0", "²", "false", "\0", "\ud800", "re:(", "re:.*", ".", "../x", "x" * 300),
    *("float", "int", "tensor", "channel", "group", "block", "token", "Linear", "FLOAT", "W8A8", "W4A16", "float64"),
    *([], [None], [0], [0, 0], [-1, 32], [1, 32], [32, 32], [128], [128, 128, 128], [2**62, 2**62], ["a", "b"], [[]]),
    *([{}], {}, {"": None}, {"type": []}, {"a": {"b": {}}}),
]
# Settings that readers look for, and that the sound checkpoints may lack.
_KEYS = [
    *("quantization_config", "compression_config", "quantization", "text_config", "transformers_weights", "dtype"),
    *("quant_method", "quant_algo", "quantized_layers", "format", "checkpoint_format", "version", "metadata"),
    *("bits", "w_bit", "group_size", "q_group_size", "sym", "zero_point", "desc_act", "model_file_base_name"),
    *("weight_block_size", "block_structure", "actorder", "output_activations", "ignore", "targets", "strategy"),
    *("kv_cache_scheme", "sparsity_config", "transform_config", "model_quant_type", "auto_map", "architectures"),
    *("rope_scaling", "rotary_dim", "sliding_window", "layer_types", "head_dim", "num_nextn_predict_layers"),
]
# With other values, these can give the same tensors another meaning.
_MEANINGS = {"group_size", "weight_block_size", "block_structure", "num_bits"}
_PARTS = [
    *("weight", "bias", "scale", "scales", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_packed"),
    *("weight_shape", "weight_zero_point", "weight_g_idx", "weight_offset", "weight_scale_second", "input_scale"),
    *("input_zero_point", "input_global_scale", "qweight", "qzeros", "g_idx", "k_scale", "module.weight", "0", ""),
]
_NAME_PIECES = ["", "0", "00", "7", "-1", "²", "9" * 5000, "model", "experts", "gate_up_proj", "module", "\n", "*"]
_TYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64),
    *(torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float16, torch.bfloat16),
    *(torch.float32, torch.float64, torch.complex64),
]


class Damage(NamedTuple):
    description: str
    # Whether the folder may now be a sound checkpoint with other weights, or with the same ones in another model.
    changes_weights: bool = False
    changes_model: bool = False


def damage(folder, seed):
    """Changes one to three things."""
    draw = random.Random(seed)
    done = [draw.choice([_damage_json, _damage_tensors])(folder, draw) for _ in range(draw.choice([1, 1, 1, 2, 3]))]
    if draw.random() < 0.03:
        done.append(_damage_bytes(folder, draw))
    descriptions, weights, models = zip(*done, strict=True)
    return Damage("; ".join(descriptions), any(weights), any(models))


def _damage_bytes(folder, draw):
    path = draw.choice(sorted(folder.iterdir()))
    data = path.read_bytes()
    place = draw.randrange(min(len(data), 2000))
    rest = draw.choice([b"", data[place + 1 :], draw.randbytes(1) + data[place + 1 :]])
    path.write_bytes(data[:place] + rest)
    return Damage(f"{path.name} at byte {place}", changes_weights=True, changes_model=True)


def _places(value, trail=()):
    """Each value in a tree, as the keys that lead to it and its container."""
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield (*trail, key), value
        yield from _places(value[key], (*trail, key))


def _damage_json(folder, draw):
    files = [path for path in sorted(folder.glob("*.json")) if not path.name.startswith("tokenizer")]
    path = draw.choice([*files, folder / "config.json"])
    content = json.loads(path.read_text())
    places = list(_places(content))
    settings = [place for place in places if place[0][0] == "quantization_config"]
    trail, container = draw.choice(settings if settings and draw.random() < 0.6 else places or [(("x",), content)])
    key, action = trail[-1], draw.random()
    old = container[key] if places else None
    if action < 0.15 and places:
        del container[key]
        new = "nothing"
    else:
        if action < 0.35 and isinstance(container, dict):
            key = draw.choice(_KEYS)
        near = [old + 1, old - 1, 2 * old, old // 2, -old] if type(old) is int else []
        others = [other[place[-1]] for place, other in draw.sample(places, min(len(places), 3))]
        new = draw.choice(draw.choice([_ODD_VALUES, _ODD_VALUES, [*near, *others, [old]]]))
        container[key] = json.loads(json.dumps(new))
    path.write_text(json.dumps(content))
    return Damage(
        f"{path.name} has {new!a:.80} at {[*trail[:-1], key]}",
        changes_weights=not _MEANINGS.isdisjoint([*trail[:-1], key]) and isinstance(new, int | str | list),
        changes_model=path.name == "config.json" and (key if len(trail) == 1 else trail[0]) != "quantization_config",
    )


def _damage_tensors(folder, draw):
    path = draw.choice(sorted(folder.glob("*.safetensors")))
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    name = draw.choice(sorted(tensors))
    # Half of the time, it is the same in every layer, so that a comparison of layers does not show it.
    names = [name] if draw.random() < 0.5 else [each for each in sorted(tensors) if _part(each) == _part(name)]
    change, state = draw.choice([_remove, _rename, _reshape, _reshape, _retype, _fill]), draw.getstate()
    for each in names:
        draw.setstate(state)
        done = change(tensors, each, draw)
    tensors = tensors or {"x": torch.zeros(1)}
    save_file({name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}, path)
    return done._replace(description=f"{name!a:.100}{' and its like' * (len(names) > 1)}: {done.description}")


def _part(name):
    return name.rpartition(".")[2]


def _remove(tensors, name, _draw):
    del tensors[name]
    # compressed-tensors leaves out an index that was never filled in.
    return Damage("removed", changes_weights=name.endswith("weight_g_idx"))


def _rename(tensors, name, draw):
    pieces = name.split(".")
    if draw.random() < 0.6:
        pieces[-1] = draw.choice(_PARTS)
    else:
        pieces[draw.randrange(len(pieces))] = draw.choice(_NAME_PIECES)
    new, is_copy = ".".join(pieces), draw.random() < 0.5
    replaces = new in tensors or (name.endswith("weight_g_idx") and not is_copy)
    tensors[new] = tensors[name] if is_copy else tensors.pop(name)
    return Damage(f"{'copied' if is_copy else 'renamed'} to {new!a:.100}", changes_weights=replaces)


def _reshape(tensors, name, draw):
    old = torch.atleast_1d(tensors[name])
    axis = draw.randrange(old.ndim)
    size = old.shape[axis]
    changes = [
        lambda: old.flatten(),
        lambda: old.unsqueeze(axis),
        lambda: old[..., None],
        lambda: old.transpose(0, -1),
        lambda: old.flatten()[0] if old.numel() else old,
        lambda: old.narrow(axis, 0, min(size, draw.choice([0, 1, 2, size // 2, max(size - 1, 0)]))),
        lambda: torch.cat([old, old], axis),
        lambda: torch.stack([old, old]),
    ]
    new = tensors[name] = draw.choice(changes)()
    # One scale may serve a whole layer, a row, or half of an expert.
    is_coarser = new.numel() < old.numel() and (new.ndim == 0 or new.shape[axis] <= 2)
    return Damage(f"reshaped from {list(old.shape)} to {list(new.shape)}", is_coarser or new.shape == old.shape)


def _retype(tensors, name, draw):
    old, dtype = tensors[name], draw.choice(_TYPES)
    tensors[name] = old.contiguous().view(dtype) if dtype.itemsize == old.dtype.itemsize else _real(old).to(dtype)
    return Damage(f"retyped from {old.dtype} to {dtype}", changes_weights=True)


def _fill(tensors, name, draw):
    old, value = tensors[name], draw.choice([0, 1, -1, 255, 2**31 - 1, 1e-44, 1e38, math.inf, math.nan])
    new = _real(old).flatten().clone()
    new[: draw.choice([1, None])] = value
    tensors[name] = new.view(old.shape).to(old.dtype)
    return Damage(f"filled with {value}", changes_weights=True)


def _real(tensor):
    return (tensor.real if tensor.is_complex() else tensor).double()
