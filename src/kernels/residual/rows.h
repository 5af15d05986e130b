// Residual streams, [T, M, H], as kernels see them.
#pragma once

#include <cstdint>

#include "formats/floats.h"

namespace narrows {

inline constexpr int kMaxStreams = 8;

struct StreamShape {
  int64_t tokens;
  int streams;
  int width;  // A multiple of 8.
  DType dtype;
};

/// Rows of floats that have no gaps. Strides count bytes, and rows of inputs start at multiples of 16.
struct StreamRows {
  uint8_t* data;
  int64_t token_stride;
  int64_t stream_stride;

  [[nodiscard]] NARROWS_INLINE uint8_t* row(int64_t token, int stream = 0) const {
    return data + token * token_stride + stream * stream_stride;
  }
};

}  // namespace narrows
