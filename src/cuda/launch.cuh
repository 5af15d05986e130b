// Kernel launches with error checks, clusters and programmatic dependent launch.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace narrows::cuda {

/// Throws std::runtime_error unless `status` is cudaSuccess.
void check(cudaError_t status, const char* action);

struct LaunchShape {
  int64_t blocks = 1;
  int threads = 1;
  int shared_bytes = 0;
  int cluster_size = 1;
  /// An SM must drain before it divides its memory between L1 and shared anew. This keeps the division that the matrix
  /// products use, so that the kernel can run beside them.
  bool mostly_shared = false;
  /// If not zero, asks for no more shared memory than so many blocks need. The rest is L1, which plain loads occupy
  /// while they are in flight. Without it, a kernel that overlaps the one before it gets as little L1 as that one had.
  int blocks_per_sm = 0;
};

void launch_kernel(const void* kernel, const LaunchShape& shape, void* stream, void** arguments);

/// The kernel may start before the previous one in the stream has finished, so every thread must call
/// wait_for_previous_kernel() before it reads what another kernel may have written, or writes anything.
template <class... Parameters>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, void* stream, const Parameters&... arguments) {
  void* pointers[] = {const_cast<Parameters*>(&arguments)...};
  launch_kernel(reinterpret_cast<const void*>(kernel), shape, stream, pointers);
}

__device__ __forceinline__ void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

/// Lets the next kernel's blocks start, up to their own wait, once all blocks of this one have come here.
__device__ __forceinline__ void release_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

/// The opening of a kernel that has nothing to do before its inputs are ready.
__device__ __forceinline__ void enter_kernel() {
  release_next_kernel();
  wait_for_previous_kernel();
}

}  // namespace narrows::cuda
