"""Hands a transformers model's blocks to the C++ `decoder_blocks`, if that computes what they do."""

from typing import Any

import torch

from narrows._hf._fused_group import activation_of, is_plain_mlp, shared_layers
from narrows._hf._hooks import is_stock
from narrows._hf._mixin import original_class
from narrows._hf.generation._plain_decoder import head_norms, head_width, is_plain_decoder, is_plain_norm
from narrows._ops.decoder import Block, DecoderBlocks, Projection, Router
from narrows.nn._experts import Experts
from narrows.nn._fused_linear import fused_bias
from narrows.nn._linear import Linear

_HEAD_WIDTHS = range(16, 513, 16)
# Their attentions have no `sliding_window` of their own.
_CONFIG_WINDOW_MODELS = ("mistral", "mixtral")
_MIXTURES = ("MixtralSparseMoeBlock", "Qwen3MoeSparseMoeBlock")

# The gate and up projections, the down projection, any router, and the activation.
_Mlp = tuple[Projection, Projection, Router | None, str]


def cpu_blocks(model: Any) -> DecoderBlocks | None:
    """For a model without hooks. Its activations must be float32, as those of the C++ blocks are."""
    if model.training or not is_plain_decoder(model) or head_width(model) not in _HEAD_WIDTHS:
        return None
    if any(each.device.type != "cpu" or each.dtype != torch.float32 for each in model.parameters()):
        return None
    config, blocks, options = model.config, [], set()
    window = config.sliding_window if config.model_type in _CONFIG_WINDOW_MODELS else None
    for layer in model.get_decoder().layers[: config.num_hidden_layers]:
        attention, norms = layer.self_attn, [layer.input_layernorm, layer.post_attention_layernorm]
        qkv, out = _projection(shared_layers(attention)), _projection([attention.o_proj])
        mlp = _mixture(layer.mlp) if original_class(layer.mlp).__name__ in _MIXTURES else _dense(layer.mlp)
        if qkv is None or out is None or mlp is None or not all(map(is_plain_norm, norms)):
            return None
        gate_up, down, router, activation = mlp
        q_norm, k_norm = [norm.weight for norm in head_norms(attention)] or (None, None)
        own_window = getattr(attention, "sliding_window", window)
        blocks.append(
            Block(norms[0].weight, norms[1].weight, qkv, out, gate_up, down, router, q_norm, k_norm, own_window)
        )
        options |= {(norm.variance_epsilon, attention.scaling, activation) for norm in norms + head_norms(attention)}
    if len(options) != 1:
        return None
    ((eps, scale, activation),) = options
    return DecoderBlocks(blocks, eps=eps, softmax_scale=scale, activation=activation)


def _projection(layers: list[Any]) -> Projection | None:
    """Of one layer, or of all those that share a matrix."""
    if not layers or any(type(layer) is not Linear for layer in layers):
        return None
    weight = layers[0].weight if len(layers) == 1 else layers[0]._matrix
    return Projection(weight, fused_bias(layers))


def _dense(mlp: Any) -> _Mlp | None:
    gate_up = _projection(shared_layers(mlp))
    if gate_up is None or not is_plain_mlp(mlp) or (down := _projection([mlp.down_proj])) is None:
        return None
    return gate_up, down, None, activation_of(mlp)


def _mixture(mlp: Any) -> _Mlp | None:
    gate, experts = mlp.gate, mlp.experts
    if type(experts) is not Experts or experts.swiglu_limit is not None or experts.weights_on_input:
        return None
    if not all(is_stock(original_class(module).forward) for module in (mlp, gate)):
        return None
    router = Router(gate.weight, gate.top_k, bool(getattr(gate, "norm_topk_prob", True)))
    gate_up, down = (
        Projection(experts.gate_up_proj, experts.gate_up_bias),
        Projection(experts.down_proj, experts.down_bias),
    )
    return gate_up, down, router, experts.activation
