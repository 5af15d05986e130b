// E2M1 weights with a power of two for each 32, and E4M3 activations.
#pragma once

#include "kernels/gemm/cuda/output_exponents.h"
#include "kernels/gemm/sm90/format_policy.h"

namespace narrows::gemm::sm90 {

inline constexpr CompiledTile kMxFp4Fp8Tiles[] = {{16, true, kTwoCtaRegisters},
                                                  {32, true, kTwoCtaRegisters},
                                                  {64, true},
                                                  {96, true},
                                                  {128, true},
                                                  {176, true},
                                                  {256, true}};
inline constexpr CompiledTile kMxFp4Fp8GroupedTiles[] = {{32, true, kTwoCtaRegisters}, {256, true}};

template <>
inline constexpr FormatPolicy kPolicy<WeightFormat::kMxFp4Fp8> = {kMxFp4Fp8Tiles, kMxFp4Fp8GroupedTiles,
                                                                  kE2M1AsE4M3OutputExponent};

}  // namespace narrows::gemm::sm90
