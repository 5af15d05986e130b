// The two halves of a cluster barrier, and stores of single words to a cluster's CTAs.
#pragma once

#include <cstdint>

#include "cuda/sm90/cluster.cuh"

namespace narrows::cuda {

/// A warp can work between these two. As cluster_sync, they order no memory accesses.
__device__ __forceinline__ void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

/// As st_async, for four bytes.
__device__ __forceinline__ void st_async_word(uint32_t to, uint32_t word, Mbarrier done) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(to), "r"(word),
               "r"(done.address)
               : "memory");
}

}  // namespace narrows::cuda
