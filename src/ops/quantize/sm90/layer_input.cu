// The quantizer in front of the products. With few rows, its time is that of the instructions between the previous
// kernel's end and its last store, and with many, those keep its threads from loading. So it serves only the dynamic
// formats of `linear`, and leaves out every branch that the general kernel needs for the others.
#include "core/fast_divmod.h"
#include "cuda/encode.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "ops/quantize/sm90/layer_input.h"
#include "ops/quantize/sm90/vectors.cuh"

namespace narrows::sm90 {
namespace {

constexpr int64_t kFewRows = 512;
/// A block takes one row or part of one, so more rows need this many columns to keep the memory busy.
constexpr int64_t kLongRow = 4096;
constexpr int kGroupColumns = 128;
constexpr int kGroupLanes = kGroupColumns / cuda::kVector;
constexpr int kMaxGroupThreads = 256;

/// Strides and sizes count vectors, but for those of the scales.
struct Rows {
  const void* floats;
  uint64_t* codes;
  float* scales;
  int64_t float_stride;
  int64_t code_stride;
  int64_t scale_row_stride;
  int64_t scale_group_stride;
  int vectors;
  cuda::CacheHint reuse;
};

/// A thread's vectors. Those of a warp are consecutive, so that the offsets between them are constants.
template <DType kFloat, int kPerLane>
struct Lane {
  const FloatVector<kFloat>* from;
  uint64_t* to;
  int left;
  FloatVector<kFloat> vectors[kPerLane] = {};

  /// `thread` counts along the row.
  static __device__ int first_vector(unsigned thread) {
    return thread / cuda::kWarpSize * kPerLane * cuda::kWarpSize + thread % cuda::kWarpSize;
  }

  __device__ Lane(const Rows& rows, int row, int first)
      : from(static_cast<const FloatVector<kFloat>*>(rows.floats) + row * rows.float_stride + first),
        to(rows.codes + row * rows.code_stride + first),
        left(rows.vectors - first) {
    // Or the compiler leaves this arithmetic until after the wait.
    asm volatile("" : "+l"(from), "+l"(to), "+r"(left));
  }

  __device__ bool has(int i) const { return i * cuda::kWarpSize < left; }

  __device__ __forceinline__ void load(cuda::CacheHint reuse) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      uint32_t(&words)[4] = vectors[i].words;
      if (!has(i)) continue;
      asm volatile("ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "l"(from + i * cuda::kWarpSize), "l"(static_cast<uint64_t>(reuse)));
    }
  }

  /// Encodes the vectors from kFirst to kLast, which share a unit with this largest magnitude, and returns its scale.
  template <CodeType kCode, int kFirst, int kLast>
  __device__ __forceinline__ float encode(uint32_t largest) const {
    constexpr uint32_t kLowest = (127 - 50) << 23;
    constexpr uint32_t kHighest = (127 + 50) << 23;
    if (largest != 0 && largest - kLowest > kHighest - kLowest) [[unlikely]] {
      return encode_slowly<kCode>(kFirst, kLast, largest);
    }
    // Zeros, as in padding rows, have the same codes under any scale.
    const float scale = largest == 0 ? 1 : cuda::Divider(code_limit(kCode)).quick(bits_float(largest));
    const cuda::Divider divider(scale);
#pragma unroll
    for (int i = kFirst; i < kLast; ++i) {
      const uint64_t codes = encode_quad<kCode>(i, 0, divider) | uint64_t{encode_quad<kCode>(i, 1, divider)} << 32;
      if (has(i)) to[i * cuda::kWarpSize] = codes;
    }
    return largest == 0 ? dynamic_scale({kCode}, 0) : scale;
  }

