"""engram_hash, engram_lookup and engram_gate, against Python's integers and float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.engram import (
    PAD_ID,
    TABLES,
    VOCABULARY,
    check_gate,
    check_hash,
    check_lookup,
    draw_gate,
    draw_hash,
    draw_table,
)
from support.graphs import assert_all_same, check_side_stream_and_graph
from support.residual import DTYPES, LAYOUT_LISTS, SHAPES
from support.tensors import FP8, assert_same, bits, far_apart, laid_out

import narrows

ID_TYPES = st.sampled_from([torch.int32, torch.int64])


@given(
    st.lists(st.integers(0, 12), max_size=5),
    st.tuples(st.integers(1, 5), st.integers(1, 7), st.integers(1, 12)),
    ID_TYPES,
    st.integers(0, 2),
    st.booleans(),
    LAYOUT_LISTS,
)
def test_hash_of_any_shape_and_layout(device, lengths, buckets, dtype, padding, has_history, layouts):
    check_hash(*map(laid_out, draw_hash(lengths, device, buckets, dtype, padding)[: 4 + has_history], layouts))


def test_hash_of_a_prompt_equals_that_of_its_chunks(device):
    ids, starts, *constants, _ = draw_hash([4500], device)
    whole = check_hash(ids, starts, *constants)
    cuts = [0, 1, 2, 7, 1000, 4500]
    before = torch.nn.functional.pad(ids, (3, 0), value=-1)
    history = torch.stack([before[cut : cut + 3] for cut in cuts[:-1]])
    assert_same(narrows.engram_hash(ids, starts.new_tensor(cuts), *constants, history, pad_id=PAD_ID), whole)


@pytest.mark.parametrize("size", [1, 2, 2**16, 2**31 - 1])
def test_hash_with_extreme_sizes(device, size):
    ids, starts, multipliers, sizes, _ = draw_hash([100], device, (1, 1, 1))
    check_hash(ids, starts, multipliers, sizes.fill_(size))


def test_a_placeholder_is_padding_and_no_id_is_an_index(device):
    ids, starts, multipliers, sizes, _ = draw_hash([4], device)
    rows = check_hash(ids.new_tensor([5, -1, 7, VOCABULARY]), starts, multipliers // 2, sizes)
    padded = check_hash(ids.new_tensor([PAD_ID, PAD_ID, 7, VOCABULARY]), starts, multipliers // 2, sizes)
    assert_same(rows[1:], padded[1:])
    assert ((rows >= 0) & (rows < sizes.sum((1, 2))[:, None])).all()


def test_hash_survives_bad_values(device):
    ids, starts, multipliers, sizes, history = draw_hash([3, 3, 3], device)
    starts = starts.new_tensor([-(2**31), 7, 2, 2**31 - 1])
    rows = narrows.engram_hash(ids * 2**45, starts, -multipliers, sizes % 3 - 2, history, pad_id=2**62)
    assert (rows == -1).all()  # No size is positive.


def test_hash_gives_no_row_where_an_id_would_wrap(device):
    ids, starts, multipliers, sizes, _ = draw_hash([200], device, (1, 1, 4))
    size = 3 * 2**29
    rows = narrows.engram_hash(ids, starts, multipliers, sizes.fill_(size), pad_id=PAD_ID)[:, 0].long()
    first = check_hash(ids, starts, multipliers, sizes[..., :1])[:, 0, 0].long()
    assert_same(rows[:, 0], first)
    assert_same(rows[:, 1], torch.where(first + size < 2**31, first + size, -1))
    assert (rows[:, 2:] == -1).all()


@given(
    st.lists(st.integers(0, 9), max_size=3),
    st.integers(0, 30),
    st.integers(1, 9),
    st.sampled_from(TABLES),
    ID_TYPES,
    LAYOUT_LISTS,
)
def test_lookup_of_any_shape_and_layout(device, shape, rows, groups, types, dtype, layouts):
    ids = torch.randint(-2, rows + 2, shape, dtype=dtype, device=device)
    check_lookup(*map(laid_out, [ids, *draw_table(rows, 32 * groups, types, device)], layouts))


@pytest.mark.parametrize("types", TABLES, ids=str)
def test_lookup_of_one_layers_hashes(device, types):
    ids = torch.randint(1000, (70, 2, 24), dtype=torch.int32, device=device)
    check_lookup(ids[:, 1], *draw_table(1000, 256, types, device))


def test_wide_ids_are_not_narrowed(device):
    ids = torch.tensor([2**32 + 1, 1 - 2**32, 2**63 - 1, -(2**63), -1, 4], device=device)
    assert not bits(check_lookup(ids, *draw_table(4, 64, TABLES[0], device))).any()


def test_rows_past_2_to_the_31(device):
    table, scales = draw_table(5, 256, TABLES[1], device)
    ids = torch.arange(5, dtype=torch.int32, device=device)
    assert_same(narrows.engram_lookup(ids, far_apart(table), far_apart(scales)), check_lookup(ids, table, scales))


def test_a_mapped_file_is_read_in_place(tmp_path):
    """The file is one hole of 4 GiB, but for its last records. Each holds a row's codes and then its scales."""
    rows = 2**24 + 4
    table, scales = draw_table(4, 256, TABLES[1], "cpu")
    with (tmp_path / "table").open("wb") as file:
        file.seek((rows - 4) * 264)
        file.write(torch.cat([bits(table), scales], 1).numpy())
    records = torch.from_file(file.name, shared=True, size=rows * 264, dtype=torch.uint8).view(rows, 264)
    ids = torch.tensor([3, 0, 4, -1000, 2], dtype=torch.int32)
    got = narrows.engram_lookup(ids + rows - 4, records[:, :256].view(FP8), records[:, 256:])
    assert_same(got, check_lookup(ids, table, scales))


