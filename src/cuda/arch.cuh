// What the architecture that is being compiled has. Code tests these with `if constexpr`, so that every branch is
// parsed in every build.
#pragma once

namespace narrows::cuda {

/// The compute capability of the PTX, such as 80. It is 0 in the host's pass.
#ifdef __CUDA_ARCH__
inline constexpr int kArch = __CUDA_ARCH__ / 10;
#else
inline constexpr int kArch = 0;
#endif

/// FP8 conversions and tensor cores.
inline constexpr bool kHasFp8 = kArch >= 89;

}  // namespace narrows::cuda
