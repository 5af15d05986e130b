// Streams a team's keys from global memory straight into registers, a step ahead of their use.
//
// Thread t finds key t of a step and loads its scale. A quad then loads its four keys together, as two pairs. Finding
// a key takes up to two dependent loads, its candidate and its page, so those run two and three steps ahead.
#pragma once

#include "cuda/global_memory.cuh"
#include "cuda/warp.cuh"
#include "ops/indexer/sm90/shares.cuh"
#include "ops/indexer/sm90/vectors.cuh"

namespace narrows::sm90 {

/// kPairs, 1 or 2, are on their way at any time.
template <class Format, ScoreMode kMode, int kPairs>
class KeyStream {
 public:
  using Scales = typename Format::Scales;
  static constexpr bool kAligned = kMode != ScoreMode::kUnalignedRow;

  __device__ __forceinline__ KeyStream(const IndexerChunk& chunk, const Team& team, const Steps& steps)
      : chunk_(chunk),
        steps_(steps),
        last_key_(team.visible - 1),
        runs_(kMode == ScoreMode::kTeam ? nullptr : chunk.runs_of(team.first_row)),
        pages_(keys().paged ? keys().block_table + team.sequence * keys().table_width : nullptr),
        page_(keys().starts == nullptr ? team.sequence : 0),
        start_(static_cast<uint32_t>(keys().start(team.sequence))) {
    find_run(0);
    const int run = run_;
    find_run(1);
    find_page(0, run);
    look_ahead(0);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) load_pair(pair, true);
  }

  /// Moves on to step number `turn`, and returns the factor of this thread's key. Both pairs are taken next.
  __device__ __forceinline__ float begin_step(int turn) {
    next_turn_ = turn + 1;
    drops_ = Scales::drops(scale_);
    return Scales::factor(scale_, keys().scale_dtype);
  }

  __device__ __forceinline__ void take_pair(int pair, typename Format::Operand (&operands)[2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t drops = std::is_same_v<Scales, GroupScales> ? from_lane(drops_, 2 * pair + i) : drops_;
      operands[i] = Format::decode(codes_[pair % kPairs][i], drops, threadIdx.x % kQuad);
    }
    const int next = pair + kPairs;
    if (next == 2) look_ahead(next_turn_);
    load_pair(next % 2, next < 2 || next_turn_ < steps_.count);
  }

  template <class Value>
  __device__ __forceinline__ static Value from_lane(Value value, int lane_in_quad) {
    return __shfl_sync(cuda::kFullMask, value, lane_in_quad, kQuad);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ const IndexerKeys& keys() const { return chunk_.params.keys; }

  /// Threads past the last visible key load that key again.
  [[nodiscard]] __device__ __forceinline__ int own_key(int turn) const {
    return smaller(steps_.first_key<kMode>(turn) + static_cast<int>(threadIdx.x), last_key_);
  }

  __device__ __forceinline__ void find_run(int turn) {
    if (runs_ != nullptr) run_ = runs_[own_key(turn) >> chunk_.run_shift];
  }

  /// KeyBlocks::locate, but for the clamping of the page, which would wait for its load.
  __device__ __forceinline__ void find_page(int turn, int run) {
    const int key = runs_ == nullptr ? own_key(turn) : chunk_.key_in_run(run, own_key(turn));
    place_ = start_ + key;
    if (pages_ != nullptr) {
      const int entry = keys().page_size.divide(key);
      page_ = pages_[entry];
      place_ = key - entry * keys().page_size.value();
    }
  }

  __device__ __forceinline__ void look_ahead(int turn) {
    const int64_t page = static_cast<uint32_t>(clamped(page_, 0, chunk_.last_block));
    address_ = reinterpret_cast<uintptr_t>(keys().codes) + page * keys().block_stride +
               uint64_t{place_} * (kQuad * sizeof(typename Format::Codes));
    const int64_t scale_index =
        page * keys().scale_block_stride + uint64_t{place_} * static_cast<uint32_t>(keys().scale_key_stride);
    scale_ = Scales::load(keys().scale, keys().scale_dtype, scale_index, kAligned);
    find_page(turn + 1, run_);
    find_run(turn + 2);
  }

  __device__ __forceinline__ void load_pair(int pair, bool exists) {
    // Keys that only one row reads would push the scores out of L2 before they are selected from.
    const bool once = kMode == ScoreMode::kRow && chunk_.layout.reads_keys_once;
    const cuda::CacheHint reuse = once ? cuda::CacheHint::kEvictFirst : cuda::CacheHint::kEvictNormal;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto* from = reinterpret_cast<const uint8_t*>(from_lane(address_, 2 * pair + i)) + threadIdx.x % kQuad * 16;
      if (exists) load_quarter<kAligned>(codes_[pair % kPairs][i], from, reuse);
    }
  }

  const IndexerChunk& chunk_;
  const Steps steps_;
  const int last_key_;
  const int32_t* const runs_;
  const int32_t* const pages_;

  int run_ = 0;
  int page_;
  const uint32_t start_;
  uint32_t place_;
  uintptr_t address_;
  uint32_t scale_;
  uint32_t drops_;
  int next_turn_;
  typename Format::Codes codes_[kPairs][2];
};

}  // namespace narrows::sm90
