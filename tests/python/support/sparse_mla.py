"""Calls of sparse_mla in every layout, and what they must return, in float64."""

import itertools
import math
from typing import NamedTuple

import torch

import narrows
from support import attention_caches
from support.tensors import poisoned_allocations

ERROR_LIMITS = {torch.bfloat16: 5e-3, torch.float16: 1e-3}
NAMES = {
    "kv": ("kv", "indices", "block_table", "cu_seqlens_kv", "kv_format"),
    "compressed": (
        "compressed_kv",
        "compressed_indices",
        "compressed_block_table",
        "cu_seqlens_compressed",
        "compressed_format",
    ),
}
_SHARED_WITH_PLANS = [
    *("seq_lens", "cu_seqlens_q", "q_lens", "compressed_seq_lens"),
    *("window", "compressed_causal", "batch_invariant"),
]


class Cache(NamedTuple):
    """Without a `page` size, it is packed or batched like the queries. `gap` widens the stride of axis 0."""

    format: str | None = None
    topk: int | None = None
    page: int | None = 16
    gap: int = 0


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def plan_arguments(arguments):
    """Those of the plan of a call."""
    options = {name: arguments[name] for name in _SHARED_WITH_PLANS if name in arguments}
    for width, name in [("topk", "indices"), ("compressed_topk", "compressed_indices")]:
        options[width] = None if arguments.get(name) is None else arguments[name].shape[-1]
    if arguments.get("compressed_kv") is not None:
        options["compress_ratio"] = arguments.get("compress_ratio", 1)
    return options | {"q": arguments["q"]}


def plan_for(arguments):
    return narrows.sparse_mla_plan(**plan_arguments(arguments))


def attend(q, values, kv_lists, softmax_scale, sinks):
    """`out` and `lse` of `q` `[T, H, D]` over the rows `kv_lists` `[T, n]` of `values`, where -1 is masked."""
    keys = torch.cat([values, values.new_zeros(1, values.shape[1])])[kv_lists].double()
    logits = (q.double() @ keys.mT * softmax_scale).masked_fill(kv_lists[:, None] < 0, -math.inf)
    lse = torch.cat([logits, sinks.double()[..., None]], -1).logsumexp(-1)
    return (logits - lse.nan_to_num(neginf=0)[..., None]).exp() @ keys[..., :512], lse


def assert_attention(result, out, lse):
    """Each head of each row is held to the limit on its own, so a head that attends to nothing is exactly zero."""
    got = result.out.double().reshape(out.shape)
    error, size = (got - out).norm(dim=-1), out.norm(dim=-1)
    wrong = ~(error <= ERROR_LIMITS[result.out.dtype] * size)
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {tuple(wrong.shape)} heads are wrong, in rows "
            f"{wrong.any(-1).nonzero().flatten().tolist()[:20]}; at {first} by {error[first] / size[first]:.3g}"
        )
    torch.testing.assert_close(result.lse.double().reshape(lse.shape), lse, atol=1e-4, rtol=1e-5)


