// The scout: one warp that runs ahead of the others, and turns jobs into notes. Only it knows of masks and addressing.
#pragma once

#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/shared_memory.cuh"
#include "ops/sparse_mla/sm90/block.cuh"

namespace narrows::mla_sm90 {

inline constexpr int kTermsPerLane = kTileTerms / kWarpSize;

/// A lane's share of a job's next tiles in one source. On a busy SM a load takes as long as a tile, so it fetches the
/// indices of several at once, and then their page numbers.
class TermQueue {
 public:
  static constexpr int kTiles = 6;

  /// `step` leads from the first term of one of those tiles to that of the next.
  __device__ __forceinline__ TermQueue(const MlaSource& source, int row, int sequence, const EntryRange& visible,
                                       uint32_t first_term, uint32_t step) {
    const uint32_t terms = source.terms(visible);
    const int32_t* listed = source.indices + int64_t{row} * source.topk;
#pragma unroll
    for (int i = 0; i < kTerms; ++i) {
      const uint32_t term = first_term + i / kTermsPerLane * step + i % kTermsPerLane * kWarpSize + lane_index();
      entries_[i] = term < terms ? static_cast<int>(visible.first + term) : -1;
      if (term < terms && source.indices != nullptr) entries_[i] = __ldg(listed + term);
    }
    if (source.block_table == nullptr) return;
    const int32_t* table = source.block_table + sequence * source.table_width;
#pragma unroll
    for (int i = 0; i < kTerms; ++i) {
      if (visible.contains(entries_[i])) pages_[i] = __ldg(table + source.page_size.divide(entries_[i]));
    }
  }

  /// Neither is checked.
  __device__ __forceinline__ int entry(int i) const { return entries_[i]; }
  __device__ __forceinline__ int page(int i) const { return pages_[i]; }

  __device__ __forceinline__ void pop_tile() {
#pragma unroll
    for (int i = kTermsPerLane; i < kTerms; ++i) {
      entries_[i - kTermsPerLane] = entries_[i], pages_[i - kTermsPerLane] = pages_[i];
    }
  }

 private:
  static constexpr int kTerms = kTiles * kTermsPerLane;

  int entries_[kTerms];
  int pages_[kTerms] = {};
};

class Scout {
 public:
  __device__ __forceinline__ explicit Scout(const Arguments& arguments)
      : arguments_(arguments), params_(arguments.params), division_(arguments.division) {}

  __device__ __forceinline__ void run() {
    for (int lap = 0; lap < division_.laps; ++lap) {
      for (uint32_t job = division_.first_job(blockIdx.x, lap); job < division_.lap_jobs; job += division_.blocks) {
        note_job(static_cast<int>(job), lap);
      }
    }
    claim_note().header.kind = {TileKind::kStop};
    tile_.report(Phase::kNoted);
    // A block must stay until its partner's last reports are in.
    for (int back = 1; division_.paired && back <= division_.shared.stages; ++back) {
      tile_.earlier(back).wait(Phase::kDone);
    }
  }

 private:
  __device__ __forceinline__ void note_job(int number, int lap) {
    const int part = division_.groups.divide(number);
    const int first_head = (number - part * division_.groups.value()) * division_.group_size;
    row_ = division_.lap_splits.divide(part);
    const int split = part + (lap - row_) * division_.lap_splits.value();
    prefetch_indices(params_.kv);
    prefetch_indices(params_.compressed);
    // No other warp touches global memory before its first note, so this one waits for all. Slot mode has no masks.
    if (!params_.work.slot_mode) cuda::pdl_wait();
    const MlaRowView seen = params_.view(row_);
    const RowTiles tiles = RowTiles::of(params_, seen);
    splits_ = division_.splits_of(tiles.all);
    job_ = {row_ * params_.work.heads + first_head, min(params_.work.heads - first_head, division_.group_size),
            first_head, splits_ == 1 ? -1 : split};
    flags_ = TileKind::kFirst | (seen.is_padding() ? TileKind::kPaddingRow : 0);
    cuda::pdl_wait();
    if (split >= splits_) return;

    // An empty row gets one tile, of skipped terms.
    const int next = note_source(params_.kv, seen.sequence, seen.kv, split, tiles.all == 0 ? 1 : tiles.kv, tiles.all);
    const int rest = tiles.all - tiles.kv;
    note_source(params_.compressed, seen.sequence, seen.compressed, next - tiles.kv, rest, rest);
  }

