// Fills the stages with cp.async. Every thread copies its share of each, and runs stages - 1 K blocks ahead of the
// MMAs, across the ends of tiles.
//
// Rows past the end of an operand are not copied. Their stale data affects only results that are never stored.
#pragma once

#include <type_traits>

#include "cuda/cp_async.cuh"
#include "cuda/launch.cuh"
#include "kernels/gemm/sm80/cta.cuh"

namespace narrows::gemm::sm80 {

inline constexpr int kChunkBytes = 16;
inline constexpr int kRowChunks = kRowBytes / kChunkBytes;

/// A thread's share of an operand in rows: the same chunk of every kRowStep-th row.
template <KernelConfig kConfig>
struct RowShare {
  static constexpr int kRowStep = kConfig.threads() / kRowChunks;

  static __device__ __forceinline__ int first_row() { return static_cast<int>(threadIdx.x / kRowChunks); }
  static __device__ __forceinline__ int column() { return static_cast<int>(threadIdx.x % kRowChunks * kChunkBytes); }
  static __device__ __forceinline__ int offset() {
    return kept<kConfig>(swizzled_offset(first_row(), threadIdx.x % kRowChunks));
  }

  /// Copies the chunk of box number `box`, in rows of `row_bytes`. Unless kIsWhole, what lies past them becomes zeros.
  template <bool kIsWhole>
  static __device__ __forceinline__ void copy_if(bool condition, uint32_t to, const uint8_t* from, int box,
                                                 uint32_t row_bytes) {
    if constexpr (kIsWhole) {
      cuda::cp_async_if(condition, to, from);
    } else {
      const uint32_t first = static_cast<uint32_t>(box) * kRowBytes + column();
      cuda::cp_async_if(condition, to, from,
                        static_cast<int>(min(row_bytes - min(first, row_bytes), uint32_t{kChunkBytes})));
    }
  }
};

/// Weights in plain rows.
template <KernelConfig kConfig>
class RowLoader {
 public:
  __device__ __forceinline__ explicit RowLoader(const Arguments&) {}

  __device__ __forceinline__ void start(const Arguments& arguments, const Tile& tile) {
    const PackedMatrix b = offset_matrix(arguments.params.b, tile.expert * arguments.expert_bytes);
    rows_ = tile.tokens == 0 ? 0 : static_cast<int>(arguments.params.n) - tile.channel - Share::first_row();
    codes_ = b.codes + (tile.channel + Share::first_row()) * b.row_bytes + Share::column();
    if constexpr (kConfig.traits.block_scaled) {
      // A scale for each row also serves a shard that was cut inside a block.
      const bool has_scale = tile.tokens > 0 && threadIdx.x < kConfig.channels;
      scales_ = has_scale ? channel_scales(arguments, tile, threadIdx.x) : nullptr;
    }
  }

  template <bool kIsWhole>
  __device__ __forceinline__ void copy(const Arguments& arguments, uint32_t stage, int k_block) const {
    const GemmParams& params = arguments.params;
    const uint8_t* from = codes_ + static_cast<uint32_t>(k_block * kBlockK);
#pragma unroll
    for (int row = 0; row < kConfig.channels; row += Share::kRowStep, from += Share::kRowStep * params.b.row_bytes) {
      Share::template copy_if<kIsWhole>(row < rows_, stage + offset_ + row * kRowBytes, from, k_block,
                                        static_cast<uint32_t>(params.k));
    }
    if (kConfig.traits.block_scaled && scales_ != nullptr) {
      cuda::cp_async_4(stage + kConfig.scales_offset() + threadIdx.x * sizeof(float), scales_ + k_block);
    }
  }

 private:
  using Share = RowShare<kConfig>;

