#include <algorithm>

#include "core/views.h"
#include "ops/indexer/checks.h"
#include "ops/indexer/kernels.h"

namespace narrows {
namespace {

void prepare_row(const PrepareParams& params, int64_t row) {
  const int64_t tokens = params.tokens(row);
  const int32_t* from = params.indices + row * params.width;
  int32_t* to = params.out + row * params.width;
  int32_t* end =
      std::copy_if(from, from + params.width, to, [&](int32_t key) { return params.is_visible(key, tokens); });
  if (!std::is_sorted(to, end)) std::sort(to, end);
  std::fill(end, to + params.width, -1);
}

}  // namespace

void prepare_indices(const Context& context, const Tensor& indices, const Tensor& positions, const Tensor& out,
                     int64_t compress_ratio) {
  check_prepare_indices(indices, positions, out, compress_ratio);
  if (out.numel() == 0) return;
  const DeviceCall call(context, indices.device);
  const Tensor entries = call.contiguous(indices);
  const Tensor places = call.contiguous(positions);
  const PrepareParams params{.rows = count_rows(indices.shape),
                             .width = indices.shape[-1],
                             .indices = static_cast<const int32_t*>(entries.data),
                             .positions = places.data,
                             .positions_dtype = places.dtype,
                             .compress_ratio = compress_ratio,
                             .out = static_cast<int32_t*>(out.data)};
  if constexpr (kBuiltWithCuda) {
    if (call.on_gpu()) return sm90_prepare_indices(call, params);
  }
  constexpr int64_t kSortCost = 16;
  call.for_each_on_host(params.rows, params.width * kSortCost, [&params](int64_t row) { prepare_row(params, row); });
}

}  // namespace narrows
