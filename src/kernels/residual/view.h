// The residual streams of hyper-connections, [T, M, H], as kernels see them. In this folder and the operators that use
// it, a "stream" is one of those M residual streams.
#pragma once

#include <cstdint>

#include "formats/floats.h"

namespace narrows {

inline constexpr int kMaxStreams = 8;

struct ResidualShape {
  int64_t tokens;
  int streams;
  int width;  // A multiple of 8.
  DType dtype;
};

/// Contiguous rows of floats. Strides are in bytes, and the rows of inputs are aligned to 16 bytes.
struct ResidualView {
  uint8_t* data;
  int64_t token_stride;
  int64_t stream_stride;

  [[nodiscard]] NARROWS_INLINE uint8_t* row(int64_t token, int stream = 0) const {
    return data + token * token_stride + stream * stream_stride;
  }
};

}  // namespace narrows
