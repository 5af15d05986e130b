// Turns plain rows of one-byte codes into a panel, so that the microkernels know one layout only.
#pragma once

#include <cstdint>

#include "kernels/gemm/cpu/microkernel.h"

namespace narrows::cpu::NARROWS_ISA {

using FourQuads = uint32_t __attribute__((vector_size(16)));

/// Takes `count` codes, at most 16, from column k of four rows, and writes each quad to its position in a panel.
NARROWS_INLINE void transpose_quads(const uint8_t* const* starts, int64_t k, int64_t count, uint32_t flip,
                                    uint8_t* to) {
  FourQuads rows[4];
  NARROWS_UNROLL for (int i = 0; i < 4; ++i) {
    FourQuads padded = {};
    if (count > 0) memcpy(&padded, starts[i] + k, count);
    rows[i] = padded ^ flip;
  }
  const FourQuads upper[2] = {__builtin_shufflevector(rows[0], rows[1], 0, 4, 1, 5),
                              __builtin_shufflevector(rows[0], rows[1], 2, 6, 3, 7)};
  const FourQuads lower[2] = {__builtin_shufflevector(rows[2], rows[3], 0, 4, 1, 5),
                              __builtin_shufflevector(rows[2], rows[3], 2, 6, 3, 7)};
  NARROWS_UNROLL for (int64_t i = 0; i < 2; ++i) {
    uint8_t* to_quad = to + k * kPanelRows + 2 * i * kQuadStride;
    store(to_quad, __builtin_shufflevector(upper[i], lower[i], 0, 1, 4, 5));
    store(to_quad + kQuadStride, __builtin_shufflevector(upper[i], lower[i], 2, 3, 6, 7));
  }
}

/// Packs `rows` rows of `b`, 1 to kPanelRows, and repeats the last one to fill the panel. Reads `columns` codes of
/// each, and pads them with zeros to whole chunks. Meanwhile it prefetches the same rows of the next N block.
inline void pack_panel(const PackedMatrix& b, int64_t first_row, int64_t rows, int64_t columns, uint8_t* panel) {
  constexpr int64_t kStep = sizeof(FourQuads);
  const uint32_t flip = panel_flip(b.type) * 0x01010101U;
  const int64_t next_n_block = kNBlockRows * b.row_bytes;
  const uint8_t* starts[kPanelRows];
  for (int64_t row = 0; row < kPanelRows; ++row)
    starts[row] = b.codes + (first_row + smaller(row, rows - 1)) * b.row_bytes;
  // Each cache line is used up at once: rows a power of two apart would evict each other before a second visit.
  int64_t k = 0;
  for (; k + kCacheLine <= columns; k += kCacheLine) {
    for (int64_t row = 0; row < kPanelRows; row += 4) {
      NARROWS_UNROLL for (int i = 0; i < 4; ++i) {
        prefetch(reinterpret_cast<uintptr_t>(starts[row + i]) + k + next_n_block);
        transpose_quads(starts + row, k + i * kStep, kStep, flip, panel + row * 4);
      }
    }
  }
  for (; k < round_up(columns, kChunk); k += kStep) {
    for (int64_t row = 0; row < kPanelRows; row += 4) {
      transpose_quads(starts + row, k, smaller(columns - k, kStep), flip, panel + row * 4);
    }
  }
}

}  // namespace narrows::cpu::NARROWS_ISA
