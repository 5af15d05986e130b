"""Layers of the humming-kernels package, as peers of `linear` and `fused_moe`."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrows.bench._peers import LIMIT_4_BITS, LIMIT_8_BITS
from narrows.bench._timer import cold_copies

PACKAGES = ("humming-kernels",)
_BLOCK = 128


class Form(NamedTuple):
    """How Humming quantizes weights and inputs, beside the schemes that start with `scheme_prefix`."""

    name: str
    scheme_prefix: str
    weights: dict[str, Any]
    inputs: dict[str, Any]
    limit: float = LIMIT_8_BITS


_INT8, _FP8, _INT4 = {"dtype": "int8"}, {"dtype": "float8e4m3"}, {"dtype": "int4", "group_size": _BLOCK}
_FP8_GROUPS = _FP8 | {"group_size": _BLOCK}
FORMS = (
    Form("int8", "w8a8", _INT8, _INT8),
    Form("fp8", "fp8_per", _FP8, _FP8),
    Form("fp8_block", "fp8_block", _FP8_GROUPS | {"group_size_n": _BLOCK}, _FP8_GROUPS),
    Form("int4_int8", "w4a8", _INT4, _INT8, LIMIT_4_BITS),
    Form("int4_fp8", "w4a8", _INT4, _FP8, LIMIT_4_BITS),
    Form("int4_bfloat16", "w4a8", _INT4, {"dtype": "bfloat16"}, LIMIT_4_BITS),
)


def layer_copies(form: Form, w: Tensor) -> list[Any]:
    """Cold copies of the layer of `[N, K]` or `[experts, N, K]`. N is padded to whole blocks, as Humming requires."""
    from humming.layer import HummingLayer

    if padding := -w.shape[-2] % _BLOCK:
        w = torch.cat([w, w[..., :padding, :]], -2)
    experts = len(w) if w.ndim == 3 else None
    with w.device:
        layer = HummingLayer(
            *w.shape[-2:], dict(form.weights), dict(form.inputs), num_experts=experts, torch_dtype=w.dtype
        )
    layer.load_from_unquantized(w)
    layer.transform()
    return cold_copies(lambda: copy.deepcopy(layer), layer.weight.nbytes)


def options(layer: Any, rows: int, gemm_type: str) -> dict[str, Any]:
    """What Humming's own rules choose for so many rows. Left to itself, it compiles its choices for every number."""
    from humming.tune import get_heuristics_config

    # Group scales that are stored by column can be loaded by TMA.
    by_column = gemm_type != "indexed" and layer.humming_config.input_scale_group_size > 0
    compute = {"gemm_type": gemm_type, "use_m_major_input_scale": by_column}
    return {"compute_config": compute, "tuning_config": get_heuristics_config(layer.humming_config, rows, **compute)}
