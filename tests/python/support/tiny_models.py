"""Small random transformers models and a tokenizer for them."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SCHEMES = ["w8a8_dynamic", "w4a8_dynamic", "fp8_per_tensor", "fp8_per_channel", "fp8_block"]
VOCABULARY = 258

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}
_GATED = {"intermediate_size": 192, "num_key_value_heads": 2}
_ROUTED = {**_GATED, "num_experts_per_tok": 2}
_FAMILIES = {
    "llama": _GATED,
    "mistral": _GATED,
    "qwen2": {**_GATED, "tie_word_embeddings": True},
    "qwen3": {**_GATED, "head_dim": 32},
    "gemma2": {**_GATED, "head_dim": 32, "final_logit_softcapping": 0.5},
    "gpt2": {},
    "falcon": {},
    "opt": {"ffn_dim": 192, "word_embed_proj_dim": 64},
    "qwen2_moe": {**_ROUTED, "num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    "qwen3_moe": {**_ROUTED, "num_experts": 4, "moe_intermediate_size": 64, "head_dim": 32, "norm_topk_prob": True},
    # Their checkpoints call an expert's layers w1, w3 and w2, or hold all the experts in one tensor.
    "mixtral": {**_ROUTED, "num_local_experts": 3},
    "granitemoe": {**_ROUTED, "num_local_experts": 3},
    "gpt_oss": {**_ROUTED, "num_local_experts": 4, "head_dim": 32},
    "llama4_text": {**_GATED, "num_local_experts": 2, "intermediate_size_mlp": 64, "head_dim": 32},
    # Its checkpoints hold fused layers, which transformers splits.
    "hrm_text": {"intermediate_size": 192, "head_dim": 32, "H_cycles": 1, "L_cycles": 1},
    "deepseek_v3": {
        "intermediate_size": 192,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "q_lora_rank": 64,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    # Its output head is named `decoder`.
    "modernbert-decoder": {"intermediate_size": 192, "pad_token_id": 0, "cls_token_id": 256, "sep_token_id": 257},
    "mamba": {},
    # Its blocks share their attention and MLP weights.
    "zamba2": {"layers_block_type": ["hybrid", "hybrid"], "chunk_size": 8},
}


def tiny_model(family="llama", **options):
    config = transformers.AutoConfig.for_model(family, **{**_COMMON, **_FAMILIES[family], **options})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith((".bias", "_proj_bias")):  # They start at zero, where dropping one would not show.
            torch.nn.init.normal_(parameter, std=0.05)
    return model


def with_varied_norms(model):
    """Their weights start alike, where a mix-up would not show."""
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            parameter.data += torch.rand_like(parameter) - 0.5
    return model


def byte_tokenizer(**options):
    """One token a byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", **options
    )


def logits(model, length=24):
    """For the same tokens on every call."""
    ids = torch.randint(256, (2, length), generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        return model(ids.to(model.device)).logits.float().cpu()


def relative_error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()
