// The CUDA runtime, behind functions that need no CUDA header. They exist only in a build with CUDA.
#pragma once

#include <cstdint>
#include <memory>

#include "cuda/device_props.h"

namespace narrows::cuda {

/// As NARROWS_GPU_FAMILY and NARROWS_GPU_PLANS were at the first call for this GPU.
/// Throws std::runtime_error if there is no such GPU, or if this build has no kernels for it.
const DeviceProps& device_props(int index);

/// Makes a device current and returns the one that was.
int exchange_device(int index);
void restore_device(int index) noexcept;

/// Memory that outlives any stream, and memory that is allocated and freed in a stream's order.
std::shared_ptr<void> allocate(int64_t bytes);
std::shared_ptr<void> allocate_on_stream(int64_t bytes, void* stream);

void fill_zero(void* data, int64_t bytes, void* stream);
void copy_bytes(void* to, const void* from, int64_t bytes, void* stream);
void synchronize(void* stream);

/// Calls body(i) for i = 0 to count - 1, a thread each. for_each.cuh defines it.
template <class Body>
void launch_for_each(void* stream, int64_t count, const Body& body);

}  // namespace narrows::cuda
