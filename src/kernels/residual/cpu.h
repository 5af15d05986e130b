// SIMD access to the rows of residual streams.
#pragma once

#include "core/parallel.h"
#include "cpu/vector_formats.h"
#include "kernels/residual/view.h"

namespace narrows::cpu::NARROWS_ISA {

/// The columns of one vector. Widths are multiples of 8, so a row may end with half a vector of 16.
struct Columns {
  int64_t first;
  int64_t count;

  /// Missing lanes are zero.
  [[nodiscard]] NARROWS_INLINE F32 load(const void* row, DType dtype = DType::kFloat32) const {
    if (count == kLanes) return load_floats(row, dtype, first);
    F32 padded = {};
    memcpy(&padded, static_cast<const uint8_t*>(row) + first * size_of(dtype), count * size_of(dtype));
    return load_floats(&padded, dtype, 0);
  }

  NARROWS_INLINE void store(void* row, DType dtype, F32 values) const {
    if (count == kLanes) return store_floats(row, dtype, first, values);
    F32 padded = {};
    store_floats(&padded, dtype, 0, values);
    memcpy(static_cast<uint8_t*>(row) + first * size_of(dtype), &padded, count * size_of(dtype));
  }
};

/// Calls body(Columns) for the columns first to last - 1.
template <class Body>
NARROWS_INLINE void for_each_vector(int64_t first, int64_t last, Body body) {
  for (; first + kLanes <= last; first += kLanes) body(Columns{first, kLanes});
  if (kLanes > 8 && first < last) body(Columns{first, 8});
}

NARROWS_INLINE float lane_sum(F32 values) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += values[lane];
  return sum;
}

/// The fewest tokens that are worth a CPU thread.
NARROWS_INLINE int64_t token_grain(const ResidualShape& shape) { return ceil_div(65536, shape.streams * shape.width); }

}  // namespace narrows::cpu::NARROWS_ISA
