"""Checkpoints of the benchmark's DeepSeek models with other sizes, and with the draft layer that each model ships."""

import copy

from benchmarks.engines.deepseek.models import CONFIGS, text_config, write_checkpoint

_GLM = {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa", "indexer_rope_interleave": True}
_DSPARK = {
    "dspark_block_size": 5,
    "dspark_noise_token_id": 2,
    "dspark_target_layer_ids": [5],
    "dspark_markov_rank": 256,
}
_OWN = {
    "v32": {"num_hidden_layers": 3, "first_k_dense_replace": 1},
    "glm": {**_GLM, "num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"], "index_n_heads": 32},
    "v4": {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4, 0]},
    "v41": {**_DSPARK, "compress_ratios": [0, 2, 2, 1, 1, 1, 0]},
}


def write(folder, name, device="cpu", **changes):
    """Returns the config."""
    config = copy.deepcopy(CONFIGS["v32" if name == "glm" else name])
    text_config(config).update({"num_nextn_predict_layers": 1} | _OWN[name] | changes)
    write_checkpoint(folder, config, device)
    return config
