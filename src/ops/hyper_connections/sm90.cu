// hc_pre for many tokens in one persistent kernel. It reads the residual once, although `hidden` depends on
// coefficients that need the whole row.
//
// The registers of 16 SMs hold the whole weight. So K is split over a cluster of 16 CTAs, each of which keeps its part
// of the weight in registers, and tiles of 16 tokens pass through a TMA pipeline. CTA t reduces the partial
// accumulators of a tile's token t, and broadcasts that token's `pre` factors. While those are in flight, the CTAs
// multiply the next tile. Then they collapse this one, which is still in shared memory.
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/named_barrier.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/warp_specialization.cuh"
#include "cuda/warp.cuh"
#include "ops/hyper_connections/cuda/accumulator.cuh"
#include "ops/hyper_connections/params.h"

namespace narrows {
namespace sm90 {
namespace {

using cuda::kHcAccums;
using cuda::kHcTileTokens;
using cuda::kMixes;
using cuda::kStreams;
using cuda::kVector;
using cuda::kWarpSize;

constexpr int kClusterSize = kHcTileTokens;
/// The consumer warps multiply and collapse. A further warpgroup has the TMA producer and the reducer warp.
constexpr int kConsumerWarps = 8;
constexpr int kConsumerThreads = kConsumerWarps * kWarpSize;
constexpr int kThreads = kConsumerThreads + cuda::kWarpgroupSize;
constexpr int kStages = 3;

/// A K step is one TMA box: this many vectors of each residual stream of a tile. Its weights cost a consumer 24
/// registers.
constexpr int kStepVectors = 8;
constexpr int kStepBytes = kHcTileTokens * kStreams * cuda::kSwizzleBytes;
constexpr int kMaxSteps = 7;
/// With less work, the two-kernel version is faster: here every cluster loads the whole weight, and a tile takes at
/// least a microsecond.
constexpr int kMinSteps = 3;
constexpr int kMinTokens = 256;

enum class NamedBarrier { kAccStored = 1, kLogitsStored };

struct OnePassArgs {
  CUtensorMap residual;
  HcPreParams params;
  int steps;
  int clusters;
};

/// The exchange needs no double buffering. No CTA sends a tile's accumulators before it has all the factors of the
/// previous tile, and those are sent only after that tile's accumulators have been read.
struct alignas(1024) OnePassShared {
  /// Rows are padded against bank conflicts.
  float warp_acc[kConsumerWarps][kHcTileTokens][kHcAccums + 8];
  float cta_acc[kClusterSize][kHcAccums];
  float4 factors[kHcTileTokens];
  uint64_t barriers[2 * kStages + 2];
  // The stages follow.
};

/// What all warps of a CTA share.
struct OnePassCta {
  const OnePassArgs& args;
  OnePassShared& shared;

  static __device__ __forceinline__ int rank() { return blockIdx.x % kClusterSize; }
  static __device__ __forceinline__ int first_token() { return blockIdx.x / kClusterSize * kHcTileTokens; }
  __device__ __forceinline__ int token_stride() const { return args.clusters * kHcTileTokens; }
  __device__ __forceinline__ int tokens() const { return static_cast<int>(args.params.shape.tokens); }
  __device__ __forceinline__ int first_vector() const { return rank() * args.steps * kStepVectors; }

  __device__ __forceinline__ uint8_t* stage(int index) const {
    return reinterpret_cast<uint8_t*>(&shared + 1) + index * args.steps * kStepBytes;
  }

  __device__ __forceinline__ cuda::Mbarrier full_barrier() const { return {cuda::shared_address(shared.barriers)}; }
  __device__ __forceinline__ cuda::Mbarrier empty_barrier() const { return full_barrier()[kStages]; }
  __device__ __forceinline__ cuda::Mbarrier acc_barrier() const { return empty_barrier()[kStages]; }
  __device__ __forceinline__ cuda::Mbarrier factors_barrier() const { return acc_barrier()[1]; }

