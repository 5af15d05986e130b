// The producers: a thread each for the weights and the tokens of the stages, and a warp for each tile's factors.
//
// One thread needs about as long to issue a stage's copies as a narrow tile needs to use them, hence two, and hence
// loops that only add to what each tile has worked out.
#pragma once

#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/sm90/pacer.cuh"

namespace narrows::sm90 {

/// Where a producer puts its part of the next stage.
struct StageTarget {
  uint32_t operand;
  uint32_t scales;
  cuda::Mbarrier full;
};

/// A producer's side of the ring of stages.
template <Variant kVariant>
class StageWriter {
 public:
  __device__ StageWriter(const Block<kVariant>& block, const uint8_t* first_operand)
      : layout_(block.layout()),
        stage_bytes_(block.stage_bytes()),
        first_{cuda::shared_address(first_operand), cuda::shared_address(block.scales(0)), block.stage_full(0)},
        next_(first_),
        left_in_lap_(layout_.stages) {}

  /// Waits until the next stage is free, and announces this producer's bytes.
  __device__ __forceinline__ StageTarget claim(int bytes) {
    const StageTarget target = wait_for_next();
    target.full.arrive_and_expect_tx(bytes);
    return target;
  }

  __device__ __forceinline__ StageTarget wait_for_next() {
    const StageTarget target = next_;
    target.full[1].wait(parity_);
    next_ = {target.operand + stage_bytes_, target.scales + layout_.scale_bytes, target.full[2]};
    if (--left_in_lap_ == 0) {
      next_ = first_;
      left_in_lap_ = layout_.stages;
      parity_ ^= 1;
    }
    return target;
  }

 private:
  const SharedLayout& layout_;
  int stage_bytes_;
  StageTarget first_;
  StageTarget next_;
  int left_in_lap_;
  uint32_t parity_ = 1;
};

/// Loads one 8-bit operand's part of each stage. Each block of a pair loads half of the right operand, for both.
template <Variant kVariant, bool kIsRight>
class BoxLoader {
 public:
  /// For the tile that starts at `line`, of an operand with so many `lines`.
  __device__ __forceinline__ BoxLoader(const Block<kVariant>& block, const OperandMaps& maps, int line, int lines,
                                       cuda::CacheHint reuse)
      : reuse_(reuse),
        paired_(kIsRight && block.tiles().pair > 1),
        first_line_(paired_ ? block.rank % 2 * (kLines / 2) : 0),
        line_(line + first_line_),
        has_box_(line_ < lines),
        bytes_(clamped(lines - line, 0, kLines) * kSliceColumns),
        both_(static_cast<uint16_t>(0b11 << block.pair_rank())) {
    if (has_box_ && line_ > 0 && lines - line_ < (paired_ ? kLines / 2 : kLines)) {
      map_ = &maps.last_box;
      cuda::prefetch_tensor_map(map_);
    } else {
      map_ = &maps.boxes;
    }
  }

  /// What a stage receives, from both blocks of a pair.
  __device__ int bytes() const { return bytes_; }

  __device__ __forceinline__ void load(const StageTarget& to, int slice) const {
    if (!has_box_) return;
    const cuda::Box box = {map_, line_, slice * kSliceColumns};
    if (paired_) {
      cuda::tma_load_multicast(to.operand + first_line_ * kSliceColumns, box, to.full, both_, reuse_);
    } else {
      cuda::tma_load(to.operand, box, to.full, reuse_);
    }
  }

 private:
  static constexpr int kLines = kIsRight ? kVariant.width : kLeftLines;

