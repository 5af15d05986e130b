// Copies one warp's run of K blocks into the stages with cp.async. In each stage, a warp has the place that its rows
// would have in a tile of the mma.sync GEMM, whose formats can so read them.
#pragma once

#include "cuda/cp_async_stream.cuh"
#include "kernels/gemm/gemv/plan.h"
#include "kernels/gemm/sm80/cta.cuh"

namespace narrows::gemm::gemv {

/// Rows 16 · index and the next 15 of an expert's matrix, and the first of the CTA's tokens that they multiply.
struct Strip {
  unsigned index;
  /// One register holds both.
  unsigned expert_and_token = 0;

  __device__ unsigned expert() const { return expert_and_token / kMaxTokens; }
  __device__ unsigned token() const { return expert_and_token % kMaxTokens; }
  __device__ Strip of_lane(int lane) const {
    return {__shfl_sync(cuda::kFullMask, index, lane), __shfl_sync(cuda::kFullMask, expert_and_token, lane)};
  }
};

/// A place in a warp's run.
struct Cursor {
  int strip;
  int k_block;
  int left;
};

template <sm80::KernelConfig kConfig>
class WeightLoader {
 public:
  /// Lane i has the CTA's strip i in `own`.
  __device__ __forceinline__ WeightLoader(const GemmParams& params, const Plan& plan, uint32_t memory,
                                          const sm80::WarpPlace<kConfig>& place, const Strip& own, const Cursor& first)
      : params_(params), plan_(plan), lane_(place.lane), own_(own), cursor_(first) {
    const unsigned warp = place.warp;
    uint32_t scales = 0;
    if constexpr (kInFragments) {
      to_ = warp * kStripBytes + lane_ * kChunkBytes;
      scales = warp / kTileStrips * plan.group_bytes + group_chunk(warp % kTileStrips) * kChunkBytes;
    } else {
      to_ = sm80::swizzled_offset(warp * kStripRows + lane_ / kRowChunks, lane_ % kRowChunks);
      scales = (warp * kStripRows + lane_) * sizeof(float);
    }
    to_scales_ = plan.shared.stage_scales + scales - to_;
    to_ += memory;
    start_strip();
  }

  __device__ bool is_done() const { return cursor_.left <= 0; }

  /// Commits a group, which is empty past the end of the run. The next stage lies `step` bytes further.
  __device__ __forceinline__ void load(int step) {
    if (!is_done()) {
      kInFragments ? copy_fragments() : copy_rows();
      --cursor_.left;
      if (++cursor_.k_block == plan_.k_blocks.value()) {
        cursor_.k_block = 0;
        ++cursor_.strip;
        start_strip();
      }
    }
    cuda::cp_async_commit();
    to_ += step;
  }

 private:
  static constexpr bool kInFragments = kConfig.traits.converts_weights;
  static constexpr unsigned kRowChunks = sm80::kRowBytes / kChunkBytes;
  static constexpr unsigned kTileStrips = kFragmentTile / kStripRows;
  static constexpr int kWarpBytes = cuda::kWarpSize * kChunkBytes;
  /// Of one K block.
  static constexpr unsigned kStripBytes = kStripRows * kBlockK * kConfig.traits.weight_bits / 8;

  /// This lane's chunk of a strip's scales and zero points, among those of its tile and K block. See
  /// PackedMatrix::group_offsets.
  __device__ __forceinline__ unsigned group_chunk(unsigned strip) const {
    constexpr unsigned kScaleBytes = kConfig.traits.group_scale_bytes;
    if constexpr (!kConfig.traits.group_scales_by_row) {
      return (lane_ / kScaleBytes * kTileStrips + strip) * kScaleBytes + lane_ % kScaleBytes;
    } else {
      constexpr unsigned kHalf = kTileStrips / 2;
      const unsigned scales = plan_.scale_chunks;
      const unsigned in_half = lane_ < scales ? strip % kHalf * scales
                                              : (kHalf - 1) * scales + strip % kHalf * (plan_.group_chunks - scales);
      return strip / kHalf * kHalf * plan_.group_chunks + in_half + lane_;
    }
  }

  __device__ __forceinline__ void start_strip() {
    const Strip strip = own_.of_lane(cursor_.strip);
    const unsigned index = strip.index;
    const unsigned expert = strip.expert() * plan_.expert_chunks;
    if constexpr (kInFragments) {
      const unsigned tile = index / kTileStrips;
      codes_ =
          expert + tile * kFragmentTile * plan_.row_chunks + index % kTileStrips * (kStripBytes / kChunkBytes) + lane_;
      scales_ = expert + tile * plan_.tile_group_chunks + group_chunk(index % kTileStrips);
    } else {
      const unsigned row = index * kStripRows;
      codes_ = expert + (row + lane_ / kRowChunks) * plan_.row_chunks + lane_ % kRowChunks;
      scales_ = expert * (kChunkBytes / sizeof(float)) +
                ((row + lane_) >> params_.b.scale_row_shift) * static_cast<unsigned>(params_.b.scale_row_stride);
    }
  }

  static __device__ const uint8_t* chunk_at(const void* first, unsigned chunk) {
    return static_cast<const uint8_t*>(first) + uint64_t{chunk} * kChunkBytes;
  }

  __device__ __forceinline__ void copy_fragments() const {
    const unsigned k_block = cursor_.k_block;
    const uint8_t* from = chunk_at(params_.b.codes, codes_ + k_block * (kTileStrips * kStripBytes / kChunkBytes));
#pragma unroll
    for (int done = 0; done < kStripBytes; done += kWarpBytes) cuda::cp_async_evict_first<128>(to_ + done, from + done);
    const unsigned group = (k_block >> plan_.group_shift) * kTileStrips * plan_.group_chunks;
    cuda::cp_async_if(lane_ < plan_.group_chunks, to_ + to_scales_, chunk_at(params_.b.group_scale, scales_ + group));
  }

  __device__ __forceinline__ void copy_rows() const {
    constexpr int kStepRows = cuda::kWarpSize / kRowChunks;
    const unsigned first = cursor_.k_block * kRowChunks;
    const bool is_inside = first + lane_ % kRowChunks < static_cast<unsigned>(params_.k) / kChunkBytes;
#pragma unroll
    for (int step = 0; step < kStripRows / kStepRows; ++step) {
      cuda::cp_async_evict_first<256>((to_ ^ step % 2 * kStepRows * kChunkBytes) + step * kWarpBytes,
                                      chunk_at(params_.b.codes, codes_ + first + step * kStepRows * plan_.row_chunks),
                                      is_inside);
    }
    if (kConfig.traits.block_scaled && lane_ < kStripRows) {
      cuda::cp_async_4(to_ + to_scales_, params_.b.scale + (scales_ + cursor_.k_block));
    }
  }

  const GemmParams& params_;
  const Plan& plan_;
  unsigned lane_;
  Strip own_;
  Cursor cursor_;
  /// This lane's first chunks of the strip, or for block scales its first float.
  unsigned codes_;
  unsigned scales_;
  /// The address of this lane's first chunk in the next stage to fill, and the distance from there to its scales.
  uint32_t to_;
  uint32_t to_scales_;
};

}  // namespace narrows::gemm::gemv
