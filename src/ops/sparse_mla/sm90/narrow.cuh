// The arithmetic for up to 32 heads. Both products are transposed, so that the heads are their columns, of which WGMMA
// takes as few as 8. Lane 4r + q has the heads 8j + 2q and that + 1, and in warp w the rows 16w + r and that + 8.
#pragma once

#include "cuda/convert.cuh"
#include "cuda/named_barrier.cuh"
#include "cuda/registers.cuh"
#include "cuda/sm90/stmatrix.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/sm90/wgmma_f16.cuh"
#include "ops/sparse_mla/sm90/softmax.cuh"

namespace narrows::mla_sm90 {

/// A lane's index-th head, and the first of its two sums. The other comes two later.
__device__ __forceinline__ int narrow_head(int index) { return index / 2 * 8 + lane_index() % 4 * 2 + index % 2; }
__device__ __forceinline__ constexpr int first_sum_of(int index) { return index / 2 * 4 + index % 2; }

template <DType kType, int kHeads>
class NarrowScorer {
 public:
  using Scores = float[kHeads / 2];

  __device__ __forceinline__ static void multiply(Scores& scores, cuda::BoxOperand queries, cuda::BoxOperand keys,
                                                  int step, bool add) {
    cuda::wgmma_f16<kType>(scores, keys, queries, step, add);
  }

  /// Each row of lanes in the first warp concludes another of its heads.
  __device__ __forceinline__ static int concluded_head() { return narrow_head(lane_index() / 4); }

  __device__ __forceinline__ void weigh(Scores& scores, uint64_t valid, TileScale scale, Note& note, uint32_t weights) {
    const auto own_valid = static_cast<uint32_t>(valid >> (16 * warp_in_group() + lane_index() / 4));
#pragma unroll
    for (int i = 0; i < kHeads / 2; ++i) {
      if ((own_valid >> i / 2 % 2 * 8 & 1) == 0) scores[i] = -INFINITY;
    }
    follow_peaks(scores, scale.logit, note);
#pragma unroll
    for (int j = 0; j < kHeads / 8; ++j) {
      uint32_t pairs[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* pair = scores + 4 * j + 2 * half;
        pairs[half] =
            cuda::pack_pair<kType>(heads_[2 * j].weigh(pair[0], scale), heads_[2 * j + 1].weigh(pair[1], scale));
      }
      const int piece = 2 * warp_in_group() + lane_index() / 8 % 2;
      cuda::stmatrix_x2_trans(swizzled(weights, 8 * j + lane_index() % 8, piece), pairs);
    }
  }

  __device__ __forceinline__ void conclude(const Arguments& arguments, Note& note, float sink) {
    float sums[kOwnHeads];
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) sums[i] = heads_[i].sum;
    cuda::named_barrier_sync<2>(kWarpgroupSize);
    reduce_over_terms(sums, note.exchange, [](float a, float b) { return a + b; });
    RunningSoftmax own;
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
      if (i == lane_index() / 4) own = {heads_[i].peak, sums[i]};
    }
    if (threadIdx.x % kWarpgroupSize < kHeads) conclude_head(arguments, note, concluded_head(), own, sink);
  }

 private:
  static constexpr int kOwnHeads = kHeads / 4;

  /// A head's terms are spread over all warps. Mostly one vote shows that no peak has to move.
  __device__ __forceinline__ void follow_peaks(const Scores& scores, float scale, Note& note) {
    float tops[kOwnHeads];
    bool passed = false;
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
      tops[i] = fmaxf(scores[first_sum_of(i)], scores[first_sum_of(i) + 2]) * scale;
      passed |= heads_[i].is_passed_by(tops[i]);
    }
    if (cuda::named_barrier_any<1>(passed, kWarpgroupSize)) {
      reduce_over_terms(tops, note.exchange, [](float a, float b) { return fmaxf(a, b); });
    }
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
      const float factor = heads_[i].follow(tops[i]);
      if (threadIdx.x % kWarpgroupSize < 4) note.rescale[narrow_head(i)] = factor;
    }
  }

  /// Another barrier must come between two uses of one `exchange`.
  template <class Combine>
  __device__ __forceinline__ static void reduce_over_terms(float (&values)[kOwnHeads], float4* exchange,
                                                           Combine combine) {
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
#pragma unroll
      for (int bit = 4; bit < kWarpSize; bit *= 2)
        values[i] = combine(values[i], __shfl_xor_sync(kFullMask, values[i], bit));
    }
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
      if (lane_index() < 4) reinterpret_cast<float*>(exchange + narrow_head(i))[warp_in_group()] = values[i];
    }
    cuda::named_barrier_sync<2>(kWarpgroupSize);
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
      const float4 warps = exchange[narrow_head(i)];
      values[i] = combine(combine(warps.x, warps.y), combine(warps.z, warps.w));
    }
  }

  RunningSoftmax heads_[kOwnHeads];
};

