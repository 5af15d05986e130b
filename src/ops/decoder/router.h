// The float GEMM that gives a mixture's router its logits.
#pragma once

#include <cstdint>

#include "cpu/dispatch.h"
#include "narrows/tensor.h"

namespace narrows {

inline constexpr int64_t kRouterTileExperts = 8;

/// logits [T, experts] = x [T, width] · weight [experts, width]ᵀ, all contiguous.
struct RouterGemm {
  const float* x;
  const void* weight;
  DType weight_dtype;
  float* logits;
  int64_t experts;
  int64_t width;
};

/// Writes a token's logits for up to kRouterTileExperts experts.
template <cpu::Isa kIsa>
void router_logits_cpu(const RouterGemm& gemm, int64_t token, int64_t first_expert);

}  // namespace narrows
