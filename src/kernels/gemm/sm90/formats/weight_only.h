// Low-bit weights of any type, and bfloat16 or float16 activations.
#pragma once

#include "kernels/gemm/cuda/output_exponents.h"
#include "kernels/gemm/sm90/format_policy.h"

namespace narrows::gemm::sm90 {

inline constexpr CompiledTile kWeightOnly4BitTiles[] = {{16, true, kTwoCtaRegisters},
                                                        {32, true, kTwoCtaRegisters},
                                                        {64, true},
                                                        {96, true},
                                                        {128, true},
                                                        {176, true},
                                                        {192, true},
                                                        {256, true}};
/// A wider tile would leave room for only two stages.
inline constexpr CompiledTile kWeightOnly8BitTiles[] = {
    {16, true, kTwoCtaRegisters}, {64, true}, {128, true}, {192, true}};
inline constexpr CompiledTile kWeightOnly4BitGroupedTiles[] = {{32, true, kTwoCtaRegisters}, {192, true}};
inline constexpr CompiledTile kWeightOnly8BitGroupedTiles[] = {{32, true}, {144, true}};
/// For the few fp8_block32 weights whose scales do not fold.
inline constexpr CompiledTile kFp8F16Tiles[] = {{16, true, kTwoCtaRegisters}, {128, true}};
inline constexpr CompiledTile kFp8F16GroupedTiles[] = {{64, true}};

template <>
inline constexpr FormatPolicy kPolicy<WeightFormat::kInt4F16> = {kWeightOnly4BitTiles, kWeightOnly4BitGroupedTiles};
template <>
inline constexpr FormatPolicy kPolicy<WeightFormat::kNvFp4> = {kWeightOnly4BitTiles, kWeightOnly4BitGroupedTiles,
                                                               kNvFp4OutputExponent};
template <>
inline constexpr FormatPolicy kPolicy<WeightFormat::kMxFp4> = {kWeightOnly4BitTiles, kWeightOnly4BitGroupedTiles,
                                                               kMxFp4OutputExponent};
template <>
inline constexpr FormatPolicy kPolicy<WeightFormat::kInt8F16> = {kWeightOnly8BitTiles, kWeightOnly8BitGroupedTiles};
template <>
inline constexpr FormatPolicy kPolicy<WeightFormat::kFp8F16> = {kFp8F16Tiles, kFp8F16GroupedTiles,
                                                                kFp8WidenedOutputExponent};

}  // namespace narrows::gemm::sm90
