"""moe_route against its formula in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.moe import check_routing, expect_routing, random_router_tensors
from support.tensors import FLOAT_TYPES, LAYOUTS, assert_same, far_apart, laid_out

import narrows

SCORINGS = ["softmax", "sigmoid", "sqrt_softplus"]
# The experts, the optional tensors and the options of some models.
MODELS = {
    "v41": (384, "bias image", {"top_k": 6, "scoring": "sqrt_softplus", "scale": 1.5}),
    "v4_hashed": (256, "hash", {"top_k": 6, "scoring": "sqrt_softplus", "scale": 1.5}),
    "v3": (256, "bias", {"top_k": 8, "scoring": "sigmoid", "num_groups": 8, "top_groups": 4, "scale": 2.5}),
    "v2": (160, "", {"top_k": 6, "num_groups": 8, "top_groups": 3, "group_score": "max", "normalize": False}),
    "qwen3": (128, "", {"top_k": 8}),
    "largest": (2048, "bias image hash", {"top_k": 32, "num_groups": 1024, "top_groups": 20}),
}


@pytest.mark.parametrize("model", MODELS)
def test_models(device, model):
    experts, wanted, options = MODELS[model]
    assert check_routing(**random_router_tensors(601, experts, options["top_k"], wanted, device), **options) > 0.8


@given(data=st.data(), dtype=st.sampled_from(FLOAT_TYPES), layout=st.sampled_from(LAYOUTS))
def test_any_shape_type_and_layout(device, data, dtype, layout):
    groups, size = data.draw(st.integers(1, 40)), data.draw(st.integers(1, 50))
    top_groups = data.draw(st.integers(1, groups))
    top_k = data.draw(st.integers(1, min(32, top_groups * size)))
    wanted = data.draw(st.sets(st.sampled_from(["bias", "image", "hash"])))
    tensors = random_router_tensors(data.draw(st.integers(0, 20)), groups * size, top_k, wanted, device)
    tensors["logits"] = tensors["logits"].to(dtype)
    if "hash" in wanted and data.draw(st.booleans()):
        tensors["token_ids"] = tensors["token_ids"].int()
    check_routing(
        **{name: laid_out(tensor, layout) for name, tensor in tensors.items()},
        top_k=top_k,
        scoring=data.draw(st.sampled_from(SCORINGS)),
        normalize=data.draw(st.booleans()),
        scale=-2.5,
        num_groups=groups,
        top_groups=top_groups,
        group_score=data.draw(st.sampled_from(["max", "top2_sum"][:size])),
    )


@pytest.mark.parametrize("scoring", SCORINGS)
def test_scores_over_the_whole_range(device, scoring):
    logits = torch.linspace(-80, 80, 3200, device=device).view(100, 32)
    fixed = {"token_ids": torch.zeros(100, dtype=torch.int32), "hash_table": torch.arange(32, dtype=torch.int32)[None]}
    arguments = {name: tensor.to(device) for name, tensor in fixed.items()} | {"top_k": 32, "scoring": scoring}
    got = narrows.moe_route(logits, **arguments, normalize=False).topk_weights
    torch.testing.assert_close(got, expect_routing(logits, **arguments, normalize=False)[0].float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_ties_go_to_the_lower_group_and_expert(device, scoring):
    logits = torch.randint(3, (50, 140), device=device).float()
    logits[0], logits[1, 70:] = 0, -torch.inf
    assert check_routing(logits=logits, top_k=20, scoring=scoring, num_groups=35, top_groups=6) == 1


@pytest.mark.parametrize("groups", [{}, {"num_groups": 4, "top_groups": 2}])
@pytest.mark.parametrize("scoring", SCORINGS)
def test_a_row_of_nan_gets_different_experts_and_changes_no_other(device, scoring, groups):
    logits = torch.randn(5, 8, device=device)
    clean = narrows.moe_route(logits, top_k=4, scoring=scoring, **groups)
    logits[1], logits[2, 1:7], logits[3] = torch.nan, torch.nan, -torch.inf
    got = narrows.moe_route(logits, top_k=4, scoring=scoring, **groups)
    assert all(len(set(ids) & set(range(8))) == 4 for ids in got.topk_ids.tolist())
    for result, want in zip(got, clean, strict=True):
        assert_same(result[::4], want[::4])


def test_token_ids_are_compared_in_64_bits(device):
    tensors = random_router_tensors(3, 8, 2, "hash", device)
    tensors["token_ids"] = torch.tensor([2**32, -(2**63), 2**63 - 1], device=device)
    got = narrows.moe_route(**tensors, top_k=2)
    assert (got.topk_ids == -1).all()
    assert not got.topk_weights.any()


def test_rows_past_2_31_elements(device):
    assert check_routing(logits=far_apart(torch.randn(3, 64, device=device).half()), top_k=2) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": torch.ones(8)}, r"logits must be \[T, E\] with E from 1 to 2048, got \[8\]"),
        ({"logits": torch.ones(3, 2049)}, "with E from 1 to 2048"),
        ({"logits": torch.ones(3, 8, dtype=torch.int32)}, "logits must be float32, bfloat16 or float16, got int32"),
        ({"logits": [1.0]}, "logits must be a tensor, got list"),
        ({"top_k": 0}, "top_k must be .*1 to 8, got 0"),
        ({"top_k": 2**40}, "top_k must be .*1 to 8"),
        ({"top_k": 33, "logits": torch.ones(3, 64)}, "top_k must be .*1 to 32, got 33"),
        ({"top_k": 3, "num_groups": 4}, "top_k must be .*1 to 2, got 3"),
        ({"top_k": 2.0}, "top_k must be an integer"),
        ({"num_groups": 3}, "num_groups must divide the 8 experts, got 3"),
        ({"num_groups": 0}, "num_groups must divide"),
        ({"num_groups": 2, "top_groups": 3}, "top_groups must be .*1 to 2, got 3"),
        ({"num_groups": 8, "top_groups": 4}, "'top2_sum' needs two experts in a group"),
        ({"scoring": "relu"}, "scoring must be softmax, sigmoid or sqrt_softplus, got 'relu'"),
        ({"group_score": "sum"}, "group_score must be top2_sum or max, got 'sum'"),
        ({"scale": None}, "scale must be a number"),
        ({"bias": torch.ones(7)}, r"bias must have shape \[8\], got \[7\]"),
        ({"bias": torch.ones(8).half()}, "bias must be float32, got float16"),
        ({"image_bias": torch.ones(8)}, "go together, got only image_bias"),
        ({"image_bias": torch.ones(8), "image_mask": torch.ones(3)}, "image_mask must be bool, got float32"),
        ({"token_ids": torch.ones(3).int()}, "go together, got only token_ids"),
        (
            {"token_ids": torch.ones(3).int(), "hash_table": torch.ones(5, 3).int()},
            r"hash_table must have shape \[5, 2\]",
        ),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        narrows.moe_route(**{"logits": torch.ones(3, 8), "top_k": 2, **changes})
