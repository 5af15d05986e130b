// What an operator borrows from its caller: threads, a CUDA stream and memory.
//
// Every operator throws std::invalid_argument for a bad argument, before it writes anything, and std::runtime_error
// when the machine cannot run the call.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "narrows/tensor.h"

namespace narrows {

/// Runs the CPU kernels' loops. Results never depend on the number of threads.
class Executor {
 public:
  /// Handles the indices first to last - 1. Never throws.
  using Task = void (*)(int64_t first, int64_t last, void* state);

  virtual ~Executor() = default;
  [[nodiscard]] virtual int num_threads() const = 0;
  /// Calls `task` on disjoint ranges that cover 0 to count - 1, and returns when all are done. A range of fewer than
  /// `grain` indices is not worth a thread of its own.
  virtual void run(int64_t count, int64_t grain, Task task, void* state) = 0;
};

/// An executor for programs that have no pool of their own. Its workers sleep when idle, and concurrent calls take
/// turns. `num_threads` includes the calling thread.
std::unique_ptr<Executor> make_thread_pool(int num_threads);

/// The back end of the GEMMs of `scaled_mm` and `linear`.
enum class GemmBackend { kAuto, kNative, kCublasLt, kReference };

/// Accepts "auto", "native", "cublaslt" and "reference".
GemmBackend parse_gemm_backend(std::string_view name);

/// Makes the operator `op`, named as its function, use one entry of its kernel table. A call that the entry cannot
/// serve throws std::invalid_argument with the reason.
struct ForcedKernel {
  std::string op;
  std::string kernel;
};

/// Asks which kernels serve a call of the operator `op`. See Context::dry_run.
struct KernelQuery {
  std::string op;
  /// Whether to fill in `available` too, which may load cuBLASLt.
  bool lists_available = false;

  /// The back end and a slash, as in "native/", and then a description that may change between releases. A call with
  /// nothing to compute leaves it as it is.
  std::string chosen = "none";
  /// The names that ForcedKernel accepts for this call, in the order of preference.
  std::vector<std::string> available = {};
};

struct Context {
  /// Null runs CPU kernels on the calling thread.
  Executor* executor = nullptr;
  /// The cudaStream_t for CUDA work.
  void* stream = nullptr;
  /// Provides scratch memory and packed weights on CUDA devices, aligned to 256 bytes. Scratch is released as soon as
  /// its kernels are queued, so only later work on `stream` may reuse it. Empty means the CUDA runtime's allocators.
  std::function<std::shared_ptr<void>(Device device, int64_t bytes)> allocate;
  /// Unset means the environment variable NARROWS_GEMM, or else kAuto.
  std::optional<GemmBackend> gemm_backend;
  /// For tests and tuning. The last entry for an operator counts.
  std::span<const ForcedKernel> forced_kernels = {};
  /// If set, an operator checks its arguments and fills in this query, but reads and writes no tensor. Not for the
  /// functions that make, cut or unpack weights.
  KernelQuery* dry_run = nullptr;
};

}  // namespace narrows