  int offset_ = Share::offset();
  const uint8_t* codes_;
  const float* scales_ = nullptr;
  /// From this thread's first row to the weight's end.
  int rows_;
};

/// Weights in fragment order: a packed tile's codes for one K block are contiguous, and so are its group scales.
template <KernelConfig kConfig>
class FragmentLoader {
 public:
  __device__ __forceinline__ explicit FragmentLoader(const Arguments& arguments)
      : group_shift_(kept<kConfig>(arguments.params.b.group_size > kBlockK ? 1 : 0)),
        scale_offset_(kept<kConfig>(kConfig.scales_offset() + scale_row() / kFragmentTile * arguments.plan.group_bytes +
                                    scale_byte())) {}

  __device__ __forceinline__ void start(const Arguments& arguments, const Tile& tile) {
    const PackedMatrix b = offset_matrix(arguments.params.b, tile.expert * arguments.expert_bytes);
    rows_ = tile.tokens == 0 ? 0 : min(static_cast<int>(arguments.params.n) - tile.channel, kConfig.channels);
    codes_ = b.codes + tile.channel * b.row_bytes + threadIdx.x * kChunkBytes;
    scales_ = b.group_byte((tile.channel + scale_row()) * b.groups * b.group_bytes() + scale_byte());
    has_scales_ = scale_row() < rows_ && scale_byte() < arguments.plan.group_bytes;
  }

  template <bool kIsWhole>
  __device__ __forceinline__ void copy(const Arguments& arguments, uint32_t stage, int k_block) const {
    constexpr int kTileBytes = kFragmentTile * kBlockK * kConfig.traits.weight_bits / 8;
#pragma unroll
    for (int row = 0; row < kConfig.channels; row += kFragmentTile) {
      const uint8_t* from = codes_ + row * arguments.params.b.row_bytes + int64_t{k_block} * kTileBytes;
      const uint32_t to = stage + row / kFragmentTile * kTileBytes + threadIdx.x * kChunkBytes;
#pragma unroll
      for (int done = 0; done < kTileBytes; done += kConfig.threads() * kChunkBytes) {
        cuda::cp_async_if(row < rows_, to + done, from + done);
      }
    }
    cuda::cp_async_if(has_scales_, stage + scale_offset_,
                      scales_ + int64_t{k_block >> group_shift_} * arguments.plan.group_bytes);
  }

 private:
  /// 128 threads copy the group scales of each packed tile.
  static __device__ __forceinline__ int scale_row() { return static_cast<int>(threadIdx.x & -kFragmentTile); }
  static __device__ __forceinline__ int scale_byte() {
    return static_cast<int>(threadIdx.x % kFragmentTile * kChunkBytes);
  }

  /// A group of 256 spans two K blocks.
  int group_shift_;
  int scale_offset_;
  const uint8_t* codes_;
  const uint8_t* scales_;
  int rows_;
  bool has_scales_;
};

template <KernelConfig kConfig>
class TokenLoader {
 public:
  __device__ __forceinline__ void start(const Arguments& arguments, const Tile& tile) {
    const auto source = [&](int token) { return token < tile.tokens ? source_row(arguments, tile, token) : 0; };
    rows_ = tile.tokens - Share::first_row();
#pragma unroll
    for (int i = 0; i < kRows; ++i) sources_[i] = source(Share::first_row() + i * Share::kRowStep);
    if constexpr (kConfig.traits.block_scaled) {
      scales_ = static_cast<int>(threadIdx.x) < tile.tokens ? arguments.params.a_scale + source(threadIdx.x) : nullptr;
    }
  }

