// The stages in shared memory. While a CTA reads one, it refills the one that it read before.
#pragma once

#include "cuda/named_barrier.cuh"
#include "kernels/gemm/sm80/producer.cuh"

namespace narrows::gemm::sm80 {

/// For each K block, all threads call `refill` for each of its parts, then `release`, and then `advance`.
template <KernelConfig kConfig>
class Pipeline {
 public:
  __device__ __forceinline__ Pipeline(const Arguments& arguments, uint8_t* memory)
      : plan_(arguments.plan),
        memory_(memory),
        producer_(arguments, cuda::shared_address(memory)),
        empty_(plan_.shared_bytes - plan_.stage_bytes) {}

  __device__ __forceinline__ const uint8_t* stage() const { return memory_ + stage_; }
  /// Between tiles, the epilogue may use it.
  __device__ __forceinline__ uint8_t* empty_stage() const { return memory_ + empty_; }

  /// Until the stage is full, and no warp reads the empty one.
  __device__ __forceinline__ void wait() const {
    cuda::cp_async_wait<kConfig.max_stages() - 2>(plan_.stages - 2);
    cuda::syncthreads_unaligned();
  }

  template <int kParts>
  __device__ __forceinline__ void refill(int part) const {
    producer_.template copy<kParts>(part, cuda::shared_address(memory_) + empty_);
  }

  /// Moves on to the next stage, and waits for it.
  __device__ __forceinline__ void release() {
    empty_ = stage_;
    stage_ += plan_.stage_bytes;
    if (stage_ == plan_.shared_bytes) stage_ = 0;
    wait();
  }

  __device__ __forceinline__ void advance() { producer_.advance(); }

  /// For a warp with nothing to multiply.
  __device__ __forceinline__ void skip(int k_blocks) {
#pragma unroll 1
    for (; k_blocks > 0; --k_blocks) refill<1>(0), release(), advance();
  }

 private:
  const Plan& plan_;
  uint8_t* memory_;
  Producer<kConfig> producer_;
  /// Byte offsets.
  int stage_ = 0;
  int empty_;
};

}  // namespace narrows::gemm::sm80
