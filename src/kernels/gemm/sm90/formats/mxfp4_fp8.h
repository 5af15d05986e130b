// E2M1 weights with a power of two for each 32, and E4M3 activations.
#pragma once

#include "kernels/gemm/sm90/format_policy.h"

namespace narrows::gemm::sm90 {

inline constexpr CompiledTile kMxFp4Fp8Tiles[] = {
    {16, true, kTwoCtaRegisters}, {32, true, kTwoCtaRegisters}, {64, true}, {96, true}, {128, true}, {176, true}};
inline constexpr CompiledTile kMxFp4Fp8GroupedTiles[] = {{32, true, kTwoCtaRegisters}, {144, true}};

template <>
inline constexpr FormatPolicy kPolicy<WeightFormat::kMxFp4Fp8> = {{.weight_bits = 4,
                                                                   .converts_weights = true,
                                                                   .needs_promotion = true,
                                                                   .group_scale_bytes = 1,
                                                                   .group_scales_by_row = true,
                                                                   .output_exponent = -6},
                                                                  kMxFp4Fp8Tiles,
                                                                  kMxFp4Fp8GroupedTiles};

}  // namespace narrows::gemm::sm90
