// The entry to the Hopper kernels. Each kind is compiled in a file of its own.
#pragma once

#include <type_traits>

#include "kernels/gemm/sm90/plan.h"
#include "runtime/device_call.h"

namespace narrows::sm90 {

template <GemmKind kKind>
void launch(const DeviceCall& call, const GemmParams& params, const Plan& plan);

/// Calls body(kind) with the kind as a constant.
template <class Body>
void with_kind(GemmKind kind, Body body) {
  switch (kind) {
    case GemmKind::kInt8:
      return body(std::integral_constant<GemmKind, GemmKind::kInt8>());
    case GemmKind::kInt4:
      return body(std::integral_constant<GemmKind, GemmKind::kInt4>());
    case GemmKind::kInt4FloatGroups:
      return body(std::integral_constant<GemmKind, GemmKind::kInt4FloatGroups>());
    case GemmKind::kFp8:
      return body(std::integral_constant<GemmKind, GemmKind::kFp8>());
    case GemmKind::kFp8Block:
      return body(std::integral_constant<GemmKind, GemmKind::kFp8Block>());
    case GemmKind::kHalves:
      return body(std::integral_constant<GemmKind, GemmKind::kHalves>());
  }
}

}  // namespace narrows::sm90
