// Warpgroup matrix multiplication of 8-bit operands, on CuTe's instruction wrappers.
//
// One instruction adds A · Bᵀ to 64 × kColumns sums, with A of 64 × 32 and B of kColumns × 32. Warp w owns the rows
// from 16w on. In lane 4r + q, sum number 4j + 2h + e belongs to row r + 8h and column 8j + 2q + e.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/mma_sm90_gmma.hpp>

#include <cstdint>
#include <type_traits>
#include <utility>

namespace narrows::cuda {

inline constexpr int kMmaRows = 64;
inline constexpr int kMmaDepth = 32;

/// A SharedOperand whose address is in a descriptor's form, which takes fewer instructions to advance than to make.
struct PackedOperand {
  uint32_t sixteens;

  __device__ __forceinline__ PackedOperand after(uint32_t bytes) const { return {sixteens + (bytes >> 4)}; }

  /// For the 32 columns of one step: 128-byte swizzle, and 1024 bytes from each eight rows to the next.
  __device__ __forceinline__ uint64_t descriptor(int step) const {
    constexpr uint64_t kFormat = (uint64_t{1} << 62) | (uint64_t{1024 >> 4} << 32);
    return kFormat | (sixteens + step * (kMmaDepth >> 4));
  }
};

/// An operand in shared memory, as a box of tma.cuh lays it out.
struct SharedOperand {
  uint32_t address;

  __device__ __forceinline__ PackedOperand packed() const { return {(address & 0x3FFFFU) >> 4}; }
  __device__ __forceinline__ uint64_t descriptor(int step) const { return packed().descriptor(step); }
};

/// An int8 A operand in registers. Word 2c + h holds the columns from 16c + 4q on, of row r + 8h.
struct RegisterOperand {
  uint32_t words[4];
};

template <class Sum, int kColumns>
struct Instructions;

#define NARROWS_FP8_WIDTH(width)                                                  \
  template <>                                                                     \
  struct Instructions<float, width> {                                             \
    using FromShared = cute::SM90::GMMA::MMA_64x##width##x32_F32E4M3E4M3_SS_TN<>; \
  }
#define NARROWS_WGMMA_WIDTH(width)                                             \
  template <>                                                                  \
  struct Instructions<uint32_t, width> {                                       \
    using FromShared = cute::SM90::GMMA::MMA_64x##width##x32_S32S8S8_SS_TN;    \
    using FromRegisters = cute::SM90::GMMA::MMA_64x##width##x32_S32S8S8_RS_TN; \
  };                                                                           \
  NARROWS_FP8_WIDTH(width)
NARROWS_WGMMA_WIDTH(16);
NARROWS_WGMMA_WIDTH(32);
NARROWS_WGMMA_WIDTH(64);
NARROWS_WGMMA_WIDTH(80);
NARROWS_WGMMA_WIDTH(96);
NARROWS_WGMMA_WIDTH(128);
NARROWS_WGMMA_WIDTH(144);
NARROWS_WGMMA_WIDTH(160);
NARROWS_WGMMA_WIDTH(176);
NARROWS_WGMMA_WIDTH(192);
NARROWS_WGMMA_WIDTH(256);
NARROWS_FP8_WIDTH(72);
NARROWS_FP8_WIDTH(88);
#undef NARROWS_WGMMA_WIDTH
#undef NARROWS_FP8_WIDTH

template <class Instruction, class Sum, size_t... kIndex, class... Operands>
__device__ __forceinline__ void issue(Sum* sums, std::index_sequence<kIndex...>, bool add,
                                      const Operands&... operands) {
  using cute::SM90::GMMA::ScaleOut;
  Instruction::fma(operands..., sums[kIndex]..., add ? ScaleOut::One : ScaleOut::Zero);
}

/// Sums of uint32_t take int8 operands and hold int32. Sums of float take E4M3. Without `add`, they start from zero.
template <class Sum, int kSums, class Operand>
__device__ __forceinline__ void mma(Sum (&sums)[kSums], Operand a, Operand b, int step, bool add) {
  using Instruction = typename Instructions<Sum, 2 * kSums>::FromShared;
  issue<Instruction>(sums, std::make_index_sequence<kSums>(), add, a.descriptor(step), b.descriptor(step));
}

template <int kSums>
__device__ __forceinline__ void mma(uint32_t (&sums)[kSums], const RegisterOperand& a, SharedOperand b, int step,
                                    bool add) {
  issue<typename Instructions<uint32_t, 2 * kSums>::FromRegisters>(
      sums, std::make_index_sequence<kSums>(), add, a.words[0], a.words[1], a.words[2], a.words[3], b.descriptor(step));
}

/// The instructions are asynchronous, so the compiler must not move other uses of their registers past this point.
template <class Word, int kWords>
__device__ __forceinline__ void pin(Word (&words)[kWords]) {
#pragma unroll
  for (Word& word : words) {
    if constexpr (std::is_same_v<Word, float>) {
      asm volatile("" : "+f"(word)::"memory");
    } else {
      asm volatile("" : "+r"(word)::"memory");
    }
  }
}

__device__ __forceinline__ void begin_mma_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void end_mma_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for all batches but the latest kPending.
template <int kPending>
__device__ __forceinline__ void wait_for_mma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

}  // namespace narrows::cuda
