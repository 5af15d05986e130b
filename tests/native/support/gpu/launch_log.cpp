// With NARROWS_LOG_LAUNCHES set, prints each kernel's name at its first launch, for scripts/sanitize_cuda.py.
//
// The linker's --wrap sends the library's launches here, so the library itself has no hook.
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <iostream>
#include <mutex>
#include <set>

namespace {

void log_once(const void* kernel) {
  static std::set<const void*> seen;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const char* name = nullptr;
  if (seen.insert(kernel).second && cudaFuncGetName(&name, kernel) == cudaSuccess) {
    std::cout << "launched " << name << std::endl;
  }
}

}  // namespace

// NOLINTBEGIN(clang-diagnostic-reserved-identifier, readability-identifier-naming)
extern "C" decltype(cudaLaunchKernelExC) __real_cudaLaunchKernelExC;

extern "C" cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** args) {
  static const bool logs = std::getenv("NARROWS_LOG_LAUNCHES") != nullptr;
  if (logs) log_once(kernel);
  return __real_cudaLaunchKernelExC(config, kernel, args);
}
// NOLINTEND(clang-diagnostic-reserved-identifier, readability-identifier-naming)