 private:
  /// No quotient passes the limit of the codes by enough to round past it, so none is clamped.
  template <CodeType kCode>
  __device__ __forceinline__ uint32_t encode_quad(int i, int half, const cuda::Divider& divider) const {
    const float2 low = vectors[i].pair(2 * half);
    const float2 high = vectors[i].pair(2 * half + 1);
    const float values[4] = {divider.quick(low.x), divider.quick(low.y), divider.quick(high.x), divider.quick(high.y)};
    if constexpr (kCode == CodeType::kFp8) {
      return cuda::encode_quad<kCode, true>(values);
    } else {
      const auto code = [&](int place) { return float_bits(values[place] + 0x1.8p23F); };  // As in round_to_int.
      return cuda::join_bytes({code(0), code(1), code(2), code(3)});
    }
  }

  template <CodeType kCode>
  __device__ __forceinline__ float encode_slowly(int first, int last, uint32_t largest) const {
    const float scale = dynamic_scale({kCode}, largest);
#pragma unroll 1
    for (int place = first * cuda::kVector; place < last * cuda::kVector && has(place / cuda::kVector); ++place) {
      const int index = place / cuda::kVector * cuda::kVector * cuda::kWarpSize + place % cuda::kVector;
      const float value = is_finite(scale) ? load_float(from, kFloat, index) / scale : 0;
      reinterpret_cast<uint8_t*>(to)[index] = narrows::encode(kCode, value, -code_limit(kCode));
    }
    return scale;
  }
};

/// A block for each row.
template <DType kFloat, CodeType kCode, int kPerLane>
__global__ void __maxnreg__(24 + 4 * kPerLane) by_row_kernel(const __grid_constant__ Rows rows) {
  __shared__ uint32_t by_warp[cuda::kWarpSize];
  cuda::pdl_launch_dependents();
  using Own = Lane<kFloat, kPerLane>;
  Own own(rows, blockIdx.x, Own::first_vector(threadIdx.x));
  cuda::pdl_wait();

  own.load(rows.reuse);
  uint32_t largest = 0;
#pragma unroll
  for (const FloatVector<kFloat>& vector : own.vectors) largest = max(largest, vector.amax());
  largest = __reduce_max_sync(cuda::kFullMask, largest);
  const unsigned lane = threadIdx.x % cuda::kWarpSize;
  if (lane == 0) by_warp[threadIdx.x / cuda::kWarpSize] = largest;
  __syncthreads();
  largest = __reduce_max_sync(cuda::kFullMask, lane * cuda::kWarpSize < blockDim.x ? by_warp[lane] : 0);
  const float scale = own.template encode<kCode, 0, kPerLane>(largest);
  if (threadIdx.x == 0) rows.scales[blockIdx.x * rows.scale_row_stride] = scale;
}

/// FP8, with half a warp for each group.
template <DType kFloat>
__global__ void __maxnreg__(32) by_group_kernel(const __grid_constant__ Rows rows, const FastDivmod blocks_per_row) {
  cuda::pdl_launch_dependents();
  using Own = Lane<kFloat, 2>;
  const int row = blocks_per_row.divide(blockIdx.x);
  const int first = Own::first_vector((blockIdx.x - row * blocks_per_row.value()) * blockDim.x + threadIdx.x);
  Own own(rows, row, first);
  float* scales = rows.scales + row * rows.scale_row_stride + first / kGroupLanes * rows.scale_group_stride;
  cuda::pdl_wait();

  own.load(rows.reuse);
  const auto amax = [&](int i) {
    const bool is_lower = threadIdx.x % cuda::kWarpSize < kGroupLanes;
    const uint32_t largest = own.vectors[i].amax();
    const uint32_t lower = __reduce_max_sync(cuda::kFullMask, is_lower ? largest : 0);
    const uint32_t upper = __reduce_max_sync(cuda::kFullMask, is_lower ? 0 : largest);
    return is_lower ? lower : upper;
  };
  const uint32_t largest[2] = {amax(0), amax(1)};
  const float scale[2] = {own.template encode<CodeType::kFp8, 0, 1>(largest[0]),
                          own.template encode<CodeType::kFp8, 1, 2>(largest[1])};
  if (threadIdx.x % kGroupLanes != 0) return;
  if (own.has(0)) scales[0] = scale[0];
  if (own.has(1)) scales[cuda::kWarpSize / kGroupLanes * rows.scale_group_stride] = scale[1];
}

/// The whole warps that cover a row if each thread stands for so many vectors.
int count_threads(const Rows& rows, int vectors) {
  return static_cast<int>(round_up(ceil_div(rows.vectors, vectors), cuda::kWarpSize));
}

/// Few rows run beside the products. Many want L1 for their loads in flight.
cuda::LaunchConfig shape_for(int64_t rows, int blocks_per_row, int threads) {
  return {.blocks = rows * blocks_per_row,
          .threads = threads,
          .max_shared_carveout = rows <= kFewRows,
          .blocks_per_sm = 16};
}

template <DType kFloat, CodeType kCode>
void launch_by_row(const DeviceCall& call, int64_t count, const Rows& rows) {
  const int per_lane = count <= kFewRows && rows.vectors <= Walk::kMaxLanes ? 2 : 4;
  cuda::launch(per_lane == 2 ? by_row_kernel<kFloat, kCode, 2> : by_row_kernel<kFloat, kCode, 4>,
               shape_for(count, 1, count_threads(rows, per_lane)), call.stream(), rows);
}

template <DType kFloat>
void launch(const DeviceCall& call, const QuantizeParams& params) {
  const UnitGrid& grid = params.grid;
  const Rows rows = {.floats = params.floats,
                     .codes = reinterpret_cast<uint64_t*>(params.codes),
                     .scales = static_cast<float*>(params.scale),
                     .float_stride = params.float_stride / cuda::kVector,
                     .code_stride = params.code_stride / cuda::kVector,
                     .scale_row_stride = grid.scale_band_stride,
                     .scale_group_stride = grid.scale_unit_stride,
                     .vectors = static_cast<int>(grid.columns / cuda::kVector),
                     // A large input leaves L2 to its codes, which a product reads next.
                     .reuse = grid.rows > kFewRows ? cuda::CacheHint::kEvictFirst : cuda::CacheHint::kEvictNormal};
  if (grid.units_per_band > 1) {
    const FastDivmod blocks_per_row(static_cast<int>(ceil_div(rows.vectors, 2 * kMaxGroupThreads)));
    const int threads = count_threads(rows, 2 * blocks_per_row.value());
    cuda::launch(by_group_kernel<kFloat>, shape_for(grid.rows, blocks_per_row.value(), threads), call.stream(), rows,
                 blocks_per_row);
  } else if (params.rule.type == CodeType::kInt8) {
    launch_by_row<kFloat, CodeType::kInt8>(call, grid.rows, rows);
  } else {
    launch_by_row<kFloat, CodeType::kFp8>(call, grid.rows, rows);
  }
}

}  // namespace

bool is_layer_input(const QuantizeParams& params) {
  const UnitGrid& grid = params.grid;
  const bool is_fp8 = params.rule.type == CodeType::kFp8;
  const bool suits_units = grid.units_per_band == 1 ? is_fp8 || params.rule.type == CodeType::kInt8
                                                    : is_fp8 && grid.unit_columns == kGroupColumns;
  return params.dynamic && params.up_offset == 0 && params.rule.dtype == DType::kFloat32 && !params.rule.round_up &&
         params.float_dtype != DType::kFloat32 && suits_units && grid.unit_rows == 1 &&
         (grid.rows <= kFewRows || grid.columns >= kLongRow) && grid.columns <= Walk::kMaxLanes * 4 * cuda::kVector &&
         grid.columns % cuda::kVector == 0 && vectors_are_aligned(params);
}

void quantize_layer_input(const DeviceCall& call, const QuantizeParams& params) {
  params.float_dtype == DType::kBFloat16 ? launch<DType::kBFloat16>(call, params)
                                         : launch<DType::kFloat16>(call, params);
}

}  // namespace narrows::sm90
