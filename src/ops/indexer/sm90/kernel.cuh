// The persistent scoring kernel. A CTA is one warpgroup that loads its own keys, with no producer warp and no pipeline
// in shared memory. Several CTAs on an SM hide each other's latency. docs/ops/indexer.md has a diagram.
//
// Keys are WGMMA's A operand (M = 64) and come from registers. Query heads are B, and stay in shared memory as one or
// more N tiles. Each thread's accumulator holds two keys × a quarter of the columns. In a query tile, the columns are
// arranged so that this quarter is all the heads of whole rows, and the sum over heads needs no shuffle.
//
// A single row's heads are summed in four chains of consecutive ones, one in each lane of the quad. With kInvariant, a
// query tile sums the same chains instead of one, and so gives the same bits.
#pragma once

#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/registers.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/warp.cuh"
#include "ops/indexer/cuda/key_loader.cuh"
#include "ops/indexer/cuda/score_io.cuh"
#include "ops/indexer/sm90/launch.h"

namespace narrows::indexer::sm90 {

namespace gmma = cute::SM90::GMMA;

template <Element kElement, int kN>
auto wgmma_instruction() {
  if constexpr (kElement == Element::kBFloat16) {
    return gmma::MMA_64x64x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::K>();
  } else if constexpr (kElement == Element::kInt8) {
    return std::conditional_t<kN == 32, gmma::MMA_64x32x32_S32S8S8_RS_TN, gmma::MMA_64x64x32_S32S8S8_RS_TN>();
  } else if constexpr (kElement == Element::kE4M3) {
    return std::conditional_t<kN == 32, gmma::MMA_64x32x32_F32E4M3E4M3_RS_TN<>,
                              gmma::MMA_64x64x32_F32E4M3E4M3_RS_TN<>>();
  } else {
    return std::conditional_t<kN == 32, gmma::MMA_64x32x32_F32E5M2E5M2_RS_TN<>,
                              gmma::MMA_64x64x32_F32E5M2E5M2_RS_TN<>>();
  }
}

template <CodeType kType, int kHeads, ScoreMode kMode, bool kInvariant>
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
  static constexpr int kRowChains = kQueryTile && !kInvariant ? 1 : kQuadLanes;
  static constexpr int kChainHeads = kHeads / kRowChains;
  static constexpr int kLaneChains = kLaneColumns / kChainHeads;
  static constexpr int kPanels = kPanelsOf<Format>;
  static constexpr int kPanelBytes = kColumns * kColumnBytes;
  static_assert(kColumnBytes == cuda::kSwizzleBytes);

  using Instruction = decltype(wgmma_instruction<Format::kElement, kMmaN>());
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
    const ScoreRow first_row = ScoreRow{chunk_, 0}.after(tile.first_row + (kQueryTile ? lane() : 0));
    for (int iteration = 0; iteration < key_tiles.count; ++iteration) {
      const float factor = keys.begin_iteration(iteration);
      float totals[kLaneRows][kQuadLanes];
      score_key_tile(keys, tile.rows, totals);
      if constexpr (kQueryTile) {
        store_query_tile(first_row, totals, factor, tile.rows, key_tiles.first_key<kMode>(iteration));
      } else {
        first_row.store<Format>(totals[0], factor, key_tiles.first_key<kMode>(iteration));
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
    const int own = column / 8 * 2 + column % 2;
    return kQueryTile ? own % kHeads : column % 8 / 2 * kChainHeads + own;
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
      const float weight =
          stage_query<Format, Keys::kAligned>(params, row, head, shared_ + column * kColumnBytes, kPanelBytes);
      if (lane() == 0) weights[column] = head_of(column) < heads ? weight : 0;
    }
    cuda::fence_proxy_async();
    __syncthreads();
#pragma unroll
    for (int own = 0; own < kLaneColumns; ++own) weights_[own] = weights[column_of(own)];
  }

