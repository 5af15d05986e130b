// The last kernel of mla_preprocess: weight absorption (each head's q_nope times its W_UK), and RoPE on its q_rope.
//
// A CTA keeps one N tile of one head's weights in shared memory, and loops over tiles of tokens. It loads the weights
// before pdl_wait, while the query projection still runs. Each warpgroup computes 128 output columns. If two extra
// warps can finish the CTA's RoPE in a single iteration, they do it. Otherwise all threads do RoPE first, while the TMA
// loads are in flight: behind the GEMM's stores, each iteration would take microseconds.
#include <algorithm>

#include "cuda/accumulator_layout.h"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/named_barrier.cuh"
#include "cuda/registers.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/sm90/wgmma_f16.cuh"
#include "cuda/warp.cuh"
#include "ops/mla_preprocess/cuda/queries.cuh"

namespace narrows {
namespace sm90 {
namespace {

constexpr int kTileTokens = cuda::kWgmmaM;
constexpr int kWarpgroupN = 128;
constexpr int kMaxWarpgroups = 2;
constexpr int kRopeThreads = 2 * cuda::kWarpSize;
constexpr int kMaxStages = 2;
/// The K extent of one TMA box.
constexpr int kBoxK = cuda::kSwizzleBytes / 2;
constexpr int kMaxK = 6 * kBoxK;
constexpr int kWeightBoxBytes = kWarpgroupN * cuda::kSwizzleBytes;

enum class NamedBarrier { kStageConsumed = 1 };

struct AbsorbArgs {
  CUtensorMap weights;
  CUtensorMap tokens;
  GemmF16Params gemm;
  NormRopeStoreParams rope_store;
  int warpgroups;  // In a CTA.
  bool has_rope_warps;
  int boxes;
  /// With few tokens, a box has fewer rows than WGMMA reads. The bytes after it yield outputs that are never stored.
  int token_box_bytes;
  int stages;
  /// blockIdx.x is (head, M split, N tile), with the last varying fastest. M split s takes every m_splits-th token tile
  /// from tile s on.
  FastDivmod n_tiles;
  FastDivmod m_splits;
  FastDivmod rope_vectors;  // The vectors of eight pairs in a head's rotary part.

  /// Shared memory holds the token stages, then the weights, then a full barrier for each stage and one for the
  /// weights.
  [[nodiscard]] NARROWS_INLINE int stage_bytes() const { return boxes * token_box_bytes; }
  [[nodiscard]] NARROWS_INLINE int weight_bytes() const { return warpgroups * boxes * kWeightBoxBytes; }
  [[nodiscard]] NARROWS_INLINE int barrier_offset() const { return stages * stage_bytes() + weight_bytes(); }
  [[nodiscard]] int shared_bytes() const { return barrier_offset() + (kMaxStages + 1) * cuda::Mbarrier::kBytes; }
};

template <DType kType>
class AbsorbCta {
 public:
  __device__ __forceinline__ AbsorbCta(const AbsorbArgs& args, uint32_t memory)
      : args_(args), gemm_(args.gemm), memory_(memory), full_barrier_{memory + args.barrier_offset()} {
    const int head_and_split = args.n_tiles.divide(blockIdx.x);
    n_tile_ = blockIdx.x - head_and_split * args.n_tiles.value();
    head_ = args.m_splits.divide(head_and_split);
    m_split_ = head_and_split - head_ * args.m_splits.value();
  }

  __device__ __forceinline__ void run() const {
    if (threadIdx.x == 0) start_loading_weights();
    __syncthreads();
    const int warpgroup = __shfl_sync(cuda::kFullMask, threadIdx.x / cuda::kWarpgroupSize, 0);
    const float reciprocal = gemm_.out_scales == nullptr ? 0 : 1 / gemm_.out_scales[head_];
    cuda::pdl_wait();
    for (int index = 0; index < args_.stages; ++index) load_tile(m_split_ * kTileTokens + index * tile_step(), index);
    const bool is_rope_warp = warpgroup == args_.warpgroups;
    if (is_rope_warp || !args_.has_rope_warps) {
      args_.rope_store.rope.cos.dtype == DType::kFloat32 ? rotate<DType::kFloat32>() : rotate<kType>();
    }
    if (!is_rope_warp) mainloop(warpgroup, reciprocal);
  }

 private:
  __device__ int tokens() const { return static_cast<int>(gemm_.tokens); }
  __device__ int tile_step() const { return args_.m_splits.value() * kTileTokens; }
  __device__ int first_column(int warpgroup) const { return (n_tile_ * args_.warpgroups + warpgroup) * kWarpgroupN; }
  __device__ uint32_t stage(int index) const { return memory_ + index * args_.stage_bytes(); }
  __device__ uint32_t weights(int warpgroup) const {
    return stage(args_.stages) + warpgroup * args_.boxes * kWeightBoxBytes;
  }

