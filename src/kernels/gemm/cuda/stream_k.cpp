#include "kernels/gemm/cuda/stream_k.h"

#include <random>

namespace narrows::gemm {

Tensor allocate_stream_k(const DeviceCall& call, const TileScheduler& scheduler, int warps,
                         StreamKWorkspace& workspace) {
  if (scheduler.stream_k == 0) return {};
  static const uint64_t kReady = [] {
    std::random_device device;
    return std::uniform_int_distribution<uint64_t>(1)(device);
  }();
  const int64_t ctas = scheduler.clusters;
  const int64_t partial_bytes = ctas * scheduler.tile_channels * scheduler.tile_tokens * size_of(DType::kFloat32);
  Tensor memory = call.scratch(DType::kUInt8, {partial_bytes + ctas * warps * size_of(DType::kInt64)});
  workspace = {memory.data, reinterpret_cast<uint64_t*>(static_cast<uint8_t*>(memory.data) + partial_bytes), kReady};
  return memory;
}

}  // namespace narrows::gemm
