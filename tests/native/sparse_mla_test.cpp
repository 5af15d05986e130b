// Sparse MLA's kernels against the reference.
#include <algorithm>
#include <numeric>

#include "core/views.h"
#include "harness.h"
#include "integers.h"
#include "ops/sparse_mla/kernels.h"

namespace narrows::test {
namespace {

constexpr int64_t kRows = 4;
constexpr int32_t kPage = 7;
constexpr int32_t kPages = 9;
constexpr int32_t kSlots = kPage * kPages;

/// Indices from -1 to one past the last of `entries`.
Tensor random_indices(const Shape& shape, int32_t entries) {
  std::vector<int32_t> choices(entries + 2);
  std::iota(choices.begin(), choices.end(), -1);
  return drawn_from(choices, shape);
}

class SparseMla : public TargetTest {
 protected:
  /// Plain if `format` is null.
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
    const int64_t dims = format == nullptr ? kMlaMostDims : format->record().dims;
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
    Tensor wide = DeviceCall(context, {}).contiguous(download(tensor), DType::kFloat32);
    auto* values = static_cast<float*>(wide.data);
    std::replace(values, values + wide.numel(), -INFINITY, -1.0F);
    return wide;
  }

  static void expect_as_reference(const SparseMlaArguments& call) {
    const SparseMlaResult got = run(call);
    const SparseMlaResult want = results_for(call.q);
    sparse_mla_with({plan_masks, reference_sparse_mla}, context(), call, want);
    // The reference's own rounding, and that of the weights.
    EXPECT_TRUE(close_to(got.out, comparable(want.out), call.q.dtype == DType::kBFloat16 ? 0x1p-7F : 0x1p-10F));
    EXPECT_TRUE(close_to(comparable(got.lse), comparable(want.lse), 1e-5F));
  }
};

TEST_P(SparseMla, EveryFormatMatchesTheReference) {
  for (const CacheFormat& format : kCacheFormats) {
    SCOPED_TRACE(format.name);
    expect_as_reference(paged_call(&format, 1));
  }
}

TEST_P(SparseMla, EveryGroupingOfHeadsMatchesTheReference) {
  for (const int64_t heads : {8, 13, 33, 81}) {
    SCOPED_TRACE(heads);
    SparseMlaArguments call = paged_call(nullptr, heads, heads == 13 ? DType::kFloat16 : DType::kBFloat16);
    call.options = {.window_left = 1, .compress_ratio = 16};
    expect_as_reference(call);
  }
}

TEST_P(SparseMla, ALongRowHasTheSameBitsHoweverThreadsShareIt) {
  SparseMlaArguments call;
  call.q = upload(random_floats(DType::kBFloat16, {1, 2, kMlaValueDims}));
  call.kv = random_cache(nullptr, call.q.dtype, kMlaValueDims);
  call.softmax_scale = 0.3F;
  call.indices = upload(random_indices({1, 800}, kSlots));
  expect_as_reference(call);
  for (const int64_t heads : {2, 20, 100}) {
    call.q = upload(random_floats(DType::kBFloat16, {1, heads, kMlaValueDims}));
    const SparseMlaResult alone = run(call, {});
    const SparseMlaResult shared = run(call);
    EXPECT_TRUE(same_bits(shared.out, alone.out));
    EXPECT_TRUE(same_bits(shared.lse, alone.lse));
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
      call.compressed_kv = reshape(call.kv, {kSlots, kMlaMostDims});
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

}  // namespace
}  // namespace narrows::test
