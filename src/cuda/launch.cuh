// Kernel launches, with programmatic dependent launch (PDL).
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/arch.cuh"

namespace narrows::cuda {

/// Throws std::runtime_error unless `status` is cudaSuccess.
void check(cudaError_t status, const char* action);

struct LaunchConfig {
  int64_t blocks = 1;
  int threads = 1;
  int shared_bytes = 0;
  int cluster_size = 1;
  /// An SM must drain before its shared memory carveout can change. This asks for the GEMMs' carveout, the largest, so
  /// that the kernel can share an SM with them.
  bool max_shared_carveout = false;
  /// If not zero, asks for the smallest carveout that fits this many CTAs. The rest is L1, which bounds the loads in
  /// flight. Without it, a kernel that overlaps its predecessor inherits that one's carveout.
  int blocks_per_sm = 0;
};

/// How many such clusters the current GPU runs at once; `config.blocks` is ignored. That may be none, as on a MIG
/// instance. A cluster of more than eight CTAs can be launched only after this call.
int max_active_clusters(const void* kernel, const LaunchConfig& config);

void launch_kernel(const void* kernel, const LaunchConfig& config, void* stream, void** arguments);

/// Launches with PDL, so the kernel may start before the previous one in the stream has finished. Every thread must
/// call pdl_wait() before it writes global memory, or reads what another kernel may have written.
template <class... Parameters>
void launch(void (*kernel)(Parameters...), const LaunchConfig& config, void* stream, const Parameters&... arguments) {
  void* pointers[] = {const_cast<Parameters*>(&arguments)...};
  launch_kernel(reinterpret_cast<const void*>(kernel), config, stream, pointers);
}

// Before Hopper, kernels in a stream do not overlap, and these two do nothing.

/// Waits until the previous kernel has finished and its writes are visible.
__device__ __forceinline__ void pdl_wait() {
  if constexpr (kArch >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

/// Once every CTA has called this, the next kernel may start, and run up to its own pdl_wait.
__device__ __forceinline__ void pdl_launch_dependents() {
  if constexpr (kArch >= 90) asm volatile("griddepcontrol.launch_dependents;");
}

/// The first line of a kernel that has no prologue to overlap.
__device__ __forceinline__ void pdl_launch_dependents_and_wait() {
  pdl_launch_dependents();
  pdl_wait();
}

}  // namespace narrows::cuda
