// Sparse MLA's kernels against the reference.
#include <algorithm>
#include <numeric>
#include <set>

#include "core/views.h"
#include "ops/sparse_mla/kernels.h"
#include "ops/sparse_mla/sm90/launch.h"
#include "support/harness.h"
#include "support/integers.h"

namespace narrows::test {
namespace {

constexpr int64_t kRows = 4;
constexpr int32_t kPage = 7;
constexpr int32_t kPages = 9;
constexpr int32_t kSlots = kPage * kPages;

/// Indices from -1 to `tokens`, so both ends are out of range.
Tensor random_indices(const Shape& shape, int32_t tokens) {
  std::vector<int32_t> choices(tokens + 2);
  std::iota(choices.begin(), choices.end(), -1);
  return drawn_from(choices, shape);
}

class SparseMla : public TargetTest {
 protected:
  /// A 16-bit cache if `format` is null.
  static Tensor random_cache(const CacheFormat* format, DType dtype, int64_t dims) {
    const Tensor values = random_floats(dtype, {kSlots, dims});
    if (format == nullptr) return upload(reshape(values, {kPages, kPage, dims}));
    std::vector<int32_t> slots(kSlots);
    std::iota(slots.begin(), slots.end(), 0);
    const Tensor cache = host_tensor(DType::kUInt8, {kPages, kPage, format->record().token_bytes});
    WriteCacheArguments rows;
    rows.x = values;
    rows.slot_mapping = integers({kSlots}, slots);
    write_cache({}, rows, {cache, std::nullopt, std::string(format->name)});
    return upload(cache);
  }

  /// Two rows that see all pages, the last one first, and a short sequence with a padding row.
  static SparseMlaArguments paged_call(const CacheFormat* format, int64_t heads, DType dtype = DType::kBFloat16) {
    const int64_t dims = format == nullptr ? kMlaMaxDims : format->record().dims;
    SparseMlaArguments call;
    call.q = upload(random_floats(dtype, {kRows, heads, dims}));
    call.softmax_scale = 0.3F;
    call.sinks = upload(random_floats(DType::kFloat32, {heads}));
    call.lengths.cu_seqlens_q = upload(integers({3}, {0, 2, kRows}));
    call.lengths.q_lens = upload(integers({2}, {2, 1}));
    call.lengths.seq_lens = upload(integers({2}, {kSlots, 5}));
    call.options.compress_ratio = 2;
    call.kv = random_cache(format, dtype, dims);
    call.compressed_kv = random_cache(format, dtype, dims);
    if (format != nullptr) call.kv_format = call.compressed_format = format->name;
    std::vector<int32_t> table(size_t{2} * kPages, -1);
    for (int32_t page = 0; page <= kPages; ++page) table[page] = (2 * kPages - 1 - page) % kPages;
    call.block_table = call.compressed_block_table = upload(integers({2, kPages}, table));
    call.compressed_indices = upload(random_indices({kRows, 10}, kSlots / 2));
    return call;
  }

  static SparseMlaResult results_for(const Tensor& q) {
    return {poisoned(q.dtype, replace_last(q.shape, 1, {kMlaValueDims})),
            poisoned(DType::kFloat32, replace_last(q.shape, 1))};
  }

  static SparseMlaResult run(const SparseMlaArguments& call, const Context& threads = context()) {
    SparseMlaResult result = results_for(call.q);
    sparse_mla(threads, call, result);
    return result;
  }

  /// As float32 on the host, with -1 in place of -inf.
  static Tensor comparable(const Tensor& tensor) {
    const Context context;
    Tensor floats = DeviceCall(context, {}).contiguous(download(tensor), DType::kFloat32);
    auto* values = static_cast<float*>(floats.data);
    std::replace(values, values + floats.numel(), -INFINITY, -1.0F);
    return floats;
  }

  static SparseMlaResult run_reference(const SparseMlaArguments& call) {
    const ForcedKernel reference{"sparse_mla", "reference"};
    Context forced = context();
    forced.forced_kernels = {&reference, 1};
    return run(call, forced);
  }

  static void expect_close(const SparseMlaResult& got, const SparseMlaResult& want) {
    // The reference's own rounding, and that of the probabilities.
    EXPECT_TRUE(close_to(got.out, comparable(want.out), got.out.dtype == DType::kBFloat16 ? 0x1p-7F : 0x1p-10F));
    EXPECT_TRUE(close_to(comparable(got.lse), comparable(want.lse), 1e-5F));
  }

