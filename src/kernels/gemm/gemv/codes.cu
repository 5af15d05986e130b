#include "kernels/gemm/gemv/kernel.cuh"

namespace narrows::gemm::gemv {

template void launch<1>(const Arguments&, void*);

bool is_compiled(const GemmParams& params) {
  bool found = false;
  with_format(params.b.format, [&](auto format) { found = IncludedFormat<decltype(format)::value>; });
  return found;
}

}  // namespace narrows::gemm::gemv
