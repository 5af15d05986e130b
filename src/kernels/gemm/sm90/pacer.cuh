// Slows the first filling of the ring to the speed of the memory.
#pragma once

#include "cuda/sm90/mbarrier.cuh"
#include "kernels/gemm/sm90/block.cuh"

namespace narrows::sm90 {

/// Filling every ring at once would queue microseconds of reads in front of those of the short kernel that the product
/// waits for. So until the tokens arrive, a block reads a byte after each few stages, which takes as long as the queue.
template <Variant kVariant>
class Pacer {
 public:
  __device__ explicit Pacer(const Block<kVariant>& block)
      : first_full_(block.stage_full(0)),
        allowance_(block.arguments.plan.paced_bytes),
        credit_(allowance_),
        stages_left_(allowance_ == 0 ? 0 : block.layout().stages) {}

  /// Before each stage, whose first byte is at `codes`.
  __device__ __forceinline__ void wait(const uint8_t* codes) {
    if (stages_left_ == 0) return;
    --stages_left_;
    if (credit_ <= 0) {
      if (tokens_are_in()) {
        stages_left_ = 0;
      } else {
        wait_for_byte(codes);
        credit_ += allowance_;
      }
    }
    credit_ -= kStageBytes;
  }

 private:
  static constexpr int kStageBytes = Block<kVariant>::kWeightBytes;

  /// The first stage cannot be refilled before the ring is full, so its barrier is still in its first two phases.
  __device__ __forceinline__ bool tokens_are_in() const {
    uint32_t ended;
    asm volatile("{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0;\nselp.u32 %0, 1, 0, p;\n}"
                 : "=r"(ended)
                 : "r"(first_full_.address)
                 : "memory");
    return ended != 0;
  }

  __device__ __forceinline__ void wait_for_byte(const uint8_t* address) const {
    uint32_t byte;
    asm volatile("ld.global.L1::no_allocate.u8 %0, [%1];" : "=r"(byte) : "l"(address));
    // Never true, but the next copy must wait to find that out.
    asm volatile("{\n.reg .pred p;\nsetp.eq.u32 p, %0, %1;\n@p nanosleep.u32 0;\n}" ::"r"(byte), "r"(allowance_ + 256)
                 : "memory");
  }

  cuda::Mbarrier first_full_;
  int allowance_;
  int credit_;
  int stages_left_;
};

}  // namespace narrows::sm90
