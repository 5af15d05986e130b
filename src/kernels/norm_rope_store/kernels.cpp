#include "kernels/norm_rope_store/kernels.h"

#include <bit>

#include "kernels/norm_rope_store/reference.h"
#include "runtime/kernel_table.h"

namespace narrows {
namespace {

/// Whether no fragment straddles the end of a scale group, of the quantized columns, or of a half of NeoX-style RoPE.
bool divides_into_fragments(const NormRopeStoreParams& params) {
  const RowFormat& format = params.format;
  const int64_t rotary_run = params.rope.style == RopeStyle::kInterleaved ? params.rope.width : params.rope.width / 2;
  const bool plain_groups = format.group_size >= format.coded ||
                            (std::has_single_bit(static_cast<uint64_t>(format.group_size)) &&
                             format.group_size >= kFragmentColumns && format.group_size <= 8 * kFragmentColumns);
  return params.columns % kFragmentColumns == 0 && format.coded % kFragmentColumns == 0 &&
         rotary_run % kFragmentColumns == 0 && plain_groups;
}

/// Whether the GPU can load 16 bytes at a time. It stores at any alignment.
bool has_aligned_inputs(const NormRopeStoreParams& params) {
  const auto aligned = [](Floats floats, int64_t stride = 0) {
    return is_aligned(floats.data, 16) && stride * float_bytes(floats.dtype) % 16 == 0;
  };
  return aligned(params.input, params.tokens > 1 ? params.token_stride : 0) &&
         aligned(params.input, params.heads > 1 ? params.head_stride : 0) && aligned(params.norm.weight) &&
         aligned(params.norm.bias) && aligned(params.rope.cos, params.rope.stride) && aligned(params.rope.sin);
}

void run_cpu(const DeviceCall& call, const NormRopeStoreParams& params) {
  cpu::with_current_isa([&](auto isa) { norm_rope_store_cpu<decltype(isa)::value>(call.context(), params); });
}

void run_reference(const DeviceCall& call, const NormRopeStoreParams& params) {
  if (params.columns == 0) return;
  const bool columns_are_independent = params.norm.weight.data == nullptr && params.format.coded == 0;
  const int64_t span = call.on_gpu() && columns_are_independent ? 4 : params.columns;
  call.for_each_index(params.rows() * ceil_div(params.columns, span), span, ReferenceNormRopeStore{params, span});
}

constexpr Kernel<NormRopeStoreParams> kKernels[] = {
#if NARROWS_WITH_CUDA
    {"cuda_neox", Arch::kCuda, rope_neox_cuda, rope_neox_cuda_unsupported_reason},
    {"cuda", Arch::kCuda, norm_rope_store_cuda, vector_kernel_unsupported_reason},
#endif
    {"cpu", Arch::kCpu, run_cpu, vector_kernel_unsupported_reason},
    {"reference", Arch::kAny, run_reference},
};

}  // namespace

std::string_view vector_kernel_unsupported_reason(const DeviceCall& call, const NormRopeStoreParams& params) {
  if (params.columns == 0 || params.columns > NormRopeStoreParams::kMaxColumns)
    return "a row must have 1 to 8192 columns";
  if (params.rope.width > NormRopeStoreParams::kMaxRotated) return "at most 1024 columns may be rotated";
  if (params.rows() == 0 || params.rows() > INT32_MAX / 2) return "there must be 1 to 2^30 - 1 rows";
  if (!divides_into_fragments(params)) {
    return "rows, scale groups and rotary parts (or their halves, in NeoX style) must be multiples of 16 columns";
  }
  return call.on_gpu() && !has_aligned_inputs(params) ? "the inputs' rows must be aligned to 16 bytes" : "";
}

void norm_rope_store(const Check& check, const DeviceCall& call, const NormRopeStoreParams& params,
                     std::string_view preferred) {
  run_kernel(check, kKernels, call, params, preferred);
}

}  // namespace narrows
