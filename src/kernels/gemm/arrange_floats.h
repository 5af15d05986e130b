// Copies float activations that a GEMM cannot read where they are.
#pragma once

#include <cstdint>

#include "formats/floats.h"

namespace narrows {

/// Each call writes a run of one row. Strides are in elements.
struct ArrangeFloats {
  const void* from;
  DType from_dtype;
  int64_t from_stride;
  /// Each column's source, or -1 for a zero. If null, the columns follow `padding` zeros in their own order.
  const int32_t* order;
  int64_t padding;
  void* to;
  DType to_dtype;
  int64_t to_stride;
  int64_t columns;
  int64_t run;

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t runs = ceil_div(columns, run);
    const int64_t row = index / runs;
    const int64_t first = (index - row * runs) * run;
    for (int64_t k = first; k < smaller(first + run, columns); ++k) {
      const int64_t source = order == nullptr ? k - padding : order[k];
      store_float(to, to_dtype, row * to_stride + k,
                  source < 0 ? 0 : load_float(from, from_dtype, row * from_stride + source));
    }
  }
};

}  // namespace narrows
