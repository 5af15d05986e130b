#include "cuda/launch.cuh"
#include "ops/quantize/kernels.h"
#include "ops/quantize/sm90/vectors.cuh"

namespace narrows {
namespace sm90 {
namespace {

template <DType kFloat, CodeType kCode>
__global__ void __maxnreg__(48)
    dequantize_kernel(const __grid_constant__ QuantizeParams params, const __grid_constant__ Walk walk) {
  cuda::pdl_launch_dependents();
  const Team team(params, walk, walk.pieces);
  const Share share = team.share();
  cuda::pdl_wait();

  CodeVector<kCode> codes[Walk::kMaxPerLane] = {};
#pragma unroll
  for (int i = 0; i < Walk::kMaxPerLane; ++i) {
    if (team.is_whole(share) && i < share.vectors) codes[i] = codes_at<kCode>(params, walk, share, i);
  }
  const float scale = load_scale(params.scale, params.rule.dtype, team.unit.scale_index);
  const float zero_point = kCode == CodeType::kInt8 ? params.zero_point_at(team.unit.scale_index) : 0;
  if (!team.is_whole(share)) {
    return team.for_each_element(share, [&](int64_t index, const uint8_t* row, int place) {
      store_float(params.floats, kFloat, index, (decode(kCode, load_code(kCode, row, place)) - zero_point) * scale);
    });
  }
#pragma unroll
  for (int i = 0; i < Walk::kMaxPerLane; ++i) {
    if (i >= share.vectors) break;
    FloatVector<kFloat> floats;
#pragma unroll
    for (int pair = 0; pair < Walk::kVector / 2; ++pair) {
      const float2 values = cuda::decode_pair<kCode>(codes[i], pair);
      floats.set_pair(pair, (values.x - zero_point) * scale, (values.y - zero_point) * scale);
    }
    floats_at<kFloat>(params, walk, share, i) = floats;
  }
}

}  // namespace
}  // namespace sm90

void dequantize_sm90(const DeviceCall& call, const QuantizeParams& original) {
  const QuantizeParams params = sm90::as_unit_rows(original);
  const sm90::Walk walk = sm90::plan_walk(params, call.gpu().sm_count);
  const cuda::LaunchConfig shape{walk.blocks(params.grid.units() * walk.pieces), walk.threads()};
  sm90::with_types(params, [&](auto floats, auto code) {
    cuda::launch(sm90::dequantize_kernel<decltype(floats)::value, decltype(code)::value>, shape, call.stream(), params,
                 walk);
  });
}

}  // namespace narrows
