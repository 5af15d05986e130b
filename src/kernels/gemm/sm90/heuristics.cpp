// Chooses a TileConfig with four cost models, whose constants are fitted to the output of
// benchmarks/tuning/tune_sm90.cu on an H100 SXM. Times are in microseconds, and leave out what every plan pays alike.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "kernels/gemm/cuda/cost_model.h"
#include "kernels/gemm/sm90/plan.h"

namespace narrows::gemm::sm90 {
namespace {

/// Up to this many tokens, a GEMM is bound by memory and by latency.
constexpr int64_t kFewTokens = 256;
/// The cost model for such GEMMs stays the better one a little further.
constexpr int64_t kDecodeModelTokens = 288;
constexpr int kMebibyte = 1 << 20;

bool starts_cold(const GemmParams& params) { return params.b_is_packed && !params.is_in_pdl_chain(); }

/// One candidate for one problem.
struct Candidate {
  const GemmParams& params;
  const cuda::DeviceProps& gpu;
  TileConfig tile;
  Plan plan;
  KernelConfig config = configure(plan.kernel);

  [[nodiscard]] int ctas() const { return plan.scheduler.clusters * plan.scheduler.cluster_size(); }
  [[nodiscard]] double waves() const { return static_cast<double>(plan.scheduler.waves()); }
  [[nodiscard]] double k_blocks() const { return static_cast<double>(ceil_div(plan.scheduler.k_blocks, tile.split_k)); }
  /// Relative to a tile of 128 × 128.
  [[nodiscard]] double area() const { return static_cast<double>(config.block_n) / kBlockM; }
  [[nodiscard]] double weight_bytes() const {
    return static_cast<double>(params.n * params.k) * config.traits.weight_bits / 8;
  }
  /// 16-bit MMAs take twice as long as 8-bit ones.
  [[nodiscard]] double token_bytes() const { return config.traits.token_bytes; }
  /// Swapped, a thread's promotion multiplies by many tokens' block scales.
  [[nodiscard]] bool has_slow_promotion() const { return config.traits.block_scaled && config.swap_ab; }
  /// The accumulator columns that split-K or stream-K moves.
  [[nodiscard]] double reduced_n() const {
    return static_cast<double>(tile.swap_ab ? std::min<int64_t>(tile.block_n, round_up(params.m, 8)) : tile.block_n);
  }
  /// The time of the split-K reduction. Activations with a zero point have a constant of their own.
  [[nodiscard]] double reduce_time(double per_column) const {
    return (tile.split_k - 1) * reduced_n() * (params.a_zero_point == nullptr ? per_column : 0.0154);
  }
  [[nodiscard]] bool is_cold_decode() const {
    return starts_cold(params) && params.m <= kFewTokens && !config.traits.converts_weights;
  }

