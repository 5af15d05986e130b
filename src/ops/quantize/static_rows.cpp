#include "ops/quantize/static_rows.h"

#include "formats/floats.h"
#include "narrows/detail/gemm_input.h"
#include "narrows/quantize.h"
#include "runtime/kernel_table.h"

namespace narrows {
namespace {

/// A float is not finite if all the bits of `exponent` are set. The compiler vectorizes this loop.
template <class Bits>
bool row_is_finite(const void* row, int64_t columns, Bits exponent) {
  Bits found = 0;
  for (int64_t column = 0; column < columns; ++column) {
    Bits bits;
    memcpy(&bits, static_cast<const char*>(row) + column * sizeof(Bits), sizeof(Bits));
    found |= (bits & exponent) == exponent ? 1 : 0;
  }
  return found == 0;
}

void quantize_static_rows_cpu(const DeviceCall& call, const StaticRowsParams& params) {
  const Tensor& x = params.x;
  const auto scalar = [&](int index) {
    return Tensor::contiguous(params.scale_and_zero_point + index, DType::kFloat32, {});
  };
  quantize_with_scale(call.context(), x, {CodeType::kInt8, Granularity::tensor()}, scalar(0), scalar(1), params.codes);
  const int64_t columns = x.shape[1];
  call.for_each_on_host(x.shape[0], columns / 8, [&](int64_t index) {
    const void* row = static_cast<const char*>(x.data) + index * x.strides[0] * size_of(x.dtype);
    const bool finite = x.dtype == DType::kFloat32
                            ? row_is_finite<uint32_t>(row, columns, kInfinityBits)
                            : row_is_finite<uint16_t>(row, columns, x.dtype == DType::kBFloat16 ? 0x7F80 : 0x7C00);
    params.row_scales[index] = finite ? params.scale_and_zero_point[0] : bits_float(kNanBits);
  });
}

constexpr Kernel<StaticRowsParams> kKernels[] = {
#if NARROWS_WITH_CUDA
    {"cuda", Arch::kCuda, quantize_static_rows_cuda},
#endif
    {"cpu", Arch::kCpu, quantize_static_rows_cpu},
};

}  // namespace

void detail::quantize_static_rows(const Context& context, const Tensor& x, const float* scale_and_zero_point,
                                  const Tensor& codes, const Tensor& row_scales, const WeightPrefetch& prefetch) {
  run_kernel(Check("quantize_static_rows"), kKernels, DeviceCall(context, x.device),
             StaticRowsParams{x, scale_and_zero_point, codes, static_cast<float*>(row_scales.data), prefetch});
}

}  // namespace narrows
