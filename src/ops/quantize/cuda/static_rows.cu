// One CTA for each row. The codes need no reduction, so only the row's scale waits for the vote on its finiteness.
#include "cuda/encode.cuh"
#include "cuda/float_types.h"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "cuda/weight_prefetch.cuh"
#include "ops/quantize/static_rows.h"

namespace narrows {
namespace cuda {
namespace {

constexpr int kMaxThreads = 512;
/// The vectors that a thread loads before it uses any.
constexpr int kPerLane = 2;

struct StaticRowsArgs {
  const void* floats;
  int64_t float_stride;
  uint8_t* codes;
  int64_t code_stride;
  const float* scale_and_zero_point;
  float* row_scales;
  int columns;
  /// The leading vectors of each row that are whole and aligned.
  int vectors;
  unsigned rows;
  detail::WeightPrefetch prefetch;
};

template <DType kFloat>
__global__ void __launch_bounds__(kMaxThreads) static_rows_kernel(const __grid_constant__ StaticRowsArgs args) {
  using Vector = FloatVector<kFloat>;
  pdl_launch_dependents();
  if (blockIdx.x >= args.rows) return prefetch_weights(args.prefetch, blockIdx.x - args.rows);
  // These are part of a packed weight, which is immutable.
  const float scale = args.scale_and_zero_point[0];
  const float zero_point = args.scale_and_zero_point[1];
  const Divider divider(scale);
  const int vectors = divider.can_be_quick() ? args.vectors : 0;
  const void* row = static_cast<const char*>(args.floats) + blockIdx.x * args.float_stride * Vector::kBytes;
  uint8_t* codes = args.codes + blockIdx.x * args.code_stride;
  const int threads = static_cast<int>(blockDim.x);
  pdl_wait();

  uint32_t amax = 0;
#pragma unroll 1
  for (int first = static_cast<int>(threadIdx.x); first < vectors; first += kPerLane * threads) {
    Vector loaded[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      loaded[i] = static_cast<const Vector*>(row)[min(first + i * threads, vectors - 1)];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (first + i * threads >= vectors) break;
      amax = max(amax, loaded[i].amax());
      float values[kVector];
#pragma unroll
      for (int j = 0; j < kVector; ++j) {
        const float2 pair = loaded[i].pair(j / 2);
        values[j] = divider.quick(divider.bounded(j % 2 == 0 ? pair.x : pair.y)) + zero_point;
      }
      reinterpret_cast<uint64_t*>(codes)[first + i * threads] = encode_vector<CodeType::kInt8, false>(values);
    }
  }
#pragma unroll 1
  for (int column = vectors * kVector + static_cast<int>(threadIdx.x); column < args.columns; column += threads) {
    const float value = load_float(row, kFloat, column);
    amax = max(amax, magnitude_bits(value));
    codes[column] = encode(CodeType::kInt8, value / scale + zero_point, -128);
  }
  const bool is_finite_row = __syncthreads_and(amax < kInfinityBits) != 0;
  if (threadIdx.x == 0) args.row_scales[blockIdx.x] = is_finite_row ? scale : bits_float(kNanBits);
}

}  // namespace
}  // namespace cuda

void quantize_static_rows_cuda(const DeviceCall& call, const StaticRowsParams& params) {
  using namespace cuda;
  const Tensor& x = params.x;
  const auto columns = static_cast<int>(x.shape[1]);
  const bool aligned = is_aligned(x.data, 16) && x.strides[0] * size_of(x.dtype) % 16 == 0;
  const StaticRowsArgs args = {.floats = x.data,
                               .float_stride = x.strides[0],
                               .codes = static_cast<uint8_t*>(params.codes.data),
                               .code_stride = params.codes.strides[0],
                               .scale_and_zero_point = params.scale_and_zero_point,
                               .row_scales = params.row_scales,
                               .columns = columns,
                               .vectors = aligned ? columns / kVector : 0,
                               .rows = static_cast<unsigned>(x.shape[0]),
                               .prefetch = params.prefetch};
  const int64_t threads = round_up(ceil_div(columns, kPerLane * kVector), kWarpSize);
  // With few rows the kernel shares SMs with the GEMMs, and so needs their carveout.
  const LaunchConfig config = {.blocks = x.shape[0] + params.prefetch.ctas,
                               .threads = static_cast<int>(smaller<int64_t>(threads, kMaxThreads)),
                               .max_shared_carveout = x.shape[0] <= 4 * call.gpu().sm_count,
                               .blocks_per_sm = 16};
  with_float_type(x.dtype,
                  [&](auto type) { launch(static_rows_kernel<decltype(type)::value>, config, call.stream(), args); });
}

}  // namespace narrows
