// How the GPU's threads share the units of a tensor. Plain arithmetic, so that it is tested on any host.
#pragma once

#include <bit>
#include <cstdint>

#include "ops/quantize/params.h"

namespace narrows::sm90 {

/// One thread's elements: `vectors` runs, a Walk's step apart, of `size` elements each but for the last.
struct Share {
  int64_t float_index = 0;
  int64_t code_byte = 0;
  int vectors = 0;
  int size = 0;
  int last_size = 0;
};

/// Each row of a unit is cut into vectors of 8 elements, and the unit into pieces. A team of `lanes` threads holds one
/// piece in registers: part of a warp, or a whole block. A unit of one piece is read only once.
struct Walk {
  static constexpr int kVector = 8;
  static constexpr int kMaxPerLane = 4;
  static constexpr int kMaxLanes = 1024;
  static constexpr int kUsualThreads = 256;

  int lanes = 1;
  int per_lane = 1;
  /// A piece is part of one row, unless the unit is a narrow tile. Then it is several rows, of 2^row_shift lanes each.
  bool steps_down = false;
  int row_shift = 0;
  int64_t pieces_across = 1;
  int64_t pieces = 1;
  int64_t float_step = 0;
  int64_t code_step = 0;
  /// Whether every vector of 8 can be loaded and stored at once.
  bool aligned = false;

  [[nodiscard]] NARROWS_INLINE int threads() const { return lanes > 32 ? lanes : kUsualThreads; }
  [[nodiscard]] int64_t blocks(int64_t teams) const { return ceil_div(teams, threads() / lanes); }

  [[nodiscard]] NARROWS_INLINE Share share(const QuantizeParams& params, const Unit& unit, int64_t piece,
                                           int lane) const {
    Share share;
    int64_t row = 0;
    int64_t column = 0;
    if (steps_down) {
      const int lanes_down = lanes >> row_shift;
      row = piece * lanes_down * per_lane + (lane >> row_shift);
      column = int64_t{lane & ((1 << row_shift) - 1)} * kVector;
      share.size = share.last_size = static_cast<int>(clamped<int64_t>(unit.columns - column, 0, kVector));
      share.vectors = count_steps(share.size > 0 ? unit.rows - row : 0, lanes_down);
    } else {
      row = pieces == pieces_across ? 0 : piece / pieces_across;
      column = ((piece - row * pieces_across) * lanes * per_lane + lane) * kVector;
      const int64_t left = row < unit.rows ? unit.columns - column : 0;
      share.vectors = count_steps(left, lanes * kVector);
      share.size = kVector;
      share.last_size = static_cast<int>(smaller<int64_t>(left - (share.vectors - 1) * float_step, kVector));
    }
    share.float_index = (unit.row + row) * params.float_stride + unit.column + column;
    share.code_byte =
        (unit.row + row) * params.code_stride + ((unit.column + column) >> (codes_per_byte(params.rule.type) - 1));
    return share;
  }

 private:
  /// min(ceil(left / step), per_lane), without a division.
  [[nodiscard]] NARROWS_INLINE int count_steps(int64_t left, int step) const {
    const int bounded = static_cast<int>(clamped<int64_t>(left, 0, int64_t{step} * per_lane));
    int steps = 0;
    for (int i = 0; i < kMaxPerLane; ++i) steps += bounded > i * step ? 1 : 0;
    return steps;
  }
};

inline bool vectors_are_aligned(const QuantizeParams& params) {
  const int64_t code_bytes = Walk::kVector / codes_per_byte(params.rule.type);
  const bool rows_aligned =
      params.float_stride * size_of(params.float_dtype) % 16 == 0 && params.code_stride % code_bytes == 0;
  return is_aligned(params.floats, 16) && params.up_offset % Walk::kVector == 0 &&
         is_aligned(params.codes, code_bytes) && (params.grid.rows == 1 || rows_aligned) &&
         (params.grid.units_per_band == 1 || params.grid.unit_columns % Walk::kVector == 0);
}

inline Walk plan_walk(const QuantizeParams& params, int sm_count) {
  const UnitGrid& grid = params.grid;
  Walk walk;
  walk.aligned = vectors_are_aligned(params);
  const int64_t across = ceil_div(grid.unit_columns, Walk::kVector);
  walk.steps_down = grid.unit_rows > 1 && across <= Walk::kUsualThreads / 2;
  walk.row_shift = walk.steps_down ? std::countr_zero(std::bit_ceil(static_cast<unsigned>(across))) : 0;
  // The vectors that one piece could hold, were there lanes enough.
  const int64_t span = walk.steps_down ? grid.unit_rows << walk.row_shift : across;

  // A small input is bound by latency, so it takes as many threads as it can use.
  const bool is_large = across * grid.unit_rows * grid.units() >= int64_t{sm_count} * 512;
  const int64_t fewest = ceil_div(span, Walk::kMaxPerLane);
  const bool holds_span = params.dynamic && fewest <= Walk::kMaxLanes;
  int64_t lanes = larger(holds_span ? fewest : 1, smaller<int64_t>(is_large ? fewest : span, Walk::kUsualThreads));
  // Two lanes fill whole sectors with each access. Deriving four-bit codes stores so little that more loads in flight
  // pay better.
  const bool pairs_up = span > 1 && !(params.dynamic && codes_per_byte(params.rule.type) == 2);
  lanes = larger<int64_t>(lanes, larger(pairs_up ? 2 : 1, 1 << walk.row_shift));
  walk.lanes = static_cast<int>(lanes > 32 && !walk.steps_down ? round_up(lanes, 32)
                                                               : std::bit_ceil(static_cast<unsigned>(lanes)));
  const int most_per_lane = is_large || holds_span ? Walk::kMaxPerLane : 1;
  walk.per_lane = static_cast<int>(smaller<int64_t>(ceil_div(span, walk.lanes), most_per_lane));

  const int64_t pieces_in_span = ceil_div(span, int64_t{walk.lanes} * walk.per_lane);
  walk.pieces_across = walk.steps_down ? 1 : pieces_in_span;
  walk.pieces = walk.steps_down ? pieces_in_span : pieces_in_span * grid.unit_rows;
  const int64_t lanes_down = walk.lanes >> walk.row_shift;
  walk.float_step = walk.steps_down ? lanes_down * params.float_stride : int64_t{walk.lanes} * Walk::kVector;
  walk.code_step =
      walk.steps_down ? lanes_down * params.code_stride : walk.float_step / codes_per_byte(params.rule.type);
  return walk;
}

/// The same work with one unit a row, where it can be. That spares each thread its divisions.
inline QuantizeParams as_unit_rows(QuantizeParams params) {
  if (!params.units_follow_on()) return params;
  UnitGrid& grid = params.grid;
  const int64_t units = grid.units();
  const int64_t size = grid.rows * grid.columns / units;
  grid = {.rows = units,
          .columns = size,
          .unit_columns = size,
          .bands = units,
          .units_per_band = 1,
          .scale_band_stride = grid.scale_step()};
  params.float_stride = size;
  params.code_stride = size / codes_per_byte(params.rule.type);
  return params;
}

}  // namespace narrows::sm90
