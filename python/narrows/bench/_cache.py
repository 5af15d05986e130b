"""Cases of `rope`, `write_cache` and `read_cache`. Pages hold 64 tokens, and slots are shuffled."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from narrows._ops.cache import read_cache, rope, write_cache
from narrows.bench._formulas import Formula, normalize, rotate
from narrows.bench._memory_bound import MemoryBoundCases, Work

_PAGE = 64
_PAIRS = 32
# The sum of squares has no fixed order, which moves a code now and then.
_NORM_LIMIT = 1e-3


def _angles(x: Tensor, pairs: int) -> list[Tensor]:
    phases = torch.rand(len(x), pairs, device=x.device) * 2 * torch.pi
    return [phases.cos(), phases.sin()]


def _rope(head_size: int, pairs: int, interleaved: bool, x: Tensor) -> Work:
    inputs = [x.unflatten(1, (-1, min(head_size, x.shape[1]))), *_angles(x, pairs)]
    ours, formula = (partial(function, interleaved=interleaved) for function in (rope, rotate))
    return Work(ours, formula, inputs, sum(tensor.nbytes for tensor in inputs))


def _empty_cache(x: Tensor, dtype: torch.dtype, *width: int) -> Tensor:
    """Exactly one slot a token, so that all its bytes are traffic."""
    page = min(_PAGE, len(x))
    return x.new_zeros((len(x) // page, page, *width), dtype=dtype)


def _v32_fp8(x: Tensor) -> list[Tensor]:
    groups = x[:, :512].float().unflatten(1, (4, 128))
    ratio = (groups.abs().amax(2, keepdim=True) / 448).clamp(min=1e-4)
    scale = ((ratio.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    parts = (groups / scale).to(torch.float8_e4m3fn), scale, x[:, 512:]
    return [torch.cat([part.flatten(1).view(torch.uint8) for part in parts], 1)]


def _v41_fp4(formula: Formula, x: Tensor) -> list[Tensor]:
    groups = x.float().unflatten(1, (32, 16))
    peak = groups.abs().amax(2, keepdim=True)
    scale = (peak / torch.full_like(peak, 6)).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    return [torch.cat([formula.encode((groups / scale.float()).flatten(1)), scale[..., 0].view(torch.uint8)], 1)]


def _write(name: str, x: Tensor) -> Work:
    """With a norm and a rotation."""
    encode: Callable[[Tensor], Sequence[Tensor]]
    if name == "fp8":
        caches = [_empty_cache(x, torch.float8_e4m3fn, x.shape[1]), _empty_cache(x, torch.float32)]
        encode = Formula(name, "row", x.device).quantize
    else:
        caches = [_empty_cache(x, torch.uint8, 656 if name == "v32_fp8" else 288)]
        encode = _v32_fp8 if name == "v32_fp8" else partial(_v41_fp4, Formula("mxfp4", None, x.device))

    def ours(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, *caches: Tensor) -> tuple[Tensor, ...]:
        write_cache(x, caches[0], slots, *caches[1:], format=name, norm_weight=weight, cos=cos, sin=sin)
        return caches

    def formula(
        x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, *caches: Tensor
    ) -> tuple[Tensor, ...]:
        for cache, rows in zip(caches, encode(rotate(normalize(x, weight).to(x.dtype), cos, sin)), strict=True):
            cache.view(len(x), -1)[slots] = rows
        return caches

    inputs = [x, torch.randn_like(x[0]), *_angles(x, _PAIRS), torch.randperm(len(x), device=x.device)]
    return Work(ours, formula, [*inputs, *caches], sum(tensor.nbytes for tensor in inputs), _NORM_LIMIT)


def _read_v41_fp8(x: Tensor) -> Work:
    def formula(cache: Tensor, slots: Tensor) -> Tensor:
        rows = cache.flatten(0, 1)[slots]
        return decoder.dequantize(rows[:, :512].view(torch.float8_e4m3fn), rows[:, 512:]).bfloat16()

    decoder = Formula("mxfp8", None, x.device)
    cache, slots = _empty_cache(x, torch.uint8, 528), torch.randperm(len(x), device=x.device)
    write_cache(x, cache, slots, format="v41_fp8")
    return Work(partial(read_cache, format="v41_fp8"), formula, [cache, slots], cache.nbytes + slots.nbytes)


CASES = MemoryBoundCases(
    {
        "rope/interleaved_D512_R64": partial(_rope, 512, _PAIRS, True),
        "rope/halves_D128_R128": partial(_rope, 128, 64, False),
        "write_cache/v32_fp8": partial(_write, "v32_fp8"),
        "write_cache/v41_fp4": partial(_write, "v41_fp4"),
        "write_cache/fp8": partial(_write, "fp8"),
        "read_cache/v41_fp8": _read_v41_fp8,
    },
    widths={"write_cache/v32_fp8": 576, "write_cache/v41_fp4": 512, "write_cache/fp8": 128, "read_cache/v41_fp8": 512},
)
