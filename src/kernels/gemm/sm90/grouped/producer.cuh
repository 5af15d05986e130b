// The producers of a grouped GEMM. Whole warps run the tile loop, and elect_one picks the same lane for every tile.
#pragma once

#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/registers.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/warp_specialization.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/sm90/grouped/gather.cuh"
#include "kernels/gemm/sm90/kernel.cuh"

namespace narrows::gemm::sm90 {

/// As load_fragment_tile, for SwiGLU: the first half of a stage gets 64 gate rows and the second their up rows, and
/// likewise the group scales.
template <KernelConfig kConfig>
__device__ __forceinline__ void load_gated_fragment_tile(const Cta<kConfig>& cta, PipelineProducer<kConfig>& pipeline,
                                                         const Tile& tile, cuda::CacheHint hint) {
  constexpr int kBytes = Cta<kConfig>::kWeightBytes;
  const PackedMatrix b = cta.matrix(tile);
  const int scale_bytes = cta.layout().scale_bytes;
  const uint8_t* codes[2];
  const uint8_t* scales[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const unsigned row = cta.weight_row(tile, 8 * half);
    codes[half] = b.codes + row / kBlockM * kBlockM * b.row_bytes + row % kBlockM * (kBytes / kBlockM);
    scales[half] =
        b.group_byte(row / kBlockM * tile_row_scale_bytes<kConfig>(b) + row / kWarpgroupM % 2 * (scale_bytes / 2));
  }
  const int group_shift = b.group_size > kBlockK ? 1 : 0;
#pragma unroll 1
  for (int k_block = 0; k_block < tile.k_end; ++k_block) {
    const StageTarget to = pipeline.acquire_and_expect_tx(kBytes + scale_bytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      cuda::bulk_load(to.operand + half * kBytes / 2, codes[half], kBytes / 2, to.full, hint);
      codes[half] += kBytes;
      if (scale_bytes == 0) continue;
      cuda::bulk_load(to.scales + half * (scale_bytes / 2), scales[half] + (k_block >> group_shift) * scale_bytes,
                      scale_bytes / 2, to.full, cuda::CacheHint::kEvictNormal);
    }
  }
}

/// Weights as operand B come in two boxes, which with SwiGLU are the gate rows and their up rows.
template <KernelConfig kConfig>
__device__ __forceinline__ void load_unswapped_weights(const Cta<kConfig>& cta, PipelineProducer<kConfig>& pipeline,
                                                       const Tile& tile, cuda::CacheHint hint) {
  constexpr int kBytes = Cta<kConfig>::kWeightBytes;
#pragma unroll 1
  for (int k_block = 0; k_block < tile.k_end; ++k_block) {
    const StageTarget to = pipeline.acquire_and_expect_tx(kBytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int coordinates[] = {k_block * kBlockK, cta.weight_row(tile, half * kBlockM), 0, 0, tile.expert};
      cuda::tma_load(to.operand + half * kBytes / 2, &cta.arguments.weights.boxes, coordinates, to.full, hint);
    }
  }
  if (cta.stages_output_in_pipeline()) pipeline.acquire_and_expect_tx(0);
}

template <KernelConfig kConfig>
__device__ void load_grouped_weights(const Cta<kConfig>& cta) {
  PipelineProducer pipeline(cta, cta.weights(0));
  cta.tile_queue().claim_each(cta.arguments.grouped.work, cta.cluster, [&](const Tile& tile) {
    if (!cuda::elect_one()) return;
    // With the largest tiles, evict-first is slower even for weights that are read once.
    const cuda::CacheHint hint =
        tile.shares_weights || cta.stage_tokens() >= 192 ? cuda::CacheHint::kEvictNormal : cuda::CacheHint::kEvictFirst;
    if constexpr (kConfig.traits.converts_weights) {
      if (cta.is_gated()) return load_gated_fragment_tile(cta, pipeline, tile, hint);
      load_fragment_tile(cta, pipeline, tile, hint);
    } else if constexpr (!kConfig.swap_ab) {
      load_unswapped_weights(cta, pipeline, tile, hint);
    } else {
      // The axes of make_weight_map.
      int coordinates[] = {0, cta.is_gated() ? 0 : tile.channel, 0, cta.is_gated() ? tile.channel / 16 : 0,
                           tile.expert};
#pragma unroll 1
      for (int k_block = 0; k_block < tile.k_end; ++k_block, coordinates[0] += kBlockK) {
        const StageTarget to = pipeline.acquire_and_expect_tx(Cta<kConfig>::kWeightBytes);
        cuda::tma_load(to.operand, &cta.arguments.weights.boxes, coordinates, to.full, hint);
      }
    }
  });
}

/// Tokens that are already sorted by expert come by TMA, in as many boxes as cover the tile.
template <KernelConfig kConfig>
__device__ void load_sorted_tokens(const Cta<kConfig>& cta) {
  constexpr bool kBlockScaled = kConfig.traits.block_scaled;
  const GemmParams& params = cta.params();
  const int box = cta.arguments.grouped.box_tokens;
  PipelineProducer pipeline(cta, cta.tokens(0));
  cuda::pdl_wait();
  cta.for_each_tile([&](const Tile& tile) {
    if (!cuda::elect_one()) return;
    const int rows = (tile.tokens + box - 1) / box * box;
    const int scale_bytes = kBlockScaled ? ((tile.tokens + kTokenAlignment - 1) & -kTokenAlignment) * 4 : 0;
    const float* scales = params.a_scale + tile.token;
#pragma unroll 1
    for (int k_block = 0; k_block < tile.k_end; ++k_block, scales += params.a_scale_block_stride) {
      const StageTarget to = pipeline.acquire_and_expect_tx(rows * kConfig.token_row_bytes() + scale_bytes);
#pragma unroll 1
      for (int row = 0; row < rows; row += box) {
#pragma unroll
        for (int i = 0; i < kConfig.traits.token_bytes; ++i) {
          cuda::tma_load(
              to.operand + i * cta.token_box_bytes() + row * kBlockK,
              {&cta.arguments.tokens.boxes, tile.token + row, k_block * kConfig.token_row_bytes() + i * kBlockK},
              to.full, cuda::CacheHint::kEvictNormal);
        }
      }
      if constexpr (kBlockScaled)
        cuda::bulk_load(to.scales, scales, scale_bytes, to.full, cuda::CacheHint::kEvictNormal);
    }
    if (cta.stages_output_in_pipeline()) pipeline.acquire_and_expect_tx(0);
  });
}

/// Loads a tile's scales into registers before their buffer is empty, since with a short K the main loop would
/// otherwise finish before they arrive.
template <KernelConfig kConfig>
__device__ void load_grouped_epilogue_scales(const Cta<kConfig>& cta) {
  constexpr int kChannelsPerLane = kConfig.channels() / cuda::kWarpSize;
  constexpr int kTokensPerLane = ceil_div(kConfig.tokens(), cuda::kWarpSize);
  const GemmParams& params = cta.params();
  uint32_t parity = 1;
  PipelineProducer pipeline(cta, cta.weights(0));
  cta.for_each_tile([&](const Tile& tile) {
    int lane = cta.lane;
    cuda::make_opaque(lane);  // Otherwise every unrolled index stays in a register across tiles.
    float channel_scales[kChannelsPerLane] = {};
    float token_scales[kTokensPerLane] = {};
    if constexpr (kConfig.traits.block_scaled) {
      load_block_scales(cta, pipeline, tile);
    } else {
#pragma unroll
      for (int i = 0; i < kChannelsPerLane; ++i) {
        const int row = cta.weight_row(tile, i * cuda::kWarpSize + lane);
        channel_scales[i] = cta.channel_scale(tile, smaller(row, static_cast<int>(params.n) - 1));
      }
      int sources[kTokensPerLane];
#pragma unroll
      for (int i = 0; i < kTokensPerLane; ++i) {
        const int token = tile.token + smaller(i * cuda::kWarpSize + lane, tile.tokens - 1);
        sources[i] = kConfig.has_token_scales() ? cta.source_of(token) : 0;
      }
      cuda::pdl_wait();
#pragma unroll
      for (int i = 0; i < kTokensPerLane; ++i)
        token_scales[i] = kConfig.has_token_scales() ? __ldcg(params.a_scale + sources[i]) : 1;
    }
    cta.epilogue_scales_empty().wait(parity);
    parity ^= 1;
#pragma unroll
    for (int i = 0; i < kChannelsPerLane; ++i) {
      cta.epilogue_scales().channel_scale[i * cuda::kWarpSize + lane] = channel_scales[i];
    }
#pragma unroll
    for (int i = 0; i < kTokensPerLane; ++i) {
      const int token = i * cuda::kWarpSize + lane;
      if (token < cta.stage_tokens()) cta.epilogue_scales().token_scale[token] = token_scales[i];
    }
    cta.epilogue_scales_full().arrive();
  });
}

/// The fourth producer warp, where there is one, is the store warp or helps to gather.
template <KernelConfig kConfig>
__device__ __forceinline__ void produce_grouped(const Cta<kConfig>& cta) {
  if (cta.warp == kScaleWarp) {
    load_grouped_epilogue_scales(cta);
  } else if (cta.warp == kWeightWarp) {
    load_grouped_weights(cta);
  } else if (cta.warp == kStoreWarp && cta.stages_output_in_pipeline()) {
    run_store_warp(cta);
  } else if (cta.gathers() && (cta.warp == kTokenWarp || kGatherWarps<kConfig> == 2)) {
    gather_tokens<kConfig>(cta, cta.warp == kTokenWarp ? 0 : 1);
  } else if (cta.warp == kTokenWarp) {
    load_sorted_tokens(cta);
  } else {
    cta.for_each_tile([](const Tile&) {});
  }
}

}  // namespace narrows::gemm::sm90
