// Experts in host memory: the CPU's kernels on the GPU's layouts, the choice of its share, and both devices together.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "formats/weight_layout.h"
#include "narrows/detail/offloaded_moe.h"
#include "ops/moe/experts/kernels.h"
#include "ops/moe/offload/cpu_share.h"
#include "support/gpu/memory.h"
#include "support/layers.h"

namespace narrows::test {
namespace {

constexpr int64_t kExperts = 3;
constexpr int64_t kTopK = 2;

QuantizedWeight random_experts(const Context& context, const WeightKind& kind, int64_t n, int64_t k) {
  std::vector<QuantizedWeight> experts;
  for (int64_t expert = 0; expert < kExperts; ++expert)
    experts.push_back(pack_weight(context, random_parts(kind, n, k)));
  return stack_weights(context, experts);
}

void copy_element(const PackedMatrix& from, const PackedMatrix& to, int64_t n, int64_t k) {
  const int shift = (k & to.nibble_distance()) != 0 ? 4 : 0;
  const_cast<uint8_t*>(to.codes)[to.code_offset(n, k)] |=
      to.has_nibbles() ? ((from.code(n, k) + to.code_bias()) & 15) << shift : from.code(n, k) ^ to.flip();
  if (to.group_size == 0) return;
  const auto old = from.group_offsets(n, k / to.group_size);
  const auto moved = to.group_offsets(n, k / to.group_size);
  std::memcpy(const_cast<uint8_t*>(to.group_byte(moved.scale)), from.group_byte(old.scale),
              scale_bytes(to.group_scale_type));
  if (to.has_zero_points) *const_cast<uint8_t*>(to.group_byte(moved.zero_point)) = *from.group_byte(old.zero_point);
}

/// What kernels read of a CPU's weight, in the GPU's layout and in host memory, which is pinned if `is_for_gpu`.
QuantizedWeight in_gpu_layout(const QuantizedWeight& weight, bool is_for_gpu) {
  const WeightLayout layout = WeightLayout::of(weight);
  Tensor storage = host_tensor(DType::kUInt8, {layout.storage_bytes(DeviceType::kCuda)});
  if constexpr (kBuiltWithCuda) {
    if (is_for_gpu) storage.data = (storage.owner = allocate_pinned(storage.numel())).get();
  }
  std::memset(storage.data, 0, storage.numel());
  storage.device = {DeviceType::kCuda, 0};
  for (int64_t expert = 0; expert < kExperts; ++expert) {
    const PackedMatrix from = layout.matrix(weight.storage(), expert);
    const PackedMatrix to = layout.matrix(storage, expert);
    std::copy_n(from.scale, layout.scale_shape().product(), const_cast<float*>(to.scale));
    for (int64_t n = 0; n < layout.rows; ++n) {
      for (int64_t k = 0; k < layout.stored_columns; ++k) copy_element(from, to, n, k);
    }
  }
  return layout.weight(storage);
}

/// With its result in `out`. Neither N is a multiple of a tile unless the groups make it one.
FusedMoeArguments random_call(const Context& context, const WeightKind& kind, int64_t tokens) {
  const auto group = larger<int64_t>(kind.group_size, 1);
  const int64_t hidden = round_up(279, group);
  const int64_t intermediate = round_up(70, group);
  const Tensor ids = host_tensor(DType::kInt32, {tokens, kTopK});
  for (int64_t i = 0; i < ids.numel(); ++i) static_cast<int32_t*>(ids.data)[i] = static_cast<int32_t>(i % kExperts);
  FusedMoeArguments arguments = {random_floats(DType::kFloat32, {tokens, hidden}),
                                 random_experts(context, kind, 2 * intermediate, hidden),
                                 random_experts(context, kind, hidden, intermediate),
                                 random_floats(DType::kFloat32, ids.shape),
                                 ids,
                                 10.0F,
                                 host_tensor(DType::kFloat32, {tokens, hidden})};
  arguments.down_bias = random_floats(DType::kFloat32, {kExperts, hidden});
  fused_moe(context, arguments);
  return arguments;
}

class GpuLayouts : public TargetTest {};

TEST_P(GpuLayouts, GiveTheCpuTheBitsOfItsOwn) {
  int64_t tokens = 1;
  for (const WeightKind& kind : kWeightKinds) {
    if (kind.scheme == Scheme::kW8A8Static) continue;
    const FusedMoeArguments arguments = random_call(context(), kind, tokens = 15 - tokens);
    const DeviceCall call(context(), {});
    Inputs inputs(call);
    MoeParams params = fused_moe_params(arguments, check_fused_moe(arguments).params, inputs);
    const Tensor got = poisoned(DType::kFloat32, arguments.out.shape);
    params.out = got.data;
    fused_moe_cpu(call, {arguments.x, std::nullopt, in_gpu_layout(arguments.w_gate_up, false),
                         in_gpu_layout(arguments.w_down, false), params});
    EXPECT_TRUE(same_bits(got, arguments.out)) << kind.name;
  }
}

NARROWS_TEST_ON(GpuLayouts, cpu_targets());

class OffloadedMoe : public TargetTest {};

TEST_P(OffloadedMoe, AnyShareAgreesWithTheCpu) {
  const FusedMoeArguments host = random_call(context(), kWeightKinds[4], 5);
  FusedMoeArguments placed = {upload(host.x, kPlacements[2]),
                              in_gpu_layout(host.w_gate_up, true),
                              in_gpu_layout(host.w_down, true),
                              upload(host.topk_weights),
                              upload(host.topk_ids),
                              host.swiglu_limit,
                              {}};
  placed.down_bias = upload(*host.down_bias);
  for (const char* share : {"0", "0.5", "1", ""}) {
    setenv("NARROWS_CPU_SHARE", share, 1);
    placed.out = poisoned(DType::kFloat32, host.out.shape);
    detail::offloaded_moe(context(), placed);
    EXPECT_TRUE(*share == '1' ? same_bits(placed.out, host.out) : close_to(placed.out, host.out, 5e-2F)) << share;
  }
}

NARROWS_TEST_ON(OffloadedMoe, gpu_targets());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(OffloadedMoe);

TEST(CpuShare, IsTheFastest) {
  const auto best = [](int64_t experts, double link, double cpu, double handover) {
    return moe::find_cpu_share(
        experts, [=](float share) { return share == 0 ? link : std::max((1 - share) * link, handover + share * cpu); });
  };
  EXPECT_FLOAT_EQ(best(6, 1700, 1100, 50), 4.0F / 6);
  EXPECT_FLOAT_EQ(best(200, 1000, 9000, 0), 0.1F);
  EXPECT_EQ(best(1, 1000, 500, 50), 1);
  EXPECT_EQ(best(8, 9000, 500, 50), 1);
  EXPECT_EQ(best(6, 100, 10, 96), 0);
}

}  // namespace
}  // namespace narrows::test
