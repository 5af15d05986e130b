#include "kernels/gemm/cublaslt/library.h"

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <optional>
#include <stdexcept>

#include "core/check.h"

namespace narrows::gemm::cublaslt {
namespace {

constexpr size_t kOldestVersion = 120900;

std::optional<Library> load() {
  // Under PyTorch this finds the copy that torch has loaded.
  void* file = dlopen(concat("libcublasLt.so.", CUBLAS_VER_MAJOR).c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (file == nullptr) return std::nullopt;
  bool complete = true;
  const auto find = [&]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(file, name));
    complete = complete && function != nullptr;
  };
  Library functions{};
  decltype(&cublasLtGetVersion) version = nullptr;
  find(version, "cublasLtGetVersion");
  find(functions.create, "cublasLtCreate");
  find(functions.init_operation, "cublasLtMatmulDescInit_internal");
  find(functions.set_operation_attribute, "cublasLtMatmulDescSetAttribute");
  find(functions.init_layout, "cublasLtMatrixLayoutInit_internal");
  find(functions.init_preference, "cublasLtMatmulPreferenceInit_internal");
  find(functions.set_preference_attribute, "cublasLtMatmulPreferenceSetAttribute");
  find(functions.find_algorithms, "cublasLtMatmulAlgoGetHeuristic");
  find(functions.multiply, "cublasLtMatmul");
  find(functions.describe, "cublasLtGetStatusString");
  if (!complete || version() < kOldestVersion) return std::nullopt;
  return functions;
}

}  // namespace

void Library::check(cublasStatus_t status) const {
  if (status != CUBLAS_STATUS_SUCCESS) throw std::runtime_error(concat("cuBLASLt error: ", describe(status)));
}

cublasLtHandle_t Library::handle(int device) const {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = handles[device];
  if (handle == nullptr) check(create(&handle));
  return handle;
}

const Library* library() {
  static const std::optional<Library> loaded = load();
  return loaded ? &*loaded : nullptr;
}

}  // namespace narrows::gemm::cublaslt