class Case:
    """One call, as `arguments`. KV tokens that no row attends to are NaN, and whole pages of them are -1 in the table.

    `sequences` is a list of (rows owned, rows used, tokens), or, for slot mode, a pair (rows, slots). `dropped` tokens
    of each sequence have left `kv` but are covered by the compressed cache. `options` go to the call.
    """

    def __init__(
        self,
        device,
        sequences,
        kv,
        compressed=None,
        *,
        batched=False,
        heads=5,
        dims=None,
        dtype=torch.bfloat16,
        sinks=True,
        dropped=0,
        **options,
    ):
        self._device, self._batched, self._slot_mode = device, batched, isinstance(sequences, tuple)
        named = [cache.format for cache in (kv, compressed) if cache and cache.format]
        dims = dims or (attention_caches.record_of(named[0]).dims if named else 512)
        self.arguments = {"softmax_scale": 1.5 * dims**-0.5, **options}
        if self._slot_mode:
            rows, slots = sequences
            self._shape, self._rows, tokens = (rows,), [(0, 0)] * rows, [slots]
        else:
            tokens = self._lay_out_rows(sequences)
        self.arguments["q"] = torch.randn(*self._shape, heads, dims, device=device).to(dtype)
        if sinks:
            self.arguments["sinks"] = torch.randn(heads, device=device) + 2
        if dropped:
            self.arguments["compressed_seq_lens"] = integers([length + dropped for length in tokens], device)

        self._values, self._visible_tokens = self.arguments["q"].new_empty(0, dims), {}
        self._kv_lists = torch.empty(len(self._rows), 0, dtype=torch.long)
        self._add_cache("kv", kv, tokens, lambda b, later: self._window(tokens[b], later))
        if compressed:
            ratio, causal = options.get("compress_ratio", 1), options.get("compressed_causal", True)
            counts = [(length + dropped) // ratio for length in tokens]
            self._add_cache(
                "compressed", compressed, counts, lambda b, later: (0, (tokens[b] + dropped - later * causal) // ratio)
            )

    def _lay_out_rows(self, sequences):
        """Records each row's sequence and how many used rows follow it there, or None for a padding row."""
        owned, used, tokens = ([sequence[i] for sequence in sequences] for i in range(3))
        self.arguments.update(q_lens=integers(used, self._device), seq_lens=integers(tokens, self._device))
        if self._batched:
            self._shape = (len(owned), max(owned, default=1))
            owned = [self._shape[1]] * len(owned)
        else:
            self._shape = (sum(owned) + 1,)  # The last row belongs to no sequence.
            self.arguments["cu_seqlens_q"] = integers([0, *itertools.accumulate(owned)], self._device)
        self._rows = [(b, m - 1 - i) if i < m else None for b, m in enumerate(used) for i in range(owned[b])]
        self._rows += [None] * (math.prod(self._shape) - len(self._rows))
        return tokens

    def _window(self, tokens, later):
        left, right = self.arguments.get("window", (-1, 0))
        position = tokens - 1 - later
        return 0 if left < 0 else max(position - left, 0), tokens if right < 0 else min(position + right + 1, tokens)

    def _add_cache(self, role, cache, counts, visible):
        """`counts` are each sequence's KV tokens, and `visible` gives a row's range of them."""
        keys, indices, table, starts, format_name = NAMES[role]
        if self._slot_mode:
            counts = [math.ceil(counts[0] / (cache.page or 1)) * (cache.page or 1)]
        ranges = [(0, 0) if row is None else (0, counts[0]) if self._slot_mode else visible(*row) for row in self._rows]
        sequence = torch.tensor([row[0] if row else -1 for row in self._rows], dtype=torch.long)
        first, end = torch.tensor(ranges, dtype=torch.long).view(-1, 2, 1).unbind(1)
        if cache.topk:
            listed = _draw_indices(torch.tensor([*counts, 9])[sequence], cache.topk)
            self.arguments[indices] = listed.int().view(*self._shape, cache.topk).to(self._device)
        else:
            listed = first + torch.arange(max([0, *(high - low for low, high in ranges)]))
        offsets = torch.tensor([0, *itertools.accumulate(counts)])
        kv_lists = torch.where((first <= listed) & (listed < end), listed + offsets[sequence, None], -1)
        self._visible_tokens[role] = torch.where(kv_lists < 0, -1, listed)
        attended = kv_lists[kv_lists >= 0].unique()

        q = self.arguments["q"]
        if cache.format:
            stored, values = attention_caches.random_tokens(cache.format, len(attended), self._device)
        else:
            stored = values = torch.randn(len(attended), q.shape[-1], device=self._device).to(q.dtype)
        slots, shape = self._assign_slots(cache.page, attended, offsets, table, starts)
        memory = stored.new_full((math.prod(shape), stored.shape[1]), 255 if cache.format else math.nan)
        memory[slots.to(self._device)] = stored
        memory = attention_caches.arrange(cache.format, memory.view(*shape, stored.shape[1]))
        self.arguments.update({keys: attention_caches.spaced(memory, cache.gap), format_name: cache.format})
        kv_lists = torch.where(kv_lists < 0, -1, torch.searchsorted(attended, kv_lists) + len(self._values))
        self._values, self._kv_lists = torch.cat([self._values, values]), torch.cat([self._kv_lists, kv_lists], 1)

    def _assign_slots(self, page, attended, offsets, table_name, starts_name):
        """Where these KV tokens lie in a cache, counted over all its axes but the last, and the sizes of those."""
        total, sequences = int(offsets[-1]), len(offsets) - 1
        if self._slot_mode:
            return attended, (total // page, page) if page else (total,)
        if not page and not self._batched:
            self.arguments[starts_name] = offsets.int().to(self._device)
            return attended, (total + 2,)
        sequence = torch.searchsorted(offsets, attended, right=True) - 1
        token = attended - offsets[sequence]
        longest = max(offsets.diff().tolist(), default=0)
        if not page:
            return sequence * (longest + 2) + token, (sequences, longest + 2)
        width = longest // page + 2
        needed = (sequence * width + token // page).unique()
        table = torch.full((sequences * width,), -1)
        table[needed] = torch.randperm(len(needed)) + 1
        self.arguments[table_name] = table.int().view(sequences, width).to(self._device)
        return table[sequence * width + token // page] * page + token % page, (len(needed) + 1, page)

    def as_slots(self, role):
        """The changes that put a paged cache in slot mode, with the same KV tokens at the same places of its lists."""
        keys, indices, table, *_ = NAMES[role]
        page, tokens = self.arguments[keys].shape[1], self._visible_tokens[role].to(self._device)
        sequence = torch.tensor([row[0] if row else 0 for row in self._rows], device=self._device)
        slots = self.arguments[table][sequence[:, None], tokens.clamp(min=0) // page] * page + tokens % page
        slots = torch.where(tokens < 0, -1, slots).int().view(*self._shape, -1)
        no_mask = {"window": (-1, 0)} if role == "kv" else {"compress_ratio": 1, "compressed_causal": True}
        return {indices: slots, table: None, f"{role}_slot_mode": True, **no_mask}

    def run(self, **changes):
        with poisoned_allocations():
            return narrows.sparse_mla(**(self.arguments | changes))

    def expected(self):
        q = self.arguments["q"].flatten(0, -3)
        sinks = self.arguments.get("sinks", q.new_full(q.shape[1:2], -math.inf))
        padding = torch.tensor([row is None for row in self._rows], dtype=torch.bool, device=self._device)
        sinks = torch.where(padding[:, None], -math.inf, sinks)
        step = 2**16 // (self._kv_lists.shape[1] + 1) + 1
        chunks = zip(q.split(step), self._kv_lists.to(self._device).split(step), sinks.split(step), strict=True)
        results = [attend(q, self._values, kv_lists, self.arguments["softmax_scale"], s) for q, kv_lists, s in chunks]
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))

    def check(self, **changes):
        """`changes` must not change the result."""
        result, q = self.run(**changes), self.arguments["q"]
        assert (result.out.shape, result.out.dtype) == ((*q.shape[:-1], 512), q.dtype)
        assert (result.lse.shape, result.lse.dtype) == (q.shape[:-1], torch.float32)
        assert_attention(result, *self.expected())
        return result


def _draw_indices(counts, topk):
    """For each row, indices among and just beyond its sequence's `counts` KV tokens, with repeats and wild ones."""
    indices = (torch.rand(len(counts), topk) * (counts[:, None] + 3)).long() - 1
    wild = torch.tensor([-1, -1, -1, -(2**31), 2**31 - 1])[torch.randint(5, indices.shape)]
    return torch.where(torch.rand(indices.shape) < 0.1, wild, indices)
