// Divides the rows among threads, which select as they score.
//
// Keys are offered in rising order, selections keep that order, and the parts of a divided row are merged from first to
// last. So a row's result is the same list however it was divided.
#include <algorithm>
#include <atomic>
#include <functional>
#include <vector>

#include "core/tasks.h"
#include "ops/indexer/cpu/scores.h"
#include "ops/indexer/cpu/selection.h"
#include "ops/indexer/kernels.h"

namespace narrows {
namespace {

constexpr int64_t kKeysWorthAThread = 2048;
constexpr int64_t kPartsPerThread = 4;

/// Part `number` of the `count` equal parts of a row.
struct Part {
  int64_t row;
  int64_t number;
  int64_t count;

  [[nodiscard]] int64_t begin(int64_t total) const { return total * number / count; }
  [[nodiscard]] int64_t end(int64_t total) const { return total * (number + 1) / count; }
};

struct Schedule {
  /// Those of divided rows come first. There are at most 2 · kPartsPerThread of them a thread.
  std::vector<Part> parts;
  int64_t divided = 0;
  int64_t workers = 1;
};

Schedule make_schedule(const IndexerParams& params, int64_t threads) {
  const auto keys_of = [&](int64_t row) {
    const int64_t visible = params.view(row).visible;
    return params.given_count == 0 ? visible : smaller(visible, params.given_count * params.candidate_size);
  };
  int64_t total = 0;
  for (int64_t row = 0; row < params.rows; ++row) total += keys_of(row);
  const int64_t most = larger(kKeysWorthAThread, threads == 1 ? total : ceil_div(total, threads * kPartsPerThread));

  Schedule schedule;
  for (int64_t row = 0; row < params.rows; ++row) {
    const int64_t count = ceil_div(keys_of(row), most);
    for (int64_t number = 0; count > 1 && number < count; ++number) schedule.parts.push_back({row, number, count});
  }
  schedule.divided = std::ssize(schedule.parts);
  // Backwards, because the later rows of a causal prefill are the longer ones.
  for (int64_t row = params.rows - 1; row >= 0; --row) {
    if (keys_of(row) <= most) schedule.parts.push_back({row, 0, 1});
  }
  const int64_t work = total + params.rows * params.heads;
  schedule.workers = std::min({threads, ceil_div(work, kKeysWorthAThread), int64_t{std::ssize(schedule.parts)}});
  return schedule;
}

/// The best keys and candidates of a row, or of a part of it.
class Winners {
 public:
  static int64_t memory_size(const IndexerParams& params) {
    return Selection::memory_size(params.topk) + Selection::memory_size(params.num_candidates);
  }

  Winners(const IndexerParams& params, SortKey* memory)
      : params_(params),
        keys_(params.topk, memory),
        candidates_(params.num_candidates, memory + Selection::memory_size(params.topk)) {}

  /// In a source, a batch is consecutive keys and holds all the visible ones of its candidates.
  void offer(const RowView& view, const KeyBatch& batch) {
    keys_.offer(batch.count, [&](int64_t place) { return sort_key(batch.grades[place], batch.keys[place]); });
    if (params_.num_candidates == 0) return;
    const int64_t size = params_.candidate_size;
    const int64_t first = batch.keys[0] / size;
    candidates_.offer(ceil_div(batch.count, size), [&](int64_t candidate) {
      OrderedScore best = 0;
      const int64_t end = smaller((candidate + 1) * size, batch.count);
      for (int64_t place = candidate * size; place < end; ++place) best = larger(best, batch.grades[place]);
      return params_.candidate_rank(view, first + candidate, best);
    });
  }

  /// To topk + num_candidates ranks, with kEmptySortKey in the empty slots.
  void save(SortKey* saved) {
    std::fill_n(saved, params_.topk + params_.num_candidates, kEmptySortKey);
    std::ranges::copy(keys_.best(), saved);
    std::ranges::copy(candidates_.best(), saved + params_.topk);
  }

  void merge(const SortKey* saved) {
    keys_.offer(params_.topk, [&](int64_t slot) { return saved[slot]; });
    candidates_.offer(params_.num_candidates, [&](int64_t slot) { return saved[params_.topk + slot]; });
  }

  void write(int64_t row) {
    const std::span<SortKey> keys = keys_.best();
    if (params_.scores != nullptr) std::sort(keys.begin(), keys.end(), std::greater<>());
    for (int64_t slot = 0; slot < params_.topk; ++slot) params_.write_key(row, slot, at(keys, slot));
    const std::span<SortKey> candidates = candidates_.best();
    for (int64_t slot = 0; slot < params_.num_candidates; ++slot) {
      params_.write_candidate(row, slot, at(candidates, slot));
    }
  }

