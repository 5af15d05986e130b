// The dynamic quantizer of a GEMM's activations. With few tokens it is latency-bound: its time is that of the
// instructions between pdl_wait and its last store. With many, the same instructions keep its threads from issuing
// loads. So it serves only the formats of `linear`, and omits every branch that the general kernel needs for the
// others.
#include "core/fast_divmod.h"
#include "cuda/encode.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/registers.cuh"
#include "cuda/warp.cuh"
#include "cuda/weight_prefetch.cuh"
#include "ops/quantize/cuda/thread_group.cuh"

namespace narrows {
namespace cuda {
namespace {

constexpr int64_t kFewRows = 512;
/// A CTA takes at most one row, so above kFewRows a row needs this many columns to saturate the memory.
constexpr int64_t kLongRow = 4096;
constexpr int kGroupColumns = 128;
constexpr int kGroupLanes = kGroupColumns / kVector;
constexpr int kMaxGroupThreads = 256;

/// Strides and sizes are in vectors of eight elements, except for those of the scales.
struct ActivationArgs {
  const void* floats;
  uint64_t* codes;
  float* scales;
  int64_t float_stride;
  int64_t code_stride;
  int64_t scale_row_stride;
  int64_t scale_group_stride;
  int vectors;
  CacheHint hint;
  /// The CTAs that quantize. Those after them prefetch.
  unsigned ctas;
  detail::WeightPrefetch prefetch;
};

/// A thread's vectors. A warp's are consecutive in the row, so the offsets between a thread's are constants.
template <DType kFloat, int kPerLane>
struct ThreadVectors {
  const FloatVector<kFloat>* from;
  uint64_t* to;
  int remaining;
  FloatVector<kFloat> vectors[kPerLane] = {};

  /// `thread` counts along the row.
  static __device__ int first_vector(unsigned thread) {
    return thread / kWarpSize * kPerLane * kWarpSize + thread % kWarpSize;
  }

  __device__ ThreadVectors(const ActivationArgs& args, int row, int first)
      : from(static_cast<const FloatVector<kFloat>*>(args.floats) + row * args.float_stride + first),
        to(args.codes + row * args.code_stride + first),
        remaining(args.vectors - first) {
    // Otherwise the compiler sinks this address arithmetic below pdl_wait.
    make_opaque(from), make_opaque(to), make_opaque(remaining);
  }

  __device__ bool has(int i) const { return i * kWarpSize < remaining; }

  __device__ __forceinline__ void load(CacheHint hint) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (has(i)) load_16_in_order(vectors[i].words, from + i * kWarpSize, hint);
    }
  }

  /// Encodes the vectors kFirst to kLast - 1, which lie in one scale group with this amax, and returns the scale.
  template <CodeType kCode, int kFirst, int kLast>
  __device__ __forceinline__ float encode(uint32_t amax) const {
    constexpr uint32_t kLowest = (127 - 50) << 23;
    constexpr uint32_t kHighest = (127 + 50) << 23;
    if (amax != 0 && amax - kLowest > kHighest - kLowest) [[unlikely]] {
      return encode_scalar<kCode>(kFirst, kLast, amax);
    }
    // Zeros, as in padding rows, have the same codes under any scale.
    const float scale = amax == 0 ? 1 : Divider(code_limit(kCode)).quick(bits_float(amax));
    const Divider divider(scale);
#pragma unroll
    for (int i = kFirst; i < kLast; ++i) {
      const uint64_t codes = encode_four<kCode>(i, 0, divider) | uint64_t{encode_four<kCode>(i, 1, divider)} << 32;
      if (has(i)) to[i * kWarpSize] = codes;
    }
    return amax == 0 ? dynamic_scale({kCode}, 0) : scale;
  }

 private:
  /// No quotient exceeds the largest code by enough to round past it, so none is clamped.
  template <CodeType kCode>
  __device__ __forceinline__ uint32_t encode_four(int i, int half, const Divider& divider) const {
    const float2 low = vectors[i].pair(2 * half);
    const float2 high = vectors[i].pair(2 * half + 1);
    const float values[4] = {divider.quick(low.x), divider.quick(low.y), divider.quick(high.x), divider.quick(high.y)};
    if constexpr (kCode == CodeType::kFp8) {
      return encode_quad<kCode, true>(values);
    } else {
      const auto code = [&](int element) { return float_bits(values[element] + 0x1.8p23F); };  // As in round_to_int.
      return join_bytes({code(0), code(1), code(2), code(3)});
    }
  }

