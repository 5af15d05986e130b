#include "cuda/runtime.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "core/check.h"
#include "cuda/driver.cuh"
#include "cuda/launch.cuh"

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

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

DeviceProps query_props(int index) {
  const DeviceProps real = {.sm_count = attribute(cudaDevAttrMultiProcessorCount, index),
                            .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index),
                            .compute_capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor, index) +
                                                  attribute(cudaDevAttrComputeCapabilityMinor, index)};
  return choose_props(real, built_code(), variable("NARROWS_GPU_FAMILY"), variable("NARROWS_GPU_PLANS"));
}

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "reading the current device");
  return device;
}

/// A kernel as the driver has loaded it on one device.
struct LoadedKernel {
  /// Whether its code calls griddepcontrol. Without that, it must not start before its predecessor has ended.
  bool has_pdl = false;
  int static_bytes = 0;
  int allowed_bytes = 0;
  const DeviceProps* gpu = nullptr;
};

/// Also allows the kernel `bytes` of dynamic shared memory: a block gets more than 48 KiB in all only by asking.
LoadedKernel prepare(const void* kernel, int bytes) {
  static std::map<std::pair<const void*, int>, LoadedKernel> kernels;
  static std::mutex mutex;
  const int device = current_device();
  const std::scoped_lock lock(mutex);
  LoadedKernel& loaded = kernels[{kernel, device}];
  if (loaded.gpu == nullptr) {
    cudaFuncAttributes attributes = {};
    check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
    loaded = {attributes.ptxVersion >= 90, static_cast<int>(attributes.sharedSizeBytes),
              attributes.maxDynamicSharedSizeBytes, &device_props(device)};
  }
  // Under NARROWS_GPU_PLANS, the driver would accept more than the named card has.
  if (loaded.static_bytes + bytes > loaded.gpu->shared_bytes) {
    throw std::runtime_error(concat("a kernel needs ", loaded.static_bytes + bytes,
                                    " bytes of shared memory, and this GPU has ", loaded.gpu->shared_bytes));
  }
  if (bytes > loaded.allowed_bytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
          "raising a kernel's shared memory");
    loaded.allowed_bytes = bytes;
  }
  return loaded;
}

int shared_percent(const LaunchConfig& config, const DeviceProps& gpu) {
  constexpr int kBlockOverhead = 2048;  // What the system reserves, and small static arrays.
  if (config.max_shared_carveout) return cudaSharedmemCarveoutMaxShared;
  return std::min(100 * config.blocks_per_sm * (config.shared_bytes + kBlockOverhead) / gpu.sm_shared_bytes() + 1, 100);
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
  prepare(kernel, config.shared_bytes);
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
  const LoadedKernel loaded = prepare(kernel, config.shared_bytes);
  cudaLaunchAttribute attributes[3] = {};
  int count = 0;
  if (loaded.has_pdl) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (config.cluster_size > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(config.cluster_size), 1, 1};
  }
  if (config.max_shared_carveout || config.blocks_per_sm > 0) {
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = shared_percent(config, *loaded.gpu);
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
