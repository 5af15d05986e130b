// int4 weights, by channel or with integer group scales, and int8 activations.
#pragma once

#include "kernels/gemm/sm90/format_policy.h"

namespace narrows::gemm::sm90 {

inline constexpr CompiledTile kInt4Tiles[] = {{16, true, kTwoCtaRegisters},
                                              {32, true, kTwoCtaRegisters},
                                              {64, true},
                                              {96, true},
                                              {128, true},
                                              {176, true},
                                              {192, true},
                                              {256, true}};
inline constexpr CompiledTile kInt4GroupedTiles[] = {{32, true, kTwoCtaRegisters}, {256, true}};

template <>
inline constexpr FormatPolicy kPolicy<WeightFormat::kInt4> = {kInt4Tiles, kInt4GroupedTiles};

}  // namespace narrows::gemm::sm90
