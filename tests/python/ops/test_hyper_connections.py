"""hc_pre and hc_post, against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.graphs import assert_all_same, check_side_stream_and_graph
from support.hyper_connections import check_post, check_pre, draw
from support.residual import DTYPES, LAYOUT_LISTS, SHAPES
from support.tensors import assert_same, far_apart, laid_out

import narrows


def sublayer(residual, *parameters):
    mix = narrows.hc_pre(residual, *parameters)
    return *mix, narrows.hc_post(mix.hidden, residual, mix.post, mix.comb)


@given(SHAPES, DTYPES, st.booleans(), LAYOUT_LISTS, st.integers(1, 4), st.sampled_from([0, 1e-6, 0.05]))
def test_any_shape_and_layout(device, shape, dtype, shifted, layouts, iterations, eps):
    inputs = list(map(laid_out, draw(shape, device, dtype, shifted), layouts))
    mix = check_pre(*inputs, sinkhorn_iters=iterations, norm_eps=10 * eps, eps=eps)
    check_post(*map(laid_out, (mix.hidden, inputs[0], mix.post, mix.comb), reversed(layouts)))


@pytest.mark.parametrize(("width", "shifted"), [(5120, True), (4096, False), (7168, False)])
def test_model_sizes(device, width, shifted):
    """On a GPU, the token counts cover narrow and wide slices, and one kernel and two."""
    for tokens in (1, 14) if device == "cpu" else (1, 100, 267, 4099):
        inputs = draw((tokens, 4, width), device, shifted=shifted)
        mix = check_pre(*inputs)
        check_post(mix.hidden, inputs[0], mix.post, mix.comb)
        assert_all_same(narrows.hc_pre(*inputs), mix)


@pytest.mark.parametrize(
    ("tokens", "width", "dtype"),
    [
        (257, 2056, torch.float16),
        (300, 7160, torch.bfloat16),
        (1100, 7176, torch.bfloat16),
        (4099, 4096, torch.float32),
    ],
)
@pytest.mark.parametrize("shifted", [False, True])
def test_long_prompts_of_other_widths_and_layouts(gpu, tokens, width, dtype, shifted):
    residual, *parameters = draw((tokens, 4, width), gpu, dtype, shifted)
    want = check_pre(residual, *parameters)
    padded = torch.full((4, tokens + 1, width + 8), torch.nan, dtype=dtype, device=gpu)
    assert_all_same(narrows.hc_pre(padded[:, :-1, :-8].transpose(0, 1).copy_(residual), *parameters), want)
    check_pre(residual[:, :1].expand_as(residual), *parameters)


def test_a_long_prompt_past_2_to_the_31_keeps_its_tokens_apart(gpu):
    """A block also has more of these tokens than threads."""
    part, *parameters = draw((1000, 4, 4096), gpu, shifted=False)
    part[9] = torch.nan
    want = narrows.hc_pre(part, *parameters)
    assert all(tensor.flatten(1).isnan().any(1).nonzero().tolist() == [[9]] for tensor in want)
    for got, tensor in zip(narrows.hc_pre(part.repeat(132, 1, 1), *parameters), want, strict=True):
        assert_all_same(got.split(1000)[::131], [tensor, tensor])


def test_the_first_sublayer_gets_the_embedding_itself(device):
    residual, *parameters, pre_mix = draw((5, 4, 264), device)
    embedding = residual[:, 0]
    first = torch.eye(4, device=device)[0].expand_as(pre_mix)
    assert_same(check_pre(embedding[:, None].expand_as(residual), *parameters, first).hidden, embedding)


def test_zero_rows_and_saturated_logits_stay_finite(device):
    residual, weight, scale, bias, _ = draw((3, 4, 64), device)
    residual[1] = 0
    check_pre(residual, weight, scale, 300 * bias, norm_eps=1e-20)


@pytest.mark.parametrize("shifted", [False, True])
def test_a_token_of_nan_changes_no_other(device, shifted):
    residual, *parameters = draw((19, 4, 72), device, shifted=shifted)
    want = sublayer(residual, *parameters)
    residual[9] = torch.nan
    got = sublayer(residual, *parameters)
    others = torch.arange(19) != 9
    assert_all_same([tensor[others] for tensor in got], [tensor[others] for tensor in want])
    assert all(tensor[9].isnan().all() for tensor in got)


@pytest.mark.parametrize("shifted", [False, True])
def test_tokens_past_2_to_the_31(device, shifted):
    residual, *parameters = draw((3, 4, 64), device, shifted=shifted)
    assert_all_same(sublayer(far_apart(residual), *parameters), sublayer(residual, *parameters))


@pytest.mark.parametrize("shape", [(33, 3, 512), (33, 4, 512), (333, 4, 4096)])
def test_graph_replay(gpu, shape):
    check_side_stream_and_graph(sublayer, *(draw(shape, gpu) for _ in range(2)))


def test_compiled(device):
    torch.compiler.reset()
    compiled = torch.compile(sublayer, fullgraph=True, backend="aot_eager")
    for tokens in (2, 5, 9):
        inputs = draw((tokens, 4, 64), device)
        assert_all_same(compiled(*inputs), sublayer(*inputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"residual": torch.zeros(2, 64)}, r"residual must be \[T, M, H\], got \[2, 64\]"),
        ({"residual": torch.zeros(2, 9, 16)}, "streams in residual must be 1 to 8, got 9"),
        ({"residual": torch.zeros(2, 4, 12)}, "multiple of 8, got 12"),
        ({"residual": torch.zeros(2, 4, 16, dtype=torch.int32)}, "residual must be float32, .* got int32"),
        ({"weight": torch.zeros(24, 64, dtype=torch.bfloat16)}, "weight must be float32, got bfloat16"),
        ({"weight": torch.zeros(64, 24)}, r"weight must have shape \[24, 64\], got \[64, 24\]"),
        ({"scale": 1.0}, "scale must be a tensor, got float"),
        ({"scale": torch.zeros(1)}, r"scale must have shape \[3\]"),
        ({"bias": torch.zeros(4)}, r"bias must have shape \[24\]"),
        ({"pre_mix": torch.zeros(4)}, r"pre_mix must have shape \[2, 4\]"),
        ({"sinkhorn_iters": 0}, "sinkhorn_iters must be 1 to 10000, got 0"),
        ({"norm_eps": -1}, "norm_eps must be finite and not negative, got -1"),
        ({"eps": float("nan")}, "eps must be finite"),
    ],
)
def test_bad_arguments_of_hc_pre(change, message):
    arguments = dict(zip(("residual", "weight", "scale", "bias", "pre_mix"), draw((2, 4, 16), "cpu"), strict=True))
    with pytest.raises(ValueError, match=message):
        narrows.hc_pre(**arguments | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": torch.zeros(2, 16).half()}, "hidden must be float32, got float16"),
        ({"hidden": torch.zeros(3, 16)}, r"hidden must have shape \[2, 16\]"),
        ({"post": torch.zeros(2, 4, 1)}, r"post must have shape \[2, 4\]"),
        ({"comb": torch.zeros(2, 16)}, r"comb must have shape \[2, 4, 4\]"),
    ],
)
def test_bad_arguments_of_hc_post(change, message):
    shapes = {"hidden": (2, 16), "residual": (2, 4, 16), "post": (2, 4), "comb": (2, 4, 4)}
    with pytest.raises(ValueError, match=message):
        narrows.hc_post(**{name: torch.zeros(shape) for name, shape in shapes.items()} | change)
