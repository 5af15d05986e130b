// The two ends of a scoring kernel, for either family: query heads into shared memory, and scores into scratch memory.
#pragma once

#include "cuda/global_memory.cuh"
#include "ops/indexer/cuda/chunk.h"
#include "ops/indexer/cuda/formats.cuh"

namespace narrows::indexer {

/// A query head is a column of the MMA's B operand, and takes this many bytes in each panel. An 8-bit operand has one
/// panel, and a 16-bit one has two. The 16-byte pieces of column c are swizzled: piece i lies at i ^ c % 8.
inline constexpr int kColumnBytes = 128;

template <class Format>
inline constexpr int kPanelsOf = sizeof(typename Format::Operand) * kQuadLanes / kColumnBytes;

/// A quad converts one query head into the column at `to`. Returns the head's weight times its scale factor.
template <class Format, bool kAligned>
__device__ __forceinline__ float stage_query(const IndexerParams& params, int64_t row, int head, uint8_t* to,
                                             int panel_bytes) {
  using Scales = typename Format::Scales;
  const int lane = threadIdx.x % kQuadLanes;
  const int column = threadIdx.x / kQuadLanes;  // The same modulo 8.
  typename Format::Codes codes;
  load_quarter<kAligned>(codes, params.query(row, head) + lane * 16);
  const int64_t index = (row * params.heads + head) * params.q_scale_stride;
  const bool has_scale = std::is_same_v<Scales, MxScales> || params.q_scale != nullptr;
  const uint32_t scale =
      has_scale ? Scales::load(params.q_scale, params.q_scale_dtype, index, kAligned) : float_bits(1.0F);
  const float weight = params.weight(row, head) * Scales::factor(scale, params.q_scale_dtype);
  const typename Format::Operand operand = Format::convert(codes, Scales::deltas(scale), lane);
#pragma unroll
  for (int i = 0; i < 8 * kPanelsOf<Format>; ++i) {
    reinterpret_cast<uint32_t*>(to + i / 8 * panel_bytes)[(i ^ column) % 8 * kQuadLanes + lane] = operand.at[i];
  }
  return weight;
}

/// fmaxf skips a NaN, which ranks last.
__device__ __forceinline__ float max_with_lane(float score, int lane_distance) {
  return fmaxf(score, __shfl_xor_sync(cuda::kFullMask, score, lane_distance));
}

/// A row of a chunk's scratch memory, which has fewer than 2^32 words.
struct ScoreRow {
  const IndexerChunk& chunk;
  uint32_t first_word;

  [[nodiscard]] __device__ __forceinline__ ScoreRow after(int rows) const {
    return {chunk, first_word + rows * static_cast<uint32_t>(chunk.layout.scratch.end)};
  }

  __device__ __forceinline__ void advance() { first_word = after(1).first_word; }

  [[nodiscard]] __device__ __forceinline__ float* score(uint32_t key) const {
    return chunk.scratch + (first_word + key);
  }

  [[nodiscard]] __device__ __forceinline__ float* group_max(uint32_t key) const {
    return score(static_cast<uint32_t>(chunk.layout.scratch.group_max) + key / kGroupKeys);
  }

  /// A reduce-scatter in the quad: each lane has partial sums of all four scores, and ends with the whole of its own.
  /// That is (lane 0 + lane 1) + (lane 2 + lane 3) for all four, since addition commutes, and so equal keys tie.
  template <class Format>
  __device__ __forceinline__ void store(const float (&partials)[kQuadLanes], float factor, int first_key) const {
    const auto reduce_pair = [](float low, float high, int bit) {
      const bool is_high = (threadIdx.x & bit) != 0;
      return (is_high ? high : low) + __shfl_xor_sync(cuda::kFullMask, is_high ? low : high, bit);
    };
    const float total =
        reduce_pair(reduce_pair(partials[0], partials[1], 1), reduce_pair(partials[2], partials[3], 1), 2) *
        Format::kAccumScale * factor;
    const uint32_t key = first_key + threadIdx.x;
    *score(key) = total;
    const float best = max_with_lane(max_with_lane(max_with_lane(total, 1), 2), 4);
    cuda::store_global_if(threadIdx.x % kGroupKeys == 0, group_max(key), best);
  }
};

}  // namespace narrows::indexer
