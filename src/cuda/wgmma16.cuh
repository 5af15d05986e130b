// Warpgroup matrix multiplication of bfloat16 or float16 operands in shared memory.
//
// One instruction adds A · Bᵀ to 64 × kColumns float32 sums, with A of 64 × 16 and B of kColumns × 16. The sums lie as
// wgmma.cuh describes, and a step of a SharedOperand is 16 columns.
#pragma once

#include "cuda/wgmma.cuh"
#include "narrows/tensor.h"

namespace narrows::cuda {

inline constexpr int kMma16Depth = 16;

/// A box among several. Unlike a SharedOperand for each, they cost one addition an instruction.
struct BoxOperand {
  uint32_t address;
  int box_stride;  // In bytes.
  int box;

  __device__ __forceinline__ uint64_t descriptor(int step) const {
    return SharedOperand{address}.descriptor(box * box_stride / kMmaDepth + step);
  }
};

/// An operand whose transpose lies in swizzled boxes of 64 columns, so that a step is 16 rows of every box.
struct TransposedOperand {
  uint32_t address;
  int box_stride;  // In bytes.
  int first_box = 0;

  __device__ __forceinline__ uint64_t descriptor(int step) const {
    const int offset = first_box * box_stride + step * kMma16Depth * 128;
    return SharedOperand{address}.descriptor(offset / kMmaDepth) + (static_cast<uint64_t>(box_stride >> 4) << 16);
  }
};

template <class Operand>
inline constexpr auto kMajorAxis =
    std::is_same_v<Operand, TransposedOperand> ? cute::SM90::GMMA::Major::MN : cute::SM90::GMMA::Major::K;

template <int kColumns, class A, class B>
struct Instructions16;

#define NARROWS_WGMMA16_WIDTH(width)                                                                     \
  template <class A, class B>                                                                            \
  struct Instructions16<width, A, B> {                                                                   \
    using BFloat16 = cute::SM90::GMMA::MMA_64x##width##x16_F32BF16BF16_SS<kMajorAxis<A>, kMajorAxis<B>>; \
    using Float16 = cute::SM90::GMMA::MMA_64x##width##x16_F32F16F16_SS<kMajorAxis<A>, kMajorAxis<B>>;    \
  }
NARROWS_WGMMA16_WIDTH(8);
NARROWS_WGMMA16_WIDTH(16);
NARROWS_WGMMA16_WIDTH(32);
NARROWS_WGMMA16_WIDTH(64);
NARROWS_WGMMA16_WIDTH(128);
#undef NARROWS_WGMMA16_WIDTH

/// A and B are each any of those operands. Without `add`, the sums start from zero.
template <DType kType, int kSums, class A, class B>
__device__ __forceinline__ void mma16(float (&sums)[kSums], A a, B b, int step, bool add) {
  using Width = Instructions16<2 * kSums, A, B>;
  using Instruction = std::conditional_t<kType == DType::kBFloat16, typename Width::BFloat16, typename Width::Float16>;
  issue<Instruction>(sums, std::make_index_sequence<kSums>(), add, a.descriptor(step), b.descriptor(step));
}

}  // namespace narrows::cuda
