// E4M3 weights and activations, with scales that span all of K.
#pragma once

#include "kernels/gemm/sm90/format_policy.h"

namespace narrows::gemm::sm90 {

inline constexpr CompiledTile kFp8Tiles[] = {{16, true, kTwoCtaRegisters},
                                             {32, true, kTwoCtaRegisters},
                                             {64, true},
                                             {96, true},
                                             {128, true, 128},
                                             {64, false, kTwoCtaRegisters},
                                             {80, false, 128},
                                             {128, false, 128},
                                             {160, false, 144},
                                             {176, false},
                                             {192, false},
                                             {256, false}};
inline constexpr CompiledTile kFp8GroupedTiles[] = {{32, true, kTwoCtaRegisters}, {256, true}};

template <>
inline constexpr FormatPolicy kPolicy<WeightFormat::kFp8> = {kFp8Tiles, kFp8GroupedTiles};

}  // namespace narrows::gemm::sm90
