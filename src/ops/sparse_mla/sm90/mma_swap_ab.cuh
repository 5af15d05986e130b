// QK and PV for a block of 8, 16 or 32 heads, with A and B swapped: Sᵀ = K · Qᵀ and Oᵀ += Vᵀ · Pᵀ. WGMMA's M is always
// 64 but its N can be as small as 8, so the heads become N. Lane 4r + q holds the heads 8j + 2q and 8j + 2q + 1.
#pragma once

#include "cuda/accumulator_layout.h"
#include "cuda/convert.cuh"
#include "cuda/named_barrier.cuh"
#include "cuda/registers.cuh"
#include "cuda/sm90/stmatrix.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/sm90/wgmma_f16.cuh"
#include "ops/sparse_mla/sm90/softmax.cuh"

namespace narrows::mla::sm90 {

/// A thread's index-th head, and the first of that head's two accumulator registers. The second is two further on.
__device__ __forceinline__ int swap_ab_head(int index) {
  return index / 2 * 8 + cuda::accumulator_column(lane_index()) + index % 2;
}
__device__ __forceinline__ constexpr int first_register_of(int index) { return index / 2 * 4 + index % 2; }

template <DType kType, int kHeads>
class QkSwapAb {
 public:
  using Scores = float[kHeads / 2];

  __device__ __forceinline__ static void issue(Scores& scores, cuda::BoxOperand q, cuda::BoxOperand k, int step,
                                               bool accumulate) {
    cuda::wgmma_f16<kType>(scores, k, q, step, accumulate);
  }

  /// In the first warp, the lanes of quad r finalize their r-th head.
  __device__ __forceinline__ static int finalized_head() { return swap_ab_head(lane_index() / 4); }

  /// Stores the tile's probabilities at the shared address `probs`, and each head's rescale factor in the descriptor.
  __device__ __forceinline__ void softmax(Scores& scores, uint64_t valid, TileScale scale, TileDescriptor& descriptor,
                                          uint32_t probs) {
    const auto own_valid = static_cast<uint32_t>(valid >> (16 * warp_in_warpgroup() + lane_index() / 4));
#pragma unroll
    for (int i = 0; i < kHeads / 2; ++i) {
      if ((own_valid >> i / 2 % 2 * 8 & 1) == 0) scores[i] = -INFINITY;
    }
    update_maxima(scores, scale.logit, descriptor);
#pragma unroll
    for (int j = 0; j < kHeads / 8; ++j) {
      uint32_t pairs[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float* pair = scores + 4 * j + 2 * row;
        pairs[row] = cuda::pack_pair<kType>(heads_[2 * j].probability(pair[0], scale),
                                            heads_[2 * j + 1].probability(pair[1], scale));
      }
      const int chunk = 2 * warp_in_warpgroup() + lane_index() / 8 % 2;
      cuda::stmatrix_x2_trans(swizzled(probs, 8 * j + lane_index() % 8, chunk), pairs);
    }
  }

  __device__ __forceinline__ void finalize(const KernelArgs& args, TileDescriptor& descriptor, float sink) {
    float row_sums[kOwnHeads];
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) row_sums[i] = heads_[i].row_sum;
    cuda::named_barrier_sync<NamedBarrier::kReduce>(kWarpgroupSize);
    reduce_over_tokens(row_sums, descriptor.exchange, [](float a, float b) { return a + b; });
    OnlineSoftmax own;
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
      if (i == lane_index() / 4) own = {heads_[i].row_max, row_sums[i]};
    }
    if (threadIdx.x % kWarpgroupSize < kHeads) finalize_head(args, descriptor, finalized_head(), own, sink);
  }

 private:
  static constexpr int kOwnHeads = kHeads / 4;

  /// A head's tokens are spread over all four warps, so its maximum takes a reduction through shared memory. Usually
  /// one vote shows that no row_max has to move, and the reduction is skipped.
  __device__ __forceinline__ void update_maxima(const Scores& scores, float scale, TileDescriptor& descriptor) {
    float tile_max[kOwnHeads];
    bool any_rescale = false;
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
      tile_max[i] = fmaxf(scores[first_register_of(i)], scores[first_register_of(i) + 2]) * scale;
      any_rescale |= heads_[i].needs_rescale(tile_max[i]);
    }
    if (cuda::named_barrier_any<NamedBarrier::kSoftmax>(any_rescale, kWarpgroupSize)) {
      reduce_over_tokens(tile_max, descriptor.exchange, [](float a, float b) { return fmaxf(a, b); });
    }
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
      const float factor = heads_[i].update_max(tile_max[i]);
      if (threadIdx.x % kWarpgroupSize < 4) descriptor.rescale[swap_ab_head(i)] = factor;
    }
  }

  /// Reduces each value over the warpgroup's 64 tokens. Another barrier must come between two uses of one `exchange`.
  template <class Combine>
  __device__ __forceinline__ static void reduce_over_tokens(float (&values)[kOwnHeads], float4* exchange,
                                                            Combine combine) {
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
#pragma unroll
      for (int bit = 4; bit < kWarpSize; bit *= 2)
        values[i] = combine(values[i], __shfl_xor_sync(kFullMask, values[i], bit));
    }
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
      if (lane_index() < 4) reinterpret_cast<float*>(exchange + swap_ab_head(i))[warp_in_warpgroup()] = values[i];
    }
    cuda::named_barrier_sync<NamedBarrier::kReduce>(kWarpgroupSize);
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
      const float4 warps = exchange[swap_ab_head(i)];
      values[i] = combine(combine(warps.x, warps.y), combine(warps.z, warps.w));
    }
  }

  OnlineSoftmax heads_[kOwnHeads];
};