 private:
  static SortKey at(std::span<SortKey> ranks, int64_t slot) {
    return slot < std::ssize(ranks) ? ranks[slot] : kEmptySortKey;
  }

  const IndexerParams& params_;
  Selection keys_;
  Selection candidates_;
};

/// What one thread scores in.
struct Workspace {
  PreparedQuery query;
  KeyBatch batch;
  int32_t candidates[kMaxCandidates];
};

/// Scores the eligible keys of one part in rising order, and offers them to `winners`.
class Scan {
 public:
  Scan(const IndexerParams& params, const Scorer& scorer, const Part& part, Workspace& space, Winners& winners)
      : params_(params), scorer_(scorer), part_(part), view_(params.view(part.row)), space_(space), winners_(winners) {}

  void run() {
    if (view_.visible == 0) return;
    scorer_.prepare(params_, part_.row, space_.query);
    space_.batch.count = 0;
    if (params_.given_count == 0) {
      static_assert(KeyBatch::kCapacity % kMaxCandidate == 0, "No candidate may straddle two batches.");
      const int64_t batches = ceil_div(view_.visible, KeyBatch::kCapacity);
      add_keys(part_.begin(batches) * KeyBatch::kCapacity, part_.end(batches) * KeyBatch::kCapacity);
    } else {
      add_candidates();
    }
    flush();
  }

 private:
  void add_candidates() {
    const int64_t size = params_.candidate_size;
    const int32_t* given = params_.given_candidates + part_.row * params_.given_count;
    int32_t* list = space_.candidates;
    int32_t* end = std::copy_if(given, given + params_.given_count, list,
                                [&](int32_t candidate) { return candidate >= 0 && candidate * size < view_.visible; });
    if (!std::is_sorted(list, end)) std::sort(list, end);
    const int64_t count = std::unique(list, end) - list;
    const int64_t last = part_.end(count);
    for (int64_t entry = part_.begin(count); entry < last; ++entry) {
      add_keys(list[entry] * size, list[entry] * size + size);
    }
  }

  /// The visible ones among keys `first` to `last - 1`.
  void add_keys(int64_t first, int64_t last) {
    const IndexerKeys keys = params_.keys;
    KeyBatch& batch = space_.batch;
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
    if (space_.batch.count == 0) return;
    scorer_.grade(params_, space_.query, space_.batch);
    winners_.offer(view_, space_.batch);
    space_.batch.count = 0;
  }

  const IndexerParams& params_;
  const Scorer& scorer_;
  Part part_;
  RowView view_;
  Workspace& space_;
  Winners& winners_;
};

}  // namespace

void cpu_indexer(const DeviceCall& call, const IndexerParams& params) {
  Scorer scorer{};
  cpu::with_current_dot_isa([&](auto isa) { scorer = cpu_scorer<decltype(isa)::value>(params.type); });
  const Schedule schedule = make_schedule(params, num_threads(call.context()));
  const Tensor spaces = call.scratch(DType::kUInt8, {schedule.workers, int64_t{sizeof(Workspace)}});
  const Tensor memory = call.scratch(DType::kInt64, {schedule.workers, Winners::memory_size(params)});
  const Tensor saved = call.scratch(DType::kInt64, {schedule.divided, params.topk + params.num_candidates});
  const auto ranks = [](const Tensor& table, int64_t row) {
    return static_cast<SortKey*>(table.data) + row * table.shape[1];
  };
  // How many parts of a divided row are done, at the place of its first.
  std::vector<std::atomic<int64_t>> done(schedule.divided);

  const auto run_part = [&](int64_t worker, int64_t index) {
    const Part& part = schedule.parts[index];
    Winners winners(params, ranks(memory, worker));
    Scan(params, scorer, part, static_cast<Workspace*>(spaces.data)[worker], winners).run();
    if (part.count == 1) return winners.write(part.row);
    winners.save(ranks(saved, index));
    const int64_t first = index - part.number;
    if (++done[first] < part.count) return;
    Winners merged(params, ranks(memory, worker));
    for (int64_t number = 0; number < part.count; ++number) merged.merge(ranks(saved, first + number));
    merged.write(part.row);
  };
  for_each_task(call.context(), schedule.workers, std::ssize(schedule.parts), run_part);
}

}  // namespace narrows
