// The cost model. Its constants are fitted to the output of benchmarks/tune_sm90.cu on an H100 SXM. Times are in
// microseconds, and leave out what every plan pays alike.
#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/gemm/sm90/plan.h"

namespace narrows::sm90 {
namespace {

/// Up to this many tokens, a product is bound by memory and by latency.
constexpr int64_t kFewTokens = 256;
/// The model of such products stays the better one a little further.
constexpr int64_t kFirstModelTokens = 288;

double weight_bytes(const GemmParams& params) {
  return static_cast<double>(params.n * params.k) / codes_per_byte(params.b.type);
}

int count_blocks(const Plan& plan) { return plan.tiles.clusters * plan.tiles.cluster_size(); }

/// How many of its blocks the fullest SM gets, if all run at once. Clusters of more than two blocks cannot use every
/// SM, as each must lie within one group of SMs. Most groups have 16, but they differ.
int64_t blocks_on_an_sm(const Plan& plan, const cuda::DeviceProps& gpu) {
  constexpr int kGroupSms = 16;
  const int split = plan.tiles.split;
  const int in_groups = std::max(gpu.sm_count / kGroupSms, 1) * (kGroupSms / split * split);
  return ceil_div(count_blocks(plan), split > 2 ? std::min(gpu.sm_count * 9 / 11, in_groups) : gpu.sm_count);
}

/// Blocks that could each have an SM still land on the same one if they fit, which matters where they must widen.
double slowdown_by_sharing(const Plan& plan, const cuda::DeviceProps& gpu, const Choice& choice) {
  if (blocks_on_an_sm(plan, gpu) > 1) return 1.99;
  return choice.blocks_per_sm > 1 && plan.variant.has_four_bit_weights() ? 1.48 : 1;
}

/// A block's path from the previous kernel's end to its own, if it never waited for memory.
double critical_path(const GemmParams& params, const cuda::DeviceProps& gpu, const Choice& choice, const Plan& plan) {
  const Variant& variant = plan.variant;
  const double share_of_square = static_cast<double>(variant.width) / kLeftLines;
  double multiplying = 0.146 * share_of_square + (variant.has_one_sum() ? 0 : 0.0367);
  if (variant.kind == GemmKind::kFp8Block && !variant.tokens_left) multiplying += 0.13 * share_of_square;
  const int weight_lines = variant.rows() / codes_per_byte(params.b.type);
  const auto token_lines = static_cast<double>(std::min<int64_t>(variant.tokens(), params.m));
  // Half a ring leaves few stages in flight.
  const double receiving = weight_lines * (choice.blocks_per_sm > 1 ? 2.04e-3 : 5.53e-4) + token_lines * 4.66e-4;
  const double widening = variant.has_four_bit_weights() ? 0.189 + 0.258 * multiplying : 0;
  const double slice = slowdown_by_sharing(plan, gpu, choice) * std::max({multiplying, receiving, widening});
  const double tile = static_cast<double>(ceil_div(plan.tiles.slices, choice.split)) * slice + 0.023 * variant.width;
  const double quantizing = 1.03 + 3.82e-6 * static_cast<double>(params.m * params.k);
  const int64_t sent_lines = choice.tokens_left ? choice.width : std::min<int64_t>(choice.width, round_up(params.m, 8));
  const double joining =
      static_cast<double>((choice.split - 1) * sent_lines) * (params.a_zero_point == nullptr ? 0.00104 : 0.0154);
  return quantizing + static_cast<double>(plan.tiles.rounds()) * tile + joining;
}

double time_for_few_tokens(const GemmParams& params, const cuda::DeviceProps& gpu, const Choice& choice,
                           const Plan& plan) {
  const double blocks = static_cast<double>(count_blocks(plan)) / gpu.sm_count;
  // More blocks share the memory more evenly. Several groups of tokens read the weights again from L2.
  const double per_megabyte = 0.2 + 0.063 * plan.tiles.token_groups + 0.122 * std::max(1 - blocks / 1.52, 0.0);
  // Blocks that find no room beside the previous product's start late.
  const double crowding = std::clamp(2 * blocks / choice.blocks_per_sm - 1, 0.0, 1.0);
  const double streaming =
      weight_bytes(params) / 1e6 * per_megabyte + crowding * (choice.blocks_per_sm > 1 ? 2.02 : 1.17);
  // The two overlap, but far from perfectly.
  return std::hypot(critical_path(params, gpu, choice, plan), streaming);
}

/// What one block needs for one slice: the slowest of its tensor cores, its loads, L2 and the whole GPU's power.
double slice_time(const Plan& plan, const cuda::DeviceProps& gpu, int pair) {
  const Variant& variant = plan.variant;
  const int blocks = count_blocks(plan);
  const int sharing_an_sm = blocks > gpu.sm_count ? 2 : 1;
  const double share_of_square = static_cast<double>(variant.width) / kLeftLines;

  double multiplying = 0.302 * share_of_square;
  if (!variant.has_one_sum()) multiplying += 0.16;
  if (variant.kind == GemmKind::kFp8Block && !variant.tokens_left) multiplying += 0.139 * share_of_square;
  const double widening = variant.has_four_bit_weights() ? 0.227 + 0.456 * multiplying : 0;
  const double receiving = plan.shared.stage_bytes / 85.5e3;
  const double waiting = 2.31 / plan.shared.stages;
  const int partners_bytes = (pair - 1) * variant.width / 2 * kSliceColumns;
  const double serving = blocks * (plan.shared.stage_bytes - partners_bytes) / 9.49e6;
  // Narrow tiles move more bytes for each product, and reach the power limit sooner.
  const double powering = blocks * (share_of_square + 0.352) * 2.43e-3;
  return std::max({sharing_an_sm * std::max({multiplying, receiving, widening}), waiting, serving, powering});
}

double time_for_many_tokens(const GemmParams& params, const cuda::DeviceProps& gpu, const Plan& plan, int pair) {
  const DenseTiles& tiles = plan.tiles;
  const auto rounds = static_cast<double>(tiles.rounds());
  const auto slices = static_cast<double>(ceil_div(tiles.slices, tiles.split));
  const double computing = rounds * (slices * slice_time(plan, gpu, pair) + 0.00934 * plan.variant.width);
  const double streaming = weight_bytes(params) / 3e6;
  const double joining = tiles.split == 1 ? 0 : 0.818 + 0.0145 * (tiles.split - 1) * plan.variant.width;
  // The 4-norm: the two overlap, but not perfectly.
  return std::sqrt(std::hypot(computing * computing, streaming * streaming)) + joining;
}

/// A split pays only if all its clusters run at once, and each block has more than one slice to sum.
bool split_pays(const Plan& plan, const cuda::DeviceProps& gpu, const Choice& choice) {
  if (choice.split == 1) return true;
  return blocks_on_an_sm(plan, gpu) <= choice.blocks_per_sm && plan.tiles.slices >= 2 * choice.split;
}

/// In a chain the first stages fill while earlier kernels run. So a short K or a few tokens gain nothing from more
/// blocks, which would only keep the kernels after them off their SMs.
bool suits_its_place(const GemmParams& params, const Plan& plan, const Choice& choice) {
  if (!params.is_chained) return true;
  const bool parts_few_tokens = plan.tiles.token_groups > 1 && choice.width < 64;
  const bool parts_short_sums = choice.split > 1 && plan.tiles.slices <= 16;
  return choice.blocks_per_sm == 1 && !parts_few_tokens && !parts_short_sums;
}

/// How a product overlaps the kernels around it, which the models do not weigh.
Choice with_overlap(Choice choice, const GemmParams& params, const Plan& plan) {
  constexpr int kMebibyte = 1 << 20;
  if (params.m <= kFewTokens) {
    choice.paced_bytes = 3 * kMebibyte;
    // In a chain, blocks that start early would pile up on the few SMs that this product leaves free.
    choice.release_lead = params.is_chained ? 0 : 8 * kMebibyte;
  } else if (params.m <= 512 && plan.tiles.rounds() == 1 && choice.width <= 128) {
    choice.release_lead = 0;
  }
  return choice;
}

/// Pairs spare L2 and power where the shared operand is wide. They must not cost a round, nor idle for a missing half
/// unless there are SMs to spare.
int count_in_pair(const Plan& plan, Choice choice, const GemmParams& params, const cuda::DeviceProps& gpu) {
  const bool one_round = plan.tiles.rounds() == 1;
  // Folding block scales leaves a narrow tile no slack to wait for its pair.
  const bool has_slack = params.kind() != GemmKind::kFp8Block || choice.width > 128;
  const bool is_burst = choice.tokens_left && one_round && params.m > kFewTokens && has_slack;
  const bool worth_pairing = choice.tokens_left ? plan.tiles.token_groups % 2 == 0 || plan.tiles.token_groups >= 16
                                                : !one_round && params.m >= 1024;
  if (choice.split > 1 || !(is_burst || (choice.width > 128 && worth_pairing))) return 1;
  choice.pair = 2;
  const std::optional<Plan> paired = make_plan(params, gpu, choice);
  return paired && paired->tiles.rounds() == plan.tiles.rounds() ? 2 : 1;
}

}  // namespace

Choice choose(const GemmParams& params, const cuda::DeviceProps& gpu) {
  Choice best;
  double best_time = std::numeric_limits<double>::infinity();
  const auto consider = [&](Choice choice) {
    for (;; ++choice.split) {
      const std::optional<Plan> plan = make_plan(params, gpu, choice);
      if (!plan || !split_pays(*plan, gpu, choice) || !suits_its_place(params, *plan, choice)) return;
      const int pair = count_in_pair(*plan, choice, params, gpu);
      const double time = params.m <= kFirstModelTokens ? time_for_few_tokens(params, gpu, choice, *plan)
                                                        : time_for_many_tokens(params, gpu, *plan, pair);
      if (time < best_time) {
        best_time = time;
        best = with_overlap(choice, params, *plan);
        best.pair = pair;
      }
    }
  };
  for (const bool tokens_left : {true, false}) {
    for (const int width : kWidths) {
      if (!tokens_left && width > kWidths.front() && width >= 2 * params.m) continue;
      consider({.width = width, .tokens_left = tokens_left});
      if (!tokens_left) consider({.width = width, .blocks_per_sm = 2});
    }
  }
  return best;
}

}  // namespace narrows::sm90
