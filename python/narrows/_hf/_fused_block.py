"""Runs pre-norm decoder blocks on the operators that fuse a residual add and an RMSNorm with a GEMM's quantization.

A block's last add belongs to the next block's first norm, so inside a decoder the blocks hand on its two terms. Each
shortcut checks on every call that it computes what the modules would, and that no hook would miss its call.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from narrows._hf import _fused_group
from narrows._hf._fused_group import gated_down, is_plain_mlp, shared_layers
from narrows._hf._hooks import is_hooked, is_stock
from narrows._hf._mixin import Mixin, mix_in, original_class
from narrows._ops.fused_quantize import rms_norm_quantize
from narrows._ops.linear import accepts_quantized, linear
from narrows.nn._fused_linear import attach_output, detach_output, fused_bias
from narrows.nn._linear import Linear

_NORMS = ("input_layernorm", "post_attention_layernorm")
_CHILDREN = {*_NORMS, "self_attn", "mlp"}
# For a layer that takes floats. One kernel with a prefetch is worth writing codes that nothing reads.
_UNUSED_CODES = "w8a8_dynamic"


class NormKind(NamedTuple):
    """What a class of RMSNorm computes, as long as it has this `forward`."""

    forward: Callable[..., Any]
    eps_name: str
    weight_offset: float

    @staticmethod
    def of(norm: Any) -> NormKind | None:
        """Tries the class on a row that is small enough for its epsilon to show."""
        forward, eps_name = type(norm).forward, "eps" if hasattr(norm, "eps") else "variance_epsilon"
        if not type(norm).__name__.endswith("RMSNorm") or norm._parameters.keys() != {"weight"}:
            return None
        if not is_stock(forward) or not (eps := getattr(norm, eps_name, None)):
            return None
        weight = torch.tensor([0.5, -2, 3, 1], dtype=torch.float32, device="cpu")
        x, twin = weight.flip(0) * eps**0.5, copy.copy(norm)
        vars(twin)["_parameters"] = {"weight": weight}
        result = forward(twin, x)
        for offset in (0.0, 1.0):
            if torch.allclose(result, nn.functional.rms_norm(x, x.shape, weight + offset, eps)):
                return NormKind(forward, eps_name, offset)
        return None


def fuse_blocks(decoder: Any) -> None:
    """For a text decoder of one of `PRE_NORM_DECODERS`."""
    for block in decoder.layers:
        forward = original_class(block).forward
        if block._modules.keys() == _CHILDREN and is_stock(forward) and _is_pre_norm_block(inspect.unwrap(forward)):
            mix_in(block, FusedBlock)
            vars(block).update(_stock=forward, _norms={name: NormKind.of(block._modules[name]) for name in _NORMS})
    if is_stock(forward := original_class(decoder).forward):
        mix_in(decoder, FusedDecoder)
        vars(decoder)["_stock"] = forward


def _is_pre_norm_block(forward: Callable[..., Any]) -> bool:
    """Tries a `forward` on a stand-in that has only the four children, so that any other step in it shows."""
    block = SimpleNamespace(
        input_layernorm=lambda x: 2 * x,
        self_attn=lambda hidden_states, **_: (hidden_states + 3, None),
        post_attention_layernorm=lambda x: 5 * x,
        mlp=lambda x: x + 7,
    )
    x = torch.tensor([[[-1e6, 0.25, 1e6]]], dtype=torch.float64, device="cpu")
    try:
        return torch.equal(forward(block, x, attention_mask=None, position_embeddings=None), 6 * (3 * x + 3) + 7)
    except (AttributeError, TypeError, ValueError):
        return False


@dataclass
class _Residual:
    """What the last block has left for the next to add to its input, in one call of a decoder."""

    blocks_left: int
    term: Tensor | None = None


class FusedDecoder(Mixin):
    """Tells its blocks, through the keywords that transformers hands on, that nothing reads what lies between them."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _fused_group.has_fused_kernels(self.norm.weight) and original_class(self).forward is self._stock:
            blocks = list(self.layers)[: self.config.num_hidden_layers]
            if all(not block.training and not is_hooked(block) and isinstance(block, FusedBlock) for block in blocks):
                kwargs["narrows_residual"] = _Residual(len(blocks))
        return super().forward(*args, **kwargs)  # type: ignore[misc]


