"""Layers of the humming-kernels package, as baselines of `linear` and `fused_moe`."""

import copy
from collections.abc import Sequence
from functools import cache, partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from narrows.bench._baselines import LIMIT_4_BITS, LIMIT_8_BITS, Contender
from narrows.bench._case import Baseline
from narrows.bench._formulas import swiglu
from narrows.bench._linear_baselines import Gemm, LinearBaseline
from narrows.bench._moe_baselines import Maker, MoeLibrary, Routing
from narrows.bench._timer import Call, cold_copies

_PACKAGES = ("humming-kernels",)
_BLOCK = 128
_EXPERTS = "Humming's quantization, GEMMs and SwiGLU, without sorting the choices or summing their results"
_SWIGLU = {"activation_type": "binary_split", "activation_impl": "__fdividef(a, 1 + __expf(-a)) * b"}


class _Form(NamedTuple):
    """How Humming quantizes weights and inputs, beside the schemes that start with `scheme_prefix`."""

    name: str
    scheme_prefix: str
    weights: dict[str, Any]
    inputs: dict[str, Any]
    limit: float = LIMIT_8_BITS


_INT8, _FP8, _INT4 = {"dtype": "int8"}, {"dtype": "float8e4m3"}, {"dtype": "int4", "group_size": _BLOCK}
_FP8_GROUPS = _FP8 | {"group_size": _BLOCK}
_BF16, _FP4 = {"dtype": "bfloat16"}, {"dtype": "float4e2m1"}
_MX_SCALES = {"group_size": 32, "scale_dtype": "float8e8m0"}
_NVFP4_SCALES = {"group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
_FORMS = (
    _Form("int8", "w8a8", _INT8, _INT8),
    _Form("fp8", "fp8_per", _FP8, _FP8),
    _Form("fp8_block", "fp8_block", _FP8_GROUPS | {"group_size_n": _BLOCK}, _FP8_GROUPS),
    _Form("int4_int8", "w4a8", _INT4, _INT8, LIMIT_4_BITS),
    _Form("int4_fp8", "w4a8", _INT4, _FP8, LIMIT_4_BITS),
    _Form("int4_bfloat16", "w4a8", _INT4, _BF16, LIMIT_4_BITS),
    _Form("int4_zero_points_bfloat16", "w4a16", _INT4 | {"has_zero_point": True}, _BF16, LIMIT_4_BITS),
    _Form("nvfp4_bfloat16", "nvfp4", _FP4 | _NVFP4_SCALES, _BF16, LIMIT_4_BITS),
    _Form("mxfp4_fp8", "mxfp4_fp8", _FP4 | _MX_SCALES, _FP8, LIMIT_4_BITS),
    _Form("mxfp8_fp8", "fp8_block32", _FP8 | _MX_SCALES, _FP8),
)


def _layer_copies(form: _Form, w: Tensor) -> list[Any]:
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


def _options(layer: Any, rows: int, gemm_type: str) -> dict[str, Any]:
    """What Humming's own rules choose for so many rows. Left to itself, it compiles its choices for every number."""
    from humming.tune import get_heuristics_config

    # Group scales that are stored by column can be loaded by TMA.
    by_column = gemm_type != "indexed" and layer.humming_config.input_scale_group_size > 0
    compute = {"gemm_type": gemm_type, "use_m_major_input_scale": by_column}
    return {"compute_config": compute, "tuning_config": get_heuristics_config(layer.humming_config, rows, **compute)}


def _dense_gemm(x: Tensor) -> Gemm:
    return lambda layer: layer(x, **_options(layer, len(x), "dense"))


LINEAR = tuple(
    LinearBaseline(
        Baseline(f"humming_{form.name}", "Humming's layer, with its own quantization", _PACKAGES),
        partial(_layer_copies, form),
        _dense_gemm,
        form.scheme_prefix,
        limit=form.limit,
    )
    for form in _FORMS
)


class Experts(MoeLibrary):
    def __init__(self, gate_up: Tensor, down: Tensor) -> None:
        super().__init__(gate_up, down)
        self._layers = cache(self._make_layers)

    def makers(self, scheme: str) -> dict[Baseline, Maker]:
        return {
            Baseline(f"humming_{form.name}_{layout}", _EXPERTS, _PACKAGES): partial(
                self._contender, number, indexed=layout == "indexed"
            )
            for number, form in enumerate(_FORMS)
            if scheme.startswith(form.scheme_prefix)
            for layout in ("indexed", "grouped")
        }

    def _make_layers(self, form_number: int) -> list[tuple[Any, ...]]:
        copies = [_layer_copies(_FORMS[form_number], w) for w in self._weights]
        return list(zip(*copies, strict=False))

    def _contender(self, form_number: int, x: Tensor, work: list[Routing], *, indexed: bool) -> Contender:
        make = _indexed_call if indexed else _grouped_call
        rows = sum(len(routing.pairs) for routing in work) // len(work)
        calls = [make(layers, x, routing, rows) for layers, routing in zip(cycle(self._layers(form_number)), work)]
        last = work[-1]

        def expect(expert: int, at: int) -> list[Tensor]:
            return [self._weights[1][expert] @ swiglu(self._weights[0][expert] @ x[last.tokens[at]])]

        error = partial(self._error, last, last.pairs if indexed else last.places(last.counts), expect=expect)
        return Contender(calls, error, _FORMS[form_number].limit)


def _run_experts(
    layers: tuple[Any, ...], x: Tensor, inputs: Sequence[dict[str, Any]], gemms: Sequence[dict[str, Any]]
) -> list[Tensor]:
    """`inputs` and `gemms` are each layer's options for its two kernels."""
    from humming.forward import may_process_input

    for layer, activation, input_options, options in zip(layers, ({}, _SWIGLU), inputs, gemms, strict=True):
        by_column = options["compute_config"]["use_m_major_input_scale"]
        x, group_scales, token_scales = may_process_input(
            layer.humming_config, x, m_major_scale=by_column, **activation, **input_options
        )
        x = layer(x, input_scale=token_scales if group_scales is None else group_scales, **options)
    return [x]


def _indexed_call(layers: tuple[Any, ...], x: Tensor, routing: Routing, rows: int) -> Call:
    """The GEMMs gather their rows by lists of pairs, which are padded to their tiles."""
    gemms = []
    for layer, top_k in zip(layers, (routing.ids.shape[1], 1), strict=True):
        options = _options(layer, rows, "indexed")
        tile = options["tuning_config"]["block_shape"][0]
        sizes = routing.padded_counts(tile)
        listed = sizes.new_full((int(sizes.sum()),), routing.ids.numel())
        lists = {
            "sorted_ids": listed.index_put((routing.places(sizes),), routing.pairs).int(),
            "expert_ids": torch.repeat_interleave(sizes // tile).int(),
            "num_tokens_padded": sizes.sum().int(),
        }
        gemms.append({**options, **lists, "top_k": top_k, "valid_shape_m": rows})
    return partial(_run_experts, layers, x, ({}, {}), gemms)


def _grouped_call(layers: tuple[Any, ...], x: Tensor, routing: Routing, rows: int) -> Call:
    """The first quantization writes each token to its experts' rows."""
    places = (
        torch.full_like(routing.ids, -1).flatten().index_put((routing.pairs,), routing.places(routing.counts).int())
    )
    inputs = (
        {"layout": "scatter", "scatter_idx": places.view_as(routing.ids)},
        {"num_valid_tokens": routing.counts.sum(0, keepdim=True).int()},
    )
    layout = {"expert_layout": functional.pad(routing.counts.cumsum(0), (1, 0)), "valid_shape_m": rows}
    gemms = [_options(layer, rows, "grouped_contiguous") | layout for layer in layers]
    return partial(_run_experts, layers, x, inputs, gemms)
