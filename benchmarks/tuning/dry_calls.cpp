// Linked over the bindings with --wrap, this turns launches and scratch allocations off, for host_time.py.
#include <cuda_runtime_api.h>
#include <tvm/ffi/extra/c_env_api.h>

namespace {

bool is_dry = false;

}  // namespace

// NOLINTBEGIN(clang-diagnostic-reserved-identifier, readability-identifier-naming)
extern "C" {

decltype(cudaLaunchKernelExC) __real_cudaLaunchKernelExC;
decltype(cudaMemsetAsync) __real_cudaMemsetAsync;
decltype(TVMFFIEnvTensorAlloc) __real_TVMFFIEnvTensorAlloc;

[[gnu::visibility("default")]] void narrows_set_dry(bool dry) { is_dry = dry; }

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** args) {
  return is_dry ? cudaSuccess : __real_cudaLaunchKernelExC(config, kernel, args);
}

cudaError_t __wrap_cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  return is_dry ? cudaSuccess : __real_cudaMemsetAsync(data, value, bytes, stream);
}

/// No kernel runs in a dry call, so one tensor can stand for all scratch memory.
int __wrap_TVMFFIEnvTensorAlloc(DLTensor* prototype, TVMFFIObjectHandle* out) {
  static TVMFFIObjectHandle kept = nullptr;
  if (!is_dry) return __real_TVMFFIEnvTensorAlloc(prototype, out);
  if (kept == nullptr && __real_TVMFFIEnvTensorAlloc(prototype, &kept) != 0) return -1;
  *out = kept;
  return TVMFFIObjectIncRef(kept);
}

}  // extern "C"
// NOLINTEND(clang-diagnostic-reserved-identifier, readability-identifier-naming)
