// E4M3 weights with a scale for each 128 × 128 block, and activations with one for each 1 × 128.
#pragma once

#include "kernels/gemm/sm90/format_policy.h"

namespace narrows::gemm::sm90 {

inline constexpr CompiledTile kFp8BlockTiles[] = {{16, true, kTwoCtaRegisters},
                                                  {32, true, kTwoCtaRegisters},
                                                  {64, true},
                                                  {96, true},
                                                  {128, true},
                                                  {64, false},
                                                  {80, false, 128},
                                                  {128, false, 128},
                                                  {160, false, 144},
                                                  {192, false},
                                                  {256, false}};
inline constexpr CompiledTile kFp8BlockGroupedTiles[] = {{32, true, kTwoCtaRegisters}, {144, true}, {256, false}};

template <>
inline constexpr FormatPolicy kPolicy<WeightFormat::kFp8Block> = {kFp8BlockTiles, kFp8BlockGroupedTiles};

}  // namespace narrows::gemm::sm90
