"""DeepGEMM, as a baseline of `linear` and `fused_moe`, and with FlashInfer's top-k, of `indexer_topk`."""

import os
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from narrows._ops.quantize import quantize
from narrows.bench._baselines import Contender
from narrows.bench._case import Baseline
from narrows.bench._indexer_baselines import PREFILL_CALLS, Search
from narrows.bench._linear_baselines import Gemm, LinearBaseline, fp8_block_copies, scales_by_column
from narrows.bench._moe_baselines import Maker, MoeLibrary, Routing
from narrows.bench._timer import Call, cold_clones

_PACKAGES = ("sgl-deep-gemm",)
_ALONE = "DeepGEMM's two grouped FP8 GEMMs alone, on tokens that are already sorted and quantized"
_CONTIGUOUS = Baseline("deep_gemm_contiguous", _ALONE, _PACKAGES)
_MASKED = Baseline("deep_gemm_masked", _ALONE, _PACKAGES)
_TOPK_PACKAGES = (*_PACKAGES, "flashinfer-python")
_TOPK = Baseline("deep_gemm_flashinfer", "DeepGEMM's FP8 scores of all keys, then FlashInfer's top-k", _TOPK_PACKAGES)
_CUB = Baseline("deep_gemm_flashinfer_cub", "the same, with FlashInfer made to use its CUB back end", _TOPK_PACKAGES)
_BLOCK = 128
# People run these for the memory that they save, so their baselines are kernels that read the same formats.
_WITHOUT_DEEP_GEMM = ("mxfp4_fp8", "w4a16")


def _dense_gemm(x: Tensor) -> Gemm:
    import deep_gemm

    deep_gemm.set_pdl(True)
    scale = scales_by_column(x)

    def gemm(weight: list[Tensor]) -> Tensor:
        codes, y = quantize(x, "fp8", granularity=_BLOCK).values, x.new_empty(len(x), weight[0].shape[1])
        deep_gemm.fp8_gemm_nt((codes, scale), (weight[0].t(), weight[1].t()), y, compiled_dims="nk")
        return y

    return gemm


LINEAR = LinearBaseline(
    Baseline("deep_gemm", "narrows.quantize, then DeepGEMM's block-wise FP8 GEMM", _PACKAGES),
    fp8_block_copies,
    _dense_gemm,
    "fp8",
)


class Experts(MoeLibrary):
    def makers(self, scheme: str) -> dict[Baseline, Maker]:
        if scheme in _WITHOUT_DEEP_GEMM:
            return {}
        return {_CONTIGUOUS: partial(self._deep_gemm, masked=False), _MASKED: partial(self._deep_gemm, masked=True)}

    @cached_property
    def _fp8_weights(self) -> list[tuple[Tensor, ...]]:
        return [tuple(quantize(w, "fp8", granularity=(_BLOCK, _BLOCK))) for w in self._weights]

    def _deep_gemm(self, _x: Tensor, work: list[Routing], *, masked: bool) -> Contender:
        """In the masked layout every expert has as many rows as the busiest. In the other each has whole blocks."""
        import deep_gemm

        deep_gemm.set_pdl(True)
        sizes = torch.stack([routing.padded_counts(_BLOCK) for routing in work])
        if masked:
            sizes.fill_(sizes.max())
        inputs = self._random_inputs(int(sizes.sum(1).max()))

        def operands(rows: int) -> list[tuple[Tensor, Tensor]]:
            shape = (sizes.shape[1], -1) if masked else (rows,)
            pairs = [quantize(a[:rows].unflatten(0, shape), "fp8", granularity=_BLOCK) for a in inputs]
            return [(codes, scale.mT.contiguous().mT) for codes, scale in pairs]

        def gemms(rows: list[tuple[Tensor, Tensor]], *layout: Any) -> list[Tensor]:
            gemm = deep_gemm.fp8_m_grouped_gemm_nt_masked if masked else deep_gemm.m_grouped_fp8_gemm_nt_contiguous
            outputs = [w.new_empty(*a[0].shape[:-1], w.shape[1]) for a, w in zip(rows, self._weights, strict=True)]
            for a, w, output in zip(rows, self._fp8_weights, outputs, strict=True):
                gemm(a, w, output, *layout)
            return outputs

        calls: list[Call] = []
        operands_of = cache(operands)
        for routing, size in zip(work, sizes, strict=True):
            rows = int(size.sum())
            if masked:
                layout: tuple[Any, ...] = (routing.counts.int(), -(-len(routing.pairs) // len(size)))
            else:
                layout = (size.new_full((rows,), -1).index_put((routing.places(size),), routing.experts).int(),)
            calls.append(partial(gemms, operands_of(rows), *layout))
        return self._gemms_alone(calls, inputs, work[-1], work[-1].places(sizes[-1]))


def indexer(search: Search) -> dict[Baseline, Callable[[Search], list[Call]]]:
    makers: dict[Baseline, Callable[[Search], list[Call]]] = {_TOPK: partial(_indexer_calls, environment={})}
    if search.block_table is not None:
        makers[_CUB] = partial(_indexer_calls, environment={"FLASHINFER_TOPK_ALGO": "cub"})
    return makers


def _indexer_calls(search: Search, *, environment: dict[str, str]) -> list[Call]:
    import deep_gemm
    import flashinfer

    deep_gemm.set_pdl(True)
    (q, q_scale), (k, k_scale), lengths = search.q, search.k, search.lengths()
    weights, zeros = search.weights * q_scale, torch.zeros_like(lengths)

    def select(score: Callable[[], Tensor]) -> Tensor:
        with mock.patch.dict(os.environ, environment):
            chosen: Tensor = flashinfer.top_k_ragged_transform(score(), zeros, lengths, search.topk)
        return chosen

    if search.block_table is None:
        score = partial(deep_gemm.fp8_mqa_logits, q, (k, k_scale), weights, zeros, lengths, max_seqlen_k=search.keys)
        return [partial(select, score)] * PREFILL_CALLS
    # A page holds all its codes, then all its scales.
    pages = torch.cat([part.flatten(1).view(torch.uint8) for part in (k, k_scale)], 1).view(*k.shape[:2], 1, -1)
    plan = deep_gemm.get_paged_mqa_logits_metadata(lengths[:, None], k.shape[1], deep_gemm.get_num_sms())
    rest = (weights, lengths[:, None], search.block_table, plan, search.keys)
    return [
        partial(select, partial(deep_gemm.fp8_paged_mqa_logits, q[:, None], *copy, *rest))
        for copy in cold_clones(pages)
    ]
