// Divides a chunk's scoring evenly among blocks, by lengths that only the GPU knows.
//
// The work is one long line of units: each team's steps of keys, team after team. A block takes a stretch of it.
#pragma once

#include "cuda/scan.cuh"
#include "ops/indexer/sm90/plan.h"

namespace narrows::sm90 {

/// Consecutive rows of one sequence, counted from the chunk's first. The last of them sees the most keys.
struct Team {
  int first_row;
  int rows;
  int sequence;
  int visible;

  [[nodiscard]] __device__ __forceinline__ int steps() const { return (visible + (kStepKeys - 1U)) / kStepKeys; }

  /// Loading the queries takes about as long as two steps. A row without work costs a little too, so that no block is
  /// left to walk over all such rows.
  [[nodiscard]] __device__ __forceinline__ int overhead() const { return visible == 0 ? 1 : 2; }
  [[nodiscard]] __device__ __forceinline__ int units() const { return overhead() + steps(); }
};

/// The team that ends at `row`, or one without keys. Teams are counted off from the end of their sequence.
template <int kTeamRows>
__device__ __forceinline__ Team team_ending_at(const IndexerChunk& chunk, int row) {
  const RowView view = chunk.params.view(chunk.first_row + row);
  const int missing = static_cast<uint32_t>(view.later_rows) % kTeamRows;
  const int rows = 1 + clamped(view.earlier_rows, 0, smaller(row, kTeamRows - missing - 1));
  const bool ends = missing == 0 || row == chunk.rows - 1;
  return {row + 1 - rows, rows, view.sequence, ends ? view.visible : 0};
}

/// Steps `first` to `first + count - 1`, starting from `start` and wrapping round. Only teams start past the first.
struct Steps {
  int first;
  int count;
  int start;

  template <ScoreMode kMode>
  [[nodiscard]] __device__ __forceinline__ int first_key(int turn) const {
    const int step = start + smaller(turn, count - 1);
    return (kMode != ScoreMode::kTeam || step < first + count ? step : step - count) * kStepKeys;
  }
};

/// Calls score(team, steps) for each part of this block's share. All threads make the same calls.
template <int kTeamRows, class Score>
__device__ __forceinline__ void for_each_in_share(const IndexerChunk& chunk, Score score) {
  __shared__ cuda::BlockScan::Storage storage;
  __shared__ int2 opening;  // A row, and the units of it that earlier blocks take.

  const int per_thread = (chunk.rows + kStepKeys - 1) / kStepKeys;
  const int own_row = threadIdx.x * per_thread;
  const int own_end = smaller(own_row + per_thread, chunk.rows);
  uint32_t own_units = 0;
  for (int row = own_row; row < own_end; ++row) own_units += team_ending_at<kTeamRows>(chunk, row).units();
  const cuda::PrefixSum units = cuda::BlockScan(storage)(own_units);

  const uint32_t share = (units.total + gridDim.x - 1) / gridDim.x;
  const uint32_t begin = blockIdx.x * share;
  if (begin >= units.total) return;
  if (uint32_t taken = begin - units.before; taken < own_units) {
    int row = own_row;
    for (; row + 1 < own_end; ++row) {
      const uint32_t of_row = team_ending_at<kTeamRows>(chunk, row).units();
      if (taken < of_row) break;
      taken -= of_row;
    }
    opening = {row, static_cast<int>(taken)};
  }
  __syncthreads();

  // From here on, units count from the start of the row at hand.
  int from = opening.y;
  int to = from + share;
  for (int row = opening.x; to > 0 && row < chunk.rows; ++row, from = 0) {
    const Team team = team_ending_at<kTeamRows>(chunk, row);
    const int first = larger(from - team.overhead(), 0);
    const int end = smaller(to - team.overhead(), team.steps());
    to -= team.units();
    if (first >= end) continue;
    // Starting at a multiple of the share keeps the teams of a sequence on the same keys, which L2 then holds.
    const int meeting = kTeamRows == 1 ? first : (first + share - 1) / share * share;
    score(team, Steps{first, end - first, meeting < end ? meeting : first});
  }
}

}  // namespace narrows::sm90
