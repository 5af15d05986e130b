// Turns rows of a weight that was packed for a GPU into panels, so that both devices can read one copy of it.
//
// In both fragment layouts, 64 consecutive bytes belong to one row, and in a panel they hold a word of each of 16 rows.
// So most of the work is to transpose words.
#pragma once

#include <cstdint>
#include <utility>

#include "kernels/gemm/cpu/microkernel.h"

namespace narrows::cpu::NARROWS_ISA {

/// Alternates the lanes of the first (0) or second (1) halves of two vectors.
template <int kHalf, size_t... kLane>
NARROWS_INLINE U32 zip(U32 a, U32 b, std::index_sequence<kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...);
}

/// Transposes 16 rows of 16 words. Each eight rows are contiguous, and `stride` bytes from the next eight. Column j
/// goes to to(j).
template <class To>
NARROWS_INLINE void transpose_words(const uint8_t* from, int64_t stride, const To& to) {
  NARROWS_UNROLL for (int64_t row = 0; row < kPanelRows; row += kLanes) {
    NARROWS_UNROLL for (int64_t column = 0; column < 16; column += kLanes) {
      U32 words[kLanes];
      NARROWS_UNROLL for (int i = 0; i < kLanes; ++i) {
        words[i] = load<U32>(from + (row + i) / 8 * stride + (row + i) % 8 * kCacheLine + column * 4);
      }
      NARROWS_UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
        U32 zipped[kLanes];
        NARROWS_UNROLL for (int i = 0; i < kLanes; i += 2) {
          zipped[i] = zip<0>(words[i / 2], words[(i + kLanes) / 2], std::make_index_sequence<kLanes>());
          zipped[i + 1] = zip<1>(words[i / 2], words[(i + kLanes) / 2], std::make_index_sequence<kLanes>());
        }
        NARROWS_UNROLL for (int i = 0; i < kLanes; ++i) words[i] = zipped[i];
      }
      NARROWS_UNROLL for (int i = 0; i < kLanes; ++i) store(to(column + i) + row * 4, words[i]);
    }
  }
}

/// Swaps each odd field of kBits in `a` with the even one below it in `b`.
template <int kBits>
NARROWS_INLINE void exchange_fields(U32& a, U32& b) {
  constexpr uint32_t kEven = UINT32_MAX / ((1U << kBits) + 1);
  const U32 differences = ((a >> kBits) ^ b) & kEven;
  a ^= differences << kBits;
  b ^= differences;
}

/// Word q of each row's four comes with the columns 2q and 2q + 1 of every eight, and leaves with its quad.
NARROWS_INLINE void pairs_to_quads(uint8_t* words, bool has_nibbles) {
  NARROWS_UNROLL for (int64_t offset = 0; offset < kQuadStride; offset += kVectorBytes) {
    U32 pairs[4];
    NARROWS_UNROLL for (int q = 0; q < 4; ++q) pairs[q] = load<U32>(words + q * kQuadStride + offset);
    NARROWS_UNROLL for (int q = 0; q < 4; q += 2) {
      exchange_fields<16>(pairs[q], pairs[q + 1]);
      if (has_nibbles) {
        exchange_fields<8>(pairs[q], pairs[q + 1]);
        exchange_fields<4>(pairs[q], pairs[q + 1]);
      }
      store(words + q / 2 * kQuadStride + offset, pairs[q]);
      store(words + (q / 2 + 2) * kQuadStride + offset, pairs[q + 1]);
    }
  }
}

