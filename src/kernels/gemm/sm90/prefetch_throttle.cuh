// Limits the weight loads in flight while the GEMM waits for its activations.
#pragma once

#include "cuda/global_memory.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "kernels/gemm/sm90/cta.cuh"

namespace narrows::gemm::sm90 {

/// Under PDL, the producer prefetches weights while the activation quantizer still runs. Unthrottled, those TMA loads
/// would queue microseconds of DRAM reads in front of the quantizer's. So until the first stage is full, the producer
/// issues a blocking one-byte load every few stages, which returns only when the queue before it has drained.
template <KernelConfig kConfig>
class PrefetchThrottle {
 public:
  __device__ explicit PrefetchThrottle(const Cta<kConfig>& cta)
      : first_full_(cta.full_barrier(0)),
        allowance_(cta.arguments.plan.prefetch_bytes),
        credit_(allowance_),
        stages_left_(allowance_ == 0 ? 0 : cta.layout().stages) {}

  /// Call it before loading each stage, whose first byte is at `codes`.
  __device__ __forceinline__ void wait(const uint8_t* codes) {
    if (stages_left_ == 0) return;
    --stages_left_;
    if (credit_ <= 0) {
      // Stage 0 cannot be refilled before all the stages have been issued, so parity 0 is still unambiguous.
      if (first_full_.test_wait<0>()) {
        stages_left_ = 0;
      } else {
        cuda::wait_for_round_trip(codes, allowance_ + 256);
        credit_ += allowance_;
      }
    }
    credit_ -= kStageBytes;
  }

 private:
  static constexpr int kStageBytes = Cta<kConfig>::kWeightBytes;

  cuda::Mbarrier first_full_;
  int allowance_;
  int credit_;
  int stages_left_;
};

}  // namespace narrows::gemm::sm90
