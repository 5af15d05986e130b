// The persistent scoring kernel. A CTA is one warpgroup that loads its own keys, with no producer warp and no pipeline
// in shared memory. Several CTAs on an SM hide each other's latency. docs/ops/indexer.md has a diagram.
//
// Keys are WGMMA's A operand (M = 64) and come from registers. Query heads are B, and stay in shared memory as one or
// more N tiles. Each thread's accumulator holds two keys × a quarter of the columns. In a query tile, the columns are
// arranged so that this quarter is all the heads of whole rows, and the sum over heads needs no shuffle.
#pragma once

#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/registers.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/warp.cuh"
#include "ops/indexer/sm90/key_loader.cuh"
#include "ops/indexer/sm90/launch.h"

namespace narrows::indexer::sm90 {

template <CodeType kType, int kHeads, ScoreMode kMode>
class ScoreMainloop {
  using Format = OperandFormat<kType>;
  using Operand = typename Format::Operand;
  static constexpr bool kQueryTile = kMode == ScoreMode::kQueryTile;
  using Keys = KeyLoader<Format, kMode, kQueryTile ? 1 : 2>;

  static constexpr int kColumns = kQueryTile ? kQueryTileColumns : kHeads;
  static constexpr int kMmaN = kQueryTile ? 64 : kColumns;
  static constexpr int kNTiles = kColumns / kMmaN;
  static constexpr int kLaneColumns = kColumns / kQuadLanes;
  static constexpr int kLaneRows = kQueryTile ? kLaneColumns / kHeads : 1;
  /// A query head takes one 128-byte row in each panel. An 8-bit operand has one panel, and a bfloat16 one has two.
  static constexpr int kPanels = sizeof(Operand) * kQuadLanes / cuda::kSwizzleBytes;
  static constexpr int kPanelBytes = kColumns * cuda::kSwizzleBytes;

  using Accumulator = typename Format::Accum[kMmaN / 2];

 public:
  static constexpr int kRows = kColumns / kHeads;
  static constexpr int kSharedBytes = kPanels * kPanelBytes + kColumns * sizeof(float);
  static constexpr int kBlocksPerSm = kPanels > 1 || !Keys::kAligned              ? 2
                                      : kQueryTile                                ? 3
                                      : kType == CodeType::kMxFp4 && kHeads == 32 ? 5
                                                                                  : 4;

  __device__ __forceinline__ ScoreMainloop(const IndexerChunk& chunk, uint8_t* shared)
      : chunk_(chunk), shared_(shared) {}

  __device__ __forceinline__ void operator()(const QueryTile& tile, const KeyTiles& key_tiles) {
    Keys keys(chunk_, tile, key_tiles);
    load_queries(tile);
    const int first_row = tile.first_row + (kQueryTile ? lane() : 0);
    scratch_row_ = first_row * static_cast<uint32_t>(chunk_.layout.scratch.end);
    for (int iteration = 0; iteration < key_tiles.count; ++iteration) {
      const float factor = keys.begin_iteration(iteration);
      float totals[kLaneRows][kQuadLanes] = {};
      score_key_tile(keys, tile.rows, totals);
      if constexpr (kQueryTile) {
        store_query_tile(totals, factor, tile.rows, key_tiles.first_key<kMode>(iteration));
      } else {
        store_row(totals[0], factor, key_tiles.first_key<kMode>(iteration));
      }
    }
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % kQuadLanes; }

  /// Lane q of a quad holds the columns 8j + 2q and 8j + 2q + 1, which are its own columns 2j and 2j + 1.
  __device__ __forceinline__ static int column_of(int own) { return own / 2 * 8 + lane() * 2 + own % 2; }
  __device__ __forceinline__ static int row_of(int column) {
    return kQueryTile ? column / (kQuadLanes * kHeads) * kQuadLanes + column % 8 / 2 : 0;
  }
  __device__ __forceinline__ static int head_of(int column) {
    return kQueryTile ? (column / 8 * 2 + column % 2) % kHeads : column;
  }

