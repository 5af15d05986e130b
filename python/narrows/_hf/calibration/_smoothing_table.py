"""Where each architecture lets a factor for each channel move from a layer's input into what produces it."""

from typing import NamedTuple


class Rule(NamedTuple):
    """Only the `targets` read these channels of `source`, and linearly. Names are relative to a decoder block."""

    # A norm, or a linear layer whose last rows give the channels.
    source: str
    targets: tuple[str, ...]
    # What a norm adds to its weight.
    offset: float = 0.0


def _up_to_down(mlp: str, up: str = "up_proj") -> Rule:
    return Rule(f"{mlp}.{up}", (f"{mlp}.down_proj",))


_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
_LINEAR = (Rule("self_attn.v_proj", ("self_attn.o_proj",)), _up_to_down("mlp"))
_MLP_NORM = Rule("post_attention_layernorm", _GATE_UP)
_LLAMA = (Rule("input_layernorm", _QKV), _MLP_NORM, *_LINEAR)
_GEMMA2 = (Rule("input_layernorm", _QKV, 1.0), Rule("pre_feedforward_layernorm", _GATE_UP, 1.0), *_LINEAR)
_DEEPSEEK = (_MLP_NORM, _up_to_down("mlp"), _up_to_down("mlp.shared_experts"))

# By the model_type of a text decoder. A rule whose layers a block lacks does not apply, so the norm before a router
# stays as it is. A test applies every rule, and fails if that changes the logits.
RULES: dict[str, tuple[Rule, ...]] = {
    **dict.fromkeys(
        ("granite", "llama", "ministral", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "smollm3"), _LLAMA
    ),
    **dict.fromkeys(("deepseek_v3", "deepseek_v32"), _DEEPSEEK),
    **dict.fromkeys(("gemma2", "gemma3_text"), _GEMMA2),
    **dict.fromkeys(("olmo2", "olmo3"), _LINEAR),
    "gemma": (Rule("input_layernorm", _QKV, 1.0), _MLP_NORM._replace(offset=1.0), *_LINEAR),
    "glm4_moe": (*_LLAMA, _up_to_down("mlp.shared_experts")),
    "phi3": (
        Rule("input_layernorm", ("self_attn.qkv_proj",)),
        Rule("self_attn.qkv_proj", ("self_attn.o_proj",)),
        Rule("post_attention_layernorm", ("mlp.gate_up_proj",)),
        _up_to_down("mlp", "gate_up_proj"),
    ),
    "qwen2_moe": (*_LLAMA, _up_to_down("mlp.shared_expert")),
}
