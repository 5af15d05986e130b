// moe_route and fused_moe against their references.
#include <cmath>
#include <span>

#include "core/portable.h"
#include "runtime/device_call.h"
#include "support/forced.h"
#include "support/layers.h"

namespace narrows::test {
namespace {

class Moe : public TargetTest {
 protected:
  /// From `low` to high - 1.
  static Tensor random_ids(const Shape& shape, float low, float high) {
    Tensor ids = random_floats(DType::kFloat32, shape, low, high);
    for (float& id : std::span(static_cast<float*>(ids.data), ids.numel())) {
      id = bits_as<float>(static_cast<int32_t>(std::floor(id)));
    }
    ids.dtype = DType::kInt32;
    return ids;
  }

  static void check_routing(MoeRouteArguments host, Placement placement) {
    const Shape shape = {host.logits.shape[0], host.top_k};
    host.topk_weights = host_tensor(DType::kFloat32, shape);
    host.topk_ids = host_tensor(DType::kInt32, shape);
    const ForcedKernel forced[] = {{"moe_route", "reference"}};
    moe_route({.allocate = {}, .gemm_backend = {}, .forced_kernels = forced}, host);
    MoeRouteArguments placed = host;
    placed.logits = upload(host.logits, placement);
    for (auto* tensor : {&placed.bias, &placed.image_bias, &placed.image_mask, &placed.token_ids, &placed.hash_table}) {
      if (*tensor) *tensor = upload(**tensor);
    }
    placed.topk_weights = poisoned(DType::kFloat32, shape);
    placed.topk_ids = poisoned(DType::kInt32, shape);
    moe_route(context(), placed);
    EXPECT_TRUE(same_bits(placed.topk_ids, host.topk_ids));
    EXPECT_TRUE(close_to(placed.topk_weights, host.topk_weights, 1e-5F));
  }

  /// `sizes` are the tokens, the experts, and the hidden and intermediate sizes.
  static void check_experts(const WeightKind& kind, const Shape& sizes, DType dtype, Placement placement,
                            const Context& with = context(), bool with_options = false) {
    const auto group = larger<int64_t>(kind.group_size, 1);
    const int64_t hidden = round_up(sizes[2], group);
    const int64_t intermediate = round_up(sizes[3], group);
    const auto [gate_up, placed_gate_up] = random_experts(kind, {sizes[1], 2 * intermediate, hidden});
    const auto [down, placed_down] = random_experts(kind, {sizes[1], hidden, intermediate});
    const Tensor x = random_floats(dtype, {sizes[0], hidden});
    const Tensor weights = random_floats(dtype, {sizes[0], 3});
    const Tensor ids = random_ids(weights.shape, -1, static_cast<float>(sizes[1] + 1));
    const Tensor want = host_tensor(dtype, x.shape);
    Context reference = context();
    // The scalar kernel would take seconds on the GPU's large cases. The CPU's fast ones are checked against it.
    reference.gemm_backend = sizes[0] < 50 ? GemmBackend::kReference : GemmBackend::kNative;
    const Tensor got = poisoned(dtype, x.shape);
    FusedMoeArguments host = {x, gate_up, down, weights, ids, 10.0F, want};
    FusedMoeArguments placed = {upload(x, placement), placed_gate_up, placed_down, upload(weights),
                                upload(ids),          10.0F,          got};
    if (with_options) {
      placed.activation = host.activation = Activation::kGelu;
      placed.weights_on_input = host.weights_on_input = true;
      placed.gate_up_bias = upload(*(host.gate_up_bias = random_floats(dtype, {sizes[1], 2 * intermediate})));
      placed.down_bias = upload(*(host.down_bias = random_floats(DType::kFloat32, {sizes[1], hidden})));
    }
    fused_moe(reference, host);
    fused_moe(with, placed);
    EXPECT_TRUE(close_to(got, DeviceCall(context(), {}).contiguous(want, DType::kFloat32), 5e-2F)) << kind.name;
  }

