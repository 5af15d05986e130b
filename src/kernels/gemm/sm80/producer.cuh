// Fills the stages with cp.async. Every thread copies its share of each, and runs stages - 1 K blocks ahead of the
// MMAs, across the ends of tiles.
//
// Rows past the end of an operand are not copied. Their stale data affects only results that are never stored.
// Chunks past the end of K become zeros, and a chunk that holds the end has zeros after it already.
#pragma once

#include <type_traits>

#include "cuda/cp_async.cuh"
#include "cuda/global_memory.cuh"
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
    return opaque(swizzled_offset(first_row(), threadIdx.x % kRowChunks));
  }
};

/// Weights in plain rows.
template <KernelConfig kConfig>
class RowLoader {
 public:
  static constexpr int kChunks = kConfig.channels / RowShare<kConfig>::kRowStep;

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

  __device__ __forceinline__ void copy(const Arguments& arguments, int chunk, uint32_t stage, uint32_t k_block) const {
    const GemmParams& params = arguments.params;
    const int row = chunk * Share::kRowStep;
    const uint32_t column = k_block * kBlockK;
    cuda::cp_async_if(row < rows_, stage + offset_ + row * kRowBytes,
                      cuda::row_address(codes_ + column, row, static_cast<uint32_t>(params.b.row_bytes)),
                      column + Share::column() < static_cast<uint32_t>(params.k));
    if (kConfig.traits.block_scaled && chunk == 0) {
      cuda::cp_async_if<sizeof(float)>(
          scales_ != nullptr, stage + kConfig.scales_offset() + threadIdx.x * sizeof(float), scales_ + k_block);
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
  static constexpr int kChunks = kConfig.tokens_offset() / kChunkBytes / kConfig.threads();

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

  __device__ __forceinline__ void copy(const Arguments& arguments, int chunk, uint32_t stage, uint32_t k_block) const {
    constexpr int kTileBytes = kFragmentTile * kBlockK * kConfig.traits.weight_bits / 8;
    const int offset = chunk * kConfig.threads() * kChunkBytes;
    const int row = offset / kTileBytes * kFragmentTile;
    const uint8_t* from = cuda::row_address(codes_, k_block, kTileBytes) + row * arguments.params.b.row_bytes;
    cuda::cp_async_if(row < rows_, stage + threadIdx.x * kChunkBytes + offset, from + offset % kTileBytes);
    if (chunk > 0) return;
    cuda::cp_async_if(has_scales_, stage + scale_offset_,
                      cuda::row_address(scales_, k_block >> group_shift_, arguments.plan.group_bytes));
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
  static constexpr int kRows = ceil_div(kConfig.tokens, RowShare<kConfig>::kRowStep);
  static constexpr int kBoxes = kConfig.traits.token_bytes;
  static constexpr int kChunks = kRows * kBoxes;

  __device__ __forceinline__ void start(const Arguments& arguments, const Tile& tile) {
    const auto source = [&](int token) { return token < tile.tokens ? source_row(arguments, tile, token) : 0; };
    rows_ = tile.tokens - Share::first_row();
#pragma unroll
    for (int i = 0; i < kRows; ++i) sources_[i] = source(Share::first_row() + i * Share::kRowStep);
    if constexpr (kConfig.traits.block_scaled) {
      scales_ = static_cast<int>(threadIdx.x) < tile.tokens ? arguments.params.a_scale + source(threadIdx.x) : nullptr;
    }
  }

  __device__ __forceinline__ void copy(const GemmParams& params, int chunk, uint32_t stage, uint32_t k_block) const {
    const int box = chunk % kBoxes;
    const int row = chunk / kBoxes * Share::kRowStep;
    const uint32_t column = k_block * kBoxes * kRowBytes + Share::column();
    const uint8_t* from =
        cuda::row_address(params.a + column, sources_[chunk / kBoxes], static_cast<uint32_t>(params.a_stride));
    cuda::cp_async_if(row < rows_, stage + offset_ + kConfig.tokens_offset() + (box * kConfig.tokens + row) * kRowBytes,
                      from + box * kRowBytes, column + box * kRowBytes < static_cast<uint32_t>(params.k) * kBoxes);
    if (kConfig.traits.block_scaled && chunk == 0) {
      cuda::cp_async_if<sizeof(float)>(
          scales_ != nullptr, stage + kConfig.scales_offset() + (kConfig.channels + threadIdx.x) * sizeof(float),
          scales_ + k_block * params.a_scale_block_stride);
    }
  }

 private:
  using Share = RowShare<kConfig>;

  int offset_ = Share::offset();
  uint32_t sources_[kRows];
  const float* scales_ = nullptr;
  /// From this thread's first row to the tile's end.
  int rows_;
};

/// Each K block takes `copy` for each of its parts, which together make one cp.async group, and then `advance`.
template <KernelConfig kConfig>
class Producer {
 public:
  using Loader = std::conditional_t<kConfig.traits.converts_weights, FragmentLoader<kConfig>, RowLoader<kConfig>>;
  /// A thread's share of a K block: first of the weights, and then of the tokens.
  static constexpr int kChunks = Loader::kChunks + TokenLoader<kConfig>::kChunks;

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
      copy_chunks(0, Loader::kChunks, first_stage + i * plan.stage_bytes, tile.k_begin + i);
    cuda::pdl_wait();
    start_tokens(tile);
#pragma unroll 1
    for (int i = 0; i < plan.stages - 1; ++i) {
      if (i >= early) copy_chunks(0, Loader::kChunks, first_stage + i * plan.stage_bytes, k_block_);
      copy_chunks(Loader::kChunks, kChunks, first_stage + i * plan.stage_bytes, k_block_);
      cuda::cp_async_commit();
      advance();
    }
  }

  template <int kParts>
  __device__ __forceinline__ void copy(int part, uint32_t stage) const {
    copy_chunks(part * kChunks / kParts, (part + 1) * kChunks / kParts, stage, k_block_);
    if (part + 1 == kParts) cuda::cp_async_commit();
  }

  /// After the last tile it stays in an empty one, whose groups are empty.
  __device__ __forceinline__ void advance() {
    if (++k_block_ != k_end_) return;
    const Tile tile = own_tile(arguments_, ++tile_index_);
    weights_.start(arguments_, tile);
    start_tokens(tile);
  }

 private:
  __device__ __forceinline__ void copy_chunks(int first, int last, uint32_t stage, int k_block) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk < first || chunk >= last) continue;
      chunk < Loader::kChunks ? weights_.copy(arguments_, chunk, stage, k_block)
                              : tokens_.copy(arguments_.params, chunk - Loader::kChunks, stage, k_block);
    }
  }

  __device__ __forceinline__ void start_tokens(const Tile& tile) {
    tokens_.start(arguments_, tile);
    k_block_ = tile.k_begin, k_end_ = tile.k_end;
  }

  const Arguments& arguments_;
  Loader weights_;
  TokenLoader<kConfig> tokens_;
  int tile_index_ = 0;
  int k_block_;
  int k_end_;
};

}  // namespace narrows::gemm::sm80
