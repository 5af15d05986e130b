// Chooses tiles by a cost model, in SM cycles. Its rates were measured on Hopper, the only GPU that we have timed. They
// stand for every GPU, and only the SM count and the shared memory are the device's own.
#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "kernels/gemm/sm80/plan.h"

namespace narrows::gemm::sm80 {
namespace {

/// For each SM and cycle.
constexpr double kDramBytes = 13;
constexpr double kL2Bytes = 32;
constexpr double kF16Products = 1200;

/// The cycles that an SM takes for one K block of one tile, if DRAM keeps up.
double k_block_cycles(const KernelConfig& config, const Plan& plan, int ctas_per_sm) {
  const FormatTraits& traits = config.traits;
  const bool is_int8 =
      traits.token_bytes == 1 && !traits.is_unquantized && describe(config.format).activation_type == CodeType::kInt8;
  const double products = double{kBlockK} * config.channels * config.tokens;
  double busy = products / kF16Products / (is_int8 || traits.is_unquantized ? 2 : 1);
  if (traits.converts_weights) busy += config.channels * traits.token_bytes * config.tokens / config.warp_tokens;
  const double cycles = std::max(busy, plan.stage_bytes / kL2Bytes);
  // A CTA alone on its SM waits out each barrier, and with few stages some of each load.
  const double exposed = ctas_per_sm > 1 ? 0 : 150;
  return cycles + exposed + std::max(0.0, 900 - (plan.stages - 1) * ctas_per_sm * cycles) / 2;
}

double epilogue_cycles(const KernelConfig& config, int ctas_per_sm) {
  return (400 + config.channels * config.tokens / 12.0) / ctas_per_sm;
}

double dense_cycles(const GemmParams& params, const cuda::DeviceProps& gpu, const TileConfig& tile, const Plan& plan) {
  const KernelConfig config = configure(params.b.format, tile.shape);
  const TileScheduler& scheduler = plan.scheduler;
  const int sharing = static_cast<int>(ceil_div(scheduler.clusters, gpu.sm_count));
  const auto k_blocks = static_cast<double>(scheduler.cta_k_blocks() * sharing);
  const double tiles = std::ceil(static_cast<double>(scheduler.cta_k_blocks()) / scheduler.k_blocks) * sharing;
  const double dram =
      static_cast<double>(params.n * params.k) * config.traits.weight_bits / 8 / kDramBytes / gpu.sm_count;
  double cycles =
      std::max(dram, k_blocks * k_block_cycles(config, plan, sharing)) + tiles * epilogue_cycles(config, sharing);
  if (tile.stream_k) {
    const auto others = static_cast<double>(ceil_div(scheduler.k_blocks, scheduler.stream_k));
    const auto live_bytes =
        static_cast<double>(config.channels * std::min<int64_t>(round_up(params.m, 8), config.tokens) * 4);
    cycles += 2200 + (others + 1) * live_bytes / 48;
  }
  return cycles;
}

/// Runs of whole tiles would read more from DRAM than the swizzle's waves do.
bool suits_stream_k(const GemmParams& params, const cuda::DeviceProps& gpu, const Plan& plan) {
  if (params.batch_invariant && !traits_of(params.b.format).is_exact) return false;
  return plan.scheduler.token_tiles == 1 || plan.scheduler.work_tiles() <= 3 * gpu.sm_count;
}

/// Keeps the value with the lowest cost.
template <class Value>
struct Cheapest {
  std::optional<Value> value;
  double cost = std::numeric_limits<double>::infinity();

  void consider(const Value& other, double other_cost) {
    if (other_cost < cost) value = other, cost = other_cost;
  }

  [[nodiscard]] Value get() const {
    if (!value) throw std::logic_error("no GEMM tile fits this GPU");
    return *value;
  }
};

/// The cost is that of all the channels for one full entry of the list.
Cheapest<Plan> best_grouped(const GemmParams& params, const cuda::DeviceProps& gpu, const ExpertTiling& tiling) {
  Cheapest<Plan> best;
  for (int shape = 0; shape < 6; ++shape) {
    const KernelConfig config = configure(params.b.format, shape);
    for (int ctas = 1; ctas <= config.max_ctas_per_sm(); ++ctas) {
      const std::optional<Plan> plan = make_grouped_plan(params, gpu, {.shape = shape, .ctas_per_sm = ctas}, tiling);
      if (!plan) continue;
      const TileScheduler& scheduler = plan->scheduler;
      const int sharing = static_cast<int>(ceil_div(scheduler.clusters, gpu.sm_count));
      const double k_block = std::max(k_block_cycles(config, *plan, sharing), config.tokens_offset() / kDramBytes);
      best.consider(*plan, scheduler.channel_tiles * (scheduler.k_blocks * k_block + epilogue_cycles(config, sharing)));
    }
  }
  return best;
}

/// The mean number of tiles of an expert whose load is spread as random routing spreads it.
double expected_tiles(double load, int capacity) {
  double tiles = 0;
  for (const double deviations : {-1.3, -0.5, 0.0, 0.5, 1.3}) {
    tiles += std::ceil(std::max(load + deviations * std::sqrt(load), 1.0) / capacity) / 5;
  }
  return tiles;
}

}  // namespace

TileConfig choose_tile_config(const GemmParams& params, const cuda::DeviceProps& gpu) {
  Cheapest<TileConfig> best;
  for (int shape = 0; shape < 6; ++shape) {
    for (int ctas = 1; ctas <= configure(params.b.format, shape).max_ctas_per_sm(); ++ctas) {
      for (const bool stream_k : {false, true}) {
        const TileConfig tile = {.shape = shape, .ctas_per_sm = ctas, .stream_k = stream_k};
        const std::optional<Plan> plan = make_plan(params, gpu, tile);
        if (!plan || (stream_k && !suits_stream_k(params, gpu, *plan))) continue;
        best.consider(tile, dense_cycles(params, gpu, tile, *plan));
      }
    }
  }
  return best.get();
}

ExpertTiling choose_tiling(const cuda::DeviceProps& gpu, int64_t tokens, int64_t expected, int64_t experts,
                           const GemmParams& first, const GemmParams& second) {
  Cheapest<ExpertTiling> best;
  const double load = static_cast<double>(expected) / static_cast<double>(experts);
  for (const int capacity : {16, 32, 64, 128}) {
    // Warps whose tokens are all past a tile's end skip their MMAs.
    const ExpertTiling tiling = with_bounds({.capacity = capacity, .step = std::min(capacity, 64)}, tokens, experts);
    const double cycles = best_grouped(first, gpu, tiling).cost + best_grouped(second, gpu, tiling).cost;
    best.consider(tiling, expected_tiles(load, capacity) * cycles);
  }
  return best.get();
}

Plan plan_grouped(const GemmParams& params, const cuda::DeviceProps& gpu, const ExpertTiling& tiling) {
  return best_grouped(params, gpu, tiling).get();
}

}  // namespace narrows::gemm::sm80
