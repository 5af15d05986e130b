"""SwiGLU without quantization, as one Triton kernel that takes part in PDL."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from narrows._devices import has_pdl

_TILE = 1024


def silu_and_mul(gate_up: Tensor) -> Tensor:
    """silu(gate) · up of a contiguous `[..., 2K]`, evaluated in float32."""
    width, pdl = gate_up.shape[-1] // 2, has_pdl(gate_up.device)
    out = gate_up.new_empty(*gate_up.shape[:-1], width)
    grid = (out.numel() // width, triton.cdiv(width, _TILE))
    _silu_and_mul[grid](gate_up, out, width, TILE=_TILE, PDL=pdl, launch_pdl=pdl)
    return out


@triton.jit
def _silu_and_mul(gate_up, out, width, TILE: tl.constexpr, PDL: tl.constexpr):
    start, column = tl.program_id(0) * width, tl.program_id(1) * TILE + tl.arange(0, TILE)
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    gate = tl.load(gate_up + 2 * start + column, column < width).to(tl.float32)
    up = tl.load(gate_up + 2 * start + width + column, column < width).to(tl.float32)
    tl.store(out + start + column, gate * tl.sigmoid(gate) * up, column < width)
