// The scheduler warp. It runs ahead of the producers, resolves top-k indices and the block table to KV addresses, and
// writes one descriptor for each 64-token tile to a ring in shared memory. No other warp knows of masks or paging.
#pragma once

#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/shared_memory.cuh"
#include "ops/sparse_mla/sm90/pipeline.cuh"

namespace narrows::mla::sm90 {

inline constexpr int kTokensPerLane = kTileTokens / kWarpSize;

/// One lane's token indices and page numbers for a work item's next tiles in one cache. On a busy SM, a global load
/// takes as long as a whole tile. So this loads the indices of several tiles at once, and then all their pages.
class IndexQueue {
 public:
  static constexpr int kTiles = 6;

  /// `step` is the distance in the KV list from one of those tiles to the next.
  __device__ __forceinline__ IndexQueue(const MlaSource& source, int row, int sequence, const TokenRange& visible,
                                        uint32_t first_list_index, uint32_t step) {
    const uint32_t list_length = source.list_length(visible);
    const int32_t* listed = source.indices + int64_t{row} * source.topk;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const uint32_t list_index =
          first_list_index + i / kTokensPerLane * step + i % kTokensPerLane * kWarpSize + lane_index();
      tokens_[i] = list_index < list_length ? static_cast<int>(visible.first + list_index) : -1;
      if (list_index < list_length && source.indices != nullptr) tokens_[i] = __ldg(listed + list_index);
    }
    if (source.block_table == nullptr) return;
    const int32_t* table = source.block_table + sequence * source.table_width;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (visible.contains(tokens_[i])) pages_[i] = __ldg(table + source.page_size.divide(tokens_[i]));
    }
  }

  /// Raw values: the token may not be visible, and the page may be out of range.
  __device__ __forceinline__ int token(int i) const { return tokens_[i]; }
  __device__ __forceinline__ int page(int i) const { return pages_[i]; }

  __device__ __forceinline__ void pop_tile() {
#pragma unroll
    for (int i = kTokensPerLane; i < kTokens; ++i) {
      tokens_[i - kTokensPerLane] = tokens_[i], pages_[i - kTokensPerLane] = pages_[i];
    }
  }

 private:
  static constexpr int kTokens = kTiles * kTokensPerLane;

  int tokens_[kTokens];
  int pages_[kTokens] = {};
};

class SchedulerWarp {
 public:
  __device__ __forceinline__ explicit SchedulerWarp(const KernelArgs& args)
      : args_(args), params_(args.params), plan_(args.plan) {}

  __device__ __forceinline__ void run() {
    for (int pass = 0; pass < plan_.passes; ++pass) {
      for (uint32_t item = plan_.first_item(blockIdx.x, pass); item < plan_.items_per_pass; item += plan_.blocks) {
        schedule_item(static_cast<int>(item), pass);
      }
    }
    acquire_descriptor().header.flags = {TileFlags::kStop};
    tile_.arrive(TileBarrier::kDescriptorFull);
    // With crossover, a CTA must not exit before the peer's last remote arrivals have landed in its shared memory.
    for (int back = 1; plan_.crossover && back <= plan_.shared.stages; ++back) {
      tile_.earlier(back).wait(TileBarrier::kEmpty);
    }
  }

 private:
  __device__ __forceinline__ void schedule_item(int number, int pass) {
    const int row_split = plan_.head_blocks.divide(number);
    const int first_head = (number - row_split * plan_.head_blocks.value()) * plan_.block_heads;
    row_ = plan_.splits_per_pass.divide(row_split);
    const int split = row_split + (pass - row_) * plan_.splits_per_pass.value();
    prefetch_indices(params_.kv);
    prefetch_indices(params_.compressed);
    // No other warp touches global memory before its first descriptor, so this warp's PDL wait covers the CTA. Slot
    // mode reads no masks, and can wait later.
    if (!params_.problem.slot_mode) cuda::pdl_wait();
    const MlaRowView view = params_.view(row_);
    const RowTiles tiles = RowTiles::of(params_, view);
    splits_ = plan_.splits_of(tiles.all);
    item_ = {row_, min(params_.problem.heads - first_head, plan_.block_heads), first_head, splits_ == 1 ? -1 : split};
    flags_ = TileFlags::kFirst | (view.is_padding() ? TileFlags::kPaddingRow : 0);
    cuda::pdl_wait();
    if (split >= splits_) return;

    // An empty row gets one fully masked tile, so that its output is written.
    const int next =
        schedule_tiles(params_.kv, view.sequence, view.kv, split, tiles.all == 0 ? 1 : tiles.kv, tiles.all);
    const int rest = tiles.all - tiles.kv;
    schedule_tiles(params_.compressed, view.sequence, view.compressed, next - tiles.kv, rest, rest);
  }

