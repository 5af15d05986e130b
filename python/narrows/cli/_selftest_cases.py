"""The calls of `narrows selftest`: each operator in every format, at the sizes for which it has different kernels."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import narrows
from narrows._ops.schemes import DYNAMIC_SCHEMES, SCHEMES

# Two results that are each rounded to bfloat16 may differ by a unit in its last place.
_ROUNDED = 2**-7
# Some of an intermediate's 8-bit codes may then differ by one.
_REQUANTIZED = 3e-2
_PAGE = 64
# Each attention cache format's width in elements, and in bytes.
_CACHES = {"v32_fp8": (576, 656), "v4_fp8_split": (512, 584), "v41_fp8": (512, 528), "v41_fp4": (512, 288)}
_CODE_TYPES = ("int8", "fp8", "hifloat8", "mxfp8", "mxfp4")


class Case(NamedTuple):
    op: str
    name: str
    # Returns a tensor or nested tuples of them. It may be called again.
    call: Callable[[], object]
    limit: float
    # For an operator whose reference kernel is missing or too slow on a GPU.
    reference: Callable[[], object] | None = None


def cases(device: torch.device) -> Iterator[Case]:
    """Grouped by operator."""
    inputs = _Inputs(device)
    for group in (_linear, _experts, _quantizers, _caches, _mla_preprocess, _indexer, _attention, _residual):
        yield from group(inputs)


class _Inputs:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # The CPU's kernels have fewer tile sizes, and its reference is far slower.
        self.is_large = device.type == "cuda"

    def floats(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def matrix(self, *shape: int) -> Tensor:
        return self.floats(*shape).mul_(shape[-1] ** -0.5)

    def integers(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, dtype=torch.int32, device=self.device)

    def lengths(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def slots(self, tokens: int) -> Tensor:
        return torch.arange(tokens, device=self.device)

    def angles(self, tokens: int) -> tuple[Tensor, Tensor]:
        phases = self.floats(tokens, 32, dtype=torch.float32)
        return phases.cos(), phases.sin()

    def empty_cache(self, name: str, tokens: int) -> Tensor:
        return torch.zeros(-(-tokens // _PAGE), _PAGE, _CACHES[name][1], dtype=torch.uint8, device=self.device)

    def cache(self, name: str, rows: Tensor) -> Tensor:
        cache = self.empty_cache(name, len(rows))
        narrows.write_cache(rows, cache, self.slots(len(rows)), format=name)
        return cache


def _case(op: Callable[..., object], name: str, limit: float, *args: Any, **kwargs: Any) -> Case:
    return Case(op.__name__, name, partial(op, *args, **kwargs), limit)


def _linear(make: _Inputs) -> Iterator[Case]:
    sizes = ((1, 1032, 4096), (24, 1032, 2048), (60, 4104, 1024), (1100, 4104, 512))
    for m, n, k in sizes if make.is_large else ((1, 72, 256), (20, 72, 256)):
        w = make.matrix(n, k)
        weights = {name: narrows.quantize_weight(w, name) for name in DYNAMIC_SCHEMES}
        weights["w4a16 with zero points"] = narrows.quantize_weight(w, "w4a16", group_size=32, zero_points=True)
        for (name, weight), dtype in itertools.product(weights.items(), (torch.bfloat16, torch.float16)):
            x, bias = make.floats(m, k, dtype=dtype), make.floats(n, dtype=dtype)
            yield _case(narrows.linear, f"{name}, {dtype}, M = {m}", _ROUNDED, x, weight, bias)
    for name in _CODE_TYPES[:2]:
        a, b = narrows.quantize(make.floats(40, 400), name), narrows.quantize(make.floats(136, 400), name)
        yield _case(narrows.scaled_mm, name, _ROUNDED, a.values, b.values, a.scale, b.scale)


def _experts(make: _Inputs) -> Iterator[Case]:
    experts, hidden, width = (8, 512, 256) if make.is_large else (4, 128, 128)
    for scoring in ("softmax", "sigmoid"):
        logits = make.floats(70, 64, dtype=torch.float32)
        route = partial(narrows.moe_route, top_k=4, scoring=scoring)
        yield Case("moe_route", scoring, partial(route, logits), 1e-5, partial(route, logits.cpu()))
    matrices = make.matrix(experts, 2 * width, hidden), make.matrix(experts, hidden, width)
    weights = {name: [narrows.quantize_weight(w, name) for w in matrices] for name in DYNAMIC_SCHEMES}
    for (name, pair), tokens in itertools.product(weights.items(), (1, 90, 200, 1000) if make.is_large else (1, 9)):
        routing = narrows.moe_route(make.floats(tokens, experts), top_k=2)
        x = make.floats(tokens, hidden)
        yield _case(narrows.fused_moe, f"{name}, T = {tokens}", _REQUANTIZED, x, *pair, *routing)
    counts, x = make.lengths(*[5] * experts), make.floats(experts, 5, hidden)
    for name, pair in weights.items():
        yield _case(narrows.batched_moe, name, _REQUANTIZED, x, *pair, counts)


def _quantizers(make: _Inputs) -> Iterator[Case]:
    def round_trip(x: Tensor, dtype: str) -> Tensor:
        return narrows.dequantize(*narrows.quantize(x, dtype), dtype)

    # Magnitudes that reach the subnormal codes.
    x = make.floats(70, 1024) * 4 ** make.floats(70, 1024)
    for op, dtype in itertools.product(("quantize", "dequantize"), _CODE_TYPES):
        yield Case(op, dtype, partial(round_trip, x, dtype), 0)
    by_input = {(each.activation_type, each.has_blocks): name for name, each in SCHEMES.items() if not each.is_static}
    schemes = [name for (activation_type, _), name in by_input.items() if activation_type]
    weight, residual = make.floats(1024), make.floats(70, 1024)
    for name in schemes:
        yield _case(narrows.rms_norm_quantize, name, _REQUANTIZED, x, weight, name, residual)
    for name in schemes:
        yield _case(narrows.gated_quantize, name, _REQUANTIZED, residual, name)
    codes = narrows.quantize(residual, "int8").values
    yield _case(narrows.to_nz, "int8", 0, codes)
    yield _case(narrows.from_nz, "int8", 0, narrows.to_nz(codes), shape=codes.shape)


def _caches(make: _Inputs) -> Iterator[Case]:
    def round_trip(name: str, rows: Tensor) -> Tensor:
        return narrows.read_cache(make.cache(name, rows), make.slots(len(rows)), format=name)

    for interleaved in (True, False):
        x = make.floats(70, 4, 512)
        yield _case(narrows.rope, f"{interleaved = }", _ROUNDED, x, *make.angles(70), interleaved=interleaved)
    for op, (name, (width, _)) in itertools.product(("write_cache", "read_cache"), _CACHES.items()):
        yield Case(op, name, partial(round_trip, name, make.floats(70, width)), 0)
    for ratio in (2, 128):
        kv, gate = (make.floats(256, 512, dtype=torch.float32) for _ in range(2))
        rows = make.lengths(0, 256), make.lengths(0)
        state = kv.new_zeros(1, 128, 1024), make.lengths(0)[None]
        yield _case(
            narrows.compress_kv, f"ratio {ratio}", _ROUNDED, kv, make.floats(512), *rows, gate, *state, ratio=ratio
        )


def _mla_preprocess(make: _Inputs) -> Iterator[Case]:
    def run(hidden: Tensor, weights: narrows.MlaWeights, angles: tuple[Tensor, Tensor]) -> object:
        cache, slots = make.empty_cache("v32_fp8", len(hidden)), make.slots(len(hidden))
        q = narrows.mla_preprocess(hidden, weights, *angles, slots, cache).q
        return q, narrows.read_cache(cache, slots, format="v32_fp8")

    heads = 8 if make.is_large else 2
    for name, tokens in itertools.product((None, "w8a8_dynamic", "fp8_block"), (1, 200) if make.is_large else (3,)):
        down, up = (
            narrows.quantize_weight(w, name) if name else w
            for w in (make.matrix(256 + 576, 512), make.matrix(heads * 192, 256))
        )
        norms, kv_up = (make.floats(256), make.floats(512)), make.matrix(heads * 256, 512)
        weights = narrows.MlaWeights(down, norms[0], up, norms[1], kv_up, num_heads=heads)
        call = partial(run, make.floats(tokens, 512), weights, make.angles(tokens))
        yield Case("mla_preprocess", f"{name or 'bfloat16'}, T = {tokens}", call, _REQUANTIZED)


def _indexer(make: _Inputs) -> Iterator[Case]:
    def run(q: narrows.Quantized, k: narrows.Quantized, weights: Tensor, exact: Tensor) -> object:
        """Keys with nearly equal scores may change places, so each chosen key counts by its exact score."""
        chosen = narrows.indexer_topk(q[0], k[0], weights, q[1], k[1], topk=64, causal=False, return_scores=True)
        return chosen.scores, exact.gather(2, chosen.indices.long())

    def best(exact: Tensor) -> object:
        return (exact.topk(64).values,) * 2

    for dtype, rows in itertools.product(_CODE_TYPES, (1, 40) if make.is_large else (2,)):
        q, k = (narrows.quantize(make.floats(*shape), dtype) for shape in ((2, rows, 64, 128), (2, 3000, 128)))
        weights = make.floats(2, rows, 64)
        # The reference kernel gives a row to one thread, and would take seconds.
        queries, keys = (narrows.dequantize(*each, dtype).double() for each in (q, k))
        exact = (weights.double()[:, :, None] @ (queries @ keys[:, None].mT).relu()).squeeze(2)
        call = partial(run, q, k, weights, exact)
        yield Case("indexer_topk", f"{dtype}, {rows} rows", call, _ROUNDED, partial(best, exact))
    indices, positions = make.integers(500, 9, 64), make.integers(1000, 9)
    visible = indices.masked_fill(indices >= (positions[:, None] + 1) // 2, 500).sort().values
    case = _case(narrows.prepare_indices, "ratio 2", 0, indices, positions, compress_ratio=2)
    yield case._replace(reference=partial(visible.masked_fill, visible == 500, -1))


def _attention(make: _Inputs) -> Iterator[Case]:
    sizes = ((1, 128), (3, 8), (150, 16), (150, 64)) if make.is_large else ((2, 8),)
    for name, (rows, heads) in itertools.product((None, *_CACHES), sizes):
        width = _CACHES[name][0] if name else 576
        kv = make.cache(name, make.floats(1024, width)) if name else make.floats(1024, width)
        options = {"softmax_scale": width**-0.5, "indices": make.integers(1024, rows, 300), "kv_format": name}
        label = f"{name or 'bfloat16'}, {rows} rows of {heads} heads"
        yield _case(narrows.sparse_mla, label, _ROUNDED, make.floats(rows, heads, width), kv, **options)


def _residual(make: _Inputs) -> Iterator[Case]:
    floats = partial(make.floats, dtype=torch.float32)
    streams = [make.floats(tokens, 4, 512) for tokens in ((1, 300) if make.is_large else (3,))]
    for residual in streams:
        weights = make.matrix(24, 2048).float(), floats(3), floats(24)
        yield _case(narrows.hc_pre, f"T = {len(residual)}", _ROUNDED, residual, *weights)
    residual = streams[-1]
    tokens = len(residual)
    hidden, key = make.floats(tokens, 512), make.floats(tokens, 4, 512)
    yield _case(narrows.hc_post, "4 streams", _ROUNDED, hidden, residual, floats(tokens, 4), floats(tokens, 4, 4))
    yield _case(narrows.engram_gate, "4 streams", _ROUNDED, residual, key, hidden, floats(4, 512))
    multipliers, buckets = make.integers(2**31 - 1, 1, 3).long(), make.lengths(101, 103, 107, 109).view(1, 2, 2)
    rows = make.integers(50000, tokens), make.lengths(0, tokens)
    yield _case(narrows.engram_hash, "3-grams", 0, *rows, multipliers, buckets, pad_id=2)
    table = narrows.quantize(make.floats(420, 64), "mxfp8")
    yield _case(narrows.engram_lookup, "mxfp8", 0, make.integers(420, tokens, 4), *table)
