// Random linear layers of every kind, and what the reference kernel makes of them.
#pragma once

#include <cstdint>
#include <string_view>

#include "support/harness.h"

namespace narrows::test {

struct WeightKind {
  std::string_view name;
  Scheme scheme;
  int64_t group_size = 0;
  bool float_groups = false;
};

inline constexpr WeightKind kWeightKinds[] = {
    {"w8a8_dynamic", Scheme::kW8A8Dynamic},
    {"w8a8_static", Scheme::kW8A8Static},
    {"w4a8 per channel", Scheme::kW4A8Dynamic},
    {"w4a8 in integer groups of 32", Scheme::kW4A8Dynamic, 32},
    {"w4a8 in integer groups of 128", Scheme::kW4A8Dynamic, 128},
    {"w4a8 in float groups of 64", Scheme::kW4A8Dynamic, 64, true},
    {"w4a8 in float groups of 256", Scheme::kW4A8Dynamic, 256, true},
    {"fp8_per_tensor", Scheme::kFp8PerTensor},
    {"fp8_per_channel", Scheme::kFp8PerChannel},
    {"fp8_block", Scheme::kFp8Block},
};

/// On the host. `k` is rounded up to a whole number of groups.
WeightParts random_parts(const WeightKind& kind, int64_t n, int64_t k);

/// The share of the largest result by which a kernel may differ from the reference. Integer sums are exact, float sums
/// round in another order, and Hopper's FP8 tensor cores keep fewer bits.
float allowed_share(bool float_sums, bool fp8, Device device);

class LayerTest : public TargetTest {
 protected:
  struct Layer {
    LinearArguments arguments;  // On the target, without an output.
    Tensor want;
    float share;

    /// Runs `linear` into fresh, poisoned memory.
    [[nodiscard]] Tensor run(DType out_dtype, const Context& with = context()) const;
    [[nodiscard]] testing::AssertionResult is_right(DType out_dtype) const;
  };

  static Layer random_layer(const WeightKind& kind, const Shape& mnk, DType dtype, Placement placement = {});
};

}  // namespace narrows::test
