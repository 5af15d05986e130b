"""The router and the hyper-connections, against transformers' DeepSeek V4 modules on random weights."""

import pytest
import torch
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek

import narrows

TOKENS, STREAMS, WIDTH, VOCABULARY = 37, 4, 256, 50
CONFIG = deepseek.DeepseekV4Config(hidden_size=WIDTH, vocab_size=VOCABULARY, hc_mult=STREAMS)
OPTIONS = {"sinkhorn_iters": CONFIG.hc_sinkhorn_iters, "norm_eps": CONFIG.rms_norm_eps, "eps": CONFIG.hc_eps}
# Relative. A GPU multiplies by the weight in TF32.
ERROR = {"cpu": 1e-5, "cuda": 1e-3}


def randomized(module, device):
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(std=parameter.shape[1] ** -0.5 if parameter.ndim == 2 else 1)
    return module.to(device)


def assert_close(got, want):
    assert got.shape == want.shape
    assert (got - want).norm() < ERROR[got.device.type] * want.norm()


def pre(connection, residual):
    return narrows.hc_pre(residual, connection.fn, connection.scale, connection.base, **OPTIONS)


def test_hc_pre(device):
    connection = randomized(deepseek.DeepseekV4HyperConnection(CONFIG), device)
    residual = torch.randn(TOKENS, STREAMS, WIDTH, device=device)
    mix = pre(connection, residual)
    for got, want in zip((mix.post, mix.comb, mix.hidden), connection(residual[None]), strict=True):
        assert_close(got, want[0])


class Sublayer(torch.nn.Linear):
    """Stands in for the experts, which are passed `input_ids`, and for attention, which returns a pair."""

    def forward(self, hidden_states, **options):
        y = super().forward(hidden_states)
        return y if "input_ids" in options else (y, None)


def test_a_decoder_layers_streams(device):
    """transformers has the formula of hc_post in its layer alone."""
    with torch.device("meta"):
        layer = deepseek.DeepseekV4DecoderLayer(CONFIG, 0)
    layer.self_attn, layer.mlp = Sublayer(WIDTH, WIDTH), Sublayer(WIDTH, WIDTH)
    layer = randomized(layer.to_empty(device="cpu"), device)
    residual = torch.randn(TOKENS, STREAMS, WIDTH, device=device)
    want = layer(residual[None])[0]
    for connection, norm, sublayer in [
        (layer.attn_hc, layer.input_layernorm, layer.self_attn),
        (layer.ffn_hc, layer.post_attention_layernorm, layer.mlp),
    ]:
        mix = pre(connection, residual)
        residual = narrows.hc_post(sublayer(norm(mix.hidden), input_ids=None), residual, mix.post, mix.comb)
    assert_close(residual, want)


def test_the_last_collapse_is_hc_pre_with_padded_parameters(device):
    head = randomized(deepseek.DeepseekV4HyperHead(CONFIG), device)
    residual = torch.randn(TOKENS, STREAMS, WIDTH, device=device)
    pad = torch.nn.functional.pad
    parameters = pad(head.hc_fn, (0, 0, 0, 20)), pad(head.hc_scale, (0, 2)), pad(head.hc_base, (0, 20))
    assert_close(narrows.hc_pre(residual, *parameters, **OPTIONS).hidden, head(residual[None])[0])


@pytest.mark.parametrize("hashed", [False, True])
def test_router(device, hashed):
    hidden = torch.randn(TOKENS, WIDTH, device=device)
    if hashed:
        router = randomized(deepseek.DeepseekV4HashRouter(CONFIG), device)
        router.tid2eid.copy_(torch.rand(VOCABULARY, router.num_experts).topk(router.top_k).indices)
        token_ids = torch.randint(VOCABULARY, (TOKENS,), device=device)
        logits, weights, ids = router(hidden, token_ids)
        choice = {"token_ids": token_ids, "hash_table": router.tid2eid.int()}
    else:
        router = randomized(deepseek.DeepseekV4TopKRouter(CONFIG), device)
        choice = {"bias": router.e_score_correction_bias.normal_(std=0.3)}
        logits, weights, ids = router(hidden)
    got = narrows.moe_route(
        logits, **choice, top_k=router.top_k, scoring="sqrt_softplus", scale=CONFIG.routed_scaling_factor
    )
    # transformers leaves the order of a token's experts open.
    ours, theirs = got.topk_ids.long().sort(), ids.sort()
    assert torch.equal(ours.values, theirs.values)
    torch.testing.assert_close(got.topk_weights.gather(1, ours.indices), weights.gather(1, theirs.indices))