  __device__ __forceinline__ void prefetch_indices(const MlaSource& source) const {
#pragma unroll 1
    for (int term = lane_index() * kWarpSize; term < source.topk; term += kWarpSize * kWarpSize) {
      cuda::prefetch_to_l2(source.indices + int64_t{row_} * source.topk + term);
    }
  }

  /// Notes the job's tiles from `tile` up to `end`, and returns its next one. The row's tiles stop at `row_end`.
  __device__ __forceinline__ int note_source(const MlaSource& source, int sequence, const EntryRange& visible, int tile,
                                             int end, int row_end) {
    while (tile < end) {
      TermQueue queue(source, row_, sequence, visible, tile * kTileTerms, splits_ * kTileTerms);
#pragma unroll 1
      for (int i = 0; i < TermQueue::kTiles && tile < end; ++i, tile += splits_) {
        note_tile(source, sequence, visible, queue, tile + splits_ >= row_end);
        queue.pop_tile();
      }
    }
    return tile;
  }

  /// A tile with no valid term is left out, unless it has to end the job.
  __device__ __forceinline__ void note_tile(const MlaSource& source, int sequence, const EntryRange& visible,
                                            const TermQueue& queue, bool last) {
    Note& note = claim_note();
    uint64_t valid = 0;
    EntryAddress addresses[kTermsPerLane];
#pragma unroll
    for (int i = 0; i < kTermsPerLane; ++i) {
      const bool seen = visible.contains(queue.entry(i));
      const EntryAddress address = source.address(source.locate(seen ? sequence : 0, queue.entry(i), queue.page(i)));
      addresses[i] = seen ? address : EntryAddress{};
      note.records[i * kWarpSize + lane_index()] = addresses[i].data;
      note.scale_offsets[i * kWarpSize + lane_index()] = static_cast<int>(addresses[i].scales - addresses[i].data);
      valid |= uint64_t{__ballot_sync(kFullMask, seen)} << i * kWarpSize;
    }
    if (valid == 0 && !last) return;

    const bool aligned =
        (reinterpret_cast<uintptr_t>(source.data) | source.block_stride | source.layout.data_stride) % 16 == 0;
    const uint32_t kind = static_cast<uint32_t>(source.encoding) | (aligned ? 0 : TileKind::kUnaligned);
    const SharedLayout& shared = division_.shared;
    const uint32_t stage = cuda::shared_address(shared_memory) + shared.first_stage + stage_.index * shared.stage_bytes;
    if (lane_index() == 0) {
      note.header = {{kind | flags_ | (last ? TileKind::kLast : 0)}, stage, valid};
      note.job = job_;
    }
    tile_.report(Phase::kNoted);
    // The loaders do not fetch ahead from one encoding into another.
    const bool needs_head_start = division_.prefetch_records || kind != previous_kind_;
    if (needs_head_start && tile_.number > 0 && source.encoding != CacheEncoding::kPlain) {
#pragma unroll
      for (int i = 0; i < kTermsPerLane; ++i) {
        if (division_.paired && i != half_in_pair()) addresses[i] = {};
      }
      prefetch_records(source, addresses);
    }
    previous_kind_ = kind;
    flags_ &= ~TileKind::kFirst;
    ++tile_.number;
    stage_.advance(shared.stages);
  }

  __device__ __forceinline__ Note& claim_note() const {
    tile_.earlier(division_.lookahead).wait(Phase::kDone);
    return tile_.note();
  }

  __device__ __forceinline__ static void prefetch_records(const MlaSource& source,
                                                          const EntryAddress (&addresses)[kTermsPerLane]) {
    constexpr int kLineBytes = 128;
    const auto bytes = static_cast<int>(source.layout.data_stride);
#pragma unroll
    for (const EntryAddress& address : addresses) {
      if (address.data == nullptr) continue;
      const int first = -static_cast<int>(reinterpret_cast<uintptr_t>(address.data) % kLineBytes);
#pragma unroll 1
      for (int at = first; at < bytes; at += kLineBytes) cuda::prefetch_to_l2(address.data + max(at, 0));
      if (address.scales - address.data >= bytes) cuda::prefetch_to_l2(address.scales);
    }
  }

  const Arguments& arguments_;
  const SparseMlaParams& params_;
  const Division& division_;
  Tile tile_;
  cuda::PipelineState stage_;
  uint32_t previous_kind_ = 0;
  // Of the present job.
  int row_ = 0;
  int splits_ = 0;
  Job job_{};
  uint32_t flags_ = 0;
};

}  // namespace narrows::mla_sm90
