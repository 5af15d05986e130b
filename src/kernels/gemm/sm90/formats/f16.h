// bfloat16 or float16 weights and activations, for the unquantized projections of mla_preprocess.
#pragma once

#include "kernels/gemm/sm90/format_policy.h"

namespace narrows::gemm::sm90 {

inline constexpr CompiledTile kF16Tiles[] = {{16, true, kTwoCtaRegisters}, {64, true}, {128, true}};

template <>
inline constexpr FormatPolicy kPolicy<WeightFormat::kF16> = {kF16Tiles};

}  // namespace narrows::gemm::sm90
