#include "kernels/gemm/reference.h"

#include "kernels/gemm/kernels.h"

namespace narrows {
namespace {

std::string name(const DeviceCall& /*call*/, const GemmParams& params) {
  return concat("reference/", gemm_kind_name(params.kind()));
}

void run(const DeviceCall& call, const GemmParams& params) {
  call.for_each_index(params.m * params.n, params.k, ReferenceDot{params});
}

}  // namespace

const GemmKernel kReferenceGemm = {refuses_nothing, name, run};

}  // namespace narrows
