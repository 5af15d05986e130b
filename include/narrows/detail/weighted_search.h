// Quantizing with a knowledge of the inputs. It serves the Python package's calibration, and is no public API.
#pragma once

#include <cstdint>
#include <optional>

#include "narrows/weight.h"

namespace narrows::detail {

/// As quantize_weight. Where that searches for scales, the float `importance` [K] weights each column's squared error.
QuantizedWeight quantize_weighted(const Context& context, const Tensor& w, Scheme scheme,
                                  std::optional<int64_t> group_size, bool zero_points,
                                  const std::optional<Tensor>& importance);

}  // namespace narrows::detail
