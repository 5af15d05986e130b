"""Calls of indexer_topk in every layout, and what they must return, in float64, on torch's default device."""

import itertools
import math

import torch

import narrows
from support import formats
from support.tensors import bits

FORMATS = ["int8", "fp8", "hifloat8", "mxfp8", "mxfp4"]
# Queries, and then keys.
LAYOUTS = ["packed-paged", "packed-packed", "batched-paged", "batched-batched"]


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def score_error(dtype, device):
    """Relative to Σ |weight · q · k|. FP8 tensor cores accumulate with about 14 bits."""
    return 2**-10 if device.type == "cuda" and dtype in ("fp8", "mxfp4") else 2**-18


def _codes(shape, dtype):
    x = torch.randn(*shape, 128) * (torch.rand(*shape, 4) + 0.2).repeat_interleave(32, -1)
    values, scale = narrows.quantize(x, dtype, scale_dtype="float16" if dtype == "int8" else None)
    return values, scale, formats.real_values(values, scale, dtype, granularity="row")


def _scatter(tensor, slots, shape):
    """Rows of `tensor` at `slots` of the flattened `shape`. The other rows are 0xFF bytes: NaN in every scale."""
    cache = tensor.new_empty(math.prod(shape), *tensor.shape[1:])
    bits(cache).fill_(255 if cache.element_size() == 1 else -1)
    bits(cache)[slots] = bits(tensor)
    return cache.view(*shape, *tensor.shape[1:])


class Case:
    """Sequences of (rows owned, rows used, tokens). `arguments` is the call, less `topk` and the other options."""

    def __init__(self, dtype, layout, sequences, *, heads=5, ratio=1, causal=True, page=16):
        owned, used, tokens = ([sequence[i] for sequence in sequences] for i in range(3))
        self.arguments = {"q_lens": integers(used), "seq_lens": integers(tokens)}
        self.arguments.update(causal=causal, compress_ratio=ratio)
        if layout.startswith("batched"):
            owned = [max(owned, default=1)] * len(sequences)
            self.rows = (len(sequences), max(owned, default=1))
        else:
            self.rows = (sum(owned) + 1,)  # The last row belongs to no sequence.
            self.arguments["cu_seqlens_q"] = integers([0, *itertools.accumulate(owned)])
        q, q_scale, self._q = _codes((*self.rows, heads), dtype)
        self.arguments.update(q=q, q_scale=q_scale, weights=torch.randn(*self.rows, heads))

        self._error = score_error(dtype, q.device)
        counts = [length // ratio for length in tokens]
        k, k_scale, real = _codes((sum(counts),), dtype)
        slots, shape = self._assign_slots(layout, counts, page)
        self.arguments.update(k=_scatter(k, slots, shape), k_scale=_scatter(k_scale, slots, shape))

        self._seen = []
        for keys, rows, m, length in zip(real.split(counts), owned, used, tokens, strict=True):
            ends = [max(length - m + i + 1, 0) // ratio if causal else len(keys) for i in range(m)]
            self._seen += [keys[:end] for end in ends] + [keys[:0]] * (rows - m)
        self._seen += [real[:0]] * (math.prod(self.rows) - len(self._seen))

    def _assign_slots(self, layout, counts, page):
        keys = [(b, j) for b, count in enumerate(counts) for j in range(count)]
        width = max(counts, default=0) + 2
        if layout.endswith("-packed"):
            self.arguments["cu_seqlens_k"] = integers([0, *itertools.accumulate(counts)])
            return list(range(len(keys))), (len(keys) + 2,)
        if layout.endswith("-batched"):
            return [b * width + j for b, j in keys], (len(counts), width)
        width = width // page + 1
        table = torch.randperm(len(counts) * width).view(-1, width).tolist()
        table = [
            [n if i * page < count else -1 for i, n in enumerate(row)] for row, count in zip(table, counts, strict=True)
        ]
        self.arguments["block_table"] = integers(table).view(-1, width)
        return [table[b][j // page] * page + j % page for b, j in keys], (len(counts) * width, page)

    def run(self, **options):
        return narrows.indexer_topk(**(self.arguments | options))

    def scores(self):
        """For each row, the score of each visible key, and the error that it may have."""
        weights = self.arguments["weights"].flatten(0, -2).double()
        for q, w, keys in zip(self._q.flatten(0, -3), weights, self._seen, strict=True):
            yield (keys @ q.T).relu() @ w, (keys.abs() @ q.abs().T) @ w.abs() * self._error

    def check(self, **options):
        result = self.run(**options)
        size, given = options.get("candidate_size", 8), options.get("candidates")
        assert result.indices.shape == (*self.rows, options["topk"])
        for row, (scores, slack) in enumerate(self.scores()):
            candidates = torch.arange(len(scores)) // size
            eligible = candidates >= 0 if given is None else torch.isin(candidates, given.flatten(0, -2)[row])
            kept = _check_best(result.indices.flatten(0, -2)[row], scores, slack, eligible)
            if result.scores is not None:
                got = result.scores.flatten(0, -2)[row]
                assert ((got[: len(kept)] - scores[kept]).abs() <= slack[kept]).all()
                assert (got[:-1] >= got[1:]).all()
                assert (got[len(kept) :] == -math.inf).all()
            if result.candidates is not None:
                maxima, slack = (_candidate_maxima(values, size) for values in (scores, slack))
                maxima[-1:] = math.inf
                _check_best(result.candidates.flatten(0, -2)[row], maxima, slack, maxima > -math.inf)
        return result


def _candidate_maxima(values, size):
    return torch.nn.functional.pad(values, (0, -len(values) % size), value=-math.inf).view(-1, size).amax(1)


def _check_best(row, scores, slack, eligible):
    count = min(len(row), int(eligible.sum()))
    kept = row[:count].long()
    assert (row[count:] == -1).all()
    assert (kept >= 0).all()
    assert len(kept.unique()) == count
    assert eligible[kept].all()
    dropped = eligible.index_fill(0, kept, False)
    if dropped.any():
        assert (scores + slack)[kept].min() >= (scores - slack)[dropped].max()
    return kept


def with_scores(scores, rows=1):
    """The arguments of a call in which every row gives the keys exactly these float32 scores."""
    q = torch.zeros(1, rows, 2, 128, dtype=torch.int8)
    q[..., 0] = q.new_tensor([1, -1])
    k = q.new_zeros(1, len(scores), 128)
    k[..., 0] = torch.where(scores.signbit(), -1, 1)
    weights = torch.tensor([1.0, -1.0]).expand(1, rows, 2)
    scales = {"q_scale": weights.new_ones(1), "k_scale": scores.abs()[None]}
    return {"q": q, "k": k, "weights": weights, "causal": False, **scales}


def plan_for(arguments):
    lengths = ("seq_lens", "cu_seqlens_q", "q_lens", "causal", "compress_ratio")
    return narrows.indexer_plan(arguments["q"], **{name: arguments[name] for name in lengths if name in arguments})
