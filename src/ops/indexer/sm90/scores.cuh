// The scoring kernel. A block is one warpgroup, which loads its own keys and waits for no other.
//
// Keys are the 64 rows of a product and come from registers. Query heads are its columns, and lie in shared memory in
// slabs, one for each product. A lane gets the sums of two keys for a quarter of the columns. In a team those are all
// heads of one row, so summing over heads needs no exchange between lanes.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/registers.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/warp.cuh"
#include "ops/indexer/sm90/key_stream.cuh"
#include "ops/indexer/sm90/launch.h"

namespace narrows::sm90 {

/// Stores under a predicate. The compiler would branch round them, and compute their addresses anew behind the branch.
__device__ __forceinline__ void store_if(bool condition, float* to, float score) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.b32 [%1], %2;\n}" ::"r"(int{condition}), "l"(to),
               "f"(score)
               : "memory");
}

__device__ __forceinline__ void store_if(bool condition, float* to, const float4& scores) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.v4.b32 [%1], {%2, %3, %4, %5};\n}" ::"r"(int{condition}),
      "l"(to), "f"(scores.x), "f"(scores.y), "f"(scores.z), "f"(scores.w)
      : "memory");
}

template <CodeType kType, int kHeads, ScoreMode kMode>
class Scorer {
  using Format = Vectors<kType>;
  using Operand = typename Format::Operand;
  static constexpr bool kTeam = kMode == ScoreMode::kTeam;
  using Keys = KeyStream<Format, kMode, kTeam ? 1 : 2>;

  static constexpr int kColumns = kTeam ? kTeamColumns : kHeads;
  static constexpr int kSlabColumns = kTeam ? 64 : kColumns;
  static constexpr int kSlabs = kColumns / kSlabColumns;
  static constexpr int kLaneColumns = kColumns / kQuad;
  static constexpr int kLaneRows = kTeam ? kLaneColumns / kHeads : 1;
  /// A vector takes one line of 128 bytes in each panel.
  static constexpr int kPanels = sizeof(Operand) * kQuad / cuda::kSwizzleBytes;
  static constexpr int kPanelBytes = kColumns * cuda::kSwizzleBytes;

  using Sums = typename Format::Sum[kSlabColumns / 2];

 public:
  static constexpr int kRows = kColumns / kHeads;
  static constexpr int kSharedBytes = kPanels * kPanelBytes + kColumns * sizeof(float);
  static constexpr int kBlocksPerSm = kPanels > 1 || !Keys::kAligned              ? 2
                                      : kTeam                                     ? 3
                                      : kType == CodeType::kMxFp4 && kHeads == 32 ? 5
                                                                                  : 4;

  __device__ __forceinline__ Scorer(const IndexerChunk& chunk, uint8_t* shared) : chunk_(chunk), shared_(shared) {}

  __device__ __forceinline__ void operator()(const Team& team, const Steps& steps) {
    Keys keys(chunk_, team, steps);
    stage_queries(team);
    const int first_row = team.first_row + (kTeam ? lane() : 0);
    scratch_row_ = first_row * static_cast<uint32_t>(chunk_.layout.scratch.end);
    for (int turn = 0; turn < steps.count; ++turn) {
      const float factor = keys.begin_step(turn);
      float totals[kLaneRows][kQuad] = {};
      multiply(keys, team.rows, totals);
      if constexpr (kTeam) {
        store_team(totals, factor, team.rows, steps.first_key<kMode>(turn));
      } else {
        store_row(totals[0], factor, steps.first_key<kMode>(turn));
      }
    }
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % kQuad; }

  /// Lane q holds the columns 8j + 2q and 8j + 2q + 1, which it counts as 2j and 2j + 1.
  __device__ __forceinline__ static int column_of(int own) { return own / 2 * 8 + lane() * 2 + own % 2; }
  __device__ __forceinline__ static int row_of(int column) {
    return kTeam ? column / (kQuad * kHeads) * kQuad + column % 8 / 2 : 0;
  }
  __device__ __forceinline__ static int head_of(int column) {
    return kTeam ? (column / 8 * 2 + column % 2) % kHeads : column;
  }