  const CUtensorMap* map_;
  cuda::CacheHint reuse_;
  bool paired_;
  int first_line_;
  int line_;
  bool has_box_;
  int bytes_;
  uint16_t both_;
};

template <Variant kVariant>
__device__ __forceinline__ void load_four_bit_tile(const Block<kVariant>& block, StageWriter<kVariant>& writer,
                                                   const Tile& tile, cuda::CacheHint reuse,
                                                   Pacer<kVariant>* pacer = nullptr) {
  constexpr int kBytes = Block<kVariant>::kWeightBytes;
  constexpr int kGroupBytes = kLeftLines * (kVariant.kind == GemmKind::kInt4FloatGroups ? 4 : 1);
  const PackedMatrix& b = block.matrix(tile);
  // A tile past the last row reads the last one again, and nobody stores its results.
  const int64_t band = smaller(tile.row, static_cast<int>(block.params().n) - 1) / kLeftLines;
  const uint8_t* codes = b.codes + band * kLeftLines * b.row_bytes + int64_t{tile.first_slice} * kBytes;
  const uint8_t* scales = static_cast<const uint8_t*>(b.group_scale) + band * b.groups * kGroupBytes;
  const int scale_bytes = block.layout().scale_bytes;
  const int shared_by_two = b.group_size > kSliceColumns ? 1 : 0;
#pragma unroll 1
  for (int slice = tile.first_slice; slice < tile.last_slice; ++slice, codes += kBytes) {
    if (pacer != nullptr) pacer->wait(codes);
    const StageTarget to = writer.claim(kBytes + scale_bytes);
    cuda::bulk_load(to.operand, codes, kBytes, to.full, reuse);
    if (scale_bytes == 0) continue;
    cuda::bulk_load(to.scales, scales + static_cast<uint32_t>((slice >> shared_by_two) * scale_bytes), scale_bytes,
                    to.full, reuse);
  }
}

template <Variant kVariant>
__device__ void load_weights(const Block<kVariant>& block) {
  // Packed weights never change, so the first ones stream in while the previous kernels are still running.
  if (!block.params().b_is_packed) cuda::pdl_wait();
  const cuda::CacheHint reuse =
      block.tiles().token_groups == 1 ? cuda::CacheHint::kEvictFirst : cuda::CacheHint::kEvictNormal;
  StageWriter writer(block, block.weights(0));
  Pacer pacer(block);
  block.for_each_tile([&](const Tile& tile) {
    if constexpr (kVariant.has_four_bit_weights()) {
      load_four_bit_tile(block, writer, tile, reuse, &pacer);
    } else {
      const PackedMatrix& b = block.params().b;
      const int rows = static_cast<int>(block.params().n);
      const BoxLoader<kVariant, kVariant.tokens_left> loader(block, block.arguments.weights, tile.row, rows, reuse);
      const uint8_t* codes = b.codes + smaller(tile.row, rows - 1) * b.row_bytes;
#pragma unroll 1
      for (int slice = tile.first_slice; slice < tile.last_slice; ++slice) {
        pacer.wait(codes + slice * kSliceColumns);
        loader.load(writer.claim(loader.bytes()), slice);
      }
    }
    if (block.lends_stages()) writer.claim(0);
  });
}

template <Variant kVariant>
__device__ void load_tokens(const Block<kVariant>& block) {
  constexpr bool kHasScales = kVariant.kind == GemmKind::kFp8Block;
  const GemmParams& params = block.params();
  StageWriter writer(block, block.tokens(0));
  uint32_t until_release = block.arguments.plan.release_after;
  block.for_each_tile([&](const Tile& tile) {
    const BoxLoader<kVariant, !kVariant.tokens_left> loader(block, block.arguments.tokens, tile.token,
                                                            static_cast<int>(params.m), cuda::CacheHint::kEvictNormal);
    const int64_t scale_stride = params.a_scale_block_stride;
    // A tile past the last token reads the first one's scales, and nobody stores its results.
    const int token = tile.token < params.m ? tile.token : 0;
    const int scale_bytes = kHasScales ? smaller(kVariant.tokens(), static_cast<int>(scale_stride) - token) * 4 : 0;
    const float* scales = params.a_scale + tile.first_slice * scale_stride + token;
    cuda::pdl_wait();
#pragma unroll 1
    for (int slice = tile.first_slice; slice < tile.last_slice; ++slice, scales += scale_stride) {
      const StageTarget to = writer.claim(loader.bytes() + scale_bytes);
      loader.load(to, slice);
      if constexpr (kHasScales) cuda::bulk_load(to.scales, scales, scale_bytes, to.full, cuda::CacheHint::kEvictNormal);
      if (--until_release == 0) cuda::pdl_launch_dependents();
    }
    if (block.lends_stages()) writer.claim(0);
  });
  cuda::pdl_launch_dependents();
}

/// Puts the weights' scales into each stage. Their rows are too ragged for the copy engine, so each lane fetches the
/// scales of one slice in 32.
template <Variant kVariant>
__device__ __forceinline__ void load_block_scales(const Block<kVariant>& block, StageWriter<kVariant>& writer,
                                                  const Tile& tile) {
  constexpr int kRuns = kVariant.rows() / kVariant.run_rows();
  const GemmParams& params = block.params();
  for (int first = tile.first_slice; first < tile.last_slice; first += cuda::kWarpSize) {
    const int count = smaller(cuda::kWarpSize, tile.last_slice - first);
    float scales[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int row = smaller(block.weight_row(tile, run * kVariant.run_rows()), static_cast<int>(params.n) - 1);
      scales[run] = params.b.has_block_scales_by_row()
                        ? 1
                        : block.matrix(tile).scale_at(row, first + smaller(block.lane, count - 1));
    }
#pragma unroll 1
    for (int lane = 0; lane < count; ++lane) {
      const StageTarget to = writer.wait_for_next();
      __syncwarp();  // A lane that lagged past the stage's next release would wait for ever.
      if (lane == block.lane) {
#pragma unroll
        for (int run = 0; run < kRuns; ++run)
          cuda::store_shared(to.scales + (block.stage_tokens() + run) * 4, scales[run]);
        to.full.arrive();
      }
    }
  }
  if (block.lends_stages()) {
    const StageTarget to = writer.wait_for_next();
    __syncwarp();
    if (block.lane == 0) to.full.arrive();
  }
}

template <Variant kVariant>
__device__ void load_factors(const Block<kVariant>& block) {
  const GemmParams& params = block.params();
  Factors<kVariant>& factors = block.factors();
  constexpr bool kScaledInSum = kVariant.kind == GemmKind::kFp8Block;
  const auto for_each_place = [&](int count, auto body) {
#pragma unroll
    for (int first = 0; first < count; first += cuda::kWarpSize) {
      if (first + block.lane < count) body(first + block.lane);
    }
  };
  uint32_t parity = 1;
  StageWriter writer(block, block.weights(0));
  // As with the weights themselves, their scales need not wait if they are packed.
  if (!params.b_is_packed) cuda::pdl_wait();
  block.for_each_tile([&](const Tile& tile) {
    if constexpr (kScaledInSum) load_block_scales(block, writer, tile);
    block.factors_free().wait(parity);
    parity ^= 1;
    const auto row = [&](int place) { return smaller(tile.row + place, static_cast<int>(params.n) - 1); };
    for_each_place(kScaledInSum ? 0 : kVariant.rows(), [&](int place) {
      factors.row_scale[place] = params.b.scale_at(row(place));
      if (kVariant.has_zero_point()) factors.zero_point_term[place] = params.zero_point_term(row(place));
    });
    cuda::pdl_wait();
    for_each_place(kVariant.rows(), [&](int place) { factors.bias[place] = params.bias_at(row(place)); });
    for_each_place(kScaledInSum ? 0 : kVariant.tokens(), [&](int place) {
      const int token = smaller(tile.token + place, static_cast<int>(params.m) - 1);
      factors.token_scale[place] = params.a_scale[token * params.a_scale_stride];
    });
    block.factors_full().arrive();
  });
}

}  // namespace narrows::sm90
