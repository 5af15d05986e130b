// The two kernels of fused_moe for a few tokens. Each CTA serves one token, and reads its routing itself.
//
// In the first, a CTA takes some strips of gates with their ups, and applies the activation. In the second, it takes
// the same strips of all the token's experts, and adds their results. Every step rounds as the grouped GEMM's chain.
#pragma once

#include "cuda/activation.cuh"
#include "kernels/gemm/gemv/cta.cuh"
#include "ops/moe/experts/gemv/launch.h"

namespace narrows::moe {

namespace gemv = gemm::gemv;

/// A CTA's token, and its number among that token's CTAs.
struct Place {
  int token;
  int cta;

  __device__ __forceinline__ explicit Place(const GemvArguments& arguments)
      : token(arguments.ctas.parts.divide(static_cast<int>(blockIdx.x))),
        cta(static_cast<int>(blockIdx.x) - token * arguments.ctas.parts.value()) {}

  /// Those that it takes of each expert in the second kernel.
  __device__ __forceinline__ gemv::Partition::Range down_strips(const GemvArguments& arguments) const {
    return arguments.ctas.range(static_cast<unsigned>(arguments.moe.hidden) / gemv::kStripRows, cta);
  }
};

/// What a CTA does for its token. Lane i of each warp has its strip i.
struct TokenWork {
  /// The token's pairs that have an expert.
  int pairs;
  int strips;
  gemv::Strip strip;
  /// The strip's pair among those with an expert, and among all.
  int rank;
  int pair_index;

