// The compressor's kernels against its reference, and on lengths and tables that make no sense.
#include <span>

#include "support/forced.h"
#include "support/harness.h"
#include "support/integers.h"

namespace narrows::test {
namespace {

constexpr int64_t kRequests = 3;
constexpr int64_t kBlocks = 6;

class Compressor : public TargetTest {
 protected:
  /// On the host. Requests start inside a group, at zero and after a missing block, and two rows are padding.
  static CompressKvArguments random_call(int32_t ratio, bool overlap, int64_t columns, DType dtype) {
    const int64_t width = overlap ? 2 * columns : columns;
    CompressKvArguments call;
    call.kv = random_floats(dtype, {5 * ratio + 2, width});
    call.norm_weight = random_floats(DType::kFloat32, {columns});
    call.cu_seqlens_q = integers({kRequests + 1}, {0, 3 * ratio, 4 * ratio, 5 * ratio});
    call.start_positions = integers({kRequests}, {2 * ratio - 1, 0, ratio + 1});
    call.ratio = ratio;
    call.overlap = overlap;
    if (ratio == 1) return call;
    call.gate = random_floats(dtype, call.kv.shape, -4, 4);
    call.state = random_floats(DType::kFloat32, {kBlocks, ratio, 2 * width});
    call.block_table = integers({kRequests, 2}, {5, 0, 1, 2, -1, 3});
    call.position_bias = random_floats(DType::kFloat32, {ratio, width});
    return call;
  }

  static CompressKvArguments uploaded(CompressKvArguments call, Placement placement = {}) {
    call.kv = upload(call.kv, placement);
    for (Tensor* tensor : {&call.norm_weight, &call.cu_seqlens_q, &call.start_positions}) *tensor = upload(*tensor);
    for (auto* tensor : {&call.gate, &call.state, &call.block_table, &call.position_bias}) {
      if (*tensor) *tensor = upload(**tensor);
    }
    return call;
  }

  static CompressedKv results_for(const CompressKvArguments& call) {
    const int64_t rows = std::min(call.kv.shape[0], call.kv.shape[0] / call.ratio + kRequests);
    return {poisoned(DType::kFloat32, {rows, call.norm_weight.numel()}), poisoned(DType::kInt32, {rows}),
            poisoned(DType::kInt32, {rows})};
  }

  static void expect_as_reference(const CompressKvArguments& host, Placement placement = {},
                                  const Context& chosen = context()) {
    const CompressKvArguments ours = uploaded(host, placement);
    const CompressKvArguments plain = uploaded(host);
    const CompressedKv got = results_for(host);
    const CompressedKv want = results_for(host);
    compress_kv(chosen, ours, got);
    compress_kv(Forced(context(), "compress_kv"), plain, want);
    EXPECT_TRUE(close_to(got.latent, download(want.latent), 1e-5F));
    EXPECT_TRUE(same_bits(got.positions, want.positions));
    EXPECT_TRUE(same_bits(got.token_index, want.token_index));
    EXPECT_TRUE(!host.state || same_bits(*ours.state, *plain.state));
  }
};

TEST_P(Compressor, EveryTypeAndPlacementMatchesTheReference) {
  for (const DType dtype : kFloatTypes) {
    for (const Placement placement : kPlacements) {
      expect_as_reference(random_call(1, false, 48, dtype), placement);
      expect_as_reference(random_call(2, false, 48, dtype), placement);
      expect_as_reference(random_call(3, true, 48, dtype), placement);
    }
  }
}

TEST_P(Compressor, EverySplitOfAGroupMatchesTheReference) {
  for (const int32_t ratio : {1, 2, 4, 33}) {
    for (const int64_t columns : {8, 16, 528}) {
      SCOPED_TRACE(testing::Message() << "ratio " << ratio << ", " << columns << " columns");
      expect_as_reference(random_call(ratio, ratio == 4, columns, DType::kFloat32));
    }
  }
}

TEST_P(Compressor, TheKernelsWithoutClustersMatchTheReference) {
  if (!GetParam().device.is_cuda()) GTEST_SKIP();
  const Forced any_gpu(context(), "compress_kv", "cuda");
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    for (const int32_t ratio : {1, 2, 4, 33})
      expect_as_reference(random_call(ratio, ratio == 4, 528, dtype), {}, any_gpu);
  }
}

TEST_P(Compressor, NonsenseStaysInBounds) {
  const std::vector<int32_t> choices = {INT32_MIN, -1, 0, 0, 1, 3, 6, 7, 12, 23, INT32_MAX - 2, INT32_MAX};
  for (int32_t round = 0; round < 60; ++round) {
    const int32_t ratio = 1 + round % 4;
    CompressKvArguments call = random_call(ratio, ratio == 4, round % 5 == 0 ? 8 : 32, DType::kBFloat16);
    call.cu_seqlens_q = drawn_from(choices, {kRequests + 1});
    call.start_positions = drawn_from(choices, {kRequests});
    if (call.block_table) call.block_table = drawn_from(choices, {kRequests, 2});
    const CompressedKv result = results_for(call);
    compress_kv(context(), uploaded(call), result);
    const Tensor rows = download(result.token_index);
    for (const int32_t row : std::span(static_cast<const int32_t*>(rows.data), rows.numel())) {
      EXPECT_TRUE(row >= -1 && row < call.kv.shape[0]) << row;
    }
  }
}

NARROWS_TEST_ON(Compressor, all_targets());

}  // namespace
}  // namespace narrows::test
