// The GEMM table's entry for Hopper.
#include <tuple>

#include "core/memo.h"
#include "kernels/gemm/kernels.h"
#include "kernels/gemm/sm90/launch.h"

namespace narrows::gemm::sm90 {
namespace {

thread_local std::optional<TileConfig> forced_tile;

/// The heuristics take longer than the rest of a call, and a model repeats a few shapes.
TileConfig cached_tile_config(const DeviceCall& call, const GemmParams& params) {
  using Key =
      std::tuple<int64_t, int64_t, int64_t, WeightFormat, int64_t, bool, bool, bool, bool, bool, bool, bool, bool, int>;
  thread_local Memo<Key, TileConfig> cache;
  const Key key = {params.m,
                   params.n,
                   params.k,
                   params.b.format,
                   params.b.group_size,
                   params.b.has_zero_points,
                   params.b.has_block_scales_by_row(),
                   can_store_by_tma(params),
                   params.a_zero_point != nullptr,
                   params.b_is_packed,
                   params.is_chained,
                   params.has_quantized_input,
                   params.batch_invariant,
                   call.device().index};
  return cache.get(key, [&] { return choose_tile_config(params, call.gpu()); });
}

Plan plan_for(const DeviceCall& call, const GemmParams& params) {
  const std::optional<Plan> plan =
      make_plan(params, call.gpu(), forced_tile ? *forced_tile : cached_tile_config(call, params));
  if (!plan) throw std::invalid_argument("the forced tile does not fit this GEMM");
  return *plan;
}

}  // namespace

std::string_view unsupported_reason(const DeviceCall& /*call*/, const GemmParams& params) {
  return policy_of(params.b.format).dense.empty() ? "it is not compiled for this weight format" : "";
}

std::string describe_kernel(const DeviceCall& call, const GemmParams& params) {
  const Plan plan = plan_for(call, params);
  const TileScheduler& scheduler = plan.scheduler;
  return concat("sm90_", describe(params.b.format).name, "_m", scheduler.tile_tokens, "n", scheduler.tile_channels,
                plan.kernel.swap_ab ? "_swap_ab" : "", scheduler.multicast > 1 ? "_multicast" : "",
                scheduler.split_k > 1 ? concat("_split_k", scheduler.split_k) : "",
                scheduler.stream_k > 0 ? "_stream_k" : "");
}

void run(const DeviceCall& call, const GemmParams& params) {
  const Plan plan = plan_for(call, params);
  with_format(params.b.format, [&](auto format) {
    constexpr WeightFormat kFormat = decltype(format)::value;
    if constexpr (!kPolicy<kFormat>.dense.empty()) launch<kFormat>(call, params, plan);
  });
}

WeightPrefetch plan_prefetch(const DeviceCall& call, const GemmParams& params) {
  const int64_t bytes = choose_l2_prefetch_bytes(params);
  if (bytes == 0) return {};
  const TileScheduler scheduler = plan_for(call, params).scheduler;
  const int64_t first_wave = ceil_div(scheduler.clusters, scheduler.token_tiles) * scheduler.tile_channels;
  return prefetch_first_k_blocks(params, std::min(params.n, first_wave), scheduler.split_k, bytes,
                                 count_prefetch_ctas(call.gpu()));
}

void force_tile_config(std::optional<TileConfig> tile) { forced_tile = tile; }

}  // namespace narrows::gemm::sm90
