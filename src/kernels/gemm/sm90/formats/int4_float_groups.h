// int4 weights with float group scales, and int8 activations.
#pragma once

#include "kernels/gemm/sm90/format_policy.h"

namespace narrows::gemm::sm90 {

inline constexpr CompiledTile kInt4FloatGroupsTiles[] = {
    {16, true, kTwoCtaRegisters}, {32, true, kTwoCtaRegisters}, {64, true}, {96, true}, {128, true}, {176, true}};
inline constexpr CompiledTile kInt4FloatGroupsGroupedTiles[] = {{32, true, kTwoCtaRegisters}, {96, true}};

template <>
inline constexpr FormatPolicy kPolicy<WeightFormat::kInt4FloatGroups> = {
    .dense = kInt4FloatGroupsTiles, .grouped = kInt4FloatGroupsGroupedTiles, .small_groups_block_n = 128};

}  // namespace narrows::gemm::sm90
