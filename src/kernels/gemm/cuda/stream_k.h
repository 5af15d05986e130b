// The global memory through which stream-K's CTAs hand on their accumulators. See stream_k.cuh.
#pragma once

#include <cstdint>

#include "kernels/gemm/cuda/tile_scheduler.h"
#include "runtime/device_call.h"

namespace narrows::gemm {

/// The memory starts with any contents, so `ready` is a random number that it will not hold by chance.
struct StreamKWorkspace {
  /// A tile of accumulators for each CTA, and a flag for each of its warps.
  void* partials = nullptr;
  uint64_t* flags = nullptr;
  uint64_t ready = 0;
};

/// For CTAs in which so many warps hold accumulators. Returns the memory's owner, which is empty without stream-K.
Tensor allocate_stream_k(const DeviceCall& call, const TileScheduler& scheduler, int warps,
                         StreamKWorkspace& workspace);

}  // namespace narrows::gemm
