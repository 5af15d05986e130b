"""The table's entries for the operators that rotate rows and keep them in caches."""

import torch

import narrows
from support import attention_caches, compressor, formats
from support import cache as model
from support import mla_preprocess as mla
from support.operators.common import Operator, assert_near, named, specified_if
from support.operators.sequences import check_starts
from support.tensors import FLOAT_TYPES, assert_same, bits
from support.weights import MAIN_KINDS


def draw_rope(draw):
    x = draw.floats(draw.tokens(), *draw.pick((), (3,)), draw.pick(20, 64, 128, 512))
    angles = model.angles(len(x), draw.pick(3, 8, min(32, x.shape[-1] // 2)), "cpu")
    return named(narrows.rope, [x, *angles]) | draw.some(interleaved=False, inverse=True)


def check_rope(arguments):
    x, cos, sin, interleaved, inverse = arguments.values()
    assert_same(narrows.rope(**arguments), model.rope(x, cos, -sin if inverse else sin, interleaved).to(x.dtype))


def draw_cache(draw):
    """One that holds a random row in each of its 192 slots, and the size of a row."""
    name, page = draw.pick(None, None, *model.ATTENTION_FORMATS, *model.KEY_FORMATS), draw.pick(3, 64)
    if name in model.ATTENTION_FORMATS:
        tokens, values = attention_caches.random_tokens(name, 192, "cpu")
        pages = attention_caches.arrange(name, tokens.unflatten(0, (-1, page)))
        return {"cache": pages, "format": name}, values.shape[1]
    rows = draw.floats(192 // page, page, draw.pick(96, 128, 512 if name else 20))
    if name is None:
        return {"cache": rows}, rows.shape[-1]
    codes, scales = formats.quantize(rows, name, scale_dtype=draw.pick("float32", "float16"))
    return {"cache": codes, "scale_cache": scales, "format": name}, rows.shape[-1]


def cached_rows(cache, scale_cache=None, name=None):
    """What each slot holds, as read_cache gives it."""
    if name in model.ATTENTION_FORMATS:
        return attention_caches.decode_pages(name, cache)
    return (formats.real_values(cache, scale_cache, name).float().bfloat16() if name else cache).flatten(0, 1)


def assert_stored(before, after, slots, rows, limit):
    """No slot changes but those addressed, and one that is addressed once holds its row."""
    inside = (slots >= 0) & (slots < len(before))
    slots, rows = slots[inside].long(), rows[inside]
    writers = torch.bincount(slots, minlength=len(before))
    assert_same(bits(after)[writers == 0], bits(before)[writers == 0])
    assert_near(after[slots][writers[slots] == 1], rows[writers[slots] == 1], limit)


def draw_slots(draw, tokens, capacity):
    return model.random_slots(tokens, capacity, "cpu", draw.pick(torch.int32, torch.int64))[0]


def draw_write_cache(draw):
    (arguments, width), tokens = draw_cache(draw), draw.tokens()
    arguments |= {"x": draw.floats(tokens, width), "slot_mapping": draw_slots(draw, tokens, 192)}
    cos, sin = model.angles(tokens, draw.pick(3, min(32, width // 2)), "cpu")
    rotation = draw.pick({}, {"cos": cos, "sin": sin, "interleaved": draw.flip()})
    return arguments | rotation | draw.some(norm_weight=draw.floats(width))


def check_write_cache(arguments):
    x, cache, slots, scale_cache, name, weight, eps, cos, sin, interleaved = arguments.values()
    before = cached_rows(cache, scale_cache, name).clone()
    narrows.write_cache(**arguments)
    x = x if weight is None else model.rms_norm(x, weight, eps)
    x = x if cos is None else model.rope(x, cos, sin, interleaved, torch.float64)
    specified_if((x.abs() < 1000).all())
    limit = 0.01 if name is None else 0.25 if "fp4" in name else 0.15 if name == "hifloat8" else 0.07
    assert_stored(before, cached_rows(cache, scale_cache, name), slots, x, limit)


def draw_read_cache(draw):
    return draw_cache(draw)[0] | {"slots": draw_slots(draw, draw.tokens(), 192).view(draw.pick((-1,), (1, -1)))}


def check_read_cache(arguments):
    cache, slots, scale_cache, name = arguments.values()
    rows = cached_rows(cache, scale_cache, name)
    slots = slots.long().where((slots >= 0) & (slots < len(rows)), -1)
    assert_same(narrows.read_cache(**arguments), torch.cat([rows, rows.new_zeros(1, rows.shape[1])])[slots])


def draw_compress_kv(draw):
    ratio, overlap = draw.pick((1, False), (2, False), (3, False), (4, True), (16, False))
    types = {"dtype": draw.choice(FLOAT_TYPES), "out_dtype": draw.choice(FLOAT_TYPES)}
    options = {"requests": 3, "table_width": draw.pick(1, 2), "biased": draw.flip()}
    requests = compressor.Compressor("cpu", ratio, overlap, draw.pick(24, 128, 512), **types, **options)
    requests.state.normal_()
    requests.history = [requests.tokens(draw.pick(0, 5, 33)) for _ in range(3)]
    return requests.arguments([requests.tokens(draw.pick(0, 1, 6, 40)) for _ in range(3)], padding=draw.pick(0, 2))


def pool_request(arguments, request, first, end, state):
    """The averages of the groups that a request finishes. It stores its tokens in `state`."""
    kv, _, _, starts, gate, old, table, bias, ratio, overlap, _ = arguments.values()
    if ratio == 1:
        return kv[first:end].double()
    start, tokens = int(starts[request]), torch.cat([kv[first:end], gate[first:end]], 1).float()
    skipped = int(bool(overlap) and start >= ratio)
    positions = torch.arange((start // ratio - skipped) * ratio, start + end - first, device=kv.device)
    blocks, offsets = table[request, positions // old.shape[1] % table.shape[1]].long(), positions % old.shape[1]
    held, is_old = (blocks >= 0) & (blocks < len(old)), positions < start
    history = tokens.new_zeros(int(is_old.sum()), tokens.shape[1])
    history[:, kv.shape[1] :] = -torch.inf
    history[held[is_old]] = old[blocks[held & is_old], offsets[held & is_old]]
    stored = held & ~is_old & (positions >= start + end - first - table.shape[1] * old.shape[1])
    state[blocks[stored], offsets[stored]] = tokens[stored[~is_old]]
    return compressor.averages(*torch.cat([history, tokens]).chunk(2, 1), bias, ratio, bool(overlap))[skipped:]


def check_compress_kv(arguments):
    kv, weight, cu_seqlens_q, starts, _, state, table, _, ratio, _, eps = arguments.values()
    specified_if(((starts >= 0) & (starts < 2**31 - len(kv))).all())
    if state is not None:
        blocks = table[(table >= 0) & (table < len(state))]
        specified_if(len(blocks.unique()) == len(blocks))
    want_state, averages, firsts, lasts = None if state is None else state.clone(), [weight[None][:0]], [], []
    for request, (first, end) in enumerate(check_starts(cu_seqlens_q, len(kv))):
        averages.append(pool_request(arguments, request, first, end, want_state))
        start = int(starts[request])
        own = [(start // ratio + group) * ratio for group in range(len(averages[-1]))]
        firsts += own
        lasts += [first + position + ratio - 1 - start for position in own]
    latent, positions, token_index = narrows.compress_kv(**arguments)
    rest = [-1] * (min(len(kv), len(kv) // ratio + len(starts)) - len(firsts))
    assert (positions.tolist(), token_index.tolist()) == (firsts + rest, lasts + rest)
    assert not latent[len(firsts) :].any()
    want = model.rms_norm(torch.cat(averages), weight, eps)
    assert_near(latent[: len(firsts)], want, compressor.LIMITS[weight.dtype])
    if state is not None:
        assert_same(state, want_state)


def draw_mla_weights(draw):
    sizes, dtype = draw.pick((mla.Sizes(), torch.float16), (mla.Sizes(latent=512, rotary=64), torch.bfloat16))
    kinds = (draw.choice(["float", *MAIN_KINDS]) for _ in range(2))
    layer = mla.random_layer(sizes, *kinds, dtype, "cpu", biases=draw.flip(), interleaved=draw.flip())
    return {name: narrows.pack_weight(**draw.placed(x)) if isinstance(x, dict) else x for name, x in layer.items()}


def traced_weights(arguments):
    """MlaWeights that remember what they were made from."""
    weights = narrows.MlaWeights(**arguments)
    given = {name: x for name, x in arguments.items() if x is not None}
    weights.layer = {name: x.unpack() if isinstance(x, narrows.QuantizedWeight) else x for name, x in given.items()}
    return weights


def mla_widths(layer):
    """Of the hidden states, the latent and the rotary part."""
    rows, hidden = (layer["qkv_down"]["values"] if isinstance(layer["qkv_down"], dict) else layer["qkv_down"]).shape
    return hidden, len(layer["kv_norm"]), rows - len(layer["q_norm"]) - len(layer["kv_norm"])


def check_mla_weights(arguments):
    weights, like = traced_weights(arguments), arguments["kv_up"]
    hidden, latent, rotary = mla_widths(weights.layer)
    tensors = [torch.randn(4, hidden).to(like), weights, None, None, torch.arange(4, device=like.device)]
    tensors += [like.new_zeros(1, 4, latent + rotary), None, "row", True]
    check_mla_preprocess(named(narrows.mla_preprocess, tensors))


def draw_mla_preprocess(draw):
    weights, tokens, page = traced_weights(draw.placed(draw_mla_weights(draw))), draw.tokens(), draw.pick(3, 64)
    (hidden, latent, rotary), dtype = mla_widths(weights.layer), weights.layer["kv_up"].dtype
    split = [(latent, draw.pick(dtype, torch.int8)), (rotary, dtype)]
    parts = draw.pick([(latent + rotary, dtype)], split, [(656, torch.uint8)] if latent == 512 else split)
    caches = [torch.randint(60, (192 // page, page, width)).to(kind) for width, kind in parts]
    angles = draw.pick([None, None], torch.rand(2, tokens, draw.pick(rotary, rotary // 2)) * 2 - 1)
    tensors = [draw.floats(tokens, hidden, dtype=dtype) / 2, weights, *angles, draw_slots(draw, tokens, 192), *caches]
    options = draw.some(return_q_down=True, cache_layout="nz" if parts is split else "row")
    return named(narrows.mla_preprocess, tensors) | options


def check_mla_preprocess(arguments):
    hidden, weights, cos, sin, slots, kv_cache, rope_cache, layout, _ = arguments.values()

    def rows():
        caches = [mla.untiled(x) if layout == "nz" else x for x in (kv_cache, rope_cache) if x is not None]
        name = "v32_fp8" if kv_cache.dtype == torch.uint8 else None
        return torch.cat([cached_rows(x, None, name).double() for x in caches], 1)

    before, layer = rows(), weights.layer
    q, q_rope, q_down = narrows.mla_preprocess(**arguments)
    want = mla.preprocess(hidden, layer, cos, sin)
    latent, q_latent = want.latent, want.q_latent
    if kv_cache.dtype == torch.int8:
        latent = mla.int8(latent / layer["kv_cache_scale"])
        q_latent = mla.int8(q_latent.double() / layer["q_scale"].double()[:, None])
    # One sum that rounds the other way can move a scale, and so all the codes of its token.
    assert_near(q[..., : latent.shape[1]], q_latent, 0.07)
    assert_near(q[..., latent.shape[1] :] if q_rope is None else q_rope, want.q_rotary, 0.07)
    assert_stored(before, rows(), slots, torch.cat([latent, want.k_rotary], 1), 0.04)
    if q_down is not None:
        assert_near(q_down, want.q_down, 0.015)


OPERATORS = [
    Operator(narrows.rope, draw_rope, check_rope),
    Operator(narrows.write_cache, draw_write_cache, check_write_cache, writes=("cache", "scale_cache")),
    Operator(narrows.read_cache, draw_read_cache, check_read_cache),
    Operator(narrows.compress_kv, draw_compress_kv, check_compress_kv, writes=("state",)),
    Operator(narrows.MlaWeights, draw_mla_weights, check_mla_weights, loads=True),
    Operator(narrows.mla_preprocess, draw_mla_preprocess, check_mla_preprocess, writes=("kv_cache", "rope_cache")),
]
