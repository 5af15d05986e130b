// Chooses tiles by a cost model, in SM cycles. Its rates were measured on Hopper, the only GPU that we have timed. They
// stand for every GPU, and only the DeviceProps are the device's own.
#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "kernels/gemm/cuda/cost_model.h"
#include "kernels/gemm/sm80/plan.h"

namespace narrows::gemm::sm80 {
namespace {

/// For each SM and cycle. One SM can draw more than its share of DRAM.
constexpr double kDramBytes = 11.4;
constexpr double kLoadBytes = 35;
constexpr double kMmaCycles = 6.3;
constexpr int kSchedulers = 4;

/// A warp's cycles of issuing for one K block. An MMA holds its scheduler, so they add up.
double warp_cycles(const KernelConfig& config) {
  const FormatTraits& traits = config.traits;
  const bool is_fp8 = describe(config.format).activation_type == CodeType::kFp8;
  const double mmas = config.accumulators() * (is_fp8 ? 2 : traits.token_bytes);
  const double operand_words = 16.0 * config.channel_fragments() + 8.0 * config.token_fragments();
  double others = 84 + operand_words * traits.token_bytes / 4 + (is_fp8 ? 2 * operand_words : 0);
  if (traits.converts_weights) others += config.channel_fragments() * (traits.token_bytes == 2 ? 160 : 80);
  if (traits.promotes_with_scales()) others += 2 * config.accumulators();
  return kMmaCycles * mmas + others;
}

/// The cycles that an SM with so many CTAs takes for one K block of one of them, if DRAM keeps up.
double k_block_cycles(const KernelConfig& config, const Plan& plan, int ctas) {
  const int warps = config.warps() / kSchedulers;
  // Barriers and loads from shared memory show where a scheduler has few warps, and DRAM's latency with few stages.
  const double exposed = 224.0 / (ctas * warps * ctas * warps);
  const double cycles = std::max(warps * warp_cycles(config) + exposed, plan.stage_bytes / kLoadBytes);
  return std::max(cycles, 1600.0 / ((plan.stages - 1) * ctas));
}

double epilogue_cycles(const KernelConfig& config, int ctas) {
  return 440.0 / ctas + config.channels * config.tokens / 7.3;
}

double dense_cycles(const GemmParams& params, const cuda::DeviceProps& gpu, const TileConfig& tile, const Plan& plan) {
  const KernelConfig config = configure(params.b.format, tile.shape);
  const TileScheduler& scheduler = plan.scheduler;
  const int ctas = static_cast<int>(ceil_div(scheduler.clusters, gpu.sm_count));
  const auto k_blocks = static_cast<double>(scheduler.cta_k_blocks() * ctas);
  const auto tiles = static_cast<double>(ceil_div(scheduler.cta_k_blocks(), scheduler.k_blocks) * ctas);
  const double weight_bytes = static_cast<double>(params.n * params.k) * config.traits.weight_bits / 8;
  double cycles = four_norm(weight_bytes / kDramBytes / gpu.sm_count, k_blocks * k_block_cycles(config, plan, ctas));
  cycles += tiles * epilogue_cycles(config, ctas);
  if (tile.stream_k) {
    const auto others = static_cast<double>(ceil_div(scheduler.k_blocks, scheduler.stream_k));
    const auto live_tokens = static_cast<double>(std::min<int64_t>(round_up(params.m, 8), config.tokens));
    cycles += 4700 + 90 * others + (others / 19 + ctas / 4.4) * config.channels * live_tokens;
  }
  return cycles;
}

/// Runs of whole tiles would read more from DRAM than the swizzle's waves do.
bool suits_stream_k(const GemmParams& params, const cuda::DeviceProps& gpu, const Plan& plan) {
  if (params.batch_invariant && !traits_of(params.b.format).is_exact) return false;
  return plan.scheduler.token_tiles == 1 || plan.scheduler.work_tiles() <= 3 * gpu.sm_count;
}

/// Without room for promotion, a tile would leave FP8 tensor cores unused.
bool suits_gpu(const KernelConfig& config, const cuda::DeviceProps& gpu) {
  return !config.traits.needs_promotion || !gpu.has_fp8_mma_sync || config.has_spare_registers();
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
  for (int shape = 0; shape < kTileShapeCount; ++shape) {
    const KernelConfig config = configure(params.b.format, shape);
    for (int ctas = 1; ctas <= config.max_ctas_per_sm(); ++ctas) {
      const std::optional<Plan> plan = make_grouped_plan(params, gpu, {.shape = shape, .ctas_per_sm = ctas}, tiling);
      if (!plan || !suits_gpu(config, gpu)) continue;
      const TileScheduler& scheduler = plan->scheduler;
      const int sharing = static_cast<int>(ceil_div(scheduler.clusters, gpu.sm_count));
      const double k_block = four_norm(k_block_cycles(config, *plan, sharing), config.tokens_offset() / kDramBytes);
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
  for (int shape = 0; shape < kTileShapeCount; ++shape) {
    for (int ctas = 1; ctas <= configure(params.b.format, shape).max_ctas_per_sm(); ++ctas) {
      for (const bool stream_k : {false, true}) {
        const TileConfig tile = {.shape = shape, .ctas_per_sm = ctas, .stream_k = stream_k};
        const std::optional<Plan> plan = make_plan(params, gpu, tile);
        if (!plan || !suits_gpu(configure(params.b.format, shape), gpu) ||
            (stream_k && !suits_stream_k(params, gpu, *plan)))
          continue;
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
    // In most shapes, warps whose 64 tokens are all past a tile's end skip their MMAs.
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