  static void expect_as_reference(const SparseMlaArguments& call) { expect_close(run(call), run_reference(call)); }
};

TEST_P(SparseMla, EveryFormatMatchesTheReference) {
  for (const CacheFormat& format : kCacheFormats) {
    SCOPED_TRACE(format.name);
    expect_as_reference(paged_call(&format, 1));
  }
}

TEST_P(SparseMla, EveryHeadBlockSizeMatchesTheReference) {
  for (const int64_t heads : {8, 13, 33, 81}) {
    SCOPED_TRACE(heads);
    SparseMlaArguments call = paged_call(nullptr, heads, heads == 13 ? DType::kFloat16 : DType::kBFloat16);
    call.options = {.window_left = 1, .compress_ratio = 16};
    expect_as_reference(call);
  }
}

TEST_P(SparseMla, ALongRowHasTheSameBitsOnAnyNumberOfThreads) {
  SparseMlaArguments call;
  call.q = upload(random_floats(DType::kBFloat16, {1, 2, kMlaValueDims}));
  call.kv = random_cache(nullptr, call.q.dtype, kMlaValueDims);
  call.softmax_scale = 0.3F;
  call.indices = upload(random_indices({1, 800}, kSlots));
  expect_as_reference(call);
  for (const int64_t heads : {2, 20, 100}) {
    call.q = upload(random_floats(DType::kBFloat16, {1, heads, kMlaValueDims}));
    const SparseMlaResult alone = run(call, {});
    const SparseMlaResult threaded = run(call);
    EXPECT_TRUE(same_bits(threaded.out, alone.out));
    EXPECT_TRUE(same_bits(threaded.lse, alone.lse));
  }
}

TEST_P(SparseMla, BadValuesStayInBounds) {
  const auto wild = [](const Shape& shape) {
    return upload(drawn_from({INT32_MIN, -1, 0, 1, 2, 3, 4, kPages, kSlots, INT32_MAX}, shape));
  };
  const SparseMlaArguments good = paged_call(nullptr, 1);
  for (int draw = 0; draw < 100; ++draw) {
    SparseMlaArguments call = good;
    call.lengths = {wild({2}), wild({3}), wild({2}), wild({2})};
    call.options.window_left = draw % 5 - 1;
    call.options.window_right = draw % 3 - 1;
    call.block_table = wild({2, 2});
    call.compressed_indices = wild({kRows, 3});
    if (draw % 2 == 0) {
      call.compressed_block_table.reset();
      call.cu_seqlens_compressed = wild({3});
      call.compressed_kv = reshape(call.kv, {kSlots, kMlaMaxDims});
    }
    expect_as_reference(call);

    const Tensor storage = poisoned(DType::kUInt8, {sparse_mla_plan_bytes(call.q.shape)});
    const SparseMlaSources sources{.topk = std::nullopt, .has_compressed_kv = true, .compressed_topk = 3};
    call.plan = sparse_mla_plan(context(), call.q, good.lengths, call.options, sources, storage);
    const Tensor out = comparable(run(call).out);
    EXPECT_TRUE(std::ranges::all_of(std::span(static_cast<const float*>(out.data), out.numel()),
                                    [](float value) { return is_finite(value); }));
  }
}

TEST_P(SparseMla, ADryRunListsTheKernelsAndWritesNothing) {
  const SparseMlaArguments call = paged_call(nullptr, 1);
  KernelQuery query{.op = "sparse_mla", .lists_available = true};
  Context dry = context();
  dry.dry_run = &query;
  EXPECT_TRUE(same_bits(run(call, dry).out, results_for(call.q).out));
  const std::vector<std::string> want{GetParam().device.is_cuda() ? "sm90" : "cpu", "reference"};
  EXPECT_EQ(query.available, want);
}

TEST_P(SparseMla, RefusesResultsThatDoNotFit) {
  const SparseMlaArguments call = paged_call(nullptr, 1);
  const SparseMlaResult good = results_for(call.q);
  EXPECT_TRUE(refuses("sparse_mla: result.lse must be float32, got bfloat16", [&] {
    sparse_mla(context(), call, {good.out, good.out});
  }));
  EXPECT_TRUE(refuses("sparse_mla: result.out must start at a multiple of 16 bytes", [&] {
    sparse_mla(context(), call, {poisoned(good.out.dtype, good.out.shape, {1, 0}), good.lse});
  }));
}

NARROWS_TEST_ON(SparseMla, all_targets());

/// The Hopper kernels under plans that the cost model may never pick.
class HopperSparseMla : public SparseMla {
 protected:
  static SparseMlaResult run_with_plan(const SparseMlaArguments& call, int block_heads, int splits) {
    static std::pair<int, int> forced;
    forced = {block_heads, splits};
    const auto kernel = []([[maybe_unused]] const DeviceCall& on, [[maybe_unused]] const SparseMlaParams& params) {
      if constexpr (NARROWS_WITH_SM90) {
        // So few SMs give each CTA several work items.
        const cuda::DeviceProps gpu{.sm_count = 5, .shared_bytes = on.gpu().shared_bytes};
        mla::sm90::run(on, params, mla::make_plan(params, gpu, forced.first, forced.second));
      }
    };
    SparseMlaResult result = results_for(call.q);
    with_sparse_mla_params(context(), call, result, kernel);
    return result;
  }
};

TEST_P(HopperSparseMla, EveryPlanMatchesTheReference) {
  for (const char* format : {"", "v32_fp8", "v41_fp4"}) {
    SparseMlaArguments call = paged_call(find_cache_format(format), 67);
    call.compressed_indices = upload(random_indices({kRows, 600}, kSlots / 2));
    const SparseMlaResult want = run_reference(call);
    for (const int block_heads : mla::kBlockHeadSizes) {
      for (const int splits : {1, 3, 20}) {
        SCOPED_TRACE(testing::Message() << format << " in head blocks of " << block_heads << ", " << splits
                                        << " splits");
        expect_close(run_with_plan(call, block_heads, splits), want);
      }
    }
  }
}

TEST_P(HopperSparseMla, EveryKernelOnFewTokens) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const SparseMlaArguments call = paged_call(nullptr, 7, dtype);
    const SparseMlaResult want = run_reference(call);
    for (const int block_heads : mla::kBlockHeadSizes) expect_close(run_with_plan(call, block_heads, 2), want);
  }
}

