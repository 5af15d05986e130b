// Chooses among the instantiations of a kernel for the float types.
#pragma once

#include <type_traits>

#include "narrows/tensor.h"

namespace narrows::cuda {

/// Calls body(tag), where decltype(tag)::value is the float type.
template <class Body>
void with_float_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(std::integral_constant<DType, DType::kFloat32>());
  if (dtype == DType::kBFloat16) return body(std::integral_constant<DType, DType::kBFloat16>());
  body(std::integral_constant<DType, DType::kFloat16>());
}

}  // namespace narrows::cuda
