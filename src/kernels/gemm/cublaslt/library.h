// cuBLASLt, loaded at run time so that nothing depends on its being installed.
#pragma once

#include <cublasLt.h>

namespace narrows::gemm::cublaslt {

struct Library {
  decltype(&cublasLtCreate) create;
  decltype(&cublasLtMatmulDescInit_internal) init_operation;
  decltype(&cublasLtMatmulDescSetAttribute) set_operation_attribute;
  decltype(&cublasLtMatrixLayoutInit_internal) init_layout;
  decltype(&cublasLtMatmulPreferenceInit_internal) init_preference;
  decltype(&cublasLtMatmulPreferenceSetAttribute) set_preference_attribute;
  decltype(&cublasLtMatmulAlgoGetHeuristic) find_algorithms;
  decltype(&cublasLtMatmul) multiply;
  decltype(&cublasLtGetStatusString) describe;

  /// Throws std::runtime_error unless `status` is success.
  void check(cublasStatus_t status) const;
  /// The handle of the current device, which is `device`. It lasts as long as the process.
  [[nodiscard]] cublasLtHandle_t handle(int device) const;
};

/// Null if the library is missing, or too old to have vector and block scales.
const Library* library();

}  // namespace narrows::gemm::cublaslt
