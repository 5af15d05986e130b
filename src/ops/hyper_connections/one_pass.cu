// hc_pre of many tokens in one kernel, which reads the residual once even though `hidden` waits for the coefficients.
//
// The registers of sixteen SMs hold the whole weight. So each block of such a cluster keeps a slice of its columns, and
// tiles of sixteen tokens pass through a ring in shared memory. Block t adds up the slices of a tile's token t, and
// sends its factors to all. They travel while the blocks multiply the next tile, after which they collapse this one.
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/named_barrier.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/warp_specialization.cuh"
#include "cuda/warp.cuh"
#include "ops/hyper_connections/kernels.h"
#include "ops/hyper_connections/sums.cuh"

namespace narrows {
namespace sm90 {
namespace {

using cuda::kVector;
using cuda::kWarpSize;

constexpr int kBlocks = kTileTokens;
/// The warps that multiply and collapse. Two of a further warpgroup fetch tiles and finish tokens.
constexpr int kWarps = 8;
constexpr int kWorkers = kWarps * kWarpSize;
constexpr int kThreads = kWorkers + cuda::kWarpgroupSize;
constexpr int kStages = 3;

/// A step is one box of the copy engine: these vectors of each stream of a tile. It costs a worker 24 registers.
constexpr int kStepVectors = 8;
constexpr int kStepBytes = kTileTokens * kStreams * cuda::kSwizzleBytes;
constexpr int kMaxSteps = 7;
/// With less work, two kernels are quicker: all clusters fetch the weight, and a tile takes a microsecond at least.
constexpr int kFewestSteps = 3;
constexpr int kFewestTokens = 256;

enum NamedBarrier { kSumsStored = 1, kLogitsStored };

struct OnePassWork {
  CUtensorMap residual;
  HcPreParams params;
  int steps;
  int clusters;
};

/// The exchange needs one buffer of each kind: nobody sends a tile's sums before it has all factors of the tile before,
/// and those are sent after that tile's sums have been read.
struct alignas(1024) OnePassShared {
  /// Rows are padded against bank conflicts.
  float of_warps[kWarps][kTileTokens][kSums + 8];
  float of_blocks[kBlocks][kSums];
  float4 factors[kTileTokens];
  uint64_t barriers[2 * kStages + 2];
  // The stages follow.
};

/// What all warps of a block know.
struct OnePassBlock {
  const OnePassWork& work;
  OnePassShared& shared;

  static __device__ __forceinline__ int rank() { return blockIdx.x % kBlocks; }
  static __device__ __forceinline__ int first_token() { return blockIdx.x / kBlocks * kTileTokens; }
  __device__ __forceinline__ int token_stride() const { return work.clusters * kTileTokens; }
  __device__ __forceinline__ int tokens() const { return static_cast<int>(work.params.shape.tokens); }
  __device__ __forceinline__ int first_vector() const { return rank() * work.steps * kStepVectors; }

  __device__ __forceinline__ uint8_t* stage(int slot) const {
    return reinterpret_cast<uint8_t*>(&shared + 1) + slot * work.steps * kStepBytes;
  }

  __device__ __forceinline__ cuda::Mbarrier filled() const { return {cuda::shared_address(shared.barriers)}; }
  __device__ __forceinline__ cuda::Mbarrier emptied() const { return filled()[kStages]; }
  __device__ __forceinline__ cuda::Mbarrier sums_arrived() const { return emptied()[kStages]; }
  __device__ __forceinline__ cuda::Mbarrier factors_arrived() const { return sums_arrived()[1]; }

