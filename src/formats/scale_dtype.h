// Callers give E8M0 scales as float8_e8m0fnu or as uint8. Kernels know only the second spelling.
#pragma once

#include "narrows/tensor.h"

namespace narrows {

inline DType kernel_dtype(const Tensor& tensor) {
  return tensor.dtype == DType::kFloat8E8M0 ? DType::kUInt8 : tensor.dtype;
}

}  // namespace narrows