/// The rows of its sums are the dimensions of a box.
template <DType kType, int kHeads>
class NarrowSummer {
  static constexpr int kOwnHeads = kHeads / 4;

 public:
  static constexpr int kWarpgroups = 1;

  struct Factors {
    float of_head[kOwnHeads];
  };

  __device__ __forceinline__ explicit NarrowSummer(int /*warpgroup*/) {}

  __device__ __forceinline__ static Factors read(const float* factors) {
    Factors own;
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) own.of_head[i] = factors[narrow_head(i)];
    return own;
  }

  __device__ __forceinline__ void rescale(const Factors& factors) {
    bool unchanged = true;
#pragma unroll
    for (const float factor : factors.of_head) unchanged &= factor == 1;
    if (__all_sync(kFullMask, unchanged)) return;
#pragma unroll
    for (auto& box : sums_) {
#pragma unroll
      for (int i = 0; i < kHeads / 2; ++i) box[i] *= factors.of_head[i / 4 * 2 + i % 2];
    }
  }

  __device__ __forceinline__ void pin() {
#pragma unroll
    for (auto& box : sums_) cuda::fence_operand(box);
  }

  __device__ __forceinline__ void multiply(cuda::SharedOperand weights, uint32_t stage, bool add) {
    cuda::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kTileTerms / cuda::kWgmmaF16K; ++step) {
#pragma unroll
      for (int box = 0; box < kValueBoxes; ++box) {
        cuda::wgmma_f16<kType>(sums_[box], cuda::TransposedOperand{stage, kBoxBytes, box}, weights, step,
                               add || step > 0);
      }
    }
    cuda::wgmma_commit();
  }

  /// After the transposition, lane 4r + q has two neighbouring dimensions of a head that quad lane r / 2 had.
  __device__ __forceinline__ void store_results(uint16_t* out, int heads, const Factors& factors) const {
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
      const int head = i / 2 * 8 + lane_index() / 8 * 2 + i % 2;
      auto* to = reinterpret_cast<uint32_t*>(out + head * kMlaValueDims + 16 * warp_in_group()) + lane_index() % 8;
#pragma unroll
      for (int box = 0; box < kValueBoxes; ++box) {
        const float2 pair = scaled_pair(box, i, factors);
        const uint32_t neighbours = cuda::movmatrix_trans(cuda::pack_pair<kType>(pair.x, pair.y));
        if (head < heads) to[box * kBoxDims / 2] = neighbours;
      }
    }
  }

  __device__ __forceinline__ void store_partials(float* out, int heads, const Factors& factors) const {
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
      auto* to =
          reinterpret_cast<float4*>(out + narrow_head(i) * kMlaValueDims) + 8 * warp_in_group() + lane_index() / 4;
#pragma unroll
      for (int box = 0; box < kValueBoxes; box += 2) {
        const float2 low = scaled_pair(box, i, factors);
        const float2 high = scaled_pair(box + 1, i, factors);
        if (narrow_head(i) < heads) to[box * kBoxDims / 4] = {low.x, low.y, high.x, high.y};
      }
    }
  }

 private:
  __device__ __forceinline__ float2 scaled_pair(int box, int index, const Factors& factors) const {
    const float* sums = sums_[box] + first_sum_of(index);
    return {sums[0] * factors.of_head[index], sums[2] * factors.of_head[index]};
  }

  float sums_[kValueBoxes][kHeads / 2];
};

}  // namespace narrows::mla_sm90