  /// On the host, and on the target.
  static std::pair<QuantizedWeight, QuantizedWeight> random_experts(const WeightKind& kind, const Shape& shape) {
    std::vector<QuantizedWeight> host;
    std::vector<QuantizedWeight> placed;
    for (int64_t expert = 0; expert < shape[0]; ++expert) {
      const WeightParts parts = random_parts(kind, shape[1], shape[2]);
      host.push_back(pack_weight(context(), parts));
      placed.push_back(pack_weight(context(), upload(parts)));
    }
    return {stack_weights(context(), host), stack_weights(context(), placed)};
  }
};

TEST_P(Moe, RoutesAsTheReferenceDoes) {
  for (const int64_t experts : {6, 48, 390, 2048}) {
    for (int draw = 0; draw < 9; ++draw) {
      MoeRouteArguments arguments;
      arguments.logits = random_floats(kFloatTypes[draw % 3], {5, experts}, -6, 6);
      arguments.scoring = static_cast<Scoring>(draw / 3);
      arguments.top_k = smaller<int64_t>(experts / 2, 32);
      arguments.num_groups = 1 + draw % 2;
      arguments.bias = random_floats(DType::kFloat32, {experts});
      if (draw % 4 == 0) {
        arguments.token_ids = random_ids({5}, -1, 5);
        arguments.hash_table = random_ids({4, arguments.top_k}, -1, static_cast<float>(experts + 1));
      }
      check_routing(arguments, kPlacements[draw / 2 % 3]);
    }
  }
}

TEST_P(Moe, ExpertsAgreeWithTheReference) {
  for (const WeightKind& kind : kWeightKinds) {
    if (kind.scheme == Scheme::kW8A8Static) continue;
    check_experts(kind, {9, 4, 136, 72}, DType::kBFloat16, kPlacements[0]);
    check_experts(kind, {5, 3, 37, 19}, DType::kFloat32, kPlacements[2]);
  }
}

TEST_P(Moe, ExpertsTakeEveryTypeAlignedOrNot) {
  Context reference = context();
  reference.gemm_backend = GemmBackend::kReference;
  check_experts(kWeightKinds[0], {2, 1, 8, 8}, DType::kFloat32, {}, reference);
  for (const DType dtype : kFloatTypes) {
    for (const WeightKind& kind : {kWeightKinds[0], kWeightKinds[9], kWeightKinds[10]}) {
      check_experts(kind, {9, 1, 64, 64}, dtype, {});
      check_experts(kind, {2, 1, 37, 19}, dtype, {});
      check_experts(kind, {9, 2, 64, 64}, dtype, {}, context(), true);
      check_experts(kind, {3, 2, 37, 19}, dtype, {}, context(), true);
    }
  }
}

TEST_P(Moe, BatchedExpertsAgreeWithTheReference) {
  const auto [gate_up, placed_gate_up] = random_experts(kWeightKinds[0], {3, 128, 72});
  const auto [down, placed_down] = random_experts(kWeightKinds[0], {3, 72, 64});
  const Tensor x = random_floats(DType::kFloat32, {3, 5, 72});
  const Tensor counts = random_ids({3}, -1, 7);
  // The rows past an expert's count keep these values.
  const Tensor want = random_floats(x.dtype, x.shape);
  const Tensor got = upload(want);
  batched_moe(Forced(context(), "batched_moe"), {x, gate_up, down, counts, want});
  batched_moe(context(), {upload(x), placed_gate_up, placed_down, upload(counts), got});
  EXPECT_TRUE(close_to(got, want, 5e-2F));
}

NARROWS_TEST_ON(Moe, all_targets());

using GpuMoe = Moe;

TEST_P(GpuMoe, Gemv) {
  const Forced gemv(context(), "fused_moe", "cuda_gemv");
  for (const WeightKind& kind : kWeightKinds) {
    if (kind.scheme == Scheme::kW8A8Static) continue;
    check_experts(kind, {1, 3, 1168, 80}, DType::kBFloat16, {}, gemv);
    check_experts(kind, {5, 2, 144, 64}, DType::kFloat16, {}, gemv, true);
  }
}

NARROWS_TEST_ON(GpuMoe, gpu_targets());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(GpuMoe);

using Sm80Moe = Moe;

TEST_P(Sm80Moe, EveryCapacity) {
  const Forced sm80(context(), "fused_moe", "sm80");
  for (const WeightKind& kind : kWeightKinds) {
    if (kind.scheme == Scheme::kW8A8Static) continue;
    for (const int64_t tokens : {3, 30, 70, 170, 500}) {
      check_experts(kind, {tokens, 3, 264, 136}, tokens == 70 ? DType::kFloat16 : DType::kBFloat16,
                    kPlacements[tokens % 3], sm80);
    }
  }
}

NARROWS_TEST_ON(Sm80Moe, sm80_targets());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Sm80Moe);

using HopperMoe = Moe;

TEST_P(HopperMoe, LargeTokenTiles) {
  for (const WeightKind& kind : kWeightKinds) {
    if (kind.scheme != Scheme::kW8A8Static) check_experts(kind, {60, 1, 72, 64}, DType::kBFloat16, {});
  }
}

TEST_P(HopperMoe, ManyTokenTiles) {
  for (const WeightKind& kind : kWeightKinds) {
    if (kind.scheme == Scheme::kW8A8Static) continue;
    check_experts(kind, {400, 3, 264, 136}, DType::kBFloat16, kPlacements[1]);
    check_experts(kind, {100, 3, 200, 192}, DType::kBFloat16, kPlacements[0]);
  }
}

TEST_P(HopperMoe, SortedTokens) {
  check_experts(kWeightKinds[2], {60, 1, 136, 512}, DType::kBFloat16, {});
  check_experts(kWeightKinds[10], {60, 1, 136, 1024}, DType::kFloat16, {});
}

TEST_P(HopperMoe, UnswappedTiles) {
  for (const WeightKind& kind : kWeightKinds) {
    if (kind.scheme != Scheme::kFp8Block) continue;
    check_experts(kind, {330, 3, 512, 256}, DType::kBFloat16, kPlacements[0]);
    check_experts(kind, {230, 3, 256, 128}, DType::kFloat16, kPlacements[1]);
  }
}

NARROWS_TEST_ON(HopperMoe, sm90_targets());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(HopperMoe);

}  // namespace
}  // namespace narrows::test
