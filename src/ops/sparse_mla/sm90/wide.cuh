// The arithmetic for 64 heads, which are the rows of both products. Lane 4r + q of warp w has heads 16w + r and that
// + 8.
#pragma once

#include "cuda/convert.cuh"
#include "cuda/named_barrier.cuh"
#include "cuda/registers.cuh"
#include "cuda/sm90/stmatrix.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/sm90/wgmma_f16.cuh"
#include "ops/sparse_mla/sm90/softmax.cuh"

namespace narrows::mla_sm90 {

__device__ __forceinline__ int wide_head(int half) { return 16 * warp_in_group() + lane_index() / 4 + 8 * half; }

template <DType kType>
class WideScorer {
 public:
  using Scores = float[kTileTerms / 2];

  __device__ __forceinline__ static void multiply(Scores& scores, cuda::BoxOperand queries, cuda::BoxOperand keys,
                                                  int step, bool add) {
    cuda::wgmma_f16<kType>(scores, queries, keys, step, add);
  }

  /// Lanes 0 and 1 of a quad conclude one of its heads each.
  __device__ __forceinline__ static int concluded_head() { return wide_head(lane_index() % 2); }

  __device__ __forceinline__ void weigh(Scores& scores, uint64_t valid, TileScale scale, Note& note, uint32_t weights) {
    if (valid != ~uint64_t{0}) mask(scores, valid >> lane_index() % 4 * 2);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = -INFINITY;
#pragma unroll
      for (int j = 0; j < kTileTerms / 8; ++j)
        top = fmaxf(top, fmaxf(scores[4 * j + 2 * half], scores[4 * j + 2 * half + 1]));
      top = fmaxf(top, __shfl_xor_sync(kFullMask, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kFullMask, top, 2));
      note.rescale[wide_head(half)] = heads_[half].follow(top * scale.logit);
    }
    // The weights replace keys that the other warps may still be reading.
    cuda::named_barrier_sync<1>(kWarpgroupSize);
    const uint32_t first = swizzled(weights, 16 * warp_in_group() + lane_index() % 16, lane_index() / 16);
#pragma unroll
    for (int step = 0; step < kTileTerms / 16; ++step) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float low = heads_[i % 2].weigh(scores[8 * step + 2 * i], scale);
        pairs[i] = cuda::pack_pair<kType>(low, heads_[i % 2].weigh(scores[8 * step + 2 * i + 1], scale));
      }
      cuda::stmatrix_x4<false>(first ^ 32 * step, pairs);
    }
  }

  __device__ __forceinline__ void conclude(const Arguments& arguments, Note& note, float sink) {
#pragma unroll
    for (RunningSoftmax& head : heads_) {
      head.sum += __shfl_xor_sync(kFullMask, head.sum, 1);
      head.sum += __shfl_xor_sync(kFullMask, head.sum, 2);
    }
    const bool second = lane_index() % 2 == 1;
    const RunningSoftmax own{second ? heads_[1].peak : heads_[0].peak, second ? heads_[1].sum : heads_[0].sum};
    if (lane_index() % 4 < 2) conclude_head(arguments, note, concluded_head(), own, sink);
  }

 private:
  __device__ __forceinline__ static void mask(Scores& scores, uint64_t valid) {
#pragma unroll
    for (int i = 0; i < kTileTerms / 2; ++i) {
      if ((valid >> (i / 4 * 8 + i % 2) & 1) == 0) scores[i] = -INFINITY;
    }
  }

  RunningSoftmax heads_[2];
};

/// Each of two warpgroups sums half of the dimensions.
template <DType kType>
class WideSummer {
 public:
  static constexpr int kWarpgroups = 2;

  struct Factors {
    float of_half[2];
  };

  __device__ __forceinline__ explicit WideSummer(int warpgroup) : first_dim_(warpgroup * kDims) {}

  __device__ __forceinline__ static Factors read(const float* factors) {
    return {factors[wide_head(0)], factors[wide_head(1)]};
  }

  __device__ __forceinline__ void rescale(const Factors& factors) {
    if (__all_sync(kFullMask, factors.of_half[0] == 1 && factors.of_half[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kDims / 2; ++i) sums_[i] *= factors.of_half[i / 2 % 2];
  }

  __device__ __forceinline__ void pin() { cuda::fence_operand(sums_); }

  /// Starts a batch on the early boxes, which are part 0, or on the others.
  __device__ __forceinline__ void multiply(cuda::SharedOperand weights, uint32_t stage, bool add, int part) {
    using Half = float[kDims / 4];
    const cuda::TransposedOperand values{stage + first_dim_ / kBoxDims * kBoxBytes, kBoxBytes,
                                         part * kDims / 2 / kBoxDims};
    cuda::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kTileTerms / cuda::kWgmmaF16K; ++step) {
      cuda::wgmma_f16<kType>(reinterpret_cast<Half*>(sums_)[part], weights, values, step, add || step > 0);
    }
    cuda::wgmma_commit();
  }

  __device__ __forceinline__ void store_results(uint16_t* out, int heads, const Factors& factors) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = factors.of_half[half];
      auto* to = reinterpret_cast<uint4*>(out + wide_head(half) * kMlaValueDims + first_dim_) + lane_index() % 4;
#pragma unroll
      for (int j = 0; j < kDims / 8; j += 4) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* sums = sums_ + 4 * (j + i) + 2 * half;
          pairs[i] = cuda::pack_pair<kType>(sums[0] * factor, sums[1] * factor);
        }
        transpose_in_quad(pairs);
        if (wide_head(half) < heads) __stcs(to + j, uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
      }
    }
  }

  __device__ __forceinline__ void store_partials(float* out, int heads, const Factors& factors) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = factors.of_half[half];
      auto* to = reinterpret_cast<float4*>(out + wide_head(half) * kMlaValueDims + first_dim_) + lane_index() % 4;
#pragma unroll
      for (int j = 0; j < kDims / 8; j += 2) {
        const float* sums = sums_ + 4 * j + 2 * half;
        if (wide_head(half) < heads)
          to[2 * j] = {sums[0] * factor, sums[1] * factor, sums[4] * factor, sums[5] * factor};
      }
    }
  }

 private:
  static constexpr int kDims = kMlaValueDims / kWarpgroups;

  /// Word i of lane q changes places with word q of lane i.
  __device__ __forceinline__ static void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
      const bool upper = (lane_index() & bit) != 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if ((i & bit) != 0) continue;
        const uint32_t received = __shfl_xor_sync(kFullMask, upper ? words[i] : words[i + bit], bit);
        words[i] = upper ? received : words[i];
        words[i + bit] = upper ? words[i + bit] : received;
      }
    }
  }

  int first_dim_;
  float sums_[kDims / 2];
};

}  // namespace narrows::mla_sm90
