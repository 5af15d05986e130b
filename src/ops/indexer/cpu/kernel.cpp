// Parallelizes the indexer over the CPU's threads, by rows and by splits of a long row. Scoring and top-k are fused, so
// no row of scores is ever stored.
//
// Keys are pushed in ascending order of index, top-k keeps that order, and a row's splits are merged from first to
// last. So a row's result is the same list however it was split.
#include <algorithm>
#include <atomic>
#include <functional>
#include <vector>

#include "core/tasks.h"
#include "ops/indexer/cpu/microkernel.h"
#include "ops/indexer/cpu/topk.h"
#include "ops/indexer/kernels.h"

namespace narrows {
namespace {

constexpr int64_t kKeysWorthAThread = 2048;
constexpr int64_t kSplitsPerThread = 4;

/// Split `number` of the `count` equal splits of a row's keys.
struct RowSplit {
  int64_t row;
  int64_t number;
  int64_t count;

  [[nodiscard]] int64_t begin(int64_t total) const { return total * number / count; }
  [[nodiscard]] int64_t end(int64_t total) const { return total * (number + 1) / count; }
};

struct Schedule {
  /// The first `partial_count` belong to rows with several splits, at most 2 · kSplitsPerThread a thread. Whole rows
  /// follow.
  std::vector<RowSplit> splits;
  int64_t partial_count = 0;
  int64_t workers = 1;
};

Schedule make_schedule(const IndexerParams& params, int64_t threads) {
  const auto keys_of = [&](int64_t row) {
    const int64_t visible = params.view(row).visible;
    return params.given_count == 0 ? visible : smaller(visible, params.given_count * params.candidate_size);
  };
  int64_t total = 0;
  for (int64_t row = 0; row < params.rows; ++row) total += keys_of(row);
  const int64_t max_keys =
      larger(kKeysWorthAThread, threads == 1 ? total : ceil_div(total, threads * kSplitsPerThread));

  Schedule schedule;
  for (int64_t row = 0; row < params.rows; ++row) {
    const int64_t count = ceil_div(keys_of(row), max_keys);
    for (int64_t number = 0; count > 1 && number < count; ++number) schedule.splits.push_back({row, number, count});
  }
  schedule.partial_count = std::ssize(schedule.splits);
  // Backwards, because the later rows of a causal prefill are the longer ones.
  for (int64_t row = params.rows - 1; row >= 0; --row) {
    if (keys_of(row) <= max_keys) schedule.splits.push_back({row, 0, 1});
  }
  const int64_t work = total + params.rows * params.heads;
  schedule.workers = std::min({threads, ceil_div(work, kKeysWorthAThread), int64_t{std::ssize(schedule.splits)}});
  return schedule;
}

/// The best keys and candidates of a row, or of one of its splits.
class RowTopK {
 public:
  static int64_t memory_size(const IndexerParams& params) {
    return StreamingTopK::memory_size(params.topk) + StreamingTopK::memory_size(params.num_candidates);
  }

  RowTopK(const IndexerParams& params, SortKey* memory)
      : params_(params),
        keys_(params.topk, memory),
        candidates_(params.num_candidates, memory + StreamingTopK::memory_size(params.topk)) {}

  /// In a source call, a batch must be consecutive keys, and hold all the visible keys of its candidates.
  void push(const RowView& view, const KeyBatch& batch) {
    keys_.push(batch.count, [&](int64_t i) { return sort_key(batch.scores[i], batch.keys[i]); });
    if (params_.num_candidates == 0) return;
    const int64_t size = params_.candidate_size;
    const int64_t first = batch.keys[0] / size;
    candidates_.push(ceil_div(batch.count, size), [&](int64_t candidate) {
      OrderedScore best = 0;
      const int64_t end = smaller((candidate + 1) * size, batch.count);
      for (int64_t i = candidate * size; i < end; ++i) best = larger(best, batch.scores[i]);
      return params_.candidate_sort_key(view, first + candidate, best);
    });
  }

  /// Writes topk + num_candidates sort keys, padded with kEmptySortKey.
  void save(SortKey* saved) {
    std::fill_n(saved, params_.topk + params_.num_candidates, kEmptySortKey);
    std::ranges::copy(keys_.best(), saved);
    std::ranges::copy(candidates_.best(), saved + params_.topk);
  }

  void merge(const SortKey* saved) {
    keys_.push(params_.topk, [&](int64_t i) { return saved[i]; });
    candidates_.push(params_.num_candidates, [&](int64_t i) { return saved[params_.topk + i]; });
  }

  void write(int64_t row) {
    const std::span<SortKey> keys = keys_.best();
    if (params_.scores != nullptr) std::sort(keys.begin(), keys.end(), std::greater<>());
    for (int64_t i = 0; i < params_.topk; ++i) params_.write_key(row, i, at(keys, i));
    const std::span<SortKey> candidates = candidates_.best();
    for (int64_t i = 0; i < params_.num_candidates; ++i) {
      params_.write_candidate(row, i, at(candidates, i));
    }
  }

 private:
  static SortKey at(std::span<SortKey> sort_keys, int64_t i) {
    return i < std::ssize(sort_keys) ? sort_keys[i] : kEmptySortKey;
  }

