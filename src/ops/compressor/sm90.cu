#include "cuda/for_each.cuh"
#include "cuda/launch.cuh"
#include "ops/compressor/kernels.h"
#include "ops/compressor/pool.cuh"
#include "ops/compressor/reference.h"

namespace narrows {

template void cuda::launch_for_each(void*, int64_t, const ReferencePool&);
template void cuda::launch_for_each(void*, int64_t, const ReferenceStore&);

namespace sm90 {
namespace {

template <int kBatch>
constexpr int kPoolBlocksPerSm = kBatch == 4 ? 3 : 4;
template <int kBatch>
constexpr int kPoolColumns = pool_columns(kBatch);
constexpr int kStoreThreads = 256;
constexpr int kThreadsPerToken = 64;

template <int kBatch, bool kAllFloat32>
__global__ void __launch_bounds__(kPoolThreads, kPoolBlocksPerSm<kBatch>)
    pool_kernel(const __grid_constant__ CompressorParams params, const __grid_constant__ PoolShape shape) {
  extern __shared__ uint4 shared[];
  PoolThread<kBatch, kPoolColumns<kBatch>, kAllFloat32>(params, shape, *reinterpret_cast<PoolShared*>(shared)).run();
}

/// Starts once pool_kernel has its inputs, and loads the same ones beside it. Only the stores have to wait.
__global__ void store_kernel(const __grid_constant__ CompressorParams params) {
  cuda::pdl_launch_dependents();
  const int index = blockIdx.x * (kStoreThreads / kThreadsPerToken) + threadIdx.x / kThreadsPerToken;
  const StoredToken token = index < params.most_stored() ? params.stored_token(index) : StoredToken{};
  const int width = token.state == nullptr ? 0 : static_cast<int>(params.width());
  const int step = kThreadsPerToken * cuda::kVector;
  for (int column = threadIdx.x % kThreadsPerToken * cuda::kVector; column < width; column += step) {
    const Eight values = Eight::load(token.kv.from(column));
    const Eight logits = Eight::load(token.gate.from(column));
    cuda::pdl_wait();
    values.store<DType::kFloat32>(reinterpret_cast<uint8_t*>(token.state + column));
    logits.store<DType::kFloat32>(reinterpret_cast<uint8_t*>(token.state + width + column));
  }
  // The kernel after this one waits for this one alone, so it must not end before pool_kernel.
  if (blockIdx.x == 0) cuda::pdl_wait();
}

template <int kBatch>
void launch_pool(const DeviceCall& call, const CompressorParams& params, const PoolShape& shape) {
  cuda::launch(params.kv.dtype == DType::kFloat32 ? pool_kernel<kBatch, (kBatch > 1)> : pool_kernel<kBatch, false>,
               {.blocks = ceil_div(params.result_rows, shape.rows_per_block()) << shape.cluster_bits,
                .threads = kPoolThreads,
                .shared_bytes = PoolShared::bytes(shape),
                .cluster_size = 1 << shape.cluster_bits,
                .blocks_per_sm = kPoolBlocksPerSm<kBatch>},
               call.stream(), params, shape);
}

}  // namespace
}  // namespace sm90

void compress_kv_sm90(const DeviceCall& call, const CompressorParams& params) {
  using namespace sm90;
  const PoolShape shape = PoolShape::of(params, call.gpu().sm_count);
  if (shape.batch == 1) launch_pool<1>(call, params, shape);
  if (shape.batch == 2) launch_pool<2>(call, params, shape);
  if (shape.batch == 4) launch_pool<4>(call, params, shape);
  if (params.most_stored() == 0) return;
  const int64_t blocks = ceil_div(params.most_stored(), kStoreThreads / kThreadsPerToken);
  cuda::launch(store_kernel, {blocks, kStoreThreads}, call.stream(), params);
}

}  // namespace narrows
