"""indexer_topk, indexer_plan and prepare_indices against float64 maths."""

import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import tensors
from support.indexer import FORMATS, LAYOUTS, Case, integers, plan_for, with_scores
from support.tensors import assert_same, bits, laid_out, poisoned_allocations

import narrows

SEQUENCES = [(3, 3, 300), (0, 0, 40), (4, 2, 77), (2, 2, 0), (5, 5, 3)]


@pytest.fixture(autouse=True)
def _default_device(device):
    with torch.device(device):
        yield


on_gpu_only = pytest.mark.parametrize("device", ["cuda"] if torch.cuda.is_available() else [])


def assert_same_result(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert_same(ours, theirs)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FORMATS)
def test_formats_and_layouts(dtype, layout):
    with poisoned_allocations():
        Case(dtype, layout, SEQUENCES, heads=35, ratio=2).check(topk=40, return_scores=True, num_candidates=6)


@given(
    dtype=st.sampled_from(FORMATS),
    layout=st.sampled_from(LAYOUTS),
    sequences=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4), st.integers(0, 900)), max_size=4),
    shape=st.fixed_dictionaries(
        {"heads": st.integers(1, 64), "ratio": st.integers(1, 5), "causal": st.booleans(), "page": st.integers(1, 70)}
    ),
    options=st.fixed_dictionaries(
        {"topk": st.integers(1, 200), "return_scores": st.booleans(), "candidate_size": st.sampled_from([1, 8, 64])}
    ),
    count=st.integers(1, 30),
)
def test_sources_and_consumers_of_any_shape(dtype, layout, sequences, shape, options, count):
    case = Case(dtype, layout, [(owned, min(owned, used), tokens) for owned, used, tokens in sequences], **shape)
    source = case.check(num_candidates=count, **options)
    assert_same(source.indices, case.run(plan=plan_for(case.arguments), **options).indices)
    case.check(candidates=source.candidates, **options)
    case.check(candidates=torch.randint_like(source.candidates, -3, 20), **options)


@pytest.mark.parametrize(("dtype", "heads", "topk"), [("fp8", 64, 2048), ("mxfp4", 32, 512), ("int8", 32, 8192)])
def test_model_sizes_give_the_same_bits_on_any_number_of_threads(dtype, heads, topk):
    case = Case(dtype, "packed-paged", [(1, 1, 20000), (2, 2, 700)], heads=heads, page=64)
    source = {"topk": topk, "num_candidates": 2048}
    calls = [source, {"topk": topk, "candidates": case.check(**source).candidates, "return_scores": True}]
    want = [case.check(**options) for options in calls]
    previous = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            for options, result in zip(calls, want, strict=True):
                assert_same_result(case.run(**options), result)
    finally:
        torch.set_num_threads(previous)


SCORES = {
    "narrow": lambda n: 1 + torch.randperm(n) / 131072,
    "equal": torch.ones,
    "normal": torch.randn,
    "close_ties": lambda n: (torch.randn(n) * 512).round() / 512 + torch.randint(3, (n,)) * 2.0**-20,
    "rising": lambda n: torch.arange(n) - n / 2,
    "few": lambda n: torch.tensor([math.nan, -math.inf, -0.0, 0.0, -1e-30])[torch.randint(5, (n,))],
    "mostly_nan": lambda n: torch.tensor([math.nan] * 60 + [-math.inf, math.inf])[torch.randint(62, (n,))],
}


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize(
    ("rows", "keys", "topk"), [(1, 4097, 2048), (33, 16385, 512), (1, 16512, 2048), (2, 300001, 70), (1, 140003, 8192)]
)
def test_hard_scores_are_ranked_exactly(kind, rows, keys, topk):
    scores = SCORES[kind](keys)
    order = scores.double().nan_to_num(-1e300, 1e200, -1e200).sort(descending=True, stable=True).indices[:topk]
    ranked = narrows.indexer_topk(**with_scores(scores, rows), topk=topk, return_scores=True)
    assert (ranked.indices == order).all()
    assert_same(ranked.scores[0, -1], scores[order] + 0.0)
    unranked = narrows.indexer_topk(**with_scores(scores, rows), topk=topk)
    assert (unranked.indices.sort().values == order.sort().values).all()


