// The steps of packing that other files share.
#pragma once

#include <vector>

#include "core/check.h"
#include "formats/weight_layout.h"
#include "runtime/device_call.h"

namespace narrows {

inline constexpr Check kPackWeight("pack_weight");

/// Checks the types, shapes and devices of `parts`. The layout lacks what depends on their values.
WeightLayout describe_parts(const WeightParts& parts);

/// Checks the values of the first-level scales, and of a static scheme's input scale and zero point.
void check_scale_values(const DeviceCall& call, const WeightParts& parts);

/// Checks the group index, and completes the layout for it. Returns RestoreTables::public_column followed by
/// stored_column, or nothing if the index only describes consecutive groups of an allowed size.
std::vector<int32_t> order_columns(const DeviceCall& call, const WeightParts& parts, WeightLayout& layout);

/// pack_weight. With `is_general`, a weight with groups takes the form that holds any values.
QuantizedWeight pack_parts(const Context& context, const WeightParts& parts, bool is_general);

/// The same float32 section of every expert, as one tensor of the public shape.
inline Tensor float_section(const WeightLayout& layout, const Tensor& storage, const float* first, const Shape& shape) {
  Tensor view = Tensor::contiguous(first, DType::kFloat32, layout.with_experts(shape), storage.device);
  if (layout.experts > 0) view.strides[0] = storage.numel() / layout.experts / size_of(DType::kFloat32);
  return view;
}

}  // namespace narrows
