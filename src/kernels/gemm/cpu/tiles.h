// What the GEMM driver and its kernels exchange. A kernel multiplies a tile of tokens by a strip of weight rows, over
// all of K, with the sums in registers. It is a class with these members:
//
//   kTileTokens                         the most tokens in a tile
//   Kernel(activations, weights)
//   tile_bytes()                        the size of a prepared tile
//   prepare(tile)                       copies the tile's tokens into the form that the inner loop reads
//   multiply<tokens>(tile, strip, fetch, sums)   writes sums[token][vector], and calls fetch.step() once for each chunk
//
// No sum depends on the other tokens of its tile or on their number.
#pragma once

#include <cstdint>

#include "cpu/simd.h"
#include "formats/packed_matrix.h"

namespace narrows::cpu::NARROWS_ISA {

inline constexpr int64_t kCacheLine = 64;
inline constexpr int64_t kStripRows = kStripVectors * kLanes;
/// Kernels walk along K in chunks of this many columns.
inline constexpr int64_t kChunk = 32;
inline constexpr int kChunkQuads = kChunk / 4;
/// From one quad of a panel to the next.
inline constexpr int64_t kQuadStride = 4 * kPanelRows;

/// Codes [tokens, depth]: E4M3 if the weights are, and otherwise int8.
struct Activations {
  const uint8_t* codes;
  int64_t stride;
  int64_t tokens;
  int64_t depth;
  /// Taken from each int8 code. Other than 0, it needs the weights' row sums.
  int32_t zero_point;
  /// For block-scaled weights only.
  const float* block_scale;
  int64_t scale_token_stride;
  int64_t scale_block_stride;

  [[nodiscard]] int64_t chunks() const { return ceil_div(depth, kChunk); }

  /// With zeros past the end of the row.
  NARROWS_INLINE void copy_chunk(int64_t token, int64_t chunk, void* to) const {
    const uint8_t* from = codes + token * stride + chunk * kChunk;
    if ((chunk + 1) * kChunk <= depth) {
      memcpy(to, from, kChunk);
    } else {
      memset(to, 0, kChunk);
      memcpy(to, from, depth - chunk * kChunk);
    }
  }
};

/// Prepared codes lie as [chunk][token][column], so that one pointer reaches all the tokens.
struct Tile {
  int64_t first_token;
  int64_t tokens;
  uint8_t* data;
};

/// Where a strip reaches past the last panel, its vectors repeat earlier rows.
struct Strip {
  int64_t first_row;
  int64_t rows;  // Those that exist.
  /// Each vector's first row, and that row's first quad.
  int64_t vector_row[kStripVectors];
  const uint8_t* codes[kStripVectors];
};

using StripSums = F32[kStripVectors];

/// Into the second-level cache. Takes an integer, because the address may lie outside any array.
NARROWS_INLINE void prefetch(uintptr_t address) { __builtin_prefetch(bits_as<const void*>(address), 0, 2); }

/// Brings weights that are needed later into the cache, spread evenly over a kernel's work.
struct Prefetcher {
  uintptr_t address;
  int64_t step_bytes;

  NARROWS_INLINE void step() {
    for (int64_t offset = 0; offset < step_bytes; offset += kCacheLine) prefetch(address + offset);
    address += step_bytes;
  }
};

}  // namespace narrows::cpu::NARROWS_ISA
