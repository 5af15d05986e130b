// int8 weights and activations.
#pragma once

#include "kernels/gemm/sm90/format_policy.h"

namespace narrows::gemm::sm90 {

inline constexpr CompiledTile kInt8Tiles[] = {{16, true, kTwoCtaRegisters},
                                              {32, true, kTwoCtaRegisters},
                                              {64, true, kTwoCtaRegisters},
                                              {96, true},
                                              {128, true, 96},
                                              {256, true},
                                              {64, false, kTwoCtaRegisters},
                                              {80, false, 96},
                                              {128, false, 96},
                                              {160, false},
                                              {176, false},
                                              {192, false}};
inline constexpr CompiledTile kInt8GroupedTiles[] = {{32, true, kTwoCtaRegisters}, {256, true}};

template <>
inline constexpr FormatPolicy kPolicy<WeightFormat::kInt8> = {kInt8Tiles, kInt8GroupedTiles};

}  // namespace narrows::gemm::sm90
