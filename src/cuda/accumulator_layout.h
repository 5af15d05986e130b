// Which element of a tile each accumulator register holds. mma.sync m16n8 and WGMMA m64nN share this layout: a warp has
// 16 rows, and each group of four registers covers 16 × 8 of them.
#pragma once

#include "core/portable.h"

namespace narrows::cuda {

/// The row of register `index`. `warp` counts from the tile's first warp.
NARROWS_INLINE constexpr int accumulator_row(int warp, int lane, int index = 0) {
  return warp * 16 + lane / 4 + index / 2 % 2 * 8;
}

NARROWS_INLINE constexpr int accumulator_column(int lane, int index = 0) {
  return lane % 4 * 2 + index / 4 * 8 + index % 2;
}

}  // namespace narrows::cuda
