// Loads keys from global memory straight into the registers of the MMA's A operand, one key tile ahead of their use.
//
// Thread t resolves the address of key t of a tile, and loads its scale. Each quad then loads its four keys together,
// as two pairs. Resolving an address takes up to two dependent loads, of the candidate and then of the page, so those
// are issued three and two tiles ahead.
#pragma once

#include "cuda/global_memory.cuh"
#include "cuda/warp.cuh"
#include "ops/indexer/cuda/formats.cuh"
#include "ops/indexer/cuda/scheduler.cuh"

namespace narrows::indexer {

/// kPairs pairs of keys, 1 or 2, are in flight for each quad.
template <class Format, ScoreMode kMode, int kPairs>
class KeyLoader {
 public:
  using Scales = typename Format::Scales;
  static constexpr bool kAligned = kMode != ScoreMode::kUnalignedRow;

  __device__ __forceinline__ KeyLoader(const IndexerChunk& chunk, const QueryTile& tile, const KeyTiles& key_tiles)
      : chunk_(chunk),
        key_tiles_(key_tiles),
        last_key_(tile.visible - 1),
        candidates_(kMode == ScoreMode::kQueryTile ? nullptr : chunk.candidates_of(tile.first_row)),
        pages_(keys().paged ? keys().block_table + tile.sequence * keys().table_width : nullptr),
        page_(keys().starts == nullptr ? tile.sequence : 0),
        start_(static_cast<uint32_t>(keys().start(tile.sequence))) {
    load_candidate(0);
    const int candidate = candidate_;
    load_candidate(1);
    load_page(0, candidate);
    look_ahead(0);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) load_pair(pair, true);
  }

  /// Starts a key tile, and returns the scale factor of this thread's key. Then call take_pair for pairs 0 and 1.
  __device__ __forceinline__ float begin_iteration(int iteration) {
    next_iteration_ = iteration + 1;
    deltas_ = Scales::deltas(scale_);
    return Scales::factor(scale_, keys().scale_dtype);
  }

  /// Converts a pair of keys to MMA operands, and issues the loads that refill their registers.
  __device__ __forceinline__ void take_pair(int pair, typename Format::Operand (&operands)[2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t deltas = std::is_same_v<Scales, MxScales> ? from_lane(deltas_, 2 * pair + i) : deltas_;
      operands[i] = Format::convert(codes_[pair % kPairs][i], deltas, threadIdx.x % kQuadLanes);
    }
    const int next = pair + kPairs;
    if (next == 2) look_ahead(next_iteration_);
    // Without a condition, even one that always holds, ptxas sinks the second pair's loads to their use.
    load_pair(next % 2, next < 2 ? gridDim.y == 1 : next_iteration_ < key_tiles_.count);
  }

  template <class Value>
  __device__ __forceinline__ static Value from_lane(Value value, int lane_in_quad) {
    return __shfl_sync(cuda::kFullMask, value, lane_in_quad, kQuadLanes);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ const IndexerKeys& keys() const { return chunk_.params.keys; }

  /// Threads past the last visible key load that key again.
  [[nodiscard]] __device__ __forceinline__ int own_key(int iteration) const {
    return smaller(key_tiles_.first_key<kMode>(iteration) + static_cast<int>(threadIdx.x), last_key_);
  }

  __device__ __forceinline__ void load_candidate(int iteration) {
    if (candidates_ != nullptr) candidate_ = candidates_[own_key(iteration) >> chunk_.candidate_shift];
  }

  /// As KeyBlocks::locate, but look_ahead clamps the page later, since doing that here would stall on its load.
  __device__ __forceinline__ void load_page(int iteration, int candidate) {
    const int key =
        candidates_ == nullptr ? own_key(iteration) : chunk_.key_in_candidate(candidate, own_key(iteration));
    offset_ = start_ + key;
    if (pages_ != nullptr) {
      const int logical_page = keys().page_size.divide(key);
      page_ = pages_[logical_page];
      offset_ = key - logical_page * keys().page_size.value();
    }
  }

  __device__ __forceinline__ void look_ahead(int iteration) {
    const int64_t page = static_cast<uint32_t>(clamped(page_, 0, chunk_.last_block));
    address_ = reinterpret_cast<uintptr_t>(keys().codes) + page * keys().block_stride +
               uint64_t{offset_} * (kQuadLanes * sizeof(typename Format::Codes));
    const int64_t scale_index =
        page * keys().scale_block_stride + uint64_t{offset_} * static_cast<uint32_t>(keys().scale_key_stride);
    scale_ = Scales::load(keys().scale, keys().scale_dtype, scale_index, kAligned);
    load_page(iteration + 1, candidate_);
    load_candidate(iteration + 2);
  }

  __device__ __forceinline__ void load_pair(int pair, bool exists) {
    // Keys that only one row reads would evict the scores from L2 before the top-k kernel reads them.
    const bool once = kMode == ScoreMode::kRow && chunk_.layout.reads_keys_once;
    const cuda::CacheHint hint = once ? cuda::CacheHint::kEvictFirst : cuda::CacheHint::kEvictNormal;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto* from =
          reinterpret_cast<const uint8_t*>(from_lane(address_, 2 * pair + i)) + threadIdx.x % kQuadLanes * 16;
      if (exists) load_quarter<kAligned>(codes_[pair % kPairs][i], from, hint);
    }
  }

  const IndexerChunk& chunk_;
  const KeyTiles key_tiles_;
  const int last_key_;
  const int32_t* const candidates_;
  const int32_t* const pages_;

  int candidate_ = 0;
  int page_;
  const uint32_t start_;
  uint32_t offset_;
  uintptr_t address_;
  uint32_t scale_;
  uint32_t deltas_;
  int next_iteration_;
  typename Format::Codes codes_[kPairs][2];
};

}  // namespace narrows::indexer
