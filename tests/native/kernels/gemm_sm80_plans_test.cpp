// The mma.sync GEMM's plans, for one card of each architecture.
#include <gtest/gtest.h>

#include <tuple>

#include "kernels/gemm/sm80/plan.h"
#include "support/gemm_plans.h"

namespace narrows::gemm::sm80 {
namespace {

using test::draw_size;
using test::make_gemm;

WeightFormat format_of(int draw) { return static_cast<WeightFormat>(draw % kWeightFormatCount); }

/// The build fails if a kernel spills, or needs more registers than its launch bounds allow for max_ctas_per_sm.
void expect_to_fit(const GemmParams& params, const cuda::DeviceProps& gpu, const Plan& plan) {
  const KernelConfig config = configure(params.b.format, plan.shape);
  const auto resident = static_cast<int>(ceil_div(plan.scheduler.clusters, gpu.sm_count));
  EXPECT_TRUE(config.is_compiled());
  EXPECT_LE(resident, config.max_ctas_per_sm());
  EXPECT_LE(plan.shared_bytes, gpu.shared_bytes_for(resident));
  EXPECT_GE(plan.stages, 2);
  EXPECT_LE(plan.stages, config.max_stages());
  EXPECT_LT(plan.early_stages, plan.stages);
  EXPECT_EQ(plan.stage_bytes % kRowBytes, 0) << "the swizzle needs aligned stages";
}

void expect_the_same_tiles_one_at_a_time(const TileScheduler& scheduler) {
  const auto fields = [](const Tile& tile) { return std::tuple(tile.channel, tile.token, tile.k_begin, tile.k_end); };
  for (int cta = 0; cta < scheduler.clusters; ++cta) {
    int index = 0;
    scheduler.for_each_tile<true>(cta, 0, [&](const Tile& tile) {
      const int work = scheduler.work_of(cta, index++);
      ASSERT_TRUE(work >= 0 && fields(scheduler.part_of(work, cta)) == fields(tile));
    });
    ASSERT_EQ(scheduler.work_of(cta, index), -1);
  }
}

TEST(Sm80Plans, EveryGemmFitsEveryGpu) {
  std::mt19937 random(1);
  for (const auto& [name, gpu] : cuda::kNamedGpus) {
    for (int draw = 0; draw < 400; ++draw) {
      GemmParams params =
          make_gemm(format_of(draw), draw_size(random, 13), draw_size(random, 15), draw_size(random, 16));
      SCOPED_TRACE(testing::Message() << name << ": " << params.m << " x " << params.n << " x " << params.k);
      params.b_is_packed = draw % 11 < 8;
      params.batch_invariant = draw % 7 == 0;
      const Plan plan = make_plan(params, gpu, choose_tile_config(params, gpu)).value_or(Plan());
      ASSERT_GT(plan.stages, 0);
      expect_to_fit(params, gpu, plan);
      EXPECT_TRUE(params.b_is_packed || plan.early_stages == 0);
      EXPECT_TRUE(plan.scheduler.stream_k == 0 || !params.batch_invariant || traits_of(params.b.format).is_exact);
      EXPECT_TRUE(test::covers_each_k_block_once(params, plan.scheduler));
      expect_the_same_tiles_one_at_a_time(plan.scheduler);
    }
  }
}

TEST(Sm80Plans, Fp8TensorCoresGetATileThatCanPromote) {
  const GemmParams params = make_gemm(WeightFormat::kFp8, 4096, 8192, 8192);
  for (const auto& [name, gpu] : cuda::kNamedGpus) {
    const KernelConfig config = configure(params.b.format, choose_tile_config(params, gpu).shape);
    EXPECT_EQ(config.has_spare_registers(), name == "l40s" || name == "rtx5090") << name;
  }
}

TEST(Sm80Plans, EveryMixtureFitsEveryGpu) {
  std::mt19937 random(2);
  for (const auto& [name, gpu] : cuda::kNamedGpus) {
    for (int draw = 0; draw < 400; ++draw) {
      SCOPED_TRACE(testing::Message() << name << ", draw " << draw);
      const int64_t tokens = draw_size(random, 17);
      const GemmParams first = make_gemm(format_of(draw), tokens, draw_size(random, 13), draw_size(random, 13));
      const GemmParams second = make_gemm(format_of(draw + draw / 200), tokens, first.k, first.n);
      const ExpertTiling tiling = choose_tiling(gpu, tokens, tokens, draw_size(random, 10), first, second);
      for (const GemmParams& params : {first, second}) {
        const Plan plan = plan_grouped(params, gpu, tiling);
        expect_to_fit(params, gpu, plan);
        EXPECT_EQ(kTileShapes.at(plan.shape).tokens, tiling.capacity);
      }
    }
  }
}

}  // namespace
}  // namespace narrows::gemm::sm80
