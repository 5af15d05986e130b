#include "cuda/runtime.h"

#include <map>
#include <mutex>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "core/check.h"
#include "cuda/driver.cuh"
#include "cuda/launch.cuh"
#include "cuda/sm90/cluster.cuh"

namespace narrows::cuda {
namespace {

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, index), "querying the GPU");
  return value;
}

int count_devices() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "looking for a GPU");
  return count;
}

DeviceProps query_props(int index) {
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, index);
  const int minor = attribute(cudaDevAttrComputeCapabilityMinor, index);
  if (major != 9 || minor != 0) {
    throw std::runtime_error(concat("narrows has GPU kernels for Hopper (compute capability 9.0) only, and cuda:",
                                    index, " has compute capability ", major, ".", minor, "; use the CPU back end"));
  }
  return {.sm_count = attribute(cudaDevAttrMultiProcessorCount, index),
          .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index),
          .compute_capability = 10 * major + minor};
}

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "reading the current device");
  return device;
}

/// A block gets more than 48 KiB of shared memory, its static arrays included, only if its kernel has asked for it.
void allow_shared_bytes(const void* kernel, int bytes) {
  constexpr int kAlwaysAllowed = 16 * 1024;
  if (bytes <= kAlwaysAllowed) return;
  static std::map<std::pair<const void*, int>, int> allowances;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  int& allowed = allowances[{kernel, current_device()}];
  if (bytes <= allowed) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "raising a kernel's shared memory");
  allowed = bytes;
}

int shared_percent(const LaunchConfig& config) {
  constexpr int kSmBytes = 228 * 1024;
  constexpr int kBlockOverhead = 2048;  // What the system reserves, and small static arrays.
  if (config.max_shared_carveout) return cudaSharedmemCarveoutMaxShared;
  return 100 * config.blocks_per_sm * (config.shared_bytes + kBlockOverhead) / kSmBytes + 1;
}

/// Whether this process uses the GPU already. Selecting one that it does not would make a context of hundreds of MB.
bool is_in_use(int index) {
  static const auto get_state = find_in_driver<decltype(cuDevicePrimaryCtxGetState)>("cuDevicePrimaryCtxGetState");
  unsigned flags = 0;
  int active = 0;
  return get_state(index, &flags, &active) == CUDA_SUCCESS && active != 0;
}

bool thread_has_context() {
  static const auto get_current = find_in_driver<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext current = nullptr;
  return get_current(&current) == CUDA_SUCCESS && current != nullptr;
}

/// Any thread may drop the last reference to a weight, and cudaFree would make a context on its current device.
void free_on(int device, void* memory) noexcept {
  try {
    const int previous = exchange_device(device);
    cudaFree(memory);
    if (previous != device) restore_device(previous);
  } catch (const std::runtime_error&) {
    // The runtime is unloading or the context is lost, and the memory goes with it.
  }
}

cudaStream_t as_stream(void* stream) { return static_cast<cudaStream_t>(stream); }

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears an error that is not sticky, so that it does not fail the next call too.
  throw std::runtime_error(concat("CUDA error while ", action, ": ", cudaGetErrorString(status)));
}

const DeviceProps& device_props(int index) {
  static std::vector<DeviceProps> facts(count_devices());
  static std::mutex mutex;
  if (index < 0 || index >= static_cast<int>(facts.size())) {
    throw std::runtime_error(concat("there is no GPU cuda:", index));
  }
  const std::scoped_lock lock(mutex);
  if (facts[index].sm_count == 0) facts[index] = query_props(index);
  return facts[index];
}

int exchange_device(int index) {
  const int previous = current_device();
  // A thread that has made no CUDA call yet reports a device, but has no context.
  if (previous == index && thread_has_context()) return index;
  check(cudaSetDevice(index), "selecting the device");
  // A thread that never chose a device reports the first, and then stays on ours.
  return previous == index || is_in_use(previous) ? previous : index;
}

void restore_device(int index) noexcept { cudaSetDevice(index); }

std::shared_ptr<void> allocate(int64_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), "allocating memory");
  return {data, [device = current_device()](void* memory) { free_on(device, memory); }};
}

std::shared_ptr<void> allocate_on_stream(int64_t bytes, void* stream) {
  void* data = nullptr;
  check(cudaMallocAsync(&data, bytes, as_stream(stream)), "allocating scratch memory");
  return {data, [stream](void* memory) { cudaFreeAsync(memory, as_stream(stream)); }};
}

void fill_zero(void* data, int64_t bytes, void* stream) {
  check(cudaMemsetAsync(data, 0, bytes, as_stream(stream)), "clearing memory");
}

void copy_bytes(void* to, const void* from, int64_t bytes, void* stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, as_stream(stream)), "copying memory");
}

void synchronize(void* stream) { check(cudaStreamSynchronize(as_stream(stream)), "waiting for the stream"); }

int max_active_clusters(const void* kernel, const LaunchConfig& config) {
  static std::map<std::tuple<const void*, int, int, int, int>, int> counts;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const std::tuple key{kernel, current_device(), config.threads, config.shared_bytes, config.cluster_size};
  if (const auto known = counts.find(key); known != counts.end()) return known->second;
  allow_shared_bytes(kernel, config.shared_bytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "allowing large clusters");
  cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension, .pad = {}, .val = {}};
  cluster.val.clusterDim = {static_cast<unsigned>(config.cluster_size), 1, 1};
  const cudaLaunchConfig_t launch = {.gridDim = config.cluster_size,
                                     .blockDim = config.threads,
                                     .dynamicSmemBytes = static_cast<size_t>(config.shared_bytes),
                                     .stream = nullptr,
                                     .attrs = &cluster,
                                     .numAttrs = 1};
  int count = 0;
  check(cudaOccupancyMaxActiveClusters(&count, kernel, &launch), "counting the clusters that fit the GPU");
  return counts[key] = count;
}

void launch_kernel(const void* kernel, const LaunchConfig& config, void* stream, void** arguments) {
  if (config.blocks > INT32_MAX) throw std::runtime_error("the input is too large for one CUDA launch");
  allow_shared_bytes(kernel, config.shared_bytes);
  cudaLaunchAttribute attributes[3] = {};
  int count = 0;
  attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  if (config.cluster_size > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(config.cluster_size), 1, 1};
  }
  if (config.max_shared_carveout || config.blocks_per_sm > 0) {
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = shared_percent(config);
  }
  cudaLaunchConfig_t launch = {};
  launch.gridDim = static_cast<unsigned>(config.blocks);
  launch.blockDim = config.threads;
  launch.dynamicSmemBytes = config.shared_bytes;
  launch.stream = as_stream(stream);
  launch.attrs = attributes;
  launch.numAttrs = count;
  check(cudaLaunchKernelExC(&launch, kernel, arguments), "launching a kernel");
}

}  // namespace narrows::cuda
