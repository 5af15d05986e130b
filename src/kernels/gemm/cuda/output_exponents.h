// The conversions in widen.cuh and e2m1_convert.cuh leave a power of two in the weights. The epilogue undoes it, by
// multiplying by 2 to these powers.
#pragma once

namespace narrows::gemm {

inline constexpr int kNvFp4OutputExponent = 8;
inline constexpr int kMxFp4OutputExponent = -1;
inline constexpr int kFp8WidenedOutputExponent = -7;
inline constexpr int kE2M1AsE4M3OutputExponent = -6;

}  // namespace narrows::gemm