  template <CodeType kCode>
  __device__ __forceinline__ float encode_scalar(int first, int last, uint32_t amax) const {
    const float scale = dynamic_scale({kCode}, amax);
#pragma unroll 1
    for (int element = first * kVector; element < last * kVector && has(element / kVector); ++element) {
      const int index = element / kVector * kVector * kWarpSize + element % kVector;
      const float value = is_finite(scale) ? load_float(from, kFloat, index) / scale : 0;
      reinterpret_cast<uint8_t*>(to)[index] = narrows::encode(kCode, value, -code_limit(kCode));
    }
    return scale;
  }
};

/// One CTA for each token.
template <DType kFloat, CodeType kCode, int kPerLane>
__global__ void __maxnreg__(24 + 4 * kPerLane) quantize_per_token_kernel(const __grid_constant__ ActivationArgs args) {
  __shared__ uint32_t by_warp[kWarpSize];
  pdl_launch_dependents();
  if (blockIdx.x >= args.ctas) return prefetch_weights(args.prefetch, blockIdx.x - args.ctas);
  using Vectors = ThreadVectors<kFloat, kPerLane>;
  Vectors own(args, blockIdx.x, Vectors::first_vector(threadIdx.x));
  pdl_wait();

  own.load(args.hint);
  uint32_t amax = 0;
#pragma unroll
  for (const FloatVector<kFloat>& vector : own.vectors) amax = max(amax, vector.amax());
  amax = __reduce_max_sync(kFullMask, amax);
  const unsigned lane = threadIdx.x % kWarpSize;
  if (lane == 0) by_warp[threadIdx.x / kWarpSize] = amax;
  __syncthreads();
  amax = __reduce_max_sync(kFullMask, lane * kWarpSize < blockDim.x ? by_warp[lane] : 0);
  const float scale = own.template encode<kCode, 0, kPerLane>(amax);
  if (threadIdx.x == 0) args.scales[blockIdx.x * args.scale_row_stride] = scale;
}

/// FP8 with a scale for each 128 columns. Half a warp holds a group.
template <DType kFloat>
__global__ void __maxnreg__(32)
    quantize_per_group_kernel(const __grid_constant__ ActivationArgs args, const FastDivmod ctas_per_row) {
  pdl_launch_dependents();
  if (blockIdx.x >= args.ctas) return prefetch_weights(args.prefetch, blockIdx.x - args.ctas);
  using Vectors = ThreadVectors<kFloat, 2>;
  const int row = ctas_per_row.divide(blockIdx.x);
  const int first = Vectors::first_vector((blockIdx.x - row * ctas_per_row.value()) * blockDim.x + threadIdx.x);
  Vectors own(args, row, first);
  float* scales = args.scales + row * args.scale_row_stride + first / kGroupLanes * args.scale_group_stride;
  pdl_wait();

  own.load(args.hint);
  const auto group_amax = [&](int i) {
    const bool is_lower = threadIdx.x % kWarpSize < kGroupLanes;
    const uint32_t amax = own.vectors[i].amax();
    const uint32_t lower = __reduce_max_sync(kFullMask, is_lower ? amax : 0);
    const uint32_t upper = __reduce_max_sync(kFullMask, is_lower ? 0 : amax);
    return is_lower ? lower : upper;
  };
  const uint32_t amax[2] = {group_amax(0), group_amax(1)};
  const float scale[2] = {own.template encode<CodeType::kFp8, 0, 1>(amax[0]),
                          own.template encode<CodeType::kFp8, 1, 2>(amax[1])};
  if (threadIdx.x % kGroupLanes != 0) return;
  if (own.has(0)) scales[0] = scale[0];
  if (own.has(1)) scales[kWarpSize / kGroupLanes * args.scale_group_stride] = scale[1];
}

/// The threads, in whole warps, that cover a row if each takes `vectors` vectors.
int count_threads(const ActivationArgs& args, int vectors) {
  return static_cast<int>(round_up(ceil_div(args.vectors, vectors), kWarpSize));
}

/// With few rows, the kernel shares SMs with the GEMMs and so needs their carveout. With many, it wants a large L1 for
/// its loads in flight.
LaunchConfig config_for(const ActivationArgs& args, int64_t rows, int threads) {
  return {.blocks = int64_t{args.ctas} + args.prefetch.ctas,
          .threads = threads,
          .max_shared_carveout = rows <= kFewRows,
          .blocks_per_sm = 16};
}

template <DType kFloat, CodeType kCode>
void launch_per_token(const DeviceCall& call, int64_t count, const ActivationArgs& args) {
  const int per_lane = count <= kFewRows && args.vectors <= ThreadMap::kMaxLanes ? 2 : 4;
  launch(per_lane == 2 ? quantize_per_token_kernel<kFloat, kCode, 2> : quantize_per_token_kernel<kFloat, kCode, 4>,
         config_for(args, count, count_threads(args, per_lane)), call.stream(), args);
}

template <DType kFloat>
void launch_activations(const DeviceCall& call, const QuantizeParams& params) {
  const ScaleGrid& grid = params.grid;
  const FastDivmod ctas_per_row(
      grid.scale_columns > 1 ? static_cast<int>(ceil_div(grid.columns, 2 * kMaxGroupThreads * kVector)) : 1);
  const ActivationArgs args = {
      .floats = params.floats,
      .codes = reinterpret_cast<uint64_t*>(params.codes),
      .scales = static_cast<float*>(params.scale),
      .float_stride = params.float_stride / kVector,
      .code_stride = params.code_stride / kVector,
      .scale_row_stride = grid.scale_row_stride,
      .scale_group_stride = grid.scale_column_stride,
      .vectors = static_cast<int>(grid.columns / kVector),
      // A large input should leave L2 to its codes, which the GEMM reads next.
      .hint = grid.rows > kFewRows ? CacheHint::kEvictFirst : CacheHint::kEvictNormal,
      .ctas = static_cast<unsigned>(smaller<int64_t>(grid.rows * ctas_per_row.value(), UINT32_MAX)),
      .prefetch = params.prefetch == nullptr ? detail::WeightPrefetch() : *params.prefetch};
  if (grid.scale_columns > 1) {
    const int threads = count_threads(args, 2 * ctas_per_row.value());
    launch(quantize_per_group_kernel<kFloat>, config_for(args, grid.rows, threads), call.stream(), args, ctas_per_row);
  } else if (params.rule.type == CodeType::kInt8) {
    launch_per_token<kFloat, CodeType::kInt8>(call, grid.rows, args);
  } else {
    launch_per_token<kFloat, CodeType::kFp8>(call, grid.rows, args);
  }
}

}  // namespace
}  // namespace cuda