  __device__ __forceinline__ void issue_mma(Accumulator& acc, Operand (&pair)[2], int n_tile) const {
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

  /// `sums` has the chains of this lane's rows, for each key of a pair.
  __device__ __forceinline__ void reduce_heads(const Accumulator& acc, int n_tile,
                                               float (&sums)[kLaneChains][2]) const {
#pragma unroll
    for (int i = 0; i < kMmaN / 2; ++i) {
      const int own = n_tile * (kMmaN / kQuadLanes) + i / 4 * 2 + i % 2;
      // A weight of zero would not cancel an infinite dot product.
      if (Format::kHasInfinity && head_of(column_of(own)) >= chunk_.params.heads) continue;
      float& sum = sums[own / kChainHeads][i / 2 % 2];
      sum = fmaf(weights_[own], Format::relu(acc[i]), sum);
    }
  }

  /// Adds up the chains that end in this N tile, in the order in which ScoreRow::store adds those of four lanes.
  __device__ __forceinline__ static void join_chains(int n_tile, float (&sums)[kLaneChains][2]) {
    constexpr int kTileChains = kRowChains == 1 ? 0 : kLaneChains / kNTiles;
#pragma unroll
    for (int chain = n_tile * kTileChains; chain < (n_tile + 1) * kTileChains; ++chain) {
#pragma unroll
      for (int key = 0; key < 2; ++key) {
        if (chain % 2 == 1) sums[chain - 1][key] += sums[chain][key];
        if (chain % 4 == 3) sums[chain - 3][key] += sums[chain - 1][key];
      }
    }
  }

  /// Sets `totals` to Σ weight · ReLU(q · k) over this lane's heads, for each of its rows and each of the quad's four
  /// keys.
  __device__ __forceinline__ void score_key_tile(Keys& keys, int rows, float (&totals)[kLaneRows][kQuadLanes]) const {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      Operand operands[2];
      keys.take_pair(pair, operands);
      float sums[kLaneChains][2] = {};
#pragma unroll
      for (int n_tile = 0; n_tile < kNTiles; ++n_tile) {
        if (is_used(n_tile, rows)) {
          Accumulator acc = {};  // If uninitialized, ptxas 13.0 aliases the accumulators of two WGMMAs.
          cuda::fence_operand(operands[0].at);
          cuda::fence_operand(operands[1].at);
          issue_mma(acc, operands, n_tile);
          cuda::wgmma_wait<0>();
          cuda::fence_operand(acc);
          reduce_heads(acc, n_tile, sums);
          if (kHeads == 32) join_chains(n_tile, sums);
        }
        // With 64 heads, the last N tile of a row also adds the chain of the one before it.
        if (kHeads > 32) join_chains(n_tile, sums);
      }
#pragma unroll
      for (int i = 0; i < 2 * kLaneRows; ++i) totals[i / 2][2 * pair + i % 2] = sums[i / 2 * kRowChains][i % 2];
    }
  }

  [[nodiscard]] __device__ __forceinline__ bool is_used(int n_tile, int rows) const {
    const int column = n_tile * kMmaN;
    return !kQueryTile || (row_of(column) < rows && head_of(column) < static_cast<int>(chunk_.params.heads));
  }

  __device__ __forceinline__ static void store_query_tile(const ScoreRow& first_row,
                                                          const float (&totals)[kLaneRows][kQuadLanes], float factor,
                                                          int rows, int first_key) {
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
      const ScoreRow row = first_row.after(own * kQuadLanes);
      cuda::store_global_if(exists, row.score(key), scores);
      cuda::store_global_if(exists && threadIdx.x % kGroupKeys < kQuadLanes, row.group_max(key), best);
    }
  }

  const IndexerChunk& chunk_;
  uint8_t* const shared_;
  float weights_[kLaneColumns];
};

template <class Mainloop>
__global__ void __launch_bounds__(kTileKeys, Mainloop::kBlocksPerSm)
    score_kernel(const __grid_constant__ IndexerChunk chunk) {
  extern __shared__ __align__(1024) uint8_t queries[];
  // Waiting first means that the top-k kernel may read the lengths before its own PDL wait.
  cuda::pdl_wait();
  cuda::pdl_launch_dependents();
  for_each_work_item(chunk, Mainloop::kRows, Mainloop(chunk, queries));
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

/// The formats that are slow anyway have one kernel for each mode.
template <CodeType kType>
inline constexpr bool kIsTuned = kType != CodeType::kHiFloat8&& kType != CodeType::kMxFp8;

template <CodeType kType, ScoreMode kMode, bool kInvariant = true>
void launch_for_heads(const DeviceCall& call, const IndexerChunk& chunk) {
  if constexpr (kIsTuned<kType> && kMode != ScoreMode::kUnalignedRow) {
    if (chunk.params.heads <= 32) return launch_scores<ScoreMainloop<kType, 32, kMode, kInvariant>>(call, chunk);
  }
  launch_scores<ScoreMainloop<kType, 64, kMode, kInvariant>>(call, chunk);
}

template <CodeType kType>
void score_chunk(const DeviceCall& call, const IndexerChunk& chunk) {
  switch (chunk.layout.mode) {
    case ScoreMode::kQueryTile:
      if (chunk.params.batch_invariant) return launch_for_heads<kType, ScoreMode::kQueryTile>(call, chunk);
      return launch_for_heads<kType, ScoreMode::kQueryTile, !kIsTuned<kType>>(call, chunk);
    case ScoreMode::kRow:
      return launch_for_heads<kType, ScoreMode::kRow>(call, chunk);
    case ScoreMode::kUnalignedRow:
      return launch_for_heads<kType, ScoreMode::kUnalignedRow>(call, chunk);
  }
}

}  // namespace narrows::indexer::sm90
