// The GEMM table's entry for a few tokens.
#include <algorithm>
#include <bit>
#include <stdexcept>

#include "kernels/gemm/gemv/launch.h"
#include "kernels/gemm/kernels.h"

namespace narrows::gemm::gemv {
namespace {

/// Every CTA quantizes all the tokens. Past this many activations, a kernel that does it once is quicker.
constexpr int64_t kMaxQuantized = 12288;

std::optional<Arguments> arguments_for(const DeviceCall& call, const GemmParams& params) {
  const cuda::DeviceProps& gpu = call.gpu();
  const int64_t strips = params.n / kStripRows;
  const int64_t ctas = std::min(strips, round_up(ceil_div(strips, kMaxStrips), gpu.sm_count));
  const CtaWork work = {.strips = static_cast<int>(ceil_div(strips, ctas)),
                        .tokens = static_cast<int>(params.m),
                        .strip_tokens = static_cast<int>(params.m),
                        .starts_early = params.is_in_pdl_chain()};
  std::optional<Plan> plan = make_plan(params, gpu, work);
  if (!plan) return std::nullopt;
  // Under PDL, the SMs that free up first would take two CTAs each, and leave others idle.
  if (ctas <= gpu.sm_count) plan->shared.end = std::max(plan->shared.end, gpu.shared_bytes_for(2) + 1);
  return Arguments{.params = params,
                   .plan = *plan,
                   .ctas = {FastDivmod(static_cast<int>(ctas))},
                   .row_shift = static_cast<int>(std::bit_width(static_cast<unsigned>(work.strips * kStripRows - 1)))};
}

/// Hopper's tiles have a higher fixed cost, but stream eight-bit weights as fast, and overlap better in a PDL chain.
bool beats_sm90(const GemmParams& params) {
  constexpr int64_t kSmallWeight = 20 << 20;
  constexpr int64_t kMaxTokenBytes = 128 << 10;
  const FormatTraits traits = traits_of(params.b.format);
  const int64_t weight_bytes = params.n * params.b.row_bytes;
  if (params.is_in_pdl_chain()) return false;
  if (!traits.converts_weights) return params.m <= kMmaTokens && weight_bytes <= kSmallWeight;
  return params.m * params.k * traits.token_bytes <= kMaxTokenBytes &&
         (params.m <= kMmaTokens || weight_bytes <= 2 * kSmallWeight);
}

}  // namespace

std::string_view unsupported_reason(const DeviceCall& call, const GemmParams& params) {
  if (params.m > kMaxTokens) return "it serves at most 16 tokens";
  if (const std::string_view reason = unsupported_weight_reason(params); !reason.empty()) return reason;
  if (!is_compiled(params)) return "it is not compiled for this weight format";
  if (params.batch_invariant && !traits_of(params.b.format).is_exact)
    return "its float accumulators are not batch-invariant";
  return arguments_for(call, params) ? "" : "the tokens do not fit in shared memory";
}

bool is_fastest(const DeviceCall& call, const GemmParams& params) {
  if (!call.on_gpu() || params.m > kMaxTokens) return false;
  // A strip stays in one CTA, so few and long ones leave most SMs idle.
  constexpr int64_t kLongStrip = 4096;
  if (2 * params.n < int64_t{kStripRows} * call.gpu().sm_count && params.k > kLongStrip) return false;
  return (call.gpu().family != cuda::GpuFamily::kSm90 || beats_sm90(params)) &&
         unsupported_reason(call, params).empty();
}

bool should_quantize(const GemmParams& params) { return params.m * params.k <= kMaxQuantized; }

std::string describe_kernel(const DeviceCall& /*call*/, const GemmParams& params) {
  return concat("cuda_gemv_", describe(params.b.format).name, params.quantizes_a ? "_quantizing" : "");
}

void run(const DeviceCall& call, const GemmParams& params) {
  const std::optional<Arguments> arguments = arguments_for(call, params);
  if (!arguments) throw std::logic_error("the GEMV has no plan for this call");
  params.a_is_float ? launch<2>(*arguments, call.stream()) : launch<1>(*arguments, call.stream());
}

WeightPrefetch plan_prefetch(const DeviceCall& call, const GemmParams& params) {
  constexpr int64_t kBytes = 3 << 20;
  if (params.is_in_pdl_chain()) return {};
  return prefetch_first_k_blocks(params, params.n, 1, kBytes, count_prefetch_ctas(call.gpu()));
}

}  // namespace narrows::gemm::gemv