  __device__ __forceinline__ void start_loading_weights() const {
    for (int barrier = 0; barrier <= kMaxStages; ++barrier) full_barrier_[barrier].init(1);
    cuda::fence_barrier_init();
    cuda::prefetch_tensor_map(&args_.tokens);
    full_barrier_[kMaxStages].arrive_and_expect_tx(args_.weight_bytes());
    const cuda::CacheHint hint =
        args_.m_splits.value() == 1 ? cuda::CacheHint::kEvictFirst : cuda::CacheHint::kEvictNormal;
    for (int warpgroup = 0; warpgroup < args_.warpgroups; ++warpgroup) {
      const int row = head_ * static_cast<int>(gemm_.n) + first_column(warpgroup);
      for (int box = 0; box < args_.boxes; ++box) {
        cuda::tma_load(weights(warpgroup) + box * kWeightBoxBytes, {&args_.weights, row, box * kBoxK},
                       full_barrier_[kMaxStages], hint);
      }
    }
  }

  __device__ __forceinline__ void load_tile(int64_t token, int index) const {
    if (threadIdx.x != 0 || token >= tokens()) return;
    full_barrier_[index].arrive_and_expect_tx(args_.stage_bytes());
    for (int box = 0; box < args_.boxes; ++box) {
      const int column = head_ * static_cast<int>(gemm_.x_width) + box * kBoxK;
      cuda::tma_load(stage(index) + box * args_.token_box_bytes, {&args_.tokens, static_cast<int>(token), column},
                     full_barrier_[index], cuda::CacheHint::kEvictNormal);
    }
  }

  __device__ __forceinline__ void mainloop(int warpgroup, float reciprocal) const {
    full_barrier_[kMaxStages].wait(0);
    cuda::PipelineState state;
    for (int64_t token = m_split_ * kTileTokens; token < tokens(); token += tile_step(), state.advance(args_.stages)) {
      float acc[kWarpgroupN / 2];
      full_barrier_[state.index].wait(state.phase);
      mma_tile(acc, stage(state.index), weights(warpgroup));
      const int64_t next = token + args_.stages * tile_step();
      if (next < tokens()) {
        cuda::named_barrier_sync<NamedBarrier::kStageConsumed>(args_.warpgroups * cuda::kWarpgroupSize);
        load_tile(next, state.index);
      }
      store_tile(acc, static_cast<int>(token), first_column(warpgroup), reciprocal);
    }
  }

  __device__ __forceinline__ void mma_tile(float (&acc)[kWarpgroupN / 2], uint32_t a_address,
                                           uint32_t b_address) const {
    __syncwarp();
#pragma unroll
    for (float& value : acc) value = 0;
    cuda::fence_operand(acc);
#pragma unroll 1
    for (int half_box = 0; half_box < static_cast<int>(gemm_.k) / (kBoxK / 2); ++half_box) {
      const cuda::SharedOperand a = {a_address + half_box / 2 * args_.token_box_bytes};
      const cuda::SharedOperand b = {b_address + half_box / 2 * kWeightBoxBytes};
      cuda::wgmma_fence();
      cuda::wgmma_f16<kType>(acc, a, b, half_box % 2 * 2, true);
      cuda::wgmma_f16<kType>(acc, a, b, half_box % 2 * 2 + 1, true);
      cuda::wgmma_commit();
    }
    cuda::wgmma_wait<0>();
    cuda::fence_operand(acc);
  }

  /// With F16Layout::kShuffledRows, a thread's accumulators are eight consecutive columns of every 32, so it stores 16
  /// bytes at a time.
  __device__ __forceinline__ void store_tile(const float (&acc)[kWarpgroupN / 2], int first_token, int first,
                                             float reciprocal) const {
    const int lane = threadIdx.x % cuda::kWarpSize;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token =
          first_token + cuda::accumulator_row(threadIdx.x % cuda::kWarpgroupSize / cuda::kWarpSize, lane, 2 * half);
      const int64_t start = (token * gemm_.batches + head_) * gemm_.out_width + first + lane % 4 * cuda::kVector;
#pragma unroll
      for (int run = 0; run < kWarpgroupN / 32; ++run) {
        if (token >= tokens() || first + run * 32 >= static_cast<int>(gemm_.n)) break;
        cuda::Vec8 values;
        values.update([&](float, int i) { return acc[16 * run + i / 2 * 4 + 2 * half + i % 2]; });
        cuda::store_absorbed<kType>(gemm_, values, start + run * 32, reciprocal);
      }
    }
  }