@pytest.mark.parametrize("types", TABLES, ids=str)
def test_pinned_tables_are_read_in_place(gpu, types):
    table, *scales = (part.pin_memory() for part in draw_table(300, 256, types, "cpu"))
    ids = torch.randint(-5, 305, (2, 400, 24), device=gpu)
    assert check_lookup(ids[0, :50], table, *scales).is_cuda
    check_lookup(
        torch.randint(-5, 305, (7, 41_000), device=gpu)[:, 1:], table[:, :32], *(part[:, :1] for part in scales)
    )
    check_lookup(ids[0], table[100:, 32:], *(part[100:, 1:].to(gpu) for part in scales))
    check_side_stream_and_graph(lambda rows: [narrows.engram_lookup(rows, table, *scales)], [ids[0]], [ids[1]])


def test_a_pinned_table_may_be_freed_before_the_kernel_runs(gpu):
    ids, table = torch.arange(64, device=gpu), torch.ones(64, 256, dtype=torch.bfloat16).pin_memory()
    narrows.engram_lookup(ids, table)
    torch.cuda.synchronize()
    torch.cuda._sleep(200_000_000)
    rows = narrows.engram_lookup(ids, table)
    del table
    torch.zeros(64, 256, dtype=torch.bfloat16).pin_memory()
    assert (rows == 1).all()


def test_a_table_that_the_device_cannot_read_is_refused(gpu):
    table, scales = draw_table(4, 32, TABLES[0], "cpu")
    ids = torch.arange(4, device=gpu)
    with pytest.raises(ValueError, match="table must be on cuda:0 or in pinned host memory"):
        narrows.engram_lookup(ids, table, scales.pin_memory())
    with pytest.raises(ValueError, match="scales must be on cuda:0 or in pinned host memory"):
        narrows.engram_lookup(ids, table.pin_memory(), scales)
    with pytest.raises(ValueError, match="table must be on cpu, got cuda:0"):
        narrows.engram_lookup(ids.cpu(), table.to(gpu), scales)


@given(SHAPES, DTYPES, st.booleans(), LAYOUT_LISTS, st.sampled_from([1e-20, 0.5]))
def test_gate_of_any_shape_and_layout(device, shape, dtype, masked, layouts, eps):
    check_gate(*map(laid_out, draw_gate(shape, device, dtype)[: 4 + masked], layouts), eps=eps)


@pytest.mark.parametrize("width", [5120, 16384, 16392])
def test_gate_of_wide_streams(device, width):
    check_gate(*draw_gate((9, 4, width), device))


def test_zero_streams_and_keys_open_the_gate_just_over_half(device):
    residual, key, value, weight, _ = draw_gate((3, 2, 64), device, torch.float32)
    residual[:2], key[1:] = 0, 0
    got = check_gate(residual, key, value.fill_(1), weight)
    torch.testing.assert_close(got - residual, torch.full_like(got, 0.50025), rtol=0, atol=2e-6)


def test_a_masked_token_is_copied_whatever_its_key_and_value(device):
    residual, key, value, weight, mask = draw_gate((3, 4, 64), device)
    mask[1], key[1], value[1], residual[1, 0] = False, torch.nan, torch.inf, -0.0
    assert_same(check_gate(residual, key, value, weight, mask)[1], residual[1])


