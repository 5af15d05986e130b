// Warp-level constants and shuffles.
#pragma once

#include <cstdint>

namespace narrows::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;
/// Four neighbouring lanes, which share a row of an MMA accumulator.
inline constexpr int kQuadLanes = 4;
inline constexpr unsigned kFullMask = 0xFFFFFFFFU;

/// Butterfly reduction: every lane gets the maximum over its aligned group of kLanes lanes.
template <int kLanes>
__device__ __forceinline__ uint32_t max_in_lanes(uint32_t value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value = max(value, __shfl_xor_sync(kFullMask, value, step));
  return value;
}

/// Butterfly sum over each aligned group of kLanes lanes. All of them get the same bits.
template <int kLanes = kWarpSize>
__device__ __forceinline__ float sum_in_lanes(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kFullMask, value, step);
  return value;
}

/// A 4 × 4 transpose: element i of the quad's lane j becomes element j of its lane i.
template <class Word>
__device__ __forceinline__ void transpose_in_quad(Word (&words)[kQuadLanes], int lane) {
#pragma unroll
  for (int bit = 1; bit < kQuadLanes; bit *= 2) {
    const bool is_high = (lane & bit) != 0;
#pragma unroll
    for (int low = 0; low < kQuadLanes; ++low) {
      if ((low & bit) != 0) continue;
      const Word received = __shfl_xor_sync(kFullMask, is_high ? words[low] : words[low + bit], bit);
      words[low] = is_high ? received : words[low];
      words[low + bit] = is_high ? words[low + bit] : received;
    }
  }
}

}  // namespace narrows::cuda
