// The general quantize kernel. A scale group that fits one CTA's registers is read once. A larger one takes two passes,
// of which the first computes partial amaxes.
#include "cuda/encode.cuh"
#include "cuda/launch.cuh"
#include "ops/quantize/cuda/thread_group.cuh"
#include "ops/quantize/params.h"

namespace narrows {
namespace cuda {
namespace {

/// For groups of several chunks: `count` partial amaxes for each group, one from each CTA of amax_kernel.
struct PartialAmax {
  uint32_t* values = nullptr;
  int count = 0;
};

/// A thread's slice of the input. It is held in registers if it can be loaded as vectors.
template <DType kFloat>
struct Input {
  const QuantizeParams& params;
  const ThreadGroup& threads;
  const ThreadSlice& slice;
  FloatVector<kFloat> vectors[ThreadMap::kMaxPerLane] = {};

  /// kLast marks the final read, which evicts first and so leaves L2 to the codes that a GEMM reads next.
  template <bool kLast>
  __device__ __forceinline__ void load(const ThreadMap& map) {
#pragma unroll
    for (int i = 0; i < ThreadMap::kMaxPerLane; ++i) {
      if (!threads.is_vectorized(slice) || i >= slice.vectors) continue;
      const FloatVector<kFloat>& vector = floats_at<kFloat>(params, map, slice, i);
      vectors[i] = kLast && kFloat != DType::kFloat32 ? vector.load_evict_first() : vector;
    }
  }

  __device__ __forceinline__ float element(int64_t index) const { return load_float(params.floats, kFloat, index); }

