// Thread block clusters and distributed shared memory.
#pragma once

#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/sm90/mbarrier.cuh"

namespace narrows::cuda {

/// The same shared memory offset in the cluster's CTA `rank`.
__device__ __forceinline__ uint32_t map_shared_rank(uint32_t address, uint32_t rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

/// Waits for every thread of the cluster that has not exited. It is relaxed, so it orders no memory accesses.
__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

/// Stores 16 bytes in any CTA of the cluster, and counts them on a barrier there. Both are from map_shared_rank.
__device__ __forceinline__ void st_async(uint32_t to, const uint4& words, Mbarrier done) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(done.address)
      : "memory");
}

/// The same for a range of this CTA's shared memory. The addresses and the size are multiples of 16.
__device__ __forceinline__ void bulk_copy_to_cluster(uint32_t to, uint32_t from, int bytes, Mbarrier done) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "r"(from), "r"(bytes), "r"(done.address)
               : "memory");
}

}  // namespace narrows::cuda