  __device__ __forceinline__ void prefetch_indices(const MlaSource& source) const {
#pragma unroll 1
    for (int list_index = lane_index() * kWarpSize; list_index < source.topk; list_index += kWarpSize * kWarpSize) {
      cuda::prefetch_to_l2(source.indices + int64_t{row_} * source.topk + list_index);
    }
  }

  /// Schedules the work item's tiles in [tile, end) of one cache, and returns its next tile. `row_end` is where the
  /// row's tiles end, counted from this cache's first.
  __device__ __forceinline__ int schedule_tiles(const MlaSource& source, int sequence, const TokenRange& visible,
                                                int tile, int end, int row_end) {
    while (tile < end) {
      IndexQueue queue(source, row_, sequence, visible, tile * kTileTokens, splits_ * kTileTokens);
#pragma unroll 1
      for (int i = 0; i < IndexQueue::kTiles && tile < end; ++i, tile += splits_) {
        write_descriptor(source, sequence, visible, queue, tile + splits_ >= row_end);
        queue.pop_tile();
      }
    }
    return tile;
  }

  /// A fully masked tile is dropped, unless it is the work item's last.
  __device__ __forceinline__ void write_descriptor(const MlaSource& source, int sequence, const TokenRange& visible,
                                                   const IndexQueue& queue, bool last) {
    TileDescriptor& descriptor = acquire_descriptor();
    uint64_t valid = 0;
    TokenAddress addresses[kTokensPerLane];
#pragma unroll
    for (int i = 0; i < kTokensPerLane; ++i) {
      const bool is_visible = visible.contains(queue.token(i));
      const TokenAddress address =
          source.address(source.locate(is_visible ? sequence : 0, queue.token(i), queue.page(i)));
      addresses[i] = is_visible ? address : TokenAddress{};
      descriptor.tokens[i * kWarpSize + lane_index()] = addresses[i].data;
      descriptor.scale_offsets[i * kWarpSize + lane_index()] =
          static_cast<int>(addresses[i].scales - addresses[i].data);
      valid |= uint64_t{__ballot_sync(kFullMask, is_visible)} << i * kWarpSize;
    }
    if (valid == 0 && !last) return;

    const bool aligned =
        (reinterpret_cast<uintptr_t>(source.data) | source.block_stride | source.layout.data_stride) % 16 == 0;
    const uint32_t encoding = static_cast<uint32_t>(source.encoding) | (aligned ? 0 : TileFlags::kUnaligned);
    const SharedLayout& shared = plan_.shared;
    const uint32_t stage = cuda::shared_address(shared_memory) + shared.first_stage + stage_.index * shared.stage_bytes;
    if (lane_index() == 0) {
      descriptor.header = {{encoding | flags_ | (last ? TileFlags::kLast : 0)}, stage, valid};
      descriptor.item = item_;
    }
    tile_.arrive(TileBarrier::kDescriptorFull);
    // The producers' software pipeline restarts when the encoding changes, so prefetch the first tile after that.
    const bool needs_prefetch = plan_.prefetch_kv || encoding != previous_encoding_;
    if (needs_prefetch && tile_.number > 0 && source.encoding != CacheEncoding::kPlain) {
#pragma unroll
      for (int i = 0; i < kTokensPerLane; ++i) {
        if (plan_.crossover && i != cluster_rank()) addresses[i] = {};
      }
      prefetch_kv(source, addresses);
    }
    previous_encoding_ = encoding;
    flags_ &= ~TileFlags::kFirst;
    ++tile_.number;
    stage_.advance(shared.stages);
  }

  __device__ __forceinline__ TileDescriptor& acquire_descriptor() const {
    tile_.earlier(plan_.lookahead).wait(TileBarrier::kEmpty);
    return tile_.descriptor();
  }

  __device__ __forceinline__ static void prefetch_kv(const MlaSource& source,
                                                     const TokenAddress (&addresses)[kTokensPerLane]) {
    constexpr int kCacheLineBytes = 128;
    const auto bytes = static_cast<int>(source.layout.data_stride);
#pragma unroll
    for (const TokenAddress& address : addresses) {
      if (address.data == nullptr) continue;
      const int first = -static_cast<int>(reinterpret_cast<uintptr_t>(address.data) % kCacheLineBytes);
#pragma unroll 1
      for (int at = first; at < bytes; at += kCacheLineBytes) cuda::prefetch_to_l2(address.data + max(at, 0));
      if (address.scales - address.data >= bytes) cuda::prefetch_to_l2(address.scales);
    }
  }

  const KernelArgs& args_;
  const SparseMlaParams& params_;
  const Plan& plan_;
  Tile tile_;
  cuda::PipelineState stage_;
  uint32_t previous_encoding_ = 0;
  // Of the current work item.
  int row_ = 0;
  int splits_ = 0;
  WorkItem item_{};
  uint32_t flags_ = 0;
};

}  // namespace narrows::mla::sm90