  __device__ __forceinline__ uint32_t amax() const {
    uint32_t result = 0;
    if (!threads.is_vectorized(slice)) {
      threads.for_each_element(
          slice, [&](int64_t index, uint8_t*, int) { result = max(result, magnitude_bits(element(index))); });
    }
#pragma unroll
    for (const FloatVector<kFloat>& vector : vectors) result = max(result, vector.amax());
    return result;
  }
};

template <DType kFloat>
__global__ void __launch_bounds__(ThreadMap::kMaxLanes)
    amax_kernel(const __grid_constant__ QuantizeParams params, const __grid_constant__ ThreadMap map,
                const PartialAmax partial) {
  ThreadGroup threads(params, map, partial.count);
  pdl_launch_dependents_and_wait();
  uint32_t amax = 0;
  for (; threads.chunk < map.chunks; threads.chunk += partial.count) {
    const ThreadSlice slice = threads.slice();
    Input<kFloat> input{params, threads, slice};
    input.template load<false>(map);
    amax = max(amax, input.amax());
  }
  amax = threads.reduce_max(amax);
  if (threads.lane == 0) partial.values[blockIdx.x] = amax;
}

template <DType kFloat, CodeType kCode, bool kDynamic>
__device__ __forceinline__ CodeVector<kCode> encode_vectorized(const FloatVector<kFloat>& floats,
                                                               const Divider& divider, float zero_point) {
  float values[ThreadMap::kVector];
#pragma unroll
  for (int i = 0; i < ThreadMap::kVector; ++i) {
    const float value = i % 2 == 0 ? floats.pair(i / 2).x : floats.pair(i / 2).y;
    values[i] = is_mx(kCode) ? divider.exact(value) : divider.quick(kDynamic ? value : divider.bounded(value));
    if constexpr (kCode == CodeType::kInt8 && !kDynamic) values[i] += zero_point;
  }
  return encode_vector<kCode, kDynamic>(values);
}

/// For a slice that is ragged or unaligned, or a scale that is extreme or not finite.
template <DType kFloat, CodeType kCode>
__device__ __forceinline__ void encode_scalar(const Input<kFloat>& input, float scale, float zero_point) {
  const QuantizeParams& params = input.params;
  input.threads.for_each_element(input.slice, [&](int64_t index, uint8_t* codes, int column) {
    float value = params.dynamic && !is_finite(scale) ? 0 : input.element(index) / scale;
    if constexpr (kCode == CodeType::kInt8) value += zero_point;
    const uint8_t code = encode(kCode, value, params.lowest_code());
    uint8_t& byte = codes[column / codes_per_byte(kCode)];
    byte = column % codes_per_byte(kCode) == 0 ? code : byte | code << 4;
  });
}

/// Few registers let these CTAs wait on an SM beside the previous GEMM, and leave room for the next.
template <DType kFloat, CodeType kCode, bool kDynamic>
constexpr int kRegisters = kFloat == DType::kFloat32
                               ? 64
                               : (kDynamic ? 40 : 32) + 8 * codes_per_byte(kCode) + (kArch == 80 ? 8 : 0);

template <DType kFloat, CodeType kCode, bool kDynamic>
__global__ void __maxnreg__((kRegisters<kFloat, kCode, kDynamic>))
    quantize_kernel(const __grid_constant__ QuantizeParams params, const __grid_constant__ ThreadMap map,
                    const PartialAmax partial) {
  pdl_launch_dependents();
  const ThreadGroup threads(params, map, map.chunks);
  const ThreadSlice slice = threads.slice();
  const bool stores_scale = threads.lane == 0 && threads.chunk == 0 && slice.vectors > 0;
  pdl_wait();

  Input<kFloat> input{params, threads, slice};
  input.template load<true>(map);
  float scale;
  float zero_point = 0;
  if constexpr (kDynamic) {
    uint32_t amax = input.amax();
#pragma unroll 1
    for (int i = threads.lane; i < partial.count; i += map.lanes) {
      amax = max(amax, partial.values[blockIdx.x / static_cast<unsigned>(map.chunks) * partial.count + i]);
    }
    amax = threads.reduce_max(amax);
    scale = dynamic_scale(params.rule, amax);
    if (stores_scale) store_scale(params.scale, params.rule.dtype, threads.group.scale_index, scale);
    if (amax == 0)
      scale = 1;  // Zeros, as in padding rows, have the same codes under any scale, and 1 takes the fast path.
  } else {
    scale = load_float(params.scale, params.rule.dtype, threads.group.scale_index);
    zero_point = params.zero_point_at(threads.group.scale_index);
  }

  const Divider divider(scale);
  if (!threads.is_vectorized(slice) || !divider.can_be_quick())
    return encode_scalar<kFloat, kCode>(input, scale, zero_point);
#pragma unroll
  for (int i = 0; i < ThreadMap::kMaxPerLane; ++i) {
    if (i >= slice.vectors) break;
    codes_at<kCode>(params, map, slice, i) =
        encode_vectorized<kFloat, kCode, kDynamic>(input.vectors[i], divider, zero_point);
  }
}

}  // namespace
}  // namespace cuda

void quantize_cuda(const DeviceCall& call, const QuantizeParams& original) {
  const QuantizeParams params = cuda::as_group_rows(original);
  const cuda::ThreadMap map = cuda::plan_thread_map(params, call.gpu().sm_count);
  const int64_t groups = params.grid.groups();
  cuda::LaunchConfig config{map.ctas(groups * map.chunks), map.threads()};
  config.max_shared_carveout = config.blocks <= 4 * call.gpu().sm_count;

  cuda::PartialAmax partial;
  Tensor scratch;
  if (params.dynamic && map.chunks > 1) {
    partial.count = static_cast<int>(smaller(map.chunks, ceil_div(4 * call.gpu().sm_count, groups)));
    scratch = call.scratch(DType::kInt32, {groups * partial.count});
    partial.values = static_cast<uint32_t*>(scratch.data);
  }
  cuda::with_types(params, [&](auto floats, auto code) {
    constexpr DType kFloat = decltype(floats)::value;
    constexpr CodeType kCode = decltype(code)::value;
    // An MX type is always dynamic.
    const auto kernel = params.dynamic ? cuda::quantize_kernel<kFloat, kCode, true>
                                       : cuda::quantize_kernel<kFloat, kCode, is_mx(kCode)>;
    if (partial.count > 0) {
      cuda::launch(cuda::amax_kernel<kFloat>, {groups * partial.count, map.threads()}, call.stream(), params, map,
                   partial);
    }
    cuda::launch(kernel, config, call.stream(), params, map, partial);
  });
}

}  // namespace narrows
