"""Precompiled, exact operators for low-bit LLM inference on Hopper GPUs and on CPUs."""

from narrows import _native, nn
from narrows.checkpoint._load import load_weights
from narrows.nn._load import load_model
from narrows.nn._quantize import quantize_model
from narrows.ops.builder import WeightBuilder
from narrows.ops.cache import read_cache, rope, write_cache
from narrows.ops.compressor import CompressedKV, compress_kv
from narrows.ops.engram import engram_gate, engram_hash, engram_lookup
from narrows.ops.hyper_connections import HyperMix, hc_post, hc_pre
from narrows.ops.indexer import IndexerPlan, IndexerResult, indexer_plan, indexer_topk, prepare_indices
from narrows.ops.linear import gemm_backend, linear, scaled_mm, which_kernel
from narrows.ops.mla_preprocess import MlaPreprocessResult, MlaWeights, mla_preprocess
from narrows.ops.moe import Routing, fused_moe, moe_route
from narrows.ops.nz import from_nz, to_nz
from narrows.ops.quantize import Quantized, dequantize, quantize
from narrows.ops.sparse_mla import SparseMlaPlan, SparseMlaResult, sparse_mla, sparse_mla_plan
from narrows.ops.weight import QuantizedWeight, pack_weight, quantize_weight

__version__: str = _native.library.version()

__all__ = [
    "CompressedKV",
    "HyperMix",
    "IndexerPlan",
    "IndexerResult",
    "MlaPreprocessResult",
    "MlaWeights",
    "Quantized",
    "QuantizedWeight",
    "Routing",
    "SparseMlaPlan",
    "SparseMlaResult",
    "WeightBuilder",
    "compress_kv",
    "dequantize",
    "engram_gate",
    "engram_hash",
    "engram_lookup",
    "from_nz",
    "fused_moe",
    "gemm_backend",
    "hc_post",
    "hc_pre",
    "indexer_plan",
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
    "rope",
    "scaled_mm",
    "sparse_mla",
    "sparse_mla_plan",
    "to_nz",
    "which_kernel",
    "write_cache",
]
