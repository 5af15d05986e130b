// The producers of a dense GEMM: one thread loads the weights, one the tokens, and a warp the scales and biases.
//
// Issuing a stage's copies takes one thread about as long as a small tile takes to consume them. That is why weights
// and tokens have separate threads, and why the K loops only increment addresses computed once for each tile.
#pragma once

#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/sm90/prefetch_throttle.cuh"

namespace narrows::gemm::sm90 {

/// Where a producer writes its part of a stage.
struct StageTarget {
  uint32_t operand;
  uint32_t scales;
  cuda::Mbarrier full;
};

template <KernelConfig kConfig>
class PipelineProducer {
 public:
  __device__ PipelineProducer(const Cta<kConfig>& cta, const uint8_t* first_operand)
      : layout_(cta.layout()),
        stage_bytes_(cta.stage_bytes()),
        first_{cuda::shared_address(first_operand), cuda::shared_address(cta.scales(0)), cta.full_barrier(0)},
        next_(first_),
        until_wrap_(layout_.stages) {}

  /// Also arrives on the stage's full barrier, which then expects this producer's bytes.
  __device__ __forceinline__ StageTarget acquire_and_expect_tx(int bytes) {
    const StageTarget target = acquire();
    target.full.arrive_and_expect_tx(bytes);
    return target;
  }

  /// Waits until the next stage is empty.
  __device__ __forceinline__ StageTarget acquire() {
    const StageTarget target = next_;
    target.full[1].wait(phase_);
    next_ = {target.operand + stage_bytes_, target.scales + layout_.scale_bytes, target.full[2]};
    if (--until_wrap_ == 0) {
      next_ = first_;
      until_wrap_ = layout_.stages;
      phase_ ^= 1;
    }
    return target;
  }

 private:
  const SharedLayout& layout_;
  int stage_bytes_;
  StageTarget first_;
  StageTarget next_;
  int until_wrap_;
  uint32_t phase_ = 1;
};

/// Loads one operand of one tile by TMA. With multicast, each of the two CTAs loads half of B for both.
template <KernelConfig kConfig, bool kIsB>
class TmaLoader {
 public:
  /// For the tile that starts at `row`, of an operand with so many `rows`.
  __device__ __forceinline__ TmaLoader(const Cta<kConfig>& cta, const OperandMaps& maps, int row, int rows,
                                       cuda::CacheHint hint)
      : hint_(hint),
        multicasts_(kIsB && cta.scheduler().multicast > 1),
        row_in_tile_(multicasts_ ? cta.rank % 2 * (kRows / 2) : 0),
        row_(row + row_in_tile_),
        has_box_(row_ < rows),
        bytes_(clamped(rows - row, 0, kRows) * kBlockK * kBoxes),
        cta_mask_(static_cast<uint16_t>(0b11 << cta.multicast_rank())) {
    if (has_box_ && row_ > 0 && rows - row_ < (multicasts_ ? kRows / 2 : kRows)) {
      map_ = &maps.last_box;
      cuda::prefetch_tensor_map(map_);
    } else {
      map_ = &maps.boxes;
    }
  }

  /// What a stage receives, from both CTAs of a multicast.
  __device__ int bytes() const { return bytes_; }

  __device__ __forceinline__ void load(const StageTarget& to, int k_block) const {
    if (!has_box_) return;
#pragma unroll
    for (int i = 0; i < kBoxes; ++i) {
      const cuda::Box box = {map_, row_, (k_block * kBoxes + i) * kBlockK};
      const uint32_t first = to.operand + i * kRows * kBlockK;
      if (multicasts_) {
        cuda::tma_load_multicast(first + row_in_tile_ * kBlockK, box, to.full, cta_mask_, hint_);
      } else {
        cuda::tma_load(first, box, to.full, hint_);
      }
    }
  }

 private:
  static constexpr int kRows = kIsB ? kConfig.block_n : kBlockM;
  static constexpr int kBoxes = kIsB == kConfig.swap_ab ? kConfig.traits.token_bytes : 1;

