// The persistent scoring kernel on mma.sync. Each of a CTA's four warps loads 32 keys into the registers of the A
// operand, and multiplies them by every query head of the tile, which ldmatrix reads from shared memory as B.
//
// One loop serves query tiles and single rows with any number of heads, so a row has the same bits in any batch.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/mma_sync.cuh"
#include "cuda/shared_memory.cuh"
#include "ops/indexer/cuda/key_loader.cuh"
#include "ops/indexer/cuda/score_io.cuh"
#include "ops/indexer/sm80/launch.h"
#include "ops/indexer/sm80/plan.h"

namespace narrows::indexer::sm80 {

/// A format of 8-bit floats, widened to float16, which holds all their values.
template <class Narrow>
struct Widened : Narrow {
  using Operand = Words<16>;
  static constexpr Element kElement = Element::kFloat16;

  __device__ __forceinline__ static Operand convert(const typename Narrow::Codes& codes, uint32_t deltas, int quarter) {
    Operand operand;
    if constexpr (Narrow::kElement == Element::kE4M3) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const ushort2 pairs = cuda::split_word(codes.at[i]);
        operand.at[2 * i] = cuda::e4m3_pair_as_float16(pairs.x);
        operand.at[2 * i + 1] = cuda::e4m3_pair_as_float16(pairs.y);
      }
    } else {
      // E5M2 is the upper byte of float16.
      const typename Narrow::Operand bytes = Narrow::convert(codes, deltas, quarter);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        operand.at[2 * i] = bytes.at[i] & 0xFF00FF00U;
        operand.at[2 * i + 1] = __byte_perm(bytes.at[i], 0, 0x2404);
      }
    }
    return operand;
  }
};

template <class Format, ScoreMode kMode>
class ScoreMainloop {
  using Operand = typename Format::Operand;
  using Keys = KeyLoader<Format, kMode, 2>;
  using Accum = std::conditional_t<Format::kElement == Element::kInt8, int32_t, float>;

  static constexpr int kMmaN = 8;
  static constexpr int kNTiles = 2;  // In flight at once.
  /// The panels of an N tile lie together.
  static constexpr int kPanels = kPanelsOf<Format>;
  static constexpr int kPanelBytes = kMmaN * kColumnBytes;
  static constexpr int kNTileBytes = kPanels * kPanelBytes;

 public:
  __device__ __forceinline__ ScoreMainloop(const IndexerChunk& chunk, const ScorePlan& plan, uint8_t* shared)
      : chunk_(chunk), plan_(plan), shared_(shared) {}

  __device__ __forceinline__ void operator()(const QueryTile& tile, const KeyTiles& key_tiles) const {
    Keys keys(chunk_, tile, key_tiles);
    const int rows = kMode == ScoreMode::kQueryTile ? tile.rows : 1;
    load_queries(tile.first_row, rows);
    const ScoreRow first_row = ScoreRow{chunk_, 0}.after(tile.first_row);
#pragma unroll 1
    for (int iteration = 0; iteration < key_tiles.count; ++iteration) {
      const float factor = keys.begin_iteration(iteration);
      Operand operands[2][2];
      keys.take_pair(0, operands[0]);
      keys.take_pair(1, operands[1]);
      const int first_key = key_tiles.first_key<kMode>(iteration);
      Cursor cursor = first_step();
      ScoreRow scores = first_row;
#pragma unroll 1
      for (int row = 0; row < rows; ++row, scores.advance()) {
        float partials[kQuadLanes] = {};
        int head = 0;
#pragma unroll 1
        do {
          score_step(operands, cursor, head, partials);
        } while ((head += kStepHeads) < plan_.row_columns.value());
        scores.store<Format>(partials, factor, first_key);
      }
    }
  }

 private:
  /// A lane's place in a step: the rows that it gives to ldmatrix for either half of a panel, and its heads' weights.
  struct Cursor {
    uint32_t halves[2];
    const float4* weights;
  };

  [[nodiscard]] __device__ __forceinline__ Cursor first_step() const {
    const uint32_t lane = threadIdx.x % cuda::kWarpSize;
    const uint32_t column = cuda::shared_address(shared_) + lane % 8 * kColumnBytes;
    return {{column + 16 * (lane / 8 ^ lane % 8), column + 16 * ((lane / 8 + 4) ^ lane % 8)},
            reinterpret_cast<const float4*>(weights()) + lane % kQuadLanes};
  }

  /// Lane q of a quad holds the columns 8j + 2q and 8j + 2q + 1. Their weights lie in fours.
  [[nodiscard]] __device__ __forceinline__ float* weights() const {
    return reinterpret_cast<float*>(shared_ + plan_.tile_rows * plan_.row_columns.value() * kPanels * kColumnBytes);
  }

  /// Columns past a row's heads repeat its last, with a weight of zero.
  __device__ __forceinline__ void load_queries(int first_row, int rows) const {
    const int heads = static_cast<int>(chunk_.params.heads);
    __syncthreads();
#pragma unroll 1
    for (int column = threadIdx.x / kQuadLanes; column < rows * plan_.row_columns.value();
         column += kTileKeys / kQuadLanes) {
      const int row = plan_.row_columns.divide(column);
      const int head = column - row * plan_.row_columns.value();
      uint8_t* to = shared_ + column / kMmaN * kNTileBytes + column % kMmaN * kColumnBytes;
      const float weight = stage_query<Format, Keys::kAligned>(chunk_.params, chunk_.first_row + first_row + row,
                                                               smaller(head, heads - 1), to, kPanelBytes);
      if (threadIdx.x % kQuadLanes == 0)
        weights()[column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2] = head < heads ? weight : 0;
    }
    __syncthreads();
  }

