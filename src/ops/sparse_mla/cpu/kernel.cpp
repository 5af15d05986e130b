// Parallelizes sparse MLA over the CPU's threads: by query rows, then by heads, and then by split-KV.
//
// A row's KV splits depend on that row alone, and are combined from first to last whichever threads computed them. So
// its bits depend neither on the batch nor on the number of threads.
#include <vector>

#include "core/tasks.h"
#include "ops/sparse_mla/cpu/microkernel.h"
#include "ops/sparse_mla/kernels.h"

namespace narrows {
namespace {

/// A row's KV list, cut into one or more splits of equal length.
class KvSplits {
 public:
  KvSplits(const SparseMlaParams& params, const MlaRowView& view)
      : tokens_(int64_t{params.kv.list_length(view.kv)} + params.compressed.list_length(view.compressed)),
        count_(clamped<int64_t>(tokens_ / kMinTokens, 1, kMaxSplits)),
        length_(round_up(ceil_div(tokens_, count_), kAccumVectors)) {}

  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] int64_t start(int64_t split) const { return smaller(split * length_, tokens_); }

 private:
  static constexpr int64_t kMinTokens = 256;
  static constexpr int64_t kMaxSplits = 64;

  int64_t tokens_;
  int64_t count_;
  int64_t length_;
};

class Attention {
 public:
  Attention(const DeviceCall& call, const SparseMlaParams& params)
      : call_(call), params_(params), threads_(num_threads(call.context())) {
    cpu::with_current_isa([&](auto isa) { kernels_ = mla_microkernels<decltype(isa)::value>(); });
    const int64_t head_blocks = ceil_div(params.problem.heads, kMlaBlockHeads);
    const auto task_blocks =
        clamped<int64_t>(head_blocks / ceil_div(threads_, params.problem.rows), 1, kTaskHeadBlocks);
    task_heads_ = static_cast<int>(task_blocks) * kMlaBlockHeads;
    tasks_per_row_ = ceil_div(head_blocks, task_blocks);
    tasks_ = params.problem.rows * tasks_per_row_;
  }

  void run() const { tasks_ < threads_ ? run_split_kv() : run_tasks(); }

 private:
  struct TaskSplit {
    int64_t task;
    int64_t split;
  };

  [[nodiscard]] MlaTask task_at(int64_t index) const {
    const int64_t row = index / tasks_per_row_;
    const int first_head = static_cast<int>(index % tasks_per_row_) * task_heads_;
    return {row, params_.view(row), first_head, smaller(params_.problem.heads - first_head, task_heads_)};
  }

  /// Calls body(index, workspace).
  template <class Body>
  void for_each(int64_t count, const Body& body) const {
    const int64_t workers = smaller(threads_, count);
    const Tensor workspaces = call_.scratch(DType::kUInt8, {workers, sizeof(MlaWorkspace)});
    for_each_task(call_.context(), workers, count, [&](int64_t worker, int64_t index) {
      body(index, static_cast<MlaWorkspace*>(workspaces.data)[worker]);
    });
  }

  void attend(const MlaTask& task, int64_t split, MlaWorkspace& workspace, HeadBlockSoftmax* softmax) const {
    const KvSplits splits(params_, task.view);
    kernels_.attend(params_, task, splits.start(split), splits.start(split + 1), workspace, softmax);
  }

  void run_tasks() const {
    for_each(tasks_, [&](int64_t index, MlaWorkspace& workspace) {
      const MlaTask task = task_at(tasks_ - 1 - index);  // Longest first, under a causal mask.
      kernels_.load_queries(params_, task, workspace);
      attend(task, 0, workspace, workspace.combined);
      for (int64_t split = 1; split < KvSplits(params_, task.view).count(); ++split) {
        attend(task, split, workspace, workspace.split);
        kernels_.combine(task, workspace.split, workspace.combined);
      }
      kernels_.finalize(params_, task, workspace.combined);
    });
  }

  /// For fewer tasks than threads, in which case each task is one head block. The thread that finishes a task's last
  /// split combines them all.
  void run_split_kv() const {
    std::vector<TaskSplit> items;
    for (int64_t task = 0; task < tasks_; ++task) {
      const KvSplits splits(params_, task_at(task).view);
      for (int64_t split = 0; split < splits.count(); ++split) items.push_back({task, split});
    }
    const Tensor memory = call_.scratch(DType::kUInt8, {std::ssize(items), sizeof(HeadBlockSoftmax)});
    auto* results = static_cast<HeadBlockSoftmax*>(memory.data);
    std::vector<std::atomic<int64_t>> done(tasks_);
    for_each(std::ssize(items), [&](int64_t index, MlaWorkspace& workspace) {
      const TaskSplit& item = items[index];
      const MlaTask task = task_at(item.task);
      kernels_.load_queries(params_, task, workspace);
      attend(task, item.split, workspace, results + index);
      const int64_t count = KvSplits(params_, task.view).count();
      if (++done[item.task] < count) return;
      HeadBlockSoftmax* combined = results + (index - item.split);
      for (int64_t split = 1; split < count; ++split) kernels_.combine(task, combined + split, combined);
      kernels_.finalize(params_, task, combined);
    });
  }

  const DeviceCall& call_;
  const SparseMlaParams& params_;
  int64_t threads_;
  MlaMicrokernels kernels_{};
  int task_heads_ = 0;
  int64_t tasks_per_row_ = 0;
  int64_t tasks_ = 0;
};

}  // namespace

void cpu_sparse_mla(const DeviceCall& call, const SparseMlaParams& params) { Attention(call, params).run(); }

}  // namespace narrows
