#include "core/parallel.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "core/check.h"
#include "core/portable.h"
#include "core/thread_pool.h"

namespace narrows {
namespace {

/// Waits for a condition on atomics. It costs no system call unless a thread has gone to sleep.
class Signal {
 public:
  template <class Condition>
  void wait(std::chrono::microseconds spin, const std::stop_token& stop, const Condition& is_met) {
    const auto end = std::chrono::steady_clock::now() + spin;
    while (std::chrono::steady_clock::now() < end) {
      if (is_met()) return;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, stop, is_met);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    const std::scoped_lock lock(mutex_);
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::atomic<int> sleepers_ = 0;
};

class ThreadPool final : public Executor {
 public:
  ThreadPool(int num_threads, std::chrono::microseconds spin) : spin_(spin) {
    for (int worker = 1; worker < num_threads; ++worker) {
      workers_.emplace_back([this](const std::stop_token& stop) { serve(stop); });
    }
  }

  [[nodiscard]] int num_threads() const override { return static_cast<int>(workers_.size()) + 1; }

  void run(int64_t count, int64_t grain, Task task, void* state) override {
    const std::scoped_lock turn(caller_mutex_);
    job_ = {task, state, count, std::max({grain, ceil_div(count, num_threads()), int64_t{1}})};
    const int64_t ranges = count > 0 ? (count - 1) / job_.step + 1 : 0;
    unfinished_ = ranges;
    untaken_ = ranges;
    work_posted_.notify();
    take_ranges();
    work_done_.wait(spin_, {}, [this] { return unfinished_ == 0; });
  }

 private:
  struct Job {
    Task task = nullptr;
    void* state = nullptr;
    int64_t count = 0;
    int64_t step = 0;
  };

  void serve(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      work_posted_.wait(spin_, stop, [this] { return untaken_ > 0; });
      take_ranges();
    }
  }

  void take_ranges() {
    for (int64_t left = untaken_; left > 0; left = untaken_) {
      if (!untaken_.compare_exchange_weak(left, left - 1)) continue;
      // The job cannot change until this range is finished.
      const int64_t first = (left - 1) * job_.step;
      job_.task(first, first + std::min(job_.step, job_.count - first), job_.state);
      if (--unfinished_ == 0) work_done_.notify();
    }
  }

  std::chrono::microseconds spin_;
  std::mutex caller_mutex_;
  Job job_;
  std::atomic<int64_t> untaken_ = 0;
  std::atomic<int64_t> unfinished_ = 0;
  Signal work_posted_;
  Signal work_done_;
  std::vector<std::jthread> workers_;  // Last, so that they stop before the rest is destroyed.
};

}  // namespace

std::unique_ptr<Executor> make_spinning_pool(int num_threads, std::chrono::microseconds spin) {
  return std::make_unique<ThreadPool>(num_threads, spin);
}

std::unique_ptr<Executor> make_thread_pool(int num_threads) {
  Check("make_thread_pool").that(num_threads >= 1, "num_threads must be at least 1, got ", num_threads);
  return make_spinning_pool(num_threads, {});
}

int num_threads(const Context& context) { return context.executor == nullptr ? 1 : context.executor->num_threads(); }

}  // namespace narrows
