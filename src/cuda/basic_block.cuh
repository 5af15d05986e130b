// A bound on how far ptxas moves instructions.
#pragma once

namespace narrows::cuda {

/// A branch that is never taken, in a grid of one dimension. In one long basic block, ptxas starts loads and
/// conversions so early that it runs out of registers.
__device__ __forceinline__ void end_basic_block() {
  asm volatile("{\n.reg .pred p;\n.reg .u32 rows;\nmov.u32 rows, %nctaid.y;\nsetp.eq.u32 p, rows, 2;\n@p trap;\n}");
}

}  // namespace narrows::cuda