  __device__ __forceinline__ void prepare_barriers() const {
    if (threadIdx.x == 0) {
      for (int index = 0; index < kStages; ++index) {
        full_barrier()[index].init(1);
        empty_barrier()[index].init(kConsumerWarps);
      }
      acc_barrier().init(1);
      factors_barrier().init(1);
      cuda::fence_barrier_init();
    }
    __syncthreads();
    cuda::cluster_sync();
  }
};

__device__ __forceinline__ void send(int cta, const void* to, const float4& values, cuda::Mbarrier done) {
  cuda::st_async(cuda::map_shared_rank(cuda::shared_address(to), cta), bits_as<uint4>(values),
                 {cuda::map_shared_rank(done.address, cta)});
}

/// The producer thread. TMA fills what lies outside the residual with zeros.
__device__ __forceinline__ void produce(const OnePassCta& cta) {
  const OnePassArgs& args = cta.args;
  cuda::PipelineState state;
  for (int first = cta.first_token(); first < cta.tokens(); first += cta.token_stride()) {
    cta.empty_barrier()[state.index].wait(state.phase ^ 1);
    cta.full_barrier()[state.index].arrive_and_expect_tx(args.steps * kStepBytes);
    for (int step = 0; step < args.steps; ++step) {
      cuda::tma_load(cuda::shared_address(cta.stage(state.index) + step * kStepBytes), &args.residual,
                     {(cta.first_vector() + step * kStepVectors) * kVector, 0, first, 0, 0},
                     cta.full_barrier()[state.index], cuda::CacheHint::kEvictFirst);
    }
    state.advance(kStages);
  }
}

/// The reducer warp, for this CTA's token of each tile. It parks the logits of `comb` in that output, and the consumers
/// run Sinkhorn on them after the last tile.
__device__ __forceinline__ void reduce_tokens(const OnePassCta& cta) {
  const HcPreParams& params = cta.args.params;
  const int lane = threadIdx.x % kWarpSize;
  const cuda::LaneLogit logit_of(params);
  const bool has_pre_mix = params.pre_mix != nullptr;
  uint32_t parity = 0;
  for (int first = cta.first_token(); first < cta.tokens(); first += cta.token_stride(), parity ^= 1) {
    const int64_t token = first + cta.rank();
    const bool exists = token < cta.tokens();
    const float pre_mix = has_pre_mix && exists ? params.pre_mix[token * kStreams + lane % kStreams] : 0;
    if (lane == 0) cta.acc_barrier().arrive_and_expect_tx(sizeof(cta.shared.cta_acc));
    cta.acc_barrier().wait(parity);
    float sum = 0;
#pragma unroll
    for (const auto& partial : cta.shared.cta_acc) sum += partial[lane];
    const float logit = logit_of(params, sum);
    const float pre = params.pre_of(logit);
    const auto factor = [&](int i) { return __shfl_sync(cuda::kFullMask, has_pre_mix ? pre_mix : pre, i); };
    const float4 factors = {factor(0), factor(1), factor(2), factor(3)};
    if (lane < kClusterSize) send(lane, &cta.shared.factors[cta.rank()], factors, cta.factors_barrier());

    if (exists && lane < kStreams) params.pre[token * kStreams + lane] = pre;
    if (exists && lane / kStreams == 1) params.post[token * kStreams + lane - kStreams] = params.post_of(logit);
    if (exists && lane >= 2 * kStreams && lane < kMixes) {
      params.comb[token * kStreams * kStreams + lane - 2 * kStreams] = logit;
    }
  }
  cuda::named_barrier_arrive<NamedBarrier::kLogitsStored>(kConsumerThreads + kWarpSize);
}

template <DType kType>
class Consumer {
 public:
  __device__ __forceinline__ explicit Consumer(const OnePassCta& cta) : cta_(cta), params_(cta.args.params) {}

