"""The table's entries for the indexer and sparse attention."""

import math

import torch

import narrows
from support import attention_caches, formats, indexer, sparse_mla
from support.operators.common import Operator, specified_if
from support.operators.sequences import key_slots, length_of, query_rows
from support.tensors import FP8


def draw_sequences(draw):
    """Rows owned, rows used and tokens."""
    owned = [draw.pick(1, 1, 2, 5) for _ in range(draw.pick(1, 3))]
    return [(rows, rows - draw.pick(0, 0, 1), draw.pick(0, 9, 70, 600)) for rows in owned]


def draw_indexer_topk(draw):
    options = {"heads": draw.pick(3, 32, 64), "ratio": draw.pick(1, 2), "causal": draw.flip(), "page": draw.pick(5, 64)}
    case = indexer.Case(draw.choice(indexer.FORMATS), draw.choice(indexer.LAYOUTS), draw_sequences(draw), **options)
    candidates = torch.randint(-1, 30, (*case.rows, 12), dtype=torch.int32)
    arguments = case.arguments | draw.pick({}, {"num_candidates": 6}, {"candidates": candidates})
    arguments |= draw.some(return_scores=True, candidate_size=4, index_offset=torch.randint(99, case.rows).int())
    arguments = draw.placed(arguments | {"topk": draw.pick(1, 20, 512)} | draw.some(batch_invariant=True))
    return arguments | draw.some(plan=indexer.plan_for(arguments))


def real_vectors(codes, scale):
    """Those of the indexer, whose format follows from the types, as rows."""
    is_mx = scale.element_size() == 1
    names = {torch.int8: "int8", FP8: "mxfp8" if is_mx else "fp8"}
    dtype = names.get(codes.dtype, "mxfp4" if is_mx else "hifloat8")
    unit = "tensor" if scale.numel() == 1 else "row"
    specified_if(is_mx or not (scale < 0).any())
    return formats.real_values(codes, scale, dtype, granularity=unit).flatten(0, -2), dtype


