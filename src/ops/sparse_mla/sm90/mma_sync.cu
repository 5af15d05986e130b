// The mma.sync kernel starts sooner than the WGMMA kernel, so Hopper has it too, for small head blocks on quantized
// caches.
#include "ops/sparse_mla/cuda/mma_sync/kernel.cuh"
#include "ops/sparse_mla/sm90/launch.h"

namespace narrows::mla::sm90 {

void run_mma_sync(const DeviceCall& call, const SparseMlaParams& params, const cuda::DeviceProps& gpu,
                  const Division& division) {
  mma_sync::run<cuda::GpuFamily::kSm90, kMaxMmaSyncHeads>(call, params, mma_sync::make_plan(params, gpu, division));
}

}  // namespace narrows::mla::sm90
