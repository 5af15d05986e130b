"""Baselines from other libraries than torch. `narrows bench` reads these tables, and runs those installed."""

from . import _deep_gemm, _flash_mla, _humming, _llama_cpp, _vllm

LINEAR = (_deep_gemm.LINEAR, *_humming.LINEAR, *_vllm.LINEAR)
MOE = (_deep_gemm.Experts, _humming.Experts)
INDEXER = (_deep_gemm.indexer,)
SPARSE_MLA = (_flash_mla.Attention,)
CPU_MODEL = (_llama_cpp.Model,)
