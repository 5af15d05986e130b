"""Sparse attention in CUDA graphs, which are replayed with other lengths and indices."""

import itertools

import pytest
import torch
from support.graphs import assert_all_same, check_side_stream_and_graph
from support.sparse_mla import assert_attention, attend, integers

import narrows

PAGE = 64


def random_bfloat16(*shape, device):
    return torch.randn(*shape, dtype=torch.bfloat16, device=device)


@pytest.mark.parametrize("heads", [8, 128])
@pytest.mark.parametrize("planned", [False, True])
def test_requests_that_swap_rows(gpu, heads, planned):
    """There is room for 8192 indices a row, of which the two requests use 100 and 2300."""
    q, kv = random_bfloat16(2, 1, heads, 576, device=gpu), random_bfloat16(2, 2300, 576, device=gpu)

    def attention(seq_lens, indices):
        plan = narrows.sparse_mla_plan(q, seq_lens, topk=8192) if planned else None
        return narrows.sparse_mla(q, kv, softmax_scale=0.1, seq_lens=seq_lens, indices=indices, plan=plan)

    seq_lens, positions = integers([100, 2300], gpu), torch.arange(8192, dtype=torch.int32, device=gpu)
    indices = torch.where(positions < seq_lens.view(2, 1, 1), positions, -1)
    check_side_stream_and_graph(attention, [seq_lens, indices], [seq_lens.flip(0), indices.flip(0)])


@pytest.mark.parametrize(("rows", "heads"), [(1, 8), (1, 128), (40, 16), (300, 64)])
def test_calls_that_follow_each_other_closely(gpu, rows, heads):
    """Each call's queries and cache are the result of the one before, whose scratch memory it reuses."""
    indices = torch.randint(rows * heads, (rows, 700), dtype=torch.int32, device=gpu)

    def layers(x):
        for _ in range(6):
            x = narrows.sparse_mla(x, x.flatten(0, 1), softmax_scale=0.02, indices=indices).out
        return [x]

    check_side_stream_and_graph(layers, *([random_bfloat16(rows, heads, 512, device=gpu)] for _ in range(2)))


class Step:
    """One layer of an engine with room for 12 rows of 4 sequences: it writes both caches, selects, and attends."""

    ROWS, SEQUENCES, PAGES, TOPK = 12, 4, 40, 256

    def __init__(self, device, heads):
        self.device, self.heads = device, heads
        blocks = self.SEQUENCES * self.PAGES
        self.table = torch.randperm(blocks, dtype=torch.int32, device=device).view(self.SEQUENCES, -1)
        self.caches = [
            torch.empty(blocks, PAGE, 656, dtype=torch.uint8, device=device),
            torch.empty(blocks, PAGE, 128, dtype=torch.float8_e4m3fn, device=device),
            torch.empty(blocks, PAGE, device=device),
        ]
        slots = torch.arange(blocks * PAGE, device=device)
        self.write(*(random_bfloat16(len(slots), dims, device=device) for dims in (576, 128)), slots, *self.caches)

    @staticmethod
    def write(latents, keys, slots, kv, k, k_scale):
        narrows.write_cache(latents, kv, slots, format="v32_fp8")
        narrows.write_cache(keys, k, slots, k_scale, format="fp8")

    def inputs(self, sequences):
        """For sequences of (rows owned, rows used, tokens)."""
        owned, used, tokens = zip(*sequences, strict=True)
        starts, table, slots = [0, *itertools.accumulate(owned)], self.table.tolist(), [-1] * self.ROWS
        for b, (_, m, length) in enumerate(sequences):
            slots[starts[b] : starts[b] + m] = [
                table[b][p // PAGE] * PAGE + p % PAGE for p in range(length - m, length)
            ]
        shapes = [(576,), (128,), (self.heads, 576), (32, 128), (32,)]
        return [
            *(random_bfloat16(self.ROWS, *shape, device=self.device) for shape in shapes),
            *(integers(values, self.device) for values in (slots, starts, used, tokens)),
        ]

    def run(self, caches, latents, keys, q, index_q, weights, slots, cu_seqlens_q, q_lens, seq_lens):
        kv, k, k_scale = caches
        rows = {"cu_seqlens_q": cu_seqlens_q, "q_lens": q_lens, "seq_lens": seq_lens}
        index_q, q_scale = narrows.quantize(index_q, "fp8")
        index_plan, plan = narrows.indexer_plan(index_q, **rows), narrows.sparse_mla_plan(q, topk=self.TOPK, **rows)
        self.write(latents, keys, slots, *caches)
        paged = {"block_table": self.table, **rows}
        indices = narrows.indexer_topk(
            index_q, k, weights, q_scale, k_scale, topk=self.TOPK, plan=index_plan, **paged
        ).indices
        return indices, *narrows.sparse_mla(
            q, kv, softmax_scale=0.1, indices=indices, kv_format="v32_fp8", plan=plan, **paged
        )

    def check(self, sequences, q, indices, out, lse):
        """The results against float64, and that just the used rows have selected something."""
        rows = [
            (b, length - m + i + 1 if i < m else 0)
            for b, (owned, m, length) in enumerate(sequences)
            for i in range(owned)
        ]
        owners, visible = integers(rows + [(0, 0)] * (self.ROWS - len(rows)), self.device).unbind(1)
        assert (indices >= 0).sum(1).tolist() == visible.clamp(max=self.TOPK).tolist()
        slots = self.table[owners[:, None], indices // PAGE] * PAGE + indices % PAGE
        values = narrows.read_cache(self.caches[0], slots.flatten(), format="v32_fp8")
        kv_lists = torch.where(indices < 0, -1, torch.arange(indices.numel(), device=self.device).view_as(indices))
        no_sinks = q.new_full(q.shape[:2], -torch.inf)
        assert_attention(narrows.SparseMlaResult(out, lse), *attend(q, values, kv_lists, 0.1, no_sinks))


WARM_UP = [(1, 1, 1)] * 4
STEPS = [
    [(3, 3, 2560), (3, 3, 700), (3, 3, 64), (3, 3, 1025)],
    [(1, 1, 100), (0, 0, 0), (6, 4, 2300), (2, 0, 50)],
    [(0, 0, 0)] * 4,
    [(0, 0, 0), (0, 0, 900), (0, 0, 0), (12, 12, 12)],
    [(1, 1, 2300), (1, 1, 257), (1, 1, 100), (1, 1, 1)],
]


@pytest.mark.parametrize("heads", [16, 128])
def test_writing_selecting_and_attending_in_one_graph(gpu, heads):
    step = Step(gpu, heads)
    live = step.inputs(WARM_UP)
    step.run(step.caches, *live)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step.run(step.caches, *live)
    eager_caches = [cache.clone() for cache in step.caches]
    for sequences in STEPS:
        inputs = step.inputs(sequences)
        for target, source in zip(live, inputs, strict=True):
            target.copy_(source)
        graph.replay()
        assert_all_same([*captured, *step.caches], [*step.run(eager_caches, *inputs), *eager_caches])
        step.check(sequences, inputs[2], *captured)


def test_the_same_steps_without_a_graph(device):
    step = Step(device, 4)
    for sequences in STEPS:
        inputs = step.inputs(sequences)
        step.check(sequences, inputs[2], *step.run(step.caches, *inputs))