  /// One MMA, of the words `word` and `word + 1` of a pair of keys.
  __device__ __forceinline__ static void multiply(Accum (&acc)[4], const Operand (&pair)[2], int word,
                                                  const uint32_t* b) {
    const uint32_t a[4] = {pair[0].at[word], pair[1].at[word], pair[0].at[word + 1], pair[1].at[word + 1]};
    if constexpr (kPanels == 1) {
      cuda::mma_m16n8k32(acc, a, b);
    } else {
      cuda::mma_m16n8k16<Format::kElement == Element::kFloat16 ? DType::kFloat16 : DType::kBFloat16>(acc, a, b);
    }
  }

  /// Adds Σ weight · ReLU(q · k) over this lane's heads of one step to `partials`, for each of the quad's four keys.
  __device__ __forceinline__ void score_step(const Operand (&operands)[2][2], Cursor& cursor, int head,
                                             float (&partials)[kQuadLanes]) const {
#pragma unroll
    for (int first = 0; first < kStepHeads / kMmaN; first += kNTiles) {
      Accum acc[kNTiles][2][4] = {};
#pragma unroll
      for (int word = 0; word < 8 * kPanels; word += 4) {
        uint32_t b[kNTiles][4];
#pragma unroll
        for (int n = 0; n < kNTiles; ++n) {
          cuda::ldmatrix_x4(b[n], cursor.halves[word / 4 % 2] + (first + n) * kNTileBytes + word / 8 * kPanelBytes);
        }
#pragma unroll
        for (int i = 0; i < 4 * kNTiles; ++i) {
          const int n = i % kNTiles;
          const int pair = i / kNTiles % 2;
          const int next = i / (2 * kNTiles) * 2;
          multiply(acc[n][pair], operands[pair], word + next, b[n] + next);
        }
      }
      reduce_heads(acc, cursor.weights[first / kNTiles * kQuadLanes], head + first * kMmaN, partials);
    }
    for (uint32_t& address : cursor.halves) address += kStepHeads / kMmaN * kNTileBytes;
    cursor.weights += kStepHeads / 4;
  }

  __device__ __forceinline__ void reduce_heads(const Accum (&acc)[kNTiles][2][4], float4 four, int first_head,
                                               float (&partials)[kQuadLanes]) const {
    constexpr float kProductScale = Format::kElement == Element::kE4M3 ? cuda::kE4M3ProductScale : 1;
    const float weights[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int own = 0; own < 2 * kNTiles; ++own) {
      // A weight of zero would not cancel an infinite dot product.
      const int head = first_head + own / 2 * kMmaN + threadIdx.x % kQuadLanes * 2 + own % 2;
      if (Format::kHasInfinity && head >= chunk_.params.heads) continue;
#pragma unroll
      for (int key = 0; key < kQuadLanes; ++key) {
        const float dot = Format::relu(acc[own / 2][key / 2][key % 2 * 2 + own % 2]) * kProductScale;
        partials[key] = fmaf(weights[own], dot, partials[key]);
      }
    }
  }

  const IndexerChunk& chunk_;
  const ScorePlan& plan_;
  uint8_t* const shared_;
};

/// Hopper emulates FP8 MMAs, in more registers.
template <class Format, ScoreMode kMode, int kBlocksPerSm>
__global__ void __launch_bounds__(kTileKeys, Format::kElement == Element::kE4M3 && cuda::kArch == 90 ? 2 : kBlocksPerSm)
    score_kernel(const __grid_constant__ IndexerChunk chunk, const __grid_constant__ ScorePlan plan) {
  extern __shared__ __align__(128) uint8_t queries[];
  // Waiting first means that the top-k kernel may read the lengths before its own PDL wait.
  cuda::pdl_wait();
  cuda::pdl_launch_dependents();
  for_each_work_item(chunk, kMode == ScoreMode::kQueryTile ? plan.tile_rows : 1,
                     ScoreMainloop<Format, kMode>(chunk, plan, queries));
}

template <CodeType kType, class Format, ScoreMode kMode>
void launch_scores(const DeviceCall& call, const IndexerChunk& chunk) {
  const ScorePlan plan = plan_scores(call.gpu(), kType, kMode, chunk.params.heads, kPanelsOf<Format>);
  cuda::launch(score_kernel<Format, kMode, max_blocks_per_sm(kType, kMode)>,
               {.blocks = call.gpu().sm_count * plan.blocks_per_sm,
                .threads = kTileKeys,
                .shared_bytes = plan.shared_bytes,
                .blocks_per_sm = plan.blocks_per_sm},
               call.stream(), chunk, plan);
}

template <CodeType kType, class Format>
void launch_aligned(const DeviceCall& call, const IndexerChunk& chunk) {
  if (chunk.layout.mode == ScoreMode::kRow) return launch_scores<kType, Format, ScoreMode::kRow>(call, chunk);
  launch_scores<kType, Format, ScoreMode::kQueryTile>(call, chunk);
}

template <CodeType kType>
void score_chunk(const DeviceCall& call, const IndexerChunk& chunk) {
  using Format = std::conditional_t<kType == CodeType::kFp8 || kType == CodeType::kMxFp4, Widened<OperandFormat<kType>>,
                                    OperandFormat<kType>>;
  if (chunk.layout.mode != ScoreMode::kUnalignedRow) return launch_aligned<kType, Format>(call, chunk);
  launch_scores<kType, Format, ScoreMode::kUnalignedRow>(call, chunk);
}

}  // namespace narrows::indexer::sm80
