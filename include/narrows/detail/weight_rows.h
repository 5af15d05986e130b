// A weight's rows, joined, separated and looked up. It serves the Python package's modules, and is no public API.
#pragma once

#include <cstdint>
#include <span>

#include "narrows/weight.h"

namespace narrows::detail {

/// As concat_weights, but a part may end inside a block of scales. The result then has block scales for each row.
QuantizedWeight concat_any_rows(const Context& context, std::span<const QuantizedWeight> parts);

/// Undoes concat_weights for the part that had `scheme`, and became `count` rows from row `first` on.
QuantizedWeight slice_rows(const Context& context, const QuantizedWeight& weight, int64_t first, int64_t count,
                           Scheme scheme);

/// On the CPU, writes the real values of the int64 [T] `rows` of a weight [N, K] to the contiguous float32 `out` [T,
/// K].
void dequantize_rows(const Context& context, const QuantizedWeight& weight, const Tensor& rows, const Tensor& out);

}  // namespace narrows::detail