  __device__ __forceinline__ TokenWork(const GemvArguments& arguments, const Place& place) {
    const MoeParams& moe = arguments.moe;
    const int lane = static_cast<int>(threadIdx.x % cuda::kWarpSize);
    const int top_k = static_cast<int>(moe.top_k);
    const int expert = lane < top_k ? moe.routed_expert(place.token * top_k + lane) : -1;
    uint32_t routed = __ballot_sync(cuda::kFullMask, expert >= 0);
    pairs = __popc(routed);
    if (arguments.is_down) {
      const gemv::Partition::Range range = place.down_strips(arguments);
      strips = range.count * pairs;
      const int quotient = static_cast<int>(__fdividef(lane + 0.5F, max(pairs, 1)));
      rank = lane - quotient * pairs;
      strip.index = range.first + quotient;
    } else {
      const int gate_strips = arguments.gate_strips.value();
      const gemv::Partition::Range range = arguments.ctas.range(pairs * gate_strips, place.cta);
      strips = 2 * range.count;
      const int gate = range.first + lane / 2;
      rank = arguments.gate_strips.divide(gate);
      strip.index = gate + (lane % 2 - rank) * gate_strips;
    }
    int choice = rank;
    if ((routed & (routed + 1)) != 0) {
#pragma unroll 1
      for (int skipped = 0; skipped < min(rank, top_k); ++skipped) routed &= routed - 1;
      choice = __ffs(routed) - 1;
    }
    strip.expert_and_token =
        __shfl_sync(cuda::kFullMask, expert, choice) * gemv::kMaxTokens + (arguments.is_down ? rank : 0);
    cuda::make_opaque(strip.expert_and_token);
    pair_index = place.token * top_k + choice;
  }
};

__device__ __forceinline__ float rounded_to(DType type, float value) {
  const uint32_t word = cuda::pack_pair(type, value, 0);
  return (type == DType::kBFloat16 ? cuda::unpack_pair<DType::kBFloat16>(word)
                                   : cuda::unpack_pair<DType::kFloat16>(word))
      .x;
}

/// What the epilogues need of a strip. It waits in shared memory, since the main loop has no registers to spare.
struct alignas(gemv::kStripStateBytes) StripState {
  unsigned expert;
  unsigned index;
  /// As in TokenWork.
  uint8_t rank;
  uint8_t pairs;
  uint8_t strips;
  /// The router's, as it applies to this projection's results.
  float weight;
};
static_assert(sizeof(StripState) == gemv::kStripStateBytes);

/// Applies the activation. Thread i brings `value` for row i of the CTA's strips, so a warp has a gate's and its up's.
__device__ __forceinline__ void activate_strips(const GemvArguments& arguments, int token, const StripState& strip,
                                                float value) {
  const MoeParams& moe = arguments.moe;
  const GemmParams& params = arguments.projection.gemm;
  const int row = strip.index * gemv::kStripRows + threadIdx.x % gemv::kStripRows;
  if (arguments.rounds_gates) value = rounded_to(moe.dtype, value);
  value = fmaf(strip.weight, value, moe.gate_up_bias.at(strip.expert, row));
  const float up = __shfl_xor_sync(cuda::kFullMask, value, gemv::kStripRows);
  if ((threadIdx.x & gemv::kStripRows) != 0) return;
  cuda::with_activation(moe.activation, [&](auto activate) { value = activate(value, up); });
  store_float(params.out, params.out_dtype, (token * moe.top_k + strip.rank) * moe.intermediate + row, value);
}

/// Adds a token's results in the order of its pairs. `values` has one for each row of the CTA's strips.
__device__ __forceinline__ void combine_strips(const GemvArguments& arguments, const Place& place,
                                               const StripState* strips, const float* values) {
  const MoeParams& moe = arguments.moe;
  const gemv::Partition::Range range = place.down_strips(arguments);
  const int pairs = strips->pairs;
  const unsigned row = threadIdx.x;
  if (row >= range.count * gemv::kStripRows) return;
  const int column = range.first * gemv::kStripRows + row;
  values += row / gemv::kStripRows * pairs * gemv::kStripRows + row % gemv::kStripRows;
  float sum = 0;
#pragma unroll 4
  for (int rank = 0; rank < pairs; ++rank) sum = fmaf(strips[rank].weight, values[rank * gemv::kStripRows], sum);
#pragma unroll 1
  for (int rank = 0; rank < (moe.down_bias.data == nullptr ? 0 : pairs); ++rank) {
    sum = fmaf(strips[rank].weight, moe.down_bias.at(strips[rank].expert, column), sum);
  }
  store_float(moe.out, moe.dtype, place.token * moe.hidden + column, sum);
}

template <WeightFormat kFormat, DType kType, int kTokens, template <gemm::sm80::KernelConfig> class WarpMma>
__global__ void __launch_bounds__(gemv::kThreads, gemv::kCtasPerSm)
    gemv_kernel(const __grid_constant__ GemvArguments arguments) {
  constexpr gemm::sm80::KernelConfig kConfig = gemv::kKernelConfig<kFormat, kTokens>;
  extern __shared__ __align__(gemm::sm80::kRowBytes) uint8_t memory[];
  const GemmParams& params = arguments.projection.gemm;
  const gemv::Plan& plan = arguments.plan;
  const MoeParams& moe = arguments.moe;
  const Place place(arguments);
  // The second kernel launches only after this wait, so it may read the routing, and so its weights, before its own.
  if (!arguments.is_down) cuda::pdl_wait();
  const TokenWork work(arguments, place);
  gemv::Cta<kConfig, kType, WarpMma<kConfig>> cta(params, plan, memory, work.strips, work.strip);
  const gemv::TokensOf<kConfig> tokens(params, plan, memory,
                                       place.token * (arguments.is_down ? static_cast<int>(moe.top_k) : 1),
                                       arguments.is_down ? work.pairs : 1);
  const int thread = static_cast<int>(threadIdx.x);
  const int own_strip = threadIdx.x / gemv::kStripRows;
  const gemv::Strip own = work.strip.of_lane(own_strip);
  const float* scale = gemv::row_scale(offset_matrix(params.b, own.expert() * arguments.projection.expert_bytes),
                                       own.index * gemv::kStripRows + threadIdx.x % gemv::kStripRows);
  cta.load(tokens, own_strip < work.strips ? scale : nullptr);
  auto* strips = reinterpret_cast<StripState*>(memory + plan.shared.strip_states);
  if (thread < max(work.strips, 1)) {  // The first state also says how many there are.
    float weight = 0;
    if (work.strips > 0)
      weight = arguments.is_down ? moe.output_weight(work.pair_index) : moe.input_weight(work.pair_index);
    strips[thread] = {work.strip.expert(),
                      work.strip.index,
                      static_cast<uint8_t>(work.rank),
                      static_cast<uint8_t>(work.pairs),
                      static_cast<uint8_t>(work.strips),
                      weight};
  }
  cta.multiply(tokens);

  auto* values = reinterpret_cast<float*>(memory + plan.shared.reduction);
  if (own_strip < strips->strips) {
    const StripState strip = strips[own_strip];
    // A bias of -0 changes no sum.
    const float value = cta.template result<false>(thread, 0, {.bias = -0.0F}, arguments.is_down ? strip.rank : 0);
    if (!arguments.is_down) return activate_strips(arguments, place.token, strip, value);
    values[thread] = rounded_to(moe.dtype, value);
  }
  if (!arguments.is_down) return;
  __syncthreads();
  combine_strips(arguments, place, strips, values);
}

inline cuda::LaunchConfig launch_config(const GemvArguments& arguments) {
  return gemv::launch_config(arguments.plan, arguments.moe.tokens * arguments.ctas.parts.value());
}

template <int kTokenBytes>
void launch_gemv(const GemvArguments& arguments, void* stream) {
  gemv::with_operands<kTokenBytes>(arguments.projection.gemm, [&](auto format, auto type) {
    cuda::launch(gemv_kernel<decltype(format)::value, decltype(type)::value, gemv::kMmaTokens, gemv::MmaSync>,
                 launch_config(arguments), stream, arguments);
  });
}

}  // namespace narrows::moe
