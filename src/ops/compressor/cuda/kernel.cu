// The compressor on any GPU. Without clusters, a row that several CTAs pool is normalized by a further kernel.
#include "ops/compressor/cuda/pool.cuh"

namespace narrows {
namespace compressor {
namespace {

constexpr int kStoreThreads = 256;
constexpr int kThreadsPerToken = 64;
constexpr int kNormalizeThreads = 128;

/// Copies the call's tokens to the state. It starts once pool_kernel is past its pdl_wait, so their common inputs are
/// ready and it loads them at once. Only its stores must wait, since pool_kernel still reads the state.
__global__ void store_kernel(const __grid_constant__ CompressorParams params) {
  cuda::pdl_launch_dependents();
  const int index = blockIdx.x * (kStoreThreads / kThreadsPerToken) + threadIdx.x / kThreadsPerToken;
  const StoredToken token = index < params.max_stored() ? params.stored_token(index) : StoredToken{};
  const int width = token.state == nullptr ? 0 : static_cast<int>(params.width());
  const int step = kThreadsPerToken * cuda::kVector;
  for (int column = threadIdx.x % kThreadsPerToken * cuda::kVector; column < width; column += step) {
    const cuda::Vec8 values = cuda::Vec8::load(token.kv.from(column));
    const cuda::Vec8 logits = cuda::Vec8::load(token.gate.from(column));
    cuda::pdl_wait();
    values.store<DType::kFloat32>(reinterpret_cast<uint8_t*>(token.state + column));
    logits.store<DType::kFloat32>(reinterpret_cast<uint8_t*>(token.state + width + column));
  }
  // The next kernel waits only for this one, so this one must not finish before pool_kernel.
  if (blockIdx.x == 0) cuda::pdl_wait();
}

struct DeferredSlices {
  static constexpr bool kIsCluster = false;
  static constexpr float kPadding = -1;

  float* squares;  // [rows, slices]

  __device__ __forceinline__ static void prepare(const PoolConfig& /*config*/, PoolShared& /*shared*/) {}
  __device__ __forceinline__ void defer(float sum, bool is_group) const {
    squares[blockIdx.x] = is_group ? sum : kPadding;
  }
};

/// A CTA for each row. The pooled values are rounded to the latent's type before their norm, so nothing is lost by
/// storing them there first.
__global__ void __launch_bounds__(kNormalizeThreads)
    normalize_kernel(const __grid_constant__ CompressorParams params, const DeferredSlices slices,
                     const int slice_bits) {
  cuda::pdl_launch_dependents_and_wait();
  float squares = 0;
  for (int slice = 0; slice < 1 << slice_bits; ++slice) squares += slices.squares[(blockIdx.x << slice_bits) + slice];
  if (squares < 0) return;
  const float factor = params.norm.factor(squares, params.columns);
  const DType dtype = params.norm.weight.dtype;
  uint8_t* row = static_cast<uint8_t*>(params.latent) + blockIdx.x * params.columns * float_bytes(dtype);
  for (int column = threadIdx.x * kVec4; column < params.columns; column += kNormalizeThreads * kVec4) {
    RawVec4 raw_values, raw_weight;
    raw_values.load(row, dtype, column);
    raw_weight.load(params.norm.weight.data, dtype, column);
    Vec4 values = raw_values.to_float(dtype);
    const Vec4 weight = raw_weight.to_float(dtype);
    values.update([&](float value, int i) { return value * factor * weight.at[i]; });
    cuda::store_vec4(values, row + column * float_bytes(dtype), dtype);
  }
}

}  // namespace

void launch_store(const DeviceCall& call, const CompressorParams& params) {
  if (params.max_stored() == 0) return;
  const int64_t blocks = ceil_div(params.max_stored(), kStoreThreads / kThreadsPerToken);
  cuda::launch(store_kernel, {blocks, kStoreThreads}, call.stream(), params);
}

}  // namespace compressor

void compress_kv_cuda(const DeviceCall& call, const CompressorParams& params) {
  using namespace compressor;
  const PoolConfig config = PoolConfig::of(params, call.gpu().sm_count);
  const bool is_sliced = config.slice_bits > 0;
  const Tensor squares =
      is_sliced ? call.scratch(DType::kFloat32, {params.result_rows << config.slice_bits}) : Tensor{};
  const DeferredSlices slices{static_cast<float*>(squares.data)};
  launch_pool(call, params, config, slices);
  launch_store(call, params);
  if (!is_sliced) return;
  cuda::launch(normalize_kernel, {params.result_rows, kNormalizeThreads}, call.stream(), params, slices,
               config.slice_bits);
}

}  // namespace narrows