  __device__ __forceinline__ void run() {
    load_weights();
    const int stride = cta_.token_stride();
    cuda::PipelineState state;
    int previous_stage = -1;
    uint32_t previous_parity = 1;
    int first = cta_.first_token();
    for (; first < cta_.tokens(); first += stride, previous_parity ^= 1, state.advance(kStages)) {
      cta_.full_barrier()[state.index].wait(state.phase);
      const cuda::TileAccum<kType> acc = mma_tile(cta_.stage(state.index));
      const float4 factors = previous_stage < 0 ? float4{} : receive_factors(previous_parity);
      send_acc(acc);
      if (previous_stage >= 0) collapse(previous_stage, first - stride, factors);
      previous_stage = state.index;
    }
    collapse(previous_stage, first - stride, receive_factors(previous_parity));

    cuda::named_barrier_sync<NamedBarrier::kLogitsStored>(kConsumerThreads + kWarpSize);
    for (int64_t token = cta_.first_token() + cta_.rank() + threadIdx.x * stride; token < cta_.tokens();
         token += kConsumerThreads * stride) {
      cuda::write_comb(params_, token, params_.comb + token * kStreams * kStreams);
    }
  }

 private:
  using Vector = cuda::FloatVector<kType>;
  static constexpr int kTokenThreads = kConsumerThreads / kHcTileTokens;

  static __device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  /// The part of each K step that this thread multiplies.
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
      const int vector = cta_.first_vector() + min(step, cta_.args.steps - 1) * kStepVectors + own_vector();
      const int column = own_stream() * width + min(vector * kVector, width - kVector);
#pragma unroll
      for (int i = 0; i < kMixes / 8; ++i) {
        const auto* from = reinterpret_cast<const float4*>(params_.weight.row(8 * i + lane() / 4)) + column / 4;
#pragma unroll
        for (int half = 0; half < 2; ++half) weights_[step][i][half] = cuda::round_to_tf32(from[half]);
      }
    }
  }

  __device__ __forceinline__ cuda::TileAccum<kType> mma_tile(const uint8_t* stage) const {
    cuda::TileAccum<kType> acc;
#pragma unroll
    for (int step = 0; step < kMaxSteps; ++step) {
      if (step >= cta_.args.steps) break;
      const auto of_token = [&](int token) {
        return read(stage + step * kStepBytes, token, own_stream(), own_vector());
      };
      acc.add(of_token(lane() / 4), of_token(lane() / 4 + 8), [&](int i, int half) { return weights_[step][i][half]; });
    }
    return acc;
  }

  /// Reduces the warps' accumulators, and sends each token's to the CTA that owns it.
  __device__ __forceinline__ void send_acc(const cuda::TileAccum<kType>& acc) const {
    OnePassShared& shared = cta_.shared;
#pragma unroll
    for (int half = 0; half < 2; ++half) acc.store(half, shared.warp_acc[warp()][lane() / 4 + 8 * half]);
    if (threadIdx.x == 0) cta_.factors_barrier().arrive_and_expect_tx(sizeof(shared.factors));
    cuda::named_barrier_sync<NamedBarrier::kAccStored>(kConsumerThreads);
    const int tile_token = threadIdx.x / (kHcAccums / 4);
    const int first = threadIdx.x % (kHcAccums / 4) * 4;
    if (tile_token >= kHcTileTokens) return;
    float4 total = {};
#pragma unroll
    for (const auto& partial : shared.warp_acc) {
      const float4 part = *reinterpret_cast<const float4*>(&partial[tile_token][first]);
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    send(tile_token, &shared.cta_acc[cta_.rank()][first], total, cta_.acc_barrier());
  }

  __device__ __forceinline__ float4 receive_factors(uint32_t parity) const {
    cta_.factors_barrier().wait(parity);
    return cta_.shared.factors[threadIdx.x / kTokenThreads];
  }

  __device__ __forceinline__ void collapse(int index, int first, const float4& factors) const {
    const int tile_token = threadIdx.x / kTokenThreads;
    const int in_row = params_.shape.width / kVector - cta_.first_vector();
    const int vectors = first + tile_token < cta_.tokens() ? min(cta_.args.steps * kStepVectors, in_row) : 0;
    Vector* to = &cuda::vector_at<kType>(params_.hidden.row(first + tile_token), cta_.first_vector());
#pragma unroll 1
    for (int vector = threadIdx.x % kTokenThreads; vector < vectors; vector += kTokenThreads) {
      const uint8_t* step = cta_.stage(index) + vector / kStepVectors * kStepBytes;
      Vector x[kStreams];
#pragma unroll
      for (int i = 0; i < kStreams; ++i) x[i] = read(step, tile_token, i, threadIdx.x % kStepVectors);
      to[vector] = cuda::weighted_sum(x, {factors.x, factors.y, factors.z, factors.w});
    }
    __syncwarp();
    if (lane() == 0) cta_.empty_barrier()[index].arrive();
  }

  const OnePassCta& cta_;
  const HcPreParams& params_;
  uint4 weights_[kMaxSteps][kMixes / 8][2];
};

template <DType kType>
__global__ void __launch_bounds__(kThreads, 1) hc_pre_one_pass_kernel(const __grid_constant__ OnePassArgs args) {
  extern __shared__ OnePassShared one_pass_shared[];
  const OnePassCta cta{args, one_pass_shared[0]};
  cta.prepare_barriers();
  cuda::pdl_launch_dependents_and_wait();
  if (threadIdx.x < kConsumerThreads) {
    cuda::warpgroup_reg_alloc<232>();
    Consumer<kType>(cta).run();
  } else {
    cuda::warpgroup_reg_dealloc<40>();
    if (threadIdx.x == kConsumerThreads) produce(cta);
    if (threadIdx.x / kWarpSize == kConsumerWarps + 1) reduce_tokens(cta);
  }
}

CUtensorMap map_residual(const HcPreParams& params) {
  const ResidualView& rows = params.residual;
  const cuda::OuterAxis unused = {1, rows.token_stride};
  return cuda::make_tensor_map({rows.data, 2, kStreams, params.shape.width, rows.stream_stride}, kStreams,
                               cuda::kSwizzleBytes,
                               {{params.shape.tokens, rows.token_stride, kHcTileTokens}, unused, unused});
}

struct OnePassPlan {
  int steps;
  void (*kernel)(OnePassArgs);
  cuda::LaunchConfig config;

