// The cost model. Its constants are fitted to the output of benchmarks/tune_sm90.cu on an H100 SXM. Times are in
// microseconds, and leave out what every plan pays alike.
#include <algorithm>
#include <cmath>
#include <limits>

#include "gemm/sm90/plan.h"

namespace narrows::sm90 {
namespace {

/// What one block needs for one slice: the slowest of its tensor cores, its loads and the whole GPU's power.
double slice_time(const Plan& plan, const cuda::DeviceFacts& gpu) {
  const Variant& variant = plan.variant;
  const int blocks = plan.tiles.clusters * plan.tiles.cluster_size();
  const int sharing_an_sm = blocks > gpu.sm_count ? 2 : 1;
  const double share_of_square = static_cast<double>(variant.width) / kLeftLines;

  double multiplying = 0.292 * share_of_square;
  if (!variant.has_one_sum()) multiplying += 0.122;
  if (variant.kind == GemmKind::kFp8Block && !variant.tokens_left) multiplying += 0.139 * share_of_square;
  const double widening = variant.has_four_bit_weights() ? 0.18 + 0.48 * multiplying : 0;
  const double receiving = plan.shared.stage_bytes / 86e3;
  const double waiting = 1.68 / plan.shared.stages;
  // Narrow tiles move more bytes for each product, and reach the power limit sooner.
  const double powering = blocks * (share_of_square + 0.325) * 2.4e-3;
  return std::max({sharing_an_sm * multiplying, sharing_an_sm * receiving, widening, waiting, powering});
}

double expected_time(const GemmParams& params, const cuda::DeviceFacts& gpu, const Plan& plan) {
  const DenseTiles& tiles = plan.tiles;
  const auto rounds = static_cast<double>(tiles.rounds());
  const auto slices = static_cast<double>(ceil_div(tiles.slices, tiles.split));
  const double computing = rounds * (slices * slice_time(plan, gpu) + 0.0091 * plan.variant.width);
  const double streaming = static_cast<double>(params.n * params.k) / codes_per_byte(params.b.type) / 3e6;
  const auto tokens = static_cast<double>(std::min<int64_t>(params.m, tiles.tile_tokens));
  const double joining = tiles.split == 1 ? 0 : 0.67 + 0.022 * tiles.split + 0.012 * tokens;
  // The 4-norm: the two overlap, but not perfectly.
  return std::sqrt(std::hypot(computing * computing, streaming * streaming)) + joining;
}

/// A split pays only if all its clusters run at once. Those of more than two blocks cannot use every SM, as each must
/// lie within one group of SMs, and the groups differ in size.
bool runs_at_once(const Plan& plan, const cuda::DeviceFacts& gpu, const Choice& choice) {
  const int usable = choice.split > 2 ? gpu.sm_count * 9 / 11 : gpu.sm_count;
  return choice.split == 1 || int64_t{plan.tiles.clusters} * choice.split <= int64_t{usable} * choice.blocks_per_sm;
}

/// In a chain the first stages fill while earlier kernels run. So a short K or a few tokens gain nothing from more
/// blocks, which would only keep the kernels after them off their SMs.
bool suits_its_place(const GemmParams& params, const Plan& plan, const Choice& choice) {
  if (!params.is_chained) return true;
  const bool parts_few_tokens = plan.tiles.token_groups > 1 && choice.width < 64;
  const bool parts_short_sums = choice.split > 1 && plan.tiles.slices <= 16;
  return choice.blocks_per_sm == 1 && !parts_few_tokens && !parts_short_sums;
}

/// Settles what the model does not weigh.
Choice complete(Choice choice, const GemmParams& params, const cuda::DeviceFacts& gpu, const Plan& plan) {
  const bool one_round = plan.tiles.rounds() == 1;
  // In a chain, blocks that start early would pile up on the few SMs that this product leaves free.
  choice.release_late = one_round && choice.width <= 128 && params.m <= 512 && (params.m > 16 || params.is_chained);
  // Pairs spare L2 and power where the shared operand is wide. They must not cost a round, or idle for a missing half.
  const bool worth_pairing = choice.tokens_left ? plan.tiles.token_groups % 2 == 0 || plan.tiles.token_groups >= 16
                                                : !one_round && params.m >= 1024;
  if (choice.width <= 128 || !worth_pairing) return choice;
  Choice paired = choice;
  paired.pair = 2;
  const std::optional<Plan> paired_plan = make_plan(params, gpu, paired);
  return paired_plan && paired_plan->tiles.rounds() == plan.tiles.rounds() ? paired : choice;
}

}  // namespace

Choice choose(const GemmParams& params, const cuda::DeviceFacts& gpu) {
  Choice best;
  double best_time = std::numeric_limits<double>::infinity();
  const auto consider = [&](Choice choice) {
    for (;; ++choice.split) {
      const std::optional<Plan> plan = make_plan(params, gpu, choice);
      if (!plan || !runs_at_once(*plan, gpu, choice) || !suits_its_place(params, *plan, choice)) return;
      const double time = expected_time(params, gpu, *plan);
      if (time < best_time) {
        best_time = time;
        best = complete(choice, params, gpu, *plan);
      }
    }
  };
  for (const bool tokens_left : {true, false}) {
    for (const int width : kWidths) {
      const int64_t tokens = Variant{params.kind(), width, tokens_left}.tokens();
      if (tokens > kWidths.front() && tokens >= 2 * params.m) continue;
      for (const int blocks_per_sm : {1, 2}) {
        consider({.width = width, .tokens_left = tokens_left, .blocks_per_sm = blocks_per_sm});
      }
    }
  }
  return best;
}

}  // namespace narrows::sm90
