"""Every entry of the tables of fused classes still applies in the installed transformers."""

import pytest
import torch
import transformers
from support.tiny_models import relative_error, with_varied_norms

import narrows
from narrows._hf import _fused_block
from narrows._hf._fused_group import Fused
from narrows._hf._fusion_table import FUSED_CLASSES, PRE_NORM_DECODERS
from narrows.nn import _fused_linear

# An architecture takes those of these that its config has.
SIZES = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input", "hidden_size", "word_embed_proj_dim"], 64),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size", "ffn_dim"], 32),
    **dict.fromkeys(["intermediate_size_mlp", "shared_intermediate_size", "q_lora_rank", "kv_lora_rank"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 2),
    **dict.fromkeys(["num_experts_per_tok", "num_experts_per_token", "moe_k", "n_group", "topk_group"], 1),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_hidden_layers"], 2),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
    "head_dim": 32,
}
FULL = {"layer_types": ["full_attention"] * 2}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 4}
DENSE_FIRST = {"mlp_only_layers": [0]}
OPTIONS = {
    "bamba": MAMBA | {"attn_layer_indices": [0, 1]},
    "deepseek_v3": {"head_dim": 64},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": FULL | {"num_kv_shared_layers": 0},
    "glm4v_text": MROPE,
    "glm4v_moe_text": {"rope_parameters": MROPE["rope_parameters"] | {"partial_rotary_factor": 1.0}},
    "gptj": {"rotary_dim": 8},
    "granitemoehybrid": MAMBA | FULL,
    "jamba": {"attn_layer_period": 1, "attn_layer_offset": 0},
    "lfm2_moe": FULL,
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "mistral4": {"head_dim": 128},
    "qwen2_5_vl_text": MROPE,
    "qwen2_vl_text": MROPE,
    "qwen3_5_text": FULL,
    "qwen3_5_moe_text": FULL,
    "qwen3_moe": DENSE_FIRST,
    "qwen3_next": FULL,
    "qwen3_vl_moe_text": DENSE_FIRST,
}
# Their MLPs compute more than down_proj(act_fn(gate_proj(x)) * up_proj(x)), or have other names in it.
OTHER_MLPS = {"deepseek_v4", "falcon_h1", "gemma3n_text", "llama4_text", "seed_oss"}


def build(model_type):
    default = transformers.AutoConfig.for_model(model_type)
    known = default.to_dict().keys() | default.attribute_map.keys()
    sizes = {name: size for name, size in SIZES.items() if name in known}
    config = type(default)(**sizes | OPTIONS.get(model_type, {}))
    if type(config) in transformers.MODEL_MAPPING:
        return transformers.AutoModel.from_config(config).eval()
    return getattr(transformers, type(config).__name__.replace("Config", "Model"))(config).eval()


@pytest.mark.filterwarnings("ignore:narrows cannot quantize")
@pytest.mark.parametrize("model_type", FUSED_CLASSES)
def test_each_class_is_fused_and_its_layers_share_one_gemm(model_type, monkeypatch):
    model = narrows.quantize_model(build(model_type), "w8a8_dynamic")
    fused = [module for module in model.modules() if isinstance(module, Fused)]
    assert {type(module).__name__ for module in fused} == set(FUSED_CLASSES[model_type])
    for module in fused:
        if "gate_proj" in module._fused.layers:
            assert (module._fused.gated_mlp is None) == (model_type in OTHER_MLPS)

    shared, forward = [], _fused_linear.Projection.forward

    def watched(layer, x):
        if layer._rows is not None:
            shared.append(getattr(x, _fused_linear._SHARED_OUTPUT, None) is not None)
        return forward(layer, x)

    monkeypatch.setattr(_fused_linear.Projection, "forward", watched)
    with torch.no_grad():
        model(input_ids=torch.tensor([[3, 4, 5]]), use_cache=False)
    assert shared
    assert all(shared)


@pytest.mark.filterwarnings("ignore:narrows cannot quantize")
@pytest.mark.parametrize("model_type", PRE_NORM_DECODERS)
@torch.no_grad()
def test_each_decoder_fuses_its_norms_across_its_blocks(model_type, monkeypatch, fused_anywhere, unfused):
    model, adds_residual = narrows.quantize_model(with_varied_norms(build(model_type)), "w8a8_dynamic"), {}

    def watched(x, weight, scheme, residual, **options):
        adds_residual[weight] = residual is not None
        return narrows.rms_norm_quantize(x, weight, scheme, residual, **options)

    monkeypatch.setattr(_fused_block, "rms_norm_quantize", watched)
    ids = torch.tensor([[3, 4, 5]])
    assert relative_error(model(input_ids=ids)[0], unfused(model, input_ids=ids)[0]) < 2e-3
    assert [adds_residual[block.input_layernorm.weight] for block in model.layers] == [False, True]
    for block in model.layers:
        is_dense = isinstance(block.mlp, Fused) and model_type not in OTHER_MLPS
        assert (block.post_attention_layernorm.weight in adds_residual) == is_dense
