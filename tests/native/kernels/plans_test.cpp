// The arithmetic that divides work among the GPU's blocks and threads. None of it needs a GPU.
#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <vector>

#include "core/fast_divmod.h"
#include "kernels/gemm/sm90/experts/plan.h"

namespace narrows::sm90 {
namespace {

constexpr cuda::DeviceProps kH100 = {.sm_count = 132, .shared_bytes = 232448};
constexpr std::array kKinds = {GemmKind::kInt8, GemmKind::kInt4,     GemmKind::kInt4FloatGroups,
                               GemmKind::kFp8,  GemmKind::kFp8Block, GemmKind::kHalves};

GemmParams product(GemmKind kind, int64_t m, int64_t n, int64_t k) {
  GemmParams params;
  params.m = m;
  params.n = n;
  params.k = k;
  params.out_dtype = DType::kBFloat16;
  if (kind == GemmKind::kHalves) {
    params.has_halves = true;
  } else if (kind == GemmKind::kFp8 || kind == GemmKind::kFp8Block) {
    params.b.type = CodeType::kFp8;
    params.b.block_scaled = kind == GemmKind::kFp8Block;
    params.b.scale_row_shift = params.b.block_scaled ? 7 : 0;
  } else if (kind != GemmKind::kInt8) {
    params.b.type = CodeType::kInt4;
    params.b.group_scales = kind == GemmKind::kInt4 ? GroupScales::kInteger : GroupScales::kFloat;
    params.b.group_size = 32;
  }
  return params;
}

/// Spread evenly over the orders of magnitude from 1 to 2^bits.
int64_t draw_size(std::mt19937& random, int bits) {
  const int64_t limit = int64_t{1} << std::uniform_int_distribution(0, bits)(random);
  return std::uniform_int_distribution<int64_t>(1, limit)(random);
}

bool sums_each_slice_once(const GemmParams& params, const DenseTiles& tiles) {
  const int64_t row_tiles = ceil_div(params.n, tiles.tile_rows);
  std::vector<int> next_slice(row_tiles * ceil_div(params.m, tiles.tile_tokens));
  for (int job = 0; job < tiles.jobs(); ++job) {
    for (int rank = 0; rank < tiles.cluster_size(); ++rank) {
      const Tile tile = tiles.tile(job, rank);
      if (tile.row >= params.n || tile.token >= params.m) continue;
      int& next = next_slice.at(tile.token / tiles.tile_tokens * row_tiles + tile.row / tiles.tile_rows);
      if (tile.first_slice != next || tile.last_slice <= next) return false;
      next = tile.last_slice;
    }
  }
  return next_slice == std::vector<int>(next_slice.size(), static_cast<int>(ceil_div(params.k, kSliceColumns)));
}

void expect_sound_plan(const GemmParams& params, const cuda::DeviceProps& gpu) {
  SCOPED_TRACE(testing::Message() << params.m << " x " << params.n << " x " << params.k);
  const Plan plan = make_plan(params, gpu, choose(params, gpu)).value_or(Plan());
  ASSERT_GE(plan.shared.stages, 2);
  EXPECT_TRUE(plan.variant.is_compiled());
  EXPECT_LE(plan.shared.end, gpu.shared_bytes);
  EXPECT_EQ((plan.shared.stage_bytes | plan.shared.staging) % 512, 0) << "swizzled boxes need aligned buffers";
  EXPECT_EQ((plan.shared.scales | plan.shared.scale_bytes | plan.shared.factors | plan.shared.barriers) % 16, 0);
  EXPECT_TRUE(sums_each_slice_once(params, plan.tiles));
}

TEST(HopperPlans, EveryProductGetsASoundPlan) {
  std::mt19937 random(1);
  for (int draw = 0; draw < 2000; ++draw) {
    const int64_t rows = draw_size(random, 13) * (draw % 2 == 0 ? 8 : 1);
    GemmParams params = product(kKinds.at(draw % kKinds.size()), draw_size(random, 14), rows, draw_size(random, 16));
    params.is_chained = draw % 5 == 0;
    if (draw % 7 == 0) params.out_dtype = DType::kFloat32;
    // The PCIe card and a slice of a partitioned GPU have fewer SMs.
    expect_sound_plan(params, {std::array{132, 114, 16}.at(draw % 3), kH100.shared_bytes});
  }
}

/// Any load fits the list of groups and the rows.
void expect_room(const Grouping& grouping, const std::vector<int64_t>& loads) {
  int64_t groups = 0;
  int64_t tokens = 0;
  for (const int64_t load : loads) {
    groups += ceil_div(load, grouping.capacity);
    tokens += round_up(load, kGroupAlignment);
  }
  EXPECT_LE(groups, grouping.groups);
  EXPECT_LE(tokens, grouping.tokens);
}

TEST(HopperPlans, EveryLoadOfExpertsGetsASoundPlan) {
  std::mt19937 random(4);
  for (int draw = 0; draw < 1000; ++draw) {
    std::vector<int64_t> loads(draw_size(random, 6));
    for (int64_t& load : loads) load = draw_size(random, draw % 12) - draw % 2;
    const int64_t tokens = std::accumulate(loads.begin(), loads.end(), int64_t{1});
    const int64_t rows = round_up(draw_size(random, 13), draw % 7 < 3 ? kBusyRows : 1);
    const GemmParams params = product(kKinds.at(draw % kKinds.size()), tokens, rows, draw_size(random, 14));
    const Grouping grouping = choose_grouping(tokens, std::ssize(loads), params, params);
    expect_room(grouping, loads);
    const Plan plan = plan_experts(params, kH100, grouping);
    EXPECT_TRUE(plan.shared.stages >= 2 && plan.shared.end <= kH100.shared_bytes) << draw;
    EXPECT_TRUE(grouping.capacity <= plan.variant.tokens() && grouping.capacity % box_tokens(plan.tiles) == 0) << draw;
  }
}

TEST(HopperPlans, NarrowLayersSplitKAndWideOnesDoNot) {
  EXPECT_GT(choose(product(GemmKind::kInt8, 1, 2112, 7168), kH100).split, 1);
  EXPECT_EQ(choose(product(GemmKind::kInt8, 1, 34816, 5120), kH100).split, 1);
}

TEST(HopperPlans, BlockScalesPutLongPromptsOnTheLeft) {
  GemmParams params = product(GemmKind::kFp8Block, 4096, 4096, 4096);
  EXPECT_TRUE(choose(params, kH100).tokens_left);
  params.b.scale_row_shift = 0;
  EXPECT_FALSE(choose(params, kH100).tokens_left) << "those kernels cannot read a scale for each row";
}

TEST(HopperPlans, DivisorAgreesWithDivision) {
  std::mt19937 random(2);
  for (int draw = 0; draw < 100000; ++draw) {
    const auto value = static_cast<int>(draw_size(random, 30));
    const int multiple = static_cast<int>(draw_size(random, 30)) / value * value;
    for (const int number : {multiple, multiple + (value - 1), INT32_MAX}) {
      ASSERT_EQ(FastDivmod(value).divide(number), number / value) << number << " / " << value;
    }
  }
}

}  // namespace
}  // namespace narrows::sm90
