"""Decides which layers of a model are quantized. Knows transformers' and PEFT's modules without importing them."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from narrows._hf._experts import expert_stacks
from narrows._hf._replaceable import is_customized, layers_read_as_tensors, tensor_names
from narrows._hf._skip import skipped_layers
from narrows._ops.schemes import SCHEMES
from narrows.checkpoint._entries import layer_of, some
from narrows.nn._module import QuantizedModule

# Exact classes: another subclass of nn.Linear may compute something else.
_LINEAR_CLASSES = {
    "torch.nn.modules.linear.Linear",
    "transformers.models.falcon.modeling_falcon.FalconLinear",
    "transformers.pytorch_utils.Conv1D",
}
_LORA_LINEAR = "peft.tuners.lora.layer.Linear"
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
_TOWER_CONFIGS = ("vision_config", "audio_config")

# By the name of a module, its layers to quantize: a linear layer's own name, or such as "mlp.experts.3.up_proj".
Selection = dict[str, list[str]]
# A module's name, the module, and whether one of the modules around it reads its weight as a tensor.
_Found = tuple[str, nn.Module, bool]


def select_layers(
    model: nn.Module,
    skip: Sequence[str] = (),
    stored_names: Callable[[str], Iterable[str]] = lambda _key: (),
    *,
    with_head: bool = False,
    scheme: str | None = None,
) -> Selection:
    """Chooses among the layers of the decoder blocks, and warns of those that have to stay float.

    Args:
        skip: Patterns for the model's names of layers, or for those in its checkpoints.
        stored_names: What checkpoints call one of the model's tensors.
        with_head: Also chooses the output head, even if it is tied to the embeddings.
        scheme: Leaves out the layers that it cannot hold.
    """
    skipped = skipped_layers(skip, _layer_names(model, stored_names)) if skip else set()
    selection: Selection = {}
    unsupported, irreplaceable = set(), []
    for name, module, is_read in _block_modules(model):
        layers = [name] if is_linear(module) else [x for stack in expert_stacks(name, module) for x in stack.layers]
        wanted = [] if name in skipped else [layer for layer in layers if layer not in skipped]
        if wanted and (is_read or not _is_replaceable(module)):
            irreplaceable.append(name)
        elif wanted:
            selection[name] = wanted
        elif not layers and name not in skipped and _is_unsupported(module):
            unsupported.add(type(module).__name__)
    selection = {name: selection[name] for name in without_float_ties(model, selection)}
    reason = "each has a patched forward, extra state, or a weight that the model reads as a tensor"
    for name in _float_heads(model, skipped) if with_head else ():
        if _can_quantize_head(model, name):
            selection[name] = [name]
        else:
            irreplaceable.append(name)
    multiple = 1 if scheme is None else column_multiple(scheme)
    ragged = [name for name in selection if multiple > 1 and any(k % multiple for k in _columns(model, name))]
    selection = {name: layers for name, layers in selection.items() if name not in ragged}
    causes = {reason: irreplaceable, f"{scheme} needs a multiple of {multiple} input features": ragged}
    left = {why: some(names) for why, names in causes.items() if names}
    if not selection:
        detail = "".join(f" besides {names}: {why}" for why, names in left.items())
        raise ValueError(f"this {type(model).__name__} has no float linear layer that can be quantized{detail}")
    if unsupported:
        kinds = " or ".join(sorted(unsupported))
        warnings.warn(f"narrows cannot quantize {kinds} modules, so they stay float", stacklevel=3)
    for why, names in left.items():
        warnings.warn(f"narrows cannot quantize {names}, which stay float: {why}", stacklevel=3)
    return selection


def column_multiple(scheme: str) -> int:
    """What must divide a weight's K. Where groups are optional, a layer can do without them."""
    descriptor = SCHEMES[scheme]
    return 1 if descriptor.has_optional_groups else min(descriptor.group_sizes, default=1)


def _columns(model: nn.Module, name: str) -> list[int]:
    if is_linear(module := model.get_submodule(name)):
        return [float_weight(module).shape[1]]
    return [stack.layer_shape[1] for stack in expert_stacks(name, module)]


def quantizable_layers(model: Any) -> list[str]:
    """Names the linear layers of a transformers model that can stay quantized if a checkpoint has them so."""
    found, head = _block_modules(model), find_head(model)
    layers = [name for name, module, is_read in found if is_linear(module) and not is_read and _is_replaceable(module)]
    return [*layers, head] if head is not None and _can_quantize_head(model, head) else layers


def find_head(model: Any) -> str | None:
    """The name of a transformers model's output head."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return next((name for name, module in model.named_modules() if module is head), None)


def _float_heads(model: nn.Module, skipped: set[str]) -> list[str]:
    if (name := find_head(model)) is None:
        raise ValueError(f"this {type(model).__name__} has no output head to quantize")
    return [] if name in skipped or isinstance(model.get_submodule(name), QuantizedModule) else [name]


def _can_quantize_head(model: nn.Module, name: str) -> bool:
    """Mamba, for one, reads its head's `weight.dtype`."""
    head, path = model.get_submodule(name), name.split(".")
    owners: list[type] = [type(model.get_submodule(".".join(path[:depth]))) for depth in range(len(path))]
    is_read = any(path[-1] in layers_read_as_tensors(owner) for owner in owners)
    return is_linear(head) and not is_read and _is_replaceable(head)