class GivenIndexerCall(indexer.Case):
    """A case whose expected scores come from its arguments alone."""

    def __init__(self, arguments):
        q, k, ratio = arguments["q"], arguments["k"], arguments["compress_ratio"]
        self.arguments, self.rows = arguments, tuple(q.shape[:-2])
        queries, dtype = real_vectors(q, arguments["q_scale"])
        keys, _ = real_vectors(k, arguments["k_scale"])
        self._q, self._error = queries.view(*q.shape[:-1], 128), indexer.score_error(dtype, q.device)
        slots = key_slots(k, arguments["block_table"], arguments["cu_seqlens_k"])
        self._seen = []
        for row in query_rows(q, arguments["cu_seqlens_q"], arguments["q_lens"]):
            seen = torch.arange(0)
            if row:
                tokens = length_of(arguments["seq_lens"], row.sequence, ratio * len(slots[row.sequence]))
                seen = slots[row.sequence][: max(tokens - row.later * bool(arguments["causal"]), 0) // ratio]
            specified_if((seen >= 0).all() and keys[seen].isfinite().all())
            self._seen.append(keys[seen])
        specified_if(queries.isfinite().all())

    def run(self, **_):
        result, offset = narrows.indexer_topk(**self.arguments), self.arguments["index_offset"]
        if offset is None:
            return result
        specified_if(((offset >= 0) & (offset < 2**30)).all())
        return result._replace(indices=result.indices.where(result.indices < 0, result.indices - offset[..., None]))


def check_indexer_topk(arguments):
    """A call without seq_lens would take the lengths of its plan, which cannot be read."""
    if arguments["seq_lens"] is None:
        arguments["plan"] = None
    call = GivenIndexerCall(arguments)
    with arguments["q"].device:
        call.check(**arguments)


def draw_indexer_plan(draw):
    arguments = draw_indexer_topk(draw)
    names = ("q", "seq_lens", "cu_seqlens_q", "q_lens", "causal", "compress_ratio")
    return {name: arguments[name] for name in names if name in arguments}


def draw_prepare_indices(draw):
    rows = draw.tokens()
    indices = torch.randint(-2, 900, (rows, draw.pick(1, 20, 600)), dtype=torch.int32)
    positions = torch.randint(1500, (rows,), dtype=draw.pick(torch.int32, torch.int64))
    return {"indices": indices, "positions": positions} | draw.some(compress_ratio=2)


def check_prepare_indices(arguments):
    indices, positions, ratio = arguments.values()
    got = narrows.prepare_indices(**arguments)
    specified_if((indices < 2**31 - 1).all())
    for row, entries, position in zip(got.tolist(), indices.tolist(), positions.tolist(), strict=True):
        kept = sorted(x for x in entries if 0 <= x < (position + 1) // ratio)
        assert row == kept + [-1] * (len(entries) - len(kept))


def draw_sparse_mla(draw, slot_mode_share=0.25):
    in_slots, names = draw.random() < slot_mode_share, [None, None, *attention_caches.FORMATS]

    def cache(name):
        topk = draw.pick(7, 130) if in_slots or draw.flip() else None
        return sparse_mla.Cache(name, topk, draw.pick(3, 64, 16 if name else None))

    caches = [cache(draw.choice(names))]
    options = {"heads": draw.pick(3, 16, 24, 64), "sinks": draw.flip()} | draw.some(batch_invariant=True)
    if caches[0].format != "v32_fp8" and draw.flip():
        caches.append(cache(draw.choice([name for name in names if name != "v32_fp8"])))
        options |= {} if in_slots else draw.some(compress_ratio=4, compressed_causal=False, dropped=5)
    if not any(each.format for each in caches):
        options |= draw.some(dtype=torch.float16, dims=576)
    options |= {} if in_slots else draw.some(batched=True, window=(20, 0))
    case = sparse_mla.Case("cpu", (5, 200) if in_slots else draw_sequences(draw), *caches, **options)
    if case.arguments["q"].shape[-1] == 576 and draw.flip():
        case.arguments["q"], case.arguments["q_rope"] = case.arguments["q"].split([512, 64], -1)
    arguments = draw.placed(case.arguments)
    return arguments | draw.some(plan=sparse_mla.plan_for(arguments))


def visible_entries(arguments, role, row, slots, kv_capacity):
    """The first entry that a row sees, and the one after the last."""
    tokens = length_of(arguments["seq_lens"], row.sequence, kv_capacity)
    if role == "compressed":
        tokens = length_of(arguments["compressed_seq_lens"], row.sequence, tokens)
        end = (tokens - row.later * bool(arguments["compressed_causal"])) // arguments["compress_ratio"]
        return 0, min(end, len(slots))
    (left, right), position = arguments["window"], tokens - 1 - row.later
    end = tokens if right < 0 else min(position + right + 1, tokens)
    return 0 if left < 0 else max(position - left, 0), min(end, len(slots))


def attended_entries(arguments, role, rows):
    """For each row, the values of the entries of one cache. In slot mode, `rows` is None."""
    cache, indices, table, starts, name = (arguments[each] for each in sparse_mla.NAMES[role])
    values = attention_caches.decode_pages(name, cache) if name else cache.flatten(0, -2)
    indices = None if indices is None else indices.flatten(0, -2).cpu().long()
    if rows is None or arguments[f"{role}_slot_mode"]:
        chosen = [values[listed[(listed >= 0) & (listed < len(values))]] for listed in indices]
        return [entries if rows is None or rows[number] else entries[:0] for number, entries in enumerate(chosen)]
    slots, entries = key_slots(cache, table, starts), []
    kv = (arguments["kv"], arguments["block_table"], arguments["cu_seqlens_kv"])
    kv_slots = slots if arguments["kv_slot_mode"] else key_slots(*kv)  # Its capacity then plays no part.
    for number, row in enumerate(rows):
        chosen = torch.arange(0)
        if row:
            first, end = visible_entries(arguments, role, row, slots[row.sequence], len(kv_slots[row.sequence]))
            listed = torch.arange(len(slots[row.sequence])) if indices is None else indices[number]
            chosen = slots[row.sequence][listed[(listed >= first) & (listed < end)]]
        specified_if((chosen >= 0).all())
        entries.append(values[chosen])
    return entries


def check_sparse_mla(arguments):
    if arguments["plan"] is not None:
        arguments["plan"] = sparse_mla.plan_for(arguments)
    result, q, starts = narrows.sparse_mla(**arguments), arguments["q"], arguments["cu_seqlens_q"]
    q = q if arguments["q_rope"] is None else torch.cat([q, arguments["q_rope"]], -1)
    rows = None if q.ndim == 3 and starts is None else query_rows(q, starts, arguments["q_lens"])
    roles = ["kv"] if arguments["compressed_kv"] is None else ["kv", "compressed"]
    sources = [attended_entries(arguments, role, rows) for role in roles]
    results = zip(result.out.flatten(0, -3), result.lse.flatten(0, -2), q.flatten(0, -3), *sources, strict=True)
    for number, (out, lse, query, *entries) in enumerate(results):
        values, sinks = torch.cat(entries), arguments["sinks"]
        specified_if((values.abs() < 100).all())
        if sinks is None or (rows and not rows[number]):
            sinks = query.new_full([len(query)], -math.inf)
        terms = torch.arange(len(values), device=q.device)[None]
        want = sparse_mla.attend(query[None], values, terms, arguments["softmax_scale"], sinks[None])
        sparse_mla.assert_attention(narrows.SparseMlaResult(out, lse), *want)


def draw_sparse_mla_plan(draw):
    """In slot mode, a plan's memory is not even written."""
    return sparse_mla.plan_arguments(draw_sparse_mla(draw, 0))


def check_through_use(_):
    """A plan is opaque, and its operator's check uses one."""


OPERATORS = [
    Operator(narrows.indexer_topk, draw_indexer_topk, check_indexer_topk),
    Operator(narrows.indexer_plan, draw_indexer_plan, check_through_use),
    Operator(narrows.prepare_indices, draw_prepare_indices, check_prepare_indices),
    Operator(narrows.sparse_mla, draw_sparse_mla, check_sparse_mla),
    Operator(narrows.sparse_mla_plan, draw_sparse_mla_plan, check_through_use),
]