class FusedBlock(Mixin):
    """Its steps take the two terms of the hidden state, of which the second may be None, and return the next two."""

    _stock: Callable[..., Any]
    _norms: dict[str, NormKind | None]

    def forward(
        self: Any, hidden_states: Tensor, *args: Any, narrows_residual: _Residual | None = None, **kwargs: Any
    ) -> Any:
        carried, residual = narrows_residual, None
        if carried is not None:
            residual, carried.term, carried.blocks_left = carried.term, None, carried.blocks_left - 1
        if args or not _fused_group.has_fused_kernels(hidden_states) or original_class(self).forward is not self._stock:
            return super().forward(add(hidden_states, residual), *args, **kwargs)  # type: ignore[misc]
        x, residual = self._run(hidden_states, residual, **kwargs)
        # For `output_hidden_states`, transformers hooks every block after the decoder has looked.
        if carried is None or carried.blocks_left <= 0 or is_hooked(self):
            return residual + x
        carried.term = residual
        return x

    def _run(self: Any, x: Tensor, residual: Tensor | None, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self._feed_forward(*self._attend(x, residual, {"attention_mask": None} | kwargs))  # type: ignore[no-any-return]

    def _attend(self: Any, x: Tensor, residual: Tensor | None, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        if not self._fuses("input_layernorm", self.self_attn, x, residual):
            residual = add(x, residual)
            return self.self_attn(hidden_states=self.input_layernorm(residual), **options)[0], residual
        layers, kind = shared_layers(self.self_attn), self._norms["input_layernorm"]
        qkv, residual, normalized = norm_linear(
            self.input_layernorm, kind, layers[0], fused_bias(layers), x, residual, keep_normalized=True
        )
        assert normalized is not None
        carrier = attach_output(normalized, layers, qkv)
        try:
            return self.self_attn(hidden_states=carrier, **options)[0], residual
        finally:
            detach_output(carrier)

    def _feed_forward(
        self: Any, x: Tensor, residual: Tensor, down: Callable[[Any, Tensor], Tensor] = gated_down
    ) -> tuple[Tensor, Tensor]:
        norm, mlp = self.post_attention_layernorm, self.mlp
        if not self._fuses_mlp(x, residual):
            residual = residual + x
            return mlp(norm(residual)), residual
        layers, kind = shared_layers(mlp), self._norms["post_attention_layernorm"]
        gate_up, residual, _ = norm_linear(norm, kind, layers[0], fused_bias(layers), x, residual)
        return down(mlp, gate_up), residual

    def _fuses_mlp(self: Any, x: Tensor, residual: Tensor | None) -> bool:
        return self._fuses("post_attention_layernorm", self.mlp, x, residual) and is_plain_mlp(self.mlp)

    def _fuses(self: Any, norm: str, reader: nn.Module, x: Tensor, residual: Tensor | None) -> bool:
        layers = [] if is_hooked(reader) else shared_layers(reader)
        return len(layers) > 0 and can_fuse_norm(getattr(self, norm), self._norms[norm], layers[0], x, residual)


def add(x: Tensor, residual: Tensor | None) -> Tensor:
    return x if residual is None else residual + x


def can_fuse_norm(norm: Any, kind: NormKind | None, layer: Any, x: Tensor, residual: Tensor | None) -> bool:
    if kind is None or type(norm).forward is not kind.forward or is_hooked(norm):
        return False
    # Mixed types promote, as under autocast.
    is_one_type = norm.weight.dtype == x.dtype and (residual is None or residual.dtype == x.dtype)
    return is_one_type and type(layer) is Linear


def norm_linear(
    norm: Any,
    kind: NormKind,
    layer: Linear,
    bias: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    *,
    keep_normalized: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The GEMM of norm(x + residual) with the whole matrix that `layer` shares, that sum, and perhaps its norm."""
    weight = layer._matrix
    takes_codes = accepts_quantized(weight)
    result = rms_norm_quantize(
        x,
        norm.weight,
        weight.scheme if takes_codes else _UNUSED_CODES,
        residual,
        eps=getattr(norm, kind.eps_name),
        weight_offset=kind.weight_offset,
        keep_normalized=keep_normalized or not takes_codes,
        prefetch=weight,
    )
    out = linear(result.quantized if takes_codes else cast(Tensor, result.normalized), weight, bias, out_dtype=x.dtype)
    return out, x if result.residual is None else result.residual, result.normalized
