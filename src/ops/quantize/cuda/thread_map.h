// How the scale groups of a tensor map to GPU threads. It is plain arithmetic, so it is tested on any host.
#pragma once

#include <bit>
#include <cstdint>

#include "ops/quantize/params.h"

namespace narrows::cuda {

/// One thread's elements: `vectors` vectors, a ThreadMap's step apart. The last has `last_size` elements, and the
/// others `size`.
struct ThreadSlice {
  int64_t float_index = 0;
  int64_t code_byte = 0;
  int vectors = 0;
  int size = 0;
  int last_size = 0;
};

/// Each row of a scale group is cut into vectors of 8 elements, and the group into chunks. A thread group of `lanes`
/// threads, which is part of a warp or a whole CTA, holds one chunk in registers. A scale group of one chunk is read
/// only once.
struct ThreadMap {
  static constexpr int kVector = 8;
  static constexpr int kMaxPerLane = 4;
  static constexpr int kMaxLanes = 1024;
  static constexpr int kUsualThreads = 256;

  int lanes = 1;
  int per_lane = 1;
  /// A chunk is part of one row, unless the scale group is a narrow tile. Then it spans several rows, with 2^row_shift
  /// lanes on each.
  bool spans_rows = false;
  int row_shift = 0;
  int64_t chunks_per_row = 1;
  int64_t chunks = 1;
  int64_t float_step = 0;
  int64_t code_step = 0;
  /// Whether every vector of 8 can be loaded and stored at once.
  bool aligned = false;

  [[nodiscard]] NARROWS_INLINE int threads() const { return lanes > 32 ? lanes : kUsualThreads; }
  [[nodiscard]] int64_t ctas(int64_t thread_groups) const { return ceil_div(thread_groups, threads() / lanes); }

  [[nodiscard]] NARROWS_INLINE ThreadSlice slice(const QuantizeParams& params, const ScaleGroup& group, int64_t chunk,
                                                 int lane) const {
    ThreadSlice slice;
    int64_t row = 0;
    int64_t column = 0;
    if (spans_rows) {
      const int lanes_down = lanes >> row_shift;
      row = chunk * lanes_down * per_lane + (lane >> row_shift);
      column = int64_t{lane & ((1 << row_shift) - 1)} * kVector;
      slice.size = slice.last_size = static_cast<int>(clamped<int64_t>(group.columns - column, 0, kVector));
      slice.vectors = count_steps(slice.size > 0 ? group.rows - row : 0, lanes_down);
    } else {
      row = chunks == chunks_per_row ? 0 : chunk / chunks_per_row;
      column = ((chunk - row * chunks_per_row) * lanes * per_lane + lane) * kVector;
      const int64_t remaining = row < group.rows ? group.columns - column : 0;
      slice.vectors = count_steps(remaining, lanes * kVector);
      slice.size = kVector;
      slice.last_size = static_cast<int>(smaller<int64_t>(remaining - (slice.vectors - 1) * float_step, kVector));
    }
    slice.float_index = (group.row + row) * params.float_stride + group.column + column;
    slice.code_byte =
        (group.row + row) * params.code_stride + ((group.column + column) >> (codes_per_byte(params.rule.type) - 1));
    return slice;
  }

 private:
  /// min(ceil(remaining / step), per_lane), without a division.
  [[nodiscard]] NARROWS_INLINE int count_steps(int64_t remaining, int step) const {
    const int bounded = static_cast<int>(clamped<int64_t>(remaining, 0, int64_t{step} * per_lane));
    int steps = 0;
    for (int i = 0; i < kMaxPerLane; ++i) steps += bounded > i * step ? 1 : 0;
    return steps;
  }
};

inline bool vectors_are_aligned(const QuantizeParams& params) {
  const int64_t code_bytes = ThreadMap::kVector / codes_per_byte(params.rule.type);
  const bool rows_aligned =
      params.float_stride * size_of(params.float_dtype) % 16 == 0 && params.code_stride % code_bytes == 0;
  return is_aligned(params.floats, 16) && is_aligned(params.codes, code_bytes) &&
         (params.grid.rows == 1 || rows_aligned) &&
         (params.grid.scale_columns == 1 || params.grid.group_columns % ThreadMap::kVector == 0);
}

inline ThreadMap plan_thread_map(const QuantizeParams& params, int sm_count) {
  const ScaleGrid& grid = params.grid;
  ThreadMap map;
  map.aligned = vectors_are_aligned(params);
  const int64_t across = ceil_div(grid.group_columns, ThreadMap::kVector);
  map.spans_rows = grid.group_rows > 1 && across <= ThreadMap::kUsualThreads / 2;
  map.row_shift = map.spans_rows ? std::countr_zero(std::bit_ceil(static_cast<unsigned>(across))) : 0;
  // The vectors that one chunk could hold, given enough lanes.
  const int64_t span = map.spans_rows ? grid.group_rows << map.row_shift : across;

  // A small input is latency-bound, so it takes as many threads as it can use.
  const bool is_large = across * grid.group_rows * grid.groups() >= int64_t{sm_count} * 512;
  const int64_t min_lanes = ceil_div(span, ThreadMap::kMaxPerLane);
  const bool holds_span = params.dynamic && min_lanes <= ThreadMap::kMaxLanes;
  int64_t lanes =
      larger(holds_span ? min_lanes : 1, smaller<int64_t>(is_large ? min_lanes : span, ThreadMap::kUsualThreads));
  // With two lanes, each access fills a 32-byte sector. Dynamic four-bit quantization stores so little that one lane
  // with more loads in flight is faster.
  const bool uses_two_lanes = span > 1 && !(params.dynamic && codes_per_byte(params.rule.type) == 2);
  lanes = larger<int64_t>(lanes, larger(uses_two_lanes ? 2 : 1, 1 << map.row_shift));
  map.lanes = static_cast<int>(lanes > 32 && !map.spans_rows ? round_up(lanes, 32)
                                                             : std::bit_ceil(static_cast<unsigned>(lanes)));
  const int max_per_lane = is_large || holds_span ? ThreadMap::kMaxPerLane : 1;
  map.per_lane = static_cast<int>(smaller<int64_t>(ceil_div(span, map.lanes), max_per_lane));

  const int64_t chunks_in_span = ceil_div(span, int64_t{map.lanes} * map.per_lane);
  map.chunks_per_row = map.spans_rows ? 1 : chunks_in_span;
  map.chunks = map.spans_rows ? chunks_in_span : chunks_in_span * grid.group_rows;
  const int64_t lanes_down = map.lanes >> map.row_shift;
  map.float_step = map.spans_rows ? lanes_down * params.float_stride : int64_t{map.lanes} * ThreadMap::kVector;
  map.code_step = map.spans_rows ? lanes_down * params.code_stride : map.float_step / codes_per_byte(params.rule.type);
  return map;
}

/// Views the tensor as one scale group a row where it can, which spares each thread its divisions.
inline QuantizeParams as_group_rows(QuantizeParams params) {
  if (!params.groups_are_contiguous()) return params;
  ScaleGrid& grid = params.grid;
  const int64_t groups = grid.groups();
  const int64_t size = grid.rows * grid.columns / groups;
  grid = {.rows = groups,
          .columns = size,
          .group_columns = size,
          .scale_rows = groups,
          .scale_columns = 1,
          .scale_row_stride = grid.scale_step()};
  params.float_stride = size;
  params.code_stride = size / codes_per_byte(params.rule.type);
  return params;
}

}  // namespace narrows::cuda