  /// Converts the tile's queries into shared memory, and loads this thread's head weights. Columns past the tile's rows
  /// or heads repeat the last ones. A missing head has a weight of zero, and a missing row is not stored.
  __device__ __forceinline__ void load_queries(const QueryTile& tile) {
    const IndexerParams& params = chunk_.params;
    const int heads = static_cast<int>(params.heads);
    auto* weights = reinterpret_cast<float*>(shared_ + kPanels * kPanelBytes);
    __syncthreads();
#pragma unroll(kPanels == 1 ? 4 : 1)
    for (int pass = 0; pass < kColumns * kQuadLanes / kTileKeys; ++pass) {
      const int column = (pass * kTileKeys + threadIdx.x) / kQuadLanes;
      const int64_t row = chunk_.first_row + tile.first_row + smaller(row_of(column), tile.rows - 1);
      const int head = smaller(head_of(column), heads - 1);
      typename Format::Codes codes;
      load_quarter<Keys::kAligned>(codes, params.query(row, head) + lane() * 16);
      const uint32_t scale = Keys::Scales::load(params.q_scale, params.q_scale_dtype,
                                                (row * heads + head) * params.q_scale_stride, Keys::kAligned);
      const float weight = params.weight(row, head) * Keys::Scales::factor(scale, params.q_scale_dtype);
      if (lane() == 0) weights[column] = head_of(column) < heads ? weight : 0;
      const Operand operand = Format::convert(codes, Keys::Scales::deltas(scale), lane());
#pragma unroll
      for (int i = 0; i < 8 * kPanels; ++i) {
        uint8_t* vector = shared_ + i / 8 * kPanelBytes + column * cuda::kSwizzleBytes;
        reinterpret_cast<uint32_t*>(vector)[(i ^ column) % 8 * kQuadLanes + lane()] = operand.at[i];
      }
    }
    cuda::fence_proxy_async();
    __syncthreads();
#pragma unroll
    for (int own = 0; own < kLaneColumns; ++own) weights_[own] = weights[column_of(own)];
  }

  __device__ __forceinline__ void issue_mma(Accumulator& acc, Operand (&pair)[2], int n_tile) const {
    using Instruction = typename Format::template Instruction<kMmaN>;
    const cuda::SharedOperand queries{cuda::shared_address(shared_)};
    cuda::wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4 * kPanels; ++step) {
      const int offset = step / 4 * kPanelBytes + n_tile * kMmaN * cuda::kSwizzleBytes;
      cuda::issue_wgmma<Instruction>(acc, std::make_index_sequence<kMmaN / 2>(), step > 0, pair[0].at[2 * step],
                                     pair[1].at[2 * step], pair[0].at[2 * step + 1], pair[1].at[2 * step + 1],
                                     queries.descriptor(offset / cuda::kWgmmaK + step % 4));
    }
    cuda::wgmma_commit();
  }

  __device__ __forceinline__ void reduce_heads(const Accumulator& acc, int pair, int n_tile,
                                               float (&totals)[kLaneRows][kQuadLanes]) const {
#pragma unroll
    for (int i = 0; i < kMmaN / 2; ++i) {
      const int own = n_tile * (kMmaN / kQuadLanes) + i / 4 * 2 + i % 2;
      // A weight of zero would not cancel an infinite dot product.
      if (Format::kHasInfinity && head_of(column_of(own)) >= chunk_.params.heads) continue;
      float& total = totals[own * kLaneRows / kLaneColumns][pair * 2 + i / 2 % 2];
      total = fmaf(weights_[own], Format::relu(acc[i]), total);
    }
  }

