// Barriers and shared memory, within a block and across a cluster. Shared memory is named by 32-bit addresses.
#pragma once

#include <cstdint>

namespace narrows::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void store_shared(uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

__device__ __forceinline__ void store_shared(uint32_t address, const uint4& words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x), "r"(words.y), "r"(words.z),
               "r"(words.w)
               : "memory");
}

/// A predicated store, which the compiler cannot turn into a run-time index into its callers' registers.
__device__ __forceinline__ void store_shared_if(bool condition, uint32_t address, const uint4& words) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p st.shared.v4.b32 [%0], {%1, %2, %3, %4};\n}" ::"r"(address),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(static_cast<int>(condition))
               : "memory");
}

/// The same place in the shared memory of another block of the cluster.
__device__ __forceinline__ uint32_t address_in_block(uint32_t address, uint32_t rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

/// Waits for every thread of the cluster that has not exited. It orders no memory access, which makes it cheap.
__device__ __forceinline__ void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

/// A barrier among some warps of the block. __syncthreads has number 0.
template <int kNumber>
__device__ __forceinline__ void sync_named(int threads) {
  asm volatile("bar.sync %0, %1;" ::"n"(kNumber), "r"(threads) : "memory");
}

/// Counts towards that barrier without waiting for it.
template <int kNumber>
__device__ __forceinline__ void arrive_named(int threads) {
  asm volatile("bar.arrive %0, %1;" ::"n"(kNumber), "r"(threads) : "memory");
}

/// The same two, for a number that is the same in all those threads.
__device__ __forceinline__ void sync_named(uint32_t number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
__device__ __forceinline__ void arrive_named(uint32_t number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

/// As sync_named, and tells whether `condition` held in any of the threads.
template <int kNumber>
__device__ __forceinline__ bool any_named(bool condition, int threads) {
  uint32_t any;
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\nbar.red.or.pred p, %2, %3, p;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(any)
               : "r"(static_cast<int>(condition)), "n"(kNumber), "r"(threads)
               : "memory");
  return any != 0;
}

/// True in one lane of a converged warp.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected != 0;
}

/// An mbarrier. A phase ends when all arrivals and all expected bytes are in.
struct Barrier {
  static constexpr int kBytes = 8;

  uint32_t address;

  __device__ __forceinline__ Barrier operator[](int index) const { return {address + index * kBytes}; }

  __device__ __forceinline__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  __device__ __forceinline__ void arrive(int arrivals) const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  /// For a barrier whose address came from address_in_block.
  __device__ __forceinline__ void arrive_in_cluster() const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
  }

  __device__ __forceinline__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  /// Waits until the phase of this parity has ended. On a new barrier, parity 1 counts as ended.
  __device__ __forceinline__ void wait(uint32_t parity) const {
    asm volatile(
        "{\n.reg .pred done;\n"
        "AGAIN:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra AGAIN;\n}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

/// Stores 16 bytes in any block of the cluster, and counts them on a barrier there. Both come from address_in_block.
__device__ __forceinline__ void send_to_block(uint32_t to, const uint4& words, Barrier done) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(done.address)
      : "memory");
}

/// Between initializing barriers and the sync after which the copy engine or another block may use them.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;\nfence.proxy.async.shared::cta;" ::: "memory");
}

/// A place in a ring of buffers, with the parity of its lap.
struct RingPosition {
  int slot = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance(int slots) {
    if (++slot == slots) {
      slot = 0;
      parity ^= 1;
    }
  }
};

/// Every warp of a warpgroup must make the same call.
template <int kRegisters>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ __forceinline__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace narrows::cuda
