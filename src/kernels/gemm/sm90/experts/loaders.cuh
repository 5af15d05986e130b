// The producers for a list of groups. Where one thread does a warp's work, the same one is elected for every tile.
#pragma once

#include "cuda/cp_async.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/warp_specialization.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/sm90/main_loop.cuh"

namespace narrows::sm90 {

/// The first half of a stage has 64 gates and the second their up projections, and likewise the group scales.
template <Variant kVariant>
__device__ __forceinline__ void load_gated_four_bit_tile(const Block<kVariant>& block, StageWriter<kVariant>& writer,
                                                         const Tile& tile, cuda::CacheHint reuse) {
  constexpr int kBytes = Block<kVariant>::kWeightBytes;
  const PackedMatrix b = block.matrix(tile);
  const uint8_t* codes[2];
  const uint8_t* scales[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const unsigned row = block.weight_row(tile, 8 * half);
    codes[half] = b.codes + row / kLeftLines * kLeftLines * b.row_bytes + row % kLeftLines * (kBytes / kLeftLines);
    scales[half] =
        static_cast<const uint8_t*>(b.group_scale) + row / kLeftLines * kLeftLines * b.groups + row % kLeftLines;
  }
  const int scale_bytes = block.layout().scale_bytes;
  const int shared_by_two = b.group_size > kSliceColumns ? 1 : 0;
#pragma unroll 1
  for (int slice = 0; slice < tile.last_slice; ++slice) {
    const StageTarget to = writer.claim(kBytes + scale_bytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      cuda::bulk_load(to.operand + half * kBytes / 2, codes[half], kBytes / 2, to.full, reuse);
      codes[half] += kBytes;
      if (scale_bytes == 0) continue;
      cuda::bulk_load(to.scales + half * kWarpgroupLines, scales[half] + (slice >> shared_by_two) * kLeftLines,
                      kWarpgroupLines, to.full, cuda::CacheHint::kEvictNormal);
    }
  }
}

/// In two halves, which may be the gates and their up projections.
template <Variant kVariant>
__device__ __forceinline__ void load_right_tile(const Block<kVariant>& block, StageWriter<kVariant>& writer,
                                                const Tile& tile, cuda::CacheHint reuse) {
  constexpr int kBytes = Block<kVariant>::kWeightBytes;
#pragma unroll 1
  for (int slice = 0; slice < tile.last_slice; ++slice) {
    const StageTarget to = writer.claim(kBytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int place[] = {slice * kSliceColumns, block.weight_row(tile, half * kLeftLines), 0, 0, tile.expert};
      cuda::tma_load(to.operand + half * kBytes / 2, &block.arguments.weights.boxes, place, to.full, reuse);
    }
  }
  if (block.lends_stages()) writer.claim(0);
}

template <Variant kVariant>
__device__ void load_expert_weights(const Block<kVariant>& block) {
  StageWriter writer(block, block.weights(0));
  block.for_each_tile([&](const Tile& tile) {
    if (!cuda::elect_one()) return;
    // With the widest tiles it measured faster to ask for nothing, even for weights that are read once.
    const cuda::CacheHint reuse = tile.shares_weights || block.stage_tokens() >= 192 ? cuda::CacheHint::kEvictNormal
                                                                                     : cuda::CacheHint::kEvictFirst;
    if constexpr (kVariant.has_four_bit_weights()) {
      if (block.is_gated()) return load_gated_four_bit_tile(block, writer, tile, reuse);
      load_four_bit_tile(block, writer, tile, reuse);
    } else if constexpr (kVariant.tokens_left) {
      load_right_tile(block, writer, tile, reuse);
    } else {
      // The axes of make_weight_map.
      int place[] = {0, block.is_gated() ? 0 : tile.row, 0, block.is_gated() ? tile.row / 16 : 0, tile.expert};
#pragma unroll 1
      for (int slice = 0; slice < tile.last_slice; ++slice, place[0] += kSliceColumns) {
        const StageTarget to = writer.claim(Block<kVariant>::kWeightBytes);
        cuda::tma_load(to.operand, &block.arguments.weights.boxes, place, to.full, reuse);
      }
    }
  });
}

/// Loads the boxes that hold a group's consecutive tokens.
template <Variant kVariant>
__device__ void load_group_tokens(const Block<kVariant>& block) {
  constexpr bool kHasScales = kVariant.kind == GemmKind::kFp8Block;
  const GemmParams& params = block.params();
  const int box = block.arguments.experts.box_tokens;
  StageWriter writer(block, block.tokens(0));
  cuda::pdl_wait();
  block.for_each_tile([&](const Tile& tile) {
    if (!cuda::elect_one()) return;
    const int lines = (tile.tokens + box - 1) / box * box;
    const int scale_bytes = kHasScales ? ((tile.tokens + kGroupAlignment - 1) & -kGroupAlignment) * 4 : 0;
    const float* scales = params.a_scale + tile.token;
#pragma unroll 1
    for (int slice = 0; slice < tile.last_slice; ++slice, scales += params.a_scale_block_stride) {
      const StageTarget to = writer.claim(lines * kSliceColumns + scale_bytes);
#pragma unroll 1
      for (int line = 0; line < lines; line += box) {
        cuda::tma_load(to.operand + line * kSliceColumns,
                       {&block.arguments.tokens.boxes, tile.token + line, slice * kSliceColumns}, to.full,
                       cuda::CacheHint::kEvictNormal);
      }
      if constexpr (kHasScales) cuda::bulk_load(to.scales, scales, scale_bytes, to.full, cuda::CacheHint::kEvictNormal);
    }
    if (block.lends_stages()) writer.claim(0);
  });
}

/// Eight lanes copy a token's slice, so kWarps warps copy a round of 4 · kWarps tokens at a time. Of each batch of
/// eight rounds, each of the eight lanes remembers where one round's token lies.
template <Variant kVariant>
__device__ void gather_tokens(const Block<kVariant>& block, int warp) {
  constexpr int kRoundLines = 4 * kGatherWarps<kVariant>;
  constexpr int kBatchLines = 8 * kRoundLines;
  constexpr int kBatches = ceil_div(kVariant.tokens(), kBatchLines);
  const GemmParams& params = block.params();
  const int piece = block.lane & 7;
  const int first_line = 4 * warp + (block.lane >> 3);
  const int own_line = piece * kRoundLines + first_line;
  StageWriter writer(block, block.tokens(0));
  cuda::pdl_wait();
  block.for_each_tile([&](const Tile& tile) {
    uint32_t sources[kBatches];
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      sources[batch] = block.source_of(tile.token + smaller(batch * kBatchLines + own_line, tile.tokens - 1));
    }
    const uint8_t* codes = params.a + piece * 16;
#pragma unroll 1
    for (int slice = 0; slice < tile.last_slice; ++slice, codes += kSliceColumns) {
      const StageTarget to = writer.wait_for_next();
#pragma unroll
      for (int batch = 0; batch < kBatches; ++batch) {
        if (batch > 0 && batch * kBatchLines >= tile.tokens) break;
        uint32_t rows[8];
#pragma unroll
        for (int round = 0; round < 8; ++round) rows[round] = __shfl_sync(cuda::kFullMask, sources[batch], round, 8);
#pragma unroll
        for (int round = 0; round < 8; ++round) {
          const int line = batch * kBatchLines + round * kRoundLines;
          const int swizzled = piece ^ first_line ^ round * kRoundLines % 8;
          const uint8_t* from = codes + uint64_t{rows[round]} * static_cast<uint32_t>(params.a_stride);
          if (line < tile.tokens)
            cuda::cp_async_16(to.operand + (line + first_line) * kSliceColumns + swizzled * 16, from, true);
        }
        if (kVariant.kind == GemmKind::kFp8Block && batch * kBatchLines + own_line < tile.tokens) {
          cuda::cp_async_4(to.scales + (batch * kBatchLines + own_line) * 4,
                           params.a_scale + slice * params.a_scale_block_stride + sources[batch]);
        }
      }
      cuda::cp_async_mbarrier_arrive(to.full);
    }
    if (block.lends_stages()) writer.wait_for_next().full.arrive();
  });
  cuda::cp_async_wait_all();
}

