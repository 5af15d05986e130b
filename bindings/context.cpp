// What the operators borrow from torch. Its symbols are looked up at run time, so one build serves every release.
#include <dlfcn.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <utility>
#include <vector>

#include "convert.h"

namespace narrows::bindings {
namespace {

/// Forwards to two functions of torch's stable C interface.
class TorchExecutor final : public Executor {
 public:
  [[nodiscard]] int num_threads() const override {
    uint32_t count = 1;
    get_num_threads_(&count);
    return static_cast<int>(count);
  }

  void run(int64_t count, int64_t grain, Task task, void* state) override {
    if (parallel_for_(0, count, grain, task, state) != 0) throw std::runtime_error("torch_parallel_for failed");
  }

 private:
  template <class Function>
  static Function* find(const char* name) {
    void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = library == nullptr ? nullptr : dlsym(library, name);
    if (symbol == nullptr) throw std::runtime_error("narrows needs torch 2.10 or later");
    return reinterpret_cast<Function*>(symbol);
  }

  using ParallelFor = int32_t(int64_t, int64_t, int64_t, Task, void*);
  using GetNumThreads = int32_t(uint32_t*);
  ParallelFor* parallel_for_ = find<ParallelFor>("torch_parallel_for");
  GetNumThreads* get_num_threads_ = find<GetNumThreads>("torch_get_num_threads");
};

std::shared_ptr<void> allocate_with_torch(Device device, int64_t bytes) {
  const ffi::Tensor tensor = ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, ffi::ShapeView(&bytes, 1), {kDLUInt, 8, 1},
                                                       {kDLCUDA, device.index});
  return {std::make_shared<ffi::Tensor>(tensor), tensor.data_ptr()};
}

/// What Python's context managers and queries have set for this thread.
struct ThreadSettings {
  std::optional<GemmBackend> gemm_backend;
  std::vector<ForcedKernel> forced_kernels;
  std::optional<KernelQuery> dry_run;
};
thread_local ThreadSettings settings;

/// No name leaves the choice to NARROWS_GEMM again.
void set_gemm_backend(const ffi::Optional<ffi::String>& name) {
  settings.gemm_backend = name.has_value() ? std::optional(parse_gemm_backend(name.value().c_str())) : std::nullopt;
}

void push_forced_kernel(const ffi::String& op, const ffi::String& kernel) {
  settings.forced_kernels.push_back({op, kernel});
}

void pop_forced_kernel() { settings.forced_kernels.pop_back(); }

void begin_dry_run(const ffi::String& op, bool lists_available) {
  settings.dry_run = KernelQuery{.op = op, .lists_available = lists_available};
}

/// The chosen kernel, and then the available ones.
ffi::Array<ffi::String> end_dry_run() {
  const KernelQuery query = std::exchange(settings.dry_run, std::nullopt).value_or(KernelQuery());
  ffi::Array<ffi::String> names = {query.chosen};
  for (const std::string& name : query.available) names.push_back(name);
  return names;
}

ffi::String version() { return std::string(narrows::version()); }

bool built_with_cuda() { return narrows::built_with_cuda(); }

ffi::String gpu_family(int index) { return std::string(narrows::gpu_family(index)); }

ffi::String cpu_instruction_set() { return std::string(narrows::cpu_instruction_set()); }

}  // namespace

Context torch_context(Device device) {
  static TorchExecutor executor;
  void* stream = device.is_cuda() ? TVMFFIEnvGetStream(kDLCUDA, device.index) : nullptr;
  ThreadSettings& own = settings;
  return {&executor,           stream,
          allocate_with_torch, own.gemm_backend,
          own.forced_kernels,  own.dry_run ? &*own.dry_run : nullptr};
}

NARROWS_EXPORT(set_gemm_backend, set_gemm_backend);
NARROWS_EXPORT(push_forced_kernel, push_forced_kernel);
NARROWS_EXPORT(pop_forced_kernel, pop_forced_kernel);
NARROWS_EXPORT(begin_dry_run, begin_dry_run);
NARROWS_EXPORT(end_dry_run, end_dry_run);
NARROWS_EXPORT(version, version);
NARROWS_EXPORT(built_with_cuda, built_with_cuda);
NARROWS_EXPORT(gpu_family, gpu_family);
NARROWS_EXPORT(cpu_instruction_set, cpu_instruction_set);

}  // namespace narrows::bindings
