#include "cuda/convert.cuh"
#include "cuda/encode.cuh"
#include "cuda/launch.cuh"
#include "cuda/math.cuh"
#include "ops/quantize/kernels.h"
#include "ops/quantize/sm90/layer_input.h"
#include "ops/quantize/sm90/vectors.cuh"

namespace narrows {
namespace sm90 {
namespace {

/// For units of several pieces: the largest magnitude that each of `count` teams found in its unit.
struct Measurements {
  uint32_t* largest = nullptr;
  int count = 0;
};

/// A thread's share of the input, in registers if it is whole.
template <DType kFloat, bool kGated>
struct Input {
  const QuantizeParams& params;
  const Team& team;
  const Share& share;
  FloatVector<kFloat> vectors[Walk::kMaxPerLane] = {};

  /// kLast leaves L2 to the codes, which a product reads next.
  template <bool kLast>
  __device__ __forceinline__ void load(const Walk& walk) {
#pragma unroll
    for (int i = 0; i < Walk::kMaxPerLane; ++i) {
      if (!team.is_whole(share) || i >= share.vectors) continue;
      const FloatVector<kFloat>& vector = floats_at<kFloat>(params, walk, share, i);
      vectors[i] = kLast && kFloat != DType::kFloat32 ? vector.load_evict_first() : vector;
    }
    if constexpr (kGated) activate(walk);
  }

  __device__ __forceinline__ void activate(const Walk& walk) {
    // Two at a time: with all eight vectors in registers, an SM would hold only one block of a long row.
#pragma unroll
    for (int first = 0; first < Walk::kMaxPerLane; first += 2) {
      if (!team.is_whole(share) || first >= share.vectors) break;
      FloatVector<kFloat> ups[2] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (first + i < share.vectors)
          ups[i] = (&floats_at<kFloat>(params, walk, share, first + i))[params.up_offset / Walk::kVector];
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int j = 0; j < Walk::kVector / 2; ++j) {
          const float2 gate = vectors[first + i].pair(j);
          const float2 up = ups[i].pair(j);
          vectors[first + i].set_pair(j, cuda::swiglu(gate.x, up.x, INFINITY), cuda::swiglu(gate.y, up.y, INFINITY));
        }
      }
    }
  }

  __device__ __forceinline__ float element(int64_t index) const {
    const float value = load_float(params.floats, kFloat, index);
    if constexpr (kGated) {
      const float gated = cuda::swiglu(value, load_float(params.floats, kFloat, index + params.up_offset), INFINITY);
      return cuda::unpack_pair<kFloat>(cuda::pack_pair<kFloat>(gated, 0)).x;
    } else {
      return value;
    }
  }

