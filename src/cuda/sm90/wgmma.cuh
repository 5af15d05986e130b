// WGMMA on 8-bit operands, through CuTe's instruction wrappers.
//
// One instruction adds A · Bᵀ to a 64 × N accumulator, with A of 64 × 32 and B of N × 32, both K-major.
// cuda/accumulator_layout.h says which element each register holds.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/mma_sm90_gmma.hpp>

#include <cstdint>
#include <type_traits>
#include <utility>

namespace narrows::cuda {

inline constexpr int kWgmmaM = 64;
inline constexpr int kWgmmaK = 32;

/// The address field of a matrix descriptor, in units of 16 bytes. Advancing it is cheaper than rebuilding it.
struct SharedDescriptor {
  uint32_t sixteens;

  __device__ __forceinline__ SharedDescriptor after(uint32_t bytes) const { return {sixteens + (bytes >> 4)}; }

  /// The descriptor of K step `step`: the 128-byte swizzle, with a stride of 1024 bytes between groups of eight rows.
  __device__ __forceinline__ uint64_t descriptor(int step) const {
    constexpr uint64_t kFormat = (uint64_t{1} << 62) | (uint64_t{1024 >> 4} << 32);
    return kFormat | (sixteens + step * (kWgmmaK >> 4));
  }
};

/// An operand in shared memory, as a TMA box with the 128-byte swizzle lays it out.
struct SharedOperand {
  uint32_t address;

  __device__ __forceinline__ SharedDescriptor packed() const { return {(address & 0x3FFFFU) >> 4}; }
  __device__ __forceinline__ uint64_t descriptor(int step) const { return packed().descriptor(step); }
};

/// An operand without a swizzle. Its rows' 16-byte chunks are interleaved, with `chunk_stride` bytes along a row.
struct InterleavedOperand {
  uint32_t address;
  uint32_t chunk_stride;

  __device__ __forceinline__ uint64_t descriptor(int step) const {
    constexpr uint64_t kEightRows = uint64_t{128 >> 4} << 32;
    return kEightRows | (chunk_stride << 12 | ((address + 2 * step * chunk_stride) & 0x3FFFFU) >> 4);
  }
};

/// An A operand in registers. In lane 4r + q, word 2c + h holds the bytes from 16c + 4q of row r + 8h.
struct RegisterOperand {
  uint32_t words[4];
};

template <class Accum, int kN>
struct Instructions;

#define NARROWS_WGMMA_FP8(n)                                                     \
  template <>                                                                    \
  struct Instructions<float, n> {                                                \
    using FromShared = cute::SM90::GMMA::MMA_64x##n##x32_F32E4M3E4M3_SS_TN<>;    \
    using FromRegisters = cute::SM90::GMMA::MMA_64x##n##x32_F32E4M3E4M3_RS_TN<>; \
  }
#define NARROWS_WGMMA(n)                                                   \
  template <>                                                              \
  struct Instructions<uint32_t, n> {                                       \
    using FromShared = cute::SM90::GMMA::MMA_64x##n##x32_S32S8S8_SS_TN;    \
    using FromRegisters = cute::SM90::GMMA::MMA_64x##n##x32_S32S8S8_RS_TN; \
  };                                                                       \
  NARROWS_WGMMA_FP8(n)
NARROWS_WGMMA(16);
NARROWS_WGMMA(32);
NARROWS_WGMMA(64);
NARROWS_WGMMA(80);
NARROWS_WGMMA(96);
NARROWS_WGMMA(128);
NARROWS_WGMMA(144);
NARROWS_WGMMA(160);
NARROWS_WGMMA(176);
NARROWS_WGMMA(192);
NARROWS_WGMMA(256);
NARROWS_WGMMA_FP8(72);
NARROWS_WGMMA_FP8(88);
#undef NARROWS_WGMMA
#undef NARROWS_WGMMA_FP8

template <class Instruction, class Accum, size_t... kIndex, class... Operands>
__device__ __forceinline__ void issue_wgmma(Accum* acc, std::index_sequence<kIndex...>, bool accumulate,
                                            const Operands&... operands) {
  using cute::SM90::GMMA::ScaleOut;
  Instruction::fma(operands..., acc[kIndex]..., accumulate ? ScaleOut::One : ScaleOut::Zero);
}

/// A uint32_t accumulator holds int32 and takes int8 operands. A float one takes E4M3.
template <class Accum, int kRegisters, class Operand>
__device__ __forceinline__ void wgmma(Accum (&acc)[kRegisters], Operand a, Operand b, int step, bool accumulate) {
  using Instruction = typename Instructions<Accum, 2 * kRegisters>::FromShared;
  issue_wgmma<Instruction>(acc, std::make_index_sequence<kRegisters>(), accumulate, a.descriptor(step),
                           b.descriptor(step));
}

template <class Accum, int kRegisters, class Operand>
__device__ __forceinline__ void wgmma(Accum (&acc)[kRegisters], const RegisterOperand& a, Operand b, int step,
                                      bool accumulate) {
  issue_wgmma<typename Instructions<Accum, 2 * kRegisters>::FromRegisters>(acc, std::make_index_sequence<kRegisters>(),
                                                                           accumulate, a.words[0], a.words[1],
                                                                           a.words[2], a.words[3], b.descriptor(step));
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for all but the latest kPending committed groups.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

}  // namespace narrows::cuda