  const CUtensorMap* map_;
  cuda::CacheHint hint_;
  bool multicasts_;
  int row_in_tile_;
  int row_;
  bool has_box_;
  int bytes_;
  uint16_t cta_mask_;
};

/// Of the group scales and zero points of 128 rows.
template <KernelConfig kConfig>
__device__ __forceinline__ int64_t tile_row_scale_bytes(const PackedMatrix& b) {
  const bool has_zero_points = kConfig.traits.token_bytes == 2 && b.has_zero_points;
  return b.groups * (kBlockM * (kConfig.traits.group_scale_bytes + (has_zero_points ? 1 : 0)));
}

/// Weights in fragment order: each stage's codes are contiguous, and so are its group scales.
template <KernelConfig kConfig>
__device__ __forceinline__ void load_fragment_tile(const Cta<kConfig>& cta, PipelineProducer<kConfig>& pipeline,
                                                   const Tile& tile, cuda::CacheHint hint,
                                                   PrefetchThrottle<kConfig>* throttle = nullptr) {
  constexpr int kBytes = Cta<kConfig>::kWeightBytes;
  const PackedMatrix& b = cta.matrix(tile);
  // An out-of-bounds tile reads the last one again, and its results are never stored.
  const int64_t channel_tile = smaller(tile.channel, static_cast<int>(cta.params().n) - 1) / kBlockM;
  const uint8_t* codes = b.codes + channel_tile * kBlockM * b.row_bytes + int64_t{tile.k_begin} * kBytes;
  const uint8_t* scales = b.group_byte(channel_tile * tile_row_scale_bytes<kConfig>(b));
  const int scale_bytes = cta.layout().scale_bytes;
  const int group_shift = b.group_size > kBlockK ? 1 : 0;  // A group of 256 spans two K blocks.
#pragma unroll 1
  for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block, codes += kBytes) {
    if (throttle != nullptr) throttle->wait(codes);
    const StageTarget to = pipeline.acquire_and_expect_tx(kBytes + scale_bytes);
    cuda::bulk_load(to.operand, codes, kBytes, to.full, hint);
    if (scale_bytes == 0) continue;
    cuda::bulk_load(to.scales, scales + static_cast<uint32_t>((k_block >> group_shift) * scale_bytes), scale_bytes,
                    to.full, hint);
  }
}

template <KernelConfig kConfig>
__device__ void load_weights(const Cta<kConfig>& cta) {
  // Packed weights are immutable, so their first stages load while the previous kernels are still running.
  if (!cta.params().b_is_packed) cuda::pdl_wait();
  const cuda::CacheHint hint =
      cta.scheduler().token_tiles == 1 ? cuda::CacheHint::kEvictFirst : cuda::CacheHint::kEvictNormal;
  PipelineProducer pipeline(cta, cta.weights(0));
  PrefetchThrottle throttle(cta);
  cta.for_each_tile([&](const Tile& tile) {
    if constexpr (kConfig.traits.converts_weights) {
      load_fragment_tile(cta, pipeline, tile, hint, &throttle);
    } else {
      const PackedMatrix& b = cta.params().b;
      const int rows = static_cast<int>(cta.params().n);
      const TmaLoader<kConfig, !kConfig.swap_ab> loader(cta, cta.arguments.weights, tile.channel, rows, hint);
      const uint8_t* codes = b.codes + smaller(tile.channel, rows - 1) * b.row_bytes;
#pragma unroll 1
      for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block) {
        throttle.wait(codes + k_block * kBlockK);
        loader.load(pipeline.acquire_and_expect_tx(loader.bytes()), k_block);
      }
    }
    if (cta.stages_output_in_pipeline() && cta.finishes(tile)) pipeline.acquire_and_expect_tx(0);
  });
}

template <KernelConfig kConfig>
__device__ void load_tokens(const Cta<kConfig>& cta) {
  constexpr bool kBlockScaled = kConfig.traits.block_scaled;
  const GemmParams& params = cta.params();
  PipelineProducer pipeline(cta, cta.tokens(0));
  uint32_t until_trigger = cta.arguments.plan.pdl_trigger;
  cta.for_each_tile([&](const Tile& tile) {
    const TmaLoader<kConfig, kConfig.swap_ab> loader(cta, cta.arguments.tokens, tile.token, static_cast<int>(params.m),
                                                     cuda::CacheHint::kEvictNormal);
    const int64_t scale_stride = params.a_scale_block_stride;
    // An out-of-bounds tile reads the first token's scales, and its results are never stored.
    const int token = tile.token < params.m ? tile.token : 0;
    const int scale_bytes = kBlockScaled ? smaller(kConfig.tokens(), static_cast<int>(scale_stride) - token) * 4 : 0;
    const float* scales = params.a_scale + tile.k_begin * scale_stride + token;
    cuda::pdl_wait();
#pragma unroll 1
    for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block, scales += scale_stride) {
      const StageTarget to = pipeline.acquire_and_expect_tx(loader.bytes() + scale_bytes);
      loader.load(to, k_block);
      if constexpr (kBlockScaled)
        cuda::bulk_load(to.scales, scales, scale_bytes, to.full, cuda::CacheHint::kEvictNormal);
      if (--until_trigger == 0) cuda::pdl_launch_dependents();
    }
    if (cta.stages_output_in_pipeline() && cta.finishes(tile)) pipeline.acquire_and_expect_tx(0);
  });
  cuda::pdl_launch_dependents();
}

