// The indexer's kernels against the reference, which runs on the host.
#include <algorithm>
#include <bit>
#include <cstring>

#include "core/views.h"
#include "narrows/indexer.h"
#include "ops/indexer/cuda/chunk.h"
#include "ops/indexer/sm80/plan.h"
#include "support/harness.h"
#include "support/integers.h"

namespace narrows::test {
namespace {

constexpr int64_t kRows = 4;
constexpr int64_t kPage = 24;

std::pair<Tensor, Tensor> quantized(CodeType type, const Shape& shape) {
  const CodeFormat format{type, std::nullopt};
  const DType float_scale = type == CodeType::kInt8 ? DType::kFloat16 : DType::kFloat32;
  const Tensor values = host_tensor(values_dtype(type), values_shape(format, shape));
  const Tensor scale = host_tensor(is_mx(type) ? DType::kUInt8 : float_scale, scale_shape(format, shape));
  quantize({}, random_floats(DType::kFloat32, shape), format, values, scale);
  return {type == CodeType::kInt8 ? random_codes(DType::kInt8, shape) : values, scale};  // With -128.
}

/// A sequence that fills all pages, the last one first, and a short one with a padding row.
IndexerArguments paged_call(CodeType type, int64_t heads, int32_t pages, int32_t rows = kRows) {
  IndexerArguments call;
  std::tie(call.q, call.q_scale) = quantized(type, {rows, heads, kHeadSize});
  std::tie(call.k, call.k_scale) = quantized(type, {pages, kPage, kHeadSize});
  call.weights = random_floats(DType::kBFloat16, {rows, heads});
  call.topk = 30;
  call.lengths.cu_seqlens_q = integers({3}, {0, rows - 3, rows});
  call.lengths.q_lens = integers({2}, {rows - 3, 2});
  call.lengths.seq_lens = integers({2}, {pages * int32_t{kPage}, 19});
  std::vector<int32_t> table(2 * static_cast<size_t>(pages), -1);
  for (int32_t page = 0; page <= pages; ++page) table[page] = (2 * pages - 1 - page) % pages;
  call.block_table = integers({2, pages}, table);
  return call;
}

constexpr CodeType kKeyTypes[] = {CodeType::kInt8, CodeType::kFp8, CodeType::kHiFloat8, CodeType::kMxFp8,
                                  CodeType::kMxFp4};

class Indexer : public TargetTest {
 protected:
  static IndexerResult results_for(const IndexerArguments& call, Tensor (*make)(DType, const Shape&)) {
    const Shape rows = replace_last(call.q.shape, 2);
    const Shape shape = replace_last(rows, 0, {call.topk});
    IndexerResult out{make(DType::kInt32, shape), make(DType::kFloat32, shape), std::nullopt};
    if (call.num_candidates > 0) out.candidates = make(DType::kInt32, replace_last(rows, 0, {call.num_candidates}));
    return out;
  }

  /// Takes and returns tensors on the host.
  static IndexerResult run(IndexerArguments call, const Context& threads = context(), Placement keys = {}) {
    for (Tensor* tensor : {&call.q, &call.weights, &call.q_scale, &call.k_scale}) *tensor = upload(*tensor);
    call.k = upload(call.k, keys);
    for (auto* tensor : {&call.lengths.seq_lens, &call.lengths.cu_seqlens_q, &call.lengths.q_lens, &call.block_table,
                         &call.cu_seqlens_k, &call.candidates, &call.index_offset}) {
      if (*tensor) *tensor = upload(**tensor);
    }
    if (call.plan) call.plan->storage = upload(call.plan->storage);
    IndexerResult out = results_for(call, [](DType dtype, const Shape& shape) { return poisoned(dtype, shape); });
    indexer_topk(threads, call, out);
    if (out.candidates) out.candidates = download(*out.candidates);
    return {download(out.indices), download(*out.scores), out.candidates};
  }

  static Context forcing(const ForcedKernel& kernel, Context base) {
    base.forced_kernels = {&kernel, 1};
    return base;
  }

  static IndexerResult reference_on_host(const IndexerArguments& call) {
    IndexerResult out = results_for(call, host_tensor);
    indexer_topk(forcing({"indexer_topk", "reference"}, {}), call, out);
    return out;
  }

  /// The kernels that can serve the call, from a dry run.
  static std::vector<std::string> available_kernels(const IndexerArguments& call, Placement keys = {}) {
    KernelQuery query{.op = "indexer_topk", .lists_available = true};
    Context dry = context();
    dry.dry_run = &query;
    run(call, dry, keys);
    return query.available;
  }

  /// Returns the candidates, each row sorted.
  static Tensor expect_as_reference(const IndexerArguments& call) {
    const IndexerResult got = run(call);
    const IndexerResult want = reference_on_host(call);
    EXPECT_TRUE(same_bits(*got.scores, *run(call, {}).scores));
    // FP8 tensor cores accumulate with about 14 bits, which may swap close keys.
    const bool coarse = GetParam().device.is_cuda() && call.q.dtype == DType::kFloat8E4M3;
    EXPECT_TRUE(close_to(without_infinities(*got.scores), without_infinities(*want.scores), coarse ? 2e-3F : 1e-5F));
    if (coarse) return got.candidates.value_or(Tensor{});
    EXPECT_TRUE(same_bits(got.indices, want.indices));
    if (!got.candidates) return {};
    EXPECT_TRUE(same_bits(sorted_rows(*got.candidates), sorted_rows(*want.candidates)));
    return *got.candidates;
  }

