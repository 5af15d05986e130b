// The copy loop of to_nz and from_nz, for both devices. It moves chunks of 16 bytes.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace narrows {

inline constexpr int64_t kNzTileRows = 16;
inline constexpr int64_t kNzTileBytes = 32;

/// A block is four NZ tiles side by side, so that both layouts are accessed in whole cache lines: 16 rows of 128 bytes
/// in the plain layout, and four runs of 512 bytes in the tiled one.
struct NzMatrices {
  static constexpr int kChunkBytes = 16;
  static constexpr int kChunksPerRow = 8;
  static constexpr int kChunks = kNzTileRows * kChunksPerRow;
  static constexpr int64_t kBlockBytes = int64_t{kChunkBytes} * kChunksPerRow;

  uint8_t* plain;
  uint8_t* tiled;
  int64_t rows;
  int64_t row_bytes;
  int64_t row_stride;  // In bytes.
  int64_t blocks_down;
  int64_t blocks_across;
  int64_t tiles_across;
  bool to_tiled;
  bool aligned;  // Whether every chunk is aligned to 16 bytes.
};

/// kThreads threads divide a block's chunks: one on the CPU, and on the GPU a warp, or for a small input one thread for
/// each chunk.
template <int kThreads>
struct NzCopy : NzMatrices {
  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t block_row = divide(index / kThreads, blocks_across);
    const int64_t matrix = block_row < blocks_down ? 0 : divide(block_row, blocks_down);
    const int64_t row = (block_row - matrix * blocks_down) * kNzTileRows;
    const int64_t byte = (index / kThreads - block_row * blocks_across) * kBlockBytes;
    const int64_t tile = matrix * tiles_across + byte / kNzTileBytes;
    const Block block = {plain + (matrix * rows + row) * row_stride + byte,
                         tiled + (tile * blocks_down * kNzTileRows + row) * kNzTileBytes, rows - row, row_bytes - byte};
    const auto first = static_cast<unsigned>(index % kThreads);
    if (aligned && block.rows >= kNzTileRows && block.bytes >= kBlockBytes) {
      to_tiled ? move_whole<true>(block, first) : move_whole<false>(block, first);
    } else {
      const auto count = static_cast<unsigned>(to_tiled ? kChunks : smaller(block.rows, kNzTileRows) * kChunksPerRow);
      for (unsigned chunk = first; chunk < count; chunk += kThreads) move_ragged(block, chunk);
    }
  }

 private:
  struct alignas(kChunkBytes) Chunk {
    uint64_t words[2];
  };

  /// A block's first byte in both layouts, and the rows and bytes of the matrix from there on.
  struct Block {
    uint8_t* plain;
    uint8_t* tiled;
    int64_t rows;
    int64_t bytes;
  };

  /// A small input is latency-bound and has few blocks, so it uses the cheaper 32-bit division.
  static NARROWS_INLINE int64_t divide(int64_t a, int64_t b) {
    return kThreads == kChunks ? static_cast<uint32_t>(a) / static_cast<uint32_t>(b) : a / b;
  }

  [[nodiscard]] NARROWS_INLINE uint8_t* in_row(const Block& block, unsigned chunk) const {
    return block.plain + chunk / kChunksPerRow * row_stride + int64_t{chunk % kChunksPerRow} * kChunkBytes;
  }

  [[nodiscard]] NARROWS_INLINE uint8_t* in_tile(const Block& block, unsigned chunk) const {
    const int64_t row = chunk % kChunksPerRow / 2 * blocks_down * kNzTileRows + chunk / kChunksPerRow;
    return block.tiled + row * kNzTileBytes + int64_t{chunk % 2} * kChunkBytes;
  }

  template <bool kToTiled>
  NARROWS_INLINE void move_whole(const Block& block, unsigned first) const {
    constexpr unsigned kInFlight = smaller(kChunksPerRow, kChunks / kThreads);
    for (unsigned batch = 0; batch < kChunks; batch += kInFlight * kThreads) {
      Chunk chunks[kInFlight];
      for (unsigned i = 0; i < kInFlight; ++i) {
        const unsigned chunk = first + batch + i * kThreads;
        chunks[i] = *reinterpret_cast<const Chunk*>(kToTiled ? in_row(block, chunk) : in_tile(block, chunk));
      }
      for (unsigned i = 0; i < kInFlight; ++i) {
        const unsigned chunk = first + batch + i * kThreads;
        *reinterpret_cast<Chunk*>(kToTiled ? in_tile(block, chunk) : in_row(block, chunk)) = chunks[i];
      }
    }
  }

  NARROWS_INLINE void move_ragged(const Block& block, unsigned chunk) const {
    const int64_t bytes_left = block.bytes - int64_t{chunk % kChunksPerRow} * kChunkBytes;
    if (bytes_left + int64_t{chunk % 2} * kChunkBytes <= 0) return;  // No such tile.
    const int64_t count = chunk / kChunksPerRow < block.rows ? clamped<int64_t>(bytes_left, 0, kChunkBytes) : 0;
    if (count == 0 && !to_tiled) return;
    uint8_t* to = to_tiled ? in_tile(block, chunk) : in_row(block, chunk);
    const uint8_t* from = count == 0 ? nullptr : to_tiled ? in_row(block, chunk) : in_tile(block, chunk);
    if (aligned && count % kChunkBytes == 0) {
      *reinterpret_cast<Chunk*>(to) = count == 0 ? Chunk{} : *reinterpret_cast<const Chunk*>(from);
      return;
    }
    for (int64_t i = 0; i < (to_tiled ? kChunkBytes : count); ++i) to[i] = i < count ? from[i] : 0;
  }
};

struct NzParams {
  NzMatrices matrices;
  int64_t count;

  [[nodiscard]] int64_t blocks() const { return count * matrices.blocks_down * matrices.blocks_across; }
  [[nodiscard]] int64_t tiled_bytes() const {
    return count * matrices.tiles_across * matrices.blocks_down * kNzTileRows * kNzTileBytes;
  }
};

/// The scalar reference. Call i handles byte i of the tiled layout.
struct ReferenceNzCopy : NzMatrices {
  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t padded_rows = blocks_down * kNzTileRows;
    const int64_t row = index / kNzTileBytes % padded_rows;
    const int64_t tile_column = index / kNzTileBytes / padded_rows;
    const int64_t byte = tile_column % tiles_across * kNzTileBytes + index % kNzTileBytes;
    const int64_t plain_index = (tile_column / tiles_across * rows + row) * row_stride + byte;
    const bool is_padding = row >= rows || byte >= row_bytes;
    if (to_tiled) {
      tiled[index] = is_padding ? 0 : plain[plain_index];
    } else if (!is_padding) {
      plain[plain_index] = tiled[index];
    }
  }
};

}  // namespace narrows
