// The GEMM table's entry for the mma.sync family, and its grouped GEMM.
#include "kernels/gemm/kernels.h"
#include "kernels/gemm/operands.h"
#include "kernels/gemm/sm80/launch.h"

namespace narrows::gemm::sm80 {
namespace {

thread_local std::optional<TileConfig> forced_tile;

Plan plan_for(const DeviceCall& call, const GemmParams& params) {
  const std::optional<Plan> plan =
      make_plan(params, call.gpu(), forced_tile ? *forced_tile : choose_tile_config(params, call.gpu()));
  if (!plan) throw std::invalid_argument("the forced tile does not fit this GEMM");
  return *plan;
}

/// cp.async takes whole chunks of 16 bytes, so rows of another length are copied and padded with zeros. Returns the
/// copy's owner.
Tensor with_whole_chunks(const DeviceCall& call, const uint8_t*& data, int64_t& stride, int64_t rows, int64_t bytes) {
  if (bytes % kRowAlignment == 0) return {};
  Tensor from = Tensor::contiguous(data, DType::kUInt8, {rows, bytes}, call.device());
  from.strides[0] = stride;
  Tensor copy = copy_codes(call, from, bytes, true);
  data = static_cast<const uint8_t*>(copy.data);
  stride = copy.strides[0];
  return copy;
}

void launch_planned(const DeviceCall& call, const Arguments& arguments) {
  with_format(arguments.params.b.format,
              [&](auto format) { launch<decltype(format)::value>(arguments, call.stream()); });
}

}  // namespace

std::string describe_kernel(const DeviceCall& call, const GemmParams& params) {
  const TileScheduler scheduler = plan_for(call, params).scheduler;
  return concat("sm80_", describe(params.b.format).name, "_m", scheduler.tile_tokens, "n", scheduler.tile_channels,
                scheduler.stream_k > 0 ? "_stream_k" : "");
}

void run(const DeviceCall& call, const GemmParams& params) {
  Arguments arguments = {params, plan_for(call, params)};
  GemmParams& own = arguments.params;
  const Tensor tokens = with_whole_chunks(call, own.a, own.a_stride, own.m, own.k * own.a_bytes());
  const Tensor weights =
      own.b_is_packed ? Tensor() : with_whole_chunks(call, own.b.codes, own.b.row_bytes, own.n, own.k);
  const int warps = configure(params.b.format, arguments.plan.shape).warps();
  const Tensor workspace = allocate_stream_k(call, arguments.plan.scheduler, warps, arguments.stream_k);
  launch_planned(call, arguments);
}

void run_grouped_gemm(const DeviceCall& call, const GroupedGemmParams& params, const ExpertTiling& tiling,
                      const GroupedWork& work) {
  Arguments arguments = {params.gemm, plan_grouped(params.gemm, call.gpu(), tiling), work, params.expert_bytes};
  if (!work.is_ready) arguments.plan.early_stages = 0;
  launch_planned(call, arguments);
}

WeightPrefetch plan_prefetch(const DeviceCall& call, const GemmParams& params) {
  constexpr int64_t kBytes = 4 << 20;
  constexpr int64_t kMaxTokens = 32;
  if (params.m > kMaxTokens) return {};
  const TileScheduler scheduler = plan_for(call, params).scheduler;
  if (scheduler.stream_k > scheduler.k_blocks) return {};  // Its runs start all over the weights.
  const int partitions = scheduler.stream_k > 0 ? scheduler.k_blocks / scheduler.stream_k : 1;
  const int64_t first_wave = ceil_div(scheduler.clusters, scheduler.token_tiles) * scheduler.tile_channels;
  return prefetch_first_k_blocks(params, std::min(params.n, first_wave), partitions, kBytes,
                                 count_prefetch_ctas(call.gpu()));
}

void force_tile_config(std::optional<TileConfig> tile) { forced_tile = tile; }

}  // namespace narrows::gemm::sm80