/// Writes the weights' block scales into each stage. Their rows are not aligned well enough for TMA, so each lane loads
/// the scales of one of the next 32 K blocks, and stores them when its stage comes up.
template <KernelConfig kConfig>
__device__ __forceinline__ void load_block_scales(const Cta<kConfig>& cta, PipelineProducer<kConfig>& pipeline,
                                                  const Tile& tile) {
  constexpr int kScales = kConfig.channels() / kConfig.channels_per_scale();
  const GemmParams& params = cta.params();
  for (int first = tile.k_begin; first < tile.k_end; first += cuda::kWarpSize) {
    const int count = smaller(cuda::kWarpSize, tile.k_end - first);
    float scales[kScales];
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      const int row = smaller(cta.weight_row(tile, i * kConfig.channels_per_scale()), static_cast<int>(params.n) - 1);
      scales[i] =
          params.b.has_block_scales_by_row() ? 1 : cta.matrix(tile).scale_at(row, first + smaller(cta.lane, count - 1));
    }
#pragma unroll 1
    for (int lane = 0; lane < count; ++lane) {
      const StageTarget to = pipeline.acquire();
      __syncwarp();  // A lane that lagged past the stage's next release would miss the phase, and hang.
      if (lane == cta.lane) {
#pragma unroll
        for (int i = 0; i < kScales; ++i) cuda::store_shared(to.scales + (cta.stage_tokens() + i) * 4, scales[i]);
        to.full.arrive();
      }
    }
  }
  if (cta.stages_output_in_pipeline() && cta.finishes(tile)) {
    const StageTarget to = pipeline.acquire();
    __syncwarp();
    if (cta.lane == 0) to.full.arrive();
  }
}

template <KernelConfig kConfig>
__device__ void load_epilogue_scales(const Cta<kConfig>& cta) {
  const GemmParams& params = cta.params();
  EpilogueScales<kConfig>& scales = cta.epilogue_scales();
  constexpr bool kBlockScaled = kConfig.traits.block_scaled;
  const auto for_each_index = [&](int count, auto body) {
#pragma unroll
    for (int first = 0; first < count; first += cuda::kWarpSize) {
      if (first + cta.lane < count) body(first + cta.lane);
    }
  };
  uint32_t parity = 1;
  PipelineProducer pipeline(cta, cta.weights(0));
  // Like packed weights, their scales load before pdl_wait.
  if (!params.b_is_packed) cuda::pdl_wait();
  cta.for_each_tile([&](const Tile& tile) {
    if constexpr (kBlockScaled) load_block_scales(cta, pipeline, tile);
    if (!cta.finishes(tile)) return;
    cta.epilogue_scales_empty().wait(parity);
    parity ^= 1;
    const auto channel = [&](int i) { return smaller(tile.channel + i, static_cast<int>(params.n) - 1); };
    for_each_index(kBlockScaled ? 0 : kConfig.channels(), [&](int i) {
      scales.channel_scale[i] = cta.channel_scale(tile, channel(i));
      if (kConfig.has_zero_point()) scales.zero_point_term[i] = params.zero_point_term(channel(i));
    });
    cuda::pdl_wait();
    for_each_index(kConfig.channels(), [&](int i) { scales.bias[i] = params.bias_at(channel(i)); });
    for_each_index(kBlockScaled ? 0 : kConfig.tokens(), [&](int i) {
      const int token = smaller(tile.token + i, static_cast<int>(params.m) - 1);
      scales.token_scale[i] = kConfig.has_token_scales() ? params.a_scale[token * params.a_scale_stride] : 1;
    });
    cta.epilogue_scales_full().arrive();
  });
}

}  // namespace narrows::gemm::sm90
