"""What the program that a checkpoint format is meant for cannot load, though narrows can."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from narrows._ops.schemes import GROUP_SIZES, SCALE_BLOCK, SCHEMES, SchemeDescriptor
from narrows.checkpoint._entries import Entries, LazyWeight, layer_of, schemes_of

if TYPE_CHECKING:
    from narrows._hf.loading._load_plan import LoadPlan


def consumer_problems(plan: LoadPlan, format_name: str, group_size: int | None) -> Iterator[str]:
    """`group_size` is that of the layers that are yet to be quantized."""
    return _vllm_ascend(plan, group_size) if format_name == "msmodelslim" else _transformers(plan)


def _vllm_ascend(plan: LoadPlan, group_size: int | None) -> Iterator[str]:
    """From the source of vllm-ascend 0.35."""
    four_bit = _weights(plan, lambda scheme: scheme.weight_bits == 4)
    if any(weight.group_size or (group_size and weight.shape[-1] % min(GROUP_SIZES) == 0) for weight in four_bit):
        yield "vllm-ascend cannot load W4A8 with group scales; quantize the float model with --group-size none for it"
    if any(SCHEMES[scheme].is_static for scheme in schemes_of(_expert_entries(plan))):
        yield "vllm-ascend cannot load experts in w8a8_static"
    if _weights(plan, lambda scheme: scheme.is_fp8):
        yield "vllm-ascend cannot load FP8 under msmodelslim's name WFP8AFP8_DYNAMIC; it calls that W8A8FP8_DYNAMIC"


def _transformers(plan: LoadPlan) -> Iterator[str]:
    """Tests try each of these on the installed transformers."""
    meta, experts = plan.meta, _expert_entries(plan)
    # Llama 4 alone has a module for experts that are stored one by one. All others need a converter that stacks them.
    if experts and meta.model.config.get_text_config().model_type != "llama4_text":
        schemes = schemes_of(experts) or schemes_of(plan.contents.entries)
        if meta.conversions.match(meta.conversions.rename(next(iter(experts))))[1] is None:
            yield "transformers cannot load this architecture's experts quantized; for it, add --skip '*.experts'"
        elif not all(SCHEMES[scheme].is_fp8 for scheme in schemes):
            kind = "int8 or int4 experts" if schemes_of(experts) else "float experts beside int8 or int4 layers"
            yield f"transformers cannot load {kind}; for it, choose an FP8 scheme"
    if any(weight.shape[-1] % SCALE_BLOCK for weight in _weights(plan, lambda scheme: scheme.has_blocks)):
        yield f"transformers cannot run an fp8_block layer whose K is no multiple of {SCALE_BLOCK}"
    conv1d = (name for name, layer in meta.linear_layers.items() if type(layer).__name__ == "Conv1D")
    if any(isinstance(plan.placed.get(f"{name}.weight"), LazyWeight) for name in conv1d):
        yield "transformers cannot load quantized Conv1D layers, which this architecture has"


def _weights(plan: LoadPlan, matches: Callable[[SchemeDescriptor], bool]) -> list[LazyWeight]:
    return [e for e in plan.contents.entries.values() if isinstance(e, LazyWeight) and matches(SCHEMES[e.scheme])]


def _expert_entries(plan: LoadPlan) -> Entries:
    """The weights of routed experts that are stored one by one."""
    layers = {layer for stack in plan.meta.stacks.values() for layer in stack.layers}
    keys = (key for key in plan.placed if layer_of(key) in layers and key.endswith(".weight"))
    return {name: plan.contents.entries[name] for key in keys for name in plan.stored_names(key)}
