// The order in which the two consumer warpgroups use the tensor cores.
#pragma once

#include "cuda/named_barrier.cuh"
#include "kernels/gemm/sm90/cta.cuh"

namespace narrows::gemm::sm90 {

/// Makes the two warpgroups alternate on the tensor cores during one tile. Left alone they fall into lockstep, and then
/// both promote while the tensor cores idle.
template <bool kEnforced>
class PingPongBarrier {
 public:
  /// The second warpgroup starts with an arrival, and the first ends with a wait, which balances the barriers.
  __device__ __forceinline__ explicit PingPongBarrier(int warp) : second_(warp >= kConsumerWarps / 2) {
    if (second_) arrive();
  }
  __device__ __forceinline__ ~PingPongBarrier() {
    if (!second_) wait();
  }

  /// Waits until this warpgroup may issue.
  __device__ __forceinline__ void wait() const {
    if (!kEnforced) return;
    second_ ? cuda::named_barrier_sync<NamedBarrier::kPingPong1>(kConsumerThreads)
            : cuda::named_barrier_sync<NamedBarrier::kPingPong0>(kConsumerThreads);
  }
  /// Lets the other warpgroup issue.
  __device__ __forceinline__ void arrive() const {
    if (!kEnforced) return;
    second_ ? cuda::named_barrier_arrive<NamedBarrier::kPingPong0>(kConsumerThreads)
            : cuda::named_barrier_arrive<NamedBarrier::kPingPong1>(kConsumerThreads);
  }

 private:
  bool second_;
};

}  // namespace narrows::gemm::sm90
