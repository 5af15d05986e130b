// Divides sparse MLA among the CPU's threads: by rows, then by heads, and then by segments of a row's terms.
//
// A row's segments depend on that row alone, and are merged from first to last whoever computed them. So its bits
// depend neither on the batch nor on the number of threads.
#include <vector>

#include "core/tasks.h"
#include "ops/sparse_mla/cpu/strips.h"
#include "ops/sparse_mla/kernels.h"

namespace narrows {
namespace {

/// Equal runs of a row's terms. There is at least one.
class Segments {
 public:
  Segments(const SparseMlaParams& params, const MlaRowView& view)
      : terms_(int64_t{params.kv.terms(view.kv)} + params.compressed.terms(view.compressed)),
        count_(clamped<int64_t>(terms_ / kFewestTerms, 1, kMaxSegments)),
        length_(round_up(ceil_div(terms_, count_), kRegisterSums)) {}

  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] int64_t start(int64_t segment) const { return smaller(segment * length_, terms_); }

 private:
  static constexpr int64_t kFewestTerms = 256;
  static constexpr int64_t kMaxSegments = 64;

  int64_t terms_;
  int64_t count_;
  int64_t length_;
};

class Attention {
 public:
  Attention(const DeviceCall& call, const SparseMlaParams& params)
      : call_(call), params_(params), threads_(num_threads(call.context())) {
    cpu::with_current_isa([&](auto isa) { kernels_ = strip_kernels<decltype(isa)::value>(); });
    const int64_t strips = ceil_div(params.work.heads, kStripHeads);
    const auto group_strips = clamped<int64_t>(strips / ceil_div(threads_, params.work.rows), 1, kGroupStrips);
    group_heads_ = static_cast<int>(group_strips) * kStripHeads;
    groups_per_row_ = ceil_div(strips, group_strips);
    groups_ = params.work.rows * groups_per_row_;
  }

  void run() const { groups_ < threads_ ? run_by_segments() : run_by_groups(); }

 private:
  struct Part {
    int64_t group;
    int64_t segment;
  };

  [[nodiscard]] HeadGroup group_at(int64_t index) const {
    const int64_t row = index / groups_per_row_;
    const int first_head = static_cast<int>(index % groups_per_row_) * group_heads_;
    return {row, params_.view(row), first_head, smaller(params_.work.heads - first_head, group_heads_)};
  }

  /// Calls body(index, workspace).
  template <class Body>
  void for_each(int64_t count, const Body& body) const {
    const int64_t workers = smaller(threads_, count);
    const Tensor spaces = call_.scratch(DType::kUInt8, {workers, sizeof(StripWorkspace)});
    for_each_task(call_.context(), workers, count, [&](int64_t worker, int64_t index) {
      body(index, static_cast<StripWorkspace*>(spaces.data)[worker]);
    });
  }

  void attend(const HeadGroup& group, int64_t segment, StripWorkspace& space, StripSoftmax* softmax) const {
    const Segments segments(params_, group.view);
    kernels_.attend(params_, group, segments.start(segment), segments.start(segment + 1), space, softmax);
  }

  void run_by_groups() const {
    for_each(groups_, [&](int64_t index, StripWorkspace& space) {
      const HeadGroup group = group_at(groups_ - 1 - index);  // Under a causal mask, the longest rows come last.
      kernels_.load_queries(params_, group, space);
      attend(group, 0, space, space.whole);
      for (int64_t segment = 1; segment < Segments(params_, group.view).count(); ++segment) {
        attend(group, segment, space, space.segment);
        kernels_.merge(group, space.segment, space.whole);
      }
      kernels_.finish(params_, group, space.whole);
    });
  }

  /// Groups are this few only if each is one strip.
  void run_by_segments() const {
    std::vector<Part> parts;
    for (int64_t group = 0; group < groups_; ++group) {
      const Segments segments(params_, group_at(group).view);
      for (int64_t segment = 0; segment < segments.count(); ++segment) parts.push_back({group, segment});
    }
    const Tensor memory = call_.scratch(DType::kUInt8, {std::ssize(parts), sizeof(StripSoftmax)});
    auto* results = static_cast<StripSoftmax*>(memory.data);
    std::vector<std::atomic<int64_t>> done(groups_);
    for_each(std::ssize(parts), [&](int64_t index, StripWorkspace& space) {
      const Part& part = parts[index];
      const HeadGroup group = group_at(part.group);
      kernels_.load_queries(params_, group, space);
      attend(group, part.segment, space, results + index);
      const int64_t count = Segments(params_, group.view).count();
      if (++done[part.group] < count) return;
      StripSoftmax* whole = results + (index - part.segment);
      for (int64_t segment = 1; segment < count; ++segment) kernels_.merge(group, whole + segment, whole);
      kernels_.finish(params_, group, whole);
    });
  }

  const DeviceCall& call_;
  const SparseMlaParams& params_;
  int64_t threads_;
  StripKernels kernels_{};
  int group_heads_ = 0;
  int64_t groups_per_row_ = 0;
  int64_t groups_ = 0;
};

}  // namespace

void cpu_sparse_mla(const DeviceCall& call, const SparseMlaParams& params) { Attention(call, params).run(); }

}  // namespace narrows
