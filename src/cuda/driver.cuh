// Functions of the CUDA driver, found through the runtime, so that the library does not link to the driver.
#pragma once

#include <cuda.h>

#include <stdexcept>

#include "core/check.h"
#include "cuda/launch.cuh"

namespace narrows::cuda {

template <class Function>
Function* find_in_driver(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), "looking up a driver function");
  if (function == nullptr) throw std::runtime_error(concat("the CUDA driver lacks ", name));
  return reinterpret_cast<Function*>(function);
}

}  // namespace narrows::cuda
