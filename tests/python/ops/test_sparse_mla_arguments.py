"""What sparse_mla and its plans refuse."""

import math

import pytest
import torch
from support.sparse_mla import Cache, Case, integers, plan_for

import narrows

SEQUENCES = [(2, 2, 40), (1, 1, 9)]
KINDS = {
    "paged": lambda: Case("cpu", SEQUENCES, Cache(topk=8), Cache("v41_fp4", 4), dropped=1),
    "packed": lambda: Case("cpu", SEQUENCES, Cache(page=None)),
    "batched": lambda: Case("cpu", SEQUENCES, Cache(page=None), batched=True),
    "slots": lambda: Case("cpu", (3, 40), Cache(topk=8), Cache(topk=4)),
}
PAIR = integers([1, 2], "cpu")
# The argument that is blamed, and a value for it or a function of its good value.
BAD_ARGUMENTS = {
    "paged": [
        ("q", torch.Tensor.float),
        ("q", torch.Tensor.half),
        ("q", lambda q: q[0]),
        ("q", lambda q: q[..., :128]),
        ("q", lambda q: q[:, :0]),
        ("q", lambda q: q[:, :1].expand(-1, 129, -1)),
        ("q", lambda q: q.to("meta")),
        ("q", 1.0),
        ("q", torch.tensor(1.0)),
        ("kv", torch.Tensor.half),
        ("kv", lambda kv: kv[..., :256]),
        ("kv", lambda kv: kv[:, ::2]),
        ("kv", lambda kv: kv[:, :0]),
        ("kv", lambda kv: kv.new_empty(1, 1025, 512)),
        ("kv", lambda kv: kv[:, :, None]),
        ("kv", None),
        ("kv_format", "v41_fp8"),
        ("softmax_scale", 0),
        ("softmax_scale", -1.0),
        ("softmax_scale", math.nan),
        ("softmax_scale", 1e60),
        ("softmax_scale", None),
        ("softmax_scale", torch.tensor(1.0)),
        ("sinks", torch.Tensor.bfloat16),
        ("sinks", lambda sinks: sinks[1:]),
        ("cu_seqlens_q", torch.Tensor.long),
        ("cu_seqlens_q", PAIR[:0]),
        ("q_lens", PAIR[:1]),
        ("seq_lens", None),
        ("seq_lens", [40, 9]),
        ("indices", torch.Tensor.long),
        ("indices", lambda indices: indices[1:]),
        ("indices", lambda indices: indices[:, None]),
        ("indices", lambda indices: indices[:, :0]),
        ("indices", lambda indices: indices[:, :1].expand(-1, 8193)),
        ("window", (-2, 0)),
        ("window", (1, 2, 3)),
        ("window", (1.5, 0)),
        ("window", 127),
        ("block_table", None),
        ("block_table", lambda table: table[:1]),
        ("cu_seqlens_kv", integers([0, 1, 2], "cpu")),
        ("compressed_kv", None),
        ("compressed_kv", lambda cache: cache.new_empty(4, 16, 528)),
        ("compressed_kv", lambda cache: cache.new_empty(4, 289)[:, None, :288]),
        ("compressed_kv", lambda cache: cache.new_empty(289)[None, None, 1:]),
        ("compressed_indices", torch.Tensor.float),
        ("compress_ratio", 0),
        ("compress_ratio", 129),
        ("compress_ratio", None),
        ("compressed_block_table", None),
        ("compressed_seq_lens", PAIR[:1]),
        ("compressed_format", None),
        ("compressed_format", "fp4"),
        ("compressed_format", ""),
        ("compressed_format", "v32_fp8"),
        ("compressed_format", torch.uint8),
        ("plan", "plan"),
        ("q_rope", torch.empty(4, 5, 32, dtype=torch.bfloat16)),
        ("q_rope", torch.empty(4, 5, 64)),
        ("kv_slot_mode", True),
        ("compressed_slot_mode", True),
        ("out", torch.empty(4, 5, 512)),
        ("out", torch.empty(5, 4, 512, dtype=torch.bfloat16).transpose(0, 1)),
    ],
    "packed": [
        ("kv", lambda kv: kv[None]),
        ("kv", lambda kv: kv.T.contiguous().T),
        ("compressed_slot_mode", True),
        ("cu_seqlens_kv", PAIR),
        ("compressed_indices", integers([[0]] * 4, "cpu")),
        ("compressed_block_table", PAIR[:, None]),
        ("cu_seqlens_compressed", integers([0, 1, 2], "cpu")),
        ("compressed_seq_lens", PAIR),
    ],
    "batched": [
        ("kv", lambda kv: kv[:1]),
        ("kv_format", "v41_fp8"),
        ("cu_seqlens_q", integers([0, 1, 2], "cpu")),
        ("cu_seqlens_kv", integers([0, 1, 2], "cpu")),
    ],
    "slots": [
        ("kv", lambda kv: kv[None]),
        ("indices", None),
        ("compressed_indices", None),
        *((name, PAIR) for name in ["seq_lens", "q_lens", "compressed_seq_lens", "cu_seqlens_kv", "block_table"]),
        *((name, PAIR) for name in ["cu_seqlens_compressed", "compressed_block_table"]),
        ("window", (127, 0)),
        ("compress_ratio", 4),
        ("compressed_causal", False),
    ],
}


