// The arithmetic that divides a GEMM among the GPU's CTAs and threads. None of it needs a GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "core/fast_divmod.h"
#include "cuda/accumulator_layout.h"
#include "kernels/gemm/prefetch.h"
#include "kernels/gemm/sm90/grouped/plan.h"
#include "support/gemm_plans.h"

namespace narrows::gemm::sm90 {
namespace {

using test::covers_each_k_block_once;
using test::draw_size;
using test::make_gemm;

constexpr cuda::DeviceProps kH100 = {.sm_count = 132, .shared_bytes = 232448, .compute_capability = 90};

/// The formats with tiles in that list of their policy.
std::vector<WeightFormat> formats_with(std::span<const CompiledTile> FormatPolicy::*tiles) {
  std::vector<WeightFormat> formats;
  for (size_t index = 0; index < kPolicies.size(); ++index) {
    if (!(kPolicies.at(index).*tiles).empty()) formats.push_back(static_cast<WeightFormat>(index));
  }
  return formats;
}

void expect_sound_plan(const GemmParams& params, const cuda::DeviceProps& gpu) {
  SCOPED_TRACE(testing::Message() << params.m << " x " << params.n << " x " << params.k);
  const Plan plan = make_plan(params, gpu, choose_tile_config(params, gpu)).value_or(Plan());
  const SharedLayout& shared = plan.shared;
  ASSERT_GE(shared.stages, 2);
  EXPECT_LE(shared.end, gpu.shared_bytes);
  EXPECT_EQ((shared.stage_bytes | shared.staging) % 512, 0) << "swizzled boxes need aligned buffers";
  EXPECT_EQ((shared.scales | shared.scale_bytes | shared.epilogue_scales | shared.barriers) % 16, 0);
  EXPECT_TRUE(covers_each_k_block_once(params, plan.scheduler));
}

TEST(HopperPlans, EveryGemmGetsASoundPlan) {
  const std::vector<WeightFormat> formats = formats_with(&FormatPolicy::dense);
  std::mt19937 random(1);
  for (int draw = 0; draw < 2000; ++draw) {
    const int64_t rows = draw_size(random, 13) * (draw % 2 == 0 ? 8 : 1);
    GemmParams params =
        make_gemm(formats.at(draw % formats.size()), draw_size(random, 14), rows, draw_size(random, 16));
    params.is_chained = draw % 5 == 0;
    params.b_is_packed = draw % 11 < 8;
    params.batch_invariant = draw % 13 == 0;
    if (draw % 7 == 0) params.out_dtype = DType::kFloat32;
    // The PCIe card and a MIG instance have fewer SMs.
    expect_sound_plan(params, {std::array{132, 114, 16}.at(draw % 3), kH100.shared_bytes});
  }
}

TEST(HopperPlans, StreamKCoversEachKBlockOnce) {
  std::mt19937 random(3);
  for (int draw = 0; draw < 1000; ++draw) {
    const GemmParams params =
        make_gemm(WeightFormat::kInt4F16, draw_size(random, 9), draw_size(random, 16), draw_size(random, 16));
    const int ctas_per_sm = 1 + draw % 2;
    const Plan plan =
        make_plan(params, kH100, {.block_n = 32, .stream_k = true, .ctas_per_sm = ctas_per_sm}).value_or(Plan());
    ASSERT_GT(plan.scheduler.stream_k, 0) << draw;
    EXPECT_TRUE(covers_each_k_block_once(params, plan.scheduler)) << draw;
    EXPECT_LE(plan.scheduler.clusters, kH100.sm_count * ctas_per_sm);
  }
}

TEST(HopperPlans, APrefetchStaysInsideItsKPartition) {
  std::mt19937 random(2);
  for (int draw = 0; draw < 2000; ++draw) {
    const GemmParams params = make_gemm(WeightFormat::kInt8, 1, draw_size(random, 17), draw_size(random, 16));
    const int partitions = 1 + draw % 8;
    const WeightPrefetch prefetch = prefetch_first_k_blocks(params, params.n, partitions, 4 << 20, 33);
    EXPECT_LE(prefetch.lines, ceil_div(params.k, kBlockK) / partitions);
    EXPECT_LE(int64_t{prefetch.rows} * partitions * prefetch.lines * WeightPrefetch::kLineBytes, 8 << 20);
    EXPECT_EQ(prefetch.ctas == 0, prefetch.lines == 0);
  }
}

TEST(HopperPlans, OnlyCompiledTilesGetAPlan) {
  const GemmParams params = make_gemm(WeightFormat::kInt4, 512, 4096, 4096);
  EXPECT_TRUE(make_plan(params, kH100, {.block_n = 128}));
  EXPECT_FALSE(make_plan(params, kH100, {.block_n = 48}));
  EXPECT_FALSE(make_plan(params, kH100, {.block_n = 128, .swap_ab = false}));
}

/// Any routing fits the tile list and the rows.
void expect_room(const ExpertTiling& tiling, const std::vector<int64_t>& loads) {
  int64_t tiles = 0;
  int64_t tokens = 0;
  for (const int64_t load : loads) {
    tiles += ceil_div(load, tiling.capacity);
    tokens += round_up(load, kTokenAlignment);
  }
  EXPECT_LE(tiles, tiling.tiles);
  EXPECT_LE(tokens, tiling.tokens);
}

TEST(HopperPlans, EveryLoadOfExpertsGetsASoundPlan) {
  const std::vector<WeightFormat> formats = formats_with(&FormatPolicy::grouped);
  std::mt19937 random(4);
  for (int draw = 0; draw < 1000; ++draw) {
    std::vector<int64_t> loads(draw_size(random, 6));
    for (int64_t& load : loads) load = draw_size(random, draw % 12) - draw % 2;
    const int64_t tokens = std::accumulate(loads.begin(), loads.end(), int64_t{1});
    const int64_t rows = round_up(draw_size(random, 13), draw % 7 < 3 ? 256 : 1);
    const GemmParams params = make_gemm(formats.at(draw % formats.size()), tokens, rows, draw_size(random, 14));
    const ExpertTiling tiling = choose_tiling(tokens, tokens, std::ssize(loads), params, params);
    expect_room(tiling, loads);
    const Plan plan = plan_grouped(params, kH100, tiling);
    EXPECT_TRUE(plan.shared.stages >= 2 && plan.shared.end <= kH100.shared_bytes) << draw;
    EXPECT_LE(tiling.capacity, configure(plan.kernel).tokens()) << draw;
    EXPECT_EQ(tiling.capacity % box_tokens(plan.scheduler), 0) << draw;
  }
}

TEST(Interleaving, FillsEachPlaceOnceAndSpreadsTheLightTiles) {
  for (const uint32_t heavy : {0, 1, 7, 100, UINT16_MAX, UINT16_MAX + 1}) {
    for (const uint32_t light : {0, 1, 7, 33, 4096, UINT16_MAX}) {
      const Interleaving interleaving = {heavy, light};
      std::vector<uint32_t> places(heavy + light);
      for (uint32_t tile = 0; tile < places.size(); ++tile) places[tile] = interleaving(tile);
      EXPECT_TRUE(std::is_sorted(places.begin(), places.begin() + heavy));
      std::sort(places.begin(), places.end());
      for (uint32_t place = 0; place < places.size(); ++place) ASSERT_EQ(places[place], place) << heavy << " " << light;
    }
  }
  const Interleaving two_to_one = {6, 3};
  EXPECT_EQ((std::vector{two_to_one(6), two_to_one(7), two_to_one(8)}), (std::vector<uint32_t>{2, 5, 8}));
}

TEST(HopperPlans, TwoTilesOfTokensShareTheirWeights) {
  for (const int64_t m : {160, 256}) {
    EXPECT_EQ(choose_tile_config(make_gemm(WeightFormat::kInt8, m, 5120, 8192), kH100).multicast, 2) << m;
  }
}

TEST(HopperPlans, AFewTokensTakeOneTileWhereTheNextIsMuchWider) {
  EXPECT_EQ(choose_tile_config(make_gemm(WeightFormat::kInt8F16, 32, 10240, 5120), kH100).block_n, 64);
}

TEST(HopperPlans, EightBitWeightsUseAllStagesOnlyInAPdlChain) {
  GemmParams params = make_gemm(WeightFormat::kInt8, 16, 34816, 5120);
  params.b_is_packed = true;
  const auto shared = [&] {
    return make_plan(params, kH100, choose_tile_config(params, kH100)).value_or(Plan()).shared;
  };
  EXPECT_EQ(shared().stages, kShallowStages);
  EXPECT_GT(shared().end, kH100.shared_bytes_for(2)) << "a second CTA would land on its SM";
  params.has_quantized_input = true;
  EXPECT_GT(shared().stages, kShallowStages);
}

TEST(HopperPlans, NarrowLayersSplitKAndWideOnesDoNot) {
  EXPECT_GT(choose_tile_config(make_gemm(WeightFormat::kInt8, 1, 2112, 7168), kH100).split_k, 1);
  EXPECT_EQ(choose_tile_config(make_gemm(WeightFormat::kInt8, 1, 34816, 5120), kH100).split_k, 1);
}

TEST(HopperPlans, StreamKFillsTheGpuUnlessBitsMustNotDependOnTheBatch) {
  GemmParams params = make_gemm(WeightFormat::kInt4F16, 16, 10240, 5120);
  EXPECT_TRUE(choose_tile_config(params, kH100).stream_k);
  params.batch_invariant = true;
  EXPECT_FALSE(choose_tile_config(params, kH100).stream_k);
}

TEST(HopperPlans, BlockScaledPrefillIsUnswapped) {
  GemmParams params = make_gemm(WeightFormat::kFp8Block, 4096, 4096, 4096);
  EXPECT_FALSE(choose_tile_config(params, kH100).swap_ab);
  params.b.scale_row_shift = 0;
  EXPECT_TRUE(choose_tile_config(params, kH100).swap_ab) << "unswapped kernels cannot read a scale for each row";
}

TEST(FastDivmod, AgreesWithDivision) {
  std::mt19937 random(2);
  for (int draw = 0; draw < 100000; ++draw) {
    const auto value = static_cast<int>(draw_size(random, 30));
    const int multiple = static_cast<int>(draw_size(random, 30)) / value * value;
    for (const int number : {multiple, multiple + (value - 1), INT32_MAX}) {
      ASSERT_EQ(FastDivmod(value).divide(number), number / value) << number << " / " << value;
    }
  }
}

TEST(AccumulatorLayout, IsThatOfThePtxManual) {
  // Thread 37 of a warpgroup is lane 5 of warp 1, and its register d6 is at row 25 and column 10.
  EXPECT_EQ(cuda::accumulator_row(1, 5, 6), 25);
  EXPECT_EQ(cuda::accumulator_column(5, 6), 10);
  constexpr int kN = 32;
  std::set<int> elements;
  for (int thread = 0; thread < 128; ++thread) {
    for (int index = 0; index < kN / 2; ++index) {
      const int column = cuda::accumulator_column(thread % 32, index);
      ASSERT_LT(column, kN);
      elements.insert(cuda::accumulator_row(thread / 32, thread % 32, index) * kN + column);
    }
  }
  EXPECT_EQ(elements.size(), 64 * kN);
  EXPECT_EQ(*elements.rbegin(), 64 * kN - 1);
}

}  // namespace
}  // namespace narrows::gemm::sm90