  /// The CTAs on the fullest SM, if all run at once. A cluster must fit in one GPC, so those of more than two CTAs
  /// cannot use every SM. Most GPCs have 16 SMs, but they differ.
  [[nodiscard]] int64_t ctas_on_an_sm() const {
    constexpr int kGpcSms = 16;
    const int in_gpcs = std::max(gpu.sm_count / kGpcSms, 1) * (kGpcSms / tile.split_k * tile.split_k);
    return ceil_div(ctas(), tile.split_k > 2 ? std::min(gpu.sm_count * 9 / 11, in_gpcs) : gpu.sm_count);
  }
};

/// CTAs that could each have an SM still land on the same one if they fit, which matters when they convert weights.
double co_residency_slowdown(const Candidate& c) {
  if (c.ctas_on_an_sm() > 1) return 1.99;
  return c.tile.ctas_per_sm > 1 && c.config.traits.converts_weights ? 1.48 : 1;
}

/// A CTA's time from the end of the previous kernel to its own, if it never waited for DRAM.
double critical_path(const Candidate& c) {
  const GemmParams& params = c.params;
  const TileConfig& tile = c.tile;
  double mma = 0.146 * c.area() * c.token_bytes() + (c.config.traits.needs_promotion ? 0.0367 : 0);
  if (c.has_slow_promotion()) mma += 0.13 * c.area();
  // In units of 128 bytes. With two CTAs on an SM, each has few stages in flight.
  const int weight_rows = c.config.channels() * c.config.traits.weight_bits / 8;
  const auto token_rows = static_cast<double>(std::min<int64_t>(c.config.tokens(), params.m)) * c.token_bytes();
  const double load = weight_rows * (tile.ctas_per_sm > 1 ? 2.04e-3 : 5.53e-4) + token_rows * 4.66e-4;
  const double convert = c.config.traits.converts_weights ? 0.189 + 0.258 * mma : 0;
  const double k_block = co_residency_slowdown(c) * std::max({mma, load, convert});
  const double one_tile = c.k_blocks() * k_block + 0.023 * tile.block_n;
  const double quantize = 1.03 + 3.82e-6 * static_cast<double>(params.m * params.k);
  return quantize + c.waves() * one_tile + c.reduce_time(0.00104);
}

double decode_time(const Candidate& c) {
  const double ctas_per_sm = static_cast<double>(c.ctas()) / c.gpu.sm_count;
  // More CTAs load DRAM more evenly. Each further token tile reads the weights again from L2.
  const double per_megabyte =
      0.2 + 0.063 * c.plan.scheduler.token_tiles + 0.122 * std::max(1 - ctas_per_sm / 1.52, 0.0);
  // CTAs that find no room beside the previous GEMM's start late.
  const double late = std::clamp(2 * ctas_per_sm / c.tile.ctas_per_sm - 1, 0.0, 1.0);
  const double dram = c.weight_bytes() / 1e6 * per_megabyte + late * (c.tile.ctas_per_sm > 1 ? 2.02 : 1.17);
  // The two overlap, but far from perfectly.
  return std::hypot(critical_path(c), dram);
}

/// For eight-bit weights that start cold, with one CTA on an SM. Nothing overlaps its end, so that counts in full.
double cold_decode_time(const Candidate& c, int multicast) {
  const TileConfig& tile = c.tile;
  const FormatTraits& traits = c.config.traits;
  const double promote = (traits.needs_promotion ? 0.033 : 0) + (traits.block_scaled ? 0.047 : 0);
  const double mma = (c.has_slow_promotion() ? 0.483 : 0.258) * c.area() + promote;
  const auto tokens = static_cast<double>(std::min<int64_t>(c.config.tokens(), c.params.m));
  const double load = 1.11e-3 * c.config.channels() + 7.7e-4 * tokens;
  const double readers = static_cast<double>(c.plan.scheduler.token_tiles) / multicast;
  const double dram = c.weight_bytes() / 3e6 * (0.868 + 0.132 * readers);
  const double reduce = tile.split_k == 1 ? 0 : 0.347 + c.reduce_time(0.00386);
  return four_norm(dram, c.waves() * c.k_blocks() * std::max(mma, load)) + 0.00737 * tile.block_n + reduce;
}

/// One CTA's time for one K block: the slowest of its tensor cores, its loads, their latency, L2 and the power limit.
double k_block_time(const Candidate& c, int multicast) {
  const int ctas = c.ctas();
  const int co_resident = ctas > c.gpu.sm_count ? 2 : 1;
  double mma = 0.302 * c.area() * c.token_bytes();
  if (c.config.traits.needs_promotion) mma += 0.16;
  if (c.has_slow_promotion()) mma += 0.139 * c.area();
  const double convert = c.config.traits.converts_weights ? 0.227 + 0.456 * mma : 0;
  const double load = c.plan.shared.stage_bytes / 85.5e3;
  const double latency = 2.31 / c.plan.shared.stages;
  const int multicast_bytes = (multicast - 1) * c.config.block_n / 2 * c.config.token_row_bytes();
  const double l2 = ctas * (c.plan.shared.stage_bytes - multicast_bytes) / 9.49e6;
  // Small tiles move more bytes for each FLOP, and so reach the power limit sooner.
  const double power = ctas * (c.area() + 0.352) * 2.07e-3;
  return std::max({co_resident * std::max({mma, load, convert}), latency, l2, power});
}

double prefill_time(const Candidate& c, int multicast) {
  const double compute = c.waves() * (c.k_blocks() * k_block_time(c, multicast) + 0.00934 * c.tile.block_n);
  const double dram = c.weight_bytes() / 3e6;
  const double reduce = c.tile.split_k == 1 ? 0 : 0.818 + 0.0145 * (c.tile.split_k - 1) * c.tile.block_n;
  return four_norm(compute, dram) + reduce;
}

/// For any number of tokens, where widening or promotion makes an SM's arithmetic the main bound. An H200, whose SMs
/// are the same, gave its constants but for DRAM's.
double sm_bound_time(const Candidate& c) {
  const TileConfig& tile = c.tile;
  const TileScheduler& scheduler = c.plan.scheduler;
  const double n = tile.block_n;
  const double widen = (c.config.traits.weight_bits == 8 ? 0.49 : 0.337) + 0.00257 * n;
  // A wide tile has no registers to upconvert the next K block during its WGMMAs. A scaled promotion exposes that.
  const bool stalls = c.config.traits.promotes_with_scales() && n > 144;
  const double promote = (stalls ? 0.175 : 0.162) + 0.00215 * n;
  const double alone = c.config.traits.needs_promotion ? promote : std::max(widen, 0.00451 * n);
  const double k_block = alone * (c.ctas_on_an_sm() > 1 ? 1.85 : 1);
  const double compute = static_cast<double>(scheduler.cta_k_blocks()) * k_block + c.waves() * 0.00784 * n;
  const int64_t others = tile.stream_k ? ceil_div(scheduler.k_blocks, scheduler.stream_k) : tile.split_k - 1;
  const double reduce = (tile.stream_k ? 1.25 : 0) + 0.0039 * static_cast<double>(others) * c.reduced_n();
  return four_norm(compute, c.weight_bytes() / 3e6) + reduce;
}

/// Upconverting int4 bounds an SM too once it has more than its share of the tiles, and a long K then repays the
/// fix-up. Fewer tiles than half of the SMs take split-K. In a PDL chain, idle SMs serve the next GEMM's prefetch.
bool leaves_sms_idle(const Candidate& c) {
  constexpr int kFewestKBlocks = 24;
  const bool can = configure({c.params.b.format}).can_stream_k() && c.params.m <= kChunkN && starts_cold(c.params);
  const int64_t tiles = ceil_div(c.params.n, kBlockM);
  return can && c.plan.scheduler.k_blocks >= kFewestKBlocks && 2 * tiles > c.gpu.sm_count &&
         5 * tiles < 4 * round_up(tiles, c.gpu.sm_count) &&
         stream_k_can_count(kBlockM, kChunkN, {c.params.m, c.params.n, c.params.k});
}

/// With stream-K, the CTAs that share weights reach them at different times, so L2 must hold them all. With many waves
/// there is little to balance.
bool stream_k_pays(const Candidate& c) {
  if (!c.config.has_large_operands())
    return c.tile.stream_k == leaves_sms_idle(c) && (!c.tile.stream_k || c.tile.ctas_per_sm == 2);
  if (!c.tile.stream_k || c.plan.scheduler.token_tiles == 1) return true;
  return c.weight_bytes() <= 24 * kMebibyte && c.waves() <= 3;
}

/// Split-K pays only if all its clusters run at once, and each K partition has at least two K blocks.
bool split_k_pays(const Candidate& c) {
  if (c.tile.split_k == 1) return true;
  return c.ctas_on_an_sm() <= c.tile.ctas_per_sm && c.plan.scheduler.k_blocks >= 2 * c.tile.split_k;
}

/// In a PDL chain, the first stages fill while earlier kernels run. So a short K or a few tokens gain nothing from more
/// CTAs, which would only keep the following kernels off their SMs.
bool suits_a_chain(const Candidate& c) {
  if (!c.params.is_chained) return true;
  const bool splits_few_tokens = c.plan.scheduler.token_tiles > 1 && c.tile.block_n < 64;
  const bool splits_short_k = c.tile.split_k > 1 && c.plan.scheduler.k_blocks <= 16;
  return c.tile.ctas_per_sm == 1 && !splits_few_tokens && !splits_short_k;
}

/// Integer accumulators are exact. Float ones must add the same terms in the same order for every m.
bool keeps_batch_invariance(const Candidate& c) {
  if (!c.params.batch_invariant || c.config.traits.is_exact) return true;
  return c.tile.split_k == 1 && !c.tile.stream_k && !c.config.defers_promotion();
}

bool is_eligible(const Candidate& c) {
  if (c.is_cold_decode() && c.tile.ctas_per_sm > 1) return false;
  return split_k_pays(c) && stream_k_pays(c) && suits_a_chain(c) && keeps_batch_invariance(c);
}

/// DRAM delivers less when far more reads are queued than its latency needs, and stream-K's fix-up waits behind them.
/// But with a quantized input, the stages fill while the kernels before it run. The counts are the fastest measured.
std::optional<int> limit_stages(const Candidate& c) {
  const int64_t m = c.params.m;
  if (!starts_cold(c.params) || m > kBlockM) return std::nullopt;
  if (!c.config.traits.converts_weights) return c.tile.swap_ab ? kShallowStages : 8;
  if (c.config.traits.token_bytes == 2 && m <= kChunkN) return 4;
  const bool pays = c.config.has_large_operands() ? m <= 64 : m <= 32 && c.waves() == 1;
  return pays ? std::optional(5) : std::nullopt;
}

/// Sets how the GEMM overlaps its neighbours under PDL, which the cost models do not weigh.
TileConfig with_overlap(const Candidate& c) {
  TileConfig tile = c.tile;
  tile.max_stages = limit_stages(c);
  if (c.params.m <= kFewTokens) {
    if (!starts_cold(c.params)) tile.prefetch_bytes = 3 * kMebibyte;
    // In a chain, CTAs that launch early would pile up on the few SMs that this GEMM leaves free.
    tile.pdl_lead_bytes = c.params.is_chained ? 0 : 8 * kMebibyte;
  } else if (c.params.m <= 512 && c.plan.scheduler.waves() == 1 && tile.block_n <= 128) {
    tile.pdl_lead_bytes = 0;
  }
  return tile;
}

/// Uses 2-CTA TMA multicast when the B tile is wide, since it cuts L2 traffic and power. Skips it if it adds a wave, or
/// if an odd tile count would idle one CTA while SMs are scarce.
int choose_multicast(const Candidate& c) {
  const TileScheduler& scheduler = c.plan.scheduler;
  TileConfig tile = c.tile;
  const bool one_wave = scheduler.waves() == 1;
  // In a prompt, promotion with block scales leaves a narrow tile no slack to wait for the other CTA.
  const bool has_slack = !c.config.traits.block_scaled || tile.block_n > 128 || c.params.m <= kFewTokens;
  // In a single wave, all CTAs load at the same moment, and L2 is the limit.
  const bool is_l2_bound = !tile.swap_ab && one_wave && scheduler.token_tiles > 1 && has_slack;
  const bool has_partners =
      tile.swap_ab ? !one_wave && c.params.m >= 1024 : scheduler.token_tiles % 2 == 0 || scheduler.token_tiles >= 16;
  if (tile.split_k > 1 || tile.stream_k || !(is_l2_bound || (tile.block_n > 128 && has_partners))) return 1;
  tile.multicast = 2;
  const std::optional<Plan> plan = make_plan(c.params, c.gpu, tile);
  return plan && plan->scheduler.waves() == scheduler.waves() ? 2 : 1;
}

double estimated_time(const Candidate& c, int multicast) {
  if (c.config.has_large_operands()) return sm_bound_time(c);
  if (c.is_cold_decode()) return cold_decode_time(c, multicast);
  return c.params.m <= kDecodeModelTokens ? decode_time(c) : prefill_time(c, multicast);
}

/// Ties go to the earlier one: the unswapped tile, and then the smaller.
std::vector<TileConfig> unsplit_tiles(const GemmParams& params) {
  std::vector<TileConfig> tiles;
  for (const bool swap_ab : {false, true}) {
    bool holds_all_tokens = false;
    for (const CompiledTile& tile : policy_of(params.b.format).dense) {
      if (tile.swap_ab != swap_ab || (holds_all_tokens && tile.block_n >= 2 * params.m)) continue;
      holds_all_tokens = swap_ab && tile.block_n >= params.m;
      for (const bool stream_k : {false, true}) {
        tiles.push_back({.block_n = tile.block_n, .swap_ab = swap_ab, .stream_k = stream_k});
        if (swap_ab) tiles.push_back({.block_n = tile.block_n, .stream_k = stream_k, .ctas_per_sm = 2});
      }
    }
  }
  return tiles;
}

}  // namespace

int64_t choose_l2_prefetch_bytes(const GemmParams& params) {
  // The GEMM gets its tokens only once the prefetch has finished, and more tokens leave it less time to catch up.
  if (params.m <= 32 && (traits_of(params.b.format).converts_weights || !starts_cold(params)))
    return int64_t{4} * kMebibyte;
  return params.m <= kFewTokens && starts_cold(params) ? 2 * kMebibyte : 0;
}

TileConfig choose_tile_config(const GemmParams& params, const cuda::DeviceProps& gpu) {
  TileConfig best;
  double best_time = std::numeric_limits<double>::infinity();
  const auto consider = [&](TileConfig tile) {
    for (;; ++tile.split_k) {
      const std::optional<Plan> plan = make_plan(params, gpu, tile);
      if (!plan) return;
      const Candidate candidate = {params, gpu, tile, *plan};
      if (!is_eligible(candidate)) return;
      const int multicast = choose_multicast(candidate);
      const double time = estimated_time(candidate, multicast);
      if (time < best_time) {
        best_time = time;
        best = with_overlap(candidate);
        best.multicast = multicast;
      }
    }
  };
  for (const TileConfig& tile : unsplit_tiles(params)) consider(tile);
  return best;
}

}  // namespace narrows::gemm::sm90
