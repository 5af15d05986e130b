// The scoring kernel's scheduler, in the manner of Stream-K. It runs on the GPU, because only the GPU knows the
// lengths.
//
// The work is a sequence of (query tile, key tile) pairs, ordered by query tile. Each CTA computes the prefix sum of
// their costs, and takes an equal, contiguous range. Key tiles are independent, so no reduction follows.
#pragma once

#include "cuda/scan.cuh"
#include "ops/indexer/cuda/chunk.h"

namespace narrows::indexer {

/// Consecutive rows of one sequence, counted from the chunk's first row. `visible` is that of the last, which sees the
/// most keys.
struct alignas(16) QueryTile {
  int first_row;
  int rows;
  int sequence;
  int visible;

  [[nodiscard]] __device__ __forceinline__ int key_tiles() const { return (visible + (kTileKeys - 1U)) / kTileKeys; }

  /// Costs are in key tiles, and loading the queries takes about as long as two. A row without work costs 1, so that no
  /// single CTA has to walk over all such rows.
  [[nodiscard]] __device__ __forceinline__ int overhead() const { return visible == 0 ? 1 : 2; }
  [[nodiscard]] __device__ __forceinline__ int cost() const { return overhead() + key_tiles(); }
};

/// The query tile that ends at `row`, or one with no keys if none ends there. Tiles are counted from the end of their
/// sequence. `tile_rows` is a power of two.
__device__ __forceinline__ QueryTile query_tile_ending_at(const IndexerChunk& chunk, int tile_rows, int row) {
  const RowView view = chunk.params.view(chunk.first_row + row);
  const int missing = view.later_rows & (tile_rows - 1);
  const int rows = 1 + clamped(view.earlier_rows, 0, smaller(row, tile_rows - missing - 1));
  const bool ends = missing == 0 || row == chunk.rows - 1;
  return {row + 1 - rows, rows, view.sequence, ends ? view.visible : 0};
}

/// The key tiles in [first, first + count), visited from `start` on and wrapping around. `start` equals `first` except
/// in kQueryTile mode.
struct KeyTiles {
  int first;
  int count;
  int start;

  template <ScoreMode kMode>
  [[nodiscard]] __device__ __forceinline__ int first_key(int iteration) const {
    const int key_tile = start + smaller(iteration, count - 1);
    return (kMode != ScoreMode::kQueryTile || key_tile < first + count ? key_tile : key_tile - count) * kTileKeys;
  }
};

/// Calls score(query_tile, key_tiles) for each query tile in this CTA's range. All threads make the same calls.
template <class Score>
__device__ __forceinline__ void for_each_work_item(const IndexerChunk& chunk, int tile_rows, Score score) {
  __shared__ cuda::BlockScan::Storage storage;
  __shared__ int2 first_work;  // This CTA's first row, and how much of that row's cost earlier CTAs take.
  __shared__ QueryTile first_tile;

  const uint32_t per_thread = (chunk.rows + (kTileKeys - 1U)) / kTileKeys;
  const int own_row = threadIdx.x * per_thread;
  const int own_end = smaller<int>(own_row + per_thread, chunk.rows);
  uint32_t own_cost = 0;
  QueryTile own{};
#pragma unroll 1
  for (int row = own_row; row < own_end; ++row) {
    own = query_tile_ending_at(chunk, tile_rows, row);
    own_cost += own.cost();
  }
  const cuda::PrefixSum cost = cuda::BlockScan(storage)(own_cost);

  const uint32_t cta_cost = (cost.total + gridDim.x - 1) / gridDim.x;
  const uint32_t begin = blockIdx.x * cta_cost;
  if (begin >= cost.total) return;
  if (uint32_t taken = begin - cost.before; taken < own_cost) {
    // `own` is still the thread's last tile, which in decode is its only one.
    int row = own_row;
#pragma unroll 1
    for (; row + 1 < own_end; ++row) {
      const QueryTile tile = query_tile_ending_at(chunk, tile_rows, row);
      if (taken < tile.cost()) {
        own = tile;
        break;
      }
      taken -= tile.cost();
    }
    first_work = {row, static_cast<int>(taken)};
    first_tile = own;
  }
  __syncthreads();

  // From here on, costs count from the start of the current row.
  int from = first_work.y;
  int to = from + cta_cost;
  for (int row = first_work.x; to > 0 && row < chunk.rows; ++row, from = 0) {
    const QueryTile tile = row == first_work.x ? first_tile : query_tile_ending_at(chunk, tile_rows, row);
    const int first = larger(from - tile.overhead(), 0);
    const int end = smaller(to - tile.overhead(), tile.key_tiles());
    to -= tile.cost();
    if (first >= end) continue;
    // Starting at a multiple of cta_cost makes the CTAs of one sequence read the same keys at the same time, so those
    // hit in L2.
    const int aligned_start = tile_rows == 1 ? first : (first + cta_cost - 1) / cta_cost * cta_cost;
    score(tile, KeyTiles{first, end - first, aligned_start < end ? aligned_start : first});
  }
}

}  // namespace narrows::indexer