  /// Columns past the team's rows or heads repeat its last ones, with a weight of zero.
  __device__ __forceinline__ void stage_queries(const Team& team) {
    const IndexerParams& params = chunk_.params;
    const int heads = static_cast<int>(params.heads);
    auto* weights = reinterpret_cast<float*>(shared_ + kPanels * kPanelBytes);
    __syncthreads();
#pragma unroll(kPanels == 1 ? 4 : 1)
    for (int round = 0; round < kColumns * kQuad / kStepKeys; ++round) {
      const int column = (round * kStepKeys + threadIdx.x) / kQuad;
      const int64_t row = chunk_.first_row + team.first_row + smaller(row_of(column), team.rows - 1);
      const int head = smaller(head_of(column), heads - 1);
      typename Format::Codes codes;
      load_quarter<Keys::kAligned>(codes, params.query(row, head) + lane() * 16);
      const uint32_t scale = Keys::Scales::load(params.q_scale, params.q_scale_dtype,
                                                (row * heads + head) * params.q_scale_stride, Keys::kAligned);
      const float weight = params.weight(row, head) * Keys::Scales::factor(scale, params.q_scale_dtype);
      if (lane() == 0) weights[column] = head_of(column) < heads ? weight : 0;
      const Operand operand = Format::decode(codes, Keys::Scales::drops(scale), lane());
#pragma unroll
      for (int i = 0; i < 8 * kPanels; ++i) {
        uint8_t* line = shared_ + i / 8 * kPanelBytes + column * cuda::kSwizzleBytes;
        reinterpret_cast<uint32_t*>(line)[(i ^ column) % 8 * kQuad + lane()] = operand.at[i];
      }
    }
    cuda::fence_proxy_async();
    __syncthreads();
#pragma unroll
    for (int own = 0; own < kLaneColumns; ++own) weights_[own] = weights[column_of(own)];
  }

