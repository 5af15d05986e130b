// Walks a row of floats of any length, a vector at a time.
#pragma once

#include "cpu/vector_formats.h"

namespace narrows::cpu::NARROWS_ISA {

/// Calls body(first, count) for each vector of a row. Only the last call's count can be below kLanes, or not constant.
template <class Body>
NARROWS_INLINE void for_each_vector(int64_t size, const Body& body) {
  int64_t first = 0;
  for (; first + kLanes <= size; first += kLanes) body(first, kLanes);
  if (first < size) body(first, size - first);
}

/// load_floats of `count` elements. The other lanes are zero.
NARROWS_INLINE F32 load_some_floats(const void* data, DType dtype, int64_t index, int64_t count) {
  if (count == kLanes) return load_floats(data, dtype, index);
  F32 values = {};
  for (int64_t lane = 0; lane < count; ++lane) values[lane] = load_float(data, dtype, index + lane);
  return values;
}

NARROWS_INLINE void store_some_floats(void* data, DType dtype, int64_t index, int64_t count, F32 values) {
  if (count == kLanes) return store_floats(data, dtype, index, values);
  for (int64_t lane = 0; lane < count; ++lane) store_float(data, dtype, index + lane, values[lane]);
}

}  // namespace narrows::cpu::NARROWS_ISA