/// Fetches a tile's factors before their place is free, since a shallow tile is summed sooner than they would come.
template <Variant kVariant>
__device__ void load_expert_factors(const Block<kVariant>& block) {
  constexpr bool kScaledInSum = kVariant.kind == GemmKind::kFp8Block;
  constexpr int kRowTurns = kVariant.rows() / cuda::kWarpSize;
  constexpr int kTokenTurns = ceil_div(kVariant.tokens(), cuda::kWarpSize);
  const GemmParams& params = block.params();
  uint32_t parity = 1;
  StageWriter writer(block, block.weights(0));
  block.for_each_tile([&](const Tile& tile) {
    int lane = block.lane;
    asm volatile("" : "+r"(lane));  // Or the compiler keeps every turn's place in a register.
    float row_scales[kRowTurns] = {};
    float token_scales[kTokenTurns] = {};
    if constexpr (kScaledInSum) {
      load_block_scales(block, writer, tile);
    } else {
#pragma unroll
      for (int i = 0; i < kRowTurns; ++i) {
        const int row = block.weight_row(tile, i * cuda::kWarpSize + lane);
        row_scales[i] = block.matrix(tile).scale_at(smaller(row, static_cast<int>(params.n) - 1));
      }
      int sources[kTokenTurns];
#pragma unroll
      for (int i = 0; i < kTokenTurns; ++i) {
        sources[i] = block.source_of(tile.token + smaller(i * cuda::kWarpSize + lane, tile.tokens - 1));
      }
      cuda::pdl_wait();
#pragma unroll
      for (int i = 0; i < kTokenTurns; ++i) token_scales[i] = __ldcg(params.a_scale + sources[i]);
    }
    block.factors_free().wait(parity);
    parity ^= 1;
#pragma unroll
    for (int i = 0; i < kRowTurns; ++i) block.factors().row_scale[i * cuda::kWarpSize + lane] = row_scales[i];
#pragma unroll
    for (int i = 0; i < kTokenTurns; ++i) {
      const int place = i * cuda::kWarpSize + lane;
      if (place < block.stage_tokens()) block.factors().token_scale[place] = token_scales[i];
    }
    block.factors_full().arrive();
  });
}

/// The work of the warps after the consumers. The fourth, where there is one, sends results or helps to gather.
template <Variant kVariant>
__device__ __forceinline__ void produce_groups(const Block<kVariant>& block) {
  if (block.warp == kFactorWarp) {
    load_expert_factors(block);
  } else if (block.warp == kWeightWarp) {
    load_expert_weights(block);
  } else if (kVariant.has_sender() && block.warp == kSenderWarp) {
    if (block.lends_stages()) send_results(block);
  } else if (block.gathers()) {
    gather_tokens<kVariant>(block, block.warp == kTokenWarp ? 0 : 1);
  } else if (block.warp == kTokenWarp) {
    load_group_tokens(block);
  }
}

}  // namespace narrows::sm90
