// What the tests need of the CUDA runtime beyond what the library does. They exist only in a build with CUDA.
#pragma once

#include <cstdint>
#include <memory>

namespace narrows::test {

/// Otherwise CUDA's pool unmaps its memory at every wait and maps it again, which is most of a small test's time.
void keep_freed_gpu_memory();

/// Host memory that kernels can read.
std::shared_ptr<void> allocate_pinned(int64_t bytes);

}  // namespace narrows::test