TEST_P(HopperSparseMla, CrossoverOnFewTokens) {
  const SparseMlaArguments call = paged_call(find_cache_format("v32_fp8"), 67);
  expect_close(run_with_plan(call, mla::kMaxBlockHeads, 2), run_reference(call));
}

NARROWS_TEST_ON(HopperSparseMla, sm90_targets());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(HopperSparseMla);

constexpr cuda::DeviceProps kH100 = {.sm_count = 132, .shared_bytes = 232448};

mla::SplitKvPlan plan_for(int64_t rows, int32_t heads, int32_t dims, bool batch_invariant = false) {
  static const int32_t kIndex = 0;
  SparseMlaParams params;
  params.problem = {
      .rows = rows, .heads = heads, .dims = dims, .batch_invariant = batch_invariant, .max_kv_tokens = 2048};
  params.kv.indices = &kIndex;
  return mla::choose_plan(params, kH100);
}

TEST(SplitKvPlan, CoversTheWorkAndFitsAnSm) {
  for (const int64_t rows : {1, 7, 133, 4096}) {
    for (int32_t heads = 1; heads <= kMlaMaxHeads; ++heads) {
      const mla::SplitKvPlan plan = plan_for(rows, heads, heads % 2 == 0 ? kMlaValueDims : kMlaMaxDims);
      EXPECT_EQ(plan.head_blocks.value(), ceil_div(heads, plan.block_heads));
      EXPECT_EQ(plan.items_per_pass, rows * plan.head_blocks.value() * plan.splits_per_pass.value());
      EXPECT_LE(plan.shared.end(), kH100.shared_bytes);
      EXPECT_GE(plan.shared.stages, 2);
    }
  }
}

TEST(SplitKvPlan, ALongRowAmongShortOnesTakesFurtherPassesOnOtherCtas) {
  SparseMlaParams params;
  params.problem = {.rows = 132, .heads = 64, .dims = kMlaValueDims, .max_kv_tokens = kMaxKeys};
  params.kv.block_keys = 1 << 20;
  const mla::SplitKvPlan plan = mla::choose_plan(params, kH100);
  EXPECT_EQ(plan.splits_of(10), 1);
  EXPECT_EQ(plan.splits_of(1000), 4);
  std::set<int> ctas_with_item_5;
  for (int pass = 0; pass < plan.passes; ++pass) {
    for (int cta = 0; cta < plan.blocks; ++cta) {
      if (plan.first_item(cta, pass) == 5) ctas_with_item_5.insert(cta);
    }
  }
  EXPECT_EQ(ctas_with_item_5.size(), 4);
}

TEST(SplitKvPlan, SplitsOnlyFewRowsAndNeverInvariantOnes) {
  EXPECT_GE(plan_for(1, 16, kMlaMaxDims).items_per_pass, 32);
  EXPECT_EQ(plan_for(4096, 128, kMlaMaxDims).max_splits(), 1);
  for (const int64_t rows : {1, 16, 4096}) {
    const mla::SplitKvPlan plan = plan_for(rows, 64, kMlaMaxDims, true);
    EXPECT_EQ(plan.max_splits(), 1);
    EXPECT_EQ(plan.block_heads, 64);
  }
}

}  // namespace
}  // namespace narrows::test
