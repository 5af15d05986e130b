// mbarriers, and the fences that order ordinary accesses with those of TMA and WGMMA (the async proxy).
#pragma once

#include <cstdint>

namespace narrows::cuda {

/// A phase completes when all its arrivals and all its expected transaction bytes are in.
struct Mbarrier {
  static constexpr int kBytes = 8;

  uint32_t address;  // In shared memory.

  __device__ __forceinline__ Mbarrier operator[](int index) const { return {address + index * kBytes}; }

  __device__ __forceinline__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  __device__ __forceinline__ void arrive(int arrivals) const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  /// For an address from map_shared_rank.
  __device__ __forceinline__ void arrive_remote() const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
  }

  __device__ __forceinline__ void arrive_and_expect_tx(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  /// Waits until the phase with this parity has completed. On a new barrier, parity 1 passes at once.
  __device__ __forceinline__ void wait(uint32_t parity) const {
    asm volatile(
        "{\n.reg .pred done;\n"
        "AGAIN:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra AGAIN;\n}" ::"r"(address),
        "r"(parity)
        : "memory");
  }

  /// Whether `wait` would pass now.
  template <int kParity>
  __device__ __forceinline__ bool test_wait() const {
    uint32_t done;
    asm volatile("{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}"
                 : "=r"(done)
                 : "r"(address), "n"(kParity)
                 : "memory");
    return done != 0;
  }
};

/// Arrives once all of this thread's earlier cp.async copies have landed.
__device__ __forceinline__ void cp_async_mbarrier_arrive(Mbarrier barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address) : "memory");
}

/// Goes between initializing barriers and the sync after which TMA or another CTA may use them.
__device__ __forceinline__ void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;\nfence.proxy.async.shared::cta;" ::: "memory");
}

/// Goes between ordinary writes to shared memory and the TMA store or WGMMA that reads them.
__device__ __forceinline__ void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace narrows::cuda