/// The codes of the 16 rows from `row` on.
NARROWS_KERNEL inline void codes_from_fragments(const PackedMatrix b, int64_t row, uint8_t* __restrict panel) {
  constexpr int64_t kEightRows = 8 * kCacheLine;
  const int64_t tile_row_bytes = kFragmentTile / codes_per_byte(b.type);
  const uint8_t* tile = b.codes + b.code_offset(row, 0);
  for (int64_t done = 0; done < b.row_bytes; done += tile_row_bytes, tile += kFragmentTile * tile_row_bytes) {
    for (int64_t line = 0; line < tile_row_bytes / kCacheLine; ++line, panel += 16 * kQuadStride) {
      transpose_words(
          tile + line * kEightRows, 8 * tile_row_bytes, [&](int64_t word) __attribute__((always_inline)) {
            return panel + (word % 4 * 4 + word / 4) * kQuadStride;
          });
      if (b.layout == CodeLayout::kFragments) continue;
      for (int64_t i = 0; i < 4; ++i) pairs_to_quads(panel + i * 4 * kQuadStride, b.has_nibbles());
    }
  }
}

/// The scales or zero points of 16 rows, of which each has `adjacent` groups together. Groups lie `stride` apart in
/// `to`.
template <class Element, int kAdjacent = 1>
void groups_from_fragments(const PackedMatrix& b, int64_t adjacent, const uint8_t* from, int64_t stride, uint8_t* to) {
  if constexpr (kAdjacent * sizeof(Element) < 8) {
    if (adjacent > kAdjacent) return groups_from_fragments<Element, 2 * kAdjacent>(b, adjacent, from, stride, to);
  }
  for (int64_t group = 0, groups = b.groups; group < groups; group += kAdjacent) {
    Element by_row[kPanelRows * kAdjacent];
    Element by_group[kAdjacent][kPanelRows];
    memcpy(by_row, from + group * stride * (kFragmentTile / kPanelRows), sizeof(by_row));
    // As a loop, this becomes a few shuffles.
    _Pragma("GCC unroll 1") for (int row = 0; row < kPanelRows; ++row) {
      NARROWS_UNROLL for (int i = 0; i < kAdjacent; ++i) by_group[i][row] = by_row[row * kAdjacent + i];
    }
    NARROWS_UNROLL for (int i = 0; i < kAdjacent; ++i)
        memcpy(to + (group + i) * stride, by_group[i], sizeof(by_group[i]));
  }
}

/// What from_fragments writes.
NARROWS_INLINE int64_t n_block_bytes(const PackedMatrix& b) {
  return round_up(kNBlockRows * (b.row_bytes + b.groups * b.group_bytes()), kCacheLine);
}

/// The N block that starts at `first_row`, as a matrix of panels in `own`. It has b's first-level scales.
inline PackedMatrix from_fragments(const PackedMatrix& b, int64_t first_row, uint8_t* own) {
  uint8_t* scales = own + kNBlockRows * b.row_bytes;
  for (int64_t row = 0; row < kNBlockRows; row += kPanelRows) {
    codes_from_fragments(b, first_row + row, own + row * b.row_bytes);
    if (b.group_size == 0) continue;
    const int64_t adjacent = b.has_group_scales_by_row() ? ceil_div(kFragmentTile, b.group_size) : 1;
    const int64_t bytes = scale_bytes(b.group_scale_type);
    const int64_t stride = kPanelRows * b.group_bytes();
    const PackedMatrix::GroupOffsets from = b.group_offsets(first_row + row, 0);
    uint8_t* to = scales + row / kPanelRows * b.groups * stride;
    if (bytes == 1) groups_from_fragments<uint8_t>(b, adjacent, b.group_byte(from.scale), stride, to);
    if (bytes == 2) groups_from_fragments<uint16_t>(b, adjacent, b.group_byte(from.scale), stride, to);
    if (bytes == 4) groups_from_fragments<uint32_t>(b, adjacent, b.group_byte(from.scale), stride, to);
    if (!b.has_zero_points) continue;
    groups_from_fragments<uint8_t>(b, adjacent, b.group_byte(from.zero_point), stride, to + kPanelRows * bytes);
  }
  PackedMatrix panels = b;
  panels.layout = CodeLayout::kPanels;
  panels.codes = own;
  panels.group_scale = b.group_size == 0 ? nullptr : scales;
  return panels;
}

}  // namespace narrows::cpu::NARROWS_ISA