  __device__ __forceinline__ void prepare_barriers() const {
    if (threadIdx.x == 0) {
      for (int slot = 0; slot < kStages; ++slot) {
        filled()[slot].init(1);
        emptied()[slot].init(kWarps);
      }
      sums_arrived().init(1);
      factors_arrived().init(1);
      cuda::fence_barrier_init();
    }
    __syncthreads();
    cuda::cluster_sync();
  }
};

__device__ __forceinline__ void send(int block, const void* to, const float4& values, cuda::Mbarrier done) {
  cuda::st_async(cuda::map_shared_rank(cuda::shared_address(to), block), bits_as<uint4>(values),
                 {cuda::map_shared_rank(done.address, block)});
}

/// By one thread. What lies outside the residual arrives as zeros.
__device__ __forceinline__ void fetch_tiles(const OnePassBlock& block) {
  const OnePassWork& work = block.work;
  cuda::PipelineState ring;
  for (int first = block.first_token(); first < block.tokens(); first += block.token_stride()) {
    block.emptied()[ring.index].wait(ring.phase ^ 1);
    block.filled()[ring.index].arrive_and_expect_tx(work.steps * kStepBytes);
    for (int step = 0; step < work.steps; ++step) {
      cuda::tma_load(cuda::shared_address(block.stage(ring.index) + step * kStepBytes), &work.residual,
                     {(block.first_vector() + step * kStepVectors) * kVector, 0, first, 0, 0},
                     block.filled()[ring.index], cuda::CacheHint::kEvictFirst);
    }
    ring.advance(kStages);
  }
}

/// By one warp, for this block's token of each tile. The logits of `comb` wait in its place until all tiles are done.
__device__ __forceinline__ void finish_tokens(const OnePassBlock& block) {
  const HcPreParams& params = block.work.params;
  const int lane = threadIdx.x % kWarpSize;
  const LaneLogit logit_of(params);
  const bool is_given = params.pre_mix != nullptr;
  uint32_t parity = 0;
  for (int first = block.first_token(); first < block.tokens(); first += block.token_stride(), parity ^= 1) {
    const int64_t token = first + block.rank();
    const bool exists = token < block.tokens();
    const float given = is_given && exists ? params.pre_mix[token * kStreams + lane % kStreams] : 0;
    if (lane == 0) block.sums_arrived().arrive_and_expect_tx(sizeof(block.shared.of_blocks));
    block.sums_arrived().wait(parity);
    float sum = 0;
#pragma unroll
    for (const auto& of_block : block.shared.of_blocks) sum += of_block[lane];
    const float logit = logit_of(params, sum);
    const float pre = params.pre_of(logit);
    const auto factor = [&](int i) { return __shfl_sync(cuda::kFullMask, is_given ? given : pre, i); };
    const float4 factors = {factor(0), factor(1), factor(2), factor(3)};
    if (lane < kBlocks) send(lane, &block.shared.factors[block.rank()], factors, block.factors_arrived());

    if (exists && lane < kStreams) params.pre[token * kStreams + lane] = pre;
    if (exists && lane / kStreams == 1) params.post[token * kStreams + lane - kStreams] = params.post_of(logit);
    if (exists && lane >= 2 * kStreams && lane < kMixes) {
      params.comb[token * kStreams * kStreams + lane - 2 * kStreams] = logit;
    }
  }
  cuda::named_barrier_arrive<kLogitsStored>(kWorkers + kWarpSize);
}

template <DType kType>
class OnePassWorker {
 public:
  __device__ __forceinline__ explicit OnePassWorker(const OnePassBlock& block)
      : block_(block), params_(block.work.params) {}

  __device__ __forceinline__ void run() {
    load_weights();
    const int stride = block_.token_stride();
    cuda::PipelineState ring;
    int slot_before = -1;
    uint32_t parity_before = 1;
    int first = block_.first_token();
    for (; first < block_.tokens(); first += stride, parity_before ^= 1, ring.advance(kStages)) {
      block_.filled()[ring.index].wait(ring.phase);
      const TileSums<kType> sums = multiply(block_.stage(ring.index));
      const float4 factors = slot_before < 0 ? float4{} : receive_factors(parity_before);
      send_sums(sums);
      if (slot_before >= 0) collapse(slot_before, first - stride, factors);
      slot_before = ring.index;
    }
    collapse(slot_before, first - stride, receive_factors(parity_before));

    cuda::named_barrier_sync<kLogitsStored>(kWorkers + kWarpSize);
    for (int64_t token = block_.first_token() + block_.rank() + threadIdx.x * stride; token < block_.tokens();
         token += kWorkers * stride) {
      write_comb(params_, token, params_.comb + token * kStreams * kStreams);
    }
  }

 private:
  using Vector = cuda::FloatVector<kType>;
  static constexpr int kTokenThreads = kWorkers / kTileTokens;

  static __device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  /// What this thread multiplies of each step.
  static __device__ __forceinline__ int own_stream() { return warp() / 2; }
  static __device__ __forceinline__ int own_vector() { return warp() % 2 * 4 + lane() % 4; }

  static __device__ __forceinline__ Vector read(const uint8_t* step, int token, int stream, int vector) {
    const int row = token * kStreams + stream;
    return reinterpret_cast<const Vector*>(step)[row * kStepVectors + (vector ^ row % kStepVectors)];
  }

  /// Past a row's end the residual is zero, so any weight will do.
  __device__ __forceinline__ void load_weights() {
    const int width = params_.shape.width;
#pragma unroll
    for (int step = 0; step < kMaxSteps; ++step) {
      const int vector = block_.first_vector() + min(step, block_.work.steps - 1) * kStepVectors + own_vector();
      const int column = own_stream() * width + min(vector * kVector, width - kVector);
#pragma unroll
      for (int i = 0; i < kMixes / 8; ++i) {
        const auto* from = reinterpret_cast<const float4*>(params_.weight.row(8 * i + lane() / 4)) + column / 4;
#pragma unroll
        for (int half = 0; half < 2; ++half) weights_[step][i][half] = round_to_tf32(from[half]);
      }
    }
  }

  __device__ __forceinline__ TileSums<kType> multiply(const uint8_t* stage) const {
    TileSums<kType> sums;
#pragma unroll
    for (int step = 0; step < kMaxSteps; ++step) {
      if (step >= block_.work.steps) break;
      const auto of_token = [&](int token) {
        return read(stage + step * kStepBytes, token, own_stream(), own_vector());
      };
      sums.add(of_token(lane() / 4), of_token(lane() / 4 + 8),
               [&](int i, int half) { return weights_[step][i][half]; });
    }
    return sums;
  }

