// Eight neighbouring floats or codes, which a thread moves at once.
#pragma once

#include <type_traits>

#include "cuda/convert.cuh"
#include "formats/codes.h"

namespace narrows::cuda {

inline constexpr int kVector = 8;

/// Eight floats as they lie in memory.
template <DType kType>
struct alignas(16) FloatVector {
  static constexpr int kBytes = kType == DType::kFloat32 ? 4 : 2;

  uint32_t words[kVector * kBytes / 4];

  /// Elements 2i and 2i + 1.
  __device__ __forceinline__ float2 pair(int i) const {
    if constexpr (kType == DType::kFloat32) {
      return {bits_float(words[2 * i]), bits_float(words[2 * i + 1])};
    } else {
      return unpack_pair<kType>(words[i]);
    }
  }

  __device__ __forceinline__ void set_pair(int i, float low, float high) {
    if constexpr (kType == DType::kFloat32) {
      words[2 * i] = float_bits(low), words[2 * i + 1] = float_bits(high);
    } else {
      words[i] = pack_pair<kType>(low, high);
    }
  }

  /// Loads this vector from global memory, with the evict-first cache hint.
  __device__ __forceinline__ FloatVector load_evict_first() const {
    FloatVector copy;
#pragma unroll
    for (int i = 0; i < sizeof(words) / sizeof(uint4); ++i) {
      reinterpret_cast<uint4*>(copy.words)[i] = __ldcs(reinterpret_cast<const uint4*>(words) + i);
    }
    return copy;
  }

  /// The largest magnitude_bits. 16-bit magnitudes sort as integers too, and are compared two at a time.
  __device__ __forceinline__ uint32_t amax() const {
    uint32_t top = 0;
    if constexpr (kType == DType::kFloat32) {
#pragma unroll
      for (const uint32_t word : words) top = max(top, word & ~kSignBit);
      return top;
    } else {
#pragma unroll
      for (const uint32_t word : words) top = __vmaxu2(top, word & 0x7FFF7FFFU);
      const float2 tops = unpack_pair<kType>(top);
      return max(magnitude_bits(tops.x), magnitude_bits(tops.y));
    }
  }
};

/// Eight codes as they lie in memory.
template <CodeType kType>
using CodeVector = std::conditional_t<codes_per_byte(kType) == 1, uint64_t, uint32_t>;

/// Codes 2i and 2i + 1.
template <CodeType kCode>
__device__ __forceinline__ float2 decode_pair(CodeVector<kCode> codes, int i) {
  if constexpr (kCode == CodeType::kFp8) {
    return unpack_e4m3_pair(static_cast<uint16_t>(codes >> (16 * i)));
  } else if constexpr (kCode == CodeType::kMxFp4) {
    // With its sign moved up, an E2M1 code is the E4M3 code of a value 64 times smaller.
    const uint32_t nibbles = (codes >> (8 * i) & 0x0FU) | (codes >> (8 * i) & 0xF0U) << 4;
    const float2 small = unpack_e4m3_pair(static_cast<uint16_t>((nibbles & 0x0707U) << 2 | (nibbles & 0x0808U) << 4));
    return {small.x * 64, small.y * 64};
  } else {
    constexpr int kBits = 8 / codes_per_byte(kCode);
    return {decode(kCode, static_cast<uint8_t>(codes >> (2 * i * kBits))),
            decode(kCode, static_cast<uint8_t>(codes >> ((2 * i + 1) * kBits)))};
  }
}

}  // namespace narrows::cuda
