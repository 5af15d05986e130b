// What the kernel families' cost models share.
#pragma once

#include <cmath>

namespace narrows::gemm {

/// Of two times that overlap, but not perfectly.
inline double four_norm(double first, double second) { return std::sqrt(std::hypot(first * first, second * second)); }

}  // namespace narrows::gemm
