// WGMMA on bfloat16 or float16 operands.
//
// One instruction adds A · Bᵀ to a 64 × N float32 accumulator, with A of 64 × 16 and B of N × 16. So here a K step of a
// SharedOperand is 16 columns.
#pragma once

#include "cuda/sm90/wgmma.cuh"
#include "narrows/tensor.h"

namespace narrows::cuda {

inline constexpr int kWgmmaF16K = 16;

/// One of several TMA boxes at a fixed stride. They share a base descriptor, so each WGMMA costs one addition.
struct BoxOperand {
  uint32_t address;
  int box_stride;  // In bytes.
  int box;

  __device__ __forceinline__ uint64_t descriptor(int step) const {
    return SharedOperand{address}.descriptor(box * box_stride / kWgmmaK + step);
  }
};

/// An MN-major operand in swizzled boxes of 64 columns, so that a K step is 16 rows of every box.
struct TransposedOperand {
  uint32_t address;
  int box_stride;  // In bytes.
  int first_box = 0;

  __device__ __forceinline__ uint64_t descriptor(int step) const {
    const int offset = first_box * box_stride + step * kWgmmaF16K * 128;
    return SharedOperand{address}.descriptor(offset / kWgmmaK) + (static_cast<uint64_t>(box_stride >> 4) << 16);
  }
};

template <class Operand>
inline constexpr auto kMajorAxis =
    std::is_same_v<Operand, TransposedOperand> ? cute::SM90::GMMA::Major::MN : cute::SM90::GMMA::Major::K;

template <int kN, class A, class B>
struct InstructionsF16;

#define NARROWS_WGMMA_F16(n)                                                                         \
  template <class A, class B>                                                                        \
  struct InstructionsF16<n, A, B> {                                                                  \
    using BFloat16 = cute::SM90::GMMA::MMA_64x##n##x16_F32BF16BF16_SS<kMajorAxis<A>, kMajorAxis<B>>; \
    using Float16 = cute::SM90::GMMA::MMA_64x##n##x16_F32F16F16_SS<kMajorAxis<A>, kMajorAxis<B>>;    \
  }
NARROWS_WGMMA_F16(8);
NARROWS_WGMMA_F16(16);
NARROWS_WGMMA_F16(32);
NARROWS_WGMMA_F16(64);
NARROWS_WGMMA_F16(128);
#undef NARROWS_WGMMA_F16

/// A and B are each any of those operands.
template <DType kType, int kRegisters, class A, class B>
__device__ __forceinline__ void wgmma_f16(float (&acc)[kRegisters], A a, B b, int step, bool accumulate) {
  using Shape = InstructionsF16<2 * kRegisters, A, B>;
  using Instruction = std::conditional_t<kType == DType::kBFloat16, typename Shape::BFloat16, typename Shape::Float16>;
  issue_wgmma<Instruction>(acc, std::make_index_sequence<kRegisters>(), accumulate, a.descriptor(step),
                           b.descriptor(step));
}

template <int kN>
struct RegisterInstructionsF16;

#define NARROWS_WGMMA_F16(n)                                                   \
  template <>                                                                  \
  struct RegisterInstructionsF16<n> {                                          \
    static constexpr auto kK = cute::SM90::GMMA::Major::K;                     \
    using BFloat16 = cute::SM90::GMMA::MMA_64x##n##x16_F32BF16BF16_RS<kK, kK>; \
    using Float16 = cute::SM90::GMMA::MMA_64x##n##x16_F32F16F16_RS<kK, kK>;    \
  }
NARROWS_WGMMA_F16(16);
NARROWS_WGMMA_F16(32);
NARROWS_WGMMA_F16(64);
NARROWS_WGMMA_F16(96);
NARROWS_WGMMA_F16(128);
NARROWS_WGMMA_F16(144);
NARROWS_WGMMA_F16(176);
NARROWS_WGMMA_F16(192);
NARROWS_WGMMA_F16(256);
#undef NARROWS_WGMMA_F16

template <DType kType, int kRegisters>
__device__ __forceinline__ void wgmma_f16(float (&acc)[kRegisters], const RegisterOperand& a, SharedDescriptor b,
                                          int step) {
  using Shape = RegisterInstructionsF16<2 * kRegisters>;
  using Instruction = std::conditional_t<kType == DType::kBFloat16, typename Shape::BFloat16, typename Shape::Float16>;
  issue_wgmma<Instruction>(acc, std::make_index_sequence<kRegisters>(), true, a.words[0], a.words[1], a.words[2],
                           a.words[3], b.descriptor(step));
}

}  // namespace narrows::cuda
