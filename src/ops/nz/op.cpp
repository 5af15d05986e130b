#include "core/check.h"
#include "core/views.h"
#include "narrows/nz.h"
#include "ops/nz/copy.h"
#include "runtime/device_call.h"
#include "runtime/kernel_table.h"

namespace narrows {
namespace {

Shape checked_nz_shape(const Check& check, const Shape& matrices, DType dtype) {
  check.that(size_of(dtype) <= 2, "x must have one-byte or two-byte elements, got ", dtype);
  check.that(matrices.rank() >= 2, "x must have at least two axes, got ", matrices);
  const int64_t tile_columns = kNzTileBytes / size_of(dtype);
  return replace_last(
      matrices, 2,
      {ceil_div(matrices[-1], tile_columns), ceil_div(matrices[-2], kNzTileRows), kNzTileRows, tile_columns});
}

void check_out(const Check& check, const Tensor& x, const Tensor& out) {
  check.dtype("out", out, {x.dtype});
  check.device("out", out, x.device);
  check.contiguous("out", out);
}

#if NARROWS_WITH_CUDA
void run_cuda(const DeviceCall& call, const NzParams& params) {
  const int64_t chunks = params.blocks() * NzMatrices::kChunks;
  if (chunks > int64_t{call.gpu().sm_count} * 2048) {
    call.for_each_index(params.blocks() * 32, 1, NzCopy<32>{params.matrices});
  } else {
    call.for_each_index(chunks, 1, NzCopy<NzMatrices::kChunks>{params.matrices});
  }
}
#endif

void run_cpu(const DeviceCall& call, const NzParams& params) {
  call.for_each_on_host(params.blocks(), NzMatrices::kChunks, NzCopy<1>{params.matrices});
}

void run_reference(const DeviceCall& call, const NzParams& params) {
  call.for_each_index(params.tiled_bytes(), 1, ReferenceNzCopy{params.matrices});
}

constexpr Kernel<NzParams> kKernels[] = {
#if NARROWS_WITH_CUDA
    {"cuda", Arch::kCuda, run_cuda},
#endif
    {"cpu", Arch::kCpu, run_cpu},
    {"reference", Arch::kAny, run_reference},
};

void run(const Check& check, const DeviceCall& call, const Tensor& plain, const Tensor& tiled, bool to_tiled) {
  if (plain.numel() == 0) return;
  const int64_t element = size_of(plain.dtype);
  const int64_t stride = row_stride(plain).value_or(0) * element;
  const int64_t row_bytes = plain.shape[-1] * element;
  constexpr int64_t kChunk = NzMatrices::kChunkBytes;
  const NzMatrices matrices{
      .plain = static_cast<uint8_t*>(plain.data),
      .tiled = static_cast<uint8_t*>(tiled.data),
      .rows = plain.shape[-2],
      .row_bytes = row_bytes,
      .row_stride = stride,
      .blocks_down = tiled.shape[-3],
      .blocks_across = ceil_div(row_bytes, NzMatrices::kBlockBytes),
      .tiles_across = tiled.shape[-4],
      .to_tiled = to_tiled,
      .aligned = is_aligned(plain.data, kChunk) && is_aligned(tiled.data, kChunk) && stride % kChunk == 0};
  run_kernel(check, kKernels, call, NzParams{matrices, count_rows(plain.shape) / matrices.rows});
}

}  // namespace

Shape nz_shape(const Shape& matrices, DType dtype) { return checked_nz_shape(Check("nz_shape"), matrices, dtype); }

void to_nz(const Context& context, const Tensor& x, const Tensor& out) {
  constexpr Check kCheck("to_nz");
  kCheck.shape("out", out, checked_nz_shape(kCheck, x.shape, x.dtype));
  check_out(kCheck, x, out);
  const DeviceCall call(context, x.device);
  run(kCheck, call, call.dense_rows(x), out, true);
}

void from_nz(const Context& context, const Tensor& x, const Tensor& out) {
  constexpr Check kCheck("from_nz");
  const Shape expected = checked_nz_shape(kCheck, out.shape, x.dtype);
  kCheck.that(x.shape == expected, "x must be ", expected, " to give the shape ", out.shape, ", got ", x.shape);
  check_out(kCheck, x, out);
  const DeviceCall call(context, x.device);
  run(kCheck, call, out, call.contiguous(x), false);
}

}  // namespace narrows
