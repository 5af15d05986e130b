"""Decides which layers of a model are quantized. Knows transformers' models by their names alone."""

import fnmatch
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from narrows.nn._experts import PROJECTIONS, swiglu
from narrows.nn._module import QuantizedModule

# Exact classes: another subclass of nn.Linear may compute something else.
_LINEAR_CLASSES = {
    "torch.nn.modules.linear.Linear",
    "transformers.models.falcon.modeling_falcon.FalconLinear",
    "transformers.pytorch_utils.Conv1D",
}
# The output head, routers, and small layers that attention variants read as plain matrices.
FLOAT_NAMES = {
    "correction_coefs",
    "kv_b_proj",
    "lm_head",
    "prediction_coefs",
    "router",
    "shared_expert_gate",
    "weights_proj",
}


def float_weight(layer: nn.Module) -> Tensor:
    """The `[N, K]` weight of a layer that `select_layers` chose."""
    return as_rows(layer, layer.get_parameter("weight"))


def as_rows(layer: nn.Module, weight: Tensor) -> Tensor:
    """`weight`, stored as `layer` stores it, as `[N, K]`. GPT-2's Conv1D holds the transpose."""
    return weight.detach() if isinstance(layer, nn.Linear) else weight.detach().T


def select_layers(model: nn.Module, skip: Sequence[str] = ()) -> list[str]:
    """Names the linear layers and blocks of experts to quantize, and warns of large weights that have to stay float."""
    modules = dict(_block_modules(model))
    # Matching a mere container, such as a block, leaves nothing out.
    skippable = [name for name, module in model.named_modules(remove_duplicate=False) if _holds_weights(module)]
    for pattern in skip:
        if not any(fnmatch.fnmatchcase(name, pattern) for name in skippable):
            warnings.warn(f"the skip pattern {pattern!r} matches no layer's full name", stacklevel=3)
    wanted = {name: module for name, module in modules.items() if not _matches(name, skip)}
    layers = [name for name, module in wanted.items() if is_linear(module) or is_experts(module)]
    if not layers:
        raise ValueError(f"this {type(model).__name__} has no float linear layer that can be quantized")
    unsupported = sorted({type(module).__name__ for module in wanted.values() if _is_unsupported(module)})
    if unsupported:
        warnings.warn(f"narrows cannot quantize {' or '.join(unsupported)} modules, so they stay float", stacklevel=3)
    return layers


def quantizable_layers(model: Any) -> list[str]:
    """Names the linear layers of a transformers model that can stay quantized if a checkpoint has them so."""
    head = model.get_output_embeddings()
    modules = [*_block_modules(model), *((name, module) for name, module in model.named_modules() if module is head)]
    return [name for name, module in modules if is_linear(module)]


def decoder_lists(model: Any) -> list[nn.ModuleList]:
    """The lists of modules in a transformers model's decoder, among which is that of its blocks."""
    decoder = model.get_decoder()
    if decoder is model.get_output_embeddings():  # Which ModernBERT calls `decoder`.
        decoder = model.base_model
    return [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]


def _holds_weights(module: nn.Module) -> bool:
    return bool(module._parameters) or isinstance(module, QuantizedModule)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _block_modules(model: Any) -> Iterator[tuple[str, nn.Module]]:
    """What lies in the decoder blocks of a transformers model, or anywhere in another model."""
    if not hasattr(model, "get_decoder"):
        return _descendants(model, "")
    in_blocks = {module for blocks in decoder_lists(model) for module in blocks.modules()}
    return ((name, module) for name, module in _descendants(model, "") if module in in_blocks)


def _descendants(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Leaves out what stays float by design. A module that the model uses twice comes under both names."""
    # `gate` is a router only beside experts. Elsewhere it is half of a SwiGLU.
    has_experts = any("expert" in name for name in parent._modules)
    for name, child in parent._modules.items():
        if child is None or name in FLOAT_NAMES or (name == "gate" and has_experts):
            continue
        yield prefix + name, child
        if not _reads_child_weights(child):
            yield from _descendants(child, f"{prefix}{name}.")


def _reads_child_weights(module: nn.Module) -> bool:
    """State-space mixers and torch's own attention use their layers' matrices without calling the layers."""
    return (hasattr(module, "A_log") and type(module).__name__.endswith("Mixer")) or isinstance(
        module, nn.MultiheadAttention | nn.TransformerEncoderLayer
    )


def is_linear(module: nn.Module) -> bool:
    return f"{type(module).__module__}.{type(module).__name__}" in _LINEAR_CLASSES


def is_experts(module: Any) -> bool:
    """Whether this is one of transformers' blocks of float experts, and computes what `fused_moe` does."""
    layout = [getattr(module, flag, None) for flag in ("has_gate", "is_concatenated", "is_transposed", "has_bias")]
    if layout != [True, True, False, False] or dict(module.named_parameters()).keys() != PROJECTIONS.keys():
        return False
    # Each family writes its own activation, so it is tried out, on both sides of any limit.
    values = torch.tensor([-1e4, -3, -0.5, 0.25, 2, 1e4], dtype=torch.float64, device="cpu")
    gate_up = torch.cartesian_prod(values, values)
    want = swiglu(gate_up[:, :1], gate_up[:, 1:], swiglu_limit(module))
    return torch.allclose(module._apply_gate(gate_up), want, rtol=1e-9)


def swiglu_limit(experts: nn.Module) -> float | None:
    limit = getattr(experts, "swiglu_limit", getattr(experts, "limit", None))
    return None if limit in (None, math.inf) else limit


def _is_unsupported(module: nn.Module) -> bool:
    fused_experts = "Expert" in type(module).__name__ and any(p.ndim > 1 for p in module.parameters(recurse=False))
    other_linear = isinstance(module, nn.Linear) and not is_linear(module)
    return (fused_experts and not is_experts(module)) or _reads_child_weights(module) or other_linear