  static Tensor without_infinities(const Tensor& scores) {
    auto* values = static_cast<float*>(scores.data);
    std::replace(values, values + scores.numel(), -INFINITY, 0.0F);
    return scores;
  }

  static Tensor sorted_rows(const Tensor& table) {
    auto* values = static_cast<int32_t*>(table.data);
    for (int64_t at = 0; at < table.numel(); at += table.shape[-1])
      std::sort(values + at, values + at + table.shape[-1]);
    return table;
  }
};

TEST_P(Indexer, SourceAndConsumerMatchTheReference) {
  for (const CodeType type : kKeyTypes) {
    for (const int64_t heads : {1, 35, 64}) {
      IndexerArguments call = paged_call(type, heads, 3);
      call.num_candidates = 5;
      call.candidates = expect_as_reference(call);
      call.num_candidates = 0;
      expect_as_reference(call);
    }
  }
}

TEST_P(Indexer, EveryKernelMatchesTheReference) {
  using Names = std::vector<std::string>;
  const IndexerArguments call = paged_call(CodeType::kInt8, 3, 3);
  const IndexerResult want = reference_on_host(call);
  const bool gpu = GetParam().device.is_cuda();
  Names kernels = gpu ? Names{} : Names{"cpu"};
  if (gpu && !sm90_targets().empty()) kernels.insert(kernels.end(), {"sm90", "sm90_unaligned"});
  if (gpu && !sm80_targets().empty()) kernels.insert(kernels.end(), {"sm80", "sm80_unaligned"});
  kernels.emplace_back("reference");
  EXPECT_EQ(available_kernels(call), kernels);
  Names unaligned = kernels;
  std::erase_if(unaligned, [](const std::string& name) { return name == "sm90" || name == "sm80"; });
  EXPECT_EQ(available_kernels(call, {1, 0}), unaligned);
  for (const std::string& kernel : kernels) {
    EXPECT_TRUE(same_bits(run(call, forcing({"indexer_topk", kernel}, context())).indices, want.indices)) << kernel;
  }
}

TEST_P(Indexer, EveryKernelServesEveryFormatAndMode) {
  for (const CodeType type : kKeyTypes) {
    IndexerArguments call = paged_call(type, 35, 7, 12);
    for (const bool is_consumer : {false, true}) {
      if (is_consumer) call.candidates = drawn_from({-1, 0, 1, 2, 5, 9, 20}, {12, 6});
      const Tensor want = without_infinities(*reference_on_host(call).scores);
      for (const std::string& kernel : available_kernels(call)) {
        const Tensor got = *run(call, forcing({"indexer_topk", kernel}, context())).scores;
        const bool coarse = kernel == "sm80_fp8" || (kernel.starts_with("sm90") && type == CodeType::kFp8);
        EXPECT_TRUE(close_to(without_infinities(got), want, coarse ? 2e-3F : 1e-5F)) << kernel;
      }
    }
  }
}

TEST_P(Indexer, KeysMayStartAnywhere) {
  for (const CodeType type : kKeyTypes) {
    const IndexerArguments call = paged_call(type, 35, 3);
    EXPECT_TRUE(close_to(without_infinities(*run(call, context(), {1, 0}).scores),
                         without_infinities(*run(call).scores), 1e-5F));
  }
}

TEST_P(Indexer, ALongRowIsSplitAmongThreads) {
  IndexerArguments call = paged_call(CodeType::kInt8, 2, 201);
  call.num_candidates = 400;
  call.candidates = expect_as_reference(call);
  call.num_candidates = 0;
  expect_as_reference(call);
}

TEST_P(Indexer, SeveralRowsOnEachSm) {
  const IndexerArguments call = paged_call(CodeType::kInt8, 2, 12, 280);
  const IndexerResult want = reference_on_host(call);
  EXPECT_TRUE(close_to(without_infinities(*run(call).scores), without_infinities(*want.scores), 1e-5F));
}

TEST_P(Indexer, BadValuesStayInBounds) {
  const auto wild = [](const Shape& shape) {
    return drawn_from({INT32_MIN, -1, 0, 1, 2, 3, 30, 76, INT32_MAX}, shape);
  };
  const IndexerArguments good = paged_call(CodeType::kMxFp4, 1, 3);
  for (int draw = 0; draw < 200; ++draw) {
    IndexerArguments call = good;
    call.lengths = {wild({2}), wild({3}), wild({2}), draw % 5 != 0, 1};
    call.block_table = wild({2, 3});
    if (draw % 2 == 0) {
      call.block_table.reset();
      call.cu_seqlens_k = wild({3});
      call.k = reshape(call.k, {3 * kPage, kHeadSize / 2});
      call.k_scale = reshape(call.k_scale, {3 * kPage, kMxGroups});
    }
    if (draw % 3 == 0) call.candidates = wild({kRows, 6});
    if (draw % 7 == 0) {
      const Tensor storage = host_tensor(DType::kUInt8, {indexer_plan_bytes(call.q.shape)});
      call.plan = indexer_plan({}, call.q, good.lengths, storage);
      call.plan->causal = call.lengths.causal;
      if (call.cu_seqlens_k) call.lengths.seq_lens.reset();
      if (draw % 4 == 0) std::memcpy(storage.data, wild({storage.numel() / 4}).data, storage.numel());
    }
    const Tensor indices = run(call).indices;
    const auto* first = static_cast<const int32_t*>(indices.data);
    EXPECT_TRUE(std::all_of(first, first + indices.numel(), [](int32_t key) { return key >= -1 && key < 3 * kPage; }));
  }
}

TEST_P(Indexer, PrepareIndicesFiltersAndSorts) {
  const Tensor out = poisoned(DType::kInt32, {1, 6});
  prepare_indices(context(), upload(integers({1, 6}, {6, 2, 3, -1, 3, 0})), upload(integers({1}, {7})), out, 2);
  EXPECT_TRUE(same_bits(out, integers({1, 6}, {0, 2, 3, 3, -1, -1})));
}

NARROWS_TEST_ON(Indexer, all_targets());

TEST(ChunkLayout, ALongPrefillFitsTheScratchMemory) {
  IndexerParams params;
  params.rows = 8192;
  params.candidate_size = 2;
  params.num_candidates = 2048;
  params.lengths.queries.sequences = 1;
  params.keys.blocks = 1;
  for (params.keys.block_keys = 1; params.keys.block_keys <= 1 << 24; params.keys.block_keys *= 2) {
    const indexer::ChunkLayout layout = indexer::chunk_layout(params, indexer::choose_aligned_mode(params));
    EXPECT_EQ(layout.mode, indexer::ScoreMode::kQueryTile);
    EXPECT_GE(layout.chunk_rows, 1);
    EXPECT_GE(layout.scratch.end - layout.scratch.candidate_max, params.keys.block_keys / 2);
    EXPECT_LE(layout.chunk_rows * layout.scratch.end * 4, indexer::kScratchBytes);
    EXPECT_LE(layout.words * 4, indexer_scratch_bytes(params.rows, params.keys.block_keys));
  }
}

TEST(IndexerPlans, ScoringFitsEveryGpu) {
  using enum indexer::ScoreMode;
  for (const auto& [name, gpu] : cuda::kNamedGpus) {
    for (int64_t heads = 1; heads <= kMaxHeads; ++heads) {
      for (const indexer::ScoreMode mode : {kQueryTile, kRow, kUnalignedRow}) {
        for (const auto& [type, element_bytes] :
             {std::pair{CodeType::kInt8, 1}, {CodeType::kFp8, 2}, {CodeType::kMxFp8, 2}}) {
          const auto plan = indexer::sm80::plan_scores(gpu, type, mode, heads, element_bytes);
          EXPECT_LE(plan.shared_bytes + indexer::sm80::kStaticBytes, gpu.shared_bytes_for(plan.blocks_per_sm)) << name;
          EXPECT_GE(plan.blocks_per_sm, 2) << name;
          EXPECT_GE(plan.row_columns.value(), heads);
          EXPECT_TRUE(std::has_single_bit(static_cast<unsigned>(plan.tile_rows)));
          EXPECT_EQ(plan.tile_rows > 1, mode == kQueryTile) << name;
        }
      }
    }
  }
}

TEST(IndexerPlans, ClustersShareOnlyFewRows) {
  const auto size_for = [](int rows, int64_t num_candidates, int64_t candidate_size) {
    indexer::IndexerChunk chunk;
    chunk.rows = rows;
    chunk.params.num_candidates = num_candidates;
    chunk.params.candidate_size = candidate_size;
    return indexer::topk_cluster_size(chunk, {.sm_count = 132});
  };
  EXPECT_EQ(size_for(16, 0, 64), 8);
  EXPECT_EQ(size_for(33, 0, 8), 4);
  EXPECT_EQ(size_for(34, 0, 8), 1);
  EXPECT_EQ(size_for(16, 2048, 8), 4);
  EXPECT_EQ(size_for(1, 2048, 16), 1);
}

TEST(IndexerPlans, TopKFitsEveryGpu) {
  using indexer::TopKCapacity;
  for (const auto& [name, gpu] : cuda::kNamedGpus) {
    for (int64_t k = 1; k <= kMaxTopK; ++k) {
      const auto capacity = TopKCapacity::for_k(k, gpu);
      ASSERT_LE(capacity.bytes() + TopKCapacity::kStaticBytes, gpu.shared_bytes) << name << k;
      ASSERT_GE(capacity.survivors, TopKCapacity::list_length(k)) << name << k;
      ASSERT_TRUE(capacity.groups == TopKCapacity::list_length(k) || (capacity.groups == 0 && k > 4096)) << name << k;
    }
  }
}

}  // namespace
}  // namespace narrows::test
