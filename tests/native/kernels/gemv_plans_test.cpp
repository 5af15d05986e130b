// The GEMV's plans, for one card of each architecture.
#include <gtest/gtest.h>

#include <algorithm>

#include "kernels/gemm/gemv/plan.h"
#include "support/gemm_plans.h"

namespace narrows::gemm::gemv {
namespace {

using test::draw_size;

void expect_to_fit(const GemmParams& params, const cuda::DeviceProps& gpu, const CtaWork& work, const Plan& plan) {
  const SharedLayout& shared = plan.shared;
  const std::array offsets = {
      shared.stage_scales, shared.stage_bytes, shared.tokens,  shared.token_scales, shared.channel_scales,
      shared.strip_states, shared.reduction,   shared.scratch, shared.end,          gpu.shared_bytes};
  EXPECT_TRUE(std::is_sorted(offsets.begin(), offsets.end()));
  EXPECT_EQ(shared.stage_bytes % 128, 0) << "the swizzle needs aligned stages";
  EXPECT_TRUE(plan.stages >= 2 && plan.stages <= kMaxStages);
  const int64_t warps = ceil_div(work.strips * plan.k_blocks.value(), plan.warp_k_blocks.value());
  EXPECT_LE(warps, kWarps);
  EXPECT_LE(warps * kStripRows * kBlockK * traits_of(params.b.format).weight_bits / 8, shared.stage_scales);
  EXPECT_TRUE(work.may_split_k || plan.warp_k_blocks.value() % plan.k_blocks.value() == 0);
  EXPECT_LE(work.tokens << plan.token_warp_shift, kWarps);
  EXPECT_LE(plan.group_chunks, 32U) << "each has a lane";
}

TEST(GemvPlans, EveryPlanFitsItsGpu) {
  std::mt19937 random(1);
  for (const auto& [name, gpu] : cuda::kNamedGpus) {
    for (int draw = 0; draw < 400; ++draw) {
      SCOPED_TRACE(testing::Message() << name << ", draw " << draw);
      const auto tokens = static_cast<int>(draw_size(random, 4));
      GemmParams params =
          test::make_gemm(static_cast<WeightFormat>(draw % kWeightFormatCount), tokens, 16, 16 * draw_size(random, 12));
      params.quantizes_a = !params.a_is_float && draw % 5 < 2;
      const CtaWork work = {.strips = static_cast<int>(draw_size(random, 5)),
                            .tokens = tokens,
                            .strip_tokens = draw % 7 < 4 ? tokens : 1,
                            .may_split_k = draw % 7 < 5,
                            .warps_in_step = draw % 7 == 6 ? 4 : 1};
      if (const std::optional<Plan> plan = make_plan(params, gpu, work)) {
        expect_to_fit(params, gpu, work, *plan);
      } else {
        EXPECT_TRUE(tokens > 1 || params.k > 4096) << "one token of a usual size always fits";
      }
    }
  }
}

TEST(GemvPlans, APartitionCoversEachUnitOnce) {
  for (const int parts : {1, 7, 132}) {
    for (const int units : {0, 1, 131, 132, 1000}) {
      int next = 0;
      for (int part = 0; part < parts; ++part) {
        const Partition::Range range = Partition{FastDivmod(parts)}.range(units, part);
        EXPECT_TRUE(range.first == next && range.count <= ceil_div(units, parts));
        next += range.count;
      }
      EXPECT_EQ(next, units);
    }
  }
}

}  // namespace
}  // namespace narrows::gemm::gemv
