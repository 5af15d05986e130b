#include "cuda/launch.cuh"
#include "ops/compressor/params.h"
#include "ops/compressor/sm90/pool.cuh"

namespace narrows {

namespace sm90 {
namespace {

template <int kBatch>
constexpr int kPoolCtasPerSm = kBatch == 4 ? 3 : 4;
template <int kBatch>
constexpr int kPoolColumns = pool_columns(kBatch);
constexpr int kStoreThreads = 256;
constexpr int kThreadsPerToken = 64;

template <int kBatch, bool kAllFloat32>
__global__ void __launch_bounds__(kPoolThreads, kPoolCtasPerSm<kBatch>)
    pool_kernel(const __grid_constant__ CompressorParams params, const __grid_constant__ PoolConfig config) {
  extern __shared__ uint4 shared[];
  PoolThread<kBatch, kPoolColumns<kBatch>, kAllFloat32>(params, config, *reinterpret_cast<PoolShared*>(shared)).run();
}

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

template <int kBatch>
void launch_pool(const DeviceCall& call, const CompressorParams& params, const PoolConfig& config) {
  cuda::launch(params.kv.dtype == DType::kFloat32 ? pool_kernel<kBatch, (kBatch > 1)> : pool_kernel<kBatch, false>,
               {.blocks = ceil_div(params.result_rows, config.rows_per_cta()) << config.cluster_bits,
                .threads = kPoolThreads,
                .shared_bytes = PoolShared::bytes(config),
                .cluster_size = 1 << config.cluster_bits,
                .blocks_per_sm = kPoolCtasPerSm<kBatch>},
               call.stream(), params, config);
}

}  // namespace
}  // namespace sm90

void compress_kv_sm90(const DeviceCall& call, const CompressorParams& params) {
  using namespace sm90;
  const PoolConfig config = PoolConfig::of(params, call.gpu().sm_count);
  if (config.batch == 1) launch_pool<1>(call, params, config);
  if (config.batch == 2) launch_pool<2>(call, params, config);
  if (config.batch == 4) launch_pool<4>(call, params, config);
  if (params.max_stored() == 0) return;
  const int64_t blocks = ceil_div(params.max_stored(), kStoreThreads / kThreadsPerToken);
  cuda::launch(store_kernel, {blocks, kStoreThreads}, call.stream(), params);
}

}  // namespace narrows