  /// Adds the warps' sums, and sends each token's to its block.
  __device__ __forceinline__ void send_sums(const TileSums<kType>& sums) const {
    OnePassShared& shared = block_.shared;
#pragma unroll
    for (int half = 0; half < 2; ++half) sums.store(half, shared.of_warps[warp()][lane() / 4 + 8 * half]);
    if (threadIdx.x == 0) block_.factors_arrived().arrive_and_expect_tx(sizeof(shared.factors));
    cuda::named_barrier_sync<kSumsStored>(kWorkers);
    const int place = threadIdx.x / (kSums / 4);
    const int first = threadIdx.x % (kSums / 4) * 4;
    if (place >= kTileTokens) return;
    float4 total = {};
#pragma unroll
    for (const auto& of_warp : shared.of_warps) {
      const float4 part = *reinterpret_cast<const float4*>(&of_warp[place][first]);
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    send(place, &shared.of_blocks[block_.rank()][first], total, block_.sums_arrived());
  }

  __device__ __forceinline__ float4 receive_factors(uint32_t parity) const {
    block_.factors_arrived().wait(parity);
    return block_.shared.factors[threadIdx.x / kTokenThreads];
  }

  __device__ __forceinline__ void collapse(int slot, int first, const float4& factors) const {
    const int place = threadIdx.x / kTokenThreads;
    const int in_row = params_.shape.width / kVector - block_.first_vector();
    const int vectors = first + place < block_.tokens() ? min(block_.work.steps * kStepVectors, in_row) : 0;
    Vector* to = &vector_at<kType>(params_.hidden.row(first + place), block_.first_vector());
#pragma unroll 1
    for (int vector = threadIdx.x % kTokenThreads; vector < vectors; vector += kTokenThreads) {
      const uint8_t* step = block_.stage(slot) + vector / kStepVectors * kStepBytes;
      Vector x[kStreams];
#pragma unroll
      for (int i = 0; i < kStreams; ++i) x[i] = read(step, place, i, threadIdx.x % kStepVectors);
      to[vector] = weighted_sum(x, {factors.x, factors.y, factors.z, factors.w});
    }
    __syncwarp();
    if (lane() == 0) block_.emptied()[slot].arrive();
  }

  const OnePassBlock& block_;
  const HcPreParams& params_;
  uint4 weights_[kMaxSteps][kMixes / 8][2];
};

template <DType kType>
__global__ void __launch_bounds__(kThreads, 1) one_pass_kernel(const __grid_constant__ OnePassWork work) {
  extern __shared__ OnePassShared one_pass_shared[];
  const OnePassBlock block{work, one_pass_shared[0]};
  block.prepare_barriers();
  cuda::pdl_launch_dependents_and_wait();
  if (threadIdx.x < kWorkers) {
    cuda::warpgroup_reg_alloc<232>();
    OnePassWorker<kType>(block).run();
  } else {
    cuda::warpgroup_reg_dealloc<40>();
    if (threadIdx.x == kWorkers) fetch_tiles(block);
    if (threadIdx.x / kWarpSize == kWarps + 1) finish_tokens(block);
  }
}

CUtensorMap map_residual(const HcPreParams& params) {
  const StreamRows& rows = params.residual;
  const cuda::OuterAxis unused = {1, rows.token_stride};
  return cuda::make_tensor_map({rows.data, 2, kStreams, params.shape.width, rows.stream_stride}, kStreams,
                               cuda::kSwizzleBytes,
                               {{params.shape.tokens, rows.token_stride, kTileTokens}, unused, unused});
}

}  // namespace
}  // namespace sm90

bool try_hc_pre_in_one_pass(const DeviceCall& call, const HcPreParams& params) {
  using namespace sm90;
  const auto [tokens, streams, width, dtype] = params.shape;
  const auto steps = static_cast<int>(ceil_div(width, kBlocks * kStepVectors * kVector));
  const bool pays = steps >= kFewestSteps && tokens >= kFewestTokens;
  const bool fits = dtype != DType::kFloat32 && steps <= kMaxSteps && tokens <= INT32_MAX / 2;
  if (!pays || !fits || params.residual.token_stride <= 0 || params.residual.stream_stride <= 0) return false;
  const auto kernel = dtype == DType::kBFloat16 ? one_pass_kernel<DType::kBFloat16> : one_pass_kernel<DType::kFloat16>;
  cuda::LaunchConfig shape{.threads = kThreads,
                           .shared_bytes = static_cast<int>(sizeof(OnePassShared)) + kStages * steps * kStepBytes,
                           .cluster_size = kBlocks};
  const int resident = cuda::max_active_clusters(reinterpret_cast<const void*>(kernel), shape);
  if (resident == 0) return false;
  const auto clusters = static_cast<int>(smaller<int64_t>(resident, ceil_div(tokens, kTileTokens)));
  shape.blocks = clusters * kBlocks;
  cuda::launch(kernel, shape, call.stream(), OnePassWork{map_residual(params), params, steps, clusters});
  return true;
}

}  // namespace narrows
