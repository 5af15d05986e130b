#include "kernels/norm_rope_store/run.h"

#include <bit>

namespace narrows {
namespace {

/// Whether no piece straddles the edge of a group, of the codes or of a half of the rotation.
bool divides_into_pieces(const RowJob& job) {
  const RowFormat& format = job.format;
  const int64_t turned = job.rotation.pairing == Pairing::kAdjacent ? job.rotation.width : job.rotation.width / 2;
  const bool plain_groups = format.group_size >= format.coded ||
                            (std::has_single_bit(static_cast<uint64_t>(format.group_size)) &&
                             format.group_size >= RowJob::kPiece && format.group_size <= 8 * RowJob::kPiece);
  return job.columns % RowJob::kPiece == 0 && format.coded % RowJob::kPiece == 0 && turned % RowJob::kPiece == 0 &&
         plain_groups;
}

/// Whether the GPU can load 16 bytes at a time. It stores at any alignment.
bool has_aligned_inputs(const RowJob& job) {
  const auto aligned = [](Floats floats, int64_t stride = 0) {
    return is_aligned(floats.data, 16) && stride * float_bytes(floats.dtype) % 16 == 0;
  };
  return aligned(job.input, job.tokens > 1 ? job.token_stride : 0) &&
         aligned(job.input, job.heads > 1 ? job.head_stride : 0) && aligned(job.norm.weight) &&
         aligned(job.norm.bias) && aligned(job.rotation.cos, job.rotation.stride) && aligned(job.rotation.sin);
}

}  // namespace

bool has_fast_kernel(const DeviceCall& call, const RowJob& job) {
  return job.columns > 0 && job.columns <= RowJob::kMaxColumns && job.rotation.width <= RowJob::kMaxRotated &&
         job.rows() > 0 && job.rows() <= INT32_MAX / 2 && divides_into_pieces(job) &&
         (!call.on_gpu() || has_aligned_inputs(job));
}

void run_rows_reference(const DeviceCall& call, const RowJob& job) {
  if (job.columns == 0) return;
  const bool columns_are_independent = job.norm.weight.data == nullptr && job.format.coded == 0;
  const int64_t span = call.on_gpu() && columns_are_independent ? 4 : job.columns;
  call.for_each_index(job.rows() * ceil_div(job.columns, span), span, ReferenceRows{job, span});
}

void run_rows(const DeviceCall& call, const RowJob& job) {
  if (!has_fast_kernel(call, job)) {
    run_rows_reference(call, job);
  } else if (!call.on_gpu()) {
    cpu::with_current_isa([&](auto isa) { run_rows_cpu<decltype(isa)::value>(call.context(), job); });
  } else if constexpr (kBuiltWithCuda) {
    run_rows_sm90(call, job);
  }
}

}  // namespace narrows