@pytest.mark.parametrize(
    ("kind", "name", "bad"), [(kind, *row) for kind, rows in BAD_ARGUMENTS.items() for row in rows]
)
def test_a_bad_argument_is_named(kind, name, bad):
    case = KINDS[kind]()
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        case.run(**{name: bad(case.arguments[name]) if callable(bad) else bad})


def test_every_tensor_must_be_on_the_device_of_q(gpu):
    case = Case(gpu, SEQUENCES, Cache(topk=8), Cache(topk=4, page=None), dropped=1)
    on_host = {
        name: value.cpu() if isinstance(value, torch.Tensor) else value for name, value in case.arguments.items()
    }
    on_host["plan"] = plan_for(on_host)
    for name, value in on_host.items():
        if isinstance(value, (torch.Tensor, narrows.SparseMlaPlan)) and name != "q":
            with pytest.raises(ValueError, match=f": {name} must be on cuda:0, got cpu"):
                case.run(**{name: value})


def test_a_plan_fits_only_its_own_calls():
    case = KINDS["paged"]()
    q, indices = case.arguments["q"], case.arguments["indices"]
    no_lengths = dict.fromkeys(["cu_seqlens_q", "seq_lens", "q_lens", "compressed_seq_lens"])
    for blamed, change in [
        ("q of shape", {"q": q[1:]}),
        ("q of shape", {"q": q[:, 1:]}),
        ("B = none", no_lengths),
        ("B = 1", no_lengths | {"cu_seqlens_q": PAIR, "seq_lens": PAIR[:1]}),
        ("window", {"window": (5, 0)}),
        ("topk = none", {"indices": None}),
        ("topk = 7", {"indices": indices[:, 1:]}),
        ("compress_ratio = 2", {"compress_ratio": 2}),
        ("compress_ratio = none", dict.fromkeys(["compressed_kv", "compressed_indices", "compressed_seq_lens"])),
        ("compressed_topk", {"compressed_indices": indices}),
        ("compressed_causal", {"compressed_causal": False}),
        ("batch_invariant", {"batch_invariant": True}),
    ]:
        plan = plan_for(case.arguments | change)
        with pytest.raises(ValueError, match=f"plan was made for {blamed}"):
            case.run(plan=plan)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("seq_lens", {"cu_seqlens_q": PAIR}),
        ("seq_lens", {"seq_lens": PAIR, "topk": 4}),
        ("topk", {}),
        ("topk", {"topk": 0}),
        ("topk", {"topk": 8193}),
        ("topk", {"topk": 4.0}),
        ("compressed_topk", {"topk": 4, "compress_ratio": 1}),
        ("compressed_topk", {"topk": 4, "compressed_topk": 4}),
        ("compress_ratio", {"cu_seqlens_q": PAIR, "seq_lens": PAIR[:1], "compress_ratio": -1}),
        ("compressed_seq_lens", {"cu_seqlens_q": PAIR, "seq_lens": PAIR[:1], "compressed_seq_lens": PAIR[:1]}),
    ],
)
def test_a_bad_argument_of_a_plan_is_named(name, arguments):
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        narrows.sparse_mla_plan(torch.empty(2, 8, 512), **arguments)