  /// The CTAs of a head divide its RoPE pairs, eight to a thread.
  template <DType kTables>
  __device__ __forceinline__ void rotate() const {
    const int threads = args_.has_rope_warps ? kRopeThreads : blockDim.x;
    const int first = (m_split_ * args_.n_tiles.value() + n_tile_) * threads + (threadIdx.x & (threads - 1));
    const int step = args_.m_splits.value() * args_.n_tiles.value() * threads;
#pragma unroll 1
    for (int index = first; index < tokens() * args_.rope_vectors.value(); index += step) {
      const int token = args_.rope_vectors.divide(index);
      cuda::rotate_query<kType, kTables>(args_.rope_store, token, head_,
                                         (index - token * args_.rope_vectors.value()) * cuda::kVector);
    }
  }

  const AbsorbArgs& args_;
  const GemmF16Params& gemm_;
  uint32_t memory_;
  cuda::Mbarrier full_barrier_;
  int head_;
  int m_split_;
  int n_tile_;
};

template <DType kType>
__global__ void __maxnreg__(96) absorb_kernel(const __grid_constant__ AbsorbArgs args) {
  extern __shared__ __align__(1024) uint8_t memory[];
  cuda::pdl_launch_dependents();
  AbsorbCta<kType>(args, cuda::shared_address(memory)).run();
}

/// Aims at one wave of two CTAs for each SM.
AbsorbArgs plan(const GemmF16Params& gemm, const NormRopeStoreParams& rope_store, int sm_count) {
  const int64_t max_ctas = 2 * sm_count;
  const int64_t tiles = ceil_div(gemm.tokens, kTileTokens);
  const int boxes = static_cast<int>(ceil_div(gemm.k, kBoxK));
  const bool oversubscribed = gemm.batches * ceil_div(gemm.n, kWarpgroupN) * tiles > max_ctas;
  const int warpgroups = oversubscribed && boxes <= 2 ? kMaxWarpgroups : 1;
  const int64_t n_tiles = ceil_div(gemm.n, warpgroups * kWarpgroupN);
  const int64_t m_splits = std::clamp<int64_t>(max_ctas / (gemm.batches * n_tiles), 1, tiles);
  const int box_tokens = static_cast<int>(std::min<int64_t>(round_up(gemm.tokens, 8), kTileTokens));
  const int64_t rope_vectors = rope_store.columns / 2 / cuda::kVector;
  const int64_t x_columns = gemm.batches * gemm.x_width;
  return {.weights = cuda::make_tensor_map({gemm.weights, 2, gemm.batches * gemm.n, gemm.k, 2 * gemm.k}, kWarpgroupN),
          .tokens = cuda::make_tensor_map({gemm.x, 2, gemm.tokens, x_columns, 2 * x_columns}, box_tokens),
          .gemm = gemm,
          .rope_store = rope_store,
          .warpgroups = warpgroups,
          .has_rope_warps = gemm.tokens * rope_vectors <= m_splits * n_tiles * kRopeThreads,
          .boxes = boxes,
          .token_box_bytes = box_tokens * cuda::kSwizzleBytes,
          .stages = tiles > m_splits ? kMaxStages : 1,
          .n_tiles = FastDivmod(static_cast<int>(n_tiles)),
          .m_splits = FastDivmod(static_cast<int>(m_splits)),
          .rope_vectors = FastDivmod(static_cast<int>(rope_vectors))};
}

}  // namespace
}  // namespace sm90

std::string_view absorb_sm90_unsupported_reason(const GemmF16Params& gemm) {
  constexpr int64_t kMaxIndex = INT32_MAX / 2;
  if (gemm.k > sm90::kMaxK) return "P, a head's columns without RoPE, must be at most 384";
  return gemm.batches * gemm.n <= kMaxIndex && gemm.tokens * gemm.x_width <= kMaxIndex ? "" : "the call is too large";
}

void absorb_sm90(const DeviceCall& call, const GemmF16Params& gemm, const NormRopeStoreParams& rope_store) {
  const sm90::AbsorbArgs args = sm90::plan(gemm, rope_store, call.gpu().sm_count);
  const cuda::LaunchConfig config{
      .blocks = gemm.batches * args.m_splits.value() * args.n_tiles.value(),
      .threads = args.warpgroups * cuda::kWarpgroupSize + (args.has_rope_warps ? sm90::kRopeThreads : 0),
      .shared_bytes = args.shared_bytes(),
      .max_shared_carveout = true};
  cuda::launch(
      gemm.dtype == DType::kBFloat16 ? sm90::absorb_kernel<DType::kBFloat16> : sm90::absorb_kernel<DType::kFloat16>,
      config, call.stream(), args);
}

}  // namespace narrows
