"""Precompiled, exact operators for low-bit LLM inference on NVIDIA GPUs and on CPUs."""

import typing as _typing

from narrows import _native, nn
from narrows._hf._convert import quantize_model
from narrows._hf.loading._load import load_model
from narrows._ops.builder import WeightBuilder
from narrows._ops.cache import read_cache, rope, write_cache
from narrows._ops.compressor import CompressedKV, compress_kv
from narrows._ops.engram import engram_gate, engram_hash, engram_lookup
from narrows._ops.fused_quantize import NormResult, gated_quantize, rms_norm_quantize
from narrows._ops.hyper_connections import HyperMix, hc_post, hc_pre
from narrows._ops.indexer import (
    IndexerPlan,
    IndexerResult,
    indexer_plan,
    indexer_scratch_bytes,
    indexer_topk,
    prepare_indices,
)
from narrows._ops.kernels import available_kernels, force_kernel, gemm_backend, which_kernel
from narrows._ops.linear import linear, scaled_mm
from narrows._ops.mla_preprocess import MlaPreprocessResult, MlaWeights, mla_preprocess
from narrows._ops.moe import Routing, batched_moe, fused_moe, moe_route
from narrows._ops.nz import from_nz, to_nz
from narrows._ops.quantize import Quantized, dequantize, quantize
from narrows._ops.sparse_mla import (
    SparseMlaPlan,
    SparseMlaResult,
    sparse_mla,
    sparse_mla_plan,
    sparse_mla_scratch_bytes,
)
from narrows._ops.weight import QuantizedWeight, pack_weight, quantize_weight
from narrows.checkpoint._load import load_weights

if _typing.TYPE_CHECKING:
    from narrows._hf._quantizer import NarrowsConfig
else:

    def __getattr__(name: str) -> object:
        """NarrowsConfig extends a class of transformers, which takes seconds to import."""
        if name != "NarrowsConfig":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from narrows._hf._quantizer import NarrowsConfig

        return NarrowsConfig


__version__: str = _native.library.version()

__all__ = [
    "CompressedKV",
    "HyperMix",
    "IndexerPlan",
    "IndexerResult",
    "MlaPreprocessResult",
    "MlaWeights",
    "NarrowsConfig",
    "NormResult",
    "Quantized",
    "QuantizedWeight",
    "Routing",
    "SparseMlaPlan",
    "SparseMlaResult",
    "WeightBuilder",
    "available_kernels",
    "batched_moe",
    "compress_kv",
    "dequantize",
    "engram_gate",
    "engram_hash",
    "engram_lookup",
    "force_kernel",
    "from_nz",
    "fused_moe",
    "gated_quantize",
    "gemm_backend",
    "hc_post",
    "hc_pre",
    "indexer_plan",
    "indexer_scratch_bytes",
    "indexer_topk",
    "linear",
    "load_model",
    "load_weights",
    "mla_preprocess",
    "moe_route",
    "nn",
    "pack_weight",
    "prepare_indices",
    "quantize",
    "quantize_model",
    "quantize_weight",
    "read_cache",
    "rms_norm_quantize",
    "rope",
    "scaled_mm",
    "sparse_mla",
    "sparse_mla_plan",
    "sparse_mla_scratch_bytes",
    "to_nz",
    "which_kernel",
    "write_cache",
]