  const IndexerParams& params_;
  StreamingTopK keys_;
  StreamingTopK candidates_;
};

/// One thread's memory.
struct Workspace {
  PreparedQuery query;
  KeyBatch batch;
  int32_t candidates[kMaxCandidates];
};

/// Scores the keys of one split in ascending order of index, and pushes them to `topk`.
class KeyScan {
 public:
  KeyScan(const IndexerParams& params, const IndexerMicrokernels& kernels, const RowSplit& split, Workspace& workspace,
          RowTopK& topk)
      : params_(params),
        kernels_(kernels),
        split_(split),
        view_(params.view(split.row)),
        workspace_(workspace),
        topk_(topk) {}

  void run() {
    if (view_.visible == 0) return;
    kernels_.prepare(params_, split_.row, workspace_.query);
    workspace_.batch.count = 0;
    if (params_.given_count == 0) {
      static_assert(KeyBatch::kCapacity % kMaxCandidateSize == 0, "No candidate may straddle two batches.");
      const int64_t batches = ceil_div(view_.visible, KeyBatch::kCapacity);
      add_keys(split_.begin(batches) * KeyBatch::kCapacity, split_.end(batches) * KeyBatch::kCapacity);
    } else {
      add_candidates();
    }
    flush();
  }

 private:
  void add_candidates() {
    const int64_t size = params_.candidate_size;
    const int32_t* given = params_.given_candidates + split_.row * params_.given_count;
    int32_t* list = workspace_.candidates;
    int32_t* end = std::copy_if(given, given + params_.given_count, list,
                                [&](int32_t candidate) { return candidate >= 0 && candidate * size < view_.visible; });
    if (!std::is_sorted(list, end)) std::sort(list, end);
    const int64_t count = std::unique(list, end) - list;
    const int64_t last = split_.end(count);
    for (int64_t i = split_.begin(count); i < last; ++i) {
      add_keys(list[i] * size, list[i] * size + size);
    }
  }

  /// The visible ones among keys `first` to `last - 1`.
  void add_keys(int64_t first, int64_t last) {
    const IndexerKeys keys = params_.keys;
    KeyBatch& batch = workspace_.batch;
    last = smaller<int64_t>(last, view_.visible);
    while (first < last) {
      const KeyRun run = keys.run(view_.sequence, first);
      const int64_t filled = batch.count;
      const int64_t count = std::min({run.length, last - first, KeyBatch::kCapacity - filled});
      for (int64_t key = 0; key < count; ++key) {
        batch.keys[filled + key] = static_cast<int32_t>(first + key);
        batch.codes[filled + key] = run.codes + key * keys.key_bytes;
        batch.scale_indices[filled + key] = run.scale_index + key * keys.scale_key_stride;
      }
      first += count;
      batch.count += count;
      if (batch.count == KeyBatch::kCapacity) flush();
    }
  }

  void flush() {
    if (workspace_.batch.count == 0) return;
    kernels_.score(params_, workspace_.query, workspace_.batch);
    topk_.push(view_, workspace_.batch);
    workspace_.batch.count = 0;
  }

  const IndexerParams& params_;
  const IndexerMicrokernels& kernels_;
  RowSplit split_;
  RowView view_;
  Workspace& workspace_;
  RowTopK& topk_;
};

}  // namespace

void cpu_indexer(const DeviceCall& call, const IndexerParams& params) {
  IndexerMicrokernels kernels{};
  cpu::with_current_dot_isa([&](auto isa) { kernels = indexer_microkernels<decltype(isa)::value>(params.type); });
  const Schedule schedule = make_schedule(params, num_threads(call.context()));
  const Tensor workspaces = call.scratch(DType::kUInt8, {schedule.workers, int64_t{sizeof(Workspace)}});
  const Tensor memory = call.scratch(DType::kInt64, {schedule.workers, RowTopK::memory_size(params)});
  const Tensor saved = call.scratch(DType::kInt64, {schedule.partial_count, params.topk + params.num_candidates});
  const auto sort_keys = [](const Tensor& table, int64_t row) {
    return static_cast<SortKey*>(table.data) + row * table.shape[1];
  };
  // How many of a row's splits are done, at the index of its first. The thread that finishes the last merges them.
  std::vector<std::atomic<int64_t>> done(schedule.partial_count);

  const auto run_split = [&](int64_t worker, int64_t index) {
    const RowSplit& split = schedule.splits[index];
    RowTopK topk(params, sort_keys(memory, worker));
    KeyScan(params, kernels, split, static_cast<Workspace*>(workspaces.data)[worker], topk).run();
    if (split.count == 1) return topk.write(split.row);
    topk.save(sort_keys(saved, index));
    const int64_t first = index - split.number;
    if (++done[first] < split.count) return;
    RowTopK merged(params, sort_keys(memory, worker));
    for (int64_t number = 0; number < split.count; ++number) merged.merge(sort_keys(saved, first + number));
    merged.write(split.row);
  };
  for_each_task(call.context(), schedule.workers, std::ssize(schedule.splits), run_split);
}

}  // namespace narrows
