"""Cases of `nn.DeepseekV41Attention`: one decode step of one sequence, through a layer of V4.1-Flash's widths.

The layers have a ratio of 1, whose caches are the longest, and the source also chooses candidates. A layer's bfloat16
weights are five times the size of L2, so each call finds it cold.
"""

from collections.abc import Collection, Iterator
from functools import partial

import torch
from torch import Tensor

from narrows._ops.cache import read_cache, write_cache
from narrows.bench import _shapes, _timer
from narrows.bench._case import Outcome, Result
from narrows.bench._formulas import normalize, rotate
from narrows.bench._machine import roofline_us
from narrows.nn import DeepseekV41Attention, DeepseekV41Cache, DeepseekV41Config
from narrows.nn._deepseek_v41._metadata import COMPRESSED_FORMAT, INDEX_FORMAT, WINDOW_FORMAT

_KINDS = ("source", "reindex", "reuse")
_CONFIG = DeepseekV41Config(
    compress_ratios=(1, 1, 1), kv_source_layers=(0,), index_source_layers=(0, 1), candidate_source_layer=0
)
_CHUNK = 32768
_CALLS = 8
# The formula does not round its output to FP8, which moves it by 3%.
_LIMIT = 0.05


def _case_id(kind: str, context: int) -> str:
    return f"v41_attention/{kind}/L{context}"


def case_ids(device: torch.device) -> list[str]:
    contexts = _shapes.V41_CONTEXTS if device.type == "cuda" else ()
    return [_case_id(kind, context) for context in contexts for kind in _KINDS]


def measure(wanted: Collection[str], device: torch.device) -> Iterator[Result]:
    if not any(case_id in wanted for case_id in case_ids(device)):
        return
    with device:
        layers = [DeepseekV41Attention(_CONFIG, number) for number in range(len(_KINDS))]
    x = torch.randn(1, _CONFIG.dim, dtype=torch.bfloat16, device=device)
    for context in _shapes.V41_CONTEXTS:
        cache = _filled_cache(context, device)
        for number, (kind, layer) in enumerate(zip(_KINDS, layers, strict=True)):
            if _case_id(kind, context) in wanted:
                us, y = _timer.time_each({"": [partial(layer, x, cache)] * _CALLS}, device)[""]
            # Later layers need a selection that lies outside the timer's memory.
            layer(x, cache)
            if _case_id(kind, context) in wanted:
                want = _formula(layer, number, x, cache)
                outcome = Outcome.checked(us, float((y - want).norm() / want.norm()), _LIMIT)
                yield Result(
                    _case_id(kind, context), outcome, {}, roofline_us(device, _bytes_read(layer, kind, context))
                )


def _filled_cache(context: int, device: torch.device) -> DeepseekV41Cache:
    """Random entries, and a step of one token that completes the context."""
    cache = DeepseekV41Cache(_CONFIG, 1, context, max_step_rows=_CHUNK, device=device)
    source, step = cache._sources[0], cache._builder.metadata
    index_keys = source.keys
    assert index_keys is not None
    for start in range(0, context - 1, _CHUNK):
        rows = torch.randn(min(_CHUNK, context - 1 - start), _CONFIG.head_dim, dtype=torch.bfloat16, device=device)
        cache.begin_step([len(rows)])
        slots, keys = step.group_slots[1][: len(rows)], rows[:, : _CONFIG.index_head_dim]
        write_cache(rows, source.compressed, slots, format=COMPRESSED_FORMAT)
        write_cache(keys, index_keys.codes, slots, index_keys.scales, format=INDEX_FORMAT)
        for window in cache._windows:
            write_cache(rows, window, step.window_slots[: len(rows)], format=WINDOW_FORMAT)
    cache.begin_step([1])
    cache._gaps.clear()  # These writes stood in for the layers.
    return cache


def _formula(layer: DeepseekV41Attention, number: int, x: Tensor, cache: DeepseekV41Cache) -> Tensor:
    """Attention to what the caches hold, at the layer's selection."""
    (length,) = cache.lengths
    window = torch.from_numpy(cache._window_pages.slots(0, torch.arange(length - _CONFIG.window_size, length).numpy()))
    chosen = torch.from_numpy(cache._pages.slots(0, cache.selection(min(number, 1))[0].cpu().numpy()))
    rows = torch.cat(
        [
            read_cache(cache._windows[number], window.to(x.device), format=WINDOW_FORMAT),
            read_cache(cache._sources[0].compressed, chosen.to(x.device), format=COMPRESSED_FORMAT),
        ]
    ).float()
    cos, sin = cache._builder.metadata.angles[1][:1].unbind(1)
    q = layer.wq_b(normalize(layer.wq_a(x), layer.q_norm.weight).bfloat16()).view(1, _CONFIG.n_heads, -1)
    terms = (rotate(q, cos, sin).float() @ rows.T * _CONFIG.head_dim**-0.5).exp()
    out = rotate(terms @ rows / (terms.sum(-1) + layer.attn_sink.exp())[..., None], cos, -sin)
    y: Tensor = layer.wo_b(layer.wo_a(out.bfloat16().view(1, _CONFIG.o_groups, -1)))
    return y.float()


def _bytes_read(layer: DeepseekV41Attention, kind: str, context: int) -> int:
    """The weights, and the index keys that the layer scores."""
    candidates = _CONFIG.candidate_topk_blocks * _CONFIG.candidate_block_size
    keys = {"source": context, "reindex": min(context, candidates), "reuse": 0}[kind]
    key_bytes = _CONFIG.index_head_dim // 2 + _CONFIG.index_head_dim // 32
    return sum(parameter.nbytes for parameter in layer.parameters()) + keys * key_bytes
