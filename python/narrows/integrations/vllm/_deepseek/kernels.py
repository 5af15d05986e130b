"""Two steps of V4's and V4.1's attention, in Triton, that quantize their results to FP8 and take part in PDL."""

import torch
from torch import Tensor
from vllm.triton_utils import tl, triton

from narrows._ops.quantize import Quantized
from narrows._ops.schemes import SCHEMES

# The GEMM reads block scales in place if the tokens are innermost, and padded to a multiple of this.
_ALIGNMENT = 4


def scale_group(scheme: str | None, width: int) -> int | None:
    """How many of a row's `width` inputs share a scale, or None unless the scheme takes them in FP8."""
    if scheme is None or (descriptor := SCHEMES[scheme]).activation_type != "fp8":
        return None
    if not descriptor.has_blocks:
        return int(triton.next_power_of_2(width))
    return descriptor.block_columns if width > descriptor.block_columns else None


def normalize_latents(
    latents: Tensor, q_weight: Tensor, kv_weight: Tensor, eps: float, group: int
) -> tuple[Quantized, Tensor]:
    """The RMSNorms of a query's latent and of the KV token that follows it in each row of `latents`."""
    tokens, sizes = len(latents), (len(q_weight), len(kv_weight))
    (codes, scales), kv = _empty_codes(latents, 1, sizes[0], group), latents.new_empty(tokens, sizes[1])
    inputs, outputs = (latents, latents.stride(0), q_weight, kv_weight), (codes, scales, scales.shape[2], kv)
    _norms_kernel[tokens, 2](
        *inputs, *outputs, eps, *sizes, *map(triton.next_power_of_2, sizes), group, **_pdl(latents)
    )
    return _quantized(codes[0], scales[0]), kv


def rotate_back(o: Tensor, positions: Tensor, table: Tensor, groups: int, group: int) -> list[Quantized]:
    """Undoes the interleaved RoPE at the end of each head of `o`, and gives the rows of each group of heads.

    A row of `table` has a position's cosines, and then its sines.
    """
    tokens, heads, size = o.shape[0], o.shape[1] // groups, o.shape[2]
    codes, scales = _empty_codes(o, groups, heads * size, group)
    inputs, outputs = (o, o.stride(0), positions, table), (codes, scales, scales.shape[2])
    sizes = (heads, triton.next_power_of_2(heads), size, table.shape[1], group)
    _rotate_back_kernel[tokens, groups](*inputs, *outputs, *sizes, num_warps=8, **_pdl(o))
    return [_quantized(*parts) for parts in zip(codes, scales, strict=True)]


def _empty_codes(like: Tensor, matrices: int, width: int, group: int) -> tuple[Tensor, Tensor]:
    codes = like.new_empty(matrices, len(like), width, dtype=torch.float8_e4m3fn)
    padded = triton.cdiv(len(like), _ALIGNMENT) * _ALIGNMENT
    return codes, like.new_empty(matrices, triton.cdiv(width, group), padded, dtype=torch.float32)


def _quantized(codes: Tensor, scales: Tensor) -> Quantized:
    return Quantized(codes, scales[:, : len(codes)].T.squeeze(1))


def _pdl(x: Tensor) -> dict[str, bool]:
    """Triton's interpreter, which runs the tests on a CPU, has no PDL."""
    return {"pdl": x.is_cuda, "launch_pdl": x.is_cuda}


@triton.jit(do_not_specialize=["padded"])  # type: ignore[untyped-decorator]
def _norms_kernel(
    latents: tl.tensor,
    stride: tl.tensor,
    q_weight: tl.tensor,
    kv_weight: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    padded: tl.tensor,
    kv: tl.tensor,
    eps: tl.tensor,
    q_size: tl.constexpr,
    kv_size: tl.constexpr,
    q_block: tl.constexpr,
    kv_block: tl.constexpr,
    group: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    if pdl:
        tl.extra.cuda.gdc_launch_dependents()
    if tl.program_id(1) == 0:
        q = _normalized(latents + token * stride, q_weight, eps, q_size, q_block, pdl)
        _store_quantized(q, codes, scales, padded, 0, token, q_size, q_block, group)
    else:
        column = tl.arange(0, kv_block)
        normalized = _normalized(latents + token * stride + q_size, kv_weight, eps, kv_size, kv_block, pdl)
        tl.store(kv + token * kv_size + column, normalized, column < kv_size)


@triton.jit  # type: ignore[untyped-decorator]
def _normalized(
    row: tl.tensor, weight: tl.tensor, eps: tl.tensor, size: tl.constexpr, block: tl.constexpr, pdl: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, block)
    factors = tl.load(weight + column, column < size, 0.0).to(tl.float32)
    if pdl:
        tl.extra.cuda.gdc_wait()
    x = tl.load(row + column, column < size, 0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) / size + eps) * factors


@triton.jit(do_not_specialize=["padded"])  # type: ignore[untyped-decorator]
def _rotate_back_kernel(
    o: tl.tensor,
    stride: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    padded: tl.tensor,
    heads: tl.constexpr,
    block_heads: tl.constexpr,
    size: tl.constexpr,
    rotary: tl.constexpr,
    group: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    token, which = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    width: tl.constexpr = heads * size
    block: tl.constexpr = block_heads * size
    if pdl:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    column = tl.arange(0, block)
    x = tl.load(o + token * stride + which * width + column, column < width, 0.0).to(tl.float32)
    pair = tl.arange(0, block // 2) % (size // 2) - (size - rotary) // 2
    angles = table + tl.load(positions + token) * rotary + pair
    cos, sin = tl.load(angles, pair >= 0, 1.0), tl.load(angles + rotary // 2, pair >= 0, 0.0)
    even, odd = tl.split(tl.reshape(x, (block // 2, 2)))
    y = tl.reshape(tl.join(even * cos + odd * sin, odd * cos - even * sin), (block,))
    _store_quantized(y, codes, scales, padded, which, token, width, block, group)


@triton.jit  # type: ignore[untyped-decorator]
def _store_quantized(
    y: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    padded: tl.tensor,
    matrix: tl.tensor,
    token: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    group: tl.constexpr,
) -> None:
    """`y` has `block` elements, which are zero from `width` on."""
    count: tl.constexpr = (width + group - 1) // group
    grouped, column, index = tl.reshape(y, (block // group, group)), tl.arange(0, block), tl.arange(0, block // group)
    scale = tl.maximum(tl.max(tl.abs(grouped), 1) / 448.0, 1e-30)
    scaled = tl.reshape(grouped * (1.0 / scale)[:, None], (block,))
    tl.store(codes + (matrix * tl.num_programs(0) + token) * width + column, scaled.to(tl.float8e4nv), column < width)
    tl.store(scales + (matrix * count + index) * padded + token, scale, index < count)
