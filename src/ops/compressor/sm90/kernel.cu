// On Hopper, the CTAs of a row's slices are a cluster, and exchange their sums through distributed shared memory.
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "ops/compressor/cuda/pool.cuh"

namespace narrows {
namespace compressor {
namespace {

struct ClusterSlices {
  static constexpr bool kIsCluster = true;

  __device__ __forceinline__ static cuda::Mbarrier barrier(PoolShared& shared) {
    return {cuda::shared_address(&shared.cluster_barrier)};
  }

  __device__ __forceinline__ static void prepare(const PoolConfig& config, PoolShared& shared) {
    if (threadIdx.x == 0) {
      barrier(shared).init(1);
      barrier(shared).arrive_and_expect_tx(sizeof(uint4) << config.slice_bits);
      cuda::fence_barrier_init();
    }
    cuda::cluster_sync();
  }

  /// A cluster has one row. A CTA exits only after it has received from all the others, so none is written to after it
  /// has exited.
  __device__ __forceinline__ static float sum(const PoolConfig& config, PoolShared& shared, float squares, int lane) {
    const int ctas = 1 << config.slice_bits;
    if (lane < ctas) {
      const uint32_t own = cuda::shared_address(shared.cluster_squares + (blockIdx.x & (ctas - 1)));
      cuda::st_async(cuda::map_shared_rank(own, lane), {float_bits(squares), 0, 0, 0},
                     {cuda::map_shared_rank(barrier(shared).address, lane)});
    }
    barrier(shared).wait(0);
    float total = 0;
#pragma unroll
    for (int cta = 0; cta < 1 << kMaxSliceBits; ++cta) {
      if (cta < ctas) total += bits_float(shared.cluster_squares[cta].x);
    }
    return total;
  }
};

}  // namespace
}  // namespace compressor

void compress_kv_sm90(const DeviceCall& call, const CompressorParams& params) {
  using namespace compressor;
  launch_pool(call, params, PoolConfig::of(params, call.gpu().sm_count), ClusterSlices{});
  launch_store(call, params);
}

}  // namespace narrows
