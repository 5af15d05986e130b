#include "ops/sparse_mla/cuda/mma_sync/kernel.cuh"
#include "ops/sparse_mla/sm80/launch.h"

namespace narrows::mla::sm80 {

void run(const DeviceCall& call, const SparseMlaParams& params, const cuda::DeviceProps& gpu,
         const Division& division) {
  mma_sync::run<cuda::GpuFamily::kSm80, kMaxBlockHeads>(call, params, mma_sync::make_plan(params, gpu, division));
}

}  // namespace narrows::mla::sm80
