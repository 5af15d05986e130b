// The dense GEMV kernel.
#pragma once

#include "kernels/gemm/gemv/cta.cuh"
#include "kernels/gemm/gemv/launch.h"

namespace narrows::gemm::gemv {

template <WeightFormat kFormat, DType kType, int kTokens>
__global__ void __launch_bounds__(kThreads, kTokens == kMmaTokens ? kCtasPerSm : 1)
    gemv_kernel(const __grid_constant__ Arguments arguments) {
  constexpr sm80::KernelConfig kConfig = kKernelConfig<kFormat, kTokens>;
  extern __shared__ __align__(sm80::kRowBytes) uint8_t memory[];
  const GemmParams& params = arguments.params;
  const Plan& plan = arguments.plan;
  const int thread = static_cast<int>(threadIdx.x);
  const Partition::Range strips = arguments.ctas.range(static_cast<unsigned>(params.n) / kStripRows, blockIdx.x);
  Cta<kConfig, kType> cta(params, plan, memory, strips.count, {strips.first + threadIdx.x % cuda::kWarpSize});
  const TokensOf<kConfig> tokens(params, plan, memory, 0, static_cast<int>(params.m));
  cta.load(tokens,
           thread < strips.count * kStripRows ? row_scale(params.b, strips.first * kStripRows + thread) : nullptr);
  const int own_row = thread & ((1 << arguments.row_shift) - 1);
  const int row = strips.first * kStripRows + min(own_row, strips.count * kStripRows - 1);
  ChannelScales channel = {.bias = params.bias_at(row)};
  if constexpr (kConfig.traits.has_zero_point) channel.zero_point_term = params.zero_point_term(row);
  cta.multiply(tokens);
  if (own_row >= strips.count * kStripRows) return;
#pragma unroll 1
  for (int token = thread >> arguments.row_shift; token < params.m; token += kThreads >> arguments.row_shift) {
    const float value = cta.template result<kConfig.traits.has_zero_point>(own_row, token, channel);
    store_float(params.out, params.out_dtype, token * params.n + row, value);
  }
}

template <int kTokenBytes>
void launch(const Arguments& arguments, void* stream) {
  with_operands<kTokenBytes>(arguments.params, [&](auto format, auto type) {
    constexpr WeightFormat kFormat = decltype(format)::value;
    constexpr DType kType = decltype(type)::value;
    cuda::launch(arguments.params.m <= kMmaTokens ? gemv_kernel<kFormat, kType, kMmaTokens>
                                                  : gemv_kernel<kFormat, kType, kMaxTokens>,
                 launch_config(arguments.plan, arguments.ctas.parts.value()), stream, arguments);
  });
}

}  // namespace narrows::gemm::gemv
