// A warp routes a row, which it keeps in shared memory. Lane l looks after the experts l, l + 32 and so on, and ends
// with the row's choice number l.
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "ops/moe/route/kernels.h"

namespace narrows {
namespace {

using cuda::kFullMask;
using cuda::kWarpSize;

constexpr int kMaxWarps = 4;
static_assert(kMaxTopK <= kWarpSize);

NARROWS_INLINE int words_per_row(const RouteParams& params) { return 2 * params.experts + params.num_groups; }

struct Row {
  const RouteParams& params;
  int64_t row;
  int lane;
  float* scores;
  OrderedScore* ordered;  // They hold the bits of the bias at first.

  template <class Body>
  __device__ __forceinline__ void for_each_expert(Body body) const {
#pragma unroll 4
    for (int expert = lane; expert < params.experts; expert += kWarpSize) body(expert);
  }

  /// Returns the largest logit. The loads of a batch are all in flight at once.
  __device__ __forceinline__ float load() const {
    constexpr int kBatch = 12;
    const float* bias = params.bias_of(row);
    float maximum = -bits_float(kInfinityBits);
#pragma unroll 1
    for (int first = lane; first < params.experts; first += kBatch * kWarpSize) {
      float logits[kBatch];
      float offsets[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        offsets[i] = bias == nullptr ? 0 : bias[min(first + i * kWarpSize, params.experts - 1)];
      const auto load_logits = [&](DType type) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          logits[i] =
              load_float(params.logits, type, row * params.stride + min(first + i * kWarpSize, params.experts - 1));
        }
      };
      // Each branch knows its type, and so has no branch between its loads.
      if (params.dtype == DType::kFloat32) {
        load_logits(DType::kFloat32);
      } else {
        params.dtype == DType::kBFloat16 ? load_logits(DType::kBFloat16) : load_logits(DType::kFloat16);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int expert = first + i * kWarpSize;
        if (expert < params.experts) scores[expert] = logits[i], ordered[expert] = float_bits(offsets[i]);
        maximum = fmaxf(maximum, logits[i]);
      }
    }
    return score_of_sort_key(sort_key(__reduce_max_sync(kFullMask, ordered_score(maximum)), 0));
  }

  __device__ __forceinline__ void score_and_order() const {
    const float maximum = load();
    float sum = 0;
    for_each_expert([&](int expert) { sum += scores[expert] = params.score(scores[expert], maximum); });
    const float factor = params.scoring == Scoring::kSoftmax ? 1 / cuda::sum_in_lanes(sum) : 1;
    for_each_expert([&](int expert) {
      scores[expert] = __fmul_rn(scores[expert], factor);
      ordered[expert] = choice_score(scores[expert] + bits_float(ordered[expert]));
    });
    __syncwarp();
  }

  /// A lane takes a group. Lanes start at different experts, and so in different banks.
  __device__ __forceinline__ void drop_groups() const {
    OrderedScore* groups = ordered + params.experts;
    const int start = lane < params.group_size ? lane : 0;
    for (int group = lane; group < params.num_groups; group += kWarpSize) {
      groups[group] = params.score_of_group(ordered, group, start);
    }
    __syncwarp();
    for (int first = 0; first < params.num_groups; first += kWarpSize) {
      const bool drops = first + lane < params.num_groups && !params.keeps_group(groups, first + lane);
      for (unsigned remaining = __ballot_sync(kFullMask, drops); remaining != 0; remaining &= remaining - 1) {
        OrderedScore* dropped = ordered + (first + __ffs(remaining) - 1) * params.group_size;
#pragma unroll 1
        for (int i = lane; i < params.group_size; i += kWarpSize) dropped[i] = kUnavailable;
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ int choose() const {
    if (params.drops_groups()) drop_groups();
    int chosen = -1;
#pragma unroll 1
    for (int i = 0; i < params.top_k; ++i) {
      OrderedScore own_score = kUnavailable;
      int own = 0;
      for_each_expert([&](int expert) {
        if (ordered[expert] > own_score) own_score = ordered[expert], own = expert;
      });
      const bool leads = own_score == __reduce_max_sync(kFullMask, own_score);
      const int best = __reduce_min_sync(kFullMask, leads ? own : INT32_MAX);
      if (lane == best % kWarpSize) ordered[best] = kUnavailable;
      if (lane == i) chosen = best;
    }
    return chosen;
  }
};

__global__ void __launch_bounds__(kMaxWarps* kWarpSize) route_kernel(const __grid_constant__ RouteParams params) {
  extern __shared__ uint32_t words[];
  cuda::pdl_launch_dependents_and_wait();
  const int warp = static_cast<int>(threadIdx.x) / kWarpSize;
  uint32_t* own = words + warp * words_per_row(params);
  const Row row = {params, int64_t{blockIdx.x} * (blockDim.x / kWarpSize) + warp,
                   static_cast<int>(threadIdx.x) % kWarpSize, reinterpret_cast<float*>(own), own + params.experts};
  if (row.row >= params.rows) return;
  const bool is_hashed = params.is_hashed(row.row);
  int expert = is_hashed && row.lane < params.top_k ? params.hashed_expert(row.row, row.lane) : -1;
  row.score_and_order();
  if (!is_hashed) expert = row.choose();
  const float score = expert < 0 ? 0 : row.scores[expert];
  const float weight = params.weight(score, cuda::sum_in_lanes(score));
  if (row.lane >= params.top_k) return;
  params.ids[row.row * params.top_k + row.lane] = expert;
  params.weights[row.row * params.top_k + row.lane] = expert < 0 ? 0 : weight;
}

}  // namespace

void route_cuda(const DeviceCall& call, const RouteParams& params) {
  const auto warps = static_cast<int>(smaller<int64_t>(ceil_div(params.rows, call.gpu().sm_count), kMaxWarps));
  cuda::launch(route_kernel,
               {.blocks = ceil_div(params.rows, warps),
                .threads = warps * kWarpSize,
                .shared_bytes = warps * words_per_row(params) * 4,
                .max_shared_carveout = true},
               call.stream(), params);
}

}  // namespace narrows
