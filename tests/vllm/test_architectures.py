"""Models whose names, loaders or files in vLLM differ from the usual."""

import json
from unittest import mock

import pytest
import torch
from ranks import loaded_model, logits
from safetensors.torch import save_file
from support import checkpoints as stored
from support.multimodal import multimodal_model
from support.tiny_models import relative_error, tiny_model
from test_models import IDS, TOLERANCE, float_logits
from transformers import AutoConfig, AutoModelForCausalLM
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

import narrows
from narrows.nn._module import schemes_in

SIZES = {"vocab_size": 258, "hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
TEXT_ONLY = {"limit_mm_per_prompt": {"image": 0, "video": 0}, "max_model_len": 128}


def from_sizes(family, **options):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | options)).eval()


def quantized_modules(folder, **options):
    with loaded_model(folder, **options) as model:
        names = (name for name, module in model.named_modules() if hasattr(module, "quant_method"))
        return [name for name in names if schemes_in(model.get_submodule(name))]


def test_minimaxs_experts_stay_quantized(groups, tmp_path):
    sizes = {"intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32}
    sizes["rotary_dim"] = 16
    model = from_sizes("minimax_m2", num_hidden_layers=1, scoring_func="sigmoid", use_routing_bias=True, **sizes)
    narrows.quantize_model(model, "w8a8_dynamic").save_pretrained(tmp_path)
    (names,) = groups[1](quantized_modules, tmp_path, max_model_len=128)
    assert any(".experts" in name for name in names)


def test_llama_4_under_modelopts_names_stays_quantized(groups, tmp_path):
    narrows.quantize_model(multimodal_model("llama4"), "w8a8_dynamic").save_pretrained(tmp_path)
    (want,) = groups[1](quantized_modules, tmp_path, **TEXT_ONLY)
    tensors = {name.removeprefix("language_model."): x.clone() for name, x in stored.stored_tensors(tmp_path).items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert want
    assert groups[1](quantized_modules, tmp_path, **TEXT_ONLY) == [want]


def experts_of_two_blocks(folder):
    """vLLM cannot pack float experts without its CPU kernels."""
    unpacked = mock.patch.object(UnquantizedFusedMoEMethod, "process_weights_after_loading")
    with unpacked, loaded_model(folder, max_model_len=128) as model:
        first, second = (block.feed_forward.experts.routed_experts for block in model.model.layers)
        return first.w2_weight.tolist(), schemes_in(second)


def test_llama_4_with_float_experts_before_quantized_ones(groups, tmp_path):
    model = tiny_model("llama4_text", attention_chunk_size=None)
    narrows.quantize_model(model, "w8a8_dynamic", skip=["*.0.*.experts"]).save_pretrained(tmp_path)
    floats = model.model.layers[0].feed_forward.experts.down_proj
    assert groups[1](experts_of_two_blocks, tmp_path) == [(floats.mT.tolist(), ["w8a8_dynamic"])]


def test_mamba_loads_where_ranks_share_its_one_group(groups, tmp_path):
    sizes = {"num_heads": 8, "head_dim": 32, "n_groups": 1, "state_size": 16}
    from_sizes("mamba2", num_hidden_layers=1, **sizes).save_pretrained(tmp_path)
    for names in groups[2](quantized_modules, tmp_path, max_model_len=128):
        assert names == ["backbone.layers.0.mixer.out_proj"]


def names_to_quantize(folder, names):
    with loaded_model(folder):
        config = get_current_vllm_config().quant_config
        return [name for name in names if config._recipe_for([name], 128)]


def test_the_towers_of_a_float_model_stay_float(groups, tmp_path):
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path)
    text = ["language_model.model.layers.0.mlp.down_proj", "thinker.model.layers.3.self_attn.qkv_proj"]
    towers = ["visual.blocks.0.attn.qkv", "vision_tower.encoder.layers.1.mlp.fc1", "audio_tower.layers.0.fc2", "mlp1.1"]
    assert groups[1](names_to_quantize, tmp_path, text + towers) == [text]


def add_mistrals_files(folder, tensors, **settings):
    sizes = {"dim": 128, "n_layers": 1, "head_dim": 32, "hidden_dim": 192, "n_heads": 4, "n_kv_heads": 2}
    others = {"norm_eps": 1e-6, "vocab_size": 258, "rope_theta": 1e4, "max_position_embeddings": 128}
    (folder / "params.json").write_text(json.dumps(sizes | others | settings))
    save_file(tensors, folder / "consolidated.safetensors")


def test_mistrals_own_format_loads_float_and_is_refused_quantized(groups, tmp_path):
    model = tiny_model("mistral", num_hidden_layers=1, head_dim=32)
    tensors = dict(model.state_dict())
    for layer in "qk":  # Its rotation pairs neighbouring channels.
        weight = tensors.pop(f"model.layers.0.self_attn.{layer}_proj.weight")
        tensors[f"layers.0.attention.w{layer}.weight"] = weight.view(-1, 2, 16, 128).transpose(1, 2).reshape(-1, 128)
    add_mistrals_files(tmp_path, tensors)
    assert groups[1](quantized_modules, tmp_path) != [[]]
    (got,) = groups[1](logits, tmp_path, IDS)
    assert relative_error(torch.tensor(got), float_logits(model)) < TOLERANCE

    (other := tmp_path / "fp8").mkdir()
    add_mistrals_files(other, tensors, quantization={"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"})
    with pytest.raises(ValueError, match="no quantized weights in Mistral's own format"):
        groups[1](quantized_modules, other)


def test_a_quantized_mistral_with_both_formats_needs_transformers_config(groups, tmp_path):
    model = narrows.quantize_model(multimodal_model("mistral3"), "w8a8_dynamic")
    model.save_pretrained(tmp_path)
    tower = {"hidden_size": 32, "num_channels": 3, "image_size": 16, "patch_size": 4, "intermediate_size": 32}
    tower |= {"num_hidden_layers": 1, "num_attention_heads": 2, "rope_theta": 1e4, "image_token_id": 10}
    add_mistrals_files(tmp_path, {"norm.weight": torch.ones(128)}, vision_encoder=tower)
    with pytest.raises(ValueError, match="add --config-format hf"):
        groups[1](quantized_modules, tmp_path, **TEXT_ONLY)
    assert groups[1](quantized_modules, tmp_path, config_format="hf", **TEXT_ONLY) != [[]]
