#include <algorithm>

#include "core/views.h"
#include "ops/indexer/checks.h"
#include "ops/indexer/kernels.h"
#include "runtime/kernel_table.h"

namespace narrows {
namespace {

void prepare_row(const PrepareIndicesParams& params, int64_t row) {
  const int64_t tokens = params.tokens(row);
  const int32_t* from = params.indices + row * params.width;
  int32_t* to = params.out + row * params.width;
  int32_t* end =
      std::copy_if(from, from + params.width, to, [&](int32_t key) { return params.is_visible(key, tokens); });
  if (!std::is_sorted(to, end)) std::sort(to, end);
  std::fill(end, to + params.width, -1);
}

void cpu_prepare_indices(const DeviceCall& call, const PrepareIndicesParams& params) {
  constexpr int64_t kSortCost = 16;
  call.for_each_on_host(params.rows, params.width * kSortCost, [&params](int64_t row) { prepare_row(params, row); });
}

constexpr Kernel<PrepareIndicesParams> kKernels[] = {
#if NARROWS_WITH_CUDA
    {"cuda", Arch::kCuda, cuda_prepare_indices},
#endif
    {"cpu", Arch::kCpu, cpu_prepare_indices},
};

}  // namespace

void prepare_indices(const Context& context, const Tensor& indices, const Tensor& positions, const Tensor& out,
                     int64_t compress_ratio) {
  check_prepare_indices(indices, positions, out, compress_ratio);
  if (out.numel() == 0) return;
  const DeviceCall call(context, indices.device);
  const Tensor dense_indices = call.contiguous(indices);
  const Tensor dense_positions = call.contiguous(positions);
  const PrepareIndicesParams params{.rows = count_rows(indices.shape),
                                    .width = indices.shape[-1],
                                    .indices = static_cast<const int32_t*>(dense_indices.data),
                                    .positions = dense_positions.data,
                                    .positions_dtype = dense_positions.dtype,
                                    .compress_ratio = compress_ratio,
                                    .out = static_cast<int32_t*>(out.data)};
  run_kernel(Check("prepare_indices"), kKernels, call, params);
}

}  // namespace narrows
