"""mla_preprocess, indexer_topk and sparse_mla in a chain, against transformers' DeepSeek V3.2 attention layer."""

import pytest
import torch
from transformers import DeepseekV32Config, DynamicCache
from transformers.models.deepseek_v32 import modeling_deepseek_v32
from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32Attention, DeepseekV32RotaryEmbedding

import narrows

TOPK = 64
SEQUENCES = 2
PREFILL = 4 * TOPK + 13
DECODE_STEPS = 5
PAGE = 16
PAGES = (PREFILL + DECODE_STEPS) // PAGE + 1


def random_layer(device):
    """In float32, with weights that bfloat16 holds, and that keep the size of their inputs."""
    config = DeepseekV32Config(
        hidden_size=256,
        q_lora_rank=192,
        num_attention_heads=8,
        num_key_value_heads=8,
        num_hidden_layers=1,
        index_topk=TOPK,
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 40.0,
            "original_max_position_embeddings": 4096,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
        attn_implementation="eager",
    )
    layer = DeepseekV32Attention(config, 0).requires_grad_(False)
    for name, weight in layer.named_parameters():
        noise = torch.randn_like(weight)
        weight.copy_(
            (noise / weight.shape[1] ** 0.5 if weight.ndim == 2 else noise / 4 + name.endswith("weight")).bfloat16()
        )
    return layer.to(device)


class Chain:
    """The layer as an engine runs it, on paged caches."""

    def __init__(self, layer, key_format):
        self.layer, self.key_format = layer, key_format
        device = layer.o_proj.weight.device
        parts = [torch.cat([layer.q_a_proj.weight, layer.kv_a_proj_with_mqa.weight]), layer.q_a_layernorm.weight]
        parts += [layer.q_b_proj.weight, layer.kv_a_layernorm.weight, layer.kv_b_proj.weight]
        self.weights = narrows.MlaWeights(*(part.bfloat16() for part in parts), num_heads=layer.num_heads)
        self.table = torch.randperm(SEQUENCES * PAGES, dtype=torch.int32, device=device).view(SEQUENCES, PAGES)
        self.kv = torch.full((SEQUENCES * PAGES, PAGE, 576), torch.nan, dtype=torch.bfloat16, device=device)
        self.keys = self.kv.new_empty(
            (*self.kv.shape[:2], 128), dtype=torch.int8 if key_format == "int8" else torch.float8_e4m3fn
        )
        self.key_scales = self.kv.new_full(self.kv.shape[:2], torch.nan, dtype=torch.float32)

    def __call__(self, hidden, positions, cos, sin):
        """The output for `hidden` `[B, S, D]`, and the tokens that each row selected."""
        rows = hidden.shape[:2]
        slots = (self.table[:, positions // PAGE] * PAGE + positions % PAGE).flatten()
        paged = {"block_table": self.table, "seq_lens": (positions[-1:] + 1).int().expand(SEQUENCES)}
        hidden, cos, sin = (tensor.flatten(0, 1) for tensor in (hidden, cos, sin))
        q, _, q_down = narrows.mla_preprocess(
            hidden.bfloat16(), self.weights, cos, sin, slots, self.kv, return_q_down=True
        )

        indexer, rotation = self.layer.indexer, {"cos": cos[:, :32], "sin": sin[:, :32], "interleaved": False}
        # This indexer rotates the first half of a head, and narrows the last. Swapping them changes no score.
        keys = indexer.k_norm(indexer.wk(hidden)).roll(64, -1)
        narrows.write_cache(keys, self.keys, slots, self.key_scales, format=self.key_format, **rotation)
        index_q = narrows.rope(indexer.wq_b(q_down.float()).unflatten(1, (-1, 128)).roll(64, -1), **rotation)
        codes, scales = narrows.quantize(index_q.unflatten(0, rows), self.key_format)
        head_weights = indexer.weights_proj(hidden).unflatten(0, rows)
        indices = narrows.indexer_topk(
            codes, self.keys, head_weights, scales, self.key_scales, topk=TOPK, **paged
        ).indices

        latent = narrows.sparse_mla(
            q.unflatten(0, rows), self.kv, softmax_scale=self.layer.scaling, indices=indices, **paged
        ).out
        value_up = self.layer.kv_b_proj.weight.unflatten(0, (self.layer.num_heads, -1))[
            :, self.layer.qk_nope_head_dim :
        ]
        return self.layer.o_proj(torch.einsum("bshl,hvl->bshv", latent.float(), value_up).flatten(2)), indices


def run_with_selection(layer, indices, *arguments):
    """The layer's output if its indexer returns `indices`, and what it would have returned."""
    own = []

    def replace(_module, _arguments, selection):
        own.append(selection)
        return torch.where(indices < 0, indices[..., :1], indices)  # A mask has no place for -1.

    with layer.indexer.register_forward_hook(replace):
        return layer(*arguments)[0], own[0]


@pytest.mark.parametrize("key_format", ["fp8", "int8"])
def test_prefill_and_decode_agree_with_transformers(device, key_format):
    layer = random_layer(device)
    chain, cache = Chain(layer, key_format), DynamicCache(config=layer.config)
    rotary = DeepseekV32RotaryEmbedding(layer.config).to(device)
    shared = []
    for positions in torch.arange(PREFILL + DECODE_STEPS, device=device).split([PREFILL] + [1] * DECODE_STEPS):
        hidden = torch.randn(SEQUENCES, len(positions), layer.hidden_size, device=device).bfloat16().float()
        cos, sin = rotary(hidden, positions.expand(SEQUENCES, -1))
        got, indices = chain(hidden, positions, cos, sin)

        is_future = torch.arange(int(positions[-1]) + 1, device=device) > positions[:, None]
        mask = torch.where(is_future, torch.finfo(hidden.dtype).min, 0).expand(SEQUENCES, 1, -1, -1)
        if hasattr(modeling_deepseek_v32, "prepare_indexer_keys"):  # Newer releases take running counts of tokens.
            mask = torch.arange(int(positions[-1]) + 2, device=device).expand(SEQUENCES, -1)
        want, theirs = run_with_selection(layer, indices, hidden, (cos, sin), mask, cache)
        assert ((got - want).norm(dim=-1) <= 2e-2 * want.norm(dim=-1)).all()

        # In a short context nearly every token is selected, which would hide a mistake.
        is_long = positions >= 4 * TOPK
        shared.append((indices[:, is_long, :, None] == theirs[:, is_long, None]).any(-2).float())
    assert shared[0].mean() >= 0.95
    assert torch.cat(shared[1:]).mean() >= 0.95
