// The stream-K fix-up, through global memory.
//
// A CTA that leaves a tile unfinished writes its accumulators to its slot of the workspace, and then sets a flag for
// each warp. The CTA with the tile's last K block adds them in a fixed order, so results are deterministic. It waits
// only for CTAs with lower indices, which the GPU starts first, and for the part that each of those computes first.
#pragma once

#include <type_traits>

#include "cuda/basic_block.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/cuda/stream_k.h"

namespace narrows::gemm {

/// One warp's part, in CTAs of kWarps warps that each hold kFragments accumulator fragments of 16 × 8. Only the first
/// `live` fragments move.
template <int kWarps, int kFragments, class Accum>
class StreamKSlot {
 public:
  __device__ __forceinline__ StreamKSlot(const StreamKWorkspace& workspace, int cta, int warp, int lane, int live)
      : workspace_(workspace), own_warp_(cta * kWarps + warp), lane_(lane), live_(live) {}

  /// Afterwards, any lane of the warp may publish.
  __device__ __forceinline__ void store(const Accum (&acc)[4 * kFragments]) const {
    Four* to = partials();
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const auto own = [&](int i) { return static_cast<Element>(acc[4 * fragment + i]); };
      if (fragment < live_) __stcg(to + fragment * cuda::kWarpSize, Four{own(0), own(1), own(2), own(3)});
    }
    __syncwarp();
  }

  __device__ __forceinline__ void publish() const {
    cuda::store_release(workspace_.flags + own_warp_, workspace_.ready);
  }

  /// Waits for the same warp of the `others` CTAs before this one, and adds their accumulators. It has registers to
  /// load about kInFlight fragments at a time.
  template <int kInFlight = 8>
  __device__ __forceinline__ void add_earlier(int others, Accum (&acc)[4 * kFragments]) const {
    constexpr int kSlot = kWarps * cuda::kWarpSize * kFragments;
    uint64_t* flag = workspace_.flags + own_warp_ - (lane_ + 1) * kWarps;
    // A loop that lanes left one by one would cost the main loop its uniform registers.
    while (__any_sync(cuda::kFullMask, lane_ < others && cuda::load_acquire(flag) != workspace_.ready)) {
    }
    __syncwarp();
    if (lane_ < others) *flag = 0;  // The next launch may get the same memory.
    // Narrow tiles load several CTAs' slots in one round trip to L2.
    constexpr int kTogether = ceil_div(kInFlight, kFragments);
    // The widest have no registers for a whole slot.
    constexpr int kBatch = kFragments > 16 ? 16 : kTogether * kFragments;
    const Four* slots = partials();
#pragma unroll 1
    for (int left = others; left > 0; left -= kTogether, slots -= kTogether * kSlot) {
#pragma unroll
      for (int first = 0; first < kTogether * kFragments; first += kBatch) {
        if (first > 0) cuda::end_basic_block();
        Four loaded[kBatch];
#pragma unroll
        for (int i = first; i < first + kBatch; ++i) {
          const Four* from = slots - (i / kFragments + 1) * kSlot + i % kFragments * cuda::kWarpSize;
          loaded[i - first] = i / kFragments < left && i % kFragments < live_ ? __ldcg(from) : Four{};
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          Accum* own = acc + (first + i) % kFragments * 4;
          own[0] += loaded[i].x, own[1] += loaded[i].y, own[2] += loaded[i].z, own[3] += loaded[i].w;
        }
      }
    }
  }

 private:
  static constexpr bool kIsFloat = std::is_same_v<Accum, float>;
  using Element = std::conditional_t<kIsFloat, float, int>;
  using Four = std::conditional_t<kIsFloat, float4, int4>;

  __device__ __forceinline__ Four* partials() const {
    return static_cast<Four*>(workspace_.partials) + own_warp_ * kFragments * cuda::kWarpSize + lane_;
  }

  const StreamKWorkspace& workspace_;
  int own_warp_;
  int lane_;
  int live_;
};

}  // namespace narrows::gemm