  explicit OnePassPlan(const ResidualShape& shape)
      : steps(static_cast<int>(ceil_div(shape.width, kClusterSize * kStepVectors * kVector))),
        kernel(shape.dtype == DType::kBFloat16 ? hc_pre_one_pass_kernel<DType::kBFloat16>
                                               : hc_pre_one_pass_kernel<DType::kFloat16>),
        config{.threads = kThreads,
               .shared_bytes = static_cast<int>(sizeof(OnePassShared)) + kStages * steps * kStepBytes,
               .cluster_size = kClusterSize} {}

  int resident_clusters() const { return cuda::max_active_clusters(reinterpret_cast<const void*>(kernel), config); }
};

}  // namespace
}  // namespace sm90

std::string_view hc_pre_sm90_unsupported_reason(const DeviceCall& call, const HcPreParams& params) {
  using namespace sm90;
  const ResidualShape& shape = params.shape;
  if (shape.tokens < kMinTokens || shape.tokens > INT32_MAX / 2) return "it needs 256 to 2^30 - 1 tokens";
  if (const std::string_view reason = hc_pre_cuda_unsupported_reason(call, params); !reason.empty()) return reason;
  if (shape.dtype == DType::kFloat32) return "the residual must be bfloat16 or float16";
  if (params.residual.token_stride <= 0 || params.residual.stream_stride <= 0)
    return "the residual's strides must be positive";
  const OnePassPlan plan(shape);
  if (plan.steps < kMinSteps || plan.steps > kMaxSteps) return "the width must be above 2048 and at most 7168";
  return plan.resident_clusters() == 0 ? "this GPU cannot run a cluster of 16 CTAs" : "";
}

void hc_pre_sm90(const DeviceCall& call, const HcPreParams& params) {
  using namespace sm90;
  OnePassPlan plan(params.shape);
  const int64_t tiles = ceil_div(params.shape.tokens, kHcTileTokens);
  const auto clusters = static_cast<int>(smaller<int64_t>(plan.resident_clusters(), tiles));
  plan.config.blocks = clusters * kClusterSize;
  cuda::launch(plan.kernel, plan.config, call.stream(),
               OnePassArgs{map_residual(params), params, plan.steps, clusters});
}

}  // namespace narrows
