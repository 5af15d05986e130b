// What the tests of the operators on residual streams share.
#pragma once

#include "kernels/residual/view.h"
#include "runtime/device_call.h"
#include "support/harness.h"

namespace narrows::test {

inline constexpr ResidualShape kResidualShapes[] = {{1, 4, 8, DType::kBFloat16},    {17, 4, 136, DType::kFloat16},
                                                    {275, 4, 40, DType::kBFloat16}, {3, 4, 1032, DType::kFloat32},
                                                    {14, 1, 264, DType::kFloat32},  {5, 7, 24, DType::kBFloat16}};

/// The two may be rounded to neighbouring values of their type.
inline testing::AssertionResult nearly_same(const Tensor& got, const Tensor& want) {
  const Tensor as_float = DeviceCall({}, {}).contiguous(want, DType::kFloat32);
  return close_to(got, as_float, want.dtype == DType::kFloat32 ? 2e-3F : 1e-2F);
}

}  // namespace narrows::test
