"""Which models these are, how their checkpoints name the layers, and what we cannot serve them with."""

import re
from typing import Any

import torch
from vllm import envs
from vllm.config.kernel import MEGA_MOE_BACKENDS
from vllm.platforms import current_platform

V32, V4, V41 = "v32", "v4", "v41"
FP8_CACHE, FP4_CACHE = "fp8_ds_mla", "nvfp4_ds_mla"
# By architecture, those of the draft models included.
_FAMILIES = {
    **dict.fromkeys(("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV32MTPModel"), V32),
    **dict.fromkeys(("DeepseekV4ForCausalLM", "DeepseekV4ForConditionalGeneration"), V4),
    **dict.fromkeys(("DeepSeekV4MTPModel", "DSparkDraftModel"), V4),
    **dict.fromkeys(("DeepseekV41ForCausalLM", "DSparkV41DraftModel"), V41),
}
_PROJECTIONS = {".w1": ".gate_proj", ".w2": ".down_proj", ".w3": ".up_proj"}
_CACHE_TYPES = {
    V32: ("auto", "bfloat16", "fp8", "fp8_e4m3", FP8_CACHE),
    V4: ("auto", "fp8", "fp8_e4m3", FP8_CACHE),
    V41: ("auto", "fp8", FP8_CACHE, FP4_CACHE),
}


def family_of(hf_config: Any) -> str | None:
    names = getattr(hf_config, "architectures", None) or ()
    return next((_FAMILIES[name] for name in names if name in _FAMILIES), None)


def common_name(name: str, layers: int) -> str:
    """One spelling for a module of a checkpoint and of vLLM's model, which numbers draft layers after `layers`."""
    name = re.sub(r"^(.*\.)?mtp\.(\d+)\.", lambda match: f"layers.{layers + int(match[2])}.", name)
    name = re.sub(r"^.*?\blayers\.", "layers.", name).replace(".mtp_block.", ".")
    return re.sub(r"\.w[123]$", lambda match: _PROJECTIONS[match[0]], name)


def refuse_for_weights(family: str, config: Any) -> None:
    """What rules out our linear layers or experts."""
    extras = config.additional_config if isinstance(config.additional_config, dict) else {}
    given = {
        f"--moe-backend {config.kernel_config.moe_backend}": config.kernel_config.moe_backend in MEGA_MOE_BACKENDS,
        "the decode_backend latency_specialized": extras.get("decode_backend", "auto") != "auto",
        "--enable-eplb": config.parallel_config.enable_eplb,
        "--enable-lora": family != V32 and config.lora_config is not None,
        "VLLM_BATCH_INVARIANT, since vLLM's hyper-connection kernels depend on the batch": (
            family != V32 and envs.VLLM_BATCH_INVARIANT
        ),
    }
    _refuse(config, given, "")


def refuse_for_attention(family: str, config: Any) -> None:
    parallel, attention, cache_type = config.parallel_config, config.attention_config, config.cache_config.cache_dtype
    given = {
        "a device other than a Hopper GPU": not current_platform.is_device_capability_family(90),
        f"--dtype {config.model_config.dtype}".replace("torch.", ""): config.model_config.dtype != torch.bfloat16,
        f"--kv-cache-dtype {cache_type}": cache_type not in _CACHE_TYPES[family],
        "--attention-backend": attention.backend is not None,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "microbatches (--enable-dbo, --ubatch-size)": parallel.use_ubatching,
        "hisparse_config": attention.hisparse_config is not None,
        "the sparse_mla_shard_q_mode fuse_sp": attention.sparse_mla_shard_q_mode == "fuse_sp",
        # A connector may load a layer's cache only after our indexer has read it.
        "--kv-transfer-config": family == V32 and config.kv_transfer_config is not None,
    }
    _refuse(config, given, """; the option "sparse_attention": false keeps vLLM's own indexer and attention""")


def _refuse(config: Any, given: dict[str, bool], advice: str) -> None:
    if names := [name for name, is_given in given.items() if is_given]:
        model = config.model_config.hf_config.architectures[0]
        raise ValueError(f"narrows cannot serve {model} with {', nor with '.join(names)}{advice}")