  __device__ __forceinline__ void multiply_slab(Sums& sums, Operand (&pair)[2], int slab) const {
    using Instruction = typename Format::template Instruction<kSlabColumns>;
    const cuda::SharedOperand queries{cuda::shared_address(shared_)};
    cuda::wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4 * kPanels; ++step) {
      const int offset = step / 4 * kPanelBytes + slab * kSlabColumns * cuda::kSwizzleBytes;
      cuda::issue<Instruction>(sums, std::make_index_sequence<kSlabColumns / 2>(), step > 0, pair[0].at[2 * step],
                               pair[1].at[2 * step], pair[0].at[2 * step + 1], pair[1].at[2 * step + 1],
                               queries.descriptor(offset / cuda::kWgmmaK + step % 4));
    }
    cuda::wgmma_commit();
  }

  __device__ __forceinline__ void add_heads(const Sums& sums, int pair, int slab,
                                            float (&totals)[kLaneRows][kQuad]) const {
#pragma unroll
    for (int i = 0; i < kSlabColumns / 2; ++i) {
      const int own = slab * (kSlabColumns / kQuad) + i / 4 * 2 + i % 2;
      // A weight of zero would not cancel an infinite sum.
      if (Format::kHasInfinity && head_of(column_of(own)) >= chunk_.params.heads) continue;
      float& total = totals[own * kLaneRows / kLaneColumns][pair * 2 + i / 2 % 2];
      total = fmaf(weights_[own], Format::rectify(sums[i]), total);
    }
  }

  /// Adds to `totals`, for each of the lane's rows and the quad's keys.
  __device__ __forceinline__ void multiply(Keys& keys, int rows, float (&totals)[kLaneRows][kQuad]) const {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      Operand operands[2];
      keys.take_pair(pair, operands);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        if (!is_used(slab, rows)) continue;
        Sums sums = {};  // Left undefined, the sums of two products are taken for the same by ptxas 13.0.
        cuda::fence_operand(operands[0].at);
        cuda::fence_operand(operands[1].at);
        multiply_slab(sums, operands, slab);
        cuda::wgmma_wait<0>();
        cuda::fence_operand(sums);
        add_heads(sums, pair, slab, totals);
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ bool is_used(int slab, int rows) const {
    const int column = slab * kSlabColumns;
    return !kTeam || (row_of(column) < rows && head_of(column) < static_cast<int>(chunk_.params.heads));
  }

  /// A chunk's scratch memory has fewer than 2^32 words.
  [[nodiscard]] __device__ __forceinline__ float* scratch_word(int own_row, uint32_t word) const {
    return chunk_.scratch + (scratch_row_ + own_row * kQuad * static_cast<uint32_t>(chunk_.layout.scratch.end) + word);
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t maximum_of(uint32_t key) const {
    return static_cast<uint32_t>(chunk_.layout.scratch.maxima) + key / kOctet;
  }

  /// fmaxf skips a NaN, which ranks last.
  __device__ __forceinline__ static float best_with(float score, int lane_distance) {
    return fmaxf(score, __shfl_xor_sync(cuda::kFullMask, score, lane_distance));
  }

  __device__ __forceinline__ void store_team(const float (&totals)[kLaneRows][kQuad], float factor, int rows,
                                             int first_key) const {
    const uint32_t key = first_key + threadIdx.x / kQuad * kQuad;
    float factors[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) factors[i] = Keys::from_lane(factor, i);
#pragma unroll
    for (int own = 0; own < kLaneRows; ++own) {
      const float4 scores{totals[own][0] * Format::kUnit * factors[0], totals[own][1] * Format::kUnit * factors[1],
                          totals[own][2] * Format::kUnit * factors[2], totals[own][3] * Format::kUnit * factors[3]};
      const float best = best_with(fmaxf(fmaxf(scores.x, scores.y), fmaxf(scores.z, scores.w)), kQuad);
      const bool exists = own * kQuad + lane() < rows;
      store_if(exists, scratch_word(own, key), scores);
      store_if(exists && threadIdx.x % kOctet < kQuad, scratch_word(own, maximum_of(key)), best);
    }
  }

  /// Each lane of a quad has a part of all four scores, and ends with the whole of its own. Additions commute, so all
  /// four are summed alike.
  __device__ __forceinline__ void store_row(const float (&parts)[kQuad], float factor, int first_key) const {
    const auto fold = [](float low, float high, int bit) {
      const bool is_high = (threadIdx.x & bit) != 0;
      return (is_high ? high : low) + __shfl_xor_sync(cuda::kFullMask, is_high ? low : high, bit);
    };
    const float score = fold(fold(parts[0], parts[1], 1), fold(parts[2], parts[3], 1), 2) * Format::kUnit * factor;
    const uint32_t key = first_key + threadIdx.x;
    *scratch_word(0, key) = score;
    const float best = best_with(best_with(best_with(score, 1), 2), 4);
    store_if(threadIdx.x % kOctet == 0, scratch_word(0, maximum_of(key)), best);
  }

  const IndexerChunk& chunk_;
  uint8_t* const shared_;
  uint32_t scratch_row_;
  float weights_[kLaneColumns];
};

template <class Score>
__global__ void __launch_bounds__(kStepKeys, Score::kBlocksPerSm)
    score_kernel(const __grid_constant__ IndexerChunk chunk) {
  extern __shared__ __align__(1024) uint8_t queries[];
  // In this order, the selecting kernel may read the plan before it waits.
  cuda::pdl_wait();
  cuda::pdl_launch_dependents();
  for_each_in_share<Score::kRows>(chunk, Score(chunk, queries));
}

template <class Score>
void launch_scores(const DeviceCall& call, const IndexerChunk& chunk) {
  const int64_t blocks = call.gpu().sm_count * Score::kBlocksPerSm;
  cuda::launch(score_kernel<Score>,
               {.blocks = blocks,
                .threads = kStepKeys,
                .shared_bytes = Score::kSharedBytes,
                .blocks_per_sm = Score::kBlocksPerSm},
               call.stream(), chunk);
}

template <CodeType kType, ScoreMode kMode>
void launch_for_heads(const DeviceCall& call, const IndexerChunk& chunk) {
  if constexpr (kType != CodeType::kHiFloat8 && kType != CodeType::kMxFp8 && kMode != ScoreMode::kUnalignedRow) {
    if (chunk.params.heads <= 32) return launch_scores<Scorer<kType, 32, kMode>>(call, chunk);
  }
  launch_scores<Scorer<kType, 64, kMode>>(call, chunk);
}

template <CodeType kType>
void score_chunk(const DeviceCall& call, const IndexerChunk& chunk) {
  switch (chunk.layout.mode) {
    case ScoreMode::kTeam:
      return launch_for_heads<kType, ScoreMode::kTeam>(call, chunk);
    case ScoreMode::kRow:
      return launch_for_heads<kType, ScoreMode::kRow>(call, chunk);
    case ScoreMode::kUnalignedRow:
      return launch_for_heads<kType, ScoreMode::kUnalignedRow>(call, chunk);
  }
}

}  // namespace narrows::sm90