/// One warpgroup holds the whole output, as one accumulator of 64 dimensions × kHeads for each box of V.
template <DType kType, int kHeads>
class PvSwapAb {
  static constexpr int kOwnHeads = kHeads / 4;

 public:
  static constexpr int kWarpgroups = 1;

  struct Factors {
    float of_head[kOwnHeads];
  };

  __device__ __forceinline__ explicit PvSwapAb(int /*warpgroup*/) {}

  __device__ __forceinline__ static Factors read(const float* factors) {
    Factors own;
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) own.of_head[i] = factors[swap_ab_head(i)];
    return own;
  }

  __device__ __forceinline__ void rescale(const Factors& factors) {
    bool unchanged = true;
#pragma unroll
    for (const float factor : factors.of_head) unchanged &= factor == 1;
    if (__all_sync(kFullMask, unchanged)) return;
#pragma unroll
    for (auto& box : acc_) {
#pragma unroll
      for (int i = 0; i < kHeads / 2; ++i) box[i] *= factors.of_head[i / 4 * 2 + i % 2];
    }
  }

  __device__ __forceinline__ void fence_acc() {
#pragma unroll
    for (auto& box : acc_) cuda::fence_operand(box);
  }

  __device__ __forceinline__ void issue(cuda::SharedOperand probs, uint32_t stage, bool accumulate) {
    cuda::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kTileTokens / cuda::kWgmmaF16K; ++step) {
#pragma unroll
      for (int box = 0; box < kValueBoxes; ++box) {
        cuda::wgmma_f16<kType>(acc_[box], cuda::TransposedOperand{stage, kBoxBytes, box}, probs, step,
                               accumulate || step > 0);
      }
    }
    cuda::wgmma_commit();
  }

  /// After movmatrix, lane 4r + q holds two neighbouring dimensions of a head that lane r / 2 of each quad held before.
  __device__ __forceinline__ void store_results(uint16_t* out, int heads, const Factors& factors) const {
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
      const int head = i / 2 * 8 + lane_index() / 8 * 2 + i % 2;
      auto* to = reinterpret_cast<uint32_t*>(out + head * kMlaValueDims + 16 * warp_in_warpgroup()) + lane_index() % 8;
#pragma unroll
      for (int box = 0; box < kValueBoxes; ++box) {
        const float2 pair = scaled_pair(box, i, factors);
        const uint32_t neighbours = cuda::movmatrix_trans(cuda::pack_pair<kType>(pair.x, pair.y));
        if (head < heads) to[box * kBoxDims / 2] = neighbours;
      }
    }
  }

  /// Stores in register order, 16 bytes a thread. The combine kernel undoes the permutation.
  __device__ __forceinline__ void store_partials(float* out, int heads, const Factors& factors) const {
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
      auto* to =
          reinterpret_cast<float4*>(out + swap_ab_head(i) * kMlaValueDims) + 8 * warp_in_warpgroup() + lane_index() / 4;
#pragma unroll
      for (int box = 0; box < kValueBoxes; box += 2) {
        const float2 low = scaled_pair(box, i, factors);
        const float2 high = scaled_pair(box + 1, i, factors);
        if (swap_ab_head(i) < heads) to[box * kBoxDims / 4] = {low.x, low.y, high.x, high.y};
      }
    }
  }

 private:
  __device__ __forceinline__ float2 scaled_pair(int box, int index, const Factors& factors) const {
    const float* acc = acc_[box] + first_register_of(index);
    return {acc[0] * factors.of_head[index], acc[2] * factors.of_head[index]};
  }

  float acc_[kValueBoxes][kHeads / 2];
};

}  // namespace narrows::mla::sm90
