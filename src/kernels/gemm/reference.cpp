#include "kernels/gemm/reference.h"

#include "kernels/gemm/kernels.h"

namespace narrows::gemm {

std::string_view reference_unsupported_reason(const DeviceCall& /*call*/, const GemmParams& params) {
  return describe(params.b.format).weight_type ? "" : "it needs quantized weights";
}

void run_reference(const DeviceCall& call, const GemmParams& params) {
  call.for_each_index(params.m * params.n, params.k, ReferenceDot{params});
}

}  // namespace narrows::gemm
