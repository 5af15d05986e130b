// The mma.sync of 16-bit floats with half the usual K.
#pragma once

#include <cstdint>

#include "narrows/tensor.h"

namespace narrows::cuda {

/// acc[0..3] += a[0..1] · b. Lane 4r + q holds columns 2q and 2q + 1: of A's rows r and r + 8, and of B's row r.
template <DType kType>
__device__ __forceinline__ void mma_m16n8k8(float* acc, const uint32_t* a, uint32_t b) {
#define NARROWS_MMA(type)                                                                                              \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                                         \
      : "r"(a[0]), "r"(a[1]), "r"(b))
  if constexpr (kType == DType::kBFloat16) {
    NARROWS_MMA("bf16");
  } else {
    NARROWS_MMA("f16");
  }
#undef NARROWS_MMA
}

}  // namespace narrows::cuda
