"""What the program that a checkpoint format is meant for cannot load, though narrows can."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from narrows._ops.weight import GROUP_SIZES, SCALE_BLOCK
from narrows.checkpoint._entries import LazyWeight

if TYPE_CHECKING:
    from narrows.checkpoint._format import Draft

_EXPERT = re.compile(r"\.\d+\.(gate_proj|up_proj|down_proj|w[123])\.weight$")


def consumer_problems(draft: Draft, format_name: str, group_size: int | None) -> list[str]:
    """`group_size` is that of the layers that are yet to be quantized."""
    weights = {name: entry for name, entry in draft.entries.items() if isinstance(entry, LazyWeight)}
    expert_schemes = {weight.scheme for name, weight in weights.items() if _EXPERT.search(name)}
    if format_name == "msmodelslim":
        return list(_vllm_ascend(list(weights.values()), expert_schemes, group_size))
    return list(_transformers(list(weights.values()), expert_schemes, draft.config.get("model_type")))


def _vllm_ascend(weights: list[LazyWeight], expert_schemes: set[str], group_size: int | None) -> Iterator[str]:
    """From the source of vllm-ascend 0.35."""
    four_bit = [weight for weight in weights if weight.scheme == "w4a8_dynamic"]
    if any(weight.group_size or (group_size and weight.shape[-1] % min(GROUP_SIZES) == 0) for weight in four_bit):
        yield "vllm-ascend cannot load W4A8 with group scales; quantize the float model with --group-size none for it"
    if "w8a8_static" in expert_schemes:
        yield "vllm-ascend cannot load experts in w8a8_static"


def _transformers(weights: list[LazyWeight], expert_schemes: set[str], model_type: object) -> Iterator[str]:
    """Tests try each of these on the installed transformers."""
    if integer := sorted(scheme for scheme in expert_schemes if not scheme.startswith("fp8")):
        yield (
            f"transformers cannot load int8 or int4 experts ({' and '.join(integer)}); "
            "for it, choose an FP8 scheme or --skip '*.experts'"
        )
    if any(weight.scheme == "fp8_block" and weight.shape[-1] % SCALE_BLOCK for weight in weights):
        yield f"transformers cannot run an fp8_block layer whose K is no multiple of {SCALE_BLOCK}"
    if model_type in ("gpt2", "openai-gpt"):
        yield "transformers cannot load quantized Conv1D layers, which this architecture has"