  template <bool kIsWhole>
  __device__ __forceinline__ void copy(const GemmParams& params, uint32_t stage, int k_block) const {
    constexpr int kBoxes = kConfig.traits.token_bytes;
    const uint32_t to = stage + kConfig.tokens_offset() + offset_;
    const uint8_t* first = params.a + (static_cast<uint32_t>(k_block) * kBoxes * kRowBytes + Share::column());
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = i * Share::kRowStep;
      const uint8_t* from = first + sources_[i] * static_cast<uint64_t>(params.a_stride);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        Share::template copy_if<kIsWhole>(row < rows_, to + (box * kConfig.tokens + row) * kRowBytes,
                                          from + box * kRowBytes, k_block * kBoxes + box,
                                          static_cast<uint32_t>(params.k) * kBoxes);
      }
    }
    if (kConfig.traits.block_scaled && scales_ != nullptr) {
      cuda::cp_async_4(stage + kConfig.scales_offset() + (kConfig.channels + threadIdx.x) * sizeof(float),
                       scales_ + k_block * params.a_scale_block_stride);
    }
  }

 private:
  using Share = RowShare<kConfig>;
  static constexpr int kRows = ceil_div(kConfig.tokens, Share::kRowStep);

  int offset_ = Share::offset();
  uint32_t sources_[kRows];
  const float* scales_ = nullptr;
  /// From this thread's first row to the tile's end.
  int rows_;
};

enum class Operands { kWeights, kTokens, kBoth };

/// Each K block takes `copy` of the weights and of the tokens, which makes one cp.async group, and then `advance`.
template <KernelConfig kConfig>
class Producer {
 public:
  /// Fills all the stages but the last. Calls pdl_wait, but not before the early weights are on their way.
  __device__ __forceinline__ Producer(const Arguments& arguments, uint32_t first_stage)
      : arguments_(arguments), weights_(arguments) {
    const Plan& plan = arguments.plan;
    if (plan.early_stages == 0) cuda::pdl_wait();
    const Tile tile = own_tile(arguments, 0);
    weights_.start(arguments, tile);
    const int early = min(plan.early_stages, tile.k_end - tile.k_begin);
#pragma unroll 1
    for (int i = 0; i < early; ++i)
      weights_.template copy<false>(arguments, first_stage + i * plan.stage_bytes, tile.k_begin + i);
    cuda::pdl_wait();
    start_tokens(tile);
#pragma unroll 1
    for (int i = 0; i < plan.stages - 1; ++i) {
      if (i >= early) copy_k_block<Operands::kWeights, false>(first_stage + i * plan.stage_bytes);
      copy_k_block<Operands::kTokens, false>(first_stage + i * plan.stage_bytes);
      advance();
    }
  }

  /// The branch spares all but the last K block the work of stopping at the end of K.
  template <Operands kWhich>
  __device__ __forceinline__ void copy(uint32_t stage) const {
    const bool has_no_end = kWhich == Operands::kWeights && kConfig.traits.converts_weights;
    has_no_end || k_block_ < arguments_.plan.whole_k_blocks ? copy_k_block<kWhich, true>(stage)
                                                            : copy_k_block<kWhich, false>(stage);
  }

  /// After the last tile it stays in an empty one, whose groups are empty.
  __device__ __forceinline__ void advance() {
    if (++k_block_ != k_end_) return;
    const Tile tile = own_tile(arguments_, ++tile_index_);
    weights_.start(arguments_, tile);
    start_tokens(tile);
  }

 private:
  template <Operands kWhich, bool kIsWhole>
  __device__ __forceinline__ void copy_k_block(uint32_t stage) const {
    if constexpr (kWhich != Operands::kTokens) weights_.template copy<kIsWhole>(arguments_, stage, k_block_);
    if constexpr (kWhich != Operands::kWeights) {
      tokens_.template copy<kIsWhole>(arguments_.params, stage, k_block_);
      cuda::cp_async_commit();
    }
  }

  __device__ __forceinline__ void start_tokens(const Tile& tile) {
    tokens_.start(arguments_, tile);
    k_block_ = tile.k_begin, k_end_ = tile.k_end;
  }

  const Arguments& arguments_;
  std::conditional_t<kConfig.traits.converts_weights, FragmentLoader<kConfig>, RowLoader<kConfig>> weights_;
  TokenLoader<kConfig> tokens_;
  int tile_index_ = 0;
  int k_block_;
  int k_end_;
};

}  // namespace narrows::gemm::sm80
