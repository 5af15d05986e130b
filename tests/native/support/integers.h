// int32 tensors on the host, for indices and lengths.
#pragma once

#include <algorithm>
#include <vector>

#include "support/harness.h"

namespace narrows::test {

inline Tensor integers(const Shape& shape, const std::vector<int32_t>& values) {
  Tensor tensor = host_tensor(DType::kInt32, shape);
  std::copy(values.begin(), values.end(), static_cast<int32_t*>(tensor.data));
  return tensor;
}

/// Each element is one of `choices`, at random.
inline Tensor drawn_from(const std::vector<int32_t>& choices, const Shape& shape) {
  Tensor tensor = random_codes(DType::kInt32, shape);
  auto* values = static_cast<int32_t*>(tensor.data);
  std::transform(values, values + tensor.numel(), values,
                 [&](uint32_t bits) { return choices[bits % choices.size()]; });
  return tensor;
}

}  // namespace narrows::test
