#include "cuda/launch.cuh"
#include "ops/quantize/cuda/thread_group.cuh"
#include "ops/quantize/params.h"

namespace narrows {
namespace cuda {
namespace {

template <DType kFloat, CodeType kCode>
__global__ void __maxnreg__(48)
    dequantize_kernel(const __grid_constant__ QuantizeParams params, const __grid_constant__ ThreadMap map) {
  pdl_launch_dependents();
  const ThreadGroup threads(params, map, map.chunks);
  const ThreadSlice slice = threads.slice();
  pdl_wait();

  CodeVector<kCode> codes[ThreadMap::kMaxPerLane] = {};
#pragma unroll
  for (int i = 0; i < ThreadMap::kMaxPerLane; ++i) {
    if (threads.is_vectorized(slice) && i < slice.vectors) codes[i] = codes_at<kCode>(params, map, slice, i);
  }
  const float scale = load_scale(params.scale, params.rule.dtype, threads.group.scale_index);
  const float zero_point = kCode == CodeType::kInt8 ? params.zero_point_at(threads.group.scale_index) : 0;
  if (!threads.is_vectorized(slice)) {
    return threads.for_each_element(slice, [&](int64_t index, const uint8_t* row, int column) {
      store_float(params.floats, kFloat, index, (decode(kCode, load_code(kCode, row, column)) - zero_point) * scale);
    });
  }
#pragma unroll
  for (int i = 0; i < ThreadMap::kMaxPerLane; ++i) {
    if (i >= slice.vectors) break;
    FloatVector<kFloat> floats;
#pragma unroll
    for (int pair = 0; pair < ThreadMap::kVector / 2; ++pair) {
      const float2 values = decode_pair<kCode>(codes[i], pair);
      floats.set_pair(pair, (values.x - zero_point) * scale, (values.y - zero_point) * scale);
    }
    floats_at<kFloat>(params, map, slice, i) = floats;
  }
}

}  // namespace
}  // namespace cuda

void dequantize_cuda(const DeviceCall& call, const QuantizeParams& original) {
  const QuantizeParams params = cuda::as_group_rows(original);
  const cuda::ThreadMap map = cuda::plan_thread_map(params, call.gpu().sm_count);
  const cuda::LaunchConfig config{map.ctas(params.grid.groups() * map.chunks), map.threads()};
  cuda::with_types(params, [&](auto floats, auto code) {
    cuda::launch(cuda::dequantize_kernel<decltype(floats)::value, decltype(code)::value>, config, call.stream(), params,
                 map);
  });
}

}  // namespace narrows
