// Prefix sums over the threads of a block.
#pragma once

#include <cstdint>

#include "cuda/warp.cuh"

namespace narrows::cuda {

/// The sum over this lane and the lower ones of its warp.
__device__ __forceinline__ uint32_t warp_inclusive_sum(uint32_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    asm volatile(
        "{\n.reg .pred exists;\n.reg .b32 lower;\n"
        "shfl.sync.up.b32 lower|exists, %0, %1, 0, 0xFFFFFFFF;\n@exists add.u32 %0, %0, lower;\n}"
        : "+r"(value)
        : "r"(distance));
  }
  return value;
}

struct PrefixSum {
  uint32_t before;  // Over the threads with a lower number.
  uint32_t total;
};

/// Every thread of the block, which has whole warps, makes the same calls. Each call holds one __syncthreads.
class BlockScan {
 public:
  /// Calls alternate between two buffers, so that a fast warp cannot overwrite what a slow one has yet to read.
  using Storage = uint32_t[2][kWarpSize];

  __device__ __forceinline__ explicit BlockScan(Storage& shared) : shared_(shared) {}

  __device__ __forceinline__ PrefixSum operator()(uint32_t value) {
    const unsigned lane = threadIdx.x % kWarpSize;
    const unsigned warp = threadIdx.x / kWarpSize;
    const uint32_t sum = warp_inclusive_sum(value);
    uint32_t* warp_sums = shared_[buffer_ ^= 1];
    if (lane == kWarpSize - 1) warp_sums[warp] = sum;
    __syncthreads();
    const uint32_t of_warp = lane < blockDim.x / kWarpSize ? warp_sums[lane] : 0;
    return {sum - value + __reduce_add_sync(kFullMask, lane < warp ? of_warp : 0),
            __reduce_add_sync(kFullMask, of_warp)};
  }

 private:
  Storage& shared_;
  int buffer_ = 0;
};

}  // namespace narrows::cuda
