"""compress_kv against float64, and against the compressors of transformers' DeepSeek V4."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.cache import rms_norm
from support.compressor import Compressor, integers
from support.graphs import check_side_stream_and_graph
from support.tensors import FLOAT_TYPES, LAYOUTS, assert_same, far_apart, laid_out

import narrows

MODELS = {
    "v41_ratio_2": {"ratio": 2, "columns": 512, "biased": False, "eps": 1e-20, "block_rows": 32},
    "v41_ratio_1": {"ratio": 1, "columns": 512, "eps": 1e-20, "dtype": torch.bfloat16},
    "v4_sparse": {"ratio": 4, "overlap": True, "columns": 512, "block_rows": 4, "table_width": 80},
    "v4_index": {"ratio": 4, "overlap": True, "columns": 128},
    "v4_heavy": {"ratio": 128, "columns": 512},
}


@pytest.mark.parametrize("model", MODELS)
def test_model_sizes(device, model):
    compressor = Compressor(device, requests=4, out_dtype=torch.bfloat16, **MODELS[model])
    compressor.feed([127, 0, 261, 3], padding=5)
    compressor.feed([1, 1, 1, 1])
    compressor.feed([4, 130, 0, 1])


@given(data=st.data())
def test_random_shapes_strides_and_lengths(device, data):
    torch.manual_seed(0)
    ratio = data.draw(st.sampled_from([1, 2, 3, 4, 7, 20, 70]))
    overlap = ratio > 1 and data.draw(st.booleans())
    table_width = data.draw(st.integers(1, 5))
    compressor = Compressor(
        *(device, ratio, overlap, data.draw(st.sampled_from([5, 8, 16, 24, 48, 128, 272, 1040]))),
        requests=data.draw(st.integers(1, 4)),
        block_rows=-(-ratio * (1 + overlap) // table_width) + data.draw(st.integers(0, 3)),
        table_width=table_width,
        biased=data.draw(st.booleans()),
        dtype=data.draw(st.sampled_from(FLOAT_TYPES)),
        out_dtype=data.draw(st.sampled_from(FLOAT_TYPES)),
    )
    layout = data.draw(st.sampled_from(LAYOUTS))

    def lay_out(arguments):
        return {k: laid_out(v, layout) if torch.is_tensor(v) and k != "state" else v for k, v in arguments.items()}

    for _ in range(3):
        counts = [data.draw(st.integers(0, 2 * ratio + 3)) for _ in range(compressor.requests)]
        compressor.feed(counts, data.draw(st.integers(0, 3)), lay_out)


@pytest.mark.parametrize(("ratio", "columns"), [(1, 4096), (2, 4096), (9, 4096), (2, 4112), (256, 16), (300, 16)])
def test_wide_rows_and_long_groups(device, ratio, columns):
    compressor = Compressor(device, ratio, columns=columns, requests=2)
    compressor.feed([ratio + 1, 2 * ratio - 1])
    compressor.feed([ratio, 1])


@pytest.mark.parametrize("ratio", [1, 2])
def test_many_requests(device, ratio):
    compressor = Compressor(device, ratio, requests=600, columns=128)
    for _ in range(2):
        compressor.feed(torch.randint(4, (600,)).tolist())


@pytest.mark.parametrize("model", MODELS)
def test_chunking_and_batch_do_not_change_the_bits(device, model):
    def latents(sizes, requests):
        torch.manual_seed(1)
        compressor = Compressor(device, requests=requests, **MODELS[model])
        compressor.weight, compressor.bias = whole.weight, whole.bias
        others = [3] * (requests - 1)
        return torch.cat([compressor.feed([*others, chunk])[-1] for chunk in tokens.split(sizes)])

    whole = Compressor(device, **MODELS[model])
    tokens = whole.tokens(260)
    (want,) = whole.feed([tokens])
    assert_same(latents([125, 1, 1, 1, 1, 0, 6, 125], 1), want)
    assert_same(latents([5, 255], 3), want)


@pytest.mark.parametrize(("ratio", "overlap", "committed"), [(4, False, 5), (4, True, 5), (128, False, 126)])
def test_rejected_drafts_leave_no_trace(device, ratio, overlap, committed):
    compressor = Compressor(device, ratio, overlap, block_rows=3 + ratio * (1 + overlap) - 1)
    compressor.feed([committed])
    compressor.feed([4])
    compressor.reject(0, 3)
    (got,) = compressor.feed([2 * ratio])
    tokens = compressor.history[0]
    compressor.reject(0, len(tokens))
    assert_same(got, compressor.feed([tokens])[0][-2:])


def test_a_block_may_be_read_and_reused_in_one_call(device):
    compressor = Compressor(device, 4, block_rows=4, table_width=3)
    compressor.feed([3])
    compressor.table[0, 2] = compressor.table[0, 0]
    compressor.feed([8])


@pytest.mark.parametrize("block", [-1, -7, 3, 2**31 - 1])
def test_members_without_a_block_are_left_out(device, block):
    compressor = Compressor(device, 4, block_rows=2, table_width=2)
    compressor.table[0, 0] = block
    compressor.feed([3])
    compressor.history[0][:2, compressor.width :] = -torch.inf
    compressor.feed([3])


def test_extreme_logits(device):
    compressor = Compressor(device, 8, biased=False)
    tokens = compressor.tokens(16)
    tokens[:, 32:] *= 1e30
    tokens[[0, 1, 2, 3, 9, 15], 32:] = -torch.inf
    compressor.feed([tokens])


def test_a_softmax_with_no_finite_answer_gives_nan(device):
    compressor = Compressor(device, 4)
    tokens = compressor.tokens(12)
    tokens[:4, 35], tokens[9, 40] = -torch.inf, torch.inf
    latent = narrows.compress_kv(**compressor.arguments([tokens])).latent
    assert latent[[0, 2]].isnan().all()
    assert latent[1].isfinite().all()


def test_a_nan_spoils_only_its_own_group(device):
    compressor = Compressor(device, 4)
    tokens = compressor.tokens(12)
    tokens[1, 3] = tokens[8, 40] = torch.nan
    assert narrows.compress_kv(**compressor.arguments([tokens])).latent.isnan().all(1).tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("ratio", [1, 2])
def test_no_work(device, ratio):
    compressor = Compressor(device, ratio, requests=2, eps=0)
    compressor.feed([0, 0])
    compressor.feed([0, 0], padding=3)
    result = narrows.compress_kv(**Compressor(device, ratio, requests=0).arguments([], padding=4))
    assert result.positions.tolist() == [-1] * (4 // ratio)
    assert not result.latent.any()


def test_offsets_past_2_to_the_31(device):
    compressor = Compressor(device, 2, requests=2, dtype=torch.bfloat16)
    compressor.state = far_apart(compressor.state)
    compressor.table = torch.tensor([[2], [0]], dtype=torch.int32)
    compressor.feed([3, 1], change=lambda arguments: arguments | {"kv": far_apart(arguments["kv"])})
    compressor.feed([1, 2])


def test_the_last_positions(device):
    compressor = Compressor(device, 2, biased=False)
    tokens = compressor.tokens(2)
    arguments = compressor.arguments([tokens]) | {"start_positions": integers([2**31 - 4], device)}
    result = narrows.compress_kv(**arguments)
    assert result.positions.tolist() == [2**31 - 4, -1]
    assert_same(result.latent[:1].cpu(), compressor.feed([tokens])[0])


def test_averages_are_rounded_before_the_norm(device):
    kv, weight = torch.randn(50, 64, device=device), torch.ones(64, dtype=torch.bfloat16, device=device)
    latent = narrows.compress_kv(kv, weight, integers([0, 50], device), integers([0], device), ratio=1).latent
    assert (latent != rms_norm(kv.bfloat16(), weight, 1e-6).bfloat16()).float().mean() < 0.01


def pure_call(names, options):
    """A function of tensors that returns the state instead of changing it."""

    def call(*tensors):
        arguments = dict(zip(names, tensors, strict=True))
        arguments["state"] = arguments["state"].clone()
        return *narrows.compress_kv(**arguments, **options), arguments["state"]

    return call


def two_calls(device, ratio, first, second):
    compressor = Compressor(device, ratio, overlap=True, columns=128, requests=2)
    calls = []
    for counts in (first, second):
        compressor.feed([3, 6])
        arguments = compressor.arguments([compressor.tokens(count) for count in counts])
        calls.append({name: value.clone() for name, value in arguments.items() if torch.is_tensor(value)})
    return pure_call(list(calls[0]), {"ratio": ratio, "overlap": True}), *(list(call.values()) for call in calls)


@pytest.mark.parametrize("ratio", [2, 16])
def test_side_stream_and_graph(gpu, ratio):
    check_side_stream_and_graph(*two_calls(gpu, ratio, [1, 20], [14, 7]))


def test_compile(device):
    call, *inputs = two_calls(device, 4, [1, 9], [12, 7])
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for tensors in inputs:
        for got, want in zip(compiled(*tensors), call(*tensors), strict=True):
            assert_same(got, want)


BAD_ARGUMENTS = [
    ({"ratio": 0}, "ratio must be 1 to"),
    ({"ratio": 2.0}, "ratio must be an integer"),
    ({"ratio": 1}, "gate must not be given with ratio 1"),
    ({"ratio": 1, "overlap": True}, "overlap needs a ratio above 1"),
    ({"ratio": 8}, "must hold at least 8 tokens of a request, got 1 blocks of 4"),
    ({"overlap": True}, r"kv must be \[T, 64\]"),
    ({"eps": -1}, "eps must be finite"),
    ({"kv": torch.zeros(32)}, r"kv must be \[T, 32\]"),
    ({"kv": None}, "kv must be a tensor"),
    ({"norm_weight": torch.zeros(32, dtype=torch.int32)}, "norm_weight must"),
    ({"norm_weight": torch.zeros(0)}, "norm_weight must be"),
    ({"gate": None}, "gate must be given with ratio 4"),
    ({"gate": torch.zeros(5, 32).half()}, "gate must"),
    ({"state": None}, "state must be given"),
    ({"state": torch.zeros(2, 4, 32)}, "state must"),
    ({"state": torch.zeros(2, 4, 64).half()}, "state must"),
    ({"state": torch.zeros(2, 4, 128)[..., ::2]}, "state must have contiguous blocks"),
    ({"block_table": torch.zeros(2, 1, dtype=torch.int32)}, "block_table must"),
    ({"block_table": torch.zeros(1, 0, dtype=torch.int32)}, "block_table must"),
    ({"cu_seqlens_q": torch.tensor([0, 5])}, "cu_seqlens_q must"),
    ({"start_positions": torch.zeros(2, dtype=torch.int32)}, "start_positions must"),
    ({"position_bias": torch.zeros(2, 32)}, "position_bias must"),
]


@pytest.mark.parametrize(("changes", "message"), BAD_ARGUMENTS)
def test_bad_arguments_write_nothing(changes, message):
    compressor = Compressor("cpu", 4)
    with pytest.raises(ValueError, match=message):
        narrows.compress_kv(**compressor.arguments([compressor.tokens(5)]) | changes)
    assert compressor.state.isnan().all()


@pytest.mark.parametrize("kind", ["HCACompressor", "CSACompressor", "Indexer"])
@torch.no_grad()
def test_matches_transformers(device, kind):
    v4 = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    config = v4.DeepseekV4Config(hidden_size=64, q_lora_rank=32, index_n_heads=2, index_topk=4)
    if hasattr(v4, "DeepseekV4Compressor"):  # Newer releases have one class, which takes running counts of tokens.
        layer = config.layer_types.index("compressed_sparse_attention")
        other = config.layer_types.index("heavily_compressed_attention")
        module = v4.DeepseekV4Compressor(config, other if kind == "HCACompressor" else layer)
        module = (module.indexer if kind == "Indexer" else module).to(device)
        last_arguments = (torch.arange(301, device=device).expand(2, -1),)
    else:
        module, last_arguments = getattr(v4, f"DeepseekV4{kind}")(config).to(device), (None, 0)
    for parameter in module.parameters():
        parameter.normal_(std=0.3)
    theirs = []
    module.kv_norm.register_forward_hook(lambda _module, _inputs, output: theirs.append(output))
    x = torch.randn(2, 300, 64, device=device)
    module(x, x[..., :32], torch.arange(300, device=device).expand(2, -1), *last_arguments)

    ratio, overlap = module.compress_rate, kind != "HCACompressor"
    state = torch.empty(2, 2 * ratio, 2 * module.kv_proj.out_features, device=device)
    want = theirs[0][:, : 300 // ratio]  # Newer releases also keep a place for the unfinished group.
    ours = torch.full_like(want, torch.nan)
    for start, end in [(0, 127), (127, 128), (128, 131), (131, 300)]:
        rows, count = x[:, start:end].flatten(0, 1), end - start
        latent, positions, token_index = narrows.compress_kv(
            *(module.kv_proj(rows), module.kv_norm.weight, integers([0, count, 2 * count], device)),
            *(integers([start, start], device), module.gate_proj(rows), state, integers([[0], [1]], device)),
            module.position_bias,
            ratio=ratio,
            overlap=overlap,
            eps=config.rms_norm_eps,
        )
        real = positions >= 0
        ours[token_index[real] // count, positions[real] // ratio] = latent[real]
    torch.testing.assert_close(ours, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("ratio", "overlap", "tokens"), [(1, False, 9000), (2, False, 9000), (4, True, 7000)])
def test_a_prompt_long_enough_for_blocks_to_take_several_rounds(gpu, ratio, overlap, tokens):
    Compressor(gpu, ratio, overlap, columns=512, requests=2).feed([tokens, 1001], padding=50)
