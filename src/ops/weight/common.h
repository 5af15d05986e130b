// Helpers that the weight functions share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/check.h"
#include "formats/floats.h"
#include "runtime/device_call.h"

namespace narrows {

/// Waits for the device.
inline std::vector<float> read_floats(const DeviceCall& call, const Tensor& tensor) {
  std::vector<float> values(tensor.numel());
  call.read(call.contiguous(tensor, DType::kFloat32), values.data());
  return values;
}

inline bool all_finite(const DeviceCall& call, const Tensor& tensor) {
  const std::vector<float> values = read_floats(call, tensor);
  return std::all_of(values.begin(), values.end(), [](float value) { return is_finite(value); });
}

inline void check_weight_shape(const Check& check, std::string_view name, const Shape& shape) {
  check.that((shape.rank() == 2 || shape.rank() == 3) && shape.product() > 0, name,
             " must be [N, K] or [E, N, K] with no empty axis, got ", shape);
}

}  // namespace narrows
