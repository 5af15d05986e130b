"""Recognizes the models whose whole step narrows can compute without calling their blocks."""

from typing import Any

from narrows._hf._fused_block import FusedBlock, NormKind
from narrows._hf._fused_group import shared_layers
from narrows._hf._fusion_table import DIRECT_STEP_MODELS
from narrows._hf._hooks import is_stock
from narrows._hf._mixin import original_class

# Those whose angles do not depend on the sequence's length.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def is_plain_decoder(model: Any) -> bool:
    """Whether a model without hooks is transformers' own code around pre-norm blocks with fused q, k and v."""
    config = model.config
    if config.model_type not in DIRECT_STEP_MODELS or config._attn_implementation != "sdpa":
        return False
    decoder = model.get_decoder()
    if not is_plain_norm(decoder.norm) or config.rope_parameters["rope_type"] not in _ROPE_TYPES:
        return False
    are_stock = all(is_stock(original_class(module).forward) for module in (model, decoder))
    return are_stock and all(_is_plain_block(block, head_width(model)) for block in decoder.layers)


def head_width(model: Any) -> int:
    return 2 * len(model.get_decoder().rotary_emb.inv_freq)


def head_norms(attention: Any) -> list[Any]:
    return [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []


def is_plain_norm(norm: Any) -> bool:
    """Outlier smoothing may have given it a bias."""
    kind = NormKind.of(norm)
    return kind is not None and kind.weight_offset == 0


def _is_plain_block(block: Any, width: int) -> bool:
    if not isinstance(block, FusedBlock) or original_class(block).forward is not block._stock:
        return False
    attention = block.self_attn  # type: ignore[attr-defined]
    if not shared_layers(attention) or not is_stock(original_class(attention).forward) or attention.head_dim != width:
        return False
    return all(map(is_plain_norm, head_norms(attention)))