def without_float_ties(model: nn.Module, names: Iterable[str], stored: Iterable[str] = ()) -> list[str]:
    """Leaves out the modules whose weight transformers ties to a tensor that stays float and is not among `stored`."""
    ties = getattr(model, "all_tied_weights_keys", {})
    keys = {f"{name}.weight": name for name in names}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    floats = ({*ties, *ties.values()} & parameters.keys()) - keys.keys() - set(stored)
    sources = {ties.get(key, key) for key in floats}
    return [name for key, name in keys.items() if ties.get(key, key) not in sources]


def text_decoder(model: Any) -> Any:
    decoder = model.get_decoder()
    # ModernBERT calls its output head `decoder`.
    return model.base_model if decoder is model.get_output_embeddings() else decoder


def decoder_lists(model: Any) -> list[nn.ModuleList]:
    """The lists of modules in a transformers model's text decoder, among which is that of its blocks."""
    decoder = text_decoder(model)
    in_towers = {inner for module in decoder.modules() if _is_tower(module) for inner in module.modules()}
    return [module for module in decoder.modules() if isinstance(module, nn.ModuleList) and module not in in_towers]


def is_linear(module: nn.Module) -> bool:
    return _class_path(module) in _LINEAR_CLASSES


def float_weight(layer: nn.Module) -> Tensor:
    """The `[N, K]` weight of a linear layer."""
    return as_rows(layer, layer.get_parameter("weight"))


def as_rows(layer: nn.Module, weight: Tensor) -> Tensor:
    """`weight`, stored as `layer` stores it, as `[N, K]`. GPT-2's Conv1D holds the transpose."""
    return weight.detach() if isinstance(layer, nn.Linear) else weight.detach().T


def takes_bias(module: nn.Module) -> bool:
    """Whether outlier smoothing can add a bias to a module: a linear layer or a norm that has none."""
    weight, kind = module._parameters.get("weight"), type(module).__name__
    is_norm = "Norm" in kind and "Gated" not in kind and weight is not None and weight.ndim == 1
    return (isinstance(module, nn.Linear) or is_norm) and getattr(module, "bias", None) is None


def _layer_names(model: nn.Module, stored_names: Callable[[str], Iterable[str]]) -> dict[str, list[str]]:
    """Every name of each module that holds weights, and of each expert's layers."""

    def names_of(*keys: str) -> list[str]:
        return [name.removesuffix(".weight") for key in keys for name in (key, *stored_names(key))]

    names: dict[str, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if stacks := expert_stacks(name, module):
            names |= {layer: names_of(f"{layer}.weight", stack.key) for stack in stacks for layer in stack.layers}
        elif module._parameters or isinstance(module, QuantizedModule):
            names[name] = [name, *(layer_of(stored) for stored in stored_names(f"{name}.weight"))]
    return names


def _block_modules(model: Any) -> Iterator[_Found]:
    """What lies in the decoder blocks of a transformers model, or anywhere in another model."""
    if not hasattr(model, "get_decoder"):
        return _descendants(model, "", frozenset())
    in_blocks = {module for blocks in decoder_lists(model) for module in blocks.modules()}
    return (found for found in _descendants(model, "", frozenset()) if found[1] in in_blocks)


def _descendants(parent: nn.Module, prefix: str, read: frozenset[str]) -> Iterator[_Found]:
    """Leaves out what stays float by design. A module that the model uses twice comes under both names."""
    # BLOOM reads its weights only in a mode that is off by default.
    if getattr(parent, "slow_but_exact", True):
        parent_class: type = type(parent)
        read |= layers_read_as_tensors(parent_class)
    # `gate` is a router only beside experts. Elsewhere it is half of a SwiGLU.
    has_experts = any("expert" in name for name in parent._modules)
    for name, child in parent._modules.items():
        if child is None or name in FLOAT_NAMES or (name == "gate" and has_experts):
            continue
        if _is_plain_lora(child):
            yield f"{prefix}{name}.base_layer", child.get_submodule("base_layer"), name in read
            continue
        yield prefix + name, child, name in read
        if not _uses_child_weights(child):
            yield from _descendants(child, f"{prefix}{name}.", read)


def _is_plain_lora(module: Any) -> bool:
    """Such a module only calls its base layer, which can be quantized while the adapters stay float. DoRA reads it."""
    return _class_path(module) == _LORA_LINEAR and not getattr(module, "lora_variant", None)


def _uses_child_weights(module: nn.Module) -> bool:
    """State-space mixers, PEFT's adapters and torch's own attention hand their layers' matrices to other code."""
    is_mixer = hasattr(module, "A_log") and type(module).__name__.endswith("Mixer")
    is_adapter = hasattr(type(module), "adapter_layer_names")
    return is_mixer or is_adapter or isinstance(module, nn.MultiheadAttention | nn.TransformerEncoderLayer)


def _is_replaceable(module: nn.Module) -> bool:
    """Pruning and weight normalization, for example, give a linear layer other tensors than its weight and bias."""
    has_other_state = is_linear(module) and (tensor_names(module) - {"bias"} != {"weight"} or module._modules)
    return not has_other_state and not is_customized(module)


def _is_unsupported(module: nn.Module) -> bool:
    is_stacked = "Expert" in type(module).__name__ and any(p.ndim > 1 for p in module.parameters(recurse=False))
    return is_stacked or _uses_child_weights(module) or isinstance(module, nn.Linear)


def _is_tower(module: nn.Module) -> bool:
    return getattr(vars(module).get("config"), "base_config_key", None) in _TOWER_CONFIGS


def _class_path(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"
