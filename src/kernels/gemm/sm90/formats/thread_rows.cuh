// Reads four-bit weights in CodeLayout::kFragments, and their group scales, from a stage.
#pragma once

#include "cuda/registers.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/sm90/cta.cuh"

namespace narrows::gemm::sm90 {

/// A thread's two rows of a stage's weights. They are 8 apart. With SwiGLU they are 64: a warp takes eight gate rows
/// from the stage's first half, and their up rows from the second.
///
/// Address arithmetic after a stage's barrier would delay its first WGMMA, so the offsets stay in registers.
template <KernelConfig kConfig, class Scale>
class ThreadRows {
 public:
  __device__ __forceinline__ explicit ThreadRows(const Cta<kConfig>& cta)
      : cta_(cta), distance_(cta.is_gated() ? kWarpgroupM : 8) {
    const unsigned first_row = (cta.is_gated() ? 8 : 16) * cta.warp;
    codes_ = cuda::pin(first_row * kRowBytes + cta.lane * sizeof(uint4));
    scales_ = cuda::pin(cta.layout().scales + (first_row + cta.lane / cuda::kQuadLanes) * sizeof(Scale));
  }

  __device__ __forceinline__ void read(int stage, uint4 (&codes)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      codes[i] = *reinterpret_cast<const uint4*>(cta_.weights(stage) + i * distance_ * kRowBytes + codes_);
  }

  /// Row i's in one of the stage's `groups` groups.
  __device__ __forceinline__ Scale scale(int stage, int i, int group = 0, int groups = 1) const {
    const int index = (stage * groups + group) * kBlockM + i * distance_;
    return *reinterpret_cast<const Scale*>(cta_.memory + index * sizeof(Scale) + scales_);
  }

 private:
  static constexpr int kRowBytes = kConfig.weight_row_bytes();

  const Cta<kConfig>& cta_;
  int distance_;
  /// The first row's byte offsets, in a stage and from the start of shared memory.
  uint32_t codes_;
  uint32_t scales_;
};

}  // namespace narrows::gemm::sm90