std::string_view quantize_activations_cuda_unsupported_reason(const DeviceCall& /*call*/,
                                                              const QuantizeParams& params) {
  using namespace cuda;
  const ScaleGrid& grid = params.grid;
  const bool is_fp8 = params.rule.type == CodeType::kFp8;
  const bool suits_groups = grid.scale_columns == 1 ? is_fp8 || params.rule.type == CodeType::kInt8
                                                    : is_fp8 && grid.group_columns == kGroupColumns;
  if (!suits_groups || grid.group_rows != 1) return "it serves int8 or fp8 by row, and fp8 in groups of 128";
  if (!params.dynamic || params.rule.dtype != DType::kFloat32 || params.rule.round_up) {
    return "it computes plain dynamic float32 scales only";
  }
  if (params.float_dtype == DType::kFloat32) return "x must be bfloat16 or float16";
  if (grid.rows == 0 || grid.columns == 0 || grid.columns > ThreadMap::kMaxLanes * 4 * kVector ||
      grid.columns % kVector != 0) {
    return "x must have rows of 8 to 32768 columns, in multiples of 8";
  }
  if (grid.rows > kFewRows && grid.columns < kLongRow) return "more than 512 rows need at least 4096 columns";
  return vectors_are_aligned(params) ? "" : "the rows must be aligned to 16 bytes";
}

void quantize_activations_cuda(const DeviceCall& call, const QuantizeParams& params) {
  params.float_dtype == DType::kBFloat16 ? cuda::launch_activations<DType::kBFloat16>(call, params)
                                         : cuda::launch_activations<DType::kFloat16>(call, params);
}

}  // namespace narrows