@on_gpu_only
@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("rows", [1, 20, 40, 280])
def test_every_way_to_share_the_rows_ranks_exactly(kind, rows):
    """A cluster of 8 or 4 CTAs for a row, and then one CTA of either size."""
    for keys, topk in [(9, 4), (600, 512), (8191, 512), (32768, 2048), (70001, 512), (131072, 2048), (140003, 8192)]:
        scores = SCORES[kind](keys)
        order = scores.double().nan_to_num(-1e300, 1e200, -1e200).sort(descending=True, stable=True).indices[:topk]
        assert (narrows.indexer_topk(**with_scores(scores, rows), topk=topk).indices == order.sort().values).all()


@pytest.mark.parametrize("size", [1, 2, 4, 8, 16, 64])
@pytest.mark.parametrize("kind", ["narrow", "equal"])
def test_candidates_of_a_long_row_are_chosen_exactly(kind, size):
    scores = SCORES[kind](250001)
    ratings = scores[: 250000 // size * size].view(-1, size).amax(1)
    want = [*ratings.sort(descending=True, stable=True).indices[:99].sort().values.tolist(), len(ratings)]
    got = narrows.indexer_topk(**with_scores(scores), topk=1, num_candidates=100, candidate_size=size).candidates
    assert got.flatten().sort().values.tolist() == want


@pytest.mark.parametrize(("dtype", "heads"), [("int8", 32), ("fp8", 64), ("mxfp4", 20)])
def test_a_prefill_among_decode_rows(dtype, heads):
    case = Case(dtype, "packed-paged", [(1, 1, 3000), (45, 43, 1500), (3, 3, 900), (1, 1, 7)], heads=heads)
    case.check(topk=64)
    case.check(topk=64, batch_invariant=True)


@pytest.mark.parametrize("dtype", ["mxfp8", "mxfp4"])
def test_scale_groups_whose_scales_lie_far_apart(dtype):
    x = torch.zeros(1, 3, 128)
    x[..., :32], x[..., 96:] = 2.0**20, torch.tensor([[1.0], [-1.0], [2.0**-6]])
    k, k_scale = narrows.quantize(x, dtype)
    q, q_scale = narrows.quantize((torch.arange(128) >= 96).float().view(1, 1, 1, 128), dtype)
    result = narrows.indexer_topk(q, k, torch.ones(1, 1, 1), q_scale, k_scale, topk=3, return_scores=True)
    assert (result.indices.flatten().tolist(), result.scores.flatten().tolist()) == ([0, 2, 1], [32, 0.5, 0])


def test_rows_whose_scores_would_not_fit_in_memory_at_once():
    case = Case("int8", "packed-paged", [(1, 1, 900), (21, 21, 2000), (2, 2, 600)], page=1024)
    want = case.check(topk=50, num_candidates=9)
    case.arguments["block_table"] = torch.nn.functional.pad(case.arguments["block_table"], (0, 8192), value=-1)
    assert_same_result(case.run(topk=50, num_candidates=9), want)


def test_the_newest_candidate_is_kept_and_ties_go_to_the_lower_one():
    scores = torch.tensor([1, 2, math.nan, math.nan, 5, math.nan, 2, 0, math.nan])
    result = narrows.indexer_topk(**with_scores(scores), topk=1, num_candidates=3, candidate_size=2)
    assert sorted(result.candidates.flatten().tolist()) == [0, 2, 4]


@pytest.mark.parametrize("dtype", FORMATS)
def test_equal_keys_get_equal_scores(dtype):
    arguments = Case(dtype, "batched-batched", [(1, 1, 531)], heads=37).arguments
    for name in ("k", "k_scale"):
        arguments[name] = arguments[name][:, :1].expand_as(arguments[name])
    result = narrows.indexer_topk(**arguments, topk=531, return_scores=True)
    assert len(result.scores.unique()) == 1
    assert result.indices.flatten().tolist() == list(range(531))


def test_infinite_and_nan_codes():
    q = torch.full((1, 1, 1, 128), 0x08, dtype=torch.uint8)
    k = q.new_zeros(1, 4, 128)
    k[0, :, 7] = q.new_tensor([0x80, 0xEF, 0x08, 0x6F])  # NaN, -inf, 1 and +inf in HiFloat8.
    one = torch.ones(1, 1, 1)
    result = narrows.indexer_topk(q, k, one, one, one, topk=4, return_scores=True)
    assert result.indices.flatten().tolist() == [3, 2, 1, 0]
    assert_same(result.scores.flatten(), torch.tensor([math.inf, 1, 0, math.nan]))


def test_an_offset_moves_only_valid_indices():
    case = Case("int8", "packed-packed", SEQUENCES)
    offset = torch.randint(1000, case.rows, dtype=torch.int32)
    plain, moved = (case.run(topk=100, num_candidates=4, index_offset=value) for value in (None, offset))
    assert_same(moved.indices, torch.where(plain.indices < 0, -1, plain.indices + offset[:, None]))
    assert_same(moved.candidates, plain.candidates)


def test_results_go_into_rows_of_wider_buffers():
    case = Case("fp8", "packed-paged", SEQUENCES)
    for return_scores in (False, True):
        options = {"topk": 40, "num_candidates": 6, "return_scores": return_scores}
        buffer = torch.full((case.rows[0] + 2, 51), 7777, dtype=torch.int32)
        want, expected = case.check(**options), buffer.clone()
        expected[1:-1, 1:41], expected[1:-1, 43:49] = want.indices, want.candidates
        out = {"out": buffer[1:-1, 1:41], "out_candidates": buffer[1:-1, 43:49]}
        got = case.run(**options, **out)
        assert got.indices is out["out"]
        assert got.candidates is out["out_candidates"]
        assert_same_result(got, want)
        assert_same(buffer, expected)
        for name, value in out.items():
            assert_same_result(case.run(**options, **{name: torch.empty_like(value)}), want)


def test_no_query_scale_means_one():
    for dtype in ("int8", "fp8", "hifloat8"):
        run = functools.partial(Case(dtype, "packed-paged", SEQUENCES).run, topk=20, return_scores=True)
        assert_same_result(run(q_scale=None), run(q_scale=torch.ones(1)))
    for dtype in ("mxfp8", "mxfp4"):
        with pytest.raises(ValueError, match="q_scale must be given"):
            Case(dtype, "packed-paged", SEQUENCES).run(topk=20, q_scale=None)


def test_a_plan_gives_its_lengths_only_to_a_call_that_has_none():
    case = Case("int8", "packed-packed", SEQUENCES)
    earlier = {"seq_lens": case.arguments["seq_lens"] // 2, "q_lens": case.arguments["q_lens"] // 2}
    stale = plan_for(case.arguments | earlier)
    assert_same_result(case.run(topk=50, plan=stale), case.check(topk=50))
    assert_same_result(case.run(topk=50, plan=stale, seq_lens=None, q_lens=None), case.run(topk=50, **earlier))


@pytest.mark.parametrize("heads", [9, 32, 40, 64])
@pytest.mark.parametrize("dtype", FORMATS)
def test_a_row_has_the_same_bits_alone_and_in_any_batch(dtype, heads, device):
    prompt, tokens = (600, 5000) if device == "cuda" else (6, 700)
    case = Case(dtype, "packed-paged", [(1, 1, 300), (prompt, prompt, tokens)], heads=heads)
    for return_scores in (False, True):
        options = {"topk": 100, "num_candidates": 20, "return_scores": return_scores, "batch_invariant": True}
        together = case.run(**options)
        for first, end in [(1, 2), (2, 5), (prompt, prompt + 1)]:
            part = {name: case.arguments[name][first:end] for name in ("q", "q_scale", "weights")}
            part |= {"cu_seqlens_q": integers([0, end - first]), "seq_lens": integers([tokens - prompt + end - 1])}
            alone = case.run(**options, **part, q_lens=None, block_table=case.arguments["block_table"][1:])
            assert_same_result(alone, [None if whole is None else whole[first:end] for whole in together])


@on_gpu_only
@pytest.mark.parametrize(("rows", "keys"), [(1, 100), (70, 30000), (600, 2**20)])
def test_scratch_memory_stays_within_its_bound(rows, keys):
    arguments = Case("int8", "batched-paged", [(rows, rows, 90)], page=100).arguments
    arguments["block_table"] = arguments["block_table"].repeat(1, keys // 100)
    indices, candidates = (torch.zeros(1, rows, width, dtype=torch.int32) for width in (8, 2048))
    for options in ({"candidates": candidates}, {"num_candidates": 2048, "out_candidates": candidates}):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        narrows.indexer_topk(**arguments, topk=8, candidate_size=2, out=indices, **options)
        taken = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
        assert 0 < taken <= narrows.indexer_scratch_bytes(rows, keys) < 390 * 2**20


def test_a_batch_with_no_complete_key():
    case = Case("fp8", "packed-paged", [(1, 1, 1)] * 64, ratio=4)
    assert (case.run(topk=512, plan=plan_for(case.arguments)).indices == -1).all()


def test_lengths_default_to_all_rows_and_keys():
    case = Case("int8", "packed-packed", [(2, 2, 40), (3, 3, 8)], ratio=4)
    assert_same_result(case.run(topk=9, seq_lens=None, q_lens=None), case.check(topk=9))


@pytest.mark.parametrize("layout", tensors.LAYOUTS)
def test_strided_arguments(layout):
    case = Case("mxfp8", "batched-batched", SEQUENCES)
    strided = {name: laid_out(value, layout) for name, value in case.arguments.items() if torch.is_tensor(value)}
    assert_same_result(case.run(topk=20, return_scores=True, **strided), case.run(topk=20, return_scores=True))


def test_other_types_of_the_same_values():
    case = Case("mxfp4", "packed-paged", SEQUENCES)
    weights = case.arguments["weights"].bfloat16()
    typed = {name: case.arguments[name].view(torch.float4_e2m1fn_x2) for name in ("q", "k")}
    typed |= {name: case.arguments[name].view(torch.float8_e8m0fnu) for name in ("q_scale", "k_scale")}
    got = case.run(topk=20, return_scores=True, weights=weights, plan=plan_for(case.arguments | typed), **typed)
    assert_same_result(got, case.run(topk=20, return_scores=True, weights=weights.float()))


@pytest.mark.parametrize("dtype", ["int8", "fp8", "mxfp4"])
def test_codes_and_scales_in_one_buffer_past_two_gigabytes(dtype):
    case = Case(dtype, "batched-paged", [(1, 1, 40)])
    pages, page_stride = [0, 2142, 2143], 1002240
    buffer = torch.empty(pages[-1] + 1, page_stride, dtype=torch.uint8)
    views, start = {}, 4
    for name in ("k", "k_scale"):
        source = case.arguments[name]
        views[name] = buffer[:, start : start + source[0].nbytes].view(source.dtype).unflatten(1, source.shape[1:])
        start += source[0].nbytes
        for page, number in zip(pages, case.arguments["block_table"][0], strict=True):
            bits(views[name])[page] = bits(source)[number]
    got = case.run(topk=40, return_scores=True, block_table=integers([pages]), **views)
    assert_same_result(got, case.run(topk=40, return_scores=True))


@on_gpu_only
def test_a_graph_replays_with_other_lengths():
    case = Case("int8", "packed-paged", [(5, 5, 3000), (1, 1, 9000), (2, 2, 500)], page=64)

    def step():
        plan = plan_for(case.arguments)
        source = case.run(topk=70, num_candidates=40, plan=plan)
        consumer = case.run(topk=30, candidates=source.candidates, return_scores=True, plan=plan)
        return *source, *consumer, narrows.prepare_indices(consumer.indices, source.indices[:, 9])

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for q_lens, seq_lens in [([5, 1, 2], [3000, 9000, 500]), ([3, 0, 2], [40, 0, 499]), ([0, 1, 1], [0, 8000, 1])]:
        case.arguments["q_lens"].copy_(integers(q_lens))
        case.arguments["seq_lens"].copy_(integers(seq_lens))
        graph.replay()
        assert_same_result(captured, step())


@on_gpu_only
def test_a_million_keys_need_no_score_matrix():
    rows, keys = 8192, 2**20
    q, k = (narrows.quantize(torch.randn(1, *shape, 128), "int8") for shape in [(rows, 32), (keys,)])
    weights = torch.randn(1, rows, 32)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    indices = narrows.indexer_topk(q.values, k.values, weights, q.scale, k.scale, topk=512).indices
    assert torch.cuda.max_memory_allocated() - before < 512 * 2**20
    real_keys = k.values[0].double() * k.scale[0, :, None]
    for row in (0, 1, 79, 80, 4099, 8191):
        real_query = q.values[0, row].double() * q.scale[0, row, :, None]
        scores = (real_keys[: keys - rows + row + 1] @ real_query.T).relu() @ weights[0, row].double()
        assert torch.equal(indices[0, row].sort().values.long(), scores.topk(512).indices.sort().values)


def test_tracing_with_a_plan_made_inside_or_outside():
    def step(arguments, outer_plan):
        source = narrows.indexer_topk(**arguments, topk=16, num_candidates=4, plan=plan_for(arguments))
        consumer = narrows.indexer_topk(
            **arguments, topk=8, candidates=source.candidates, return_scores=True, plan=outer_plan
        )
        positions = source.indices.amax(-1)
        buffer = source.indices.new_zeros(len(positions), 9)
        narrows.indexer_topk(**arguments, topk=5, out=buffer[:, :5])
        return buffer, *source, *consumer, narrows.prepare_indices(source.indices, positions, compress_ratio=2)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for count in (2, 3, 5):
        arguments = Case("mxfp4", "packed-paged", SEQUENCES[:count], ratio=2).arguments
        assert_same_result(compiled(arguments, plan_for(arguments)), step(arguments, None))


BAD_ARGUMENTS = [
    ("q", lambda q: q.float()),
    ("q", lambda q: q[..., :96]),
    ("q", lambda q: q[0]),
    ("q", lambda q: q.repeat(1, 13, 1)),
    ("q", lambda q: q.view(torch.float4_e2m1fn_x2)),
    ("k", lambda k: k.view(torch.uint8)),
    ("k", lambda k: k[0]),
    ("k", lambda k: laid_out(k, "padded")),
    ("k", lambda k: k.repeat(1, 65, 1)),
    ("weights", lambda weights: weights[1:]),
    ("q_scale", lambda scale: scale.bfloat16()),
    ("q_scale", lambda _: 1.0),
    ("k_scale", lambda scale: scale[1:]),
    ("k_scale", lambda scale: laid_out(scale, "spaced")),
    ("cu_seqlens_q", lambda _: None),
    ("cu_seqlens_q", lambda starts: starts[:0]),
    ("cu_seqlens_k", lambda _: integers([0] * 6)),
    ("seq_lens", lambda _: None),
    ("seq_lens", lambda lengths: lengths.long()),
    ("q_lens", lambda lengths: lengths[1:]),
    ("block_table", lambda _: None),
    ("block_table", lambda table: table[1:]),
    ("candidates", lambda _: integers([[]] * 15)),
    ("index_offset", lambda _: integers([0])),
    ("plan", lambda _: "plan"),
    ("out", lambda _: "out"),
    ("out", lambda _: torch.empty(15, 4, dtype=torch.int64)),
    ("out", lambda _: torch.empty(15, 5, dtype=torch.int32)),
    ("out", lambda _: torch.empty(15, 8, dtype=torch.int32)[:, ::2]),
    ("out", lambda _: torch.empty(4, dtype=torch.int32).expand(15, 4)),
    ("out_candidates", lambda _: torch.empty(15, 4, dtype=torch.int32)),
    *(("topk", lambda _, value=value: value) for value in (0, -1, 8193, 2**40, 2**70, 1.5)),
    *(("compress_ratio", lambda _, value=value: value) for value in (0, 129)),
    *(("num_candidates", lambda _, value=value: value) for value in (-1, 2049)),
    *(("candidate_size", lambda _, value=value: value) for value in (0, 3, 128)),
]


@pytest.mark.parametrize(("name", "spoil"), BAD_ARGUMENTS)
def test_a_bad_argument_is_named(name, spoil):
    case = Case("int8", "packed-paged", SEQUENCES)
    with pytest.raises(ValueError, match=rf"\b{name.replace('out_', 'out.')}\b"):
        case.run(**{"topk": 4, name: spoil(case.arguments.get(name))})


def test_a_call_is_not_both_source_and_consumer():
    with pytest.raises(ValueError, match="num_candidates must be 0"):
        narrows.indexer_topk(**with_scores(torch.ones(9)), topk=1, num_candidates=1, candidates=integers([[[0]]]))


def test_a_plan_for_another_call_is_refused():
    case = Case("int8", "packed-paged", SEQUENCES)
    q = case.arguments["q"]
    fewer = {"cu_seqlens_q": integers([0, 1]), "seq_lens": integers([1]), "q_lens": None}
    for change in ({"causal": False}, {"compress_ratio": 2}, {"q": q[1:]}, {"q": q[:, 1:]}, fewer):
        with pytest.raises(ValueError, match="plan was made for"):
            case.run(topk=4, plan=plan_for(case.arguments | change))


@given(
    width=st.sampled_from([1, 33, 8192]),
    top=st.sampled_from([50, 2**31 - 1]),
    ratio=st.sampled_from([1, 2, 128]),
    positions=st.lists(st.integers(-5, 200) | st.integers(2**30, 2**39) | st.just(2**63 - 1), max_size=3),
    layout=st.sampled_from(tensors.LAYOUTS),
)
def test_prepare_indices(width, top, ratio, positions, layout):
    indices = torch.randint(-2, top, (len(positions), width), dtype=torch.int32)
    position_tensor = torch.tensor(positions, dtype=torch.int32 if max(positions, default=0) < 2**31 else None)
    got = narrows.prepare_indices(laid_out(indices, layout), laid_out(position_tensor, layout), compress_ratio=ratio)
    for row, listed, position in zip(got.tolist(), indices.tolist(), positions, strict=True):
        kept = sorted(x for x in listed if 0 <= x < (position + 1) // ratio)
        assert row == kept + [-1] * (width - len(kept))


def test_prepare_indices_names_a_bad_argument():
    good = {"indices": integers([[1, 2]]), "positions": integers([3])}
    for name, value in [
        ("indices", good["indices"].long()),
        ("indices", integers([[0] * 8193])),
        ("positions", integers([3, 4])),
        ("positions", good["positions"].float()),
        ("compress_ratio", 0),
    ]:
        with pytest.raises(ValueError, match=f"{name} must"):
            narrows.prepare_indices(**(good | {name: value}))