  /// Adds Σ weight · ReLU(q · k) over this lane's heads to `totals`, for each of its rows and each of the quad's four
  /// keys.
  __device__ __forceinline__ void score_key_tile(Keys& keys, int rows, float (&totals)[kLaneRows][kQuadLanes]) const {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      Operand operands[2];
      keys.take_pair(pair, operands);
#pragma unroll
      for (int n_tile = 0; n_tile < kNTiles; ++n_tile) {
        if (!is_used(n_tile, rows)) continue;
        Accumulator acc = {};  // If uninitialized, ptxas 13.0 aliases the accumulators of two WGMMAs.
        cuda::fence_operand(operands[0].at);
        cuda::fence_operand(operands[1].at);
        issue_mma(acc, operands, n_tile);
        cuda::wgmma_wait<0>();
        cuda::fence_operand(acc);
        reduce_heads(acc, pair, n_tile, totals);
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ bool is_used(int n_tile, int rows) const {
    const int column = n_tile * kMmaN;
    return !kQueryTile || (row_of(column) < rows && head_of(column) < static_cast<int>(chunk_.params.heads));
  }

  /// A chunk's scratch memory has fewer than 2^32 words.
  [[nodiscard]] __device__ __forceinline__ float* scratch_word(int own_row, uint32_t word) const {
    return chunk_.scratch +
           (scratch_row_ + own_row * kQuadLanes * static_cast<uint32_t>(chunk_.layout.scratch.end) + word);
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t group_max_word(uint32_t key) const {
    return static_cast<uint32_t>(chunk_.layout.scratch.group_max) + key / kGroupKeys;
  }

  /// fmaxf skips a NaN, which ranks last.
  __device__ __forceinline__ static float max_with_lane(float score, int lane_distance) {
    return fmaxf(score, __shfl_xor_sync(cuda::kFullMask, score, lane_distance));
  }

  __device__ __forceinline__ void store_query_tile(const float (&totals)[kLaneRows][kQuadLanes], float factor, int rows,
                                                   int first_key) const {
    const uint32_t key = first_key + threadIdx.x / kQuadLanes * kQuadLanes;
    float factors[kQuadLanes];
#pragma unroll
    for (int i = 0; i < kQuadLanes; ++i) factors[i] = Keys::from_lane(factor, i);
#pragma unroll
    for (int own = 0; own < kLaneRows; ++own) {
      const float4 scores{
          totals[own][0] * Format::kAccumScale * factors[0], totals[own][1] * Format::kAccumScale * factors[1],
          totals[own][2] * Format::kAccumScale * factors[2], totals[own][3] * Format::kAccumScale * factors[3]};
      const float best = max_with_lane(fmaxf(fmaxf(scores.x, scores.y), fmaxf(scores.z, scores.w)), kQuadLanes);
      const bool exists = own * kQuadLanes + lane() < rows;
      cuda::store_global_if(exists, scratch_word(own, key), scores);
      cuda::store_global_if(exists && threadIdx.x % kGroupKeys < kQuadLanes, scratch_word(own, group_max_word(key)),
                            best);
    }
  }

  /// A reduce-scatter in the quad: each lane has partial sums of all four scores, and ends with the whole of its own.
  /// Addition commutes, so all four are rounded alike, and equal keys tie.
  __device__ __forceinline__ void store_row(const float (&partials)[kQuadLanes], float factor, int first_key) const {
    const auto reduce_pair = [](float low, float high, int bit) {
      const bool is_high = (threadIdx.x & bit) != 0;
      return (is_high ? high : low) + __shfl_xor_sync(cuda::kFullMask, is_high ? low : high, bit);
    };
    const float score =
        reduce_pair(reduce_pair(partials[0], partials[1], 1), reduce_pair(partials[2], partials[3], 1), 2) *
        Format::kAccumScale * factor;
    const uint32_t key = first_key + threadIdx.x;
    *scratch_word(0, key) = score;
    const float best = max_with_lane(max_with_lane(max_with_lane(score, 1), 2), 4);
    cuda::store_global_if(threadIdx.x % kGroupKeys == 0, scratch_word(0, group_max_word(key)), best);
  }

  const IndexerChunk& chunk_;
  uint8_t* const shared_;
  uint32_t scratch_row_;
  float weights_[kLaneColumns];
};

template <class Mainloop>
__global__ void __launch_bounds__(kTileKeys, Mainloop::kBlocksPerSm)
    score_kernel(const __grid_constant__ IndexerChunk chunk) {
  extern __shared__ __align__(1024) uint8_t queries[];
  // Waiting first means that the top-k kernel may read the plan before its own PDL wait.
  cuda::pdl_wait();
  cuda::pdl_launch_dependents();
  for_each_work_item<Mainloop::kRows>(chunk, Mainloop(chunk, queries));
}

template <class Mainloop>
void launch_scores(const DeviceCall& call, const IndexerChunk& chunk) {
  const int64_t blocks = call.gpu().sm_count * Mainloop::kBlocksPerSm;
  cuda::launch(score_kernel<Mainloop>,
               {.blocks = blocks,
                .threads = kTileKeys,
                .shared_bytes = Mainloop::kSharedBytes,
                .blocks_per_sm = Mainloop::kBlocksPerSm},
               call.stream(), chunk);
}

template <CodeType kType, ScoreMode kMode>
void launch_for_heads(const DeviceCall& call, const IndexerChunk& chunk) {
  if constexpr (kType != CodeType::kHiFloat8 && kType != CodeType::kMxFp8 && kMode != ScoreMode::kUnalignedRow) {
    if (chunk.params.heads <= 32) return launch_scores<ScoreMainloop<kType, 32, kMode>>(call, chunk);
  }
  launch_scores<ScoreMainloop<kType, 64, kMode>>(call, chunk);
}

template <CodeType kType>
void score_chunk(const DeviceCall& call, const IndexerChunk& chunk) {
  switch (chunk.layout.mode) {
    case ScoreMode::kQueryTile:
      return launch_for_heads<kType, ScoreMode::kQueryTile>(call, chunk);
    case ScoreMode::kRow:
      return launch_for_heads<kType, ScoreMode::kRow>(call, chunk);
    case ScoreMode::kUnalignedRow:
      return launch_for_heads<kType, ScoreMode::kUnalignedRow>(call, chunk);
  }
}

}  // namespace narrows::indexer::sm90
