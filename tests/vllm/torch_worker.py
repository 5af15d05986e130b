"""vLLM's CPU worker, with plain torch in place of the few compiled kernels that its package on PyPI lacks.

The engine's other kernels are written in Triton, whose interpreter runs them.
"""

import torch
from attention import causal_attention
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker as Worker  # noqa: F401


def _write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """The caches are `[pages, heads, page size, head size]`. A negative slot is padding."""
    (tokens,) = (slots >= 0).nonzero(as_tuple=True)
    pages, places = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[pages, :, places] = key[tokens]
    value_cache[pages, :, places] = value[tokens]


def _attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, s_aux, **_):
    starts = query_start_loc.tolist()
    for start, end, length, pages in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        used = pages[: -(-length // key_cache.shape[2])]
        key, value = (cache[used].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        output[start:end] = causal_attention(query[start:end].transpose(0, 1), key, value, scale, s_aux).transpose(0, 1)


torch.ops._C.init_cpu_memory_env = lambda _nodes: None
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_cpu_ops.cpu_attn_reshape_and_cache = _write_cache
_cpu_ops.cpu_attention_with_kv_cache = _attend
