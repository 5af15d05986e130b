"""A decode step that calls a model's layers itself, so that no kernel of torch's breaks the chain of PDL launches.

transformers' own step would build a mask and the rotation's angles, and spend several kernels on each attention.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from narrows._hf import _fused_group
from narrows._hf._fused_block import NormKind, add, can_fuse_norm, norm_linear
from narrows._hf._fused_group import activation_of, gated_down, shared_layers
from narrows._hf.generation._compile import compiled
from narrows._hf.generation._cuda_graph import time_steps
from narrows._hf.generation._plain_decoder import head_norms, head_width, is_plain_decoder
from narrows._hf.generation._static_cache import StaticLayer
from narrows._ops.linear import accepts_quantized, linear
from narrows._ops.quantize import quantize
from narrows._ops.schemes import SCHEMES
from narrows.nn._fused_linear import fused_bias
from narrows.nn._linear import Linear

_HEAD_WIDTHS = (16, 32, 64, 128)


def has_direct_step(model: Any, length: int) -> bool:
    """For a model without hooks, and a cache of `length` tokens."""
    if not is_plain_decoder(model) or not _fused_group.has_fused_kernels(model.get_decoder().norm.weight):
        return False
    return head_width(model) in _HEAD_WIDTHS and (getattr(model.config, "sliding_window", None) or length) >= length


class DirectStep:
    """Where narrows' operators serve a whole half of a block, that half is not compiled."""

    def __init__(self, model: Any, cache: Sequence[StaticLayer], length: int) -> None:
        from narrows._hf.generation._decode_attention import OVERLAPS, decode_attention

        self._attend: Callable[..., Tensor] = decode_attention
        self._cache, self._overlaps = cache, list(OVERLAPS)
        self._decoder, self._head = model.get_decoder(), model.get_output_embeddings()
        self._norm_kind = NormKind.of(self._decoder.norm)
        like = self._decoder.norm.weight
        angles = self._decoder.rotary_emb(like, torch.arange(length, device=like.device)[None])
        self._angles = [table[0].contiguous() for table in angles]
        self._biases = [fused_bias(shared_layers(block.self_attn)) for block in self._decoder.layers]

    def __call__(self, tokens: Tensor, position: Tensor) -> Tensor:
        """Puts the `[B, 1]` tokens at `position`, and returns the `[B, V]` logits of the next ones.

        The first call cannot be captured.
        """
        if tokens.is_cuda and len(self._overlaps) > 1:
            # A GEMM that starts early gets whichever SMs are free, which can cost it more than the early start gains.
            # That depends on the layers' shapes and on the GPU, so the first call tries each way.
            times = time_steps([functools.partial(self._run, tokens, position, each) for each in self._overlaps])
            self._overlaps = [self._overlaps[times.index(min(times))]]
        return self._run(tokens, position, self._overlaps[0])

    def _run(self, tokens: Tensor, position: Tensor, overlap: object) -> Tensor:
        x, residual = self._decoder.embed_tokens(tokens), None
        for block, layer, bias in zip(self._decoder.layers, self._cache, self._biases, strict=True):
            qkv, residual = _project(block, bias, x, residual)
            attention = block.self_attn
            norms = [norm.weight for norm in head_norms(attention)]
            options = (attention.scaling, (*norms, attention.q_norm.variance_epsilon) if norms else None, overlap)
            attended = self._attend(qkv[:, 0], layer.keys, layer.values, position, *self._angles, *options)
            finish: Callable[..., Any] = _finish if block._fuses_mlp(x, residual) else compiled(_finish)
            x, residual = finish(block, attended[:, None], residual)
        return self._logits(x, residual)[:, 0]

    def _logits(self, x: Tensor, residual: Tensor | None) -> Tensor:
        norm, kind, head = self._decoder.norm, self._norm_kind, self._head
        if kind is not None and can_fuse_norm(norm, kind, head, x, residual):
            return norm_linear(norm, kind, head, head.bias, x, residual)[0]
        normalized = nn.functional.rms_norm(add(x, residual), norm.weight.shape, norm.weight, norm.variance_epsilon)
        logits: Tensor = head(normalized)
        return logits


def _project(block: Any, bias: Tensor | None, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    """The fused q, k and v, and the block's input."""
    norm, kind, layer = block.input_layernorm, block._norms["input_layernorm"], block.self_attn.q_proj
    if can_fuse_norm(norm, kind, layer, x, residual):
        return norm_linear(norm, kind, layer, bias, x, residual)[:2]
    # Zeros let the first block share the others' code.
    return compiled(_project_plainly)(norm, layer, bias, x, torch.zeros_like(x) if residual is None else residual)  # type: ignore[no-any-return]


def _project_plainly(norm: Any, layer: Any, bias: Tensor | None, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    residual = residual + x
    return layer._multiply(norm(residual), bias), residual


def _finish(block: Any, attended: Tensor, residual: Tensor) -> Any:
    return block._feed_forward(_project_out(block.self_attn.o_proj, attended), residual, _gated_down)


def _project_out(layer: Any, attended: Tensor) -> Tensor:
    """Given floats, four-bit weights would take the GEMV, which cannot prefetch them while the attention runs."""
    scheme = SCHEMES[layer.weight.scheme] if type(layer) is Linear and accepts_quantized(layer.weight) else None
    if scheme is None or scheme.weight_bits != 4 or scheme.activation_type is None:
        projected: Tensor = layer(attended)
        return projected
    return linear(quantize(attended, scheme.activation_type), layer.weight, layer.bias, out_dtype=attended.dtype)


def _gated_down(mlp: Any, gate_up: Tensor) -> Tensor:
    """As `gated_down`, which for a layer that takes floats would run two kernels of torch's."""
    down = mlp.down_proj
    if accepts_quantized(down.weight) or activation_of(mlp) != "silu" or not gate_up.is_cuda:
        return gated_down(mlp, gate_up)
    from narrows._hf.generation._silu_and_mul import silu_and_mul

    return linear(silu_and_mul(gate_up), down.weight, down.bias)