def test_gate_past_2_to_the_31(device):
    residual, key, *rest = draw_gate((3, 4, 64), device)
    assert_same(narrows.engram_gate(far_apart(residual), far_apart(key), *rest), check_gate(residual, key, *rest))


def draw_layer(tokens, device):
    ids, starts, multipliers, sizes, history = draw_hash([1, tokens - 1], device)
    table = torch.randn(24 * 9, 32, dtype=torch.bfloat16, device=device)
    residual, _, _, weight, mask = draw_gate((tokens, 2, 256), device)
    return [ids, starts, multipliers, sizes % 9 + 1, history, table, residual, weight, mask]


def layer(ids, starts, multipliers, sizes, history, table, residual, weight, mask):
    hashes = narrows.engram_hash(ids, starts, multipliers, sizes, history, pad_id=PAD_ID)
    rows = narrows.engram_lookup(hashes[:, 1], table).view(-1, 3, 256)
    return hashes, rows, narrows.engram_gate(residual, rows[:, :2], rows[:, 2], weight, mask)


def test_graph_replay(gpu):
    check_side_stream_and_graph(layer, draw_layer(50, gpu), draw_layer(50, gpu))


def test_compiled(device):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for tokens in (4, 5, 9):
        inputs = draw_layer(tokens, device)
        assert_all_same(compiled(*inputs), layer(*inputs))


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


GOOD = {
    "hash": {
        "token_ids": zeros(5),
        "cu_seqlens_q": zeros(3),
        "multipliers": zeros(2, 4).long(),
        "bucket_sizes": zeros(2, 3, 8),
        "pad_id": 0,
    },
    "lookup": {"ids": zeros(5), "table": zeros(4, 64, dtype=torch.int8), "scales": torch.zeros(4, 2)},
    "gate": {
        "residual": torch.zeros(5, 4, 8),
        "key": torch.zeros(5, 4, 8),
        "value": torch.zeros(5, 8),
        "weight": torch.zeros(4, 8),
    },
}


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("hash", {"token_ids": zeros(1, 5)}, r"token_ids must be \[T\], got \[1, 5\]"),
        ("hash", {"token_ids": torch.zeros(5)}, "token_ids must be int32 or int64, got float32"),
        ("hash", {"cu_seqlens_q": zeros(0)}, r"cu_seqlens_q must have B \+ 1 entries"),
        ("hash", {"multipliers": zeros(2, 4)}, "multipliers must be int64, got int32"),
        ("hash", {"multipliers": zeros(2, 9).long()}, "multipliers must be 2 to 8, got 9"),
        ("hash", {"bucket_sizes": zeros(2, 24)}, r"bucket_sizes must have the axes \[2, 3\] and one more"),
        ("hash", {"history": zeros(2, 4)}, r"history must have shape \[2, 3\], got \[2, 4\]"),
        ("hash", {"history": zeros(2, 3).long()}, "history must be int32, got int64"),
        ("hash", {"pad_id": -1}, "pad_id must not be negative, got -1"),
        ("lookup", {"ids": [1, 2]}, "ids must be a tensor, got list"),
        ("lookup", {"table": zeros(4, 48, dtype=torch.int8)}, r"D a multiple of 32, got \[4, 48\]"),
        ("lookup", {"table": zeros(4, 64, dtype=torch.uint8)}, "table must be int8, .* got uint8"),
        ("lookup", {"table": zeros(4, 64).bfloat16()}, "scales must be left out for a table of bfloat16"),
        ("lookup", {"scales": None}, "scales must be given for a table of int8"),
        ("lookup", {"scales": torch.zeros(3, 2)}, r"scales must have shape \[4, 2\], got \[3, 2\]"),
        ("lookup", {"scales": zeros(4, 2).half()}, "scales must be float32, .* got float16"),
        ("gate", {"key": zeros(5, 4, 8).half()}, "key must be float32, got float16"),
        ("gate", {"value": torch.zeros(5, 4, 8)}, r"value must have shape \[5, 8\]"),
        ("gate", {"weight": torch.zeros(8)}, r"weight must have shape \[4, 8\]"),
        ("gate", {"token_mask": zeros(5)}, "token_mask must be bool, got int32"),
        ("gate", {"token_mask": zeros(4).bool()}, r"token_mask must have shape \[5\]"),
        ("gate", {"eps": -1e-6}, "eps must be finite and not negative"),
    ],
)
def test_bad_arguments(op, change, message):
    with pytest.raises(ValueError, match=message):
        getattr(narrows, f"engram_{op}")(**GOOD[op] | change)