  __device__ __forceinline__ uint32_t amax() const {
    uint32_t top = 0;
    if (!team.is_whole(share)) {
      team.for_each_element(share,
                            [&](int64_t index, uint8_t*, int) { top = max(top, magnitude_bits(element(index))); });
    }
#pragma unroll
    for (const FloatVector<kFloat>& vector : vectors) top = max(top, vector.amax());
    return top;
  }
};

template <DType kFloat, bool kGated>
__global__ void __launch_bounds__(Walk::kMaxLanes)
    measure_kernel(const __grid_constant__ QuantizeParams params, const __grid_constant__ Walk walk,
                   const Measurements measurements) {
  Team team(params, walk, measurements.count);
  cuda::pdl_launch_dependents_and_wait();
  uint32_t largest = 0;
  for (; team.piece < walk.pieces; team.piece += measurements.count) {
    const Share share = team.share();
    Input<kFloat, kGated> input{params, team, share};
    input.template load<false>(walk);
    largest = max(largest, input.amax());
  }
  largest = team.largest(largest);
  if (team.lane == 0) measurements.largest[blockIdx.x] = largest;
}

template <DType kFloat, CodeType kCode, bool kDynamic>
__device__ __forceinline__ CodeVector<kCode> encode_quickly(const FloatVector<kFloat>& floats,
                                                            const cuda::Divider& divider, float zero_point) {
  float values[Walk::kVector];
#pragma unroll
  for (int i = 0; i < Walk::kVector; ++i) {
    const float value = i % 2 == 0 ? floats.pair(i / 2).x : floats.pair(i / 2).y;
    values[i] = is_mx(kCode) ? divider.exact(value) : divider.quick(kDynamic ? value : divider.bounded(value));
    if constexpr (kCode == CodeType::kInt8 && !kDynamic) values[i] += zero_point;
  }
  return cuda::encode_vector<kCode, kDynamic>(values);
}

/// For a share that is not whole, or a scale that is extremely large or small, or not finite.
template <DType kFloat, CodeType kCode, bool kGated>
__device__ __forceinline__ void encode_slowly(const Input<kFloat, kGated>& input, float scale, float zero_point) {
  const QuantizeParams& params = input.params;
  input.team.for_each_element(input.share, [&](int64_t index, uint8_t* codes, int place) {
    float value = params.dynamic && !is_finite(scale) ? 0 : input.element(index) / scale;
    if constexpr (kCode == CodeType::kInt8) value += zero_point;
    const uint8_t code = encode(kCode, value, params.lowest_code());
    uint8_t& byte = codes[place / codes_per_byte(kCode)];
    byte = place % codes_per_byte(kCode) == 0 ? code : byte | code << 4;
  });
}

/// Few registers let the blocks wait beside the previous matrix product, and leave room for the next.
template <DType kFloat, CodeType kCode, bool kDynamic>
constexpr int kRegisters = kFloat == DType::kFloat32 ? 64 : (kDynamic ? 40 : 32) + 8 * codes_per_byte(kCode);

template <DType kFloat, CodeType kCode, bool kDynamic, bool kGated = false>
__global__ void __maxnreg__((kRegisters<kFloat, kCode, kDynamic> + (kGated ? 8 : 0)))
    quantize_kernel(const __grid_constant__ QuantizeParams params, const __grid_constant__ Walk walk,
                    const Measurements measurements) {
  cuda::pdl_launch_dependents();
  const Team team(params, walk, walk.pieces);
  const Share share = team.share();
  const bool stores_scale = team.lane == 0 && team.piece == 0 && share.vectors > 0;
  cuda::pdl_wait();

  Input<kFloat, kGated> input{params, team, share};
  input.template load<true>(walk);
  float scale;
  float zero_point = 0;
  if constexpr (kDynamic) {
    uint32_t largest = input.amax();
#pragma unroll 1
    for (int i = team.lane; i < measurements.count; i += walk.lanes) {
      largest =
          max(largest, measurements.largest[blockIdx.x / static_cast<unsigned>(walk.pieces) * measurements.count + i]);
    }
    largest = team.largest(largest);
    scale = dynamic_scale(params.rule, largest);
    if (stores_scale) store_scale(params.scale, params.rule.dtype, team.unit.scale_index, scale);
    if (largest == 0) scale = 1;  // Zeros, as in padding rows, have the same codes under a scale that is quick.
  } else {
    scale = load_float(params.scale, params.rule.dtype, team.unit.scale_index);
    zero_point = params.zero_point_at(team.unit.scale_index);
  }

  const cuda::Divider divider(scale);
  if (!team.is_whole(share) || !divider.can_be_quick()) return encode_slowly<kFloat, kCode>(input, scale, zero_point);
#pragma unroll
  for (int i = 0; i < Walk::kMaxPerLane; ++i) {
    if (i >= share.vectors) break;
    codes_at<kCode>(params, walk, share, i) =
        encode_quickly<kFloat, kCode, kDynamic>(input.vectors[i], divider, zero_point);
  }
}

}  // namespace
}  // namespace sm90

void quantize_sm90(const DeviceCall& call, const QuantizeParams& original) {
  if (sm90::is_layer_input(original)) return sm90::quantize_layer_input(call, original);
  const QuantizeParams params = sm90::as_unit_rows(original);
  const sm90::Walk walk = sm90::plan_walk(params, call.gpu().sm_count);
  const int64_t units = params.grid.units();
  cuda::LaunchConfig shape{walk.blocks(units * walk.pieces), walk.threads()};
  shape.max_shared_carveout = shape.blocks <= 4 * call.gpu().sm_count;

  sm90::Measurements measurements;
  Tensor scratch;
  if (params.dynamic && walk.pieces > 1) {
    measurements.count = static_cast<int>(smaller(walk.pieces, ceil_div(4 * call.gpu().sm_count, units)));
    scratch = call.scratch(DType::kInt32, {units * measurements.count});
    measurements.largest = static_cast<uint32_t*>(scratch.data);
  }
  sm90::with_types(params, [&](auto floats, auto code) {
    constexpr DType kFloat = decltype(floats)::value;
    constexpr CodeType kCode = decltype(code)::value;
    auto measure = sm90::measure_kernel<kFloat, false>;
    // An MX type is always dynamic.
    auto kernel = params.dynamic ? sm90::quantize_kernel<kFloat, kCode, true>
                                 : sm90::quantize_kernel<kFloat, kCode, is_mx(kCode)>;
    if constexpr (kFloat != DType::kFloat32 && (kCode == CodeType::kInt8 || kCode == CodeType::kFp8)) {
      if (params.up_offset != 0) {
        measure = sm90::measure_kernel<kFloat, true>;
        kernel = sm90::quantize_kernel<kFloat, kCode, true, true>;
      }
    }
    if (measurements.count > 0) {
      cuda::launch(measure, {units * measurements.count, walk.threads()}, call.stream(), params, walk, measurements);
    }
    cuda::launch(kernel, shape, call.stream(), params, walk, measurements);
  });
}

}  // namespace narrows
