#include "memory.h"

#include <cuda_runtime_api.h>

#include <cstdint>
#include <new>

namespace narrows::test {

void keep_freed_gpu_memory() {
  cudaMemPool_t pool = nullptr;
  uint64_t kept_bytes = UINT64_MAX;
  if (cudaDeviceGetDefaultMemPool(&pool, 0) != cudaSuccess) return;
  cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes);
}

std::shared_ptr<void> allocate_pinned(int64_t bytes) {
  void* data = nullptr;
  if (cudaMallocHost(&data, bytes) != cudaSuccess) throw std::bad_alloc();
  return {data, cudaFreeHost};
}

}  // namespace narrows::test
